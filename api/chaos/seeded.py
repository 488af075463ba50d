"""The seeded workload: two runtimes, a few sessions, and every fault, all drawn from one number."""

from collections.abc import Callable, Sequence
from typing import Any

from turnkeep.actors import messages as m
from turnkeep.chaos import damage, editing
from turnkeep.chaos.checks import CALL, PINNED, QUERY, REPLY, RESULT
from turnkeep.chaos.client import OPTIONS, Client
from turnkeep.chaos.disk import Call
from turnkeep.chaos.model import MODEL_FAULTS, SIZE_FAULTS
from turnkeep.chaos.report import Broken, Failure, Report
from turnkeep.chaos.world import DISK_FAULTS, Process, World
from turnkeep.core.keys import SessionKey

OPERATIONS = 40

_MAX_DEPTH = 2
_MAX_STATES = 16
_NEVER_SECONDS = 1e9
_SIZE_LIMIT_TOKENS = 300


def run_seed(seed: int, report: Report) -> list[str]:
    """Adds to `report`, and returns the steps."""
    with World(seed, report).watching() as world:
        if seed % 7 == 6:  # it outlasts the other faults, so summarising has to get round it
            world.model.size_limit = (_SIZE_LIMIT_TOKENS, SIZE_FAULTS[seed % 2])
        try:
            _Workload(world, redacts=seed % 4 == 3, recalls=seed % 5 == 2).run()
        except Broken as broken:
            replay = f"turnkeep chaos --seed {seed} --runs 1"
            report.failures.append(Failure(broken.promise, broken.detail, replay, world.steps))
    report.runs += 1
    return world.steps


class _Workload:
    """Each seed leaves out some faults and some operations, so that the others get further."""

    def __init__(self, world: World, *, redacts: bool = False, recalls: bool = False) -> None:
        self.world, self.client, self.rng = world, Client(world), world.rng
        rng = self.rng
        self.names = ["s1", "s2", "s3"][: rng.randint(1, 3)]
        self.faults = self._some(DISK_FAULTS)
        self.fault_rate = rng.choice((0.003, 0.01, 0.03))
        self.model_faults, self.model_fault_rate = self._some(MODEL_FAULTS), rng.choice((0, 0.3, 0.8))
        self.switch_rate = rng.choice((0, 0.02, 0.06))
        self.shaken = 0  # a fault is likelier for this many more operations, since recovery code is the least run
        self.batches: list[tuple[str, list[str]]] = []
        self.open_calls: dict[str, str] = {}
        self.forking = False
        self.options = OPTIONS.model_copy(update={"max_resident": rng.choice((1, 128))})
        rare = [self._delete, self._rewind, self._rewind, self._fork, self._reset, self._retry, self._flip_a_bit]
        self.operations: list[Callable[[Process, str], object]] = [
            *[self._append] * 10,
            *[self._append_again, self._commit, self._commit, self._read, self._read] * 2,
            *self._some(rare),
            *rng.choice(([], [self._sync, self._sync, self._sync, self._switch, self._switch])),
        ]
        if redacts:
            self.client.tells_secrets = True
            self.operations += [self._redact] * 3
        if recalls:
            self.client.recalls = True
            self.operations += [self._ask] * 8
        self.events = [self._pass_time, self._file_event, *self._some([self._jump_clock, self._stop, self._stop])]
        for name in self.names:
            if rng.random() < 0.3:
                triggers = {"message_count_threshold": 8, "idle_timeout_seconds": rng.choice((0, 20))}
                self.client.policies[name] = triggers | self._by_turns()

    def run(self) -> None:
        world, rng = self.world, self.rng
        self._arm()
        for _ in range(OPERATIONS):
            world.landing_share = rng.choice((0, 0.5, 0.5, 0.9))
            world.full &= rng.random() < 0.5
            for name in "AB":
                if name not in world.processes or (not world.processes[name].alive and rng.random() < 0.7):
                    world.start(name, self.options)
            self._operate()
            for _ in range(rng.choice((0, 0, 2, 6))):
                world.step()
            if rng.random() < 0.2:
                rng.choice(self.events)()
            world.check()
        if rng.random() < 0.5:
            world.injected("power_loss")
            world.lose_power()
        self.client.settle()
        if rng.random() < 0.3:
            damage.flip_anywhere(self.client, rng.choice(self.names))
        elif rng.random() < 0.4:
            damage.lose_messages(self.client, rng.choice(self.names))

    def _some(self, choices: Sequence[Any]) -> list[Any]:
        return [choice for choice in choices if self.rng.random() < 0.6]

    def _operate(self) -> None:
        running = [process for process in self.world.processes.values() if process.can_run]
        if running:
            process, name = self.rng.choice(running), self.rng.choice(self.names)
            if len(self.client.references[name].after_power_loss) <= _MAX_STATES:
                self.rng.choice(self.operations)(process, name)
            elif not self.world.depth:
                self._dispel_doubt(process, name)

    def _dispel_doubt(self, process: Process, name: str) -> None:
        """Each failed write doubles what the session may hold, and so weakens every check."""
        self.world.heal()
        self.client.read_history(process, name)
        self._append(process, name)
        self._arm()

    def _arm(self) -> None:
        world = self.world
        world.disk_fault, world.meanwhile = self._disk_fault, self._meanwhile
        world.model_fault, world.latency = self._model_fault, self._latency

    def _meanwhile(self) -> None:
        """Other threads and processes get ahead, between two disk operations of this one."""
        world, rng = self.world, self.rng
        if world.depth < _MAX_DEPTH and rng.random() < self.switch_rate / (1 + 3 * world.depth):
            world.depth += 1
            try:
                for _ in range(rng.choice((1, 3, 8))):
                    world.step()
                if world.depth == 1 and not self.forking and rng.random() < 0.3:
                    self._operate()
            except Broken as broken:
                world.fail(broken.promise, broken.detail)
            finally:
                world.depth -= 1

    def _disk_fault(self, process: Process, call: Call) -> str | None:
        rate = self.fault_rate * (1 if call.changes else 0.1) + (0.1 if self.shaken > 0 else 0)
        self.shaken -= 1
        if not self.faults or self.rng.random() >= rate:
            return None
        self.shaken = self.rng.choice((0, 0, 8))
        fault: str = self.rng.choice(self.faults)
        return fault

    def _model_fault(self) -> str | None:
        fails = self.model_faults and self.rng.random() < self.model_fault_rate
        return self.rng.choice(self.model_faults) if fails else None

    def _latency(self) -> float:
        if self.rng.random() < self.model_fault_rate / 10:
            self.world.injected("model_never_answers")
            return _NEVER_SECONDS
        return self.rng.choice((0, 0, 2))

    def _pass_time(self) -> None:
        seconds = self.rng.choice((0.1, 1, 3, 31))
        self.world.note(f"{seconds} s pass")
        self.world.run(seconds)

    def _jump_clock(self) -> None:
        seconds = self.rng.choice((-86_400, -30, 30, 86_400))
        self.world.injected("clock_jump", f" of {seconds} s")
        self.world.clock.jump(seconds)

    def _file_event(self) -> None:
        """All other events are lost. This one may be stale, and comes twice."""
        self.world.injected("repeated_file_event")
        changed = m.Changed(SessionKey("default", "default", self.rng.choice(self.names)))
        for event in [changed, *map(m.HintSeen, self.world.hints())] * 2:
            self.world.tell_recovery(event)
            self.world.step()

    def _stop(self) -> None:
        process, how = self.world.processes[self.rng.choice("AB")], self.rng.choice(("close", "kill", "power_loss"))
        if how == "power_loss":
            self.world.injected(how)
            self.world.lose_power()
        elif how == "kill":
            self.world.injected(how, f" of {process.name}")
            process.kill()
        elif process.can_run:
            self.world.note(f"{process.name} closes")
            process.started = False
            process.close()

    def _append(self, process: Process, name: str) -> None:
        rng, compose = self.rng, self.client.compose
        ids = [compose(PINNED)] if rng.random() < 0.05 else []
        for _ in range(0 if ids else rng.choice((1, 1, 2, 4))):
            call = self.open_calls.pop(name, None)
            if call and rng.random() < 0.9:
                ids.append(compose(RESULT, rng.choice((3, 60, 300)), answers=call))
                continue
            kind = rng.choice((QUERY, REPLY, CALL, CALL))
            ids.append(compose(kind, rng.choice((3, 30, 90)), thinks=kind != QUERY and rng.random() < 0.2))
            if kind == CALL:
                self.open_calls[name] = ids[-1]
        self.batches.append((name, ids))
        if not self.client.append(process, name, ids) and rng.random() < 0.5:
            for other in [other for other in self.world.processes.values() if other.can_run][-1:]:
                self.client.append(other, name, ids)

    def _append_again(self, process: Process, name: str) -> None:
        if self.batches:
            self.client.append(process, *self.rng.choice(self.batches[-self.rng.choice((1, 100)) :]))

    def _by_turns(self) -> dict[str, Any]:
        return {
            "retention_mode": "turn_budget",
            "keep_recent_turn_count": self.rng.randint(1, 3),
            "retained_message_token_budget": self.rng.choice((0, 100, 400)),
        }

    def _commit(self, process: Process, name: str) -> None:
        rng = self.rng
        ways: list[dict[str, Any]] = [
            {},
            {"keep_recent_count": rng.randint(1, 4)},
            {"commit_message_count": rng.randint(1, 4)},
        ]
        request = rng.choice([*ways, {"up_to_message_id": self._some_id(name) or "none"}, *[self._by_turns()] * 3])
        if rng.random() < 0.08:
            request = request | {"enable_working_memory": False}
        self.client.commit(process, name, **request)

    def _reset(self, process: Process, name: str) -> None:
        self.client.commit(process, name, reset_context=True)

    def _read(self, process: Process, name: str) -> None:
        self.client.read_history(process, name)
        if process.alive:
            self.client.read_context(process, name)
        if process.alive:
            self.client.read_context(process, name, self.rng.choice((150, 500)))

    def _ask(self, process: Process, name: str) -> None:
        """A query, and its context from each runtime: the first to read chooses what is recalled."""
        self.open_calls.pop(name, None)
        self.client.append(process, name, [self.client.compose(QUERY)])
        for reader in list(self.world.processes.values()):
            if reader.can_run:
                self.client.read_context(reader, name, 500)

    def _some_id(self, name: str) -> str | None:
        ids = max(state.ids for state in self.client.references[name].states)
        return self.rng.choice([None, *ids, *ids[-3:]])

    def _rewind(self, process: Process, name: str) -> None:
        self.client.rewind(process, name, self._some_id(name))

    def _sync(self, process: Process, name: str) -> None:
        ids = max(state.ids for state in self.client.references[name].states)
        self.client.sync(process, name, editing.edited(ids, self.rng, self.client.compose))

    def _switch(self, process: Process, name: str) -> None:
        known = sorted(self.client.branch_ids[name])
        if known:
            self.client.switch(process, name, self.rng.choice(known))

    def _redact(self, process: Process, name: str) -> None:
        id = self._some_id(name)
        if id:
            self.client.redact(process, name, id)

    def _fork(self, process: Process, name: str) -> None:
        if not self.client.references[name].under_way:
            target = f"s{len(self.names) + 1}"
            self.names.append(target)
            if name in self.client.damaged:
                self.client.damaged.add(target)
            self.forking = True
            self.client.fork(process, name, target, self._some_id(name))
            self.forking = False

    def _delete(self, process: Process, name: str) -> None:
        erases = len(self.names) == 1 and self._fork not in self.operations and self.rng.random() < 0.5
        if erases:
            self.client.erase(process, name)
        else:
            self.client.delete(process, name)

    def _retry(self, process: Process, name: str) -> None:
        self.world.may_retry_early = True
        self.client.summarise_again(process, name, self.rng.choice((None, "archive_001", "archive_002")))

    def _flip_a_bit(self, process: Process, name: str) -> None:
        damage.flip_in_derived(self.client, name)
