"""A user's search index: how it is opened and removed, and which sessions it is behind on."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from turnkeep.core.clock import Clock
from turnkeep.core.keys import UserKey
from turnkeep.core.search.index import FORMAT, Cursor, NoSuchUser, Peek
from turnkeep.core.store.postgres.database import Database
from turnkeep.core.store.postgres.index_tables import PostgresIndex
from turnkeep.core.store.postgres.rows import new_nonce, owner_hash, session_hash

_LOCK = "SELECT identity, format FROM turnkeep.indexes WHERE owner = %(owner)s FOR NO KEY UPDATE"
_MAKE = """
WITH found AS (SELECT owner FROM turnkeep.users WHERE owner = %(owner)s FOR KEY SHARE), made AS (
    INSERT INTO turnkeep.indexes SELECT owner, %(identity)s, %(format)s FROM found ON CONFLICT DO NOTHING
)
SELECT true FROM found
"""


def stamp_of(version: int, progress: int) -> int:
    """It changes with every write to a session."""
    return version ^ progress


class PostgresSearchIndex:
    """A SearchIndex. One that a session gives has the `stamp` of that session as it was last read."""

    def __init__(self, database: Database, clock: Clock, owner: UserKey, stamp: int | None = None) -> None:
        self._database = database
        self._clock = clock
        self._owner = owner_hash(owner)
        self._values = {"owner": self._owner}
        self._stamp = stamp

    def exists(self) -> bool:
        return bool(self._database.run("SELECT true FROM turnkeep.indexes WHERE owner = %(owner)s", self._values))

    @contextmanager
    def open(self) -> Iterator[PostgresIndex]:
        """One transaction at a time has a user's index, as it holds the lock on its row.

        That row is made beforehand. If the transaction made it, a redaction would find no index to wait for and remove,
        and the text could arrive in it afterwards.
        """
        while True:
            with self._database.transaction(self._values["owner"]):
                found = self._database.run(_LOCK, self._values)
                if found and found[0][1] == FORMAT:
                    yield PostgresIndex(self._database, self._owner, found[0][0])
                    return
                if found:  # another release made it, with other terms
                    self.remove()
            if not self._database.run(_MAKE, self._values | {"identity": new_nonce(self._clock), "format": FORMAT}):
                raise NoSuchUser("this user has no sessions")

    def peek(self, wanted: Mapping[str, Collection[int]]) -> Peek:
        return PostgresIndex(self._database, self._owner, 0).peek(wanted)

    def remove(self) -> None:
        self._database.run("DELETE FROM turnkeep.indexes WHERE owner = %(owner)s", self._values)

    def new_cursor(self, session_id: str) -> Cursor:
        return Cursor(0, session_id, "")

    def stale(self, cursors: dict[str, Cursor], session_id: str | None = None) -> list[str]:
        if session_id is not None and not cursors:
            return [session_id]
        stamps = self._stamps(session_id)
        changed = [id for id, cursor in cursors.items() if cursor.stamp != stamps.get(id)]
        return changed + sorted(stamps.keys() - cursors.keys())

    def stamp(self, cursor: Cursor, last_message_at: float) -> int:
        if self._stamp is not None:
            return self._stamp
        return self._stamps(cursor.session_id).get(cursor.session_id, 0)

    def _stamps(self, only: str | None) -> dict[str, int]:
        statement = "SELECT id, version, progress FROM turnkeep.sessions WHERE owner = %(owner)s"
        values = self._values
        if only is not None:
            statement += " AND session = %(session)s"
            values = values | {"session": session_hash(only)}
        return {id.decode(): stamp_of(*nonces) for id, *nonces in self._database.run(statement, values)}
