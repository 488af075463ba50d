"""A child process of the daemon: how it starts, is started again, and ends.

The first start is a fork, made before the parent has any thread or has opened the store. It costs milliseconds, and
shares the memory of all that was imported. A later start cannot be one, so it runs a new interpreter.

A child does nothing until the parent tells it to begin, which the parent does once it has opened the store itself.
So a wrong setting is reported once. When the parent's end of the pipe closes, the parent is dead, and the child ends
at once: all that it has acknowledged is stored.
"""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from socket import socket
from typing import Any, Literal

from turnkeep.core import tracing
from turnkeep.core.errors import TurnkeepError
from turnkeep.server.channel import Channel, Handler
from turnkeep.server.logs import log, log_to_stderr, logger

_Method = Literal["fork", "spawn"]

_FIRST_METHOD: _Method = "fork" if sys.platform == "linux" else "spawn"  # macOS's libraries do not survive a fork
_FIRST_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 10
_STEADY_SECONDS = 30  # a child that has lived this long starts the backoff afresh


class Child:
    """Runs `main(channel, *arguments)` in a process, and again whenever that ends, until `terminate`."""

    channel: Channel
    _process: BaseProcess

    def __init__(self, name: str, log_level: str, main: Callable[..., None], *arguments: object) -> None:
        self.name = name
        self.restarts = 0
        self._log_level = log_level
        self._main = main
        self._arguments = arguments
        self._is_ending = threading.Event()
        self._starting = threading.Lock()

    @property
    def pid(self) -> int | None:
        return self._process.pid

    def start(self, not_its_own: Sequence[Connection | socket]) -> None:
        """Call it while this process has one thread. The child closes its copies of `not_its_own`."""
        self.channel = self._start(_FIRST_METHOD, not_its_own)

    def supervise(self, handle: Handler) -> None:
        """Lets it begin. `handle` takes its messages."""
        _let_begin(self.channel)
        threading.Thread(target=self._supervise, args=(handle,), name="turnkeep-supervise", daemon=True).start()

    def stop_restarting(self) -> None:
        with self._starting:
            self._is_ending.set()

    def terminate(self) -> None:
        """Asks it to finish what it is doing, and to end for good."""
        self.stop_restarting()
        self._process.terminate()

    def wait(self, deadline: float) -> None:
        """After `terminate`. At the deadline, it is killed."""
        self._process.join(max(0, deadline - time.monotonic()))
        self._process.kill()
        self._process.join()

    def _start(self, method: _Method, not_its_own: Sequence[Connection | socket]) -> Channel:
        ours, theirs = multiprocessing.Pipe()
        context: Any = multiprocessing.get_context(method)
        arguments = (theirs, [ours, *not_its_own], self._log_level, self._main, self._arguments)
        with theirs:
            process = context.Process(target=_run, args=arguments, name=self.name)
            process.start()
        self._process = process
        return Channel(ours)

    def _supervise(self, handle: Handler) -> None:
        backoff = _FIRST_BACKOFF_SECONDS
        while True:
            started = time.monotonic()
            if not self.channel.is_closed:
                self.channel.read(handle)
            if self._is_ending.is_set():
                return
            self._process.join()
            if time.monotonic() - started > _STEADY_SECONDS:
                backoff = _FIRST_BACKOFF_SECONDS
            if self._is_ending.wait(backoff):  # a signal to the whole group may reach a child first
                return
            self._start_again(backoff)
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    def _start_again(self, waited: float) -> None:
        fields = {"process": self.name, "status": self._process.exitcode, "waited_seconds": waited}
        with self._starting:
            if self._is_ending.is_set():
                return
            try:
                channel = self._start("spawn", ())
            except OSError as error:
                log(logging.ERROR, "a process has ended, and cannot be started", **fields, cause=error.strerror)
                return
        _let_begin(channel)  # before any other thread can write to it
        self.channel = channel
        self.restarts += 1
        log(logging.ERROR, "a process has ended, and is started again", **fields, pid=self.pid)


def serve_parent(channel: Channel, handle: Handler) -> None:
    """For a child's `main`, once it can take messages."""
    channel.read_in_background(handle, then=lambda: os._exit(1))


def _let_begin(channel: Channel) -> None:
    with suppress(OSError):  # it has been killed already, which reading will show
        channel.pipe.send("begin")


def _run(
    pipe: Connection,
    not_its_own: Sequence[Connection | socket],
    log_level: str,
    main: Callable[..., None],
    arguments: Sequence[object],
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which stops its children in order
    for inherited in not_its_own:
        inherited.close()
    log_to_stderr(log_level)
    try:
        pipe.recv()
    except (EOFError, OSError):
        return
    try:
        main(Channel(pipe), *arguments)
    except TurnkeepError as error:
        log(logging.ERROR, "a process cannot go on", cause=error.message)
        sys.exit(1)
    except Exception:
        logger.exception("a process met an unforeseen error")
        sys.exit(1)
    finally:
        tracing.flush()  # a forked process runs no exit handlers
