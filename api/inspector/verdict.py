"""What `--explain` says of a search hit."""

import string

from turnkeep.core.keys import SessionKey
from turnkeep.core.messages.message import Message
from turnkeep.core.operations.placement import Placement
from turnkeep.core.operations.stored_messages import LocateMessage
from turnkeep.core.values import Json
from turnkeep.engine import Engine
from turnkeep.maintenance.explain import MAX_TEXT_CHARS, MEANINGS, explanation, match_in, pattern_of

_MAX_WORDS = 32


def verdict(engine: Engine, key: SessionKey, placement: Placement, query: str, seq: int) -> Json | None:
    """None if the message has none of the query's words as they were typed, or came after this context."""
    located = engine.ask(key, LocateMessage(seq))
    sought = sought_in(located.whole, query) if located else None
    if sought is None:
        return None
    text, spelling = sought
    found = explanation(engine, key, text, placement, [seq], occurrences=1)
    if not found.places:
        return None
    [place] = found.places
    return {
        "in_context": found.in_context,
        "lines": [*found.verdict(), f"Message {seq:,} is {MEANINGS[place.state]}."],
        "state": place.state,
        "match": spelling,
        "output": place.tool_result_id,
        "offset": place.offset,
    }


def sought_in(message: Message, query: str) -> tuple[str, str] | None:
    """The query or else its longest word that the message holds, and how the message spells that."""
    query = query.strip()[:MAX_TEXT_CHARS]
    words = [word.strip(string.punctuation) for word in query.split()[:_MAX_WORDS]]
    for text in (query, *sorted(words, key=len, reverse=True)):
        match = match_in(message, pattern_of(text)) if text else None
        if match:
            return text, match[0]
    return None
