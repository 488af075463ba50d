"""A user's `index.sqlite`: passages of text under FTS5, and how far each session has been read.

It is opened for one piece of work at a time, under an flock, with a rollback journal that is gone at each commit.
So no connection outlives its file or crosses a fork, and what has been removed lingers in no second file.
"""

import errno
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain
from urllib.parse import quote

import msgspec

from turnkeep.core import forks
from turnkeep.core.clock import Clock
from turnkeep.core.errors import Damaged
from turnkeep.core.search.index import MAX_SESSIONS, Cursor, NoSuchUser, Passage, Source, Span, passage_id, unpack
from turnkeep.core.store.files import locks
from turnkeep.core.store.files.disk import File, Machine, names_in
from turnkeep.core.store.files.errors import disk_errors, reports_disk_errors
from turnkeep.core.store.files.layout import LOCK, LOG, escape
from turnkeep.core.store.files.meta import session_id_of

FILE = "index.sqlite"
QUIET_SECONDS = 2.5  # a file changed twice within one tick of its clock keeps its stamp; the coarsest tick is 2 s

_VERSION = 3  # of the tables, and of how text becomes terms
_MAX_OPEN = 8
_ROWS_PER_INSERT = 200
_WITHIN = "FROM passages WHERE id BETWEEN ? AND ?"
_ERRNO = {sqlite3.SQLITE_FULL: errno.ENOSPC, sqlite3.SQLITE_IOERR: errno.EIO, sqlite3.SQLITE_CANTOPEN: errno.EIO}

_SCHEMA = f"""
BEGIN;
CREATE TABLE cursors (number INTEGER PRIMARY KEY, session_id TEXT NOT NULL UNIQUE, cursor TEXT NOT NULL);
CREATE TABLE passages (id INTEGER PRIMARY KEY, terms TEXT NOT NULL, source BLOB NOT NULL, text TEXT NOT NULL);
CREATE VIRTUAL TABLE words USING fts5(terms, content=passages, content_rowid=id, tokenize="ascii tokenchars '_'");
PRAGMA user_version = {_VERSION};
PRAGMA application_id = %d;
COMMIT;
"""


_encode = msgspec.msgpack.encode
_cursors = msgspec.json.Decoder(list[Cursor]).decode
_terms = msgspec.json.Decoder(dict[int, str]).decode
_source = msgspec.msgpack.Decoder(Source).decode


class SqliteIndex:
    """One transaction. Rows travel many to a statement, since sqlite3 has to win the GIL back after each step."""

    def __init__(self, db: sqlite3.Connection, clock: Clock) -> None:
        self._db = db
        self._clock = clock
        self.has_removed = False

    @property
    def identity(self) -> int:
        return int(self._one("PRAGMA application_id")[0])

    def cursors(self, only: str | None = None) -> dict[str, Cursor]:
        query = "SELECT group_concat(cursor) FROM cursors"
        row = self._one(query) if only is None else self._one(f"{query} WHERE session_id = ?", only)
        return {cursor.session_id: cursor for cursor in _cursors(f"[{row[0] or ''}]")}

    def cursor(self, session_id: str) -> Cursor | None:
        return self.cursors(session_id).get(session_id)

    def session_id(self, id: int) -> str:
        return str(self._one("SELECT session_id FROM cursors WHERE number = ?", unpack(id)[1])[0])

    def new_number(self) -> int:
        number = int(self._one("SELECT coalesce(max(number), 0) + 1 FROM cursors")[0])
        if number >= MAX_SESSIONS:
            raise sqlite3.DatabaseError(f"an index holds {MAX_SESSIONS - 1:,} sessions")  # a new one starts from 1
        return number

    def save(self, cursor: Cursor) -> None:
        row = (cursor.number, cursor.session_id, msgspec.json.encode(cursor).decode())
        self._db.execute("REPLACE INTO cursors VALUES (?, ?, ?)", row)

    def drop(self, session_id: str) -> None:
        cursor = self.cursor(session_id)
        if cursor:
            for memory in (False, True):
                self.remove(Span.of(memory, cursor.number))
            self._db.execute("DELETE FROM cursors WHERE number = ?", (cursor.number,))

    def add(self, memory: bool, number: int, passages: Sequence[Passage]) -> None:
        rows = [
            (passage_id(memory, number, p.place, p.piece), p.terms, _encode(p.source), p.text)
            for p in self._clock.paced(passages)
        ]
        for start in range(0, len(rows), _ROWS_PER_INSERT):
            some = rows[start : start + _ROWS_PER_INSERT]
            self._db.execute(f"INSERT INTO passages VALUES {','.join(['(?,?,?,?)'] * len(some))}", [*chain(*some)])
        if rows and not self.has_removed:
            self._db.execute(f"INSERT INTO words (rowid, terms) SELECT id, terms {_WITHIN}", (rows[0][0], rows[-1][0]))

    def remove(self, span: Span) -> int:
        count = self._db.execute(f"DELETE {_WITHIN}", span).rowcount
        self.has_removed |= count > 0
        return count

    def count(self, term: str, span: Span, at_most: int = -1) -> int:
        matches = "SELECT 1 FROM words WHERE words MATCH ? AND rowid BETWEEN ? AND ? LIMIT ?"
        return int(self._one(f"SELECT count(*) FROM ({matches})", f'"{term}"', *span, at_most)[0])

    def best(self, groups: Iterable[Iterable[str]], span: Span, left_out: Span, among: int, limit: int) -> list[int]:
        query = " AND ".join("(" + " OR ".join(f'"{term}"' for term in group) + ")" for group in groups)
        matches = (
            "SELECT rowid AS id, bm25(words) AS cost FROM words WHERE words MATCH ? AND rowid BETWEEN ? AND ? "
            "AND rowid NOT BETWEEN ? AND ? ORDER BY rowid DESC LIMIT ?"
        )
        ranked = f"SELECT id, min(cost) FROM ({matches}) GROUP BY id >> ? ORDER BY 2, 1 DESC LIMIT ?"
        shift = 0 if unpack(span.first)[0] else 16
        ids = self._one(f"SELECT json_group_array(id) FROM ({ranked})", query, *span, *left_out, among, shift, limit)
        return msgspec.json.decode(ids[0], type=list[int])

    def terms(self, ids: Iterable[int]) -> dict[int, str]:
        query = (
            "SELECT json_group_object(CAST(id AS TEXT), terms) FROM passages "
            "WHERE id IN (SELECT value FROM json_each(?))"
        )
        return _terms(self._one(query, str(list(ids)))[0])

    def passage(self, id: int) -> tuple[Source, str]:
        source, text = self._one("SELECT source, text FROM passages WHERE id = ?", id)
        return _source(source), text

    def passages(self, span: Span) -> list[tuple[int, Source, str]]:
        rows = self._db.execute(f"SELECT id, source, text {_WITHIN}", span)
        return [(id, _source(source), text) for id, source, text in rows]

    def last(self, span: Span) -> int | None:
        id: int | None = self._one(f"SELECT max(id) {_WITHIN}", *span)[0]
        return id

    def commit(self) -> None:
        if self.has_removed:  # FTS5's 'delete' would only note the removal, and keep the words
            self._db.execute("INSERT INTO words (words) VALUES ('rebuild')")
        self._db.execute("COMMIT")

    def copy_to(self, path: str) -> None:
        self._db.execute("VACUUM INTO ?", (path,))

    def _one(self, query: str, *values: object) -> sqlite3.Row:
        row: sqlite3.Row | None = self._db.execute(query, values).fetchone()
        if row is None:
            raise sqlite3.DatabaseError("a row is missing")
        return row


class IndexFile:
    """A SearchIndex. It learns which sessions have changed from the stamps of their files."""

    def __init__(self, machine: Machine, user_folder: str) -> None:
        self._machine = machine
        self.sessions_folder = f"{user_folder}/sessions"
        self.path = f"{user_folder}/{FILE}"

    @reports_disk_errors
    def exists(self) -> bool:
        return self._machine.disk.stamp(self.path) is not None

    @contextmanager
    def open(self) -> Iterator[SqliteIndex]:
        with disk_errors():
            try:
                with (
                    locks.hold_folder(self._machine, self.sessions_folder, wait=True) as present,
                    _connections.free_one(),
                ):
                    if not present:
                        raise FileNotFoundError(errno.ENOENT, "the user has been erased")
                    yield from self._transaction()
            except FileNotFoundError:
                if self._machine.disk.stamp(self.sessions_folder):
                    raise Damaged("the search index was removed while in use; try again") from None
                raise NoSuchUser("this user has no sessions") from None

    @reports_disk_errors
    def remove(self) -> None:
        with suppress(FileNotFoundError), locks.hold_folder(self._machine, self.sessions_folder, wait=True):
            self._remove()

    def new_cursor(self, session_id: str) -> Cursor:
        return Cursor(0, session_id, escape(session_id))

    @reports_disk_errors
    def stale(self, cursors: dict[str, Cursor], session_id: str | None = None) -> list[str]:
        stale = [id for id, cursor in cursors.items() if not cursor.stamp or cursor.stamp != self._stamp(cursor)[0]]
        if session_id is not None:
            return stale if cursors else [session_id]
        disk = self._machine.disk
        unknown = set(names_in(disk, self.sessions_folder)).difference(cursor.name for cursor in cursors.values())
        ids = (session_id_of(disk, self.sessions_folder, name) for name in sorted(unknown))
        return stale + [id for id in ids if id]

    @reports_disk_errors
    def stamp(self, cursor: Cursor, last_message_at: float) -> int:
        horizon = self._machine.clock.now() - QUIET_SECONDS
        if last_message_at > horizon:  # a busy log is spared the stat, which would slow its next fsync
            return 0
        stamp, changed_at = self._stamp(cursor)
        return stamp if changed_at < horizon else 0

    def _stamp(self, cursor: Cursor) -> tuple[int, float]:
        """Appends, commits and rewinds write to the log. What changes only an archive writes to the lock."""
        disk = self._machine.disk
        folder = f"{self.sessions_folder}/{cursor.name}"
        log = disk.stamp(f"{folder}/{LOG}")
        lock = disk.stamp(f"{folder}/{LOCK}") if cursor.archived else log
        if log is None or lock is None:
            return 0, 0
        return hash((log[0], lock[0])), max(log[1], lock[1])

    def _transaction(self) -> Iterator[SqliteIndex]:
        disk = self._machine.disk
        try:
            with self._sealed() as file, closing(self._connect()) as db:
                stamp = disk.stamp(self.path)
                index = SqliteIndex(db, self._machine.clock)
                yield index
                if not db.total_changes and disk.stamp(self.path) not in (stamp, None):
                    raise sqlite3.DatabaseError("another program wrote to it while it was read")
                index.commit()
                if index.has_removed:
                    self._replace_with_copy(index, file)
        except (sqlite3.DatabaseError, msgspec.DecodeError, UnicodeDecodeError) as error:
            number = _ERRNO.get(getattr(error, "sqlite_errorcode", 0) & 0xFF)
            if number:
                os.stat(self.sessions_folder)  # raises instead, if the cause is that the user was erased
                raise OSError(number, os.strerror(number)) from None
            self._remove()
            raise Damaged("the search index could not be read or rebuilt; try again") from None

    def _remove(self) -> None:
        for suffix in (".tmp-journal", ".tmp", "-journal", ""):
            self._machine.disk.remove(self.path + suffix)
        self._machine.disk.sync_dir(os.path.dirname(self.path))

    def _replace_with_copy(self, index: SqliteIndex, original: File) -> None:
        """A page that has been split keeps old rows in its unused room, even under `secure_delete`."""
        disk, draft = self._machine.disk, f"{self.path}.tmp"
        try:
            disk.remove(draft)
            with closing(disk.open(draft, create=True)) as file:
                index.copy_to(draft)
                file.sync()
            if not original.is_at(self.path):
                raise FileNotFoundError(errno.ENOENT, "the user has been erased")
            disk.rename(draft, self.path)
            disk.sync_dir(os.path.dirname(self.path))
        except BaseException:
            self._remove()
            raise

    @contextmanager
    def _sealed(self) -> Iterator[File]:
        """SQLite has no checksums. So the file is left with a round mtime, which a stray write or a crash spoils."""
        stamp = self._machine.disk.stamp(self.path)
        if stamp and stamp[1] % 1:
            self._remove()
        file = self._machine.disk.open(self.path, create=True)  # private, and the journal takes the same mode
        try:
            yield file
        finally:
            file.close()
            changed_at = os.stat(self.path).st_mtime
            if changed_at % 1:
                os.utime(self.path, (int(changed_at),) * 2)

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(f"file:{quote(os.fsencode(self.path))}?mode=rw", uri=True, isolation_level=None)
        try:
            db.executescript("PRAGMA secure_delete = ON; PRAGMA synchronous = NORMAL; PRAGMA temp_store = MEMORY")
            version = db.execute("PRAGMA user_version").fetchone()[0]
            if version == 0:
                db.executescript(_SCHEMA % int(self._machine.clock.nonce()[:7], 16))
            elif version != _VERSION:
                raise sqlite3.DatabaseError("another version made it")
            db.execute("BEGIN")
        except BaseException:
            db.close()
            raise
        return db


# A fork waits until no connection is open, or the child would inherit SQLite's mutexes held.
_connections = forks.Slots(_MAX_OPEN)
