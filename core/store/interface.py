"""What a store does. Everything above it speaks of sessions, messages and archives, and never of where they lie.

There are three protocols, one for each kind of user:

    Store          the supervisor, recovery and maintenance: all sessions at once
    SessionStore   one SessionActor: one session's live messages and settings
    ArchiveStore   one ArchiveActor: one session's archives

Any number of processes may use a store at once, and each may die at any moment. Three rules make that safe:

1. A write is durable when it returns. If it raises, or its process dies, it has happened whole or not at all.
2. A write names what it was planned on: the session's `version`, or for an archive, the session's incarnation. If that
   is gone, it raises Stale and changes nothing. A store may keep other writers out from `begin` to `end`, as the
   folder does, and then that is rare. It may as well let them race, as the database does. Then a read in
   mid-operation may raise Stale too, if what it needs has been taken back.
3. Every error is a TurnkeepError, or Busy. A failure of the medium is a StorageError.

tests/core/store/test_contract.py holds every store to this.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

from turnkeep.core.archive.coverage import ArchiveRecords, GapFields
from turnkeep.core.archive.states import Event, Sealed, State
from turnkeep.core.clock import Clock
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.messages.message import Message
from turnkeep.core.policies import SessionConfig
from turnkeep.core.requests import Ask
from turnkeep.core.search.index import SearchIndex
from turnkeep.core.store.records import Branch, Contents, Hint, HintKind, Listed, OutputMeta, SessionMeta, Watchable
from turnkeep.core.store.snapshot import Branching, Output, Snapshot
from turnkeep.core.store.state import SessionState
from turnkeep.core.store.troubles import Check
from turnkeep.core.summary.contract import Memory

AskSession = Callable[[SessionKey, Ask[Any]], Any]

# How an operation starts, in a store whose writers race:
#   hopeful   from what is remembered, if anything is; a write or `confirm` finds out whether that still holds
#   current   from what is stored now
#   alone     the same, and other writers wait until `end`
Approach = Literal["hopeful", "current", "alone"]


class Busy(Exception):
    """Another worker has what was asked for. Look again in `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class ArchiveReader(ArchiveRecords, Protocol):
    """Reads one session's archives. It may remember what never changes, so it is good for one incarnation."""

    def count(self, at_least: int) -> int:
        """How many there are, given that there are `at_least` so many."""

    def holding(self, seq: int, count: int) -> int:
        """The number of the archive whose range has `seq`. It is past `count` if none of the first `count` does."""

    def contents(self, number: int, *, reasoning: bool) -> Contents:
        """`reasoning` is there only until the archive is covered."""

    def memories(self, number: int) -> list[Memory]: ...

    def was_started(self, number: int, incarnation: str) -> bool:
        """Whether its last event was a Started, in this incarnation."""


class OutputReader(Protocol):
    """Reads the tool outputs that one session has stored aside."""

    def ids(self) -> list[tuple[int, str]]:
        """Each with the seq of its message, in order. A crash may have left some that no message names."""

    def meta(self, id: str) -> OutputMeta:
        """Raises NotFound or Damaged."""

    def read(self, meta: OutputMeta) -> str:
        """Raises Damaged."""

    def as_stored(self, id: str) -> Output:
        """Unchecked, for a copy that should keep even what is damaged."""


class SessionReader(Protocol):
    """Reads a session from any thread, and keeps nobody waiting.

    Archives and outputs do not change while the incarnation stays, so read them, and then compare that.
    """

    @property
    def archives(self) -> ArchiveReader: ...

    @property
    def outputs(self) -> OutputReader: ...

    def meta(self) -> SessionMeta | None:
        """None if there is no such session."""

    def archive_count(self, meta: SessionMeta) -> int: ...

    def set_aside(self) -> Iterator[bytes]:
        """What was once found unreadable, and kept."""


class SessionStore(Protocol):
    """One session, for one thread at a time: `begin`, read `state` and write, then `end`.

    After an unforeseen error, call `forget`. The next `begin` then reads everything afresh.
    """

    state: SessionState
    clock: Clock

    @property
    def archives(self) -> ArchiveReader: ...

    @property
    def outputs(self) -> OutputReader: ...

    def begin(self, create: SessionConfig | None = None, approach: Approach = "current") -> bool:
        """Brings `state` up to date with all that anybody has written, at a cost that follows what has changed.

        A missing session is made with the settings `create`, or without them raises SessionNotFound. Returns whether
        it was made.
        """

    def end(self) -> None: ...

    def forget(self) -> None: ...

    def close(self) -> None: ...

    # Reading

    def look_at_archives(self) -> None:
        """Also sees what an operator has done to the archives, which `begin` need not."""

    def reload(self) -> None:
        """Reads everything afresh, without ending."""

    def find(self, id: str) -> Message | None:
        """A message by its id, live or archived."""

    def contents(self, number: int, *, reasoning: bool = False) -> Contents:
        """An archive's messages. Its gaps are reported."""

    def branches(self) -> list[Branch]:
        """Oldest first."""

    def shelved(self, serials: Iterable[int]) -> list[Message]:
        """Those of these messages that are on the shelf, in any order. They name no stored output."""

    def report(self, *gaps: GapFields) -> None:
        """Adds to `state.gaps`. Raises SessionNotFound if what is missing is so because the session was erased."""

    def reader(self) -> SessionReader: ...

    def search_index(self) -> SearchIndex:
        """That of the session's user."""

    # Writing

    def repair(self) -> None:
        """Puts right what `state.needs_repair` stands for. Call it before planning any write."""

    def append(self, version: int, messages: Sequence[Message], outputs: Sequence[Output]) -> None:
        """Stores the messages that come after `state.head`, and the outputs that they name."""

    def confirm(self) -> None:
        """Makes sure that all in `state` is durable. It comes before acknowledging messages that were there already."""

    def replace_live(self, version: int, messages: Sequence[Message], outputs: Sequence[Output]) -> None:
        """Swaps the live messages for other forms of the same, which name these outputs."""

    def save_meta(self, version: int, meta: SessionMeta) -> None:
        """Also sets its `updated_at`, by which `gc` tells that the session is in use."""

    def note_read(self, version: int, meta: SessionMeta) -> None:
        """Saves what a read has worked out, and leaves `updated_at` alone. A read-only store only remembers it."""

    def remove_outputs(self, version: int, ids: Sequence[str]) -> None: ...

    def drop_derived(self) -> None:
        """Removes what the store has worked out from the messages for its own use."""

    def replace(self, version: int, snapshot: Snapshot) -> None:
        """Swaps the whole session for a copy with another incarnation. No byte of the old stays, nor of its index."""

    def drop_leftovers(self) -> None:
        """Removes what writes that were cut short have left, which no read shows."""

    def fork(self, key: SessionKey, snapshot: Snapshot) -> None:
        """As `Store.load`. It never brings back this session's own user, who may have been erased meanwhile."""

    def durable_meta_of(self, key: SessionKey) -> SessionMeta | None:
        """Another session's, or None. If a crash cut its `fork` short, that session is made durable first."""

    def delete(self, version: int) -> None:
        """Removes the session, and ends."""

    # Changes of the archives. Only the ArchiveActor makes them, so each of these is a frame: the store prepares, the
    # body sends the events, and the store finishes. A crash anywhere between loses no message.

    def committing(self, version: int, chunks: Sequence[Sealed], meta: SessionMeta) -> AbstractContextManager[None]:
        """The body seals `chunks`. Then their messages leave `live`, but for the carried, and `meta` is saved."""

    def rewinding(
        self, version: int, archives: int, messages: Sequence[Message], seq: int, branching: Branching | None = None
    ) -> AbstractContextManager[None]:
        """Starts a new incarnation, and the body removes all but the first `archives`. Then all after `seq` goes.

        `messages` are those that are live once the archives are gone, through the head. The messages and branches of
        `branching` are stored in the very step in which those after `seq` go. Stored outputs go with their messages.
        """

    def revising_archives(self, version: int, *, anew: bool) -> AbstractContextManager[None]:
        """The body changes what Phase 2 has left. `anew` starts a new incarnation, so a call under way is dropped."""

    def has_unfinished_archive(self) -> bool:
        """Whether a crash has left the start of the next archive."""

    # Hints

    def has_hint(self, kind: HintKind) -> bool: ...

    def leave_hint(self, kind: HintKind, due: float = 0) -> None:
        """One that is there already stays as it is."""

    def clear_hint(self, kind: HintKind) -> None: ...

    def clear_hints_if_gone(self) -> None:
        """Needs no `begin`. It does nothing while the session exists."""


class ArchiveStore(Protocol):
    """One session's archives, for its ArchiveActor. No method waits for the session's other users."""

    def reader(self) -> SessionReader: ...

    def claim(self) -> bool:
        """Makes this the session's one Phase 2 worker, until `release` or the end of its process.

        Returns False if it held the claim already, so that nobody else can have summarised meanwhile. Raises Busy.
        """

    def release(self) -> None: ...

    def steady(self) -> AbstractContextManager[None]:
        """For a moment, keeps any half-done frame that takes archives back out of sight. It may raise Busy."""

    def apply(self, incarnation: str, event: Event, state: State) -> None:
        """Puts the event's archive into `state`, which the table of transitions has given."""


class Store(Protocol):
    """All the sessions of all users. Threads may share it."""

    clock: Clock
    location: str  # for people to read, so it holds no password
    is_read_only: bool  # every write raises ReadOnly, so no background work is started

    def open(self) -> None:
        """Makes the store if it is missing. Raises UnsupportedFormat if a later release wrote it."""

    def exists(self) -> bool:
        """Whether it has been made. It needs no `open`."""

    def close(self) -> None:
        """Lets go of its connections. It still works afterwards, more slowly, for a summary that comes in late."""

    def is_usable(self) -> bool: ...

    def session(self, key: SessionKey) -> SessionStore: ...

    def archives(self, key: SessionKey) -> ArchiveStore: ...

    def reader(self, key: SessionKey) -> SessionReader: ...

    def search_index(self, owner: UserKey) -> SearchIndex: ...

    def users(self) -> Iterator[UserKey]:
        """They may be very many, and are read as they are asked for."""

    def sessions(self, owner: UserKey, after: str = "", limit: int | None = None) -> list[tuple[str, float]]:
        """Their ids in order, each with the time of its last change."""

    def sessions_with_archives(self, owner: UserKey) -> list[tuple[str, float]]:
        """The same of those that have an archive, in any order. Asking again must not read every session again."""

    def stored_bytes(self, owner: UserKey) -> int:
        """About how much room one user takes."""

    def listed(self, key: SessionKey) -> Listed | None:
        """None if there is no such session. It keeps nobody waiting."""

    def recent(self, owner: UserKey) -> Iterable[Listed]:
        """All their sessions, from the greatest `active_at` and id down. A caller may stop early."""

    def keys(self) -> Iterator[SessionKey]:
        """Of every session, whoever owns it."""

    def load(self, key: SessionKey, snapshot: Snapshot) -> None:
        """Makes a session, which appears whole or not at all. Raises AlreadyExists."""

    def erase_user(self, owner: UserKey) -> None:
        """Removes every byte that belongs to them."""

    def sweep(self) -> None:
        """Finishes the deletions and erasures that a crash has cut short."""

    def hints(self, kind: HintKind | None = None) -> list[Hint]:
        """Of all sessions: the work that may be due."""

    def take_hints(self, seconds: float | None) -> list[Hint]:
        """Those that this process should see to before it asks again in `seconds`, or None if it never will.

        A store may share them out among its processes. What one took and never saw to is soon given to another.
        """

    def hint_changed(self, name: str) -> Hint | None:
        """The hint that a watch has reported a change of, if it is still there."""

    def watch_of_hints(self) -> Watchable | None: ...

    def watch_of_archive(self, key: SessionKey, number: int) -> Watchable | None: ...

    def checks(self, ask: AskSession, *, repairing: bool) -> Iterator[Check]:
        """The doctor's. Their repairs to a session are sent through `ask`."""
