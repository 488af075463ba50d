"""What a format must do, and the checks that all of them use."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

from msgspec import Struct

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.parts import Media, Opaque, Part, Result, Role
from turnkeep.core.values import Json, Path, own, spell, to_text

T = TypeVar("T")

_JSON_NAMES: dict[type, str] = {
    str: "a string",
    list: "a list",
    dict: "an object",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    type(None): "nothing",
}


class Piece(Struct, frozen=True):
    """One side's share of a message, repaired and ready to render. Results have the role `tool`.

    `body` and the parts' `source` are set only when they are in the format being rendered.
    """

    role: Role
    parts: tuple[Part, ...]
    body: Json | None = None
    intact: bool = False  # `body` says exactly what `parts` say


class Format(ABC):
    name: ClassVar[str]
    usable_id: ClassVar[re.Pattern[str]] = re.compile(r".+", re.DOTALL)
    itemised: ClassVar[bool] = False  # one reply is several messages
    user_first: ClassVar[bool] = False  # the first message after the system's must be the user's

    @abstractmethod
    def parse(self, body: Json) -> tuple[Role, tuple[Part, ...]]:
        """Raises InvalidArgument, naming the field, for anything that is not a message of this format."""

    @abstractmethod
    def render(self, pieces: Sequence[Piece]) -> list[Json]:
        """The messages for one Step or one lone message: replies, then results, then the user's words.

        A piece whose parts were all dropped is still passed, so that the format can see what was there.
        """

    def join(self, earlier: Json, later: Json) -> Json | None:
        """One message for two, if the provider would refuse them side by side."""
        return None

    def finish(self, messages: list[Json]) -> tuple[Any, list[Json]]:
        """Splits off the system text, for a provider that takes it apart from the messages."""
        return None, messages


def expect(value: Any, kind: type[T], path: Path) -> T:
    if not isinstance(value, kind):
        raise InvalidArgument(f"{spell(path)}: expected {_JSON_NAMES[kind]}, got {_JSON_NAMES[type(value)]}")
    return value


def optional_text(block: Json, key: str, path: Path = ()) -> str:
    value = block.get(key)
    return "" if value is None else expect(value, str, (*path, key))


def role_of(body: Json, roles: dict[str, Role]) -> Role:
    role = body.get("role")
    if not isinstance(role, str) or role not in roles:
        raise InvalidArgument(f"role: expected one of {', '.join(roles)}, got {role!r:.60}")
    return roles[role]


def mixed_up(path: Path, found: str, format: str) -> InvalidArgument:
    return InvalidArgument(f'{spell(path)}: {found} belongs to another format; pass format="{format}"')


def opaque(block: Json) -> Opaque:
    return Opaque(to_text(block), block)


def placeholder(part: Media | Opaque) -> str:
    """What a format that cannot carry `part` says instead."""
    if isinstance(part, Opaque):
        return part.text
    return f"[{part.kind} not shown{': ' + part.name[:100] if part.name else ''}]"


def result_text(result: Result) -> str:
    """A result for a format whose results are text alone."""
    return "\n".join(filter(None, [result.text, *map(placeholder, result.attachments)]))


def arguments_object(arguments: str) -> Json:
    """A call's arguments for a format that wants an object, whatever the model wrote."""
    try:
        value = own(json.loads(arguments or "{}"))
    except (ValueError, RecursionError):
        value = arguments
    return value if isinstance(value, dict) else {"input": value}
