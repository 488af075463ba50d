"""LangChain's messages as OpenAI chat messages, and back."""

import json
from contextlib import suppress
from typing import Any

from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    convert_to_openai_data_block,
    is_data_content_block,
)
from pydantic_core import to_jsonable_python

from turnkeep.adapters import chat
from turnkeep.adapters.transcript import Dialect
from turnkeep.core.values import Json, to_text

_HOST = "langchain"
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_CALLS = ("tool_use", "function_call", "custom_tool_call", "tool_call", "invalid_tool_call")
_ROLES = {"ai": "assistant", "human": "user", "system": "system", "tool": "tool", "developer": "system"}


class Messages(Dialect[AnyMessage]):
    def is_reply(self, message: AnyMessage) -> bool:
        return isinstance(message, AIMessage)

    def fields(self, message: AnyMessage) -> Any:
        return vars(message)

    def usage(self, reply: AnyMessage) -> Any:
        return getattr(reply, "usage_metadata", None)

    def bodies(self, message: AnyMessage, reply: AnyMessage | None) -> list[Json]:
        if isinstance(message, AIMessage):
            return [_with_original(message)]
        role = getattr(message, "role", message.type)
        content = message.content if isinstance(message.content, str) else [_stored(b) for b in message.content]
        body: Json = {"role": role if role == "assistant" else _ROLES.get(role, "user"), "content": content}
        if isinstance(message, ToolMessage):
            body["tool_call_id"] = message.tool_call_id
            if message.status == "error":
                body = chat.with_notes(body | {"is_error": True}, _HOST, {"status": "error"})
        return [body | {"name": message.name} if message.name else body]


def messages_of(bodies: list[Json], earlier: list[AnyMessage]) -> list[AnyMessage]:
    return [_message(body) for body in bodies]


def text_of(message: AnyMessage) -> str:
    """As a plain string, which is far quicker to encode than LangChain's own kind."""
    return str.__str__(message.text)


def _stored(block: str | Json) -> Json:
    if isinstance(block, str):
        return {"type": "text", "text": block}
    plain: Json = to_jsonable_python(block, bytes_mode="base64", fallback=str)
    if _is_openai_block(plain):
        return plain
    if is_data_content_block(plain):
        with suppress(ValueError):
            return convert_to_openai_data_block(plain)
    return {"type": _HOST, "block": plain}


def _is_openai_block(block: Json) -> bool:
    kind = block.get("type")
    if kind == "text":
        return isinstance(block.get("text"), str)
    if kind == "file":  # LangChain's own has the same type, and its data at the top
        return isinstance(block.get("file"), dict)
    return kind == "image_url"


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
        original = chat.original_of(body, _HOST, _load)
        if original:
            return original  # type: ignore[no-any-return]
        # A provider takes its own blocks back only in the reply that they came in.
        text = "\n".join(b["text"] if b["type"] == "text" else "" for b in chat.blocks_of(body)).strip()
        calls = [{"id": id, "name": tool, "args": arguments} for id, tool, arguments in chat.calls_of(body)]
        return AIMessage(text or ("" if calls else "(empty)"), tool_calls=calls, name=name)
    if isinstance(content, list):
        content = [block["block"] if block["type"] == _HOST else block for block in content]
    if body["role"] == "tool":
        status = chat.notes_of(body, _HOST).get("status", "success")
        return ToolMessage(content, tool_call_id=body["tool_call_id"], name=name, status=status)
    return HumanMessage(content, name=name) if body["role"] == "user" else SystemMessage(content, name=name)
