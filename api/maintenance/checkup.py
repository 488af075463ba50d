"""The doctor: runs every check, mends what it may, and checks that again."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from turnkeep.core.errors import PermissionDenied, SessionNotFound, TurnkeepError
from turnkeep.core.store.files.store import Store
from turnkeep.engine import disk_errors
from turnkeep.maintenance import store_checks
from turnkeep.maintenance.findings import Finding, Report, Trouble
from turnkeep.maintenance.session_checks import SessionCheck
from turnkeep.maintenance.walk import engine_of, places_of, user_folders
from turnkeep.runtime import Runtime, Sessions

Check = Callable[[], Iterable[Trouble]]


def doctor(runtime: Sessions, *, fix: bool = False) -> Report:
    """Reads every file of the store. It changes none unless `fix` is set."""
    engine = engine_of(runtime)
    store, report = engine.store, Report()

    def run(where: str, check: Check) -> None:
        report.findings += _examine(store, where, check, fix)

    def sessions(user: str) -> Iterable[Trouble]:
        for folder, key in places_of(store, user):
            if key is None:
                what = "Neither this folder's name nor its .meta.json says which session it is, so it was not checked."
                yield Trouble(folder, what, "If it is a session, read it once by its id. If not, move it elsewhere.")
                continue
            check = SessionCheck(engine, key)
            run(folder, check.troubles)
            report.sessions += 1
            report.messages += check.messages
            report.archives += check.archives

    with disk_errors():
        if fix and (owner := store_checks.owner_of(store)) != os.geteuid():
            raise PermissionDenied(f"mend the store as its owner, user {owner}, who could not read what you wrote")
        run(store.root, partial(store_checks.permissions, store))
        run(store.root, partial(store_checks.leftovers, engine))
        for user in user_folders(store):
            unnamed = _examine(store, user, partial(sessions, user), fix=False)
            report.findings += unnamed
            run(user, partial(store_checks.index, store, user))
    if isinstance(runtime, Runtime):
        run("settings", partial(store_checks.summariser, runtime.settings, engine.supervisor.summariser))
    report.healthy = all(finding.severity != "problem" for finding in report.findings)
    return report


def _examine(store: Store, where: str, check: Check, fix: bool) -> list[Finding]:
    """Only what a second look no longer finds counts as mended."""
    troubles, mended = _look(where, check), []
    if fix and (mends := [trouble for trouble in troubles if trouble.mend]):
        for trouble in mends:
            with suppress(OSError, TurnkeepError):
                assert trouble.mend
                trouble.mend()
        troubles = _look(where, check)
        left = {(trouble.where, trouble.what) for trouble in troubles}
        mended = [trouble for trouble in mends if (trouble.where, trouble.what) not in left]
    return [
        Finding(
            severity="mended" if position < len(mended) else trouble.severity,
            where=os.fsencode(trouble.where.removeprefix(f"{store.root}/")).decode(errors="backslashreplace"),
            what=trouble.what,
            remedy=trouble.remedy,
            mendable=trouble.mend is not None,
        )
        for position, trouble in enumerate(mended + troubles)
    ]


def _look(where: str, check: Check) -> list[Trouble]:
    try:
        return list(check())
    except SessionNotFound:
        return []
    except OSError as error:
        return [Trouble(error.filename or where, f"It cannot be read: {error.strerror}.", "Check it, and the disk.")]
    except TurnkeepError as error:
        return [Trouble(where, f"It could not be checked: {error.message}.")]
