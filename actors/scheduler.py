"""Threads."""

from collections.abc import Callable
from typing import Any

from pykka import Future

from turnkeep.actors.actor import Actor
from turnkeep.actors.threads import Pool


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
