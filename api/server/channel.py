"""Messages between two of the daemon's processes, over a pipe that only they hold.

Either end may `tell` the other, which never waits, or `ask` it and wait for the answer. One thread writes, so a process
that has stopped reading holds up no request. Another reads: it handles what is told at once and in order, and gives
what is asked to a pool. The pipe closes when either process ends, however it ends, and so the other learns of it.
"""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Literal, Protocol

from turnkeep.actors.threads import Pool
from turnkeep.core.errors import Unavailable
from turnkeep.server.logs import logger

Handler = Callable[[Any], Any]
_Kind = Literal["tell", "ask", "answer", "failure"]

_MAX_UNSENT = 10_000
_MAX_ANSWERING = 1024
_IDLE_SECONDS = 30


class Peer(Protocol):
    """Whatever takes messages for another process."""

    def tell(self, message: object) -> None:
        """The message may be lost."""

    def ask(self, message: object, seconds: float) -> Any:
        """Raises Unavailable if no answer comes in time."""


class Channel:
    """A Peer. Threads may share it."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe
        self.is_closed = False
        self._writer = Pool("turnkeep-channel-writer", 1, backlog=_MAX_UNSENT, idle_seconds=_IDLE_SECONDS)
        self._answerers = Pool("turnkeep-channel-answerer", _MAX_ANSWERING, backlog=0, idle_seconds=_IDLE_SECONDS)
        self._numbers = itertools.count()
        self._awaited: dict[int, Future[tuple[_Kind, Any]]] = {}

    def tell(self, message: object) -> None:
        self._send("tell", 0, message)

    def ask(self, message: object, seconds: float) -> Any:
        number = next(self._numbers)
        future = self._awaited[number] = Future()
        try:
            if self._send("ask", number, message):
                with suppress(TimeoutError):
                    kind, answer = future.result(seconds)
                    if kind == "answer":
                        return answer
            raise Unavailable("one of the daemon's processes did not answer; try again shortly")
        finally:
            self._awaited.pop(number, None)

    def read(self, handle: Handler) -> None:
        """Returns when the other process has ended. `handle` must not block on what is told."""
        while True:
            try:
                kind, number, content = self.pipe.recv()
            except (EOFError, OSError):
                break
            if kind == "tell":
                _handled(handle, content)
            elif kind == "ask":
                self._answerers.submit(partial(self._answer, handle, number, content))
            else:
                self._settle(number, kind, content)
        self.is_closed = True
        for number in list(self._awaited):
            self._settle(number, "failure", None)

    def read_in_background(self, handle: Handler, then: Callable[[], object]) -> None:
        def read() -> None:
            self.read(handle)
            then()

        threading.Thread(target=read, name="turnkeep-channel-reader", daemon=True).start()

    def _answer(self, handle: Handler, number: int, message: object) -> None:
        kind, answer = _handled(handle, message)
        self._send(kind, number, answer)

    def _settle(self, number: int, kind: _Kind, content: object) -> None:
        future = self._awaited.pop(number, None)
        if future:
            future.set_result((kind, content))

    def _send(self, kind: _Kind, number: int, content: object) -> bool:
        return not self.is_closed and self._writer.submit(partial(self._write, (kind, number, content)))

    def _write(self, frame: object) -> None:
        with suppress(OSError):  # the reader finds the pipe closed too
            self.pipe.send(frame)


def _handled(handle: Handler, message: object) -> tuple[_Kind, Any]:
    try:
        return "answer", handle(message)
    except Unavailable:
        return "failure", None
    except Exception:
        logger.exception("a message between processes met an unforeseen error")
        return "failure", None
