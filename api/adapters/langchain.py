"""A middleware for LangChain's `create_agent`, which also serves a node of any LangGraph graph."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import fields
from functools import partial
from typing import Annotated, Any, NotRequired, TypeVar

from turnkeep.adapters import needs_extra
from turnkeep.adapters.calls import Calls
from turnkeep.adapters.session_access import RECALL_FUNCTIONS, SessionAccess, function_schema, recall
from turnkeep.adapters.sources import SessionFinder, Source, User
from turnkeep.core.values import Json

with needs_extra("langchain"):
    from langchain.agents.middleware import (
        AgentMiddleware,
        AgentState,
        ExtendedModelResponse,
        ModelRequest,
        ModelResponse,
        ToolCallRequest,
    )
    from langchain.agents.middleware.types import PrivateStateAttr
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, AnyMessage, SystemMessage, ToolMessage
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.graph import MessagesState
    from langgraph.runtime import get_runtime
    from langgraph.types import Command

    from turnkeep.adapters.langchain_messages import text_of
    from turnkeep.adapters.langchain_runs import (
        NOTE,
        OWN_NOTE,
        Run,
        Runs,
        agent_place,
        calling_thread,
        graph_step,
        is_kept_by_another_graph,
        node_place,
        thread_id,
    )
    from turnkeep.adapters.langchain_siblings import Place

R = TypeVar("R")

_MAX_SCHEMAS = 1024


def _newest(old: Json, new: Json) -> Json:
    """The note's reducer. Without one, nodes that run side by side could not both write it."""
    return new or old


class TurnkeepState(MessagesState):
    """The state of a graph of your own: its messages, and where in the session they begin."""

    turnkeep: NotRequired[Annotated[Json, _newest]]


class _AgentState(AgentState[Any]):
    turnkeep: NotRequired[Json]
    turnkeep_own: NotRequired[Annotated[Json, PrivateStateAttr]]


class _FittedRequest(ModelRequest[Any]):
    """A request that is fitted again whenever a later middleware changes it, so that what that adds is counted."""

    _run: Run
    _shown: list[AnyMessage]  # the context among its messages
    _beside: Callable[[ModelRequest[Any]], list[Any]]

    def override(self, **overrides: Any) -> ModelRequest[Any]:
        changed = super().override(**overrides)
        shown = self._shown
        if overrides.keys() - {"tool_choice", "model_settings", "state"}:
            self._run.access.follow(_model_name(changed))
            with self._run.leading():
                shown, messages = self._run.fitter.refit(shown, changed.messages, self._beside(changed))
            changed = ModelRequest.override(changed, messages=messages)
        vars(changed).update(_run=self._run, _shown=shown, _beside=self._beside)
        return changed


class TurnkeepMiddleware(AgentMiddleware[Any, Any, Any]):
    """Stores the agent's messages, and gives each model call a context that fits.

    `session` is one session; or a runtime, and then each `thread_id` is a session of `user`; or a function from
    LangGraph's `Runtime` to a session. `user` is a name, or such a function to one. With `whole_history`, the messages
    of each run are the whole conversation.
    """

    state_schema = _AgentState

    def __init__(
        self,
        session: Source,
        *,
        user: User = None,
        whole_history: bool = False,
        token_budget: int | None = None,
        recall_tools: bool = True,
    ) -> None:
        self._runs = Runs(SessionFinder(session, user, token_budget), whole_history)
        self._schemas: dict[int, tuple[Any, Json]] = {}
        self._calls = Calls()
        self.tools = [self._recall_tool(function) for function in RECALL_FUNCTIONS] if recall_tools else []

    def call_model(
        self, model: BaseChatModel, state: Mapping[str, Any], *, tools: Sequence[Any] = (), system_prompt: str = ""
    ) -> Json:
        """For a node of your own graph: calls `model` with a context that fits, and returns the node's update."""

        def call(request: ModelRequest[Any]) -> ModelResponse[Any]:
            return ModelResponse([_bound(request).invoke(_prompt(request))])

        request = _node_request(model, state, tools, system_prompt)
        run, response = self._call(node_place(), request, call)
        return _node_update(run, state, response)

    async def acall_model(
        self, model: BaseChatModel, state: Mapping[str, Any], *, tools: Sequence[Any] = (), system_prompt: str = ""
    ) -> Json:
        async def call(request: ModelRequest[Any]) -> ModelResponse[Any]:
            return ModelResponse([await _bound(request).ainvoke(_prompt(request))])

        request = _node_request(model, state, tools, system_prompt)
        run, response = await self._acall(node_place(), request, call)
        return await _in_thread(run.access, _node_update, run, state, response)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any] | ExtendedModelResponse[Any]:
        return _noted(request, *self._call(agent_place(), request, handler))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any] | ExtendedModelResponse[Any]:
        return _noted(request, *await self._acall(agent_place(), request, handler))

    # A reply is stored when it is acted on. Until then another middleware may retry it, and a person may edit it.

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        run = self._record(self._runs.named(request.runtime), request.state)
        run.tool_step = graph_step()
        token = calling_thread.set(thread_id())
        try:
            return self._calls.run(
                *_among_calls(request), lambda: handler(request), partial(_store_result, run, request)
            )
        finally:
            calling_thread.reset(token)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        def store(outcome: Any) -> Awaitable[None]:
            return run.access.in_thread(lambda: _store_result(run, request, outcome))

        named = self._runs.named(request.runtime)
        run = await _in_thread(named, self._record, named, request.state)
        run.tool_step = graph_step()
        token = calling_thread.set(thread_id())
        try:
            return await self._calls.arun(*_among_calls(request), lambda: handler(request), store)
        finally:
            calling_thread.reset(token)

    def after_agent(self, state: Any, runtime: Any) -> None:
        self._record(self._runs.named(runtime), state, is_last=True)

    async def aafter_agent(self, state: Any, runtime: Any) -> None:
        named = self._runs.named(runtime)
        await _in_thread(named, partial(self._record, is_last=True), named, state)

    def _record(self, named: SessionAccess, state: Mapping[str, Any], *, is_last: bool = False) -> Run:
        run = self._runs.of(named, state, agent_place())
        run.record(state, is_last=is_last)
        return run

    def _call(
        self,
        place: Place,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], ModelResponse[Any]],
    ) -> tuple[Run, ModelResponse[Any]]:
        named = self._runs.named(request.runtime)
        run, fitted = self._fitted(named, place, request)
        try:
            return run, handler(fitted)
        except Exception as error:
            if not run.fitter.tighten(error):
                raise
        return run, handler(self._fitted(named, place, request)[1])

    async def _acall(
        self,
        place: Place,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> tuple[Run, ModelResponse[Any]]:
        named = self._runs.named(request.runtime)
        run, fitted = await _in_thread(named, self._fitted, named, place, request)
        try:
            return run, await handler(fitted)
        except Exception as error:
            if not await _in_thread(named, run.fitter.tighten, error):
                raise
        _, fitted = await _in_thread(named, self._fitted, named, place, request)
        return run, await handler(fitted)

    def _fitted(self, named: SessionAccess, place: Place, request: ModelRequest[Any]) -> tuple[Run, ModelRequest[Any]]:
        run = self._runs.of(named, request.state, place)
        run.access.follow(_model_name(request))
        shown, messages = run.fit(request.state, request.messages, self._beside(request))
        # A step of the graph between the tools and the model may redact a result, which must not be stored before.
        run.stores_early = graph_step() in (None, (run.tool_step or 0) + 1)
        given: Json = {field.name: getattr(request, field.name) for field in fields(ModelRequest)}
        given["messages"] = messages
        fitted = _FittedRequest(**given)
        vars(fitted).update(_run=run, _shown=shown, _beside=self._beside)
        return run, fitted

    def _beside(self, request: ModelRequest[Any]) -> list[Any]:
        """All that the request holds but for its messages."""
        answer = request.response_format
        tools = [*request.tools, *filter(None, [getattr(answer, "schema", answer)])]
        return [*map(self._schema, tools), request.system_message and text_of(request.system_message)]

    def _schema(self, tool: Any) -> Json:
        if isinstance(tool, dict):
            return tool
        known = self._schemas.get(id(tool))
        if known is None:
            if len(self._schemas) >= _MAX_SCHEMAS:
                self._schemas.clear()
            known = self._schemas[id(tool)] = tool, _schema_of(tool)
        return known[1]

    def _recall_tool(self, function: Json) -> BaseTool:
        def answer(**arguments: Any) -> str | list[Json]:
            session = self._runs.named(get_runtime()).session
            text, attachments = recall(session, function["name"], arguments, "openai")
            return [{"type": "text", "text": text}, *attachments] if attachments else text

        return StructuredTool(
            name=function["name"], description=function["description"], args_schema=function["parameters"], func=answer
        )


def _in_thread(access: SessionAccess, function: Callable[..., R], *arguments: Any) -> Awaitable[R]:
    """The thread gets the caller's context variables, in which LangGraph keeps the run's config."""
    return access.in_thread(partial(copy_context().run, function, *arguments))


def _model_name(request: ModelRequest[Any]) -> object:
    model = request.model
    return getattr(model, "model_name", None) or getattr(model, "model", None) or getattr(model, "model_id", None)


def _noted(
    request: ModelRequest[Any], run: Run, response: ModelResponse[Any]
) -> ModelResponse[Any] | ExtendedModelResponse[Any]:
    _note_replies(run, response)
    key = NOTE if is_kept_by_another_graph() else OWN_NOTE
    if request.state.get(key) == run.note():
        return response
    return ExtendedModelResponse(response, Command(update={key: run.note()}))


def _note_replies(run: Run, response: ModelResponse[Any]) -> None:
    if is_kept_by_another_graph() or run.group.has_siblings(run.place):
        for message in response.result:
            message.response_metadata[NOTE] = run.note()


def _node_request(model: BaseChatModel, state: Any, tools: Sequence[Any], system_prompt: str) -> ModelRequest[Any]:
    system = SystemMessage(system_prompt) if system_prompt else None
    return ModelRequest(
        model=model,
        messages=state["messages"],
        system_message=system,
        tools=list(tools),
        state=state,
        runtime=get_runtime(),
    )


def _bound(request: ModelRequest[Any]) -> Any:
    return request.model.bind_tools(request.tools) if request.tools else request.model


def _prompt(request: ModelRequest[Any]) -> list[AnyMessage]:
    return [request.system_message, *request.messages] if request.system_message else request.messages


def _node_update(run: Run, state: Mapping[str, Any], response: ModelResponse[Any]) -> Json:
    """No hook follows a node, so its reply is stored at once."""
    _note_replies(run, response)
    run.record({**state, "messages": [*state["messages"], *response.result]}, is_last=True)
    return {"messages": response.result, NOTE: run.note()}


def _among_calls(request: ToolCallRequest) -> tuple[str | None, list[str | None], str | None]:
    """The reply, its calls and this call."""
    replies = (message for message in reversed(request.state["messages"]) if isinstance(message, AIMessage))
    reply = next(replies, None) or AIMessage("")
    return reply.id, [call["id"] for call in reply.tool_calls], request.tool_call["id"]


def _store_result(run: Run, request: ToolCallRequest, outcome: Any) -> None:
    for result in _results(outcome):
        if run.stores_early and result.tool_call_id == request.tool_call["id"]:
            with run.leading():
                run.transcript.add_result(result, None)


def _results(outcome: Any) -> list[ToolMessage]:
    """A tool gives a message, a `Command` that holds some, or a list of those."""
    if isinstance(outcome, Command):
        return _results(outcome.update.get("messages")) if isinstance(outcome.update, dict) else []
    if isinstance(outcome, list):
        return [result for item in outcome for result in _results(item)]
    return [outcome] if isinstance(outcome, ToolMessage) else []


def _schema_of(tool: Any) -> Json:
    members = getattr(tool, "__args__", None) or [tool]  # an answer may be one of several types
    deferred = bool((getattr(tool, "extras", None) or {}).get("defer_loading"))
    schemas = []
    for member in filter(_has_schema, members):
        schema = convert_to_openai_tool(member)
        function = schema.get("function")
        if function:
            name, description = function["name"], function.get("description")
            schema = function_schema(name, description, function["parameters"], deferred=deferred)
        schemas.append(schema)
    return schemas[0] if len(schemas) == 1 else {"tools": schemas}


def _has_schema(tool: Any) -> bool:
    return isinstance(tool, BaseTool) or (callable(tool) and getattr(tool, "__module__", None) != "builtins")
