"""One run of the Agents SDK: how its input relates to the session, and the Step that is under way."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from agents import (
    Agent,
    AgentHooks,
    AgentOutputSchema,
    AgentOutputSchemaBase,
    FunctionTool,
    Handoff,
    ItemHelpers,
    ModelResponse,
    RunConfig,
    RunContextWrapper,
)
from agents.run import CallModelData

from turnkeep.adapters.openai_agents_input import has_lost, marks_of
from turnkeep.adapters.session_access import SessionAccess, function_schema
from turnkeep.adapters.writer import Writer


@dataclass
class Run:
    """`before` and `added` are what the run's next input will be, if nothing reshapes it."""

    access: SessionAccess
    writer: Writer
    config: RunConfig  # the host's
    before: list[Any]  # the input at the last model call, or the history that the run was given
    added: list[Any] = field(default_factory=list)  # stored since
    is_reshaped: bool = False  # its input lacks something that the session has
    is_rearranged: bool = False  # its input has all that, but among other items or in another order
    inserted: list[Any] = field(default_factory=list)  # put into the input, but not stored there
    omits_ids: bool = False  # the SDK takes the ids off its reasoning
    agent: Agent[Any] | None = None
    schemas: list[Any] = field(default_factory=list)

    request: CallModelData[Any] | None = None  # as the SDK made it, until the model has answered
    unsaved: list[Any] = field(default_factory=list)  # the end of that, which the SDK has yet to store
    sent: list[Any] | None = None  # the SDK's own list, which it sends again on a retry
    has_tightened: bool = False
    has_replied: bool = False  # in this run
    reply: list[Any] = field(default_factory=list)  # the model's, until it is stored
    call_ids: set[str] = field(default_factory=set)  # of that reply, if it may be stored early
    usage: Any = None

    def goes_on(self, items: list[Any], agent: Agent[Any]) -> bool:
        """Whether `items` are the last input, with what has been stored since."""
        size = len(self.before) + len(self.added)
        last, found = (self.added or self.before)[-1:], items[size - 1 : size]
        return agent is self.agent and (found == last or [*map(marks_of, found)] == [*map(marks_of, last)])

    def follow(self, items: list[Any], agent: Agent[Any], *, may_reshape: bool) -> None:
        """Takes note of the input of a model call."""
        size = len(self.before) + len(self.added)
        if not self.goes_on(items, agent):
            expected = [*self.before, *self.added]
            if items[:size] != expected:
                known = set(map(marks_of, expected))
                size = len(items) - len(list(takewhile(lambda item: marks_of(item) not in known, reversed(items))))
                if may_reshape:
                    self.is_rearranged = True
                    self.is_reshaped = self.is_reshaped or has_lost(expected, items)
                    self.inserted += [item for item in items[:size] if marks_of(item) not in known]
            reasoning = [item for item in items if item.get("type") == "reasoning"]
            is_omitted = bool(reasoning) and not any("id" in item for item in reasoning)
            self.omits_ids = is_omitted or self.config.reasoning_item_id_policy == "omit"
        self.unsaved = items[size:]
        self.before = items[:size] if self.unsaved else items
        self.added = []

    def add(self, items: list[Any]) -> None:
        """Stores what the SDK gives its session. This blocks."""
        is_input = self._is_unsaved_input(items)
        is_asking = self.request is not None or self.usage is not None
        is_answer = is_asking and not is_input and any(item.get("role") in (None, "assistant") for item in items)
        is_that_step = any(item.get("call_id") in self.call_ids or item in self.writer.early for item in items)
        if not is_answer or (self.writer.early and not is_that_step):  # what a cancelled run stored early stays
            self.writer.follow(None)
        self.writer.add(items, self.usage)
        self.added += items
        if is_input:
            self.unsaved = []
        if is_answer and not self.writer.early:
            self.request = self.usage = None
            self.reply = []
            self.call_ids = set()

    def _is_unsaved_input(self, items: list[Any]) -> bool:
        """A streamed run stores its input once its first request has been fitted."""
        return len(items) == len(self.unsaved) and [*map(marks_of, items)] == [*map(marks_of, self.unsaved)]

    def take_reply(self, response: ModelResponse, agent: Agent[Any]) -> None:
        self.request = self.sent = None
        self.usage = response.usage
        self.reply = []
        if not self.unsaved and not self._may_be_blocked(agent):
            self.reply = response.to_input_items()
        self.has_replied = True
        if self.omits_ids:
            self.reply = without_reasoning_ids(self.reply)
        self.call_ids = {call.call_id for call in response.output if call.type == "function_call" and self.reply}

    def _may_be_blocked(self, agent: Agent[Any]) -> bool:
        """Whether a guardrail may yet keep this Step out of the session."""
        on_input = [*agent.input_guardrails, *(self.config.input_guardrails or ())]
        if not self.has_replied and any(guardrail.run_in_parallel for guardrail in on_input):
            return True
        on_output = agent.output_guardrails or self.config.output_guardrails
        return bool(on_output) and agent.tool_use_behavior != "run_llm_again"

    def add_early(self, results: list[Any]) -> None:
        """Stores the reply, if that is yet to be done, and `results`. This blocks."""
        if self.reply or results:
            self.writer.add_early([*self.reply, *results], self.usage)
            self.reply = []


class StepHooks(AgentHooks[Any]):
    """Follows a Step of the `current` run, and passes each event on to the agent's own hooks.

    The SDK gives its session a Step only once all of its tools have ended. So the reply is stored early, as its first
    tool starts, and each result as its tool ends. A run that is then cancelled or killed does not repeat them.
    """

    def __init__(self, current: Callable[[], Run | None], theirs: Any) -> None:
        self.current = current
        self.theirs = theirs

    async def on_start(self, context: Any, agent: Any) -> None:
        await self.theirs.on_start(context, agent)

    async def on_end(self, context: Any, agent: Any, output: Any) -> None:
        await self.theirs.on_end(context, agent, output)

    async def on_handoff(self, context: Any, agent: Any, source: Any) -> None:
        await self.theirs.on_handoff(context, agent=agent, source=source)

    async def on_llm_start(self, context: Any, agent: Any, system_prompt: str | None, input_items: list[Any]) -> None:
        run = self.current()
        if run:
            run.sent = input_items
        await self.theirs.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: Any, agent: Any, response: ModelResponse) -> None:
        await self.theirs.on_llm_end(context, agent, response)
        run = self.current()
        if run and run.request:
            run.take_reply(response, agent)

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        await self.theirs.on_tool_start(context, agent, tool)
        await self._store(context, list)

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: object) -> None:
        await self._store(context, lambda: [ItemHelpers.tool_call_output_item(context.tool_call, result)])
        await self.theirs.on_tool_end(context, agent, tool, result)

    async def _store(self, context: Any, results: Callable[[], list[Any]]) -> None:
        run = self.current()
        if run and getattr(context, "tool_call", None) and context.tool_call_id in run.call_ids:
            await asyncio.shield(run.access.in_thread(lambda: run.add_early(results())))


def without_reasoning_ids(items: list[Any]) -> list[Any]:
    """As the SDK's `reasoning_item_id_policy="omit"` has them."""
    return [
        {key: value for key, value in item.items() if key != "id"} if item.get("type") == "reasoning" else item
        for item in items
    ]


async def schemas_of(data: CallModelData[Any]) -> list[Any]:
    """Of the tools, handoffs and output type that a request will have."""
    agent = data.agent
    served = await agent.get_mcp_tools(RunContextWrapper(data.context)) if agent.mcp_servers else []
    functions = [tool for tool in (*served, *agent.tools) if isinstance(tool, FunctionTool)]
    schemas = [
        function_schema(tool.name, tool.description, tool.params_json_schema, deferred=tool.defer_loading)
        for tool in functions
    ]
    for target in agent.handoffs:
        if isinstance(target, Handoff):
            schemas.append(function_schema(target.tool_name, target.tool_description, target.input_json_schema))
        else:
            name, description = Handoff.default_tool_name(target), Handoff.default_tool_description(target)
            schemas.append(function_schema(name, description, {"type": "object", "properties": {}, "required": []}))
    answer = agent.output_type
    if answer not in (None, str):
        schema = answer if isinstance(answer, AgentOutputSchemaBase) else AgentOutputSchema(answer, False)
        if not schema.is_plain_text():
            schemas.append(schema.json_schema())
    return schemas
