"""Waiting for Phase 2 on a person's behalf."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from turnkeep.cli import common
from turnkeep.core.errors import Unavailable
from turnkeep.waiting import pauses, timed_out

if TYPE_CHECKING:
    from turnkeep.session import Session

PATIENCE_SECONDS = 300

Wait = Annotated[
    bool, typer.Option("--wait/--no-wait", help="Summarise now, or leave that to a daemon or a later run.")
]
Patience = Annotated[
    float, typer.Option("--timeout", min=0, metavar="SECONDS", help="Give up when one archive takes this long.")
]


def settle(session: "Session", patience_seconds: float) -> None:
    """Returns once every archive is covered. A long backlog may take its time, but a failing model is reported soon."""
    from turnkeep.core.requests import ListTasks

    info = session.info()
    if info.last_error:
        session.retry()
    newest = ListTasks(resource_id=session.id, limit=1)
    total = left = info.uncovered_archives
    with common.progress("Summarising", total) as advance:
        while left:
            for pause in pauses(patience_seconds):
                time.sleep(pause)
                if (info := session.info()).uncovered_archives != left:
                    break
                if info.last_error and session.backend.ask_user(session.key.owner, newest)[0].status == "failed":
                    raise Unavailable(
                        f"the summariser keeps failing: {info.last_error}. The messages are safe, and stay in context; "
                        "the next commit, or a daemon, tries again."
                    )
            else:
                raise timed_out(patience_seconds, info.last_error)
            left = info.uncovered_archives
            advance(max(0, total - left), total)
