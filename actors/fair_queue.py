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
        self._lines: OrderedDict[UserKey, deque[Job]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def put(self, owner: UserKey, job: Job) -> bool:
        """Returns False if there is no place for it."""
        with self._lock:
            places = SHARED_PLACES if owner in self._lines else MAX_PLACES
            if self._size >= places:
                return False
            self._lines.setdefault(owner, deque()).append(job)
            self._size += 1
            return True

    def run_next(self) -> bool:
        """Returns False if none was waiting."""
        with self._lock:
            if not self._lines:
                return False
            owner, line = self._lines.popitem(last=False)
            job = line.popleft()
            self._size -= 1
            if line:
                self._lines[owner] = line
        job()
        return True
