"""A capability for pydantic-ai."""

import asyncio
import copy
from collections.abc import Awaitable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from turnkeep.adapters import chat, needs_extra
from turnkeep.adapters.calls import Calls
from turnkeep.adapters.mirror import Dialect, Mirror, Mirrors, Source
from turnkeep.adapters.session_access import RECALL_FUNCTIONS, function_schema
from turnkeep.core.values import Json

with needs_extra("pydantic-ai"):
    from pydantic_ai import AgentRunResult, FunctionToolset, RunContext, Tool
    from pydantic_ai import messages as p
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapRunHandler
    from pydantic_ai.models import ModelRequestContext

_HOST = "pydantic_ai"


class Turnkeep(AbstractCapability[Any]):
    """Stores the agent's messages, and gives each model request a context that fits.

    `session` is one session; or a runtime, and then each `conversation_id` is a session; or a function from the
    `RunContext` to a session.
    """

    def __init__(self, session: Source, *, token_budget: int | None = None, recall_tools: bool = True) -> None:
        self._mirrors = Mirrors(session, token_budget, _Messages())
        self._toolset = FunctionToolset[Any]([self._tool(f) for f in RECALL_FUNCTIONS]) if recall_tools else None
        self._calls = Calls()
        self._history: list[p.ModelMessage] = []  # the run's own list, which `wrap_run` is not given

    async def for_run(self, ctx: RunContext[Any]) -> "Turnkeep":
        return copy.copy(self)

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
        mirror, self._history = self._mirror(ctx), ctx.messages
        return replace(
            request_context, messages=await mirror.access.in_thread(lambda: _fitted(mirror, request_context))
        )

    # A reply is stored when it is acted on. Until then another capability may retry it.

    async def before_tool_execute(self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: Any) -> Any:
        self._history = ctx.messages
        await self._record(ctx, ctx.messages)
        return args

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        def store(result: Any) -> Awaitable[None]:
            part = p.ToolReturnPart(call.tool_name, _returned(result), call.tool_call_id, tool_kind=call.tool_kind)
            return mirror.access.in_thread(lambda: mirror.record_results(ctx.messages, [p.ModelRequest([part])]))

        mirror = self._mirror(ctx)
        reply = next((message for message in reversed(ctx.messages) if isinstance(message, p.ModelResponse)), None)
        ids = [made.tool_call_id for made in reply.tool_calls] if reply else []
        if reply is None or call.tool_call_id not in ids:  # one tool calls another
            return await handler(args)
        return await self._calls.arun(
            (ctx.run_id, reply.timestamp), ids, call.tool_call_id, lambda: handler(args), store
        )

    async def after_run(self, ctx: RunContext[Any], *, result: AgentRunResult[Any]) -> AgentRunResult[Any]:
        await self._record(ctx, result.all_messages())
        return result

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        try:
            return await handler()
        except BaseException:  # `on_run_error` would miss Ctrl-C, and a caller that leaves `iter()`
            await self._record(ctx, self._history)
            raise

    async def _record(self, ctx: RunContext[Any], messages: list[p.ModelMessage]) -> None:
        mirror = self._mirror(ctx)
        await asyncio.shield(mirror.access.in_thread(lambda: mirror.record(_finished(messages))))

    def _mirror(self, ctx: RunContext[Any]) -> Mirror[p.ModelMessage]:
        return self._mirrors.of(ctx, lambda: str(ctx.conversation_id))

    def _tool(self, function: Json) -> Tool[Any]:
        async def recall(ctx: RunContext[Any], /, **arguments: Any) -> str:
            return await self._mirror(ctx).access.recall_in_thread(function["name"], arguments)

        name, description, parameters = function["name"], function["description"], function["parameters"]
        return Tool.from_schema(recall, name, description, parameters, takes_ctx=True, strict=False)


def _returned(result: Any) -> Any:
    return result.return_value if isinstance(result, p.ToolReturn) else result


def _finished(messages: list[p.ModelMessage]) -> list[p.ModelMessage]:
    """A suspended reply is sent back as it is, for the model to go on with."""
    return messages[:-1] if messages and messages[-1].state == "suspended" else messages


def _fitted(mirror: Mirror[p.ModelMessage], request: ModelRequestContext) -> list[p.ModelMessage]:
    mirror.access.ensure_budget(request.model.model_name)
    messages, parameters = request.messages, request.model_request_parameters
    mirror.record(finished := _finished(messages))
    suspended = messages[len(finished) :]
    system = [part for part in messages[0].parts if isinstance(part, p.SystemPromptPart)]
    tools = (*parameters.function_tools, *parameters.output_tools)
    shown = mirror.context(
        [
            *(function_schema(tool.name, tool.description, tool.parameters_json_schema) for tool in tools),
            *({"role": "system", "content": part.content} for part in system),
            *({"role": "system", "content": part.content} for part in parameters.instruction_parts or ()),
            *(_reply(reply) for reply in suspended if isinstance(reply, p.ModelResponse)),
            parameters.output_object and parameters.output_object.json_schema,
        ]
    )
    return [*([p.ModelRequest(system)] if system else []), *shown, *suspended]


class _Messages(Dialect[p.ModelMessage]):
    def is_reply(self, message: p.ModelMessage) -> bool:
        return isinstance(message, p.ModelResponse)

    def mark(self, message: p.ModelMessage) -> str:
        return f"{message.run_id} {message.timestamp and message.timestamp.timestamp()}"

    def bodies(self, message: p.ModelMessage, reply: p.ModelMessage | None) -> list[Json]:
        if isinstance(message, p.ModelResponse):
            return [_with_original(message)]
        # The system prompts that open a history are sent with each run, so they are not stored.
        parts = (part for part in message.parts if reply or not isinstance(part, p.SystemPromptPart))
        return sorted(map(_stored, parts), key=lambda body: body["role"] != "tool")

    def messages(self, bodies: list[Json], earlier: list[p.ModelMessage]) -> list[p.ModelMessage]:
        messages: list[p.ModelMessage] = []
        reply = next((message for message in reversed(earlier) if isinstance(message, p.ModelResponse)), None)
        for body in bodies:
            if body["role"] == "assistant":
                messages.append(reply := chat.original_of(body, _HOST, _load) or _response(body))
            else:
                messages.append(p.ModelRequest(list(_parts(body, reply))))
        return messages


def _dumped(message: p.ModelMessage) -> Json:
    dump: Json = p.ModelMessagesTypeAdapter.dump_python([message], mode="json")[0]
    return dump


def _loaded(dump: Json) -> Any:
    return p.ModelMessagesTypeAdapter.validate_python([dump])[0]


def _dumped_part(part: Any) -> Json:
    dump: Json = _dumped(p.ModelRequest([part]))["parts"][0]
    return {key: value for key, value in dump.items() if value is not None}


def _loaded_part(dump: Json) -> Any:
    return _loaded({"kind": "request", "parts": [dump]}).parts[0]


def _stored(part: Any) -> Json:
    if isinstance(part, p.UserPromptPart):
        content = part.content if isinstance(part.content, str) else [_block(item) for item in part.content]
        return {"role": "user", "content": content}
    if isinstance(part, p.SystemPromptPart):
        return {"role": "system", "content": part.content}
    if isinstance(part, p.ToolReturnPart):
        items = part.content_items(mode="str") if part.files else [part.model_response_str()]
        blocks = [_block(item) for item in items]
        body = {"role": "tool", "tool_call_id": part.tool_call_id, "content": chat.content_of(blocks)}
        return body | {_HOST: _dumped_part(part)} if part.outcome != "success" or part.tool_kind else body
    if part.part_kind == "retry-prompt" and part.tool_name:
        return {"role": "tool", "tool_call_id": part.tool_call_id, "content": part.model_response()}
    # The framework's own parts, such as a request to try again, must not pass for the user's query.
    role = "user" if isinstance(part, p.SpeechPart) else "system"
    return {"role": role, "name": _HOST, "content": [{"type": _HOST, "part": _dumped_part(part)}]}


def _block(item: Any) -> Json:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    dump = _dumped_part(p.UserPromptPart([item]))["content"][0]
    if isinstance(item, p.BinaryContent):
        url, dump["data"] = item.data_uri, ""
    elif isinstance(item, p.FileUrl | p.UploadedFile):
        url = getattr(item, "url", "")
    else:
        return {"type": _HOST, "item": dump}
    if isinstance(item, p.ImageUrl) or (isinstance(item, p.BinaryContent) and item.is_image):
        return {"type": "image_url", "image_url": {"url": url}, "item": dump}
    return {"type": "file", "file": {"file_data": url}, "item": dump}


def _item(block: Json) -> Any:
    if block["type"] == "text":
        return block["text"]
    image = block.get("image_url") or {}
    url = image if isinstance(image, str) else image.get("url") or block.get("file", {}).get("file_data") or ""
    if "item" in block:
        item = _loaded_part({"part_kind": "user-prompt", "content": [block["item"]]}).content[0]
        if isinstance(item, p.BinaryContent):
            item.data = p.BinaryContent.from_data_uri(url).data
        return item
    if url.startswith("data:"):
        return p.BinaryContent.from_data_uri(url)
    return p.ImageUrl(url) if image else f"[{block['type']} not shown]"


def _content(blocks: Sequence[Json]) -> Any:
    items = [_item(block) for block in blocks]
    return items[0] if len(items) == 1 and isinstance(items[0], str) else items or ""


def _parts(body: Json, reply: p.ModelResponse | None) -> Iterator[Any]:
    blocks = chat.blocks_of(body)
    if body["role"] == "tool":
        id = body["tool_call_id"]
        original = _HOST in body and _loaded_part(body[_HOST])
        if original and original.tool_call_id == id and chat.blocks_of(_stored(original)) == blocks:
            yield original
        else:
            name = next((call.tool_name for call in reply.tool_calls if call.tool_call_id == id), "") if reply else ""
            yield p.ToolReturnPart(name, _content(blocks), id)
    elif body.get("name") == _HOST:
        yield from (_loaded_part(b["part"]) if "part" in b else p.UserPromptPart(b["text"]) for b in blocks)
    else:
        yield p.UserPromptPart(_content(blocks)) if body["role"] == "user" else p.SystemPromptPart(chat.text_of(body))


def _reply(message: p.ModelResponse) -> Json:
    """Without the ids of its items, which are valid only beside their reasoning."""
    blocks, calls = [], []
    for part in message.parts:
        if isinstance(part, p.ToolCallPart):
            calls.append(chat.call(part.tool_call_id, part.tool_name, part.args_as_json_str()))
        elif isinstance(part, p.TextPart):
            blocks += [_block(part.content)] if part.content else []
        elif isinstance(part, p.FilePart):
            blocks.append(_block(part.content))
        elif not isinstance(part, p.ThinkingPart):
            blocks.append({"type": _HOST, "part": _dumped(p.ModelResponse([part]))["parts"][0]})
    return {"role": "assistant", "content": chat.content_of(blocks) or None} | ({"tool_calls": calls} if calls else {})


def _with_original(message: p.ModelResponse) -> Json:
    if all(_is_plain(part) for part in message.parts):
        return _reply(message)
    thoughts = [part for part in message.parts if isinstance(part, p.ThinkingPart)]
    bound = message.provider_name == "anthropic" or "claude" in (message.model_name or "")
    signed = bound and any(part.signature for part in thoughts)
    return chat.with_original(_reply(message), _HOST, _dumped(message), "\n".join(t.content for t in thoughts), signed)


def _is_plain(part: Any) -> bool:
    return type(part) in (p.TextPart, p.ToolCallPart) and not (
        part.provider_details or getattr(part, "tool_kind", None)
    )


def _load(original: Json) -> tuple[p.ModelResponse, Json]:
    message = _loaded(original)
    return message, _reply(message)


def _response(body: Json) -> p.ModelResponse:
    """A provider takes its own parts back only in the reply that they came in."""
    said = [p.TextPart(block["text"]) for block in chat.blocks_of(body) if block["type"] == "text"]
    return p.ModelResponse(
        [*said, *(p.ToolCallPart(name, arguments, id) for id, name, arguments in chat.calls_of(body))]
    )
