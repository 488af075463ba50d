"""A runtime for a host's own tests: the real engine on the simulated machine, which fails when it is told to."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from typing import TypeVar

from turnkeep.actors.services import Options
from turnkeep.aio import AsyncSessions
from turnkeep.chaos.disk import Call
from turnkeep.chaos.model import MODEL_FAULTS, SimulatedModel
from turnkeep.chaos.report import Report
from turnkeep.chaos.world import DISK_FAULTS, Killed, Process, World
from turnkeep.core import requests
from turnkeep.core.errors import Closed, InvalidArgument, Overloaded, Timeout, Unavailable
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.engine import Engine
from turnkeep.runtime import Sessions

R = TypeVar("R")

WRITE_FAULTS = (*DISK_FAULTS, "lost_reply", "overloaded")

_WRITES = (requests.Append, requests.Commit, requests.Rewind, requests.Fork, requests.Delete)
_SECONDS_PER_CALL = 1


class FailingRuntime(Sessions):
    """Has the interface of Runtime, but for search. It touches no real disk, and the same seed gives the same run.

    Phase 2 and recovery move on a simulated second before each call. A crashed engine is started again by the next.
    """

    def __init__(self, seed: int = 0) -> None:
        self._backend = _FailingBackend(seed)
        super().__init__(self._backend)

    @property
    def faults(self) -> Counter[str]:
        """Those injected so far."""
        return self._backend.world.report.faults

    def as_async(self) -> AsyncSessions:
        """The same store, with the interface of AsyncRuntime."""
        return AsyncSessions(self)

    def fail_next(self, *faults: str) -> None:
        """Each of the next writes meets one of these, in order."""
        self._backend.planned.extend(_known(fault, WRITE_FAULTS) for fault in faults)

    def fail_at_random(self, rate: float = 0.2) -> None:
        """This share of writes, and of calls to the summariser's model, meets a fault."""
        if not 0 <= rate <= 1:
            raise InvalidArgument(f"rate: expected a share from 0 to 1, got {rate!r}")
        world, self._backend.rate = self._backend.world, rate
        world.model_fault = lambda: world.rng.choice(MODEL_FAULTS) if world.rng.random() < rate else None

    def fail_model(self, fault: str = "timeout") -> None:
        """Every call to the summariser's model meets it, until `heal`."""
        _known(fault, MODEL_FAULTS)
        self._backend.world.model_fault = lambda: fault

    def lose_power(self) -> None:
        with self._backend.lock:
            self._backend.world.injected("power_loss")
            self._backend.world.lose_power()

    def heal(self) -> None:
        with self._backend.lock:
            self._backend.planned.clear()
            self._backend.rate = 0
            self._backend.world.heal()


def _known(fault: str, faults: tuple[str, ...]) -> str:
    if fault not in faults:
        raise InvalidArgument(f"fault: expected one of {', '.join(faults)}, got {fault!r:.60}")
    return fault


class _FailingBackend:
    def __init__(self, seed: int) -> None:
        self.world, self.lock = World(seed, Report()), threading.RLock()
        self.world.model = SimulatedModel(self.world.next_model_fault, lambda size, prompt: None)
        self.planned: deque[str] = deque()
        self.rate = 0.0
        self._closed = False

    def ask(self, key: SessionKey, message: requests.Ask[R]) -> R:
        return self._call(lambda engine: engine.ask(key, message), writes=isinstance(message, _WRITES))

    def ask_user(self, owner: UserKey, request: requests.UserAsk[R]) -> R:
        if isinstance(request, requests.Search):
            raise Unavailable("search needs a real disk, so a FailingRuntime has none")
        return self._call(lambda engine: engine.ask_user(owner, request))

    def close(self) -> None:
        self._closed = True

    def _call(self, call: Callable[[Engine], R], *, writes: bool = False) -> R:
        world = self.world
        with self.lock:
            if self._closed:
                raise Closed("this runtime is closed")
            world.steps.clear()
            process = world.processes.get("A")
            if not process or not process.alive:
                process = world.start("A", Options(watch=False))
            world.run(_SECONDS_PER_CALL)
            fault = self._next_fault() if writes else None
            if fault == "overloaded":
                world.injected(fault)
                raise Overloaded("the session is busy, and nothing was done; try again")
            answer = self._suffer(fault, lambda: call(process.engine))
            if fault == "lost_reply":
                world.injected(fault)
                raise Timeout("the session did not answer in time")
            return answer

    def _next_fault(self) -> str | None:
        if self.planned:
            return self.planned.popleft()
        return self.world.rng.choice(WRITE_FAULTS) if self.world.rng.random() < self.rate else None

    def _suffer(self, fault: str | None, call: Callable[[], R]) -> R:
        """A disk fault strikes at a write or at the fsync after it, so that the call may or may not have happened."""
        world = self.world
        verbs = ["write"] if fault == "disk_full" else [world.rng.choice(("write", "sync"))]

        def strike(process: Process, operation: Call) -> str | None:
            if fault in DISK_FAULTS and verbs and (operation.verb in verbs or operation.verb == "rename"):
                verbs.clear()
                return fault
            return None

        world.disk_fault = strike
        try:
            with world.watching():  # keeps the errors that were asked for out of the host's log
                return call()
        except Killed:
            raise Unavailable("turnkeep died during the call, which may or may not have happened") from None
        finally:
            world.disk_fault, world.full = lambda process, operation: None, False
