"""Anthropic's Messages API. System text is appended as `system` messages, and the leading ones become `system`.

A reply is one message, and all its results come first in the user message after it. Thinking is signed against all
that came before it: see earlier.py.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, ClassVar

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats.base import (
    BLANK,
    NAMELESS,
    Format,
    Link,
    Piece,
    arguments_object,
    expect,
    field_sets,
    joined_content,
    opaque,
    placeholder,
    text_at,
)
from turnkeep.core.formats.cache_marks import blocks_of, with_cache_breakpoints, with_newest_marks
from turnkeep.core.formats.images import IMAGE_TYPES, with_usable_images
from turnkeep.core.formats.parsing import (
    block_type,
    content_parts,
    optional_text,
    output_of,
    refuse_other_formats,
    required_text,
    role_of,
)
from turnkeep.core.formats.replayed import replayed_blocks
from turnkeep.core.messages.parts import Call, Extra, Media, Opaque, Part, Reasoning, Result, Role, Text
from turnkeep.core.values import Json, Path, spell, to_text

_ROLES: dict[str, Role] = {"system": "system", "user": "user", "assistant": "assistant"}
_THINKING = ("thinking", "redacted_thinking")
_MEDIA_TYPES = {"image": IMAGE_TYPES, "document": ("application/pdf",)}

# Marks a system message from another format until `finish`. Only the newest models take one in mid-conversation.
_CONVERTED = "converted"


class Anthropic(Format):
    """Calls and results are blocks of the assistant's and the user's messages."""

    name = "anthropic"
    title = "Anthropic messages"
    own_blocks = ("tool_use", "tool_result", "server_tool_use", "mcp_tool_use", "image")
    calls_field = "content"
    usable_id = re.compile(r"[a-zA-Z0-9_-]{1,64}")
    user_first = system_apart = signs_reasoning = True
    signature_field = "signature"
    known_fields = field_sets(
        "type cache_control",
        message="role content output_config",
        text="text",
        tool_use="id name input caller provider_specific_fields",
        tool_result="tool_use_id content is_error",
        image="source",
        document="source title citations",
    )
    sent_fields: ClassVar = {
        "message": frozenset({"role", "content", "output_config", "clear_at", _CONVERTED}),
        **field_sets(
            "type cache_control",
            text="text citations",
            thinking="thinking signature",
            tool_use="id name input caller toolset_name provider_specific_fields",  # the last is litellm's
            tool_result="tool_use_id content is_error status toolset_name",
            image="source transformations",
            document="source title context citations",
        ),
    }

    def tool_schema(self, name: str, description: str | None, parameters: Json) -> Json:
        return {"name": name, "description": description, "input_schema": parameters}

    def with_cache_breakpoints(self, system: Any, messages: list[Json], tools: Sequence[Any]) -> tuple[Any, list[Json]]:
        return with_cache_breakpoints(system, messages, tools)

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
        sides: list[tuple[str, list[Piece]]] = []
        for piece in pieces:
            role = "user" if piece.role == "tool" else piece.role
            if not sides or sides[-1][0] != role or self._resumes(sides[-1][1], piece):
                sides.append((role, []))
            sides[-1][1].append(piece)
        return list(filter(None, (_build(role, side) for role, side in sides)))

    def sendable(self, body: Json) -> Json:
        return with_usable_images(replayed_blocks(super().sendable(body)))

    def _resumes(self, earlier: list[Piece], later: Piece) -> bool:
        """Whether `later` is a reply of its own, which takes up a hosted call that paused."""
        if not later.parts or self.same_reply(earlier[-1].body or {}, later.body or {}):
            return False
        if any(type(part) is Call for piece in earlier for part in piece.parts):  # their results must come next
            return False
        return bool(self.link(later.parts[0].source or {}).ends)

    def merge(self, earlier: Json, later: Json) -> Json | None:
        if earlier["role"] != later["role"] or later["role"] == "system":
            return None
        content = joined_content(earlier["content"], later["content"], "text")
        if isinstance(content, list):
            content.sort(key=lambda block: block["type"] != "tool_result")
        return {"role": later["role"], "content": content}

    def link(self, block: Json) -> Link:
        kind, caller = text_at(block, "type"), text_at(block.get("caller"), "tool_id")
        if kind in ("server_tool_use", "mcp_tool_use"):
            return Link(starts=text_at(block, "id"), caller=caller)
        if kind.endswith("_tool_result"):
            return Link(ends=text_at(block, "tool_use_id"), caller=caller)
        return Link(caller=caller)

    def runs_on(self, part: Call | Result) -> bool:
        return type(part) is Result and text_at(part.source, "status") == "running"

    def is_setting(self, body: Json) -> bool:
        return _is_setting(body)

    def finish(self, messages: list[Json], tools: Sequence[Any] = ()) -> tuple[Any, list[Json]]:
        opening = list(takewhile(lambda message: message["role"] == "system", messages))
        leading = [message["content"] for message in opening if message["content"]]
        rest = [{**message, "content": []} for message in opening if message.get("output_config")]
        rest += messages[len(opening) :]
        for index in [index for index, message in enumerate(rest) if message["role"] == "system"]:
            if not _is_setting(rest[index]) and not _may_stay(rest, index):
                content = rest[index]["content"]
                said = content if isinstance(content, str) else [_as_text(block) for block in content]
                rest[index] = {"role": "user", "content": said}
        if rest and _ends_in_space(rest[-1]):
            rest[-1] = _stripped(rest[-1])
        rest = with_newest_marks(leading, rest, tools)
        if len(leading) == 1 and isinstance(leading[0], str):
            return leading[0], rest
        return [_as_text(block) for content in leading for block in blocks_of(content)] or None, rest

    def revises(self, earlier: Json, later: Json) -> bool:
        if earlier["role"] != "system":
            return _ends_in_space(earlier)
        return _CONVERTED not in earlier and not _is_setting(earlier) and later["role"] != "assistant"

    def same_reply(self, earlier: Json, later: Json) -> bool:
        return bool(later.get("id")) and earlier.get("id") == later["id"]


def _may_stay(messages: list[Json], index: int) -> bool:
    """A later system message must follow the user's, and end the request or come before a reply."""
    around = [message["role"] for message in messages[index - 1 : index + 2]]
    return _CONVERTED not in messages[index] and around in (["user", "system"], ["user", "system", "assistant"])


def _is_setting(message: Json) -> bool:
    return message["role"] == "system" and not message.get("content") and bool(message.get("output_config"))


def _ends_in_space(message: Json) -> bool:
    """Whether it is a reply that ends in white space, which is refused at the end of a request."""
    if message["role"] != "assistant":
        return False
    last = blocks_of(message["content"])[-1]
    return text_at(last, "text")[-1:].isspace()


def _stripped(reply: Json) -> Json:
    content = reply["content"]
    if isinstance(content, str):
        return {**reply, "content": content.rstrip()}
    return {**reply, "content": [*content[:-1], {**content[-1], "text": content[-1]["text"].rstrip()}]}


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
    """One message for all that one side says, or None if that is nothing."""
    body = pieces[0].body or {}
    if body and _is_setting(body):
        return {**body, "content": []}
    blocks = list(filter(None, (_build_block(part, role) for piece in pieces for part in piece.parts)))
    while blocks and blocks[-1]["type"] in _THINKING:  # a reply that was cut off
        blocks.pop()
    if not blocks:
        return None
    plain = len(blocks) == 1 and blocks[0].keys() == {"type", "text"} and not isinstance(body.get("content"), list)
    return {**body, "role": role, "content": blocks[0]["text"] if plain else blocks}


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
    """A block for another format's image or file, if Anthropic can read it."""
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
