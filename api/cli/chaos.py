"""`turnkeep chaos`."""

import time
from collections.abc import Callable
from importlib.util import find_spec
from itertools import count
from typing import TYPE_CHECKING, Annotated

import typer

from turnkeep.cli import common

if TYPE_CHECKING:
    from turnkeep.chaos.real import StoreKind
    from turnkeep.chaos.report import Report

_DEFAULT_SECONDS = 10
_PROGRESS_EVERY_SECONDS = 2

Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The first seed. The next ones follow it.")]
Seconds = Annotated[
    float | None, typer.Option(min=0, metavar="S", help=f"How long to go on. Default: {_DEFAULT_SECONDS}.")
]
Runs = Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this many seeds, real kills or faults.")]
Real = Annotated[bool, typer.Option("--real", help="Kill and stop real processes, in a temporary folder.")]
Postgres = Annotated[bool, typer.Option("--postgres", help="A real run on a scratch PostgreSQL, which fails too.")]
PgBouncer = Annotated[bool, typer.Option("--pgbouncer", help="The same, behind PgBouncer in transaction mode.")]
Fault = Annotated[str | None, typer.Option(metavar="NAME", help="Only this fault, in a run on a database.")]
Daemons = Annotated[
    int | None, typer.Option(min=0, max=16, metavar="N", help="Daemons in a real run. Default: 2, or 3 on a database.")
]
RestartSeconds = Annotated[
    float | None, typer.Option(min=0, metavar="S", help="Fail a real run if a restart takes longer to take an append.")
]
Exhaustive = Annotated[bool, typer.Option("--exhaustive", help="Crash at every disk operation, and again in recovery.")]
Scenario = Annotated[str | None, typer.Option(metavar="NAME", help="Only this one of the exhaustive scenarios.")]
Unused = Annotated[str | None, typer.Option("--data", metavar="DIR", help="Ignored: no store of yours is touched.")]


def chaos(
    seed: Seed = 0,
    seconds: Seconds = None,
    runs: Runs = None,
    real: Real = False,
    postgres: Postgres = False,
    pgbouncer: PgBouncer = False,
    fault: Fault = None,
    daemons: Daemons = None,
    restart_seconds: RestartSeconds = None,
    exhaustive: Exhaustive = False,
    scenario: Scenario = None,
    data: Unused = None,
    as_json: common.AsJson = False,
) -> None:
    """Inject faults, and check that every promise holds. It exits with 1 if one is broken."""
    from turnkeep.chaos.report import Report

    store: StoreKind = "folder"
    counted = "kill" if real else "seed"
    if postgres or pgbouncer:
        store = "pgbouncer" if pgbouncer else "postgres"
        real, counted = True, "fault"
    elif fault:
        raise typer.BadParameter("--fault needs --postgres or --pgbouncer")
    if real and (exhaustive or scenario):
        raise typer.BadParameter("a real run and --exhaustive are two modes; pass only one")
    report = Report()
    if exhaustive or scenario:
        counted = "run"
        _exhaustive(report, scenario, _pacer(report, float("inf"), None))
    else:
        if seconds is None:
            seconds = float("inf") if runs else _DEFAULT_SECONDS
        going = _pacer(report, seconds, runs)
        if real:
            _real(report, seed, going, daemons, restart_seconds, store, fault)
        else:
            _seeded(report, seed, going)
    if as_json:
        common.print_json(report)
    else:
        common.say("\n".join(report.lines(counted)))
    if report.failures:
        raise typer.Exit(1)


def _pacer(report: "Report", seconds: float, runs: int | None) -> Callable[[], bool]:
    """What it returns shows progress now and then, and says whether to go on. Time starts at its first call."""
    times: dict[str, float] = {}

    def going() -> bool:
        now = time.monotonic()
        elapsed = now - times.setdefault("start", now)
        if now - times.setdefault("shown", now) >= max(_PROGRESS_EVERY_SECONDS, elapsed / 10):
            times["shown"] = now
            common.warn(f"{elapsed:.0f} s: {report.counts()}")
        return not report.failures and (not report.runs or elapsed < seconds) and report.runs != runs

    return going


def _seeded(report: "Report", first: int, going: Callable[[], bool]) -> None:
    from turnkeep.chaos.seeded import run_seed

    seeds = count(first)
    while going():
        run_seed(next(seeds), report)


def _exhaustive(report: "Report", only: str | None, going: Callable[[], bool]) -> None:
    from turnkeep.chaos.exhaustive import run_crashes, run_errors
    from turnkeep.chaos.flatness import run_flatness
    from turnkeep.chaos.scenarios import SCENARIOS

    if only and only not in SCENARIOS:
        raise typer.BadParameter(f"--scenario: expected one of {', '.join(SCENARIOS)}")
    for scenario in [only] if only else SCENARIOS:
        for run in (run_crashes, run_errors):
            if going():
                run(scenario, report)
    if not only:
        run_flatness(report)


def _real(
    report: "Report",
    seed: int,
    going: Callable[[], bool],
    daemons: int | None,
    limit: float | None,
    store: "StoreKind",
    fault: str | None,
) -> None:
    from turnkeep.chaos.real import run_real

    if daemons is None:
        daemons = 2 if store == "folder" else 3
    if store != "folder" and not find_spec("psycopg"):
        raise typer.BadParameter("a run on PostgreSQL needs psycopg; run: pip install 'turnkeep[postgres]'")
    if daemons:
        import turnkeep.server.daemon  # noqa: F401  (says which extra is missing, if one is)
    run_real(seed, report, going, daemons, limit, store, fault)


commands = [chaos]
