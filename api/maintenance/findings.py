"""What the doctor says."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from turnkeep.core.results import Reply

RESTORE = "Restore the session's folder from a backup, if you have one. The rest of the session works."


class Finding(Reply):
    """A `note` needs no action. `where` is a path in the store, or "settings"."""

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


class Trouble(NamedTuple):
    """With a `mend`, `remedy` says what that does."""

    where: str
    what: str
    remedy: str = ""
    mend: Callable[[], object] | None = None
    severity: Literal["problem", "note"] = "problem"


def note(where: str, what: str, remedy: str = "") -> Trouble:
    return Trouble(where, what, remedy, severity="note")
