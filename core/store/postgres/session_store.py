"""Each write to a session: one transaction, which starts with the version check.

A connection can break after the COMMIT has been sent and before it is answered. Neither answer may then be guessed: a
write that is taken as failed is made again and doubled, and one that is taken as done may be lost. But each write
leaves its own random nonce, so the database can be asked:

    The session has                         So the write
    this write's nonce                       happened
    the nonce that the write was to replace  did not happen, and is Stale, so that its actor plans it again
    neither                                 may have happened and been written over; the caller is told just that

Asking takes the session's lock, so it waits for a COMMIT that is still under way. A write of a single statement
may not even have arrived yet. So that is first sent again, after which the lost one can only find its version gone.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from turnkeep.core.archive.states import Sealed
from turnkeep.core.errors import Stale, StorageError
from turnkeep.core.keys import SessionKey
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.turns import Timeline
from turnkeep.core.persistent import to_json
from turnkeep.core.store.postgres.archive_store import Changes, Frames, change_archive
from turnkeep.core.store.postgres.database import CommitUnanswered, ConnectionLost
from turnkeep.core.store.postgres.index import PostgresSearchIndex, stamp_of
from turnkeep.core.store.postgres.leases import LeaseKeeper
from turnkeep.core.store.postgres.loading import leave_hint, load_snapshot, write_snapshot
from turnkeep.core.store.postgres.reader import PostgresReader
from turnkeep.core.store.postgres.rows import HERE, SessionRows, new_nonce, records
from turnkeep.core.store.postgres.session import Seen, SessionInMemory
from turnkeep.core.store.postgres.writing import (
    json_or_null,
    put_branches,
    put_messages,
    put_outputs,
    seqs_with_reasoning,
)
from turnkeep.core.store.records import Branch, HintKind, SessionMeta
from turnkeep.core.store.snapshot import Branching, Output, Snapshot

_APPEND = """
SELECT turnkeep.append(
    %(owner)s, %(session)s, %(planned_on)s, %(holder)s, %(version)s, %(first_seq)s, %(at)s,
    %(messages)b, %(with_reasoning)b::bigint[], %(output_ids)b, %(output_metas)b::bytea[], %(outputs)b::bytea[]
)
"""
_NEW_VERSION = f"UPDATE turnkeep.sessions SET version = %(nonce)s, edit = %(nonce)s, shape = %(shape)s WHERE {HERE}"
_SAVE_META = f"""
UPDATE turnkeep.sessions SET meta = %(meta)b, incarnation = %(incarnation)s, archives = %(archives)s,
    archived = %(archived)s, changed_at = %(at)s
WHERE {HERE}
"""
_SAVE_META_ALONE = f"""
UPDATE turnkeep.sessions
SET version = %(nonce)s, edit = %(nonce)s, meta = %(meta)b, incarnation = %(incarnation)s, changed_at = %(at)s
WHERE {HERE} AND (SELECT turnkeep.is_current(%(owner)s, %(session)s, %(planned_on)s, %(holder)s)) RETURNING true
"""
_FOUND_APPEND = f"""
SELECT incarnation, (SELECT version FROM turnkeep.messages WHERE {HERE} AND seq = %(seq)s)
FROM turnkeep.sessions WHERE {HERE}
"""


class PostgresSessionStore(SessionInMemory):
    """A SessionStore."""

    def __init__(self, rows: SessionRows, frames: Frames, keeper: LeaseKeeper) -> None:
        super().__init__(rows, keeper)
        self._frames = frames

    def reader(self) -> PostgresReader:
        return PostgresReader(self.rows)

    def search_index(self) -> PostgresSearchIndex:
        stamp = stamp_of(self._seen.version, self._seen.progress)
        return PostgresSearchIndex(self.rows.database, self.clock, self.rows.key.owner, stamp)

    def branches(self) -> list[Branch]:
        found = self.rows.run(f"SELECT branches, incarnation FROM turnkeep.sessions WHERE {HERE}")
        if not found or found[0][1] != self.state.meta.incarnation:
            self.archives.check_unchanged()
        return records(found[0][0], Branch)

    def shelved(self, serials: Iterable[int]) -> list[Message]:
        wanted = list(serials)
        if not wanted:
            return []
        statement = f"SELECT data FROM turnkeep.shelf WHERE {HERE} AND serial = ANY(%(serials)s::bigint[])"
        found = self.rows.run(statement, serials=wanted)
        self.archives.check_unchanged()
        return records(self.clock.paced([data for (data,) in found]), Message)

    def append(self, version: int, messages: Sequence[Message], outputs: Sequence[Output]) -> None:
        self._check(version)
        nonce = new_nonce(self.clock)
        values = self.rows.here | {
            "planned_on": version,
            "holder": self._turn.holder,
            "version": nonce,
            "first_seq": messages[0].seq,
            "at": messages[-1].at,
            "messages": [to_json(message) for message in self.clock.paced(messages)],
            "with_reasoning": seqs_with_reasoning(messages) or None,
            "output_ids": [output.id for output in outputs] or None,
            "output_metas": [json_or_null(output.meta) for output in outputs] or None,
            "outputs": [output.data for output in outputs] or None,
        }
        try:
            [(is_stored,)] = self.rows.database.run_once(_APPEND, values)
        except CommitUnanswered:
            [(is_stored,)] = self.rows.database.run(_APPEND, values)
            is_stored = is_stored or self._was_appended(messages[0].seq, nonce)
        if not is_stored:
            raise _stale()
        seen, self._seen = self._seen, Seen()
        self.state.extend(self.clock.paced(messages))
        self._know(Seen(nonce, seen.edit, seen.shape, seen.progress, messages[-1].seq, nonce))

    def replace_live(self, version: int, messages: Sequence[Message], outputs: Sequence[Output]) -> None:
        state = self.state
        known = {message.seq: message for message in state.live.messages}
        with self._reshaping(version) as nonce:
            put_messages(self.rows, nonce, [message for message in messages if message is not known.get(message.seq)])
            put_outputs(self.rows, outputs)
            self._set_carry(messages, state.archived)

    def save_meta(self, version: int, meta: SessionMeta) -> None:
        """One statement, since reading a context may call for it."""
        self._check(version)
        nonce = new_nonce(self.clock)
        meta = replace(meta, updated_at=self.clock.now())
        values = self.rows.here | {"planned_on": version, "holder": self._turn.holder, "nonce": nonce}
        values |= {"meta": to_json(meta), "incarnation": meta.incarnation, "at": meta.updated_at}
        try:
            is_stored = bool(self.rows.database.run_once(_SAVE_META_ALONE, values))
        except CommitUnanswered:
            is_stored = bool(self.rows.database.run(_SAVE_META_ALONE, values)) or self._was_edited(nonce, self._seen)
        if not is_stored:
            raise _stale()
        self.state.adopt(meta)
        self.state.changes += 1
        self._know(self._seen._replace(version=nonce, edit=nonce))

    def note_read(self, version: int, meta: SessionMeta) -> None:
        with self._writing(version):
            self.rows.run(f"UPDATE turnkeep.sessions SET meta = %(meta)b WHERE {HERE}", meta=to_json(meta))
        self.state.adopt(meta)
        self.state.changes += 1

    def remove_outputs(self, version: int, ids: Sequence[str]) -> None:
        with self._writing(version):
            self.rows.run(f"DELETE FROM turnkeep.outputs WHERE {HERE} AND id = ANY(%(ids)s::text[])", ids=list(ids))

    def drop_derived(self) -> None:
        """There is nothing that is not written with what it is derived from."""

    def replace(self, version: int, snapshot: Snapshot) -> None:
        with self._reshaping(version) as nonce:
            write_snapshot(self.rows, snapshot, nonce)
            leave_hint(self.rows, "work")
            self.search_index().remove()

    def drop_leftovers(self) -> None:
        """A write that is cut short leaves nothing."""

    def fork(self, key: SessionKey, snapshot: Snapshot) -> None:
        rows = SessionRows(self.rows.database, self.clock, key)
        self.archives.check_unchanged()
        load_snapshot(rows, snapshot, may_make_user=key.owner != self.rows.key.owner)

    def durable_meta_of(self, key: SessionKey) -> SessionMeta | None:
        return PostgresReader(SessionRows(self.rows.database, self.clock, key)).meta()

    def delete(self, version: int) -> None:
        with self._writing(version, deletes=True):
            for table in ("messages", "sessions"):
                self.rows.run(f"DELETE FROM turnkeep.{table} WHERE {HERE}")
        self.forget()

    @contextmanager
    def committing(self, version: int, chunks: Sequence[Sealed], meta: SessionMeta) -> Iterator[None]:
        """No message moves. The session's row only says that fewer are live."""
        state, newest = self.state, chunks[-1]
        with self._frame(version) as changes:
            yield
        live = state.live_after_sealing(newest.meta)
        with self._writing(version, reshapes=True):
            self._change_archives(changes)
            meta = self._write_meta(replace(meta, archives=newest.number, archived=newest.meta.last_seq))
            self._set_carry(live, newest.meta.last_seq)
        seen, self._seen = self._seen, Seen()
        for chunk in chunks:
            self.archives.remember(chunk.number, chunk.meta)
        state.take_sealed(chunks)
        state.adopt(meta)
        state.live = Timeline(self.clock.paced(live))
        state.had_query = newest.meta.had_query or bool(state.live.anchors)
        state.changes += 1
        self._lookup.forget_live()
        self.archives.uncovered = range(state.coverage.settled + 1, newest.number + 1)
        self._know(seen)

    @contextmanager
    def rewinding(
        self, version: int, archives: int, messages: Sequence[Message], seq: int, branching: Branching | None = None
    ) -> Iterator[None]:
        rows, state = self.rows, self.state
        with self._frame(version) as changes:
            yield
        meta = branching.meta if branching else replace(state.meta, incarnation=self.clock.nonce())
        archived = self.archives.meta(archives).last_seq
        live = [message for message in messages if message.seq <= seq]
        kept = tuple(live) if archives == state.coverage.count and live and live[-1].seq > archived else ()
        with self._reshaping(version, kept) as nonce:
            self._change_archives(changes)
            rows.run(f"DELETE FROM turnkeep.messages WHERE {HERE} AND seq > %(seq)s", seq=seq)
            if branching:
                live += branching.messages
                put_messages(rows, nonce, branching.messages)
                put_outputs(rows, branching.outputs)
                unshelve = f"DELETE FROM turnkeep.shelf WHERE {HERE} AND serial = ANY(%(serials)s::bigint[])"
                rows.run(unshelve, serials=list(branching.unshelve))
                put_branches(rows, branching.branches, branching.shelve)
            named = {stored.id for message in live for stored in message.stored}
            unnamed = [id for at, id in self.outputs.ids() if at > seq and id not in named]
            rows.run(f"DELETE FROM turnkeep.outputs WHERE {HERE} AND id = ANY(%(ids)s::text[])", ids=unnamed)
            self._write_meta(replace(meta, archives=archives, archived=archived))
            self._set_carry(live, archived)
            head = max(archived, live[-1].seq if live else 0)
            active_at = max(meta.created_at, live[-1].at if live else self.archives.meta(archives).at)
            move_head = f"UPDATE turnkeep.sessions SET head = %(head)s, active_at = %(at)s WHERE {HERE}"
            rows.run(move_head, head=head, at=active_at)

    @contextmanager
    def revising_archives(self, version: int, *, anew: bool) -> Iterator[None]:
        with self._frame(version) as changes:
            yield
        with self._reshaping(version):
            self._change_archives(changes)
            if anew:
                self._write_meta(replace(self.state.meta, incarnation=self.clock.nonce()))

    def has_unfinished_archive(self) -> bool:
        return False

    def has_hint(self, kind: HintKind) -> bool:
        return bool(self.rows.run(f"SELECT true FROM turnkeep.hints WHERE {HERE} AND kind = %(kind)s", kind=kind))

    def leave_hint(self, kind: HintKind, due: float = 0) -> None:
        leave_hint(self.rows, kind, due)

    def clear_hint(self, kind: HintKind) -> None:
        """Not if what it points to may have come about since this session was read."""
        delete = f"DELETE FROM turnkeep.hints WHERE {HERE} AND kind = %(kind)s"
        if kind == "idle":
            with self._writing(self.state.version):  # an edit, since other processes remember that it is there
                self.rows.run(delete, kind=kind)
        else:
            unchanged = f"SELECT FROM turnkeep.sessions WHERE {HERE} AND shape = %(shape)s FOR NO KEY UPDATE"
            self.rows.run(f"{delete} AND EXISTS ({unchanged})", kind=kind, shape=self._seen.shape)

    def clear_hints_if_gone(self) -> None:
        """They go with the session."""

    def _check(self, version: int) -> None:
        """Against what this process knows. The database checks against what all know."""
        if version != self._seen.version:
            raise _stale()

    @contextmanager
    def _frame(self, version: int) -> Iterator[Changes]:
        self._check(version)
        with self._frames.collecting(self.rows.key) as changes:
            yield changes

    @contextmanager
    def _writing(self, version: int, *, reshapes: bool = False, deletes: bool = False) -> Iterator[int]:
        """The transaction of any write but an append. It gives the write's nonce."""
        self._check(version)
        rows, before = self.rows, self._seen
        nonce = new_nonce(self.clock)
        shape = nonce if reshapes else before.shape
        try:
            with rows.database.transaction(rows.owner):
                is_current = "SELECT turnkeep.is_current(%(owner)s, %(session)s, %(version)s, %(holder)s)"
                if not rows.value(is_current, version=version, holder=self._turn.holder):
                    raise _stale()
                rows.run(_NEW_VERSION, nonce=nonce, shape=shape)
                yield nonce
        except ConnectionLost:
            self._seen = Seen()
            raise _stale() from None
        except CommitUnanswered:
            if not self._was_edited(None if deletes else nonce, before):
                self._seen = Seen()
                raise _stale() from None
        if self._seen is before:  # or the body has read the session afresh
            self._know(before._replace(version=nonce, edit=nonce, shape=shape))

    @contextmanager
    def _reshaping(self, version: int, kept: Sequence[Message] = ()) -> Iterator[int]:
        """A write after which the session is read afresh, before anybody else can have changed it.

        `kept` are the first live messages, if the write leaves them as they are.
        """
        with self._writing(version, reshapes=True) as nonce:
            yield nonce
            if kept:
                self.reload_after(kept, nonce)
            else:
                self.reload()

    def _was_edited(self, nonce: int | None, before: Seen) -> bool:
        """A session that was deleted has no nonce."""
        found = self.rows.value(f"SELECT edit FROM turnkeep.sessions WHERE {HERE} FOR NO KEY UPDATE")
        if found not in (nonce, before.edit):
            raise StorageError("the connection was lost during a change, which may have happened; see the session")
        return bool(found == nonce)

    def _was_appended(self, seq: int, nonce: int) -> bool:
        found = self.rows.run(_FOUND_APPEND, seq=seq)
        if found and found[0][1] == nonce:
            return True
        if found and found[0][0] != self.state.meta.incarnation:
            raise StorageError("the connection was lost during an append, which may have happened; see the history")
        return False

    def _write_meta(self, meta: SessionMeta) -> SessionMeta:
        meta = replace(meta, updated_at=self.clock.now())
        values = {"incarnation": meta.incarnation, "archives": meta.archives, "archived": meta.archived}
        self.rows.run(_SAVE_META, meta=to_json(meta), at=meta.updated_at, **values)
        return meta

    def _set_carry(self, live: Iterable[Message], archived: int) -> None:
        carry = [message.seq for message in live if message.seq <= archived]
        self.rows.run(f"UPDATE turnkeep.sessions SET carry = %(carry)s::bigint[] WHERE {HERE}", carry=carry)

    def _change_archives(self, changes: Changes) -> None:
        for event, state in changes:
            change_archive(self.rows, self.state.meta.incarnation, event, state)
        if changes:
            leave_hint(self.rows, "work")


def _stale() -> Stale:
    return Stale("the session has changed since this write was planned; try again")
