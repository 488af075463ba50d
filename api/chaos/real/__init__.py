"""The real mode: daemons and embedded runtimes on one real folder, killed and stopped while they write."""

import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from random import Random

from turnkeep.chaos.real.audit import Audit
from turnkeep.chaos.real.journal import Journal
from turnkeep.chaos.real.victims import Daemon, Embedded, Victim
from turnkeep.chaos.real.writers import Writer
from turnkeep.chaos.report import Broken, Failure, Report
from turnkeep.core.errors import Unavailable

STUCK_SECONDS = 120  # with no append acknowledged after a restart

_ROLES = (
    (Writer.share, Writer.share, Writer.reshape),
    (Writer.share, Writer.reshape, Writer.collect),
    (Writer.share, Writer.back_up),
)
_STEPS_SHOWN = 40


def run_real(
    seed: int, report: Report, going: Callable[[], bool], daemons: int = 2, restart_seconds: float | None = None
) -> None:
    """Works in a new temporary folder, which it keeps only if a promise is broken."""
    scratch = Path(tempfile.mkdtemp(prefix="turnkeep-chaos-"))
    steps: list[str] = []
    with ExitStack() as cleanup, closing(Journal(scratch)) as journal:
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        try:
            _Run(scratch, journal, Random(seed), report, steps, daemons).run(going)
            for kind, seconds in report.slowest_restart_seconds.items():
                if restart_seconds is not None and seconds > restart_seconds:
                    raise Broken("Self-healing", f"a restart ({kind}) took {seconds} s to take an append")
        except Broken as broken:
            cleanup.pop_all()
            detail = f"{broken.detail}. The store and the journal are in {scratch}"
            replay = f"turnkeep chaos --real --seed {seed} (timing will differ)"
            report.failures.append(Failure(broken.promise, detail, replay, steps[-_STEPS_SHOWN:]))


class _Run:
    def __init__(
        self, scratch: Path, journal: Journal, rng: Random, report: Report, steps: list[str], daemons: int
    ) -> None:
        self.journal, self.rng, self.report, self.steps = journal, rng, report, steps
        self.scratch, self.audit = scratch, Audit(scratch, report)
        self.victims: list[Victim] = [Embedded(f"embedded{n}", scratch, roles) for n, roles in enumerate(_ROLES)]
        self.victims += [Daemon(f"daemon{n}", scratch) for n in range(daemons)]

    def run(self, going: Callable[[], bool]) -> None:
        with ExitStack() as running:
            for victim in self.victims:
                victim.start()
                running.callback(victim.kill)
            self._until_all_are_up()
            while going():
                time.sleep(self.rng.random() * 0.3)
                self._look()
                self._strike()
            self._until_all_are_up()
        self._read_journal()
        self.audit.check_backups()
        self.audit.check_stores()

    def _strike(self) -> None:
        if not (up := [victim for victim in self.victims if victim.is_up]):
            return
        # A daemon costs a second to start, and a backup takes a while to finish.
        victim = self.rng.choices(up, [8 if victim in self.victims[:2] else 1 for victim in up])[0]
        if self.rng.random() < 0.15:
            self._note("sigstop", victim)
            os.kill(victim.pid, signal.SIGSTOP)
            time.sleep(self.rng.random() * 0.3)
            if self.rng.random() < 0.7:
                os.kill(victim.pid, signal.SIGCONT)
                return
        self._note("sigkill", victim)
        victim.kill()
        self.report.runs += 1
        self._read_journal()
        self.audit.drop_backups_of(victim.life)
        victim.start()

    def _note(self, fault: str, victim: Victim) -> None:
        self.report.faults[f"{fault}_{victim.kind}"] += 1
        self.steps.append(f"{fault} {victim.life}, process {victim.pid}")

    def _until_all_are_up(self) -> None:
        while not all(victim.is_up for victim in self.victims):
            time.sleep(0.05)
            self._look()

    def _look(self) -> None:
        self._read_journal()
        self.audit.check_backups()
        for victim in self.victims:
            if victim.has_ended() and victim.lives == 1 and not victim.is_up:
                log = self.scratch / f"{victim.name}.log"
                said = log.read_text(errors="replace")[-500:] if log.exists() else "see its error above"
                raise Unavailable(f"the run's {victim.kind} process could not start: {said}")
            if victim.has_ended():
                raise Broken("Self-healing", f"{victim.life} has ended by itself")
            if not victim.is_up and time.monotonic() - victim.started_at > STUCK_SECONDS:
                raise Broken("Self-healing", f"{victim.life} has taken no append in {STUCK_SECONDS} s")

    def _read_journal(self) -> None:
        slowest = self.report.slowest_restart_seconds
        for entry in self.journal.news():
            self.audit.take(entry)
            for victim in self.victims if entry["event"] == "ack" else ():
                if not victim.is_up and entry["writer"].startswith(f"{victim.life}-"):
                    victim.is_up = True
                    if victim.lives > 1:
                        seconds = round(entry["at"] - victim.started_at, 2)
                        slowest[victim.kind] = max(slowest.get(victim.kind, 0), seconds)
