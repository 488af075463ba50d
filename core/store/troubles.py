"""What a store's checks find, and the repairs that they can ask of a session. No repair removes a message."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from turnkeep.core.requests import Ask
from turnkeep.core.store.records import HintKind


class Trouble(NamedTuple):
    """One finding. With a `repair`, `remedy` says what that does."""

    where: str
    what: str
    remedy: str = ""
    repair: Callable[[], object] | None = None
    severity: Literal["problem", "note"] = "problem"


def note(where: str, what: str, remedy: str = "") -> Trouble:
    """A finding that needs no action."""
    return Trouble(where, what, remedy, severity="note")


class Check(Protocol):
    """A look at one part of a store, which changes nothing and can be repeated. The counts are of what it last read."""

    where: str
    sessions: int
    messages: int
    archives: int

    def troubles(self) -> list[Trouble]: ...


class RepairLog(Ask[None]):
    """Reads the session afresh, and puts right what a crash has left in its live log."""


class RestoreCarried(Ask[None]):
    """Copies the pinned messages and the anchor that the live log has lost back from their archives."""


class DropDerived(Ask[None]):
    """Removes what the store has derived from the session's messages. It is made again when needed."""


class RemoveUnfinishedArchive(Ask[None]):
    """Removes the start of an archive that a crash has left."""


@dataclass(frozen=True)
class LeaveHint(Ask[None]):
    kind: HintKind


@dataclass(frozen=True)
class TidyArchive(Ask[None]):
    """Removes the reasoning of an archive that is covered."""

    number: int


@dataclass(frozen=True)
class RewriteOverview(Ask[None]):
    """Replaces the lost overview or record of an old archive, which contexts no longer use."""

    number: int


@dataclass(frozen=True)
class RemoveOrphan(Ask[None]):
    """Removes a stored output, unless the message at `seq` names it."""

    seq: int
    id: str
