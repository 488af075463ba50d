"""The daemon's processes, as its main process keeps them.

    worker 2 ──┐
               ├── main ── background
    worker N ──┘

The main process and the workers accept connections on one socket, and serve requests alike. Each line is a `Channel`.
They share all else through the store, as any runtimes do. So the main process has little more to do than a worker: it
starts children again, passes the workers' messages to the background process, and adds up everybody's metrics.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from socket import socket
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from turnkeep.core.errors import Unavailable
from turnkeep.server.background import EMBED_SECONDS, STATUS_SECONDS, Embed, ReadStatus
from turnkeep.server.channel import Channel
from turnkeep.server.children import Child
from turnkeep.server.metrics import Metrics, ReadMetrics, Scrape, cumulative, labelled, summed

_METRICS_SECONDS = 1
_STOP_SECONDS = 12  # for the workers, and then again for the background process


class CountMissing:
    """Asks how many workers have ended, and are yet to be started again."""


class Processes:
    """It is the Peer of the main process's own requests, as a Channel to it is of a worker's."""

    _metrics: Metrics

    def __init__(self, background: Child, workers: list[Child]) -> None:
        self._background = background
        self._workers = workers
        self._children = [background, *workers]
        self._started: list[Child] = []
        self._last_read: dict[Channel, list[Metric]] = {}
        self._of_the_ended: list[Metric] = []

    def start(self, listener: socket) -> None:
        """Call it while this process has one thread, and call `stop` whatever happens."""
        for child in self._children:
            pipes = [other.channel.pipe for other in self._started]
            child.start([*pipes, listener] if child is self._background else pipes)
            self._started.append(child)

    def supervise(self, metrics: Metrics) -> None:
        self._metrics = metrics
        for child in self._children:
            child.supervise(self._handle)

    def pids(self) -> dict[str, int | None]:
        return {child.name: child.pid for child in self._children}

    def drain(self) -> None:
        """Has the workers stop listening, and finish their requests."""
        self._background.stop_restarting()
        for worker in self._started[1:]:
            worker.terminate()

    def stop(self) -> None:
        """The background process goes last, since a request may need it."""
        for group in (self._started[1:], self._started[:1]):
            deadline = time.monotonic() + _STOP_SECONDS
            for child in group:
                child.terminate()
            for child in group:
                child.wait(deadline)

    def tell(self, message: object) -> None:
        self._background.channel.tell(message)

    def ask(self, message: object, seconds: float) -> Any:
        match message:
            case Scrape():
                return self._metrics.scrape(self._metrics_of_children)
            case CountMissing():
                return sum(worker.channel.is_closed for worker in self._workers)
        return self._background.channel.ask(message, seconds)

    def _handle(self, message: object) -> Any:
        """A worker's message."""
        match message:
            case Embed():
                return self.ask(message, EMBED_SECONDS)
            case Scrape() | CountMissing() | ReadStatus():
                return self.ask(message, STATUS_SECONDS)
        return self.tell(message)

    def _metrics_of_children(self) -> Iterator[Metric]:
        """A sum that fell would be read as a reset. So what a child last reported stands, even once it has ended."""
        for child in self._children:
            channel = child.channel
            with suppress(Unavailable):
                self._last_read[channel] = channel.ask(ReadMetrics(), _METRICS_SECONDS)
        for channel in [channel for channel in self._last_read if channel.is_closed]:
            self._of_the_ended = summed([*self._of_the_ended, *cumulative(self._last_read.pop(channel))])
        yield from self._of_the_ended
        for families in self._last_read.values():
            yield from families
        running = {
            "request": 1 + sum(not worker.channel.is_closed for worker in self._workers),
            "background": int(not self._background.channel.is_closed),
        }
        restarts = {
            "request": sum(worker.restarts for worker in self._workers),
            "background": self._background.restarts,
        }
        yield labelled(GaugeMetricFamily, "turnkeep_processes", "Processes that are running.", "role", running)
        yield labelled(CounterMetricFamily, "turnkeep_process_restarts", "Processes started again.", "role", restarts)
