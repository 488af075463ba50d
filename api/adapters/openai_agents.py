"""A `Session` and a `call_model_input_filter` for the OpenAI Agents SDK."""

import copy
import inspect
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from turnkeep.adapters import needs_extra
from turnkeep.adapters.openai_agents_input import fits, fitted, holding, marks_of, receipt_for
from turnkeep.adapters.session_access import RECALL_FUNCTIONS, SessionAccess, recall
from turnkeep.adapters.writer import Writer
from turnkeep.aio import AsyncSession
from turnkeep.core.formats.base import arguments_object
from turnkeep.core.formats.repair import MISSING_RESULT
from turnkeep.core.values import Json, own
from turnkeep.session import Session

with needs_extra("openai-agents"):
    from agents import (
        Agent,
        AgentHooks,
        FunctionTool,
        Handoff,
        ModelRetrySettings,
        ModelSettings,
        RetryDecision,
        RetryPolicyContext,
        RunConfig,
        RunContextWrapper,
        SessionSettings,
    )
    from agents.memory import SessionABC
    from agents.models import get_default_model
    from agents.run import CallModelData, ModelInputData

    from turnkeep.adapters.openai_agents_run import Run, StepHooks, schemas_of, without_reasoning_ids

_MAX_ATTEMPTS = 1000  # the retry policy keeps to the host's own limit


_run: ContextVar[Run | None] = ContextVar("turnkeep_agents_run", default=None)


class TurnkeepSession(SessionABC):
    """`Runner.run(input=..., **session.arguments(agent))` sets up the session, the filter and the recall tools."""

    def __init__(
        self,
        session: Session | AsyncSession,
        *,
        token_budget: int | None = None,
        recall_tools: bool = True,
        session_settings: SessionSettings | None = None,
    ) -> None:
        self._access = SessionAccess(session, token_budget)
        self.session, self.session_id = self._access.session, session.id
        self.session_settings = session_settings or SessionSettings()
        self.tools = [self._tool(function) for function in RECALL_FUNCTIONS] if recall_tools else []
        self._model: str | None = None
        self._config: RunConfig | None = None  # the host's, if it has called `arguments`
        self._limit: int | None = None  # on the history that its runs are given
        self._has_filter = False
        self._may_reshape = False  # it has one, or one may lie behind a `Handoff`, which does not show its agent
        self._starting_agent: Agent[Any] | None = None
        self._resumed: Run | None = None  # a run that never read the session
        self._asking: Agent[Any] | None = None  # whose request was filtered last, which may be an agent run as a tool

    def arguments(self, agent: Agent[Any], run_config: RunConfig | None = None) -> Json:
        """For `Runner.run`, `run_sync` or `run_streamed`. A filter that `run_config` has runs after turnkeep's."""
        config = self._config = run_config or RunConfig()
        self._model = self._model_of(agent)
        copies: dict[int, Agent[Any]] = {}
        starting_agent = self._starting_agent = self._equipped(agent, copies)
        handoffs = [target for twin in copies.values() for target in twin.handoffs if isinstance(target, Handoff)]
        settings = (self.session_settings or SessionSettings()).resolve(config.session_settings)
        self._limit = settings.limit
        filters = [config.session_input_callback, config.handoff_input_filter, config.nest_handoff_history]
        filters += [target.input_filter or target.nest_handoff_history for target in handoffs]
        self._has_filter = self._limit is not None or any(filters)
        self._may_reshape = self._has_filter or bool(handoffs)

        config = replace(config, call_model_input_filter=self.filter)
        if self._retry_of(agent).max_retries != 0:
            # Settings get deep copies, which of a bound method would take the session too.
            policy = ModelRetrySettings(max_retries=_MAX_ATTEMPTS, policy=lambda failure: self._retry(failure))
            retry = ModelSettings(retry=policy)
            config = replace(config, model_settings=(config.model_settings or ModelSettings()).resolve(retry))
        return {"starting_agent": starting_agent, "session": self, "run_config": config}

    async def get_items(self, limit: int | None = None) -> list[Any]:
        """The last `limit` items exactly as they were added. Without a limit, the context.

        A run whose input the host may reshape gets the whole history, so that a filter sees all that it must change.
        """
        if limit is None and self.session_settings:
            limit = self.session_settings.limit
        if limit is not None and limit >= 0:
            if self._config is not None and limit != self._limit:  # no run begins with this
                run = self._current()
                return await self._access.in_thread(lambda: self._tail_as_added(limit, run))
            items = await self._access.in_thread(lambda: self._tail(limit))
            self._begin(items).is_reshaped = len(items) == limit
            return items
        if self._may_reshape or limit is not None:
            items = await self._access.in_thread(self._history)
        else:
            items = await self._access.in_thread(self._context)
        self._begin(items)
        return items

    async def add_items(self, items: list[Any]) -> None:
        run = self._current()

        def append() -> None:
            self._access.follow(self._model)
            if run:
                run.add(list(items))
            else:
                self.session.append(list(items), format="responses")

        if items:
            await self._access.in_thread(append)

    async def pop_item(self) -> Any | None:
        def pop() -> Json | None:
            while True:
                last = self.session.page(1, format="responses")
                if not last.message_ids:
                    return None
                ids = self.session.page(2, format="responses").message_ids
                self.session.rewind(ids[0] if len(ids) == 2 else None)
                if last.messages:  # reasoning that is covered has left only its place
                    return last.messages[-1]

        self._forget_step()
        return await self._access.in_thread(pop)

    async def clear_session(self) -> None:
        self._forget_step()
        await self._access.in_thread(lambda: self.session.rewind(None))

    async def filter(self, data: CallModelData[Any]) -> ModelInputData:
        """The `call_model_input_filter`. The SDK reads its session once a run, and this fits every call after that."""
        self._asking = data.agent
        run = await self._run_of(data)
        if run is None:  # an agent that runs as a tool inherits this filter
            return await self._hosts_filter(data, data.model_data)
        if isinstance(data.agent.hooks, StepHooks):
            data.agent.hooks.current = self._current  # a run that resumes may have the agents of another session
        run.follow(data.model_data.input, data.agent, may_reshape=self._may_have_reshaped(run, data.agent))
        if run.agent is not data.agent:
            run.agent, run.schemas = data.agent, await schemas_of(data)
        self._model = self._model_of(data.agent)
        run.request, run.sent, run.has_tightened = data, None, False
        return await self._fitted(run, data)

    def _may_have_reshaped(self, run: Run, agent: Agent[Any]) -> bool:
        """Whether the host may have changed this call's input. Otherwise any change is the SDK's own tidying."""
        if self._config is None or self._has_filter:
            return True
        is_first_call = run.agent is None and run is not self._resumed and agent is self._starting_agent
        return self._may_reshape and not is_first_call

    async def _run_of(self, data: CallModelData[Any]) -> Run | None:
        """The run that this request belongs to. None if it is another conversation's."""
        run, items = self._current(), data.model_data.input
        if isinstance(data.agent.hooks, StepHooks):
            if run:
                return run
        elif run and run.agent and isinstance(run.agent.hooks, StepHooks):
            return None  # otherwise the run may have the host's own agents, as a saved one has behind a `Handoff`
        elif run and (run.added or run.goes_on(items, data.agent)):
            return run
        elif [*map(marks_of, items[-1:])] != [*map(marks_of, await self._access.in_thread(lambda: self._tail(1)))]:
            return None  # a run that resumes ends where the session does
        before = await self._access.in_thread(self._history) if self._may_reshape else items
        self._resumed = self._begin(before)
        return self._resumed

    async def _fitted(self, run: Run, data: CallModelData[Any]) -> ModelInputData:
        """The request, after the host's own filter, and with room for what that adds."""
        instructions = data.model_data.instructions
        ours = await self._access.in_thread(lambda: self._input(run, data, []))
        if not (self._config and self._config.call_model_input_filter):
            return ModelInputData(ours, instructions)
        theirs = await self._hosts_filter(data, ModelInputData(ours.copy(), instructions))
        if not isinstance(theirs, ModelInputData):
            return theirs  # for the SDK to refuse
        known = set(map(id, ours))
        added: list[Any] = [item for item in theirs.input if id(item) not in known]
        del added[max(0, len(theirs.input) - len(ours)) :]  # the rest only take the place of others
        if theirs.instructions != instructions:
            added.append((theirs.instructions or "").replace(instructions or "", "", 1))
        if not added:
            return theirs
        again = await self._access.in_thread(lambda: self._input(run, data, added))
        return theirs if again == ours else await self._hosts_filter(data, ModelInputData(again, instructions))

    async def _hosts_filter(self, data: CallModelData[Any], given: ModelInputData) -> ModelInputData:
        theirs = self._config and self._config.call_model_input_filter
        if not theirs:
            return given
        result = theirs(replace(data, model_data=given))
        return await result if inspect.isawaitable(result) else result

    def _input(self, run: Run, data: CallModelData[Any], more: Sequence[Any]) -> list[Any]:
        """The input that fits, with room for `more`."""
        items, instructions = data.model_data.input, data.model_data.instructions
        access = self._access
        access.follow(self._model)
        if not run.writer.early:
            run.writer.follow(run.writer.last or "".join(self.session.page(1).message_ids))
        beside = [*run.schemas, instructions and {"role": "system", "content": instructions}, *more]
        beside = [item for item in beside if item]
        if run.is_reshaped or run.is_rearranged:
            info = self.session.info()
            if not run.has_tightened and fits(info, [*beside, *items]):
                run.writer.receipt = receipt_for(info, items, beside)
                return items
        if run.is_reshaped:
            shown = fitted(self.session, info, items, beside)
            run.writer.receipt = receipt_for(info, shown, beside)
        else:
            context = access.context("responses", [*beside, *run.inserted, *run.unsaved])
            run.writer.receipt = context.receipt
            shown = [*run.inserted, *context.messages, *run.unsaved]
        return without_reasoning_ids(shown) if run.omits_ids else shown

    async def _retry(self, failure: RetryPolicyContext) -> Any:
        """The retry policy. A request that was too long is fitted tighter, once. All else is the host's to decide."""
        run = self._current()
        if run and run.request and run.sent is not None and await self._tighten(run, failure.error):
            run.has_tightened = True
            run.sent[:] = (await self._fitted(run, run.request)).input
            return RetryDecision(retry=True, delay=0)
        theirs = self._retry_of(self._asking)
        attempt = failure.attempt - 1 if run and run.has_tightened else failure.attempt
        if theirs.policy is None or attempt > (theirs.max_retries or 0):
            return False
        failure.max_retries = theirs.max_retries or 0
        decision = theirs.policy(failure)
        return await decision if inspect.isawaitable(decision) else decision

    async def _tighten(self, run: Run, error: Exception) -> bool:
        if run.has_tightened or run.agent is not self._asking:
            return False
        return await self._access.in_thread(lambda: self.session.tighten(error, receipt=run.writer.receipt))

    def _retry_of(self, agent: Agent[Any] | None) -> ModelRetrySettings:
        """The host's own retry settings."""
        settings = agent.model_settings if agent else ModelSettings()
        return settings.resolve((self._config or RunConfig()).model_settings).retry or ModelRetrySettings()

    def _model_of(self, agent: Agent[Any]) -> str | None:
        model = (self._config and self._config.model) or agent.model or get_default_model()
        name = model if isinstance(model, str) else getattr(model, "model", None)
        return name.removeprefix("litellm/") if isinstance(name, str) else None

    def _begin(self, items: list[Any]) -> Run:
        run = Run(self._access, Writer(self.session, "responses"), self._config or RunConfig(), items.copy())
        _run.set(run)
        return run

    def _current(self) -> Run | None:
        run = _run.get()
        return run if run and run.access is self._access else self._resumed

    def _forget_step(self) -> None:
        run = self._current()
        if run:
            run.writer.follow(None)

    def _context(self) -> list[Json]:
        self._access.follow(self._model)
        items = self._access.context("responses", ()).messages
        while items and items[-1].get("output") == MISSING_RESULT:  # a call that waits for approval
            items.pop()
        return items

    def _history(self) -> list[Json]:
        return [item for item in self.session.history(format="responses") if item]

    def _tail(self, limit: int) -> list[Json]:
        last = limit
        while limit > 0:
            pages = list(self.session.pages(last, format="responses"))
            items = [item for page in pages for item in page.messages if item]
            if len(items) >= limit or sum(len(page.message_ids) for page in pages) < last:
                return items[-limit:]
            last *= 2
        return []

    def _tail_as_added(self, limit: int, run: Run | None) -> list[Json]:
        """Without the Step that `run` has stored early, and that the SDK is about to add.

        A run that resumes notes the tail before each write. If it is cut short, the next one tells by that note whether
        the write happened, and would store the Step twice if the note had it already.
        """
        early = run.writer.early if run else []
        items = self._tail(limit + len(early))
        if early and items[-len(early) :] == early:
            return items[: -len(early)]
        return items[max(0, len(items) - limit) :]

    def _tool(self, function: Json) -> FunctionTool:
        def answer(run: Run | None, arguments: Json) -> tuple[str, list[Json]]:
            if run and run.is_reshaped:
                with holding(self.session, run.before) as scratch:
                    return recall(scratch, name, arguments, "responses")
            return recall(self.session, name, arguments, "responses")

        async def invoke(context: Any, arguments: str) -> Any:
            hooks = getattr(getattr(context, "agent", None), "hooks", None)
            run = hooks.current() if isinstance(hooks, StepHooks) else self._current()
            text, attachments = await self._access.in_thread(lambda: answer(run, arguments_object(arguments)))
            if not attachments:
                return text
            outputs = [block | {"type": block["type"].removeprefix("input_")} for block in attachments]
            return [{"type": "text", "text": text}, *outputs]

        name, description, parameters = function["name"], function["description"], function["parameters"]
        return FunctionTool(name, description, own(parameters), invoke, strict_json_schema=False)

    def _equipped(self, agent: Agent[Any], copies: dict[int, Agent[Any]]) -> Agent[Any]:
        """Copies of the agent and of those it hands off to: the host's own may be serving other sessions."""
        if id(agent) in copies:
            return copies[id(agent)]
        names = {tool.name for tool in self.tools}
        tools = [tool for tool in agent.tools if getattr(tool, "name", None) not in names]
        theirs = agent.hooks.theirs if isinstance(agent.hooks, StepHooks) else agent.hooks
        hooks = StepHooks(self._current, theirs or AgentHooks())
        twin = copies[id(agent)] = agent.clone(tools=[*tools, *self.tools], hooks=hooks)
        twin.handoffs = [self._handoff(target, copies) for target in agent.handoffs]
        return twin

    def _handoff(self, target: Any, copies: dict[int, Agent[Any]]) -> Any:
        if isinstance(target, Agent):
            return self._equipped(target, copies)

        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self._equipped(await target.on_invoke_handoff(context, arguments), copies)

        twin = copy.copy(target)
        twin.on_invoke_handoff = invoke
        return twin
