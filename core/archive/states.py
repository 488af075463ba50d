"""Every way in which an archive changes: its states, the events that can befall it, and the table that joins them.

Nothing changes an archive but an event. The ArchiveActor finds the archive's state, looks the pair up in `TRANSITIONS`,
and has the store put the archive into the state that it finds there. A pair with no row is refused.

    absent      There is no such archive, or only the unfinished start of one.
    pending     Phase 1 has made it. Its messages are still in context, as they were.
    failed      A call to summarise it has failed. That only says when and how to try again: its messages stay too.
    completed   An overview covers it: its own, or that of a later archive which was summarised in the same call.
    invalid     It was completed, but the overview has since been lost or altered. No event leads here, only damage.

Many rows lead back to the state that they start from. They are there because events are repeated after a crash or an
error, and because a host's request can cross with the end of a call.
"""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from turnkeep.core.archive.coverage import ArchiveMeta, Coverage, Done, Failure
from turnkeep.core.errors import Stale
from turnkeep.core.keys import archive_id
from turnkeep.core.messages.message import Message
from turnkeep.core.summary.contract import Memory

State = Literal["absent", "pending", "failed", "completed", "invalid"]


class Summary(Struct, frozen=True):
    """All that Phase 2 leaves with an archive. A hidden archive has no overview."""

    done: Done
    overview: str = ""
    memories: tuple[Memory, ...] = ()


@dataclass(frozen=True)
class Event:
    """Something that befalls the archive of this number."""

    number: int


@dataclass(frozen=True)
class Sealed(Event):
    """A commit has cut this chunk. `messages` are those carried into it, then its own."""

    meta: ArchiveMeta
    messages: tuple[Message, ...]


class Started(Event):
    """A call to a model has begun with it. The store notes that until the next event.

    Whoever claims Phase 2 and finds the note knows that a process ended during that call.
    """


@dataclass(frozen=True)
class Summarised(Event):
    """A call has succeeded. Of several archives that it took, only the last holds the `summary`."""

    summary: Summary | None


@dataclass(frozen=True)
class Failed(Event):
    """A call has failed."""

    failure: Failure


class Retried(Event):
    """The host wants the next call made now."""


class Redone(Event):
    """The host wants it summarised again, from nothing."""


class Tidied(Event):
    """A crash may have left its reasoning, or the record of a failure, behind after it was covered."""


class Removed(Event):
    """A rewind has taken its messages back, or a crash has left it half made."""


TRANSITIONS: dict[tuple[State, type[Event]], State] = {
    ("absent", Sealed): "pending",
    ("absent", Removed): "absent",
    ("pending", Started): "pending",
    ("pending", Summarised): "completed",
    ("pending", Failed): "failed",
    ("pending", Retried): "pending",
    ("pending", Redone): "pending",
    ("pending", Removed): "absent",
    ("failed", Started): "failed",
    ("failed", Summarised): "completed",
    ("failed", Failed): "failed",
    ("failed", Retried): "pending",
    ("failed", Redone): "pending",
    ("failed", Removed): "absent",
    ("invalid", Started): "invalid",
    ("invalid", Summarised): "completed",
    ("invalid", Failed): "invalid",
    ("invalid", Retried): "invalid",
    ("invalid", Redone): "pending",
    ("invalid", Removed): "absent",
    ("completed", Summarised): "completed",
    ("completed", Failed): "completed",
    ("completed", Retried): "completed",
    ("completed", Redone): "pending",
    ("completed", Tidied): "completed",
    ("completed", Removed): "absent",
}


def states_in(coverage: Coverage, numbers: set[int]) -> dict[int, State]:
    """The state of each of these archives."""
    states: dict[int, State] = {}
    for number in numbers:
        states[number] = "completed" if number <= coverage.count else "absent"
    for archive in coverage.unsettled:
        if archive.number in numbers:
            states[archive.number] = archive.stage
    return states


def next_state(state: State, event: Event) -> State:
    """Raises Stale if the event cannot befall an archive in this state: its sender's knowledge is out of date."""
    try:
        return TRANSITIONS[state, type(event)]
    except KeyError:
        what = type(event).__name__.lower()
        raise Stale(f"{archive_id(event.number)} is {state}, so it cannot be {what}; try again") from None
