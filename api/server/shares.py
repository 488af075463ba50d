"""Sharing the daemon among its users, so that none can keep another waiting.

Whatever a request holds while it is in progress is counted against its user: its place, the bytes of its body, and the
worker thread that runs it. A user whose sessions are stuck, or who uploads slowly, uses up only their own share.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TypeVar

from turnkeep.core.errors import Overloaded
from turnkeep.core.keys import UserKey
from turnkeep.workers import Workers

R = TypeVar("R")

WORKERS = 256  # most of them are started only if users are stuck
USER_WORKERS = 32
SESSION_WORKERS = 8
MAX_SESSION_REQUESTS = 256

_STALLED_SECONDS = 5


class Allowance:
    """A quantity of which no user may hold more than they leave free.

    So one user can have half of it, a second half of the rest, and so on: whatever a few take, some is left.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.held = 0
        self._by_user: Counter[UserKey] = Counter()

    def has_room(self, user: UserKey, amount: int) -> bool:
        return self._by_user[user] + amount <= self.total - self.held - amount

    def take(self, user: UserKey, amount: int) -> None:
        self._by_user[user] += amount
        self.held += amount

    def give_back(self, user: UserKey, amount: int) -> None:
        self._by_user[user] -= amount
        self.held -= amount
        if not self._by_user[user]:
            del self._by_user[user]


class _Lane:
    """The requests of one user or one session, of which only so many run at once."""

    def __init__(self, workers: int) -> None:
        self.requests = 0
        self.free_workers = asyncio.Semaphore(workers)


class Lanes:
    """Runs blocking calls on the workers. A call waits for a place in its session's lane, and then in its user's."""

    def __init__(self, workers: Workers, processes: int = 1) -> None:
        self._most_waiting = MAX_SESSION_REQUESTS // processes  # the daemon's other request processes have as many
        self._workers = workers
        self._lanes: dict[Hashable, _Lane] = {}
        self._last_progress = time.monotonic()

    @property
    def are_stalled(self) -> bool:
        """Whether every worker has been stuck for a while, so that nobody at all is served."""
        return self._workers.unfinished >= WORKERS and time.monotonic() - self._last_progress > _STALLED_SECONDS

    async def run(self, user: UserKey, subject: Hashable, call: Callable[[], R]) -> R:
        """`subject` is the session's id or, for a call that is about no one session, the name of what it does."""
        name = (user, subject)
        if name in self._lanes and self._lanes[name].requests >= self._most_waiting:
            raise Overloaded(f"{self._most_waiting} requests are waiting ahead of this one; try again shortly")
        of_session = self._enter(name, SESSION_WORKERS)
        of_user = self._enter(user, USER_WORKERS)
        try:
            async with of_session.free_workers, of_user.free_workers:
                return await self._workers.run(call)
        finally:
            self._last_progress = time.monotonic()
            self._leave(name)
            self._leave(user)

    def _enter(self, name: Hashable, workers: int) -> _Lane:
        if name not in self._lanes:
            self._lanes[name] = _Lane(workers)
        lane = self._lanes[name]
        lane.requests += 1
        return lane

    def _leave(self, name: Hashable) -> None:
        lane = self._lanes[name]
        lane.requests -= 1
        if not lane.requests:
            del self._lanes[name]
