"""One simulated machine: a disk, a clock, a model, and processes that run the production engine on them."""

import errno
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from random import Random

from turnkeep.actors.failures import logger
from turnkeep.actors.messages import Reminder
from turnkeep.actors.services import Options
from turnkeep.chaos.disk import Call, Coin, Platter, SimulatedDisk, os_error
from turnkeep.chaos.index import SimulatedStore
from turnkeep.chaos.model import REFUSED, RETRY_AFTER_SECONDS, THOUGHT, WINDOW_TOKENS, SimulatedModel
from turnkeep.chaos.report import Broken, Promise, Report
from turnkeep.chaos.scheduler import SteppedScheduler
from turnkeep.core.clock import Clock
from turnkeep.core.errors import Overloaded, TurnkeepError, Unavailable
from turnkeep.core.store.files.disk import Machine
from turnkeep.core.store.files.locks import LOCK_TIMEOUT_SECONDS
from turnkeep.engine import Engine
from turnkeep.runtime import Sessions

ROOT = "/simulated/store"
DISK_FAULTS = ("kill", "power_loss", "io_error", "disk_full", "actor_death")

_MAX_STEPS_AT_ONE_TIME = 2000


class Killed(BaseException):
    """Unwinds a process that is dead. Nothing that it does on the way out reaches the disk."""


class InjectedBug(Exception):
    """Stands for any error that nobody foresaw."""


class SimulatedClock(Clock):
    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self.elapsed, self.offset = 0.0, 1_800_000_000.0
        self.was_set_back = False

    def now(self) -> float:
        return self.elapsed + self.offset

    def monotonic(self) -> float:
        return self.elapsed

    def sleep(self, seconds: float) -> None:  # type: ignore[override]
        """Only a wait for a lock sleeps, and its holder is further up this stack: as good as stopped."""
        self.elapsed += LOCK_TIMEOUT_SECONDS + 1

    def jump(self, seconds: float) -> None:
        self.offset += seconds
        self.was_set_back |= seconds < 0

    def nonce(self) -> str:
        return f"{self._rng.getrandbits(64):016x}"


class Process:
    """One life of one runtime."""

    engine: Engine

    def __init__(self, world: "World", name: str, options: Options) -> None:
        self.world, self.name, self.options, self.alive = world, name, options, True
        self.disk = SimulatedDisk(world.platter, lambda call: world.before(self, call), world.clock.now)
        self.scheduler = SteppedScheduler(world.clock.monotonic, lambda: world.latency(), lambda: world.meanwhile())
        self.started = False
        self.told_to_wait_until = 0.0  # by the model's Retry-After

    def start(self) -> None:
        world = self.world
        try:
            store = SimulatedStore(world.root, Machine(self.disk, world.clock))
            self.engine = Engine(store, world.model, self.options, self.scheduler, reads_ahead=False)
        except (Killed, InjectedBug, Unavailable, Overloaded):
            self.kill()
        except TurnkeepError as error:
            raise Broken("Self-healing", f"the store cannot be opened: {error}") from error
        else:
            self.runtime, self.started = Sessions(self.engine), True

    @property
    def can_run(self) -> bool:
        """Any other thread would wait while the supervisor's lock is held."""
        return self.alive and self.started and not self.engine.supervisor.lock.locked()

    def kill(self) -> None:
        self.alive = False
        self.disk.drop_locks()

    def close(self) -> None:
        with suppress(Killed):
            self.engine.close()
        self.kill()


class World:
    """Nothing fails until one of the hooks, which its owner may replace at any time, says so."""

    def __init__(self, seed: int, report: Report, platter: Platter | None = None, root: str = ROOT) -> None:
        self.rng, self.report, self.root = Random(seed), report, root
        self.platter, self.clock = platter or Platter(), SimulatedClock(Random(f"nonces {seed}"))
        self.model = SimulatedModel(self.next_model_fault, self._inspect_request)
        self.processes: dict[str, Process] = {}
        self.steps: list[str] = []
        self.depth = 0  # how many interrupted steps are on the stack
        self.full = False
        self.landing_share = 0.5  # of what is unsynced, at a power loss or a failed fsync
        self.on_power_loss: Callable[[], None] = lambda: None
        self.on_disk_call: Callable[[Call], None] = lambda call: None
        self.may_retry_early = False  # the host has asked for a retry
        self._stepping: Process | None = None
        self._broken: Broken | None = None
        self.heal()

    def heal(self) -> None:
        self.disk_fault: Callable[[Process, Call], str | None] = lambda process, call: None
        self.model_fault: Callable[[], str | None] = lambda: None
        self.latency: Callable[[], float] = lambda: 0
        self.meanwhile: Callable[[], None] = lambda: None
        self.full = False
        for process in self.processes.values():
            process.scheduler.hurry()

    def note(self, text: str) -> None:
        self.steps.append("    " * self.depth + text)

    def injected(self, fault: str, where: str = "") -> None:
        self.report.faults[fault] += 1
        self.note(f"  ! {fault}{where}")

    def fail(self, promise: Promise, detail: str) -> None:
        """For a finding made beneath an actor, which would swallow an exception. `check` raises it."""
        self._broken = self._broken or Broken(promise, detail)

    def check(self) -> None:
        if self._broken:
            raise self._broken

    @contextmanager
    def watching(self) -> Iterator["World"]:
        """An actor that recovers from an error which nobody injected has still met a bug."""

        def seen(record: logging.LogRecord) -> bool:
            if record.levelno >= logging.ERROR and not record.getMessage().startswith(("Killed", "InjectedBug")):
                self.fail("Self-healing", record.getMessage())
            return False

        logger.addFilter(seen)
        try:
            yield self
        finally:
            logger.removeFilter(seen)

    def start(self, name: str, options: Options | None = None) -> Process:
        self.note(f"{name} starts")
        self.processes[name] = process = Process(self, name, options or Options(watch=False))
        process.start()
        return process

    def lose_power(self, lands: Coin | None = None) -> None:
        for process in self.processes.values():
            process.kill()
        self.platter.lose_power(lands or (lambda: self.rng.random() < self.landing_share))
        self.on_power_loss()

    def before(self, process: Process, call: Call) -> None:
        if process.alive:
            self.meanwhile()
        if not process.alive:
            raise Killed
        self.on_disk_call(call)
        fault = self.disk_fault(process, call)
        if fault == "disk_full":  # some file systems need space even to overwrite, or to rename
            self.full = True
            if call.verb not in ("write", "rename"):
                fault = None
        if not fault and not (self.full and call.needs_space):
            return
        fault = fault or "disk_full"
        name = f"{call.verb}_error" if fault == "io_error" and call.spoil else fault
        self.injected(name, f" in {process.name}, at {call.verb} {call.path.removeprefix(self.root)}")
        if call.spoil and fault != "actor_death" and (call.verb == "write" or fault == "io_error"):
            call.spoil(lambda: self.rng.random() < (0.5 if call.verb == "write" else self.landing_share))
        if fault == "actor_death":
            raise InjectedBug
        if fault in ("io_error", "disk_full"):
            raise os_error(errno.EIO if fault == "io_error" else errno.ENOSPC)
        if fault == "kill":
            process.kill()
        else:
            self.lose_power()
        raise Killed

    def step(self) -> bool:
        """One message or model call, if any is ready."""
        running = [process for process in self.processes.values() if process.can_run]
        ready = [(process, step) for process in running for step in process.scheduler.ready()]
        if ready:
            interrupted = self._stepping
            self._stepping, step = self.rng.choice(ready)
            with suppress(Killed):
                step()
            self._stepping = interrupted
        return bool(ready)

    def run(self, seconds: float, until: Callable[[], bool] = lambda: False) -> bool:
        """Does all that comes due in that time. Returns whether `until` came true first."""
        deadline = self.clock.elapsed + seconds
        while True:
            if all(self.step() for _ in range(_MAX_STEPS_AT_ONE_TIME)):
                raise Broken("Self-healing", "the actors spin")
            self.check()
            if until():
                return True
            if self.clock.elapsed >= deadline:
                return False
            waits = [process.scheduler.seconds_to_wait() for process in self.processes.values() if process.alive]
            self.clock.elapsed += max(0.001, min([deadline - self.clock.elapsed, *waits]))

    def hints(self) -> list[str]:
        names = (path.rpartition("/")[2] for path, _ in self.platter.files(f"{self.root}/unsettled"))
        return [name for name in names if not name.endswith(".tmp")]

    def tell_recovery(self, event: Reminder) -> None:
        for process in self.processes.values():
            if process.can_run:
                process.engine.supervisor.tell_recovery(event)

    def next_model_fault(self) -> str | None:
        fault = self.model_fault()
        if fault:
            self.injected(f"model_{fault}")
        if fault == "retry_after" and self._stepping:
            self._stepping.told_to_wait_until = self.clock.elapsed + RETRY_AFTER_SECONDS
        return fault

    def _inspect_request(self, size: int, prompt: str) -> None:
        if self._stepping and self.clock.elapsed < self._stepping.told_to_wait_until and not self.may_retry_early:
            self.fail("Bounded", f"{self._stepping.name} called the model before its Retry-After was over")
        if size > WINDOW_TOKENS:
            self.fail("Bounded", f"a request of {size} tokens went to a model whose window is {WINDOW_TOKENS}")
        if THOUGHT in prompt:
            self.fail("Private", "reasoning reached the summariser")
        if REFUSED in prompt:
            self.fail("Visible", "a bad answer reached a later prompt")
