"""A middleware for LangChain's `create_agent`."""

import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress, takewhile
from typing import Any

from pydantic_core import to_jsonable_python

from turnkeep.adapters import chat, needs_extra
from turnkeep.adapters.calls import Calls
from turnkeep.adapters.mirror import Dialect, Mirror, Mirrors, Source
from turnkeep.adapters.session_access import RECALL_FUNCTIONS, function_schema
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.values import Json, to_text

with needs_extra("langchain"):
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
    from langchain_core.messages import (
        AIMessage,
        AnyMessage,
        HumanMessage,
        SystemMessage,
        ToolMessage,
        convert_to_openai_data_block,
        is_data_content_block,
    )
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.config import get_config
    from langgraph.runtime import get_runtime
    from langgraph.types import Command

_HOST = "langchain"
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_CALLS = ("tool_use", "function_call", "custom_tool_call", "tool_call", "invalid_tool_call")
_ROLES = {"ai": "assistant", "human": "user", "system": "system", "tool": "tool", "developer": "system"}
_MAX_SCHEMAS = 1024


class TurnkeepMiddleware(AgentMiddleware[Any, Any, Any]):
    """Stores the agent's messages, and gives each model call a context that fits.

    `session` is one session; or a runtime, and then each `thread_id` is a session; or a function from LangGraph's
    `Runtime` to a session.
    """

    def __init__(self, session: Source, *, token_budget: int | None = None, recall_tools: bool = True) -> None:
        self._mirrors = Mirrors(session, token_budget, _Messages())
        self._schemas: dict[int, tuple[Any, Json]] = {}
        self._calls = Calls()
        self.tools = [self._recall_tool(function) for function in RECALL_FUNCTIONS] if recall_tools else []

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        return handler(self._fitted(self._mirror(request.runtime), request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        mirror = self._mirror(request.runtime)
        return await handler(await mirror.access.in_thread(lambda: self._fitted(mirror, request)))

    # A reply is stored when it is acted on. Until then another middleware may retry it, and a person may edit it.

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        mirror = self._mirror(request.runtime)
        _record(mirror, request.state["messages"])
        return self._calls.run(*_place(request), lambda: handler(request), partial(_record_result, mirror, request))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        def store(outcome: Any) -> Awaitable[None]:
            return mirror.access.in_thread(lambda: _record_result(mirror, request, outcome))

        mirror = self._mirror(request.runtime)
        await self.aafter_agent(request.state, request.runtime)
        return await self._calls.arun(*_place(request), lambda: handler(request), store)

    def after_agent(self, state: Any, runtime: Any) -> None:
        _record(self._mirror(runtime), state["messages"])

    async def aafter_agent(self, state: Any, runtime: Any) -> None:
        mirror = self._mirror(runtime)
        await mirror.access.in_thread(lambda: _record(mirror, state["messages"]))

    def _mirror(self, runtime: Any) -> Mirror[AnyMessage]:
        return self._mirrors.of(runtime, _thread_id)

    def _fitted(self, mirror: Mirror[AnyMessage], request: ModelRequest[Any]) -> ModelRequest[Any]:
        model = request.model
        mirror.access.ensure_budget(getattr(model, "model_name", None) or getattr(model, "model", None))
        opening, messages, closing = _apart(request.messages, request.state.get("messages", ()))
        opening += _record(mirror, messages)
        said = [message.text for message in (*opening, *closing)]
        said += [request.system_message.text] if request.system_message else []
        answer = request.response_format
        schemas = map(self._schema, [*request.tools, *filter(None, [getattr(answer, "schema", answer)])])
        return request.override(messages=[*opening, *mirror.context([*schemas, *said]), *closing])

    def _schema(self, tool: Any) -> Json:
        if isinstance(tool, dict):
            return tool
        if not (known := self._schemas.get(id(tool))):
            if len(self._schemas) >= _MAX_SCHEMAS:
                self._schemas.clear()
            members = getattr(tool, "__args__", None) or [tool]  # an answer may be one of several types
            functions = [convert_to_openai_tool(member) for member in members if _has_schema(member)]
            known = self._schemas[id(tool)] = tool, {"tools": [_wordy(function) for function in functions]}
        return known[1]

    def _recall_tool(self, function: Json) -> BaseTool:
        def recall(**arguments: Any) -> str:
            return self._mirror(get_runtime()).access.recall(function["name"], arguments)

        return StructuredTool(
            name=function["name"], description=function["description"], args_schema=function["parameters"], func=recall
        )


def _place(request: ToolCallRequest) -> tuple[str | None, list[str | None], str | None]:
    """The reply, its calls and this call."""
    replies = (message for message in reversed(request.state["messages"]) if isinstance(message, AIMessage))
    reply = next(replies, None) or AIMessage("")
    return reply.id, [call["id"] for call in reply.tool_calls], request.tool_call["id"]


def _record_result(mirror: Mirror[AnyMessage], request: ToolCallRequest, outcome: Any) -> None:
    results = [result for result in _results(outcome) if result.tool_call_id == request.tool_call["id"]]
    mirror.record_results(request.state["messages"], results)


def _results(outcome: Any) -> list[ToolMessage]:
    """A tool gives a message, a `Command` that holds some, or a list of those."""
    if isinstance(outcome, Command):
        return _results(outcome.update.get("messages")) if isinstance(outcome.update, dict) else []
    if isinstance(outcome, list):
        return [result for item in outcome for result in _results(item)]
    return [outcome] if isinstance(outcome, ToolMessage) else []


def _has_schema(tool: Any) -> bool:
    return isinstance(tool, BaseTool) or (callable(tool) and getattr(tool, "__module__", None) != "builtins")


def _wordy(tool: Json) -> Json:
    function = tool.get("function")
    return function_schema(function["name"], function.get("description"), function["parameters"]) if function else tool


def _thread_id() -> str:
    thread_id = get_config().get("configurable", {}).get("thread_id")
    if thread_id is None:
        raise InvalidArgument('thread_id: pass config={"configurable": {"thread_id": ...}}, or give one session')
    return str(thread_id)


def _apart(
    messages: list[AnyMessage], state: Sequence[AnyMessage]
) -> tuple[list[AnyMessage], list[AnyMessage], list[AnyMessage]]:
    """The conversation, between the messages that an outer middleware has added for this call alone."""
    if len(messages) == len(state) and all(a is b for a, b in zip(messages[-1:], state[-1:], strict=True)):
        return [], messages, []
    ids = {message.id for message in state}
    lasting = [message.id in ids or isinstance(message, ToolMessage) for message in messages]
    if not any(message.id in ids for message in messages):
        return [], messages, []
    first = lasting.index(True)
    closing = [message for message, lasts in zip(messages[first:], lasting[first:], strict=True) if not lasts]
    return messages[:first], list(compress(messages, lasting)), closing


def _record(mirror: Mirror[AnyMessage], messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Returns the leading system messages. They are sent with each run, so they are not stored."""
    system = list(takewhile(lambda message: isinstance(message, SystemMessage), messages))
    mirror.record(messages, len(system))
    return system


class _Messages(Dialect[AnyMessage]):
    def is_reply(self, message: AnyMessage) -> bool:
        return isinstance(message, AIMessage)

    def mark(self, message: AnyMessage) -> str | None:
        return message.id

    def bodies(self, message: AnyMessage, reply: AnyMessage | None) -> list[Json]:
        if isinstance(message, AIMessage):
            return [_with_original(message)]
        role = getattr(message, "role", message.type)
        content = message.content if isinstance(message.content, str) else [_stored(b) for b in message.content]
        body: Json = {"role": role if role == "assistant" else _ROLES.get(role, "user"), "content": content}
        if isinstance(message, ToolMessage):
            body |= {"tool_call_id": message.tool_call_id} | ({"is_error": True} if message.status == "error" else {})
        return [body | {"name": message.name} if message.name else body]

    def messages(self, bodies: list[Json], earlier: list[AnyMessage]) -> list[AnyMessage]:
        return [_message(body) for body in bodies]


def _stored(block: str | Json) -> Json:
    if isinstance(block, str):
        return {"type": "text", "text": block}
    plain: Json = to_jsonable_python(block, bytes_mode="base64", fallback=str)
    if plain.get("type") == "image_url" or (plain.get("type") == "text" and isinstance(plain.get("text"), str)):
        return plain
    if is_data_content_block(plain):
        with suppress(ValueError):
            return convert_to_openai_data_block(plain)
    return {"type": _HOST, "block": plain}


def _reply(message: AIMessage) -> Json:
    """Without the ids of its items, which are valid only beside their reasoning."""
    blocks = [message.content] if isinstance(message.content, str) else message.content
    said = [_stored(b) for b in blocks if isinstance(b, str) or b.get("type") not in (*_THOUGHTS, *_CALLS)]
    said = [{"type": "text", "text": block["text"]} if block["type"] == "text" else block for block in said]
    said = [block for block in said if block["type"] != "text" or block["text"]]
    calls = [(c["id"], c["name"], json.dumps(c["args"], ensure_ascii=False, default=str)) for c in message.tool_calls]
    calls += [(c["id"], c["name"] or "", c["args"] or "") for c in message.invalid_tool_calls]
    body: Json = {"role": "assistant", "content": chat.content_of(said) or None}
    if calls:
        body["tool_calls"] = [chat.call(id or "", name, arguments) for id, name, arguments in calls]
    return body | {"name": message.name} if message.name else body


def _with_original(message: AIMessage) -> Json:
    extra = {k: v for k, v in message.additional_kwargs.items() if v and k not in ("tool_calls", "parsed")}
    if isinstance(message.content, str) and not extra:
        return _reply(message)
    thoughts = [block for block in message.content if isinstance(block, dict) and block.get("type") in _THOUGHTS]
    words = [_words(thought) for thought in (*thoughts, extra.get("reasoning_content"), extra.get("reasoning"))]
    bound = not str(message.response_metadata.get("model_provider")).startswith(("openai", "google"))
    signed = bound and any(t["type"] == "redacted_thinking" or '"signature"' in to_text(_plain(t)) for t in thoughts)
    original = _plain(message.model_dump(exclude={"type", "usage_metadata", "chunk_position", "tool_call_chunks"}))
    return chat.with_original(_reply(message), _HOST, original, "\n".join(filter(None, words)), signed)


def _plain(value: Json) -> Json:
    plain: Json = to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", fallback=str)
    return plain


def _words(thought: Any) -> str:
    if isinstance(thought, dict):
        thought = [thought.get(key) for key in ("text", "summary", "content", *_THOUGHTS)]
    if isinstance(thought, list):
        return "\n".join(filter(None, map(_words, thought)))
    return thought if isinstance(thought, str) else ""


def _load(original: Json) -> tuple[AIMessage, Json]:
    message = AIMessage(**original)
    return message, _reply(message)


def _message(body: Json) -> AnyMessage:
    content, name = body.get("content") or "", body.get("name")
    if body["role"] == "assistant":
        if original := chat.original_of(body, _HOST, _load):
            return original  # type: ignore[no-any-return]
        # A provider takes its own blocks back only in the reply that they came in.
        text = "\n".join(b["text"] if b["type"] == "text" else "" for b in chat.blocks_of(body)).strip()
        calls = [{"id": id, "name": tool, "args": arguments} for id, tool, arguments in chat.calls_of(body)]
        return AIMessage(text or ("" if calls else "(empty)"), tool_calls=calls, name=name)
    if isinstance(content, list):
        content = [block["block"] if block["type"] == _HOST else block for block in content]
    if body["role"] == "tool":
        status = "error" if body.get("is_error") else "success"
        return ToolMessage(content, tool_call_id=body["tool_call_id"], name=name, status=status)
    return HumanMessage(content, name=name) if body["role"] == "user" else SystemMessage(content, name=name)
