"""The thread pool."""

import threading
from collections import deque
from collections.abc import Callable

from turnkeep.actors.failures import public_error


class Pool:
    """Unlike the standard library's, it has a bounded queue, and never keeps the process from exiting."""

    def __init__(self, name: str, workers: int, backlog: int) -> None:
        self._name, self._workers, self._backlog = name, workers, backlog
        self._jobs: deque[Callable[[], object]] = deque()
        self._running = 0
        self._lock = threading.Lock()

    def submit(self, job: Callable[[], object]) -> bool:
        with self._lock:
            if len(self._jobs) >= self._backlog:
                return False
            self._jobs.append(job)
            if self._running < self._workers:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._running += 1
        return True

    def clear(self) -> None:
        with self._lock:
            self._jobs.clear()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._running -= 1
                    return
                job = self._jobs.popleft()
            try:
                job()
            except BaseException as error:
                public_error(error)
