"""A capability for pydantic-ai."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from turnkeep.adapters import needs_extra
from turnkeep.adapters.calls import Calls
from turnkeep.adapters.fitter import Fitter
from turnkeep.adapters.session_access import RECALL_FUNCTIONS, SessionAccess, function_schema
from turnkeep.adapters.sources import SessionFinder, Source, User, sub_agent_session_id
from turnkeep.adapters.transcript import Transcript
from turnkeep.core.values import Json

with needs_extra("pydantic-ai"):
    from pydantic_ai import AgentRunResult, FunctionToolset, RunContext, Tool
    from pydantic_ai import messages as p
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapRunHandler
    from pydantic_ai.exceptions import RetryModelRequest
    from pydantic_ai.models import ModelRequestContext

    from turnkeep.adapters.pydantic_ai_messages import Messages, item_of, messages_of

R = TypeVar("R")

_DIALECT = Messages()
_OUTPUT_RESULT = "Final result processed."  # what pydantic-ai answers to the call of an output tool


@dataclass
class _ToolCall:
    """The call within which code is running. A task that the tool starts inherits it, and may outlive it."""

    conversation_id: str
    session_id: str
    run_id: str | None
    place: str  # tells it from the conversation's other calls
    has_ended: bool = False


_tool_call: ContextVar[_ToolCall | None] = ContextVar("turnkeep_tool_call", default=None)


class _Run:
    """One run's messages on their way to a session. Its methods block."""

    def __init__(self, access: SessionAccess, whole_history: bool) -> None:
        self.access = access
        self.transcript = Transcript(access, _DIALECT)
        self.fitter = Fitter(self.transcript, messages_of, _all_bodies)
        self.has_tightened = False  # for the request under way
        self._whole_history = whole_history
        self._shown: list[p.ModelMessage] = []
        self._fitted: tuple[Any, ...] = ()  # the request for which that context was read

    def record(self, messages: list[p.ModelMessage], *, is_request: bool = False) -> None:
        messages = _finished(messages)
        if self.transcript.start is not None:
            self.transcript.extend(messages, is_request=is_request)
        elif self._whole_history and any(_DIALECT.bodies(message, None) for message in messages):
            self.transcript.open(messages, "")
        else:
            self.transcript.open(messages, None)

    def fit(self, request: ModelRequestContext) -> list[p.ModelMessage]:
        messages = request.messages
        self.access.follow(request.model.model_name)
        self.record(messages, is_request=True)
        prompts = [part for part in messages[0].parts if isinstance(part, p.SystemPromptPart)]
        opening: list[p.ModelMessage] = [p.ModelRequest(prompts)] if prompts else []
        suspended = messages[len(_finished(messages)) :]
        beside = _beside(request)
        around = [body for message in (*opening, *suspended) for body in _all_bodies(message)]
        self._shown = self.fitter.context([*beside, *around])
        fitted = [*opening, *self._shown, *suspended]
        self._fitted = (request.model.model_name, beside, fitted.copy())
        self.has_tightened = False
        return fitted

    def is_fitted(self, request: ModelRequestContext) -> bool:
        return not self.has_tightened and self._fitted == (request.model.model_name, _beside(request), request.messages)

    def refit(self, request: ModelRequestContext) -> list[p.ModelMessage]:
        self.access.follow(request.model.model_name)
        return self.fitter.refit(self._shown, request.messages, _beside(request))[1]


class Turnkeep(AbstractCapability[Any]):
    """Stores the agent's messages, and gives each model request a context that fits.

    `session` is one session; or a runtime, and then each `conversation_id` is a session of `user`; or a function from
    the `RunContext` to a session. `user` is a name, or such a function to one. With `whole_history`, the messages of
    each run are the whole conversation. By default they are if a UI adapter has started the run.
    """

    def __init__(
        self,
        session: Source,
        *,
        user: User = None,
        whole_history: bool | None = None,
        token_budget: int | None = None,
        recall_tools: bool = True,
    ) -> None:
        self._finder = SessionFinder(session, user, token_budget)
        self._whole_history = whole_history
        self._toolset = FunctionToolset[Any]([self._tool(f) for f in RECALL_FUNCTIONS]) if recall_tools else None
        self._calls = Calls()
        # Each run has a copy of the capability, with its own of these.
        self._run: _Run | None = None
        self._history: list[p.ModelMessage] = []  # the run's own list, which `wrap_run` is not given
        self._output_tools: list[str] = []
        self._unlisted: dict[str, p.ToolReturnPart] = {}  # results of calls that are not in that list, by call id

    async def for_run(self, ctx: RunContext[Any]) -> "Turnkeep":
        twin = copy.copy(self)
        twin._unlisted = {}
        return twin

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        # What other capabilities add to one request is then neither stored nor replaced.
        return CapabilityOrdering(position="outermost")

    def get_toolset(self) -> FunctionToolset[Any] | None:
        return self._toolset

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._history = ctx.messages
        self._output_tools = [tool.name for tool in request_context.model_request_parameters.output_tools]
        self._unlisted.clear()
        return replace(request_context, messages=await self._in_thread(ctx, lambda run: run.fit(request_context)))

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """By now the other capabilities have added to the request, and have chosen its model."""
        if self._run is None or self._run.is_fitted(request_context):
            return request_context
        return replace(request_context, messages=await self._in_thread(ctx, lambda run: run.refit(request_context)))

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> p.ModelResponse:
        run = self._run
        if run and not run.has_tightened and await run.access.in_thread(lambda: run.fitter.tighten(error)):
            run.has_tightened = True
            raise RetryModelRequest() from error
        raise error

    # A reply is stored when it is acted on. Until then another capability may retry it.

    async def before_tool_execute(self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: Any) -> Any:
        self._history = ctx.messages
        await self._record(ctx, ctx.messages)
        return args

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        def store(result: Any) -> Awaitable[None]:
            part = _result_part(call, result)
            return self._in_thread(ctx, lambda run: run.transcript.add_result(p.ModelRequest([part]), reply))

        reply = next((message for message in reversed(ctx.messages) if isinstance(message, p.ModelResponse)), None)
        ids = [made.tool_call_id for made in reply.tool_calls] if reply else []
        if reply is None or call.tool_call_id not in ids:  # one tool calls another, or `run_stream` is ending
            result = await handler(args)
            self._unlisted[call.tool_call_id] = _result_part(call, result)
            return result
        access = self._run.access if self._run else self._named(ctx)
        place = f"{reply.timestamp.isoformat()}|{call.tool_call_id}"
        running = _ToolCall(str(ctx.conversation_id), access.session.id, ctx.run_id, place)
        token = _tool_call.set(running)
        try:
            return await self._calls.arun(
                (ctx.run_id, reply.timestamp), ids, call.tool_call_id, lambda: handler(args), store
            )
        finally:
            running.has_ended = True
            _tool_call.reset(token)

    async def after_run(self, ctx: RunContext[Any], *, result: AgentRunResult[Any]) -> AgentRunResult[Any]:
        await self._record(ctx, self._with_last_results(result.all_messages()))
        return result

    def _with_last_results(self, messages: list[p.ModelMessage]) -> list[p.ModelMessage]:
        """`run_stream` gives the results of its last reply's calls to its caller, but to no capability."""
        reply = messages[-1] if messages else None
        if not isinstance(reply, p.ModelResponse) or reply.state == "suspended":
            return messages
        outputs = [call for call in reply.tool_calls if call.tool_name in self._output_tools]
        results = [_result_part(call, _OUTPUT_RESULT) for call in outputs[:1]]
        results += [
            self._unlisted[call.tool_call_id] for call in reply.tool_calls if call.tool_call_id in self._unlisted
        ]
        return [*messages, p.ModelRequest(results)] if results else messages

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        try:
            return await handler()
        except BaseException:  # `on_run_error` would miss Ctrl-C, and a caller that leaves `iter()`
            if self._history:
                await self._record(ctx, self._history)
            raise

    async def _record(self, ctx: RunContext[Any], messages: list[p.ModelMessage]) -> None:
        await asyncio.shield(self._in_thread(ctx, lambda run: run.record(messages)))

    def _in_thread(self, ctx: RunContext[Any], work: Callable[[_Run], R]) -> Awaitable[R]:
        def with_run() -> R:
            if self._run is None:
                is_whole = _is_from_a_front_end(ctx) if self._whole_history is None else self._whole_history
                self._finder.bring_over(access)
                self._run = _Run(access, is_whole)
            return work(self._run)

        access = self._run.access if self._run else self._named(ctx)
        return access.in_thread(with_run)

    def _named(self, ctx: RunContext[Any]) -> SessionAccess:
        return self._finder.named(ctx, lambda: _session_id(ctx))

    def _tool(self, function: Json) -> Tool[Any]:
        async def recall(ctx: RunContext[Any], /, **arguments: Any) -> Any:
            text, attachments = await self._named(ctx).recall_in_thread(function["name"], arguments, "openai")
            return [text, *map(item_of, attachments)] if attachments else text

        name, description, parameters = function["name"], function["description"], function["parameters"]
        return Tool.from_schema(recall, name, description, parameters, takes_ctx=True, strict=False)


def _session_id(ctx: RunContext[Any]) -> str:
    """The conversation's id. A sub-agent has its caller's if it is given that, or the caller's messages."""
    id, call = str(ctx.conversation_id), _tool_call.get()
    if call is None or call.has_ended or call.conversation_id != id:
        return id
    if call.run_id == ctx.run_id:
        return call.session_id
    return sub_agent_session_id(call.session_id, call.place)


def _is_from_a_front_end(ctx: RunContext[Any]) -> bool:
    """Front ends send the whole chat each time. A UI adapter shows in the capabilities that it adds to a run."""
    return any(type(capability).__module__.startswith("pydantic_ai.ui.") for capability in ctx.capabilities.values())


def _result_part(call: p.ToolCallPart, result: Any) -> p.ToolReturnPart:
    value = result.return_value if isinstance(result, p.ToolReturn) else result
    return p.ToolReturnPart(call.tool_name, value, call.tool_call_id, tool_kind=call.tool_kind)


def _finished(messages: list[p.ModelMessage]) -> list[p.ModelMessage]:
    """A suspended reply is sent back as it is, for the model to go on with."""
    return messages[:-1] if messages and messages[-1].state == "suspended" else messages


def _all_bodies(message: p.ModelMessage) -> list[Json]:
    """With its system prompts, which are left out only before a conversation's first reply."""
    return _DIALECT.bodies(message, message)


def _beside(request: ModelRequestContext) -> list[Any]:
    """All that the request holds but for its messages."""
    parameters = request.model_request_parameters
    loaded = parameters.revealed_tool_names
    tools = [tool for tool in parameters.tool_defs.values() if not tool.defer_loading or tool.name in loaded]
    return [
        *(function_schema(tool.name, tool.description, tool.parameters_json_schema) for tool in tools),
        *({"role": "system", "content": part.content} for part in parameters.instruction_parts or ()),
        parameters.output_object and parameters.output_object.json_schema,
    ]
