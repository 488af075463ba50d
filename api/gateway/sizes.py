"""How many tokens a whole request has. A session cannot say, since it has summarised some and stored others aside.

Clients resend all that they have, so each message's count is remembered under a hash of its bytes. No text is kept.
"""

from collections.abc import Callable, Iterable

import msgspec

from turnkeep.core.formats.base import text_at
from turnkeep.core.keys import UserKey
from turnkeep.core.messages.drafts import drafts_of
from turnkeep.core.messages.parts import message_tokens
from turnkeep.core.values import Json, encode
from turnkeep.gateway.prompt import Prompt

_MOST_MESSAGES = 200_000  # that are remembered, in about 20 MB
_AT_ONCE = 128

_encoder = msgspec.json.Encoder()

StoredFrom = Callable[[int], Iterable[Json]]  # the stored items, from a position in the request on


class Sizes:
    """Threads may share it."""

    def __init__(self) -> None:
        self._tokens: dict[int, int] = {}

    def of(self, owner: UserKey, prompt: Prompt, enough: int, stored_from: StoredFrom | None = None) -> int:
        """In turnkeep's tokens. It may stop counting once it is past `enough`.

        An `item_reference` counts as the item that it names, if `stored_from` has that.
        """
        if len(self._tokens) > _MOST_MESSAGES:
            self._tokens = {}
        format = prompt.protocol.format
        salt = hash((owner, format))  # or how long a request takes would tell what others have sent
        total = prompt.standing_tokens
        known = self._tokens
        items: dict[str, Json] | None = None
        messages = [*prompt.messages, *prompt.note]
        for start in range(0, len(messages), _AT_ONCE):
            keys = [hash(line) ^ salt for line in _lines(messages[start : start + _AT_ONCE])]
            for position, key in enumerate(keys, start):
                if key in known:
                    continue
                message = messages[position]
                if format == "responses" and is_reference(message):
                    if stored_from is None:
                        continue
                    if items is None:
                        items = {text_at(item, "id"): item for item in stored_from(position)}
                    message = items.get(message["id"], message)
                known[key] = tokens_of(message, format)
            total += sum(filter(None, map(known.get, keys)))
            if total > enough:
                break
        return total


def _lines(messages: list[Json]) -> list[bytes]:
    """The JSON of each."""
    try:
        return list(map(_encoder.encode, messages))
    except UnicodeEncodeError:
        return list(map(encode, messages))


def tokens_of(message: Json, format: str) -> int:
    [draft] = drafts_of([message], format)
    return message_tokens(draft.parts)


def is_reference(item: Json) -> bool:
    return bool(text_at(item, "id")) and (item.get("type") == "item_reference" or len(item) == 1)
