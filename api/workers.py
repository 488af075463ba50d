"""Blocking calls for event loops: each runs on a thread of a pool, and its result comes back as a future.

Calls that name the same *line* run one at a time, in the order in which they came. Only the first of a line is given
to the pool. The thread that takes it goes on to the rest, so a long line holds one thread and no more.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from turnkeep.actors.threads import Pool
from turnkeep.core import forks, tracing
from turnkeep.core.errors import Closed, Overloaded

R = TypeVar("R")

MAX_THREADS = 32
MAX_WAITING = 4096

_IDLE_SECONDS = 30

_Call = tuple[Callable[[], Any], asyncio.Future[Any]]


class Workers:
    def __init__(self, threads: int = MAX_THREADS) -> None:
        self._threads = threads
        self._closed = False
        self._reset()
        forks.in_child(self, Workers._reset)

    def _reset(self) -> None:
        """Also for a forked child, which has none of its parent's calls."""
        # `unfinished` is the tighter bound, so the pool never refuses a call.
        self._pool = Pool("turnkeep-worker", self._threads, backlog=MAX_WAITING, idle_seconds=_IDLE_SECONDS)
        self._lines: dict[Hashable, deque[_Call]] = {}  # what waits behind the running call of each
        self._lock = threading.Lock()
        self.loop: asyncio.AbstractEventLoop | None = None  # the last one that asked
        self.unfinished = 0

    def run(self, function: Callable[[], R], line: Hashable = None) -> asyncio.Future[R]:
        self.loop = loop = asyncio.get_running_loop()
        future: asyncio.Future[R] = loop.create_future()
        function = tracing.carried(function, tracing.current())
        with self._lock:
            if self._closed:
                raise Closed("this runtime is closed")
            if self.unfinished >= MAX_WAITING:
                raise Overloaded(f"{MAX_WAITING} calls are waiting; try again shortly")
            if line in self._lines:
                self._lines[line].append((function, future))
            else:
                self._pool.submit(partial(self._run_line, (function, future), line))
                if line is not None:
                    self._lines[line] = deque()
            self.unfinished += 1
        return future

    def close(self, timeout: float = 10) -> None:
        """Lets the calls that were accepted finish."""
        with self._lock:
            self._closed = True
        self._pool.finish(timeout)

    def _run_line(self, call: _Call | None, line: Hashable) -> None:
        while call is not None:
            function, future = call
            result, error = None, None
            try:
                if not future.cancelled():
                    result = function()
            except BaseException as raised:
                error = raised
            call = self._next_in(line)
            with suppress(RuntimeError):  # the loop has closed
                future.get_loop().call_soon_threadsafe(_resolve, future, result, error)

    def _next_in(self, line: Hashable) -> _Call | None:
        """Counts one call as finished, and takes the one that waits behind it, if any does."""
        with self._lock:
            self.unfinished -= 1
            waiting = self._lines.get(line)
            if waiting:
                return waiting.popleft()
            self._lines.pop(line, None)
            return None


def _resolve(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)
