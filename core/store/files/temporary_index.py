"""The search index of a read-only store. It is built at the first search, and lasts only as long as the runtime."""

import errno
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from turnkeep.core import forks
from turnkeep.core.search.index import NoSuchUser
from turnkeep.core.store.files.disk import Machine
from turnkeep.core.store.files.errors import storage_error
from turnkeep.core.store.files.index import IndexFile, begin, connections
from turnkeep.core.store.files.index_tables import SqliteIndex


class TemporaryIndex(IndexFile):
    """A SearchIndex in a temporary database, which SQLite keeps in memory or, when large, in a file with no name."""

    def __init__(self, machine: Machine, user_folder: str) -> None:
        super().__init__(machine, user_folder)
        self._reset()
        forks.in_child(self, TemporaryIndex._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._db: sqlite3.Connection | None = None

    def exists(self) -> bool:
        return self._db is not None

    def remove(self) -> None:
        with self._lock:
            self._db = None

    @contextmanager
    def open(self) -> Iterator[SqliteIndex]:
        if not self._machine.disk.stamp(self.sessions_folder):
            raise NoSuchUser("this user has no sessions")
        with self._lock, connections.free_one():
            db, self._db = self._db, None  # it is kept only if the work succeeds
            try:
                db = db or sqlite3.connect("", isolation_level=None, check_same_thread=False)
                begin(db, self._machine.clock)
                index = SqliteIndex(db, self._machine.clock)
                yield index
                index.commit()
            except sqlite3.DatabaseError as error:
                raise storage_error(OSError(errno.EIO, "no temporary search index could be made")) from error
            self._db = db
