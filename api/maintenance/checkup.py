"""The doctor: runs every check, repairs what it may, and checks that again."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Literal

from turnkeep.core.errors import SessionNotFound, TurnkeepError
from turnkeep.core.results import Reply
from turnkeep.core.store.troubles import Trouble
from turnkeep.maintenance.access import engine_of
from turnkeep.maintenance.live_check import live_troubles
from turnkeep.maintenance.settings_check import settings_troubles
from turnkeep.runtime import Runtime, Sessions

Look = Callable[[], Iterable[Trouble]]


class Finding(Reply):
    """A `note` needs no action. `where` is a place in the store, "settings", or a model's name."""

    severity: Literal["problem", "note", "mended"]
    where: str
    what: str
    remedy: str
    mendable: bool = False


class Report(Reply):
    healthy: bool = True
    sessions: int = 0
    messages: int = 0
    archives: int = 0
    findings: list[Finding] = []  # noqa: RUF012


def doctor(runtime: Sessions, *, fix: bool = False, live: bool = False) -> Report:
    """Reads all that the store holds. It changes nothing unless `fix` is set, and calls no model unless `live` is."""
    engine = engine_of(runtime)
    store = engine.store
    report = Report()

    def examine(where: str, look: Look) -> None:
        repaired, left = _examine(where, look, fix)
        report.findings += [_finding(trouble, "mended", store.location) for trouble in repaired]
        report.findings += [_finding(trouble, trouble.severity, store.location) for trouble in left]

    for check in store.checks(engine.ask, repairing=fix):
        examine(check.where, check.troubles)
        report.sessions += check.sessions
        report.messages += check.messages
        report.archives += check.archives
    if isinstance(runtime, Runtime):
        examine("settings", partial(settings_troubles, runtime.settings, engine.supervisor.summariser))
    if live:
        examine("settings", partial(live_troubles, engine.supervisor.summariser))
    report.healthy = all(finding.severity != "problem" for finding in report.findings)
    return report


def _examine(where: str, look: Look, fix: bool) -> tuple[list[Trouble], list[Trouble]]:
    """The troubles that were repaired, which are those that a second look does not find, and those that are left."""
    troubles = _troubles(where, look)
    repairable = [trouble for trouble in troubles if trouble.repair]
    if not fix or not repairable:
        return [], troubles
    for trouble in repairable:
        assert trouble.repair
        with suppress(TurnkeepError):
            trouble.repair()
    troubles = _troubles(where, look)
    left = {(trouble.where, trouble.what) for trouble in troubles}
    return [trouble for trouble in repairable if (trouble.where, trouble.what) not in left], troubles


def _troubles(where: str, look: Look) -> list[Trouble]:
    try:
        return list(look())
    except SessionNotFound:
        return []
    except TurnkeepError as error:
        return [Trouble(where, f"It could not be checked: {error.message}.")]


def _finding(trouble: Trouble, severity: Literal["problem", "note", "mended"], location: str) -> Finding:
    where = os.fsencode(trouble.where.removeprefix(f"{location}/")).decode(errors="backslashreplace")
    return Finding(
        severity=severity, where=where, what=trouble.what, remedy=trouble.remedy, mendable=trouble.repair is not None
    )
