"""What the actors say to one another. What hosts ask of a SessionActor is in `core.requests`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from turnkeep.core.archive.states import Event
from turnkeep.core.keys import SessionKey
from turnkeep.core.operations.summarise import Answer, Call
from turnkeep.core.requests import Ask
from turnkeep.core.store.records import HintKind, Watchable


class Reminder:
    """A message that only says to look at the store. A sweep finds the same, so it may be dropped or merged."""


@dataclass(frozen=True)
class Stop:
    """To any actor: answer what came before this, then let go of everything."""


# To a SessionActor


@dataclass(frozen=True)
class Reconcile(Reminder):
    """Do whatever the session calls for. `tidied`: Phase 2 found nothing to do at this count of archives."""

    tidied: int | None = None


# To an ArchiveActor


@dataclass(frozen=True)
class ChangeArchives(Ask[None]):
    """Apply these events, in order. The sender knows this incarnation to have `known` archives."""

    incarnation: str
    known: int
    events: Sequence[Event]


@dataclass(frozen=True)
class Work(Reminder):
    """Take Phase 2 a step further."""


@dataclass(frozen=True)
class ArchivesChanged(Reminder):
    """From the runtime that changed them, to the one that summarises. `is_retry`: a host wants a call made now."""

    numbers: tuple[int, ...]
    is_retry: bool


@dataclass(frozen=True)
class Finish:
    """The runtime has closed: publish what has been paid for, and retire."""


@dataclass(frozen=True)
class Calling:
    """From the pool: a call to a model has begun."""

    call: Call


@dataclass(frozen=True)
class Answered:
    """From the pool: a call to the summariser has ended."""

    answer: Answer | None  # None: it was not made after all


# To the RecoveryActor


@dataclass(frozen=True)
class Remind(Reminder):
    """Have this session reconciled after `seconds`."""

    key: SessionKey
    reason: HintKind
    seconds: float


@dataclass(frozen=True)
class Watch(Reminder):
    """Watch these for this session from now on, and nothing else."""

    key: SessionKey
    places: tuple[Watchable, ...]


@dataclass(frozen=True)
class Changed(Reminder):
    """Have this session reconciled now."""

    key: SessionKey


@dataclass(frozen=True)
class HintSeen(Reminder):
    """A watch has reported a change of the hint of this name."""

    name: str


@dataclass(frozen=True)
class Sweep(Reminder):
    """Look at all hints now: a watch has lost events."""


@dataclass(frozen=True)
class Tick(Reminder):
    """A timer is due."""


# To the host


@dataclass(frozen=True)
class SessionEvent:
    """A commit has sealed these archives, or Phase 2 has covered them."""

    kind: Literal["committed", "summarised"]
    account: str
    user: str
    session_id: str
    archive_ids: tuple[str, ...]
