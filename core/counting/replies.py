"""A provider's whole reply, as against the messages in it."""

from typing import Any

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats.base import expect
from turnkeep.core.values import Json


def messages_in(reply: Json, format: str) -> list[Any] | None:
    """The message of a ChatCompletion's first choice, or the items of a Response. None if `reply` is neither."""
    if "role" in reply or "type" in reply:
        return None
    if "choices" in reply:
        _expect_format("a ChatCompletion", "openai", format)
        choices = expect(reply["choices"], list, ("choices",))
        if not choices:
            raise InvalidArgument("choices: this reply has none, so there is no message to store")
        first = expect(choices[0], dict, ("choices", 0))
        return [expect(first.get("message"), dict, ("choices", 0, "message"))]
    if "output" in reply:
        _expect_format("a Response", "responses", format)
        return expect(reply["output"], list, ("output",))
    return None


def _expect_format(what: str, wanted: str, format: str) -> None:
    if format != wanted:
        raise InvalidArgument(f'{what} belongs to another format; pass format="{wanted}"')
