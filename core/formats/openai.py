"""OpenAI chat completions, with the fields that compatible providers and litellm add.

Many providers speak this format, and a context does not know which one it goes to. So it keeps to the rules of the
strictest: Gemini's on where a call may stand, vLLM's on arguments, and Mistral's on fields and on roles that alternate.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats.base import (
    NAMELESS,
    Format,
    Piece,
    expect,
    field_sets,
    free_text,
    is_shown,
    joined_content,
    object_text,
    opaque,
    placeholder,
    result_text,
    text_at,
)
from turnkeep.core.formats.images import with_usable_images
from turnkeep.core.formats.parsing import (
    block_type,
    content_parts,
    optional_text,
    output_of,
    refuse_other_formats,
    required_text,
    role_of,
)
from turnkeep.core.formats.tool_media import with_media_after_results
from turnkeep.core.messages.parts import Call, Extra, Media, Part, Reasoning, Result, Role, Text
from turnkeep.core.values import Json, Path, removed, replaced, to_text

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_details", "reasoning_items", "thinking_blocks")
_NOT_IN_A_NAME = re.compile(r"[\s<|\\/>]")  # OpenAI refuses these in a message's `name`
_LONGEST_NAME = 64

BRIDGE = "(continued)"  # so short that a Step's charge for its call and its result covers it


class OpenAIChat(Format):
    """A reply is one message with all its calls, and each result is a `tool` message of its own."""

    name = "openai"
    title = "OpenAI chat messages"
    own_blocks = ("image_url", "file")
    calls_field = "tool_calls"
    usable_id = re.compile(r"[!-~]{1,40}")
    longest_name = 64
    bridges = True
    known_fields = field_sets(
        "type cache_control",
        message="role content tool_calls tool_call_id function_call refusal audio provider_specific_fields "
        "pinned created_at " + " ".join(_REASONING_FIELDS),
        provider_specific_fields="thought_signature thought_signatures signature " + " ".join(_REASONING_FIELDS),
        tool_calls="id index function custom provider_specific_fields extra_content",
        function="name arguments provider_specific_fields",
        custom="name input",
        text="text",
        image_url="image_url",
        file="file",
        input_audio="input_audio",
    )
    sent_fields = field_sets(
        "",
        message="role content name tool_calls tool_call_id refusal audio "  # OpenAI's own
        "cache_control provider_specific_fields extra_content "  # litellm, OpenRouter and Gemini
        "prefix partial images tool_plan "  # Mistral and DeepSeek, Moonshot, OpenRouter, Cohere
        "encrypted_content reasoning_text reasoning_opaque " + " ".join(_REASONING_FIELDS),
        tool_calls="id type index function custom cache_control provider_specific_fields extra_content",
        function="name arguments provider_specific_fields thought_signature",
        custom="name input",
        audio="id",
        text="type text cache_control prompt_cache_breakpoint",
    )

    def read(self, body: Json) -> tuple[Role, tuple[Part, ...]]:
        content = body.get("content")
        refuse_other_formats(body, self.name)
        role = role_of(body, _ROLES)
        if role == "tool":
            return role, (_result(body),)
        if type(content) is str and len(body) == 2:
            return role, (Text(content),)
        if role == "assistant":
            said = _spoken(body) if content in (None, "") else content_parts(content, ("content",), _block)
            return role, (*_reasoning(body), *said, *_refusal(body), *_calls(body))
        if content is None:
            raise InvalidArgument(f"content: a {role} message needs content")
        if body.get("tool_calls"):
            raise InvalidArgument(f"tool_calls: only an assistant message can call tools, not a {role} message")
        return role, content_parts(content, ("content",), _block)

    def render(self, pieces: Sequence[Piece]) -> list[Json]:
        return with_media_after_results(self.convert([_with_own_media(piece) for piece in pieces]))

    def convert(self, pieces: Sequence[Piece]) -> list[Json]:
        messages: list[Json] = []
        for piece in pieces:
            for message in _build(piece):
                if messages and messages[-1]["role"] == message["role"] == "assistant":
                    message = _merge(messages.pop(), message)
                messages.append(message)
        return messages

    def sendable(self, body: Json) -> Json:
        return _with_usable_name(with_usable_images(super().sendable(body)))

    def join(self, earlier: Json, later: Json) -> Json | None:
        # Gemini refuses a call that follows a separate assistant message.
        return _merge(earlier, later) if earlier["role"] == "assistant" and later.get("tool_calls") else None

    def merge(self, earlier: Json, later: Json) -> Json | None:
        if earlier["role"] != later["role"] or later["role"] not in ("user", "assistant"):
            return None
        if earlier.get("name") and later.get("name") and earlier["name"] != later["name"]:
            return None  # one speaker would be given the other's words
        return _merge(earlier, later)

    def bridge(self, before: Sequence[Json], later: Json) -> Json | None:
        if not before or before[-1]["role"] != "tool" or later["role"] != "user":
            return None
        reply = next(message for message in reversed(before) if message["role"] != "tool")
        if "reasoning_content" in reply:  # DeepSeek then wants it on every reply of the Turn
            return {"role": "assistant", "content": BRIDGE, "reasoning_content": ""}
        return {"role": "assistant", "content": BRIDGE}

    def opens(self, first: Json) -> bool:
        return not first.get("tool_calls")  # Gemini again


def _block(block: Any, path: Path) -> Iterator[Part]:
    kind = block_type(block, path, "openai")
    match kind:
        case "text":
            yield Text(required_text(block, "text", path), block)
        case "image_url":
            image = block.get("image_url")
            url = image.get("url") if isinstance(image, dict) else image
            yield Media("image", expect(url, str, (*path, "image_url", "url")), source=block)
        case "file":
            where = (*path, "file")
            file = expect(block.get("file"), dict, where)
            yield Media("file", optional_text(file, "file_data", where), optional_text(file, "filename", where), block)
        case "document_url" | "video_url":
            url = block.get(kind)
            yield Media("file", url if isinstance(url, str) and kind == "document_url" else "", source=block)
        case "input_audio" | "audio_url":
            yield Media("audio", source=block)
        case "thinking" | "redacted_thinking" | "reasoning":
            yield _thought(block, path, block)
        case _:
            yield from opaque(block)


def _thought(value: Any, path: Path, source: Json | None = None) -> Reasoning:
    """Reasoning in any provider's shape: a string, a block or a list of blocks."""
    blocks = value if isinstance(value, list) else [value]
    signed = any(isinstance(b, dict) and (b.get("signature") or b.get("type") == "redacted_thinking") for b in blocks)
    words = (b.get("thinking") or b.get("text") or b.get("summary") or "" if isinstance(b, dict) else b for b in blocks)
    return Reasoning("\n".join(w if isinstance(w, str) else to_text(w) for w in words), path, signed, source)


def _reasoning(body: Json) -> Iterator[Reasoning]:
    yield from (_thought(body[key], (key,)) for key in _REASONING_FIELDS if body.get(key))
    extra = body.get("provider_specific_fields")
    if isinstance(extra, dict):  # litellm repeats them here
        yield from (_thought(extra[k], ("provider_specific_fields", k)) for k in _REASONING_FIELDS if extra.get(k))


def _transcript(body: Json) -> str:
    """The words of a spoken reply. They are sent as text, since a provider refuses the sound's id once it expires."""
    return text_at(body.get("audio"), "transcript")


def _spoken(body: Json) -> tuple[Text | Media, ...]:
    """What a reply said aloud: its transcript, or else the sound that the provider keeps under an id."""
    transcript = _transcript(body)
    if transcript:
        return (Text(transcript),)
    if text_at(body.get("audio"), "id"):
        return (Media("audio"),)
    return ()


def _refusal(body: Json) -> tuple[Text, ...]:
    refusal = optional_text(body, "refusal")
    return (Text(refusal),) if refusal else ()


def _calls(body: Json) -> Iterator[Call]:
    if body.get("function_call") is not None:
        yield _call({"function": body["function_call"]}, ("function_call",))
    if body.get("tool_calls") is not None:
        for index, call in enumerate(expect(body["tool_calls"], list, ("tool_calls",))):
            yield _call(expect(call, dict, ("tool_calls", index)), ("tool_calls", index))


def _call_keys(call: Json) -> tuple[str, str]:
    return ("custom", "input") if call.get("type") == "custom" else ("function", "arguments")


def _call(call: Json, path: Path) -> Call:
    holder, key = _call_keys(call)
    function = expect(call.get(holder), dict, (*path, holder))
    name = required_text(function, "name", (*path, holder)) or NAMELESS
    text = optional_text(function, key, (*path, holder))
    arguments = to_text({"input": text}) if holder == "custom" else object_text(text)
    return Call(optional_text(call, "id", path), name, arguments, call)


def _result(body: Json) -> Result:
    call_id = "" if body["role"] == "function" else required_text(body, "tool_call_id")
    text, slots, attachments = output_of(body.get("content"), ("content",), _block)
    return Result(call_id, text, slots, optional_text(body, "name"), attachments=attachments, source=body)


def _with_usable_name(message: Json) -> Json:
    name = message.get("name")
    if not isinstance(name, str):
        return message
    if not name:
        return {key: value for key, value in message.items() if key != "name"}
    return {**message, "name": _NOT_IN_A_NAME.sub("_", name)[:_LONGEST_NAME]}


def _with_own_media(piece: Piece) -> Piece:
    """The piece with blocks of this format for its results' images and PDFs, so that a context can move them."""
    if piece.role != "tool" or not any(type(part) is Result and part.attachments for part in piece.parts):
        return piece
    parts = []
    for part in piece.parts:
        if type(part) is Result and part.source is None and Media in map(type, part.attachments):
            blocks = tuple(replace(one, source=_build_block(one, "user")) for one in part.attachments)
            part = replace(part, attachments=blocks)
        parts.append(part)
    return replace(piece, parts=tuple(parts))


def _build(piece: Piece) -> list[Json]:
    """The messages for one piece: the stored one if nothing had to change, and none if it says nothing."""
    if piece.role == "tool":
        return [_build_result(part) for part in piece.parts if isinstance(part, Result)]
    if all(type(part) is Reasoning for part in piece.parts):
        return []
    body = piece.body
    calls = [_build_call(part) for part in piece.parts if isinstance(part, Call)]
    if piece.intact and body and body.get("tool_calls") == (calls or None) and not _transcript(body):
        return [body]
    blocks = list(filter(None, (_build_block(part, piece.role) for part in piece.parts)))
    if not blocks and not calls:
        return []
    message: Json = _other_fields(body, piece.parts) if body else {"role": piece.role}
    plain = all(block["type"] == "text" and len(block) == 2 for block in blocks)
    message["content"] = "\n".join(block["text"] for block in blocks) if plain else blocks
    if calls:
        message |= {"content": message["content"] or None, "tool_calls": calls}
    return [message]


def _other_fields(body: Json, parts: Sequence[Part]) -> Json:
    """What a rebuilt message keeps of the stored one: all but what it says, and its reasoning as `parts` have it."""
    kept = {part.path: part for part in parts if isinstance(part, Reasoning)}
    for thought in list(_reasoning(body)):
        if thought.path not in kept:
            body = removed(body, thought.path)
        elif kept[thought.path].text != thought.text:
            body = replaced(body, thought.path, kept[thought.path].text)
    return {key: value for key, value in body.items() if key not in ("tool_calls", "function_call", "refusal", "audio")}


def _build_block(part: Part, role: Role) -> Json | None:
    match part:
        case Text():
            return {**(part.source or {}), "type": "text", "text": part.text}
        case Call() | Result() | Extra():
            return None
        case Reasoning():
            return part.source
        case _ if part.source is not None:
            return part.source
        case Media(kind="image") if part.url and role == "user":
            return {"type": "image_url", "image_url": {"url": part.url}}
        case Media(kind="file") if part.url.startswith("data:application/pdf") and role == "user":
            return {"type": "file", "file": {"file_data": part.url, "filename": part.name or "file.pdf"}}
        case _:
            return {"type": "text", "text": placeholder(part)}


def _build_call(call: Call) -> Json:
    """A call whose arguments are a JSON object, whatever the model wrote: vLLM parses them again on replay."""
    source = call.source or {}
    holder, key = _call_keys(source)
    function = {**source.get(holder, {}), "name": call.name}
    if holder == "custom":
        function[key] = free_text(call.arguments)
    else:
        function[key] = call.arguments or "{}"
    return {**source, "id": call.id, "type": holder, holder: function}


def _build_result(result: Result) -> Json:
    message = {**(result.source or {}), "role": "tool", "tool_call_id": result.id}
    if result.slots:
        return message
    if any(attachment.source for attachment in result.attachments):
        parts = [Text(result.text), *result.attachments] if result.text else list(result.attachments)
        return {**message, "content": [_build_block(part, "tool") for part in parts if is_shown(part)]}
    return {**message, "content": result_text(result)}


def _merge(earlier: Json, later: Json) -> Json:
    """One message with the content and the calls of both."""
    merged = {**earlier, **later, "content": joined_content(earlier.get("content"), later.get("content"), "text")}
    calls = (earlier.get("tool_calls") or []) + (later.get("tool_calls") or [])
    if calls:
        merged["tool_calls"] = calls
    return merged
