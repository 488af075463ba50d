"""The real mode: daemons and embedded runtimes on one real store, killed and stopped while they write."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from random import Random
from typing import Literal

from turnkeep.chaos.real.journal import Journal
from turnkeep.chaos.real.run import FolderRun, Run
from turnkeep.chaos.report import Broken, Failure, Report

StoreKind = Literal["folder", "postgres", "pgbouncer"]

_STEPS_SHOWN = 40


def run_real(
    seed: int,
    report: Report,
    going: Callable[[], bool],
    daemons: int = 2,
    restart_seconds: float | None = None,
    store: StoreKind = "folder",
    only_fault: str | None = None,
) -> None:
    """Works in a new temporary folder, which it keeps only if a promise is broken."""
    scratch = Path(tempfile.mkdtemp(prefix="turnkeep-chaos-"))
    with ExitStack() as cleanup, closing(Journal(scratch)) as journal, ExitStack() as servers:
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        run: Run
        if store == "folder":
            run = FolderRun(scratch, journal, Random(seed), report, daemons)
        else:
            from turnkeep.chaos.real.database import ScratchDatabase
            from turnkeep.chaos.real.database_run import DatabaseRun, faults_of

            faults = faults_of(daemons, pooled=store == "pgbouncer", only=only_fault)
            database = ScratchDatabase(servers, pooled=store == "pgbouncer")
            run = DatabaseRun(scratch, journal, Random(seed), report, daemons, database, faults)
        try:
            run.run(going)
            for kind, seconds in report.slowest_restart_seconds.items():
                if restart_seconds is not None and seconds > restart_seconds:
                    raise Broken("Self-healing", f"a restart ({kind}) took {seconds} s to take an append")
        except Broken as broken:
            cleanup.pop_all()
            run.keep_store()
            detail = f"{broken.detail}. The store and the journal are in {scratch}"
            mode = "real" if store == "folder" else store
            replay = f"turnkeep chaos --{mode} --seed {seed} (timing will differ)"
            report.failures.append(Failure(broken.promise, detail, replay, run.steps[-_STEPS_SHOWN:]))
