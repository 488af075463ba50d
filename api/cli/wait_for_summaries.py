"""The `--wait` and `--timeout` options of `commit` and `import`: waiting, with a progress bar, for summaries."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from turnkeep.cli import common
from turnkeep.core.errors import Unavailable
from turnkeep.waiting import pauses, timed_out

if TYPE_CHECKING:
    from turnkeep.session import Session

TIMEOUT_SECONDS = 300

Wait = Annotated[
    bool, typer.Option("--wait/--no-wait", help="Summarise now, or leave that to a daemon or a later run.")
]
Timeout = Annotated[
    float, typer.Option("--timeout", min=0, metavar="SECONDS", help="Give up when one archive takes this long.")
]


def wait_until_covered(session: "Session", timeout_seconds: float) -> None:
    """Returns once every archive is covered by a summary.

    The timeout is for each archive, so a long backlog may take its time. A model that keeps failing is reported at
    once.
    """
    from turnkeep.core.requests import ListTasks

    info = session.info()
    if info.last_error:
        session.retry()
    newest = ListTasks(resource_id=session.id, limit=1)
    total = left = info.uncovered_archives
    with common.progress("Summarising", total) as advance:
        while left:
            for pause in pauses(timeout_seconds):
                time.sleep(pause)
                info = session.info()
                if info.uncovered_archives != left:
                    break
                if info.last_error and session.backend.ask_user(session.key.owner, newest)[0].status == "failed":
                    raise Unavailable(
                        f"the summariser keeps failing: {info.last_error}. The messages are safe, and stay in context; "
                        "the next commit, or a daemon, tries again."
                    )
            else:
                raise timed_out(timeout_seconds, info.last_error)
            left = info.uncovered_archives
            advance(max(0, total - left), total)
