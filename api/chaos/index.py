"""The search index on a simulated disk, so that contexts there recall as they do on a real one."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing

from turnkeep.core.keys import UserKey
from turnkeep.core.store.files.disk import Machine, read_optional, replace_file
from turnkeep.core.store.files.index import IndexFile, begin
from turnkeep.core.store.files.index_tables import SqliteIndex
from turnkeep.core.store.files.layout import user_dir
from turnkeep.core.store.files.root import Root
from turnkeep.core.store.files.store import FileStore


class SimulatedStore(FileStore):
    """The production store, but for the way in which its search indexes reach the disk."""

    def __init__(self, folder: str, machine: Machine) -> None:
        super().__init__(folder, machine)
        self.root = _Root(self.location, machine)


class _Root(Root):
    def search_index(self, owner: UserKey) -> IndexFile:
        return _WholeFileIndex(self.machine, user_dir(self.path, *owner))


class _WholeFileIndex(IndexFile):
    """SQLite cannot use a simulated disk. So a transaction runs in memory, and then replaces the whole file."""

    def _transaction(self) -> Iterator[SqliteIndex]:
        disk, clock = self._machine.disk, self._machine.clock
        before = read_optional(disk, self.path)
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
            if before:
                db.deserialize(before)
            begin(db, clock)
            index = SqliteIndex(db, clock)
            yield index
            index.commit()
            after = db.serialize()
        if after != before:
            replace_file(disk, self.path, after)
