"""Leases: rights to a session that run out, by the database's clock, unless their holder's process keeps renewing them.

    summarising   the claim of Phase 2
    writing       keeps other writers waiting, for an operation that would otherwise lose every race

A lease only prevents wasted work. A holder that was stopped may wake and believe that it still has one, so no write
relies on that belief: a summary is stored only in a transaction that finds the lease still its holder's, and any other
write names a version. Each taking has a new holder's nonce, so one that was lost is never found again.
"""

import threading
import weakref
from contextlib import suppress
from typing import Literal

from turnkeep.core import forks
from turnkeep.core.errors import TurnkeepError
from turnkeep.core.store.postgres.rows import HERE, SessionRows, new_nonce

LEASE_SECONDS = 15.0

_RENEWALS_PER_LEASE = 4
_UNTIL = "clock_timestamp() + make_interval(secs => %(seconds)s)"
_MINE = f"{HERE} AND kind = %(kind)s AND holder = %(holder)s"
# The lock on the session's row lets a write that is under way end first, so that the new holder sees it.
_TAKE = f"""
WITH found AS (SELECT owner, session FROM turnkeep.sessions WHERE {HERE} FOR NO KEY UPDATE), taken AS (
    INSERT INTO turnkeep.leases AS lease SELECT owner, session, %(kind)s, %(holder)s, {_UNTIL} FROM found
    ON CONFLICT (owner, session, kind) DO UPDATE SET holder = excluded.holder, until = excluded.until
    WHERE lease.until <= clock_timestamp() OR lease.holder = excluded.holder
    RETURNING 1
)
SELECT EXISTS (SELECT FROM taken) FROM found
"""


class Lease:
    """One kind of right to one session, for one thread at a time."""

    def __init__(self, rows: SessionRows, kind: Literal["summarising", "writing"], keeper: "LeaseKeeper") -> None:
        self._rows = rows
        self._kind = kind
        self._keeper = keeper
        self.holder = 0  # its nonce, from `take` until `release`

    def take(self) -> bool:
        """Returns False if another has it. Raises SessionNotFound."""
        holder = new_nonce(self._rows.clock)
        is_taken = self._rows.value(_TAKE, kind=self._kind, holder=holder, seconds=LEASE_SECONDS)
        if is_taken is None:
            raise self._rows.not_found()
        if is_taken:
            self.holder = holder
            self._keeper.add(self)
        return bool(is_taken)

    def is_still_held(self) -> bool:
        """Renews it, unless another has taken it since. In a transaction, nobody can until that ends."""
        renew = f"UPDATE turnkeep.leases SET until = {_UNTIL} WHERE {_MINE} RETURNING true"
        return bool(self._rows.value(renew, kind=self._kind, holder=self.holder, seconds=LEASE_SECONDS))

    def release(self) -> None:
        """It never fails: one that cannot be given back runs out."""
        holder, self.holder = self.holder, 0
        if holder:
            self._keeper.discard(self)
            with suppress(TurnkeepError):
                self._rows.run(f"DELETE FROM turnkeep.leases WHERE {_MINE}", kind=self._kind, holder=holder)


class LeaseKeeper:
    """Renews a process's leases, on a thread that runs while there are any. A forked child has none."""

    def __init__(self) -> None:
        self._reset()
        forks.in_child(self, LeaseKeeper._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._held: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._is_running = False
        self._closed = threading.Event()

    def add(self, lease: Lease) -> None:
        with self._lock:
            self._held.add(lease)
            if not self._is_running:
                threading.Thread(target=self._keep, name="turnkeep-leases", daemon=True).start()
                self._is_running = True

    def discard(self, lease: Lease) -> None:
        with self._lock:
            self._held.discard(lease)

    def close(self) -> None:
        """Ends the thread now if it has nothing to renew. A call to a model may outlast its runtime."""
        self._closed.set()

    def _keep(self) -> None:
        while True:
            if self._closed.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
                self._closed.clear()
            with self._lock:
                held = list(self._held)
                if not held:
                    self._is_running = False
                    return
            while held:
                with suppress(TurnkeepError):
                    held.pop().is_still_held()
