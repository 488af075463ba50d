"""Threads: those of the actors, and the pools for slow work. The chaos kit puts a seeded scheduler in their place."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from pykka import Future

from turnkeep.actors.base import Actor, typed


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
                typed(error)


class Scheduler:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Also for a forked child, which has none of its parent's threads."""
        self._summarisers = Pool("turnkeep-summariser", workers=8, backlog=32)
        self._callbacks = Pool("turnkeep-callback", workers=1, backlog=10_000)

    def start(self, actor: Actor) -> None:
        actor.start_thread()

    def wait(self, actor: Actor, reply: Future[Any], seconds: float) -> Any:
        """Raises pykka.Timeout."""
        return reply.get(timeout=seconds)

    def summarise(self, job: Callable[[], object]) -> bool:
        return self._summarisers.submit(job)

    def call_back(self, job: Callable[[], object]) -> bool:
        return self._callbacks.submit(job)

    def close(self) -> None:
        self._summarisers.clear()
