"""A real run on a database: replicas and embedded runtimes, while they, their connections and the database fail."""

import shutil
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random

from turnkeep.chaos.real.database import ScratchDatabase
from turnkeep.chaos.real.database_audit import SCHEMAS, DatabaseAudit
from turnkeep.chaos.real.journal import Journal
from turnkeep.chaos.real.proxy import APPEND, COMMIT
from turnkeep.chaos.real.run import Run
from turnkeep.chaos.real.victims import STORE, Daemon, Embedded, Setup, Victim
from turnkeep.chaos.real.writers import Writer
from turnkeep.chaos.report import Report
from turnkeep.core.errors import InvalidArgument

_ROLES = (
    (Writer.share, Writer.contest, Writer.reshape),
    (Writer.share, Writer.contest, Writer.reshape, Writer.collect),
    (Writer.share, Writer.contest, Writer.back_up),
)
# How often each comes. A daemon costs a second to start, and a failover several.
_WEIGHTS = {
    "sigkill_embedded": 10,
    "sigkill_daemon": 4,
    "sigstop_embedded": 6,
    "sigstop_daemon": 4,
    "cut_connections": 4,
    "lost_answer": 8,
    "lost_commit": 4,
    "late_commit": 4,
    "database_crash": 3,
    "standby_promoted": 2,
    "sigkill_pgbouncer": 2,
}
_PAUSE_SECONDS = 0.25  # of a writer, at most
_SUMMARIES_BEFORE_FAULTS = 20
_DONE_BEFORE_FAULTS = {"sync", "fork", "rewind", "redact", "backup"}
_STOP_SECONDS = 2.0  # long enough for another runtime to take over, and to publish
_LONG_STOP_SECONDS = 17.0  # longer than a lease lasts, and than a transaction may idle
_LONG_STOP_EVERY = 12
_TRAP_SECONDS = 2
_RECONNECT_SECONDS = 1  # for which PgBouncer goes on refusing clients after it has lost the database


def faults_of(daemons: int, *, pooled: bool, only: str | None) -> list[str]:
    """Those that such a run can meet."""
    faults = [fault for fault in _WEIGHTS if daemons or not fault.endswith("_daemon")]
    if not pooled:
        faults.remove("sigkill_pgbouncer")
    if only is None:
        return faults
    if only not in faults:
        raise InvalidArgument(f"--fault: expected one of {', '.join(faults)}")
    return [only]


class DatabaseRun(Run):
    audit: DatabaseAudit

    def __init__(
        self,
        scratch: Path,
        journal: Journal,
        rng: Random,
        report: Report,
        daemons: int,
        database: ScratchDatabase,
        faults: list[str],
    ) -> None:
        audit = DatabaseAudit(scratch, report, database)
        setup = Setup(scratch, {store: audit.location(store) for store in SCHEMAS}, _PAUSE_SECONDS, is_database=True)
        victims: list[Victim] = [Embedded(f"embedded{n}", setup, roles) for n, roles in enumerate(_ROLES)]
        victims += [Daemon(f"daemon{n}", setup, (Writer.share, Writer.contest)) for n in range(daemons)]
        super().__init__(journal, rng, report, audit, victims)
        self._scratch, self._database = scratch, database
        self._stopped: dict[Victim, float] = {}  # and when each wakes
        self._stops = 0
        self._disturbed_at = 0.0  # when the last fault of the database or of a connection ended
        self._faults = self._deal(faults)

    def before_faults(self) -> None:
        self._until(lambda: self.audit.check_summaries() >= _SUMMARIES_BEFORE_FAULTS, "too little was summarised")
        self._until(lambda: self.report.operations.keys() >= _DONE_BEFORE_FAULTS, "some operation never succeeded")
        self.audit.check_summarised_once()

    def strike(self) -> None:
        """Each fault falls under load: none comes until an append has been acknowledged since the last."""
        fault = next(self._faults)
        self._until(lambda: self._inject(fault), f"there was nothing to meet {fault}")
        self.report.runs += 1
        ended = time.monotonic()
        self._until(lambda: any(one.acknowledged_at > ended for one in self.victims), "no append was taken")
        self.audit.check_summaries()

    def after_faults(self) -> None:
        """Every process has to get going again by itself."""
        ended = time.monotonic()
        self._until(lambda: not self._stopped, "a process was not woken")
        self._until(lambda: all(one.acknowledged_at > ended for one in self.victims), "a process took no append")

    def look(self) -> None:
        for victim, due in list(self._stopped.items()):
            if time.monotonic() > due:
                del self._stopped[victim]
                victim.signal(signal.SIGCONT)
        super().look()

    def may_have_ended(self, victim: Victim) -> bool:
        """One that cannot reach the database as it starts says so and exits, to be started again."""
        return not victim.is_up and victim.started_at < self._disturbed_at + _RECONNECT_SECONDS

    def keep_store(self) -> None:
        (self._scratch / "postgres.txt").write_text(self._database.log())
        self._database.primary.stop()
        shutil.move(self._database.primary.data, self._scratch / "postgres")

    def _deal(self, faults: list[str]) -> Iterator[str]:
        """One of each kind comes first, so that even a short run has them all."""
        yield from self.rng.sample(faults, len(faults))
        while True:
            yield from self.rng.choices(faults, [_WEIGHTS[fault] for fault in faults])

    def _inject(self, fault: str) -> bool:
        """Returns False if there is nothing for it to strike just now."""
        database = self._database
        proxy = self.rng.choice(database.proxies)
        match fault:
            case "cut_connections":
                proxy.cut_all()
            case "lost_answer" | "lost_commit" | "late_commit":
                if not proxy.cut_at(fault, self.rng.choice((COMMIT, COMMIT, APPEND)), _TRAP_SECONDS):
                    return False
            case "database_crash":
                database.crash()
            case "standby_promoted":
                database.fail_over()
            case "sigkill_pgbouncer":
                database.restart_bouncer()
            case _:
                return self._strike_process(*fault.split("_"))
        self._disturbed_at = time.monotonic()
        self.report.faults[fault] += 1
        self.steps.append(fault)
        return True

    def _strike_process(self, fault: str, kind: str) -> bool:
        running = [one for one in self.victims if one.kind == kind and one.is_up and one not in self._stopped]
        if not running:
            return False
        victim = self.rng.choice(running)
        self.note(fault, victim)
        if fault == "sigkill":
            self.restart(victim)
            self._database.let_time_pass(SCHEMAS[STORE])
            return True
        victim.signal(signal.SIGSTOP)
        self._stops += 1
        if self._stops % _LONG_STOP_EVERY:
            self._database.let_time_pass(SCHEMAS[STORE])
            self._stopped[victim] = time.monotonic() + _STOP_SECONDS
        else:
            self._stopped[victim] = time.monotonic() + _LONG_STOP_SECONDS
        return True
