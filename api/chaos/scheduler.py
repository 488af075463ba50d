"""Runs a runtime's actors and model calls with no threads, one step at a time, when it is told to."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pykka
from pykka._envelope import Envelope

from turnkeep.actors.actor import Actor
from turnkeep.actors.messages import Tick
from turnkeep.actors.recovery import RecoveryActor
from turnkeep.actors.scheduler import Scheduler

Step = Callable[[], object]


class SteppedScheduler(Scheduler):
    """`latency` gives the seconds that a model call takes. `meanwhile` runs while a caller waits for an actor."""

    def __init__(self, now: Callable[[], float], latency: Callable[[], float], meanwhile: Step) -> None:
        self._now, self._latency, self._meanwhile = now, latency, meanwhile
        self.reset()

    def reset(self) -> None:
        self._actors: list[Actor] = []
        self._jobs: list[tuple[float, Step]] = []

    def start(self, actor: Actor) -> None:
        self._actors.append(actor)

    def wait(self, actor: Actor, reply: pykka.Future[Any], seconds: float) -> Any:
        """An actor that is busy further up this stack cannot go on, so waiting for it times out."""
        self._meanwhile()
        while True:
            try:
                return reply.get(timeout=0)
            except pykka.Timeout:
                if actor.turn.locked() or actor.actor_inbox.empty():
                    raise
            self._serve(actor)

    def summarise(self, job: Step) -> bool:
        self._jobs.append((self._now() + self._latency(), job))
        return True

    def call_back(self, job: Step) -> bool:
        self._jobs.append((self._now(), job))
        return True

    def close(self) -> None:
        self._jobs.clear()

    def ready(self) -> list[Step]:
        """All that a thread could do next."""
        now = self._now()
        steps: list[Step] = [partial(self._run, job) for job in self._jobs if job[0] <= now]
        for actor in self._actors:
            if not actor.turn.locked():
                if actor.actor_inbox.empty() and isinstance(actor, RecoveryActor) and actor.seconds_to_wait() <= 0:
                    actor.actor_ref.tell(Tick())
                if not actor.actor_inbox.empty():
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
        """One turn of pykka's loop."""
        envelope: Envelope[Any] = actor.actor_inbox.get()
        try:
            answer = actor._handle_receive(envelope.message)
        except Exception:
            if envelope.reply_to is None:
                raise
            envelope.reply_to.set_exception()
        else:
            if envelope.reply_to:
                envelope.reply_to.set(answer)
        if actor.actor_stopped.is_set() and actor in self._actors:
            self._actors.remove(actor)
