"""Brings a user's index up to date with the sessions. Appends never write to it: whoever searches does.

A page is read under the session's lock, made into passages under none, and written under the index's. That lock may be
taken while holding a session's, never the other way round.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from turnkeep.actors.messages import Inspect
from turnkeep.actors.supervisor import Supervisor
from turnkeep.core.archive.coverage import DAMAGED_DONE
from turnkeep.core.errors import Overloaded, SessionNotFound
from turnkeep.core.keys import SessionKey
from turnkeep.core.messages.message import Message
from turnkeep.core.operations.history import messages_after
from turnkeep.core.search import passages
from turnkeep.core.store.files.archives import Archives
from turnkeep.core.store.files.disk import names_in
from turnkeep.core.store.files.index import Cursor, Index, IndexFile, Passage, Span, unpack
from turnkeep.core.store.files.layout import LOCK, LOG, escape, unescape, user_dir
from turnkeep.core.store.files.meta import read_meta
from turnkeep.core.store.files.outputs import ToolResults
from turnkeep.core.store.files.session import SessionFiles

R = TypeVar("R")

QUIET_SECONDS = 2.5  # a file changed twice within one tick of its clock keeps its stamp; the coarsest tick is 2 s

_PAGE_MESSAGES = 2000
_CHARS_PER_MESSAGE = 500  # a page of longer ones has fewer
_BACKGROUND_CHARS = 1 << 18  # a longer message waits for a search
_MAX_RACES = 1000


class Page(Struct, frozen=True):
    """What a session has that its cursor has not reached."""

    after: Cursor
    kept: int  # the index is right through this seq
    messages: list[Message]
    has_more: bool


class Change(Struct, frozen=True):
    session_id: str
    before: Cursor | None
    after: Cursor | None  # None: the session is gone
    kept: int = 0
    kept_archives: int = 0
    messages: list[Passage] = []
    memories: list[Passage] = []
    has_more: bool = False


class Follower:
    def __init__(self, supervisor: Supervisor, account: str, user: str, *, in_background: bool = False) -> None:
        self._supervisor, self._store, self._owner = supervisor, supervisor.store, (account, user)
        self._in_background = in_background
        self._races: Counter[str] = Counter()
        self.file = IndexFile(self._store.machine, user_dir(self._store.root, account, user))

    def read(self, session_id: str | None, look: Callable[[Index, dict[str, Cursor]], R]) -> R:
        """Runs `look` once the index has all that was acknowledged before the call, in one session or in all."""
        while True:
            with self.file.open() as index:
                identity, cursors = index.identity, index.cursors(session_id)
            for _ in self.steps(cursors, self.stale(cursors, session_id), _PAGE_MESSAGES):
                pass
            with self.file.open() as index:
                if index.identity == identity:
                    return look(index, cursors if session_id is None else index.cursors(session_id))

    def cursors(self, session_id: str | None = None) -> dict[str, Cursor]:
        with self.file.open() as index:
            return index.cursors(session_id)

    def stale(self, cursors: dict[str, Cursor], session_id: str | None = None) -> list[str]:
        """The sessions that may have changed, found without opening any."""
        stale = [
            id
            for id, cursor in cursors.items()
            if not cursor.stamp or cursor.stamp != self._stamp(cursor.name, cursor.archived)[0]
        ]
        if session_id is not None:
            return stale if cursors else [session_id]
        names = set(names_in(self._store.disk, self.file.sessions_folder))
        for name in sorted(names.difference(cursor.name for cursor in cursors.values())):
            if id := unescape(name):
                stale.append(id)
            elif "~" in name and (meta := read_meta(self._store.disk, self._folder(name))):
                stale.append(meta.session_id)
        return stale

    def steps(self, cursors: dict[str, Cursor], stale: Iterable[str], size: int) -> Iterator[None]:
        """Yields after each write of about `size` messages, and keeps `cursors` as the index has them."""
        waiting = list(stale)
        while waiting:
            changes: list[Change] = []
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

    def trim(self, files: SessionFiles) -> None:
        """Takes out what a rewind has removed. The caller holds the session's lock."""
        id = files.key.id
        cursors = self.cursors(id)
        while id in cursors and self._write(
            [self._change(id, cursors[id], self._look(cursors[id], 0, files))], cursors
        ):
            pass

    def drop(self, session_id: str) -> None:
        with self.file.open() as index:
            index.drop(session_id)

    def _read(self, id: str, cursor: Cursor | None, size: int) -> Change:
        try:
            page = self._supervisor.ask(SessionKey(*self._owner, id), Inspect(partial(self._look, cursor, size)))
        except SessionNotFound:
            return Change(id, cursor, None)
        return self._change(id, cursor, page)

    def _look(self, cursor: Cursor | None, size: int, files: SessionFiles) -> Page:
        cursor = cursor or Cursor(0, files.key.id, escape(files.key.id))
        unchanged = cursor.incarnation == files.meta.incarnation and cursor.seq <= files.head
        kept = cursor.seq if unchanged or not cursor.seq else self._shared(cursor, files)
        messages = _page(files, kept, size) if size else []
        if self._in_background and messages and _chars(messages[0]) > _BACKGROUND_CHARS:
            messages, size = [], 0
        has_more = (messages[-1].seq if messages else kept) < files.head and bool(messages or not size)
        coverage = files.coverage
        settled = coverage.unsettled[0].number - 1 if coverage.unsettled else coverage.count
        done = coverage.base.done if coverage.base and coverage.base.number == settled else None
        done = done or (files.archives.done(settled) if settled else None)
        after = replace(
            cursor,
            stamp=0 if has_more else self._lasting_stamp(cursor.name, files),
            incarnation=files.meta.incarnation,
            seq=(messages[-1].seq if messages else kept) if has_more else files.head,
            archived=files.archived,
            carried=files.newest_archive.carry,
            settled=settled,
            settled_at=done.at if done else 0,
        )
        return Page(after, kept, messages, has_more and size > 0)

    def _shared(self, cursor: Cursor, files: SessionFiles) -> int:
        """After a rewind: a message that is still in its place vouches for all before it."""
        with self.file.open() as index:
            last = index.last(Span.of(False, cursor.number, last=min(cursor.seq, files.head)))
            if last is None:
                return 0
            seq, source = unpack(last)[2], index.passage(last)[0]
        found = messages_after(files, seq - 1, 1, reasoning=False, whole=False)
        return seq if [(m.seq, m.id, m.at) for m in found] == [(seq, source.message_id, source.at)] else 0

    def _change(self, id: str, before: Cursor | None, page: Page) -> Change:
        after, folder = page.after, self._folder(page.after.name)
        results = ToolResults(self._store.disk, folder)
        messages, recalls = passages.of_messages(page.messages, results, after.recalls if page.kept else ())
        kept_archives, memories = self._memories(before if page.kept else None, after)
        after = replace(after, recalls=recalls)
        return Change(id, before, after, page.kept, kept_archives, messages, memories, page.has_more)

    def _memories(self, before: Cursor | None, after: Cursor) -> tuple[int, list[Passage]]:
        """Walks back to where the cursor stood. A `.done` speaks for every archive that it covers."""
        known = (before.settled, before.settled_at) if before else (0, 0)
        if known == (after.settled, after.settled_at):
            return after.settled, []
        archives = Archives(self._store.disk, self._folder(after.name))
        found: list[Passage] = []
        number = after.settled
        while number > 0:
            done = archives.done(number)
            if done and known == (number, done.at):
                break
            if done and done is not DAMAGED_DONE:
                found += passages.of_memories(number, archives.memories(number))
                number = min(number, done.coverage[0]) if done.coverage else number
            number -= 1
        return max(0, number), sorted(found, key=lambda passage: (passage.place, passage.piece))

    def _write(self, changes: list[Change], cursors: dict[str, Cursor]) -> list[str]:
        """Returns the sessions that need another look."""
        again = []
        with self.file.open() as index:
            for change in changes:
                id = change.session_id
                applied = self._apply(index, change)
                self._races[id] += not applied
                if self._races[id] > _MAX_RACES:
                    raise Overloaded(f"session {id!r:.200} keeps changing under the search; try again")
                if change.has_more or not applied:
                    again.append(id)
                if cursor := index.cursor(id):
                    cursors[id] = cursor
                else:
                    cursors.pop(id, None)
        return again

    def _apply(self, index: Index, change: Change) -> bool:
        id, before, after = change.session_id, change.before, change.after
        if index.cursor(id) != before:
            return False
        if after is None:
            index.drop(id)
            return True
        # A rewind changes the incarnation first and clears the index last, so its text cannot slip in between.
        if not self._is_current(after):
            return False
        number, messages, memories = after.number or index.new_number(), after.messages, after.memories
        if before and change.kept < before.seq:
            messages -= index.remove(Span.of(False, number, first=change.kept + 1))
        if before and change.kept_archives < before.settled:
            memories -= index.remove(Span.of(True, number, first=change.kept_archives + 1))
        index.add(False, number, change.messages)
        index.add(True, number, change.memories)
        messages, memories = messages + len(change.messages), memories + len(change.memories)
        index.save(replace(after, number=number, messages=messages, memories=memories))
        return True

    def _is_current(self, cursor: Cursor) -> bool:
        disk, folder = self._store.disk, self._folder(cursor.name)
        meta = read_meta(disk, folder)
        return meta.incarnation == cursor.incarnation if meta else disk.stamp(folder) is not None

    def _lasting_stamp(self, name: str, files: SessionFiles) -> int:
        """0 unless any change is sure to alter it. A busy log is spared the stat, which slows its next fsync."""
        horizon, live = self._store.clock.now() - QUIET_SECONDS, files.live.messages
        if files.coverage.unsettled or (live and live[-1].at > horizon):
            return 0
        stamp, changed_at = self._stamp(name, files.archived)
        return stamp if changed_at < horizon else 0

    def _stamp(self, name: str, archived: int) -> tuple[int, float]:
        """Appends, commits and rewinds write to the log. What changes only an archive writes to the lock."""
        folder, stamp = self._folder(name), self._store.disk.stamp
        log = stamp(f"{folder}/{LOG}")
        lock = stamp(f"{folder}/{LOCK}") if archived else log
        return (hash((log[0], lock[0])), max(log[1], lock[1])) if log and lock else (0, 0)

    def _folder(self, name: str) -> str:
        return f"{self.file.sessions_folder}/{name}"


def _page(files: SessionFiles, after: int, size: int) -> list[Message]:
    """It opens one archive at most, which keeps the lock brief."""
    room = size * _CHARS_PER_MESSAGE
    if after < files.archived:
        holding = files.archives.meta(files.archives.holding(after + 1, files.coverage.count))
        size = max(1, min(size, holding.last_seq - after))
    messages = messages_after(files, after, size, reasoning=False, whole=False)
    for count, message in enumerate(messages):
        room -= _chars(message)
        if count and room < 0:
            return messages[:count]
    return messages


def _chars(message: Message) -> int:
    return 4 * message.tokens + sum(stored.chars for stored in message.stored)
