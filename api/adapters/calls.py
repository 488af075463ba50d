"""Each result is stored as its tool ends. Those of parallel calls keep the calls' order, unless one of them is slow."""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable
from itertools import takewhile
from typing import TypeVar

R = TypeVar("R")

_MAX_CALLS = 1024
_ORDER_SECONDS = 1


class Calls:
    """A call is known by its reply and its id. `ids` are those of all the reply's calls."""

    def __init__(self) -> None:
        self._ended: deque[tuple[Hashable, Hashable]] = deque(maxlen=_MAX_CALLS)
        self._changed = threading.Condition()

    def run(
        self, reply: Hashable, ids: Iterable[Hashable], id: Hashable, tool: Callable[[], R], store: Callable[[R], None]
    ) -> R:
        try:
            outcome = tool()
            earlier = _earlier(reply, ids, id)
            if earlier:
                self._wait_for(earlier)
            store(outcome)
            return outcome
        finally:
            self._end(reply, id)

    async def arun(
        self,
        reply: Hashable,
        ids: Iterable[Hashable],
        id: Hashable,
        tool: Callable[[], Awaitable[R]],
        store: Callable[[R], Awaitable[None]],
    ) -> R:
        try:
            outcome = await tool()
            try:
                earlier = _earlier(reply, ids, id)
                if earlier:
                    await asyncio.to_thread(self._wait_for, earlier)
            finally:  # the tool has run, even if the run is now cancelled
                await asyncio.shield(store(outcome))
            return outcome
        finally:
            self._end(reply, id)

    def _wait_for(self, calls: set[tuple[Hashable, Hashable]]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not calls.difference(self._ended), _ORDER_SECONDS)

    def _end(self, reply: Hashable, id: Hashable) -> None:
        with self._changed:
            self._ended.append((reply, id))
            self._changed.notify_all()


def _earlier(reply: Hashable, ids: Iterable[Hashable], id: Hashable) -> set[tuple[Hashable, Hashable]]:
    return {(reply, other) for other in takewhile(lambda other: other != id, ids)}
