"""How many tokens a whole request has. A session cannot say, since it has summarised some and stored others aside.

Clients resend all that they have, so each message's count is remembered under a hash of its bytes. So is that of each
whole run of messages, which spares a long history a look-up for every one. No text is kept.
"""

from collections.abc import Callable, Iterable

from turnkeep.core.formats.base import text_at
from turnkeep.core.keys import UserKey
from turnkeep.core.messages.drafts import drafts_of
from turnkeep.core.messages.parts import message_tokens
from turnkeep.core.values import Json, encode
from turnkeep.gateway.prompt import Prompt

_MOST_COUNTS = 200_000  # that are remembered, in about 20 MB
_RUN = 32  # messages

StoredFrom = Callable[[int], Iterable[Json]]  # the stored items, from a position in the request on


class Sizes:
    """Threads may share it."""

    def __init__(self) -> None:
        self._tokens: dict[int, int] = {}

    def of(self, owner: UserKey, prompt: Prompt, enough: int, stored_from: StoredFrom | None = None) -> int:
        """In turnkeep's tokens. It may stop counting once it is past `enough`.

        An `item_reference` counts as the item that it names, if `stored_from` has that.
        """
        if len(self._tokens) > _MOST_COUNTS:
            self._tokens = {}
        known = self._tokens
        format = prompt.protocol.format
        salt = hash((owner, format))  # or how long a request takes would tell what others have sent
        messages = [*prompt.messages, *prompt.note]
        items: dict[str, Json] = {}

        def count(position: int) -> int | None:
            """None for a reference that cannot be followed now."""
            message = messages[position]
            key = hash(encode(message)) ^ salt
            if key not in known:
                if format == "responses" and is_reference(message):
                    if stored_from is None:
                        return None
                    if not items:
                        items.update((text_at(item, "id"), item) for item in stored_from(position))
                    message = items.get(message["id"], message)
                known[key] = tokens_of(message, format)
            return known[key]

        total = prompt.standing_tokens
        for start in range(0, len(messages), _RUN):
            run = messages[start : start + _RUN]
            key = hash(encode(run)) ^ salt
            tokens = known.get(key)
            if tokens is None:
                counts = [count(position) for position in range(start, start + len(run))]
                tokens = sum(filter(None, counts))
                if len(run) == _RUN and None not in counts:
                    known[key] = tokens
            total += tokens
            if total > enough:
                break
        return total


def tokens_of(message: Json, format: str) -> int:
    [draft] = drafts_of([message], format)
    return message_tokens(draft.parts)


def is_reference(item: Json) -> bool:
    return bool(text_at(item, "id")) and (item.get("type") == "item_reference" or len(item) == 1)
