"""A user's `index.sqlite`: how it is opened, guarded and replaced. `index_tables` has what is in it.

It is opened for one piece of work at a time, under an flock, with a rollback journal that is gone at each commit.
So no connection outlives its file or crosses a fork, and what has been removed lingers in no second file.
"""

import errno
import os
import sqlite3
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from urllib.parse import quote

import msgspec

from turnkeep.core import forks
from turnkeep.core.clock import Clock
from turnkeep.core.errors import Damaged
from turnkeep.core.search.index import Cursor, NoSuchUser, Peek, in_session
from turnkeep.core.store.files import locks
from turnkeep.core.store.files.disk import File, Machine, is_folder, names_in
from turnkeep.core.store.files.errors import disk_errors, reports_disk_errors
from turnkeep.core.store.files.index_tables import SCHEMA, VERSION, SqliteIndex
from turnkeep.core.store.files.layout import LOCK, LOG, escape
from turnkeep.core.store.files.meta import session_id_of

FILE = "index.sqlite"
QUIET_SECONDS = 2.5  # a file changed twice within one tick of its clock keeps its stamp; the coarsest tick is 2 s

_MAX_OPEN = 8
_ERRNO = {sqlite3.SQLITE_FULL: errno.ENOSPC, sqlite3.SQLITE_IOERR: errno.EIO, sqlite3.SQLITE_CANTOPEN: errno.EIO}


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
                    connections.free_one(),
                ):
                    if not present:
                        raise FileNotFoundError(errno.ENOENT, "the user has been erased")
                    yield from self._transaction()
            except FileNotFoundError:
                if self._machine.disk.stamp(self.sessions_folder):
                    raise Damaged("the search index was removed while in use; try again") from None
                raise NoSuchUser("this user has no sessions") from None

    def peek(self, wanted: Mapping[str, Collection[int]]) -> Peek:
        with self.open() as index:
            cursors = {id: cursor for one in wanted for id, cursor in index.cursors(one).items()}
            ids = [in_session(id, cursor.number) for one, cursor in cursors.items() for id in wanted[one]]
            return Peek(cursors, index.texts(ids))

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
        names = [name for name in sorted(unknown) if is_folder(disk, f"{self.sessions_folder}/{name}")]
        ids = (session_id_of(disk, self.sessions_folder, name) for name in names)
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
                if index.is_purged:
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
        """Deleting rows moves others between pages, and leaves copies of them in the unused room."""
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
            begin(db, self._machine.clock)
        except BaseException:
            db.close()
            raise
        return db


def begin(db: sqlite3.Connection, clock: Clock) -> None:
    """Starts a transaction, after making the tables if they are missing."""
    version = db.execute("PRAGMA user_version").fetchone()[0]
    if version == 0:
        db.executescript(SCHEMA % int(clock.nonce()[:7], 16))
    elif version != VERSION:
        raise sqlite3.DatabaseError("another version made it")
    db.execute("BEGIN")


# A fork waits until no connection is open, or the child would inherit SQLite's mutexes held.
connections = forks.Slots(_MAX_OPEN)
