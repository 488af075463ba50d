"""The one thread pool: for summarisers, callbacks, the indexer, and the blocking calls of event loops.

The standard library's executor would queue without bound, keep the process from exiting, and hang after a fork.
"""

import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from turnkeep.actors.failures import public_error
from turnkeep.core import forks


def unmasked(error: BaseException) -> BaseException:
    """What ended a thread's start. An interrupt can make the Event that it waits on raise RuntimeError on top."""
    if isinstance(error, RuntimeError) and isinstance(error.__context__, KeyboardInterrupt | SystemExit):
        return error.__context__
    return error


class Pool:
    """Runs up to `workers` jobs at once, in the order in which they came, while up to `backlog` more wait.

    Threads start as they are needed, and end after `idle_seconds` with no job. A forked child starts with no jobs.
    """

    def __init__(self, name: str, workers: int, backlog: int, *, idle_seconds: float = 0) -> None:
        self._name, self._workers, self._backlog, self._idle_seconds = name, workers, backlog, idle_seconds
        self._reset()
        forks.in_child(self, Pool._reset)

    def _reset(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()  # None ends the thread that takes it
        self._threads: set[threading.Thread] = set()
        self._unfinished = 0  # jobs that wait or run
        self._lock = threading.Lock()

    def submit(self, job: Callable[[], object]) -> bool:
        """False if the pool is full, and then the job never runs. What a job raises is logged."""
        with self._lock:
            if self._unfinished >= self._workers + self._backlog:
                return False
            all_busy = len(self._threads) <= self._unfinished
            if all_busy and len(self._threads) < self._workers:
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                try:
                    thread.start()
                except RuntimeError as error:
                    raise unmasked(error) from None
                self._threads.add(thread)
            self._unfinished += 1
            self._jobs.put(job)
        return True

    def finish(self, timeout: float) -> None:
        """Waits for the jobs that were accepted, and ends the threads. Submit nothing afterwards."""
        with self._lock:
            threads = list(self._threads)
        for _ in threads:
            self._jobs.put(None)
        deadline = time.monotonic() + timeout
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        with self._lock:
            if threading.current_thread() not in self._threads:  # its start was interrupted
                return
        while True:
            try:
                job = self._jobs.get(timeout=self._idle_seconds)
            except Empty:
                with self._lock:
                    if len(self._threads) > self._unfinished:  # otherwise a job has just come that counts on this one
                        self._threads.discard(threading.current_thread())
                        return
                continue
            if job is None:
                return
            try:
                job()
            except BaseException as error:
                public_error(error)
            del job  # or an idle thread would keep a request's body alive
            with self._lock:
                self._unfinished -= 1
