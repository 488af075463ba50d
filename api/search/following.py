"""Brings a user's index up to date with the sessions. Appends never write to it: whoever searches does.

A page is read under the session's lock, made into passages under none, and written under the index's. That lock may be
taken while holding a session's, never the other way round.
"""

from collections.abc import Iterable, Iterator
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from turnkeep.actors.messages import Inspect
from turnkeep.actors.supervisor import Supervisor
from turnkeep.core.coverage import DAMAGED_DONE
from turnkeep.core.errors import SessionNotFound
from turnkeep.core.messages import Message
from turnkeep.core.operations.history import messages_after
from turnkeep.core.store.archives import Archives
from turnkeep.core.store.disk import names_in
from turnkeep.core.store.index import Cursor, Index, IndexFile, Passage, Span, unpack
from turnkeep.core.store.layout import LOCK, LOG, SessionKey, escape, unescape, user_dir
from turnkeep.core.store.meta import read_meta
from turnkeep.core.store.session import SessionFiles
from turnkeep.core.store.tool_results import ToolResults
from turnkeep.search import passages

PAGE_MESSAGES = 1000
QUIET_SECONDS = 2.5  # a file changed twice within one tick of its clock keeps its stamp; the coarsest tick is 2 s

_PAGE_CHARS = 1 << 20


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
    def __init__(self, supervisor: Supervisor, account: str, user: str) -> None:
        self._supervisor, self._store, self._owner = supervisor, supervisor.store, (account, user)
        self.file = IndexFile(self._store.machine, user_dir(self._store.root, account, user))

    def catch_up(self, session_id: str | None = None) -> dict[str, Cursor]:
        """Returns the cursors, once the index has all that was acknowledged before the call."""
        cursors = self.cursors(session_id)
        for _ in self.steps(cursors, self.stale(cursors, session_id), PAGE_MESSAGES):
            pass
        return cursors

    def cursors(self, session_id: str | None = None) -> dict[str, Cursor]:
        with self.file.open() as index:
            if session_id is None:
                return index.cursors()
            return {session_id: cursor} if (cursor := index.cursor(session_id)) else {}

    def stale(self, cursors: dict[str, Cursor], session_id: str | None = None) -> list[str]:
        """The sessions that may have changed, found without opening any."""
        stale = [
            id for id, cursor in cursors.items() if not cursor.stamp or cursor.stamp != self._stamp(cursor.name)[0]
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
        while id in cursors and cursors[id].incarnation != files.meta.incarnation:
            if not self._write([self._change(id, cursors[id], self._look(cursors[id], 0, files))], cursors):
                return
            if self._incarnation(escape(id)) != files.meta.incarnation:
                return self.drop(id)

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
        cursor = cursor or Cursor(0, escape(files.key.id))
        unchanged = cursor.incarnation == files.meta.incarnation and cursor.seq <= files.head
        kept = cursor.seq if unchanged or not cursor.seq else self._shared(cursor, files)
        messages = _first(messages_after(files, kept, size, reasoning=False, whole=False)) if size else []
        has_more = (messages[-1].seq if messages else kept) < files.head and bool(messages or not size)
        coverage = files.coverage
        settled = coverage.unsettled[0].number - 1 if coverage.unsettled else coverage.count
        done = coverage.base.done if coverage.base and coverage.base.number == settled else None
        done = done or (files.archives.done(settled) if settled else None)
        after = replace(
            cursor,
            stamp="" if has_more else self._lasting_stamp(cursor.name, files),
            incarnation=files.meta.incarnation,
            seq=(messages[-1].seq if messages else kept) if has_more else files.head,
            archived=files.archived,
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
                if not self._apply(index, change) or change.has_more:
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
        if self._incarnation(after.name) != after.incarnation:
            return False
        number, messages, memories = after.number or index.new_number(), after.messages, after.memories
        if before and change.kept < before.seq:
            messages -= index.remove(Span.of(False, number, first=change.kept + 1))
        if before and change.kept_archives < before.settled:
            memories -= index.remove(Span.of(True, number, first=change.kept_archives + 1))
        index.add(False, number, change.messages)
        index.add(True, number, change.memories)
        messages, memories = messages + len(change.messages), memories + len(change.memories)
        index.save(id, replace(after, number=number, messages=messages, memories=memories))
        return True

    def _incarnation(self, name: str) -> str | None:
        meta = read_meta(self._store.disk, self._folder(name))
        return meta.incarnation if meta else "lost" if self._store.disk.stamp(self._folder(name)) else None

    def _lasting_stamp(self, name: str, files: SessionFiles) -> str:
        """Empty unless any change is sure to alter it. A busy log is spared the stat, which slows its next fsync."""
        horizon, live = self._store.clock.now() - QUIET_SECONDS, files.live.messages
        if files.coverage.unsettled or (live and live[-1].at > horizon):
            return ""
        stamp, changed_at = self._stamp(name)
        return stamp if changed_at < horizon else ""

    def _stamp(self, name: str) -> tuple[str, float]:
        """An append writes to the log, and every other change to the lock."""
        folder, stamp = self._folder(name), self._store.disk.stamp
        log, lock = stamp(f"{folder}/{LOG}"), stamp(f"{folder}/{LOCK}")
        return (f"{log[0]}{lock[0]}", max(log[1], lock[1])) if log and lock else ("", 0)

    def _folder(self, name: str) -> str:
        return f"{self.file.sessions_folder}/{name}"


def _first(messages: list[Message]) -> list[Message]:
    chars = 0
    for count, message in enumerate(messages, 1):
        chars += 4 * message.tokens + sum(stored.chars for stored in message.stored)
        if chars > _PAGE_CHARS:
            return messages[:count]
    return messages
