"""Where work runs: each actor on a pykka thread of its own, and slow work in pools.

The chaos kit puts a scheduler in its place that has no threads, and runs one step at a time in an order that a seed
picks.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import pykka

from turnkeep.actors.actor import Actor
from turnkeep.actors.fair_queue import FairQueue
from turnkeep.actors.mailbox import Letter
from turnkeep.actors.messages import Stop
from turnkeep.actors.threads import Pool, unmasked
from turnkeep.core import forks
from turnkeep.core.keys import UserKey

A = TypeVar("A", bound=Actor)

_CALLS_AT_ONCE = 8

# pykka's registry has a lock. A fork waits for a start in progress, or the child would inherit that lock held.
_starting = forks.guard()


class Scheduler:
    def __init__(self) -> None:
        self._summarisers = Pool("turnkeep-summariser", workers=_CALLS_AT_ONCE, backlog=sys.maxsize)
        self._calls = FairQueue()  # it bounds the pool's backlog
        self._callbacks = Pool("turnkeep-callback", workers=1, backlog=10_000)

    def start(self, kind: type[A], *args: Any) -> A:
        """The actor is taken out of pykka's registry, which belongs to the host, who may stop all that is in it."""
        made: list[A] = []
        try:
            with _starting:
                pykka.ActorRegistry.unregister(kind.start(*args, on_made=made.append))
        except BaseException as error:
            for actor in made:  # its thread may be running
                pykka.ActorRegistry.unregister(actor.actor_ref)
                self.send(actor, Letter(Stop()))
            raise unmasked(error) from None
        return made[0]

    def send(self, actor: Actor, letter: Letter) -> None:
        actor.mailbox.put(letter, actor.actor_ref.tell)

    def wait(self, actor: Actor, letter: Letter, seconds: float) -> Any:
        """The answer to a letter. Raises pykka.Timeout."""
        assert letter.reply
        return letter.reply.get(timeout=seconds)

    def summarise(self, owner: UserKey, job: Callable[[], object], on_dropped: Callable[[], object]) -> bool:
        """Users take turns. Returns False if too many are waiting."""
        return self._calls.put(owner, job, on_dropped) and self._summarisers.submit(self._calls.run_next)

    def call_back(self, job: Callable[[], object]) -> bool:
        """Returns False if too many are waiting."""
        return self._callbacks.submit(job)

    def close(self) -> None:
        """Drops the calls that would have to wait for a thread."""
        self._calls.drop_beyond(_CALLS_AT_ONCE)
