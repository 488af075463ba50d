"""What every real run does: start its processes, strike them, and hold the store against their journal."""

import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from random import Random

from turnkeep.chaos.real.audit import Audit
from turnkeep.chaos.real.journal import Journal
from turnkeep.chaos.real.victims import GC_STORE, STORE, Daemon, Embedded, Setup, Victim
from turnkeep.chaos.real.writers import Writer
from turnkeep.chaos.report import Broken, Report
from turnkeep.core.errors import Unavailable

STUCK_SECONDS = 120  # with no append acknowledged after a restart

_DONE_BEFORE_FAULTS = {"rewind", "fork", "erase", "gc", "backup"}
_ROLES = (
    (Writer.share, Writer.share, Writer.reshape),
    (Writer.share, Writer.reshape, Writer.collect),
    (Writer.share, Writer.back_up),
)


class Run(ABC):
    def __init__(self, journal: Journal, rng: Random, report: Report, audit: Audit, victims: list[Victim]) -> None:
        self.journal, self.rng, self.report, self.audit, self.victims = journal, rng, report, audit, victims
        self.steps: list[str] = []

    def run(self, going: Callable[[], bool]) -> None:
        with ExitStack() as running:
            for kind in (Daemon, Embedded):  # daemons start slowly beside runtimes that are writing
                for victim in self.victims:
                    if isinstance(victim, kind):
                        victim.start()
                        running.callback(victim.kill)
                self._until_all_are_up()
            self.before_faults()
            while going():
                time.sleep(self.rng.random() * 0.3)
                self.look()
                self.strike()
            self.after_faults()
            self._until_all_are_up()
        self._read_journal()
        self.audit.check_backups()
        self.audit.check_stores()

    @abstractmethod
    def strike(self) -> None:
        """Injects the next fault."""

    @abstractmethod
    def before_faults(self) -> None:
        """Every process is up, and nothing has failed yet."""

    def after_faults(self) -> None:  # noqa: B027
        """The processes are still running."""

    def keep_store(self) -> None:  # noqa: B027
        """Brings the store into the run's folder, if it is not there, for whoever looks into a broken promise."""

    def restart(self, victim: Victim) -> None:
        victim.kill()
        self._read_journal()
        self.audit.drop_backups_of(victim.life)
        victim.start()

    def note(self, fault: str, victim: Victim) -> None:
        self.report.faults[f"{fault}_{victim.kind}"] += 1
        self.steps.append(f"{fault} {victim.life}, process {victim.pid}")

    def look(self) -> None:
        self._read_journal()
        self.audit.check_backups()
        for victim in self._started():
            has_ended = victim.has_ended()
            if has_ended and self.may_have_ended(victim):
                self.restart(victim)
            elif has_ended and victim.lives == 1 and not victim.is_up:
                raise Unavailable(f"the run's {victim.kind} process could not start: {victim.last_words()}")
            elif has_ended:
                raise Broken("Self-healing", f"{victim.life} has ended by itself: {victim.last_words()}")
            if not victim.is_up and time.monotonic() - victim.started_at > STUCK_SECONDS:
                raise Broken("Self-healing", f"{victim.life} has taken no append in {STUCK_SECONDS} s")

    def may_have_ended(self, victim: Victim) -> bool:
        """Whether a fault accounts for its ending by itself."""
        return False

    def _until(self, is_so: Callable[[], bool], otherwise: str) -> None:
        deadline = time.monotonic() + STUCK_SECONDS
        while not is_so():
            if time.monotonic() > deadline:
                raise Broken("Self-healing", f"in {STUCK_SECONDS} s, {otherwise}")
            time.sleep(0.1)
            self.look()

    def _started(self) -> list[Victim]:
        return [victim for victim in self.victims if victim.lives]

    def _until_all_are_up(self) -> None:
        while not all(victim.is_up for victim in self._started()):
            time.sleep(0.05)
            self.look()

    def _read_journal(self) -> None:
        slowest = self.report.slowest_restart_seconds
        for entry in self.journal.news():
            self.audit.take(entry)
            for victim in self.victims:
                if entry["event"] != "ack" or not entry["writer"].startswith(f"{victim.life}-"):
                    continue
                if not victim.is_up and victim.lives > 1:
                    seconds = round(entry["at"] - victim.started_at, 2)
                    slowest[victim.kind] = max(slowest.get(victim.kind, 0), seconds)
                victim.acknowledged(entry["at"])


class FolderRun(Run):
    def __init__(self, scratch: Path, journal: Journal, rng: Random, report: Report, daemons: int) -> None:
        audit = Audit(scratch, report)
        setup = Setup(scratch, {store: audit.location(store) for store in (STORE, GC_STORE)})
        victims: list[Victim] = [Embedded(f"embedded{n}", setup, roles) for n, roles in enumerate(_ROLES)]
        victims += [Daemon(f"daemon{n}", setup, (Writer.share,)) for n in range(daemons)]
        super().__init__(journal, rng, report, audit, victims)

    def before_faults(self) -> None:
        """Or on a slow machine, kills could keep the longer operations from ever being checked."""
        self._until(lambda: self.report.operations.keys() >= _DONE_BEFORE_FAULTS, "some operation never succeeded")

    def strike(self) -> None:
        up = [victim for victim in self.victims if victim.is_up]
        if not up:
            return
        # A daemon costs a second to start, and a backup takes a while to finish.
        victim = self.rng.choices(up, [8 if victim in self.victims[:2] else 1 for victim in up])[0]
        if self.rng.random() < 0.15:
            self.note("sigstop", victim)
            victim.signal(signal.SIGSTOP)
            time.sleep(self.rng.random() * 0.3)
            if self.rng.random() < 0.7:
                victim.signal(signal.SIGCONT)
                return
        self.note("sigkill", victim)
        self.report.runs += 1
        self.restart(victim)
