"""The checks with which every format reads a message. Each error names the field that is wrong."""

from collections.abc import Callable, Iterable
from typing import Any

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats.base import JSON_NAMES, OWNERS, expect
from turnkeep.core.messages.parts import Media, Opaque, Part, Role, Text
from turnkeep.core.values import Json, Path, spell


def optional_text(block: Json, key: str, path: Path = ()) -> str:
    value = block.get(key)
    return "" if value is None else expect(value, str, (*path, key))


def required_text(block: Json, key: str, path: Path = ()) -> str:
    return expect(block.get(key), str, (*path, key))


def role_of(body: Json, roles: dict[str, Role]) -> Role:
    role = body.get("role")
    if not isinstance(role, str) or role not in roles:
        raise InvalidArgument(f"role: expected one of {', '.join(roles)}, got {role!r:.60}")
    return roles[role]


def mixed_up(path: Path, found: str, format: str) -> InvalidArgument:
    """The error for a message that seems to be in `format`, though the host named another."""
    return InvalidArgument(f'{spell(path)}: {found} belongs to another format; pass format="{format}"')


def refuse_other_formats(body: Json, format: str) -> None:
    """Raises `mixed_up` if the message has a field that only another format than `format` has."""
    if format != "native" and body.get("content") is None and "parts" in body:
        raise mixed_up(("parts",), "a list of parts", "native")
    if format != "responses" and "role" not in body and isinstance(body.get("type"), str):
        raise mixed_up(("type",), "an item without a role", "responses")
    if format != "openai":
        for key in ("tool_calls", "tool_call_id", "function_call", "reasoning_content", "thinking_blocks"):
            if body.get(key):
                raise mixed_up((key,), "this field", "openai")


def owner_of(block: Any) -> str | None:
    """The name of the format that a block's type gives away, if it does."""
    return OWNERS.get(str(block.get("type"))) if isinstance(block, dict) else None


def block_type(block: Any, path: Path, format: str) -> str:
    """The type of a block, which must not belong to another format than `format`."""
    kind = required_text(expect(block, dict, path), "type", path)
    if OWNERS.get(kind, format) != format:
        raise mixed_up(path, f"a block of type {kind}", OWNERS[kind])
    return kind


BlockParser = Callable[[Any, Path], Iterable[Part]]


def content_parts(content: Any, path: Path, parse_block: BlockParser) -> tuple[Part, ...]:
    """The parts of a message's content, which is a string or a list of blocks."""
    if isinstance(content, str):
        return (Text(content),)
    if not isinstance(content, list):
        raise InvalidArgument(f"{spell(path)}: expected a string or a list of blocks, got {JSON_NAMES[type(content)]}")
    return tuple(part for index, block in enumerate(content) for part in parse_block(block, (*path, index)))


def output_of(
    content: Any, path: Path, parse_block: BlockParser
) -> tuple[str, tuple[Path, ...], tuple[Media | Opaque, ...]]:
    """A result's text, slots and attachments."""
    if isinstance(content, str):
        return content, (path,), ()
    texts: dict[Path, str] = {}
    attachments: list[Media | Opaque] = []
    for index, block in enumerate([] if content is None else expect(content, list, path)):
        for part in parse_block(block, (*path, index)):
            if isinstance(part, Text):
                texts[(*path, index, "text")] = part.text
            elif isinstance(part, Media | Opaque):
                attachments.append(part)
    return "\n".join(texts.values()), tuple(texts), tuple(attachments)
