"""Keeping redacted texts out of the requests that no session fits.

The client still has such a text, and sends it with its history for more than a reply: to have the tokens counted, for
example. That request is not stored, but it gets the masks of the session that it would have gone to. One that holds no
redacted text stays as it is, byte for byte.

Redactions are in the store. For when that is down, each process remembers those that it has met.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from turnkeep.core.errors import InvalidArgument, TurnkeepError
from turnkeep.core.formats import FormatName
from turnkeep.core.keys import UserKey
from turnkeep.core.redaction.fingerprints import Recogniser, signed_texts
from turnkeep.core.store.records import Redaction
from turnkeep.core.values import Json, decode, encode
from turnkeep.gateway.matching import opening_of
from turnkeep.gateway.names import Name
from turnkeep.gateway.origins import Origins
from turnkeep.gateway.prompt import Prompt
from turnkeep.gateway.protocols import Protocol
from turnkeep.gateway.twins import parsed, with_own_items
from turnkeep.server.limits import JsonMeter

_MESSAGE_FIELDS = ("messages", "input", "items")
_MOST_REMEMBERED = 10_000  # sessions


class Masks:
    """Threads may share it."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._met: dict[tuple[UserKey, str], dict[str, Redaction]] = {}  # by `_key`, and then by salt

    def remember(self, owner: UserKey, name: Name | None, prompt: Prompt | None, found: Sequence[Redaction]) -> None:
        if not found:
            return
        if len(self._met) >= _MOST_REMEMBERED:
            self._met = {}
        key = _key(owner, name, prompt)
        self._met[key] = self._met.get(key, {}) | {one.salt: replace(one, sieves=()) for one in found}

    def remembered(self, owner: UserKey, name: Name | None, prompt: Prompt | None) -> list[Redaction]:
        return list(self._met.get(_key(owner, name, prompt), {}).values())

    def passed_on(self, owner: UserKey, name: Name | None, protocol: Protocol, data: bytes, *, look: bool) -> bytes:
        """The body to send in place of `data`. `look` says whether to ask the store."""
        JsonMeter().feed(data)
        try:
            body = decode(data)
        except ValueError:  # the provider will say so
            return data
        prompt = _prompt_in(protocol, body)
        redactions = self._redactions(owner, name, prompt) if look else self.remembered(owner, name, prompt)
        if not redactions:
            return data
        masked = _masked(body, Recogniser(redactions), protocol.format)
        return data if masked == body else encode(masked)

    def _redactions(self, owner: UserKey, name: Name | None, prompt: Prompt | None) -> Sequence[Redaction]:
        try:
            found = self._origins.redactions_for(owner, name, prompt)
        except TurnkeepError:
            return self.remembered(owner, name, prompt)
        self.remember(owner, name, prompt, found)
        return found


def _key(owner: UserKey, name: Name | None, prompt: Prompt | None) -> tuple[UserKey, str]:
    """What a conversation is known by without the store: its name, or else how it opens."""
    if name:
        return owner, name.session_id
    if prompt:
        with suppress(InvalidArgument):
            return owner, opening_of(prompt)
    return owner, ""


def _prompt_in(protocol: Protocol, body: Any) -> Prompt | None:
    if isinstance(body, dict):
        with suppress(InvalidArgument):
            return Prompt.of(protocol, body)
    return None


def _masked(value: Any, recogniser: Recogniser, format: FormatName) -> Any:
    """Messages are found at any depth, since a batch holds whole requests."""
    if isinstance(value, list):
        return [_masked(item, recogniser, format) for item in value]
    if not isinstance(value, dict):
        return value
    masked = {}
    for field, inner in value.items():
        if field not in _MESSAGE_FIELDS:
            masked[field] = _masked(inner, recogniser, format)
        elif isinstance(inner, list) and all(isinstance(message, dict) for message in inner):
            masked[field] = _masked_messages(inner, recogniser, format)
        else:
            masked[field] = recogniser.data(inner)
    return masked


def _masked_messages(messages: list[Json], recogniser: Recogniser, format: FormatName) -> list[Json]:
    """As in a session, sealed reasoning goes from the first changed message on. It is void, and may hide the text."""
    masked = [recogniser.body(message) for message in messages]
    start = next((at for at, message in enumerate(messages) if message != masked[at]), len(messages))
    if format == "responses":
        return masked[:start] + with_own_items(masked[start:], set())
    unsealed = (_unsealed(message, format) for message in masked[start:])
    return masked[:start] + [message for message in unsealed if message]


def _unsealed(body: Json, format: FormatName) -> Json:
    with suppress(InvalidArgument):
        message = parsed(body, format)
        if signed_texts(message.parts):
            return message.without_reasoning().body
    return body
