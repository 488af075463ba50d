"""Runs a runtime's actors and model calls with no threads, one step at a time, when it is told to."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import pykka

from turnkeep.actors.actor import Actor
from turnkeep.actors.mailbox import Letter
from turnkeep.actors.messages import Tick
from turnkeep.actors.recovery import RecoveryActor
from turnkeep.actors.scheduler import Scheduler
from turnkeep.core.keys import UserKey

A = TypeVar("A", bound=Actor)

Step = Callable[[], object]


class SteppedScheduler(Scheduler):
    """`latency` gives the seconds that a model call takes. `meanwhile` runs while a caller waits for an actor."""

    def __init__(self, now: Callable[[], float], latency: Callable[[], float], meanwhile: Step) -> None:
        self._now, self._latency, self._meanwhile = now, latency, meanwhile
        self._actors: list[Actor] = []
        self._jobs: list[tuple[float, Step]] = []

    def start(self, kind: type[A], *args: Any) -> A:
        make: Callable[..., A] = kind
        return make(*args, on_made=self._actors.append)

    def send(self, actor: Actor, letter: Letter) -> None:
        actor.mailbox.put(letter)

    def wait(self, actor: Actor, letter: Letter, seconds: float) -> Any:
        """An actor that is busy further up this stack cannot go on, so waiting for it times out."""
        self._meanwhile()
        while True:
            try:
                return super().wait(actor, letter, 0)
            except pykka.Timeout:
                if actor.busy.locked() or not actor.mailbox.oldest():
                    raise
            self._serve(actor)

    def summarise(self, owner: UserKey, job: Step, on_dropped: Step) -> bool:
        self._jobs.append((self._now() + self._latency(), job))
        return True

    def call_back(self, job: Step) -> bool:
        self._jobs.append((self._now(), job))
        return True

    def close(self) -> None:
        """Its jobs stay, as calls in flight do."""

    def ready(self) -> list[Step]:
        """All that a thread could do next."""
        now = self._now()
        steps: list[Step] = [partial(self._run, job) for job in self._jobs if job[0] <= now]
        for actor in self._actors:
            if actor.busy.locked():
                continue
            if not actor.mailbox.pending and isinstance(actor, RecoveryActor) and actor.seconds_to_wait() <= 0:
                self.send(actor, Letter(Tick()))
            if actor.mailbox.pending:
                steps.append(partial(self._serve, actor))
        return steps

    def seconds_to_wait(self) -> float:
        timers = [actor.seconds_to_wait() for actor in self._actors if isinstance(actor, RecoveryActor)]
        return min([*timers, *(due - self._now() for due, _ in self._jobs)], default=float("inf"))

    def hurry(self) -> None:
        self._jobs = [(self._now(), job) for _, job in self._jobs]

    def _run(self, job: tuple[float, Step]) -> None:
        self._jobs.remove(job)
        job[1]()

    def _serve(self, actor: Actor) -> None:
        """What pykka's loop would do next."""
        letter = actor.mailbox.oldest()
        if letter:
            actor.serve(letter)
        if actor.mailbox.closed and actor in self._actors:
            self._actors.remove(actor)
