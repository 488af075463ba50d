"""Cuts a scenario short at every disk operation, and then cuts the recovery short in the same way.

A crash before an operation that changes nothing is the same as one before the next that does. A disk that two crashes
leave alike is recovered once.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count

from turnkeep.chaos.checks import QUERY
from turnkeep.chaos.client import OPTIONS, Client
from turnkeep.chaos.disk import Call, Coin
from turnkeep.chaos.report import Broken, Failure, Report
from turnkeep.chaos.scenarios import NAME, SCENARIOS, Act
from turnkeep.chaos.world import Process, World
from turnkeep.core.store.files.layout import LOCK

ERRORS = ("disk_full", "io_error", "actor_death", "io_error_then_kill")


def run_crashes(scenario: str, report: Report, *, twice: bool = True) -> None:
    with _Search(scenario, report).reporting() as search:
        search.crash_everywhere(twice)


def run_errors(scenario: str, report: Report, faults: tuple[str, ...] = ERRORS) -> None:
    """The host tries again, and the power fails later."""
    with _Search(scenario, report).reporting() as search:
        for fault in faults:
            search.fail_everywhere(fault)


class _Injector:
    def __init__(self, fault: str, position: int) -> None:
        self._fault, _, self._sequel = fault.partition("_then_")
        self._calls_left, self.has_struck = position, False

    def __call__(self, process: Process, call: Call) -> str | None:
        if self.has_struck:
            return self._sequel or None
        if call.needs_space if self._fault == "disk_full" else call.changes or call.verb == "read":
            self.has_struck = not self._calls_left
            self._calls_left -= 1
        return self._fault if self.has_struck else None


class _Search:
    def __init__(self, scenario: str, report: Report) -> None:
        self.scenario, self.report = scenario, report
        self.world = World(0, report)  # the one that ran last
        self._seen: set[Hashable] = set()

    @contextmanager
    def reporting(self) -> Iterator["_Search"]:
        try:
            yield self
        except Broken as broken:
            replay = f"turnkeep chaos --exhaustive --scenario {self.scenario}"
            self.report.failures.append(Failure(broken.promise, broken.detail, replay, self.world.steps))

    def crash_everywhere(self, twice: bool) -> None:
        ready, act = self._set_up()
        for crash in self._crashes_during(ready, lambda client: self._act(client, act), seed=1):
            self._check(crash, lambda client: self._carry_on(client, act), seed=2)
            for first in self._outcomes(crash, once=False):
                for again in self._crashes_during(first, Client.settle, seed=3):
                    for second in self._outcomes(again, once=True) if twice else ():
                        self._check(second, Client.settle, seed=4)

    def fail_everywhere(self, fault: str) -> None:
        ready, act = self._set_up()
        for position in count():
            injector = _Injector(fault, position)
            self._check(ready, partial(self._suffer, act=act, injector=injector), seed=position + 1)
            if not injector.has_struck:
                return

    def _suffer(self, client: Client, act: Act, injector: "_Injector") -> None:
        client.world.disk_fault, client.world.landing_share = injector, 0
        self._act(client, act)
        client.world.heal()
        self._carry_on(client, act)

    def _set_up(self) -> tuple[Client, Act]:
        self.world = World(0, self.report)
        with self.world.watching() as world:
            client = Client(world)
            process = Process(world, "A", OPTIONS) if self.scenario == "first_append" else world.start("A", OPTIONS)
            return client, SCENARIOS[self.scenario](client, process)

    def _running(self, client: Client) -> Process:
        process = client.world.processes.get("A")
        return process if process and process.alive else client.world.start("A", OPTIONS)

    def _act(self, client: Client, act: Act) -> None:
        process = self._running(client)
        if process.alive:
            act(client, process)

    def _carry_on(self, client: Client, act: Act) -> None:
        """What a host is told from here on has to outlast a power loss, whatever its forerunner left unsynced."""
        world = client.world
        for name in sorted(client.references):
            client.read_history(self._running(client), name)
        self._act(client, act)
        self._check(self._after_power_loss(client, "nothing", lambda: False), Client.settle, seed=5)
        self.world = world
        for name in sorted({NAME, *client.references}):
            if not client.append(world.processes["A"], name, [client.compose(QUERY)]):
                raise Broken("Self-healing", f"{name} takes no append")
        self._check(self._after_power_loss(client, "nothing", lambda: False), Client.settle, seed=5)

    def _branch(self, client: Client, seed: int) -> Client:
        world = World(seed, self.report, client.world.platter.copy())
        world.steps, world.clock.offset = list(client.world.steps), client.world.clock.now() // 1000 * 1000 + 1000
        return client.copy(world)

    def _check(self, start: Client, story: Callable[[Client], None], seed: int) -> Client:
        client = self._branch(start, seed)
        self.world = client.world
        self.report.runs += 1
        with client.world.watching():
            story(client)
            client.world.check()
        return client

    def _crashes_during(self, start: Client, story: Callable[[Client], None], seed: int) -> list[Client]:
        crashes = []

        def watched(client: Client) -> None:
            def remember(call: Call) -> None:
                if call.changes:
                    crashes.append(self._branch(client, 0))
                    crashes[-1].world.note(f"  ! kill at {call.verb} {call.path.removeprefix(client.world.root)}")

            client.world.on_disk_call = remember
            story(client)

        end = self._check(start, watched, seed)
        return [*crashes, self._branch(end, 0)]

    def _outcomes(self, crash: Client, *, once: bool) -> Iterator[Client]:
        """The process is killed, or the power fails. Without `once`, a killed one's unsynced writes still matter."""
        rng, changes = crash.world.rng, count()
        coins = {"nothing": lambda: False, "the newest": lambda: not next(changes), "some": lambda: rng.random() < 0.5}
        rng.seed(len(self._seen))
        for outcome in (crash, *(self._after_power_loss(crash, *coin) for coin in coins.items())):
            states = frozenset((name, frozenset(reference.states)) for name, reference in outcome.references.items())
            key = (outcome.world.platter.fingerprint(LOCK), states, once)
            if key not in self._seen or (outcome is crash and not once):
                self._seen.add(key)
                self.report.faults["kill" if outcome is crash else "power_loss"] += 1
                yield outcome

    def _after_power_loss(self, client: Client, what_lands: str, lands: Coin) -> Client:
        after = self._branch(client, 0)
        after.world.note(f"  ! power_loss, and of what was unsynced, {what_lands} lands")
        after.world.lose_power(lands)
        return after
