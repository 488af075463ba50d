"""The PostgreSQL store as a whole. docs/postgres.md says how to run it."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from uuid import UUID

from turnkeep.core.clock import Clock
from turnkeep.core.errors import TurnkeepError
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.store.interface import AskSession
from turnkeep.core.store.postgres import schema
from turnkeep.core.store.postgres.address import Address
from turnkeep.core.store.postgres.archive_store import Frames, PostgresArchiveStore
from turnkeep.core.store.postgres.database import Database, Row
from turnkeep.core.store.postgres.index import PostgresSearchIndex
from turnkeep.core.store.postgres.leases import LeaseKeeper
from turnkeep.core.store.postgres.loading import load_snapshot
from turnkeep.core.store.postgres.reader import PostgresReader
from turnkeep.core.store.postgres.rows import HERE, SessionRows, new_nonce, owner_hash, record
from turnkeep.core.store.postgres.session_store import PostgresSessionStore
from turnkeep.core.store.records import Hint, HintKind, Listed, SessionMeta
from turnkeep.core.store.snapshot import Snapshot
from turnkeep.core.store.troubles import Check

_PROBE_SECONDS = 2
_KEYS_PER_READ = 1000
_FIRST_PAGE = 128  # of a listing; each later one is larger
_HINTS_PER_SWEEP = 10_000
_NOBODY = UUID(int=0)

_LISTED = "SELECT id, changed_at, active_at, head, meta, archives FROM turnkeep.sessions"
_BY_ID = """
SELECT id, changed_at FROM turnkeep.sessions
WHERE owner = %(owner)s AND substr(id, 1, 256) >= substr(%(after)b, 1, 256) AND id > %(after)b
ORDER BY substr(id, 1, 256), id LIMIT %(limit)s
"""
_KEYS = """
SELECT s.owner, s.session, account, name, id FROM turnkeep.sessions s JOIN turnkeep.users u USING (owner)
WHERE (s.owner, s.session) > (%(owner)s, %(session)s) AND u.owner >= %(owner)s ORDER BY 1, 2 LIMIT %(limit)s
"""
_NAMED_HINTS = """
SELECT account, name, id, kind, due
FROM {hints} h JOIN turnkeep.sessions s USING (owner, session) JOIN turnkeep.users u USING (owner)
"""
_TAKE_HINTS = """
WITH free AS (
    SELECT owner, session, kind FROM turnkeep.hints
    WHERE due <= %(horizon)s AND (taken_until <= clock_timestamp() OR taker = %(taker)s)
    ORDER BY taken_until LIMIT %(limit)s FOR NO KEY UPDATE SKIP LOCKED
), taken AS (
    UPDATE turnkeep.hints h SET taker = %(taker)s, taken_until = clock_timestamp() + make_interval(secs => %(seconds)s)
    FROM free WHERE (h.owner, h.session, h.kind) = (free.owner, free.session, free.kind) RETURNING h.*
)
""" + _NAMED_HINTS.format(hints="taken")
_SIZED = {
    "sessions": ("meta",),
    "messages": ("data",),
    "archives": ("meta", "id_hashes", "done", "overview", "memories"),
    "outputs": ("meta", "data"),
    "shelf": ("data",),
    "set_aside": ("data",),
    "passages": ("terms", "source", "text"),
    "vectors": ("vector",),
}
_STORED_BYTES = "SELECT " + " + ".join(
    f"(SELECT {' + '.join(f'coalesce(sum(octet_length({column})), 0)' for column in columns)} "
    f"FROM turnkeep.{table} WHERE owner = %(owner)s)"
    for table, columns in _SIZED.items()
)


class PostgresStore:
    """A Store in one schema of a database."""

    is_read_only = False

    def __init__(self, url: str, clock: Clock) -> None:
        self.database = Database(Address(url))
        self.location = repr(self.database.address)
        self.clock = clock
        self._frames = Frames()
        self._keeper = LeaseKeeper()
        self._taker = 0  # its nonce on the hints that it has taken
        self._probe: tuple[threading.Thread, threading.Event] | None = None

    def exists(self) -> bool:
        self.database.connect().close()
        return schema.has_tables(self.database)

    def open(self) -> None:
        self.database.connect().close()  # at once, and with the cause if it fails
        try:
            schema.ensure_schema(self.database)
        except BaseException:
            self.database.close()
            raise

    def close(self) -> None:
        if self._taker:
            with suppress(TurnkeepError):  # or they run out
                free = "UPDATE turnkeep.hints SET taken_until = '-infinity', taker = NULL WHERE taker = %(taker)s"
                self.database.run(free, {"taker": self._taker})
            self._taker = 0
        self._keeper.close()
        self.database.close()

    def is_usable(self) -> bool:
        """A server that hangs is unusable too, so the look is taken on a thread, one at a time."""
        probe = self._probe
        if probe is None or not probe[0].is_alive():
            is_usable = threading.Event()
            probe = (
                threading.Thread(target=self._look, args=[is_usable], name="turnkeep-probe", daemon=True),
                is_usable,
            )
            probe[0].start()
            self._probe = probe
        probe[0].join(_PROBE_SECONDS)
        return probe[1].is_set()

    def _look(self, is_usable: threading.Event) -> None:
        statement = "SELECT version, current_setting('transaction_read_only') FROM turnkeep.format"
        with suppress(TurnkeepError):
            if self.database.run(statement, {}) == [(schema.VERSION, "off")]:
                is_usable.set()

    def session(self, key: SessionKey) -> PostgresSessionStore:
        return PostgresSessionStore(self.rows(key), self._frames, self._keeper)

    def archives(self, key: SessionKey) -> PostgresArchiveStore:
        return PostgresArchiveStore(self.rows(key), self._frames, self._keeper)

    def reader(self, key: SessionKey) -> PostgresReader:
        return PostgresReader(self.rows(key))

    def rows(self, key: SessionKey) -> SessionRows:
        return SessionRows(self.database, self.clock, key)

    def search_index(self, owner: UserKey) -> PostgresSearchIndex:
        return PostgresSearchIndex(self.database, self.clock, owner)

    def users(self) -> Iterator[UserKey]:
        statement = "SELECT owner, account, name FROM turnkeep.users WHERE owner > %(after)s ORDER BY 1 LIMIT %(limit)s"
        after = _NOBODY
        while True:
            page = self.database.run(statement, {"after": after, "limit": _KEYS_PER_READ})
            yield from (UserKey(account.decode(), name.decode()) for _, account, name in page)
            if len(page) < _KEYS_PER_READ:
                return
            after = page[-1][0]

    def sessions(self, owner: UserKey, after: str = "", limit: int | None = None) -> list[tuple[str, float]]:
        values = {"owner": owner_hash(owner), "after": after.encode(errors="surrogatepass"), "limit": limit}
        return [(id.decode(), changed_at) for id, changed_at in self.database.run(_BY_ID, values)]

    def sessions_with_archives(self, owner: UserKey) -> list[tuple[str, float]]:
        statement = "SELECT id, changed_at FROM turnkeep.sessions WHERE owner = %(owner)s AND archives > 0"
        found = self.database.run(statement, {"owner": owner_hash(owner)})
        return [(id.decode(), changed_at) for id, changed_at in found]

    def stored_bytes(self, owner: UserKey) -> int:
        return int(self.database.run(_STORED_BYTES, {"owner": owner_hash(owner)})[0][0])

    def listed(self, key: SessionKey) -> Listed | None:
        found = self.rows(key).run(f"{_LISTED} WHERE {HERE}")
        return _listed(found[0]) if found else None

    def recent(self, owner: UserKey) -> Iterator[Listed]:
        """An index on `active_at` would slow every append, so the server sorts the user's sessions for each page."""
        statement = f"""
            {_LISTED} WHERE owner = %(owner)s AND (active_at, id) < (%(at)s, %(id)b)
            ORDER BY active_at DESC, id DESC LIMIT %(limit)s
        """
        values = {"owner": owner_hash(owner), "at": float("inf"), "id": b""}
        limit = _FIRST_PAGE
        while True:
            page = self.database.run(statement, values | {"limit": limit})
            yield from map(_listed, page)
            if len(page) < limit:
                return
            values |= {"id": page[-1][0], "at": page[-1][2]}
            limit *= 8

    def keys(self) -> Iterator[SessionKey]:
        after = {"owner": _NOBODY, "session": _NOBODY}
        while True:
            page = self.database.run(_KEYS, after | {"limit": _KEYS_PER_READ})
            yield from (_key(row[2:]) for row in page)
            if len(page) < _KEYS_PER_READ:
                return
            after = {"owner": page[-1][0], "session": page[-1][1]}

    def load(self, key: SessionKey, snapshot: Snapshot) -> None:
        load_snapshot(self.rows(key), snapshot, may_make_user=True)

    def erase_user(self, owner: UserKey) -> None:
        """The first statement waits for every write that is under way, and keeps out those that come later."""
        with self.database.transaction(owner_hash(owner)):
            for table in ("users", "messages"):
                self.database.run(f"DELETE FROM turnkeep.{table} WHERE owner = %(owner)s", {"owner": owner_hash(owner)})

    def sweep(self) -> None:
        """Deleting and erasing are transactions, so none is ever left unfinished."""

    def hints(self, kind: HintKind | None = None) -> list[Hint]:
        statement = _NAMED_HINTS.format(hints="turnkeep.hints") + "WHERE kind = coalesce(%(kind)s, kind)"
        return _hints(self.database.run(statement, {"kind": kind}))

    def take_hints(self, seconds: float | None) -> list[Hint]:
        if seconds is None:
            return self.hints()
        self._taker = self._taker or new_nonce(self.clock)
        values = {"horizon": self.clock.now() + seconds, "seconds": 1.5 * seconds, "limit": _HINTS_PER_SWEEP}
        return _hints(self.database.run(_TAKE_HINTS, values | {"taker": self._taker}))

    def hint_changed(self, name: str) -> None:
        return None

    def watch_of_hints(self) -> None:
        return None

    def watch_of_archive(self, key: SessionKey, number: int) -> None:
        return None

    def checks(self, ask: AskSession, *, repairing: bool) -> Iterator[Check]:
        from turnkeep.core.store.postgres.checks import RowsCheck  # only the doctor needs it

        return (RowsCheck(self.session(key), self.location, ask) for key in self.keys())


def _key(names: Row) -> SessionKey:
    return SessionKey(*(name.decode() for name in names))


def _hints(rows: list[Row]) -> list[Hint]:
    return [Hint(_key(row[:3]), *row[3:]) for row in rows]


def _listed(row: Row) -> Listed:
    id, changed_at, active_at, head, stored_meta, archives = row
    meta = record(stored_meta, SessionMeta)
    config = meta.config if meta else {}
    metadata = config.get("metadata") or {}
    return Listed(id.decode(), changed_at, active_at, head, config.get("title"), metadata, has_archives=archives > 0)
