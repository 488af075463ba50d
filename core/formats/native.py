"""turnkeep's own format: a role and a list of parts. It is shown as stored, without repairs."""

from collections.abc import Iterator, Sequence
from typing import Any

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats.base import (
    NAMELESS,
    Format,
    Piece,
    arguments_object,
    expect,
    field_sets,
    is_shown,
    object_text,
    opaque,
    placeholder,
    result_text,
)
from turnkeep.core.formats.parsing import block_type, mixed_up, optional_text, owner_of, refuse_other_formats, role_of
from turnkeep.core.messages.parts import Call, Media, Opaque, Part, Reasoning, Result, Role, Text
from turnkeep.core.values import Json, Path, to_text

_ROLES: dict[str, Role] = {"system": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_OWN_FIELDS = ("id", "created_at", "pinned", "message_kind", "turn_id", "source_message_ids", "peer_id")


class Native(Format):
    name = "native"
    title = "turnkeep messages"
    for_provider = False
    own_blocks = ("tool",)
    calls_field = "parts"
    known_fields = field_sets(
        "type",
        message="role parts",
        text="text",
        context="uri abstract context_type",
        image_url="image_url",
        tool="tool_id tool_name tool_input tool_output tool_status "
        "tool_output_ref tool_output_truncated tool_output_original_chars",
    )

    def take_fields(self, body: Json, given: Json) -> tuple[Json, Json]:
        body.pop("seq", None)
        inside = {}
        for name in _OWN_FIELDS:
            value = body.pop(name, None)
            if value is not None:
                inside[name] = value
        if "id" in given and inside.get("id", given["id"]) != given["id"]:
            raise InvalidArgument("id: differs from its entry in ids")
        return with_parts(body), inside | given

    def parse(self, body: Json) -> tuple[Role, tuple[Part, ...]]:
        match body:  # most messages are only this
            case {"role": "user" | "assistant" as role, "parts": [{"type": "text", "text": str(text)} as block]}:
                if len(body) == len(block) == 2 and "<think" not in text:
                    return role, (Text(text, block),)
        return super().parse(body)

    def read(self, body: Json) -> tuple[Role, tuple[Part, ...]]:
        refuse_other_formats(body, self.name)
        role = role_of(body, _ROLES)
        blocks = expect(body.get("parts"), list, ("parts",))
        return role, tuple(part for i, block in enumerate(blocks) for part in _parse(block, ("parts", i), role))

    def render(self, pieces: Sequence[Piece]) -> list[Json]:
        return [piece.body if piece.intact and piece.body else _build(piece) for piece in pieces]


def with_parts(body: Json) -> Json:
    """A message as a host may send it, with `content`, in the one shape that is stored."""
    if len(body) == 2 and "role" in body and type(body.get("content")) is str:
        return {"role": body["role"], "parts": [{"type": "text", "text": body["content"]}]}
    refuse_other_formats(body, "native")
    content, parts = body.pop("content", None), body.get("parts")
    if content is None and parts is None:
        raise InvalidArgument("content: a message needs either content or parts")
    parts = [] if parts is None else expect(parts, list, ("parts",))
    if isinstance(content, list):
        owner = next(filter(None, map(owner_of, content)), "openai")
        raise mixed_up(("content",), "a list of blocks", owner)
    if content is not None:
        block = {"type": "text", "text": expect(content, str, ("content",))}
        if not parts or (content and block not in parts):
            parts = [block, *parts]
    body["parts"] = parts
    return body


def _parse(block: Any, path: Path, role: Role) -> Iterator[Part]:
    kind = optional_text(expect(block, dict, path), "type", path) or "text"
    match kind:
        case "text":
            yield Text(optional_text(block, "text", path), block)
        case "context":
            uri, abstract = optional_text(block, "uri", path), optional_text(block, "abstract", path)
            yield Opaque(f"[{uri}] {abstract}" if uri else abstract, block)
        case "image_url":
            image = block.get("image_url")
            url = image.get("url") if isinstance(image, dict) else image
            yield Media("image", expect(url, str, (*path, "image_url", "url")), source=block)
        case "tool":
            yield from _parse_tool(block, path, role)
        case "reasoning" | "thinking":
            yield Reasoning(optional_text(block, "text", path) or optional_text(block, kind, path), path, source=block)
        case _:
            block_type(block, path, "native")
            yield from opaque(block)


def _parse_tool(block: Json, path: Path, role: Role) -> Iterator[Part]:
    call_id, name = optional_text(block, "tool_id", path), optional_text(block, "tool_name", path)
    output, status = optional_text(block, "tool_output", path), optional_text(block, "tool_status", path)
    answered = bool(output) or status in ("completed", "error")
    arguments = block.get("tool_input")
    has_call = role == "assistant" or (
        answered and role != "system" and arguments is not None and bool(arguments or name)
    )
    if has_call:
        text = arguments if isinstance(arguments, str) else to_text(arguments or {})
        yield Call(call_id, name or NAMELESS, object_text(text), block)
    elif not answered:
        yield from opaque(block)
    if answered:
        slots = ((*path, "tool_output"),) if output else ()
        yield Result(call_id, output, slots, name, status == "error", inline=has_call, source=block)


def _build(piece: Piece) -> Json:
    blocks: list[Json] = []
    for part in filter(is_shown, piece.parts):
        match part:
            case Call():
                call = {"type": "tool", "tool_id": part.id, "tool_name": part.name, "tool_status": "pending"}
                blocks.append({**(part.source or call), "tool_input": arguments_object(part.arguments)})
            case Result():
                known = blocks.pop() if part.inline and blocks else part.source
                block = known or {"type": "tool", "tool_id": part.id, "tool_name": part.name}
                status = "error" if part.is_error else "completed"
                blocks.append({**block, "tool_output": result_text(part), "tool_status": status})
            case Text():
                blocks.append({**(part.source or {}), "type": "text", "text": part.text})
            case _ if part.source:
                blocks.append(part.source)
            case Media(kind="image") if part.url:
                blocks.append({"type": "image_url", "image_url": {"url": part.url}})
            case Media() | Opaque():
                blocks.append({"type": "text", "text": placeholder(part)})
    return {**(piece.body or {"role": "user" if piece.role == "tool" else piece.role}), "parts": blocks}
