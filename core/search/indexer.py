"""Brings a user's index up to date with their sessions. Appends never write to it: whoever searches does.

Each session has a cursor in the index. A step has three parts, so that nobody waits long:

1. The session's actor reads a page past the cursor (`ReadUnindexed`).
2. The indexer makes passages of it, while nobody waits.
3. One transaction on the index adds them, and moves the cursor, unless somebody else has moved it meanwhile.

A session may wait for the index, as it does to take out what a rewind has removed. The index never waits for a session.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from turnkeep.core.archive.coverage import DAMAGED_DONE
from turnkeep.core.errors import Overloaded, SessionNotFound
from turnkeep.core.keys import UserKey
from turnkeep.core.messages.message import Message
from turnkeep.core.requests import Ask
from turnkeep.core.search import passages
from turnkeep.core.search.hidden import hidden_archives
from turnkeep.core.search.index import Cursor, Index, Passage, Span
from turnkeep.core.store.interface import ArchiveReader, AskSession, Store
from turnkeep.core.store.records import LOST

R = TypeVar("R")

_PAGE_MESSAGES = 2000
_MAX_RACES = 1000


class Unindexed(Struct, frozen=True):
    """What a session has that its cursor has not reached."""

    after: Cursor  # where the cursor stands once this is in
    kept: int  # the index is right through this seq
    messages: list[Message]
    has_more: bool


@dataclass(frozen=True)
class ReadUnindexed(Ask[Unindexed]):
    """Up to `size` messages. With 0 it only finds out how much of the index is still right."""

    cursor: Cursor | None
    size: int
    in_background: bool = False


class _Change(Struct, frozen=True):
    """What one step does to the index for one session."""

    session_id: str
    before: Cursor | None
    after: Cursor | None  # None: the session is gone
    kept: int = 0
    kept_archives: int = 0
    messages: list[Passage] = []
    memories: list[Passage] = []
    has_more: bool = False


class Indexer:
    """For one user, and one piece of work."""

    def __init__(self, store: Store, ask: AskSession, owner: UserKey, *, in_background: bool = False) -> None:
        self._store = store
        self._ask = ask
        self._owner = owner
        self._in_background = in_background
        self._races: Counter[str] = Counter()
        self.index = store.search_index(owner)

    def read(self, session_id: str | None, look: Callable[[Index, dict[str, Cursor]], R]) -> R:
        """Runs `look` once the index has all that was acknowledged before the call, in one session or in all."""
        while True:
            with self.index.open() as index:
                identity = index.identity
                cursors = index.cursors(session_id)
            for _ in self.steps(cursors, self.index.stale(cursors, session_id), _PAGE_MESSAGES):
                pass
            with self.index.open() as index:
                if index.identity == identity:
                    return look(index, cursors if session_id is None else index.cursors(session_id))

    def cursors(self, session_id: str | None = None) -> dict[str, Cursor]:
        with self.index.open() as index:
            return index.cursors(session_id)

    def steps(self, cursors: dict[str, Cursor], stale: Iterable[str], size: int) -> Iterator[None]:
        """Yields after each write of about `size` messages, and keeps `cursors` as the index has them."""
        waiting = list(stale)
        while waiting:
            changes: list[_Change] = []
            room = size
            while waiting and room > 0:
                id = waiting.pop()
                change = self._read(id, cursors.get(id), size)
                if change.after != change.before:
                    changes.append(change)
                    room -= 1 + len(change.messages)
            if changes:
                waiting += self._write(changes, cursors)
            yield

    def trim(self, session_id: str) -> None:
        """Takes out what a rewind has removed, and adds nothing."""
        cursors = self.cursors(session_id)
        while session_id in cursors:
            if not self._write([self._read(session_id, cursors[session_id], 0)], cursors):
                return

    def drop(self, session_id: str) -> bool:
        """Takes out a session that was deleted. Returns whether `purge` has to follow."""
        with self.index.open() as index:
            return index.drop(session_id)

    def purge(self) -> None:
        with self.index.open() as index:
            index.purge()

    def _read(self, id: str, before: Cursor | None, size: int) -> _Change:
        key = self._owner.session(id)
        try:
            page: Unindexed = self._ask(key, ReadUnindexed(before, size, self._in_background))
        except SessionNotFound:
            return _Change(id, before, None)
        reader = self._store.reader(key)
        open_recalls = page.after.recalls if page.kept else ()
        messages, recalls = passages.of_messages(self._store.clock.paced(page.messages), reader.outputs, open_recalls)
        kept_archives, memories = _new_memories(reader.archives, before if page.kept else None, page.after)
        hidden = hidden_archives(reader.archives, before, page.after.incarnation, page.after.archives, page.kept)
        after = replace(page.after, recalls=recalls, hidden=hidden)
        return _Change(id, before, after, page.kept, kept_archives, messages, memories, page.has_more)

    def _write(self, changes: list[_Change], cursors: dict[str, Cursor]) -> list[str]:
        """Returns the sessions that need another look."""
        again = []
        with self.index.open() as index:
            for change in changes:
                id = change.session_id
                applied = self._apply(index, change)
                if not applied:
                    self._races[id] += 1
                if self._races[id] > _MAX_RACES:
                    raise Overloaded(f"session {id!r:.200} keeps changing under the search; try again")
                if change.has_more or not applied:
                    again.append(id)
                cursor = index.cursor(id)
                if cursor:
                    cursors[id] = cursor
                else:
                    cursors.pop(id, None)
        return again

    def _apply(self, index: Index, change: _Change) -> bool:
        id, before, after = change.session_id, change.before, change.after
        if index.cursor(id) != before:
            return False
        if after is None:  # a crash cut its deletion short, or that is under way
            index.drop(id)
            index.purge()
            return True
        # A rewind changes the incarnation first and clears the index last, so its text cannot slip in between.
        meta = self._store.reader(self._owner.session(id)).meta()
        if meta is None or meta.incarnation not in (after.incarnation, LOST):
            return False
        number = after.number or index.new_number()
        messages = after.messages + len(change.messages)
        memories = after.memories + len(change.memories)
        if before and change.kept < before.seq:
            messages -= index.remove(Span.of(False, number, first=change.kept + 1))
        if before and change.kept_archives < before.settled:
            memories -= index.remove(Span.of(True, number, first=change.kept_archives + 1))
        index.add(False, number, change.messages)
        index.add(True, number, change.memories)
        index.save(replace(after, number=number, messages=messages, memories=memories))
        return True


def _new_memories(archives: ArchiveReader, before: Cursor | None, after: Cursor) -> tuple[int, list[Passage]]:
    """The archive through which the index's memories are still right, and the passages of those after it.

    It walks back to where the cursor stood. One record of Phase 2 speaks for every archive that it covers.
    """
    known = (before.settled, before.settled_at) if before else (0, 0)
    if known == (after.settled, after.settled_at):
        return after.settled, []
    found: list[Passage] = []
    number = after.settled
    while number > 0:
        done = archives.done(number)
        if done and known == (number, done.at):
            break
        if done and done != DAMAGED_DONE:
            found += passages.of_memories(number, archives.memories(number), done.at)
            if done.coverage:
                number = min(number, done.coverage[0])
        number -= 1
    return max(0, number), sorted(found, key=lambda passage: (passage.place, passage.piece))
