"""Stored messages as a host reads them back: in any format, but without the repairs that a context gets."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from turnkeep.core.formats import FORMATS
from turnkeep.core.formats.repair import converted_all, localised
from turnkeep.core.messages.message import Message
from turnkeep.core.values import Json, copies

_NATIVE = FORMATS["native"]


def native_view(message: Message, uri: str) -> Json:
    """The message in the native format, with its id and turnkeep's other fields. `uri` is the session's."""
    if message.format == "native" and message.body and not message.shortened:
        body = message.body
    else:
        [body] = _NATIVE.render([localised(message, _NATIVE)])
    view = {"id": message.id, "seq": message.seq, **body, "created_at": message.timestamp}
    for name, value in (
        ("message_kind", message.kind),
        ("pinned", message.pin_name or message.pinned),
        ("turn_id", message.turn_id),
        ("peer_id", message.peer_id),
        ("source_message_ids", list(message.source_message_ids or ())),
    ):
        if value:
            view[name] = value
    if message.stored:
        view["parts"] = blocks = list(view["parts"])
        answered = [i for i, block in enumerate(blocks) if block.get("type") == "tool" and _has_result(block)]
        for stored in message.stored:
            blocks[answered[stored.result]] = blocks[answered[stored.result]] | {
                "tool_output_ref": f"{uri}/tool-results/{stored.id}",
                "tool_output_truncated": True,
                "tool_output_original_chars": stored.chars,
            }
    return view


def copies_in_format(messages: list[Message], format: str, uri: str) -> list[Json]:
    """The messages in `format`, as deep copies that the host is free to change."""
    if not FORMATS[format].for_provider:
        return copies([native_view(message, uri) for message in messages])
    bodies = [message.body for message in messages if message.format == format]
    if len(bodies) == len(messages) and all(bodies):
        return copies(bodies)
    return copies(list(converted_all(messages, FORMATS[format])))


def _lost_reasoning(earlier: Iterable[Message]) -> bool:
    """Whether the reply that ends with `earlier`, which runs newest first, has had its reasoning removed."""
    for message in earlier:
        if message.role != "assistant" or message.body.get("type") == "reasoning":
            break
        if not message.body:
            return True
    return False


def unlinked(messages: list[Message], earlier: Iterable[Message]) -> Iterator[Message]:
    """The messages for an export, without the provider's ids on items whose reasoning was removed.

    A provider refuses an item's id without the reasoning that came before it in its reply. `earlier` are the messages
    before these, newest first, and are read only as far as needed.
    """
    lost = bool(messages) and messages[0].role == "assistant" and _lost_reasoning(earlier)
    for message in messages:
        if message.role != "assistant" or not message.body or message.body.get("type") == "reasoning":
            lost = not message.body
        elif lost:
            message = replace(message, body=FORMATS[message.format].unlinked(message.body))
        yield message


def _has_result(block: Json) -> bool:
    return bool(block.get("tool_output")) or block.get("tool_status") in ("completed", "error")
