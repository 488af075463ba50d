"""Connections, transactions, and where psycopg's errors become turnkeep's.

A pooler in transaction mode may give each transaction another server connection. So nothing here outlasts one: no
prepared statement, no setting, no lock. Statements name their tables as `turnkeep.x`, and get the real schema here.

A thread never holds two connections, or a full pool could wait for itself. While it has a transaction open, all that
it runs goes into that.

A statement that waits for a locked row keeps its connection. So one user's statements may hold only a share of the
pool, and the rest stays free for the others.

Ctrl-C, or any signal handler that raises, can end the main thread's work at any point. Inside the pool that would lose
a connection for good, or leave a lock held. So the main thread keeps one connection of its own, and never uses the
pool. If an interrupt loses that one, Python closes it, and the next call makes another.
"""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from uuid import UUID
from weakref import WeakValueDictionary

import psycopg
from psycopg import errors
from psycopg.abc import PQGen
from psycopg.pq import TransactionStatus
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from turnkeep.core import forks
from turnkeep.core.errors import DiskFull, PermissionDenied, ReadOnly, Stale, StorageError, TurnkeepError
from turnkeep.core.store.postgres.address import Address

R = TypeVar("R")
Row = tuple[Any, ...]

WAIT_SECONDS = 5.0  # for a connection, which also rides out a quick restart of the server
ANSWER_SECONDS = 30.0  # after which a server counts as hung

_LONG_ANSWER_SECONDS = 600.0  # inside a transaction, where one statement may erase a large user
_POLL_SECONDS = 0.1
_RETRY_SECONDS = 0.25  # between the main thread's tries to connect
_POOL_NAME = "turnkeep-database"
_LEFT_FOR_OTHERS = 2  # connections of the pool that no one user can take
_TRIES = 4  # of a statement whose connection is lost
_RECONNECT_SECONDS = 1  # the pool then gives up until it is next asked, so its pauses never grow long
# A process that is stopped in mid-transaction keeps its row locks only this long. The planner has no
# statistics on most columns (see `schema`), and every statement in a transaction has an index that is meant for it,
# and for its order. Misled about how many rows match, it would rather read them all, and sort them.
_BEGIN = """
BEGIN ISOLATION LEVEL {};
SET LOCAL idle_in_transaction_session_timeout = '15s';
SET LOCAL jit = off;
SET LOCAL enable_seqscan = off;
SET LOCAL enable_sort = off;
SET LOCAL max_parallel_workers_per_gather = 0;
SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'
"""

_logger = logging.getLogger("turnkeep")
_inherited: list[object] = []  # a parent's pools and connections, which a child must neither use nor close


class ConnectionLost(StorageError):
    """A transaction's connection broke before its COMMIT was sent, so nothing was changed."""


class CommitUnanswered(StorageError):
    """The connection broke after a write was sent, so it may have happened."""


class Connection(psycopg.Connection[Row]):
    """It waits only so long for an answer. No setting of the server's can do that for one that has stopped."""

    def wait(self, gen: PQGen[R], interval: float = _POLL_SECONDS, timeout: float | None = None) -> R:
        if timeout is None:
            timeout = ANSWER_SECONDS
            if self.pgconn.transaction_status == TransactionStatus.INTRANS:
                timeout = _LONG_ANSWER_SECONDS
        try:
            return super().wait(gen, interval, timeout)
        except psycopg.Error:
            if self.pgconn.transaction_status == TransactionStatus.ACTIVE:
                self.pgconn.finish()
            raise


def _is_about_another_pool(record: logging.LogRecord) -> bool:
    """A pool warns of each try to connect, which Python would print. `Database.connect` logs the cause instead."""
    is_ours = any(isinstance(value, Connection) or value == _POOL_NAME for value in record.args or ())
    return not is_ours


logging.getLogger("psycopg.pool").addFilter(_is_about_another_pool)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class _OfThread(threading.local):
    transaction: Connection | None = None
    share: threading.Semaphore | None = None  # that the pool's connection which it holds is counted in


class Database:
    """One schema of one database. Threads may share it."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._statements: dict[str, str] = {}
        self._is_closed = False
        self._pool_size = max(1, address.pool_size - 1)  # the main thread has the other
        self._pool: ConnectionPool[Connection] | None = None
        self._of_main_thread: list[Connection] = []  # its one connection, while that is not in use
        self._reset()
        forks.in_child(self, Database._reset)

    def _reset(self) -> None:
        if self._pool:
            _inherited.append(self._pool)
        _inherited.extend(self._of_main_thread)
        self._pool = None
        self._of_main_thread = []
        self._lock = threading.Lock()
        self._thread = _OfThread()
        self._shares: WeakValueDictionary[UUID | None, threading.Semaphore] = WeakValueDictionary()

    def run(self, statement: str, values: Mapping[str, Any] | None = None) -> list[Row]:
        """Outside a transaction it is sent again if the connection is lost, so it must be safe to repeat."""
        if self._thread.transaction:
            return self.run_once(statement, values)
        for _ in range(_TRIES - 1):
            with suppress(CommitUnanswered, Stale):
                return self.run_once(statement, values)
        return self.run_once(statement, values)

    def run_once(self, statement: str, values: Mapping[str, Any] | None = None) -> list[Row]:
        """Raises CommitUnanswered if the connection is lost, or in a transaction ConnectionLost."""
        transaction = self._thread.transaction
        if transaction:
            return self._execute(transaction, statement, values, ConnectionLost)
        connection, pool = self._take(values.get("owner") if values else None)
        try:
            return self._execute(connection, statement, values, CommitUnanswered)
        finally:
            self._give_back(connection, pool)

    @contextmanager
    def transaction(self, owner: UUID | None, *, as_of_one_moment: bool = False) -> Iterator[None]:
        """All that this thread runs inside happens whole, or not at all. One that is of one moment only reads.

        `owner` is the user whose rows it is about, as in a statement's values.
        """
        assert self._thread.transaction is None, "transactions do not nest"
        level = "REPEATABLE READ READ ONLY" if as_of_one_moment else "READ COMMITTED"
        connection, pool = self._begin(_BEGIN.format(level), owner)
        try:
            self._thread.transaction = connection
            yield
            if connection.info.transaction_status != TransactionStatus.INTRANS:  # the body passed over an error
                raise ConnectionLost("the database ended a transaction, and nothing was changed; try again")
            self._execute(connection, "COMMIT", None, CommitUnanswered)
        except Exception:
            with suppress(psycopg.Error):
                connection.rollback()
            raise
        finally:
            self._thread.transaction = None
            self._give_back(connection, pool)

    def connect(self) -> Connection:
        """One that is not the pool's, which says only that it has none, and never why."""
        try:
            return Connection.connect(**self._arguments())
        except psycopg.Error as error:
            cause = " ".join(str(error).partition("\n")[0].split()).removeprefix("connection failed: ")
        message = f"cannot connect to the database at {self.address}: {cause}"
        if "authentication failed" in cause or "no password supplied" in cause:
            message = f"the database at {self.address} refused the user or the password: {cause}"
        _logger.warning("%s", message)
        raise StorageError(message)

    def close(self) -> None:
        """A summary may still come in afterwards. Each use then has a connection of its own."""
        with self._lock:
            self._is_closed = True
            pool, self._pool = self._pool, None
        if pool:
            pool.close(timeout=0.5)
        with suppress(IndexError):
            self._of_main_thread.pop().close()

    def _arguments(self) -> dict[str, Any]:
        return self.address.parameters | {"autocommit": True, "prepare_threshold": None}

    def _open_pool(self) -> ConnectionPool[Connection] | None:
        with self._lock:
            if self._pool is None and not self._is_closed:
                self._pool = ConnectionPool(
                    connection_class=Connection,
                    kwargs=self._arguments(),
                    min_size=0,
                    max_size=self._pool_size,
                    name=_POOL_NAME,
                    num_workers=1,
                    reconnect_timeout=_RECONNECT_SECONDS,
                    open=True,
                )
            return self._pool

    def _take(self, owner: UUID | None) -> tuple[Connection, ConnectionPool[Connection] | None]:
        if _is_main_thread():
            return self._take_for_main_thread(), None
        pool = self._pool or self._open_pool()
        deadline = time.monotonic() + WAIT_SECONDS
        share = self._share_of(owner)
        if pool and share.acquire(timeout=WAIT_SECONDS):
            with suppress(PoolTimeout, PoolClosed):
                connection = pool.getconn(deadline - time.monotonic())
                self._thread.share = share
                return connection, pool
            share.release()
        return self.connect(), None

    def _share_of(self, owner: UUID | None) -> threading.Semaphore:
        with self._lock:
            share = self._shares.get(owner)
            if share is None:
                share = self._shares[owner] = threading.Semaphore(max(1, self._pool_size - _LEFT_FOR_OTHERS))
            return share

    def _take_for_main_thread(self) -> Connection:
        """It waits for the server as long as the pool would."""
        with suppress(IndexError):
            return self._of_main_thread.pop()
        deadline = time.monotonic() + WAIT_SECONDS
        while not self._is_closed and time.monotonic() < deadline:
            with suppress(psycopg.Error):
                return Connection.connect(**self._arguments())
            time.sleep(_RETRY_SECONDS)
        return self.connect()

    def _give_back(self, connection: Connection, pool: ConnectionPool[Connection] | None) -> None:
        is_idle = connection.pgconn.transaction_status == TransactionStatus.IDLE
        if is_idle and _is_main_thread():
            with self._lock:
                if not self._is_closed and not self._of_main_thread:
                    self._of_main_thread.append(connection)
                    return
        if pool is None or not is_idle:
            is_lost = connection.closed
            connection.close()
            if pool and is_lost and not pool.closed:
                pool.drain()  # the others have most likely gone the same way
        share, self._thread.share = self._thread.share, None
        if share:
            share.release()
        if pool:
            pool.putconn(connection)

    def _begin(self, statement: str, owner: UUID | None) -> tuple[Connection, ConnectionPool[Connection] | None]:
        tries = 0
        while True:
            tries += 1
            connection, pool = self._take(owner)
            try:
                self._execute(connection, statement, None, ConnectionLost)
                return connection, pool
            except BaseException as error:
                self._give_back(connection, pool)
                if not isinstance(error, ConnectionLost) or tries == _TRIES:
                    raise

    def _execute(
        self, connection: Connection, statement: str, values: Mapping[str, Any] | None, if_lost: type[StorageError]
    ) -> list[Row]:
        """Without `values`, it may be several statements, and gives no rows."""
        if statement not in self._statements:
            self._statements[statement] = statement.replace("turnkeep.", f'"{self.address.schema}".')
        try:
            if values is None:
                connection.execute(self._statements[statement])
                return []
            cursor = connection.execute(self._statements[statement], values, binary=True)
            return [] if cursor.rownumber is None else cursor.fetchall()
        except psycopg.Error as error:
            failure = self._error_for(error, connection, if_lost)
        raise failure  # outside the handler, since the server's details can quote a row

    def _error_for(self, error: psycopg.Error, connection: Connection, if_lost: type[StorageError]) -> TurnkeepError:
        if connection.closed:
            return if_lost(f"the connection to the database at {self.address} was lost; try again")
        if isinstance(error, errors.DeadlockDetected | errors.SerializationFailure | errors.ForeignKeyViolation):
            return Stale("the database gave way to another writer, and nothing was changed; try again")
        cause = error.diag.message_primary or type(error).__name__
        if isinstance(error, errors.DataError):
            cause = type(error).__name__  # its words quote the value
        _logger.warning("the database failed: %s", cause)
        if isinstance(error, errors.ReadOnlySqlTransaction):
            connection.close()  # it may have become a standby, and the next connection finds the primary
            return ReadOnly(f"the database at {self.address} is read-only, so nothing was changed")
        if isinstance(error, errors.DiskFull):
            return DiskFull("the database's disk is full; free some space and try again")
        if isinstance(error, errors.InsufficientPrivilege):
            return PermissionDenied(f"the database at {self.address} does not allow this to its user: {cause}")
        return StorageError(f"the database at {self.address} failed: {cause}")
