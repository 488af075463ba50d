"""OpenAI chat messages, the format in which hosts that have message types of their own are stored."""

from collections.abc import Callable, Iterator
from typing import Any

from turnkeep.core.formats.base import arguments_object
from turnkeep.core.values import Json


def blocks_of(body: Json) -> list[Json]:
    content = body.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def text_of(body: Json) -> str:
    return "".join(block["text"] for block in blocks_of(body) if block["type"] == "text")


def content_of(blocks: list[Json]) -> str | list[Json]:
    return blocks[0]["text"] if len(blocks) == 1 and blocks[0].keys() == {"type", "text"} else blocks or ""


def call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calls_of(body: Json) -> Iterator[tuple[str, str, Json]]:
    for made in body.get("tool_calls") or ():
        tool = made.get("function") or made["custom"]
        yield made["id"], tool["name"], arguments_object(tool.get("arguments") or tool.get("input") or "")


def with_notes(body: Json, host: str, notes: Json) -> Json:
    """Keeps what only this host knows of a message, in the one field for such things that a context passes on."""
    return {**body, "provider_specific_fields": {host: notes}} if notes else body


def notes_of(body: Json, host: str) -> Json:
    notes: Json = (body.get("provider_specific_fields") or {}).get(host) or {}
    return notes


def with_original(body: Json, host: str, original: Json, thoughts: str, signed: bool) -> Json:
    """Keeps a reply as the host had it, since providers ask for its signatures and item ids back.

    It goes where reasoning goes. So it is private, and it is dropped whenever reasoning has to be.
    """
    return {**body, "reasoning_details": [{"type": host, "text": thoughts, "signature": signed, "original": original}]}


def original_of(body: Json, host: str, load: Callable[[Json], tuple[Any, Json]]) -> Any | None:
    """The reply as the host had it, unless this context shows less. `load` gives the reply and its body."""
    for detail in body.get("reasoning_details") or ():
        if isinstance(detail, dict) and detail.get("type") == host:
            reply, whole = load(detail["original"])
            same = (blocks_of(whole), whole.get("tool_calls")) == (blocks_of(body), body.get("tool_calls"))
            return reply if same else None
    return None
