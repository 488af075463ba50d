"""A `Session` and a `call_model_input_filter` for the OpenAI Agents SDK."""

import copy
import inspect
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from turnkeep.adapters import needs_extra
from turnkeep.adapters.session_access import RECALL_FUNCTIONS, SessionAccess, function_schema
from turnkeep.aio import AsyncSession
from turnkeep.core.formats.base import arguments_object
from turnkeep.core.formats.repair import MISSING_RESULT
from turnkeep.core.values import Json, own, to_text
from turnkeep.session import Session

with needs_extra("openai-agents"):
    from agents import (
        Agent,
        AgentOutputSchema,
        AgentOutputSchemaBase,
        FunctionTool,
        Handoff,
        RunConfig,
        RunContextWrapper,
    )
    from agents.memory import SessionABC
    from agents.models import get_default_model
    from agents.models.fake_id import FAKE_RESPONSES_ID
    from agents.run import CallModelData, ModelInputData


@dataclass
class _Run:
    """What the SDK's input would be if nothing had reshaped it, and how something has."""

    access: SessionAccess
    before: Sequence[Any]
    added: list[Any] = field(default_factory=list)
    agent: Agent[Any] | None = None
    schemas: list[Any] = field(default_factory=list)
    hidden: set[Hashable] = field(default_factory=set)  # stored, but taken out
    inserted: list[Any] = field(default_factory=list)  # put in, but never stored


_run: ContextVar[_Run | None] = ContextVar("turnkeep_agents_run", default=None)


class TurnkeepSession(SessionABC):
    """`Runner.run(input=..., **session.arguments(agent))` sets up the session, the filter and the recall tools."""

    def __init__(
        self, session: Session | AsyncSession, *, token_budget: int | None = None, recall_tools: bool = True
    ) -> None:
        self._access = SessionAccess(session, token_budget)
        self._model: str | None = None
        self.session, self.session_id = self._access.session, session.id
        self.tools = [self._tool(function) for function in RECALL_FUNCTIONS] if recall_tools else []

    def arguments(self, agent: Agent[Any], run_config: RunConfig | None = None) -> Json:
        """For `Runner.run`, `run_sync` or `run_streamed`. A filter that `run_config` has runs after turnkeep's."""
        config = run_config or RunConfig()
        model, theirs = config.model or agent.model or get_default_model(), config.call_model_input_filter
        self._model = model if isinstance(model, str) else getattr(model, "model", None)

        async def both(data: CallModelData[Any]) -> Any:
            fitted = await self.filter(data)
            result = theirs(replace(data, model_data=fitted)) if theirs else fitted
            return await result if inspect.isawaitable(result) else result

        config = replace(config, call_model_input_filter=both)
        return {"starting_agent": self._equipped(agent, {}), "session": self, "run_config": config}

    async def get_items(self, limit: int | None = None) -> list[Any]:
        """The last `limit` items exactly as they were added. Without a limit, the context."""
        if limit is not None:
            return await self._access.in_thread(lambda: self._tail(limit))
        items = await self._access.in_thread(lambda: self._context(()))
        while items and items[-1].get("output") == MISSING_RESULT:  # a call that waits for approval
            items.pop()
        _run.set(_Run(self._access, items.copy()))
        return items

    async def add_items(self, items: list[Any]) -> None:
        def append() -> None:
            self._access.ensure_budget(self._model)
            self.session.append(list(items), format="responses")

        if items:
            await self._access.in_thread(append)
            if run := self._current():
                run.added += items
                if run.hidden:
                    run.hidden -= set(map(_likeness, items))

    async def pop_item(self) -> Any | None:
        def pop() -> Json | None:
            while (last := self.session.page(1, format="responses")).message_ids:
                ids = self.session.page(2, format="responses").message_ids
                self.session.rewind(ids[0] if len(ids) == 2 else None)
                if last.messages:  # reasoning that is covered has left only its place
                    return last.messages[-1]
            return None

        return await self._access.in_thread(pop)

    async def clear_session(self) -> None:
        await self._access.in_thread(lambda: self.session.rewind(None))

    async def filter(self, data: CallModelData[Any]) -> ModelInputData:
        """The `call_model_input_filter`. The SDK reads its session once a run, and this fits every call after that."""
        items, instructions = data.model_data.input, data.model_data.instructions
        run = self._current()
        unsaved = _follow(run, items, data.agent) if run else None
        if run is None or unsaved is None:
            # A run that resumes ends where the session does. An agent that runs as a tool inherits this filter.
            if [*map(_likeness, items[-1:])] != [*map(_likeness, await self.get_items(1))]:
                return data.model_data
            _run.set(run := _Run(self._access, items))
            unsaved = []
        if run.agent is not data.agent:
            run.agent, run.schemas = data.agent, await _schemas(data)
        beside = [*run.schemas, instructions and {"role": "system", "content": instructions}, *run.inserted, *unsaved]
        shown: list[Any] = await self._access.in_thread(lambda: self._context(beside))
        if run.hidden:
            shown = [item for item in shown if _likeness(item) not in run.hidden]
        return ModelInputData([*run.inserted, *shown, *unsaved], instructions)

    def _current(self) -> _Run | None:
        run = _run.get()
        return run if run and run.access is self._access else None

    def _context(self, beside: Sequence[Any]) -> list[Json]:
        self._access.ensure_budget(self._model)
        return self._access.context("responses", beside).messages

    def _tail(self, limit: int) -> list[Json]:
        last = limit
        while limit > 0:
            pages = list(self.session.pages(last, format="responses"))
            items = [item for page in pages for item in page.messages if item]
            if len(items) >= limit or sum(len(page.message_ids) for page in pages) < last:
                return items[-limit:]
            last *= 2
        return []

    def _tool(self, function: Json) -> FunctionTool:
        async def recall(_: Any, arguments: str) -> str:
            return await self._access.recall_in_thread(function["name"], arguments_object(arguments))

        name, description, parameters = function["name"], function["description"], function["parameters"]
        return FunctionTool(name, description, own(parameters), recall, strict_json_schema=False)

    def _equipped(self, agent: Agent[Any], copies: dict[int, Agent[Any]]) -> Agent[Any]:
        """Copies of the agent and of those it hands off to: the host's own may be serving other sessions."""
        if not self.tools or id(agent) in copies:
            return copies.get(id(agent), agent)
        names = {tool.name for tool in self.tools}
        tools = [tool for tool in agent.tools if getattr(tool, "name", None) not in names]
        twin = copies[id(agent)] = agent.clone(tools=[*tools, *self.tools])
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


def _follow(run: _Run, items: list[Any], agent: Agent[Any]) -> list[Any] | None:
    """The items at the end of the input that the SDK has yet to store. None if it is not this run's input."""
    size, last = len(run.before) + len(run.added), (run.added or run.before)[-1:]
    goes_on = agent is run.agent and [*map(_likeness, items[size - 1 : size])] == [*map(_likeness, last)]
    if not goes_on:
        begins = any(item.get("role") for item in run.added)
        if not (run.added and (run.agent or begins)):
            return None
        # A handoff's input filter, or a session_input_callback, may have been at work.
        expected, given = {*map(_likeness, run.before), *map(_likeness, run.added)}, set(map(_likeness, items))
        size = len(items) - sum(1 for _ in takewhile(lambda item: _likeness(item) not in expected, reversed(items)))
        run.hidden |= expected - given
        run.inserted = [item for item in run.inserted if _likeness(item) in given]
        run.inserted += [item for item in items[:size] if _likeness(item) not in expected]
    run.before, run.added = items if size == len(items) else items[:size], []
    return items[size:]


def _likeness(item: Any) -> Hashable:
    """What the SDK leaves as it is when it tidies an item."""
    if role := item.get("role"):
        content = item.get("content")
        return role, content if isinstance(content, str) else "\n".join(block.get("text", "") for block in content)
    id = None if item.get("id") == FAKE_RESPONSES_ID else item.get("id")
    return item.get("type"), item.get("call_id") or id or to_text([item.get("summary"), item.get("content")])


async def _schemas(data: CallModelData[Any]) -> list[Any]:
    agent = data.agent
    served = await agent.get_mcp_tools(RunContextWrapper(data.context)) if agent.mcp_servers else []
    functions = [tool for tool in (*served, *agent.tools) if isinstance(tool, FunctionTool)]
    schemas = [function_schema(tool.name, tool.description, tool.params_json_schema) for tool in functions]
    for target in agent.handoffs:
        if isinstance(target, Handoff):
            schemas.append(function_schema(target.tool_name, target.tool_description, target.input_json_schema))
        else:
            name, description = Handoff.default_tool_name(target), Handoff.default_tool_description(target)
            schemas.append(function_schema(name, description, {"type": "object", "properties": {}, "required": []}))
    if (answer := agent.output_type) not in (None, str):
        schema = answer if isinstance(answer, AgentOutputSchemaBase) else AgentOutputSchema(answer, False)
        schemas += [] if schema.is_plain_text() else [schema.json_schema()]
    return schemas
