"""Threads that run blocking calls for event loops.

The standard executor would share the host's own threads, queue without bound, keep the process from exiting,
and take twice as long to hand a result back.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from turnkeep.core.errors import Closed, Overloaded

R = TypeVar("R")

MAX_THREADS = 32
MAX_WAITING = 4096

_IDLE_SECONDS = 30

_Job = tuple[Callable[[], Any], asyncio.Future[Any], Hashable]


class Workers:
    def __init__(self) -> None:
        self._closed = False
        self._start()

    def _start(self) -> None:
        self._pid = os.getpid()
        self._calls: SimpleQueue[_Job | None] = SimpleQueue()
        self._lines: dict[Hashable, deque[_Job]] = {}  # what waits behind the running call of each
        self._ready = 0  # queued or running, and not waiting in a line
        self.loop: asyncio.AbstractEventLoop | None = None  # the last one that asked
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self.unfinished = 0

    def run(self, call: Callable[[], R], line: Hashable = None) -> asyncio.Future[R]:
        """Calls that name the same `line` run one at a time, in the order in which they came."""
        if self._pid != os.getpid():
            self._start()
        self.loop = loop = asyncio.get_running_loop()
        future: asyncio.Future[R] = loop.create_future()
        with self._lock:
            if self._closed:
                raise Closed("this runtime is closed")
            if self.unfinished >= MAX_WAITING:
                raise Overloaded(f"{MAX_WAITING} calls are waiting; try again shortly")
            if line in self._lines:
                self._lines[line].append((call, future, line))
                self.unfinished += 1
                return future
            if len(self._threads) <= min(self._ready, MAX_THREADS - 1):
                thread = threading.Thread(target=self._work, name="turnkeep-worker", daemon=True)
                thread.start()
                self._threads.add(thread)
            if line is not None:
                self._lines[line] = deque()
            self.unfinished += 1
            self._ready += 1
            self._calls.put((call, future, line))
        return future

    def close(self, timeout: float = 10) -> None:
        """Lets the calls that were accepted finish."""
        with self._lock:
            self._closed, threads = True, list(self._threads)
        for _ in threads:
            self._calls.put(None)
        for thread in threads:
            thread.join(timeout / len(threads))

    def _work(self) -> None:
        while True:
            try:
                item = self._calls.get(timeout=_IDLE_SECONDS)
            except Empty:
                with self._lock:
                    if len(self._threads) > self._ready:
                        self._threads.discard(threading.current_thread())
                        return
                continue
            if item is None:
                return
            while item:
                item = self._serve(*item)

    def _serve(self, call: Callable[[], Any], future: asyncio.Future[Any], line: Hashable) -> _Job | None:
        """Returns the next in its line."""
        result, error = None, None
        try:
            result = None if future.cancelled() else call()
        except BaseException as raised:
            error = raised
        with self._lock:
            self.unfinished -= 1
            following = self._lines[line].popleft() if self._lines.get(line) else None
            if not following:
                self._lines.pop(line, None)
                self._ready -= 1
        with suppress(RuntimeError):  # the loop has closed
            future.get_loop().call_soon_threadsafe(_resolve, future, result, error)
        return following


def _resolve(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)
