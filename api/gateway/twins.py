"""Keeping one conversation's reasoning from another, when the two have traded sessions.

Conversations that have no names and have said the same so far cannot be told apart. But sameness leaves reasoning out,
so a session may hold what the model thought in the other one, about its system prompt or its tools' results. Such a
context keeps only the reasoning that the request has too. A call's id is unique, so a reply with calls is never
another conversation's.
"""

from turnkeep.core.formats import FORMATS, FormatName
from turnkeep.core.formats.base import text_at
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Reasoning
from turnkeep.core.values import Json
from turnkeep.gateway.prompt import Prompt, is_reply


def with_own_reasoning(context: list[Json], prompt: Prompt) -> list[Json]:
    format = prompt.protocol.format
    if format == "responses":
        return _with_own_items(context, {text_at(item, "id") for item in prompt.messages})
    own: set[str] | None = None  # it takes a pass over the whole request, which most contexts do not need
    kept = []
    for body in context:
        message = _parsed(body, format)
        if _thoughts(message) and not message.calls:
            if own is None:
                own = {text for sent in prompt.messages for text in _thoughts(_parsed(sent, format))}
            if not _thoughts(message) <= own:
                body = message.without_reasoning().body
        kept.append(body)
    return kept


def _with_own_items(context: list[Json], own_ids: set[str]) -> list[Json]:
    """The items that follow a dropped one lose their ids, which the provider would refuse without it."""
    kept = []
    follows_dropped = False
    for item in context:
        if item.get("type") == "reasoning":
            follows_dropped = text_at(item, "id") not in own_ids
            if follows_dropped:
                continue
        elif not is_reply(item):
            follows_dropped = False
        elif follows_dropped:
            item = {key: value for key, value in item.items() if key != "id"}
        kept.append(item)
    return kept


def _parsed(body: Json, format: FormatName) -> Message:
    role, parts = FORMATS[format].parse(body)
    return Message(0, "", role, format, body, 0, 0).with_parts(parts)


def _thoughts(message: Message) -> set[str]:
    return {part.text for part in message.parts if type(part) is Reasoning}
