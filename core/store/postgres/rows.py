"""How keys and records become the values of columns, and the rows of one session."""

import hashlib
from collections.abc import Iterable
from typing import Any, TypeVar
from uuid import UUID

import msgspec

from turnkeep.core.clock import Clock
from turnkeep.core.errors import SessionNotFound, no_session
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.persistent import Persistent, from_json
from turnkeep.core.store.postgres.database import Database, Row
from turnkeep.core.values import encode

P = TypeVar("P", bound=Persistent)

HERE = "owner = %(owner)s AND session = %(session)s"


def owner_hash(owner: UserKey) -> UUID:
    return _hash(encode([owner.account, owner.user]))


def session_hash(session_id: str) -> UUID:
    return _hash(session_id.encode())


def _hash(data: bytes) -> UUID:
    return UUID(bytes=hashlib.sha256(data).digest()[:16])


def new_nonce(clock: Clock) -> int:
    """A random bigint above 0, which stands for one write or one holder."""
    return int(clock.nonce(), 16) >> 2 | 1 << 62


def record(data: bytes | None, kind: type[P]) -> P | None:
    """None if it is missing, or somebody has changed it into something else."""
    if data is None:
        return None
    try:
        return from_json(data, kind)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return None


def records(rows: Iterable[bytes], kind: type[P]) -> list[P]:
    """Those that can be read."""
    found = [record(data, kind) for data in rows]
    return [one for one in found if one is not None]


class SessionRows:
    """Runs statements in which `HERE` selects one session's rows."""

    def __init__(self, database: Database, clock: Clock, key: SessionKey) -> None:
        self.database = database
        self.clock = clock
        self.key = key
        self.owner = owner_hash(key.owner)
        self.here: dict[str, Any] = {"owner": self.owner, "session": session_hash(key.id)}

    def run(self, statement: str, **values: Any) -> list[Row]:
        return self.database.run(statement, self.here | values)

    def value(self, statement: str, **values: Any) -> Any:
        """The first column of the first row, or None."""
        rows = self.run(statement, **values)
        return rows[0][0] if rows else None

    def not_found(self) -> SessionNotFound:
        return no_session(self.key.id)
