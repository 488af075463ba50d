"""The calls that wait for a summariser's thread, in an order that lets no user keep another waiting."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable

from turnkeep.core import forks
from turnkeep.core.keys import UserKey

Job = Callable[[], object]

SHARED_PLACES = 32
MAX_PLACES = 128  # the rest are for users who have nothing waiting


class FairQueue:
    """Each user has a line of their own, and the lines are served in rotation."""

    def __init__(self) -> None:
        self._reset()
        forks.in_child(self, FairQueue._reset)

    def _reset(self) -> None:
        self._lines: OrderedDict[UserKey, deque[tuple[Job, Job]]] = OrderedDict()
        self._size = 0
        self._running = 0
        self._lock = threading.Lock()

    def put(self, owner: UserKey, job: Job, on_dropped: Job) -> bool:
        """Returns False if there is no place for it."""
        with self._lock:
            places = SHARED_PLACES if owner in self._lines else MAX_PLACES
            if self._size >= places:
                return False
            self._lines.setdefault(owner, deque()).append((job, on_dropped))
            self._size += 1
            return True

    def run_next(self) -> None:
        with self._lock:
            if not self._size:  # it has been dropped
                return
            job, _ = self._take()
            self._running += 1
        try:
            job()
        finally:
            with self._lock:
                self._running -= 1

    def drop_beyond(self, threads: int) -> None:
        """Drops the jobs for which none of this many threads is free."""
        dropped = []
        with self._lock:
            while self._size and self._size + self._running > threads:
                dropped.append(self._take())
        for _, on_dropped in dropped:
            on_dropped()

    def _take(self) -> tuple[Job, Job]:
        owner, line = self._lines.popitem(last=False)
        entry = line.popleft()
        self._size -= 1
        if line:
            self._lines[owner] = line
        return entry
