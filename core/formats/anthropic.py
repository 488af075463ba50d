"""Anthropic's Messages API. System text is appended as `system` messages, and the leading ones become `system`."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats.base import (
    BLANK,
    NAMELESS,
    Format,
    Piece,
    arguments_object,
    block_type,
    content_parts,
    expect,
    field_sets,
    opaque,
    optional_text,
    output_of,
    placeholder,
    refuse_other_formats,
    required_text,
    role_of,
)
from turnkeep.core.messages.parts import Call, Extra, Media, Opaque, Part, Reasoning, Result, Role, Text
from turnkeep.core.values import Json, Path, spell, to_text

_ROLES: dict[str, Role] = {"system": "system", "user": "user", "assistant": "assistant"}
_THINKING = ("thinking", "redacted_thinking")
_MEDIA_TYPES = {
    "image": ("image/jpeg", "image/png", "image/gif", "image/webp"),
    "document": ("application/pdf",),
}
_CACHEABLE = ("text", "image", "document", "tool_use", "tool_result")

# A reply has these, and a request that repeats them is refused.
_REPLY_FIELDS = frozenset(
    {"id", "type", "model", "usage", "container", "context_management", "stop_reason", "stop_sequence", "stop_details"}
)

# Marks a system message from another format until `finish`. Only the newest models take one in mid-conversation.
_CONVERTED = "converted"


class Anthropic(Format):
    name = "anthropic"
    title = "Anthropic messages"
    own_blocks = ("tool_use", "tool_result", "server_tool_use", "mcp_tool_use", "image")
    calls_field = "content"
    usable_id = re.compile(r"[a-zA-Z0-9_-]{1,64}")
    user_first = system_apart = True
    signature_field = "signature"
    known_fields = field_sets(
        "type cache_control",
        message="role content output_config pinned created_at " + " ".join(_REPLY_FIELDS),
        text="text",
        tool_use="id name input caller provider_specific_fields",
        tool_result="tool_use_id content is_error",
        image="source",
        document="source title citations",
    )

    def tool_schema(self, name: str, description: str | None, parameters: Json) -> Json:
        return {"name": name, "description": description, "input_schema": parameters}

    def with_cache_breakpoints(self, system: Any, messages: list[Json]) -> tuple[Any, list[Json]]:
        return with_cache_breakpoints(system, messages)

    def read(self, body: Json) -> tuple[Role, tuple[Part, ...]]:
        refuse_other_formats(body, self.name)
        role = role_of(body, _ROLES)
        content = body.get("content", [] if "output_config" in body else None)
        parts = content_parts(content, ("content",), _block)
        for part in parts:
            if type(part) is Call and role != "assistant":
                raise InvalidArgument(f"content: only an assistant message can call tools, not a {role} message")
            if type(part) is Result and role != "user":
                raise InvalidArgument(f"content: a tool_result belongs in a user message, not the {role}'s")
        thoughts = [part for part in parts if type(part) is Reasoning]
        if len(thoughts) == len(parts):
            return role, tuple(Reasoning(part.text, (), part.signed, part.source) for part in thoughts)
        return role, parts

    def render(self, pieces: Sequence[Piece]) -> list[Json]:
        messages = self.convert(pieces)
        if messages and pieces[0].role == "system" and pieces[0].body is None:
            return [{**messages[0], _CONVERTED: True}, *messages[1:]]
        return messages

    def convert(self, pieces: Sequence[Piece]) -> list[Json]:
        sides = groupby(pieces, key=lambda piece: "user" if piece.role == "tool" else piece.role)
        return list(filter(None, (_build(role, list(side)) for role, side in sides)))

    def finish(self, messages: list[Json]) -> tuple[Any, list[Json]]:
        leading = [m["content"] for m in takewhile(lambda message: message["role"] == "system", messages)]
        rest = messages[len(leading) :]
        for index in [index for index, message in enumerate(rest) if message["role"] == "system"]:
            if not _may_stay(rest, index):
                content = rest[index]["content"]
                said = content if isinstance(content, str) else [_as_text(block) for block in content]
                rest[index] = {"role": "user", "content": said}
        if len(leading) == 1 and isinstance(leading[0], str):
            return leading[0], rest
        return [_as_text(block) for content in leading for block in _blocks(content)] or None, rest

    def revises(self, earlier: Json, later: Json) -> bool:
        return bool(earlier["role"] == "system" and _CONVERTED not in earlier and later["role"] != "assistant")

    def same_reply(self, earlier: Json, later: Json) -> bool:
        return bool(later.get("id")) and earlier.get("id") == later["id"]


def _may_stay(messages: list[Json], index: int) -> bool:
    """A later system message must follow the user's, and end the request or come before a reply."""
    around = [message["role"] for message in messages[index - 1 : index + 2]]
    return _CONVERTED not in messages[index] and around in (["user", "system"], ["user", "system", "assistant"])


def with_cache_breakpoints(system: Any, messages: list[Json]) -> tuple[Any, list[Json]]:
    """Marks where Anthropic should cache: after the system text, where the last request ended, and at the end.

    Earlier marks are removed, since a request may have only four. The arguments are left as they are.
    """
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    ends = {len(messages) - 1, replies[-1] - 1 if replies else -1}
    marked = [{**message, "content": _marked(message["content"], i in ends)} for i, message in enumerate(messages)]
    return system and _marked(system, True), marked


def _marked(content: Any, wanted: bool) -> list[Json]:
    blocks = [_unmarked(block) for block in _blocks(content)]
    if wanted:
        places = [block for block in blocks if block["type"] in _CACHEABLE]
        if places:
            places[-1]["cache_control"] = {"type": "ephemeral"}
    return blocks


def _unmarked(block: Json) -> Json:
    copy = {key: value for key, value in block.items() if key != "cache_control"}
    if block["type"] == "tool_result" and isinstance(block.get("content"), list):
        copy["content"] = [_unmarked(inner) for inner in block["content"]]
    return copy


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _as_text(block: Json) -> Json:
    return block if block["type"] == "text" else {"type": "text", "text": placeholder(opaque(block)[0])}


def _block(block: Any, path: Path) -> Iterator[Part]:
    kind = block_type(block, path, "anthropic")
    match kind:
        case "text":
            yield Text(required_text(block, "text", path), block)
        case "tool_use":
            arguments = to_text(expect(block.get("input"), dict, (*path, "input")))
            yield Call(
                required_text(block, "id", path), required_text(block, "name", path) or NAMELESS, arguments, block
            )
        case "tool_result":
            text, slots, attachments = output_of(block.get("content"), (*path, "content"), _inner_block)
            failed = block.get("is_error") is True or block.get("status") == "failed"
            yield Result(required_text(block, "tool_use_id", path), text, slots, "", failed, attachments, source=block)
        case "thinking" | "redacted_thinking":
            signed = kind == "redacted_thinking" or bool(block.get("signature"))
            yield Reasoning(optional_text(block, "thinking", path), path, signed, block)
        case "image" | "document":
            yield from _media(block, path)
        case _:
            yield from opaque(block)


def _inner_block(block: Any, path: Path) -> Iterator[Part]:
    kind = block_type(block, path, "anthropic")
    if kind in ("tool_use", "tool_result", *_THINKING):
        raise InvalidArgument(f"{spell(path)}: a tool_result cannot hold a block of type {kind}")
    return _block(block, path)


def _media(block: Json, path: Path) -> Iterator[Media | Opaque]:
    where = (*path, "source")
    source = expect(block.get("source"), dict, where)
    title, url = optional_text(block, "title", path), optional_text(source, "url", where)
    match source.get("type"):
        case "text":
            words = (title, optional_text(block, "context", path), required_text(source, "data", where))
            yield Opaque("\n".join(filter(None, words)), block)
            return
        case "content":
            yield from opaque(block)
            return
        case "base64":
            url = f"data:{optional_text(source, 'media_type', where)};base64,{required_text(source, 'data', where)}"
    yield Media("image" if block["type"] == "image" else "file", url, title, block)


def _build(role: str, pieces: list[Piece]) -> Json | None:
    blocks = list(filter(None, (_build_block(part, role) for piece in pieces for part in piece.parts)))
    while blocks and blocks[-1]["type"] in _THINKING:  # a reply that was cut off
        blocks.pop()
    if not blocks:
        return None
    body = pieces[0].body or {}
    fields = {key: value for key, value in body.items() if key not in _REPLY_FIELDS}
    plain = len(blocks) == 1 and blocks[0].keys() == {"type", "text"} and not isinstance(body.get("content"), list)
    return {**fields, "role": role, "content": blocks[0]["text"] if plain else blocks}


def _build_block(part: Part, role: str) -> Json | None:
    match part:
        case Text():
            return {**(part.source or {}), "type": "text", "text": part.text}
        case Call():
            call = {"type": "tool_use", "id": part.id, "name": part.name}
            if part.source and to_text(part.source["input"]) == part.arguments:
                return {**part.source, **call}
            return {**(part.source or {}), **call, "input": arguments_object(part.arguments)}
        case Result():
            return _build_result(part)
        case Reasoning() | Extra():
            return part.source
        case _ if part.source is not None:
            return part.source
        case Media() if role == "user":
            return _build_media(part) or {"type": "text", "text": placeholder(part)}
        case _:
            return {"type": "text", "text": placeholder(part)}


def _build_media(media: Media) -> Json | None:
    kind = {"image": "image", "file": "document"}.get(media.kind)
    head, _, data = media.url.partition(";base64,")
    media_type = head.removeprefix("data:")
    if kind and data and media_type in _MEDIA_TYPES[kind]:
        return {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": data}}
    readable = kind == "image" or (kind == "document" and head.partition("?")[0].lower().endswith(".pdf"))
    if readable and media.url.startswith(("https://", "http://")):
        return {"type": kind, "source": {"type": "url", "url": media.url}}
    return None


def _build_result(result: Result) -> Json:
    block = {**(result.source or ({"is_error": True} if result.is_error else {}))}
    block |= {"type": "tool_result", "tool_use_id": result.id}
    content = block.get("content")
    if not result.slots and result.attachments:
        content = list(filter(None, (_build_block(part, "user") for part in (Text(result.text), *result.attachments))))
    elif not result.slots and (result.text or content):
        content = result.text
    if isinstance(content, list):
        content = [inner for inner in content if inner["type"] != "text" or inner["text"].strip()]
    if result.is_error and not (content.strip() if isinstance(content, str) else content):
        content = BLANK
    return block if content is None else {**block, "content": content}
