"""Each operation of the workload: what it asks of a runtime, and what its answer means for the reference model."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from turnkeep.actors.services import Options
from turnkeep.chaos import checks, editing, secrets
from turnkeep.chaos.accepted import accepted
from turnkeep.chaos.checks import CALL, PINNED, QUERY, REPLY, RESULT
from turnkeep.chaos.model import THOUGHT
from turnkeep.chaos.reference import Effect, Reference, State, Write
from turnkeep.chaos.report import Broken
from turnkeep.chaos.world import InjectedBug, Killed, Process, World
from turnkeep.core import errors
from turnkeep.core.operations.stored_messages import ReadOutline
from turnkeep.core.results import Context, Page, Synced
from turnkeep.core.store.files.layout import FAILED, REASONING
from turnkeep.core.values import Json
from turnkeep.session import Session

R = TypeVar("R")

AMPLE_TOKENS = 1_000_000
OUTPUT_LIMIT_CHARS = 700
OPTIONS = Options(watch=False, extraction_token_budget=150)
SETTLE_SECONDS = 200  # the longest backoff, a sweep, an idle timeout, and some to spare

_TOPICS = ("walrus", "harbour", "lantern", "orchard", "pebble", "thistle", "violin")

_REFUSALS = (errors.InvalidArgument, errors.NotFound, errors.AlreadyExists)
_DOUBTS = (errors.Unavailable, errors.Overloaded, Killed, InjectedBug)


class Client:
    def __init__(self, world: World) -> None:
        self.world = world
        self.references: defaultdict[str, Reference] = defaultdict(Reference)
        self.policies: dict[str, dict[str, Any]] = {}  # for auto commit
        self.sent: dict[str, Json] = {}
        self.damaged: set[str] = set()  # sessions with a flipped bit
        self.lost_power = False
        self.tells_secrets = False  # each message that it composes ends in one
        self.recalls = False  # sessions recall, and each message that it composes has a topic to be found by
        self.branch_ids: defaultdict[str, dict[int, str]] = defaultdict(dict)  # of each session, by their names here
        self._branch_names = 0
        self._writes = 0
        self._epochs: dict[tuple[str, str], list[Json]] = {}
        world.on_power_loss = self.lose_power

    def copy(self, world: World) -> "Client":
        """What this one would know if its process died now."""
        twin = Client(world)
        twin.references.update({name: reference.interrupted() for name, reference in self.references.items()})
        twin.policies, twin.sent, twin.lost_power = self.policies, dict(self.sent), self.lost_power
        twin.branch_ids.update({name: dict(ids) for name, ids in self.branch_ids.items()})
        twin._branch_names = self._branch_names
        return twin

    def lose_power(self) -> None:
        self.lost_power = True
        for reference in self.references.values():
            if reference.states != reference.after_power_loss:
                self._epochs.clear()
            reference.lose_power()

    def compose(self, kind: str, words: int = 3, *, answers: str = "", thinks: bool = False) -> str:
        """Makes a message, and returns its id."""
        id = f"{kind}{len(self.sent)}" + (f"-{answers}" if answers else "")
        role = {PINNED: "system", QUERY: "user", REPLY: "assistant", CALL: "assistant", RESULT: "tool"}[kind]
        message: Json = {"role": role, "content": id + " and so on" * (words // 3)}
        if self.recalls:
            message["content"] += f" {_TOPICS[len(self.sent) % len(_TOPICS)]}"
        if self.tells_secrets:
            message["content"] += f" {secrets.secret_of(id)}"
        if kind == CALL:
            function = {"name": "look", "arguments": "{}" if len(self.sent) % 3 else '{"for": "what was cut o'}
            message["tool_calls"] = [{"id": id, "type": "function", "function": function}]
        if kind == REPLY:
            message["timestamp"] = len(self.sent)  # the host's own, which no provider takes
        if kind == RESULT:
            message["tool_call_id"] = answers
        if kind == PINNED:
            message["pinned"] = True  # so that it is when a sync stores it, too
        if thinks:
            message["reasoning_content"] = THOUGHT
        self.sent[id] = message
        return id

    def session(self, process: Process, name: str) -> Session:
        policy = self.policies.get(name)
        settings: dict[str, Any] = {"tool_output_limit_chars": OUTPUT_LIMIT_CHARS, "auto_commit_policy": policy}
        if self.recalls:
            settings["recall"] = "session"
        return process.runtime.session(name, **settings)

    def append(self, process: Process, name: str, ids: Sequence[str]) -> bool:
        queries, messages = [id for id in ids if id[0] == QUERY], [self.sent[id] for id in ids]
        done = self._write(
            process,
            name,
            f"append {' '.join(ids)}",
            lambda session: session.append(messages, ids=list(ids), pinned=ids[0][0] == PINNED),
            lambda state: [state.appended(ids, queries)],
            flushes=True,
        )
        if done:
            self.world.report.acknowledged += len(ids)
        return done

    def commit(self, process: Process, name: str, **request: Any) -> bool:
        hides = request.get("keep_recent_count", 0) if request.get("enable_working_memory") is False else None

        def archived(state: State) -> list[State]:
            return [state.committed(by_turns="retention_mode" in request, hides_all_but=hides)]

        resets = request.get("reset_context")
        return self._write(
            process,
            name,
            f"{'reset' if resets else 'commit'} {request}",
            lambda session: session.commit(**request),
            (lambda state: [state.reset()]) if resets else archived,
            partly=archived,
            may_refuse="up_to_message_id" in request or "commit_message_count" in request,
        )

    def rewind(self, process: Process, name: str, id: str | None) -> bool:
        def unsealed(state: State) -> Iterator[State]:
            if id is None or id in state.ids:
                for kept in range(len(state.through(id).resets), len(state.resets) + 1):
                    yield state._replace(resets=state.resets[:kept], anchored=False)

        def cut(state: State) -> list[State]:
            return [state.rewound(id)] if id is None or id in state.ids else []

        return self._write(
            process, name, f"rewind to {id}", lambda s: s.rewind(id), cut, unsealed, may_refuse=bool(id), flushes=True
        )

    def sync(self, process: Process, name: str, ids: Sequence[str]) -> bool:
        self._branch_names += 1
        made, messages = self._branch_names, [self.sent[id] for id in ids]
        return self._write(
            process,
            name,
            f"sync {' '.join(ids)}",
            lambda session: self._note_branch(name, made, session.sync(messages, ids=ids, keep_steps=False)),
            lambda state: [state.synced(tuple(ids), made)],
            State.unsealed,
            flushes=True,
        )

    def switch(self, process: Process, name: str, wanted: int) -> bool:
        self._branch_names += 1
        made, branch_id = self._branch_names, self.branch_ids[name][wanted]
        return self._write(
            process,
            name,
            f"switch to branch {wanted}",
            lambda session: self._note_branch(name, made, session.switch(branch_id)),
            lambda state: state.switched(wanted, made),
            State.unsealed,
            may_refuse=True,
            flushes=True,
        )

    def redact(self, process: Process, name: str, id: str) -> bool:
        done = self._write(
            process,
            name,
            f"redact the secret of {id}",
            lambda session: session.redact(secrets.secret_of(id)),
            lambda state: secrets.redacted(state, id),
        )
        if done:
            reference = self.references[name]
            # One that found nothing has written nothing, so it vouches for nothing else.
            if all(id in state.masked for state in reference.states):
                reference.after_power_loss = {
                    state for state in reference.after_power_loss | reference.states if id in state.masked
                }
            secrets.check_gone(self.world, name, reference.states)
        return done

    def _note_branch(self, name: str, made: int, synced: Synced) -> None:
        if synced.branch_id:
            self.branch_ids[name][made] = synced.branch_id

    def read_branches(self, process: Process, name: str) -> None:
        self._read(
            process,
            name,
            "branches",
            editing.read_branches,
            lambda state, lines: editing.wrong_branches(state, lines, secrets.as_stored(state, self.sent)),
        )

    def fork(self, process: Process, name: str, target: str, id: str | None) -> bool:
        """Nothing may write to the source meanwhile."""
        sources = self.references[name].states
        copies = [state.through(id) if id else state for state in sources if not id or id in state.ids]
        return self._write(
            process,
            target,
            f"fork from {name} through {id}",
            lambda _: self.session(process, name).fork(target, up_to_message_id=id),
            lambda state: [] if state.ids else [copy._replace(anchored=False, branches=()) for copy in copies],
            may_refuse=True,
            flushes=True,
        )

    def delete(self, process: Process, name: str) -> bool:
        return self._write(process, name, "delete", Session.delete, lambda state: [state.emptied()], flushes=True)

    def erase(self, process: Process, name: str) -> bool:
        """For a user who has no other session."""
        runtime = process.runtime
        return self._write(
            process, name, "erase", lambda _: runtime.erase_user(runtime.user), lambda s: [s.emptied()], flushes=True
        )

    def summarise_again(self, process: Process, name: str, start: str | None) -> bool:
        return self._write(
            process, name, f"retry {start}", lambda session: session.retry(start), lambda s: [s], may_refuse=bool(start)
        )

    def read_history(self, process: Process, name: str) -> Page | None:
        return self._read(
            process,
            name,
            "history",
            lambda session: session.page(limit=10_000, reasoning=False),
            lambda state, page: checks.history(
                state, page, secrets.as_stored(state, self.sent), lost_power=self.lost_power
            ),
        )

    def read_context(self, process: Process, name: str, budget: int = AMPLE_TOKENS) -> Context | None:
        ample = budget == AMPLE_TOKENS
        context = self._read(
            process,
            name,
            f"context {budget}",
            lambda session: session.context(budget, format="native" if ample else "openai"),
            lambda state, got: checks.ample_context(state, got) if ample else checks.fitted_context(state, got, budget),
        )
        if context and context.recalled:
            self.world.report.operations["recall"] += 1
        if context and not ample:
            refused = accepted(context.messages)
            if refused:
                raise refused
        if context and name not in self.damaged:
            key, messages = (name, context.epoch), context.messages
            earlier = self._epochs.get(key, [])
            if not checks.extends(*sorted((earlier, messages), key=len)):
                raise Broken("Stable", f"two contexts of {name} differ within epoch {context.epoch}")
            self._epochs[key] = max(earlier, messages, key=len)
        return context

    def settle(self) -> None:
        """With the faults gone and nobody asking, every session must come to rest, and hold what it should."""
        world = self.world
        world.heal()
        if not any(process.alive for process in world.processes.values()):
            world.start("A", OPTIONS)
        for name in sorted(self.damaged):  # only a read can find a flipped bit
            self.read_context(next(process for process in world.processes.values() if process.alive), name)
        world.note("the faults stop, and time passes")
        world.run(SETTLE_SECONDS if self.damaged else 0)
        if not world.run(SETTLE_SECONDS, until=lambda: not self._leftovers()):
            raise Broken("Self-healing", f"still there after {SETTLE_SECONDS} s: {', '.join(self._leftovers())}")
        reader = world.start("reader", Options(summarise=False, watch=False))
        for name in sorted(self.references):
            context = None
            if self.read_history(reader, name):
                context = self.read_context(reader, name)
            if not context:
                raise Broken("Self-healing", f"{name} cannot be read")
            if self.session(reader, name).context(AMPLE_TOKENS, format="native").epoch != context.epoch:
                raise Broken("Stable", f"the epoch of {name} changed between two reads, and nothing else did")
            secrets.check_gone(world, name, self.references[name].states)
            if self._branch_names:
                self.read_branches(reader, name)
            info = self.session(reader, name).info()
            if info.uncovered_archives and name not in self.damaged:
                raise Broken("Self-healing", f"{name} has {info.uncovered_archives} uncovered archives, and no hint")
            session = self.session(reader, name)
            if not self._hints_of_work() and session.backend.ask(session.key, ReadOutline()).commits_when_idle:
                raise Broken("Self-healing", f"{name} has an idle commit due, and no hint")
        reader.close()

    def _hints_of_work(self) -> list[str]:
        """A session at rest keeps a redaction's sieves, and their hint, for an hour."""
        return [name for name in self.world.hints() if not name.endswith(".sieve")]

    def _leftovers(self) -> list[str]:
        world = self.world
        hints = self._hints_of_work()
        if world.clock.was_set_back:  # idleness goes by the wall clock, so that puts an idle commit off
            hints = [name for name in hints if not name.endswith(".idle")]
        if hints:
            return hints
        trash = (f"{world.root}/trash/", f"{world.root}/erasing.")
        paths = (path for path, _ in world.platter.files(world.root))
        return [path for path in paths if path.startswith(trash) or (not self.damaged and _is_spent(path))]

    def _call(self, process: Process, name: str, text: str, call: Callable[[Session], R]) -> R:
        world = self.world
        world.note(f"{process.name}: {name}: {text}")
        try:
            answer = call(self.session(process, name))
            if not process.alive:
                raise Killed
        except (*_REFUSALS, *_DOUBTS) as error:
            world.note(f"  -> {type(error).__name__}")
            raise
        except Exception as error:
            raise Broken("Self-healing", f"{text} raised {error!r}") from error
        finally:
            world.check()
        world.report.operations[text.split()[0]] += 1
        return answer

    def _write(
        self,
        process: Process,
        name: str,
        text: str,
        call: Callable[[Session], object],
        effect: Effect,
        partly: Effect = lambda state: (),
        may_refuse: bool = False,
        *,
        flushes: bool = False,
    ) -> bool:
        self._writes += 1
        reference, write = self.references[name], Write(self._writes, effect, partly, flushes)
        reference.begin(write)
        try:
            self._call(process, name, text, call)
        except _REFUSALS as error:
            if not may_refuse and not isinstance(error, errors.SessionNotFound):  # deleted between two requests
                raise Broken("Lossless", f"{text} was refused: {error}") from error
            reference.refuse(write)
            return False
        except _DOUBTS:
            reference.doubt(write)
            return False
        reference.acknowledge(write)
        if not reference.states:
            raise Broken("Lossless", f"{name}: {text} succeeded, and should not have")
        return True

    def _read(
        self,
        process: Process,
        name: str,
        text: str,
        call: Callable[[Session], R],
        check: Callable[[State, R], Broken | None],
    ) -> R | None:
        reference = self.references[name]
        version, before = reference.version, reference.states
        with suppress(*_DOUBTS, errors.SessionNotFound):
            try:
                answer = self._call(process, name, text, call)
            except errors.BudgetTooSmall as error:
                wrong = [checks.refusal(state, error.minimum) for state in before | reference.states]
                if wrong[0] and all(wrong):
                    raise wrong[0] from error
                return None
            verdicts = {state: check(state, answer) for state in before | reference.states}
            if all(verdicts.values()):
                raise min(filter(None, verdicts.values()), key=str)
            if isinstance(answer, Page | Context) and answer.gaps and name not in self.damaged:
                raise Broken("Lossless", f"{name} reports damage where there was none: {answer.gaps}")
            if reference.version == version:
                reference.narrow(state for state, wrong in verdicts.items() if not wrong)
            return answer
        return None


def _is_spent(path: str) -> bool:
    return path.endswith((REASONING, FAILED)) or "/.staging/" in path
