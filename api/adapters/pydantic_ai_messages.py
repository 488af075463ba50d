"""pydantic-ai's messages as OpenAI chat messages, and back."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_ai import messages as p

from turnkeep.adapters import chat
from turnkeep.adapters.transcript import Dialect
from turnkeep.core.formats.openai import BRIDGE
from turnkeep.core.formats.tool_media import MOVED
from turnkeep.core.values import Json

_HOST = "pydantic_ai"
_FILES = ("image_url", "file")


class Messages(Dialect[p.ModelMessage]):
    def is_reply(self, message: p.ModelMessage) -> bool:
        return isinstance(message, p.ModelResponse)

    def fields(self, message: p.ModelMessage) -> Any:
        return [vars(message), *map(vars, message.parts)]

    def usage(self, reply: p.ModelMessage) -> Any:
        return getattr(reply, "usage", None)

    def bodies(self, message: p.ModelMessage, reply: p.ModelMessage | None) -> list[Json]:
        if isinstance(message, p.ModelResponse):
            return [_with_original(message)]
        # The system prompts that open a history are sent with each run, so they are not stored.
        parts = (part for part in message.parts if reply or not isinstance(part, p.SystemPromptPart))
        return sorted(map(_stored, parts), key=lambda body: body["role"] != "tool")


def messages_of(bodies: list[Json], earlier: list[p.ModelMessage]) -> list[p.ModelMessage]:
    messages: list[p.ModelMessage] = []
    reply = next((message for message in reversed(earlier) if isinstance(message, p.ModelResponse)), None)
    for body in _with_files_in_results(bodies):
        if body["role"] == "assistant":
            reply = chat.original_of(body, _HOST, _load) or _response(body)
            messages.append(reply)
        else:
            messages.append(p.ModelRequest(list(_parts(body, reply))))
    return messages


def _with_files_in_results(bodies: list[Json]) -> list[Json]:
    """A context shows the files of a Step's results in a message after them. pydantic-ai does that in its own way."""
    restored: list[Json] = []
    emptied: list[int] = []  # the positions of the results whose files are still to come
    for body in bodies:
        blocks = list(chat.blocks_of(body))
        if body["role"] == "tool":
            if blocks[-1:] == [{"type": "text", "text": MOVED}]:
                emptied.append(len(restored))
        elif emptied and not _is_bridge(body):
            places = [chat.notes_of(restored[at], _HOST).get("files_at", []) for at in emptied]
            if sum(map(len, places)) == sum(block["type"] in _FILES for block in blocks):  # none gave way to a notice
                for at, positions in zip(emptied, places, strict=True):
                    content = chat.blocks_of(restored[at])[:-1]
                    for position in positions:
                        content.insert(position, blocks.pop(0))
                    restored[at] = restored[at] | {"content": content}
                body = body | {"content": blocks}
            emptied = []
            if not blocks and body["role"] == "user":
                if _is_bridge(restored[-1]):
                    restored.pop()
                continue
        restored.append(body)
    return restored


def _is_bridge(body: Json) -> bool:
    """Whether it is the reply that a context puts between results and their files."""
    return body["role"] == "assistant" and body.get("content") == BRIDGE and not body.get("tool_calls")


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
        notes: Json = {}
        if part.outcome != "success" or part.tool_kind:
            notes["part"] = _dumped_part(part)
        if part.files:
            notes["files_at"] = [at for at, block in enumerate(blocks) if block["type"] in _FILES]
        return chat.with_notes(body, _HOST, notes)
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


def item_of(block: Json) -> Any:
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
    items = [item_of(block) for block in blocks]
    return items[0] if len(items) == 1 and isinstance(items[0], str) else items or ""


def _parts(body: Json, reply: p.ModelResponse | None) -> Iterator[Any]:
    blocks = chat.blocks_of(body)
    if body["role"] == "tool":
        id = body["tool_call_id"]
        notes = chat.notes_of(body, _HOST)
        original = "part" in notes and _loaded_part(notes["part"])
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
