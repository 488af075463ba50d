"""Keeping one conversation's reasoning from another, when the two have traded sessions.

Conversations that have no names and have said the same so far cannot be told apart. But sameness leaves reasoning out,
so a session may hold what the model thought in the other one, about its system prompt or its tools' results. Such a
context keeps only the reasoning that the request has too. A call's id is unique, so a reply with calls is never
another conversation's.

Reasoning is compared with its signature or its encrypted content, since many models show no words of it.
"""

from turnkeep.core.formats import FORMATS, FormatName
from turnkeep.core.formats.base import text_at
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Reasoning
from turnkeep.core.redaction.masker import strings_in
from turnkeep.core.values import Json, value_at
from turnkeep.gateway.prompt import Prompt, is_reply


def with_own_reasoning(context: list[Json], prompt: Prompt) -> list[Json]:
    format = prompt.protocol.format
    if format == "responses":
        return with_own_items(context, {name for item in prompt.messages for name in _names(item)})
    own: set[str] | None = None  # it takes a pass over the whole request, which most contexts do not need
    kept = []
    for body in context:
        message = parsed(body, format)
        thoughts = _thoughts(message)
        if thoughts and not message.calls:
            if own is None:
                own = {text for sent in prompt.messages for text in _thoughts(parsed(sent, format))}
            if not thoughts <= own:
                body = message.without_reasoning().body
        if body:  # or it was nothing but reasoning
            kept.append(body)
    return kept


def with_own_items(context: list[Json], own_names: set[str]) -> list[Json]:
    """The items that follow a dropped one lose their ids, which the provider would refuse without it."""
    kept = []
    follows_dropped = False
    for item in context:
        if item.get("type") == "reasoning":
            follows_dropped = own_names.isdisjoint(_names(item))
            if follows_dropped:
                continue
        elif not is_reply(item):
            follows_dropped = False
        elif follows_dropped:
            item = {key: value for key, value in item.items() if key != "id"}
        kept.append(item)
    return kept


def _names(item: Json) -> set[str]:
    """What an item is known by. Some clients send it back without its id."""
    return {text_at(item, "id"), text_at(item, "encrypted_content")} - {""}


def parsed(body: Json, format: FormatName) -> Message:
    role, parts = FORMATS[format].parse(body)
    return Message(0, "", role, format, body, 0, 0).with_parts(parts)


def _thoughts(message: Message) -> set[str]:
    """Every string in its reasoning."""
    blocks = [part.source or value_at(message.body, part.path) for part in message.parts if type(part) is Reasoning]
    return set(strings_in(blocks))
