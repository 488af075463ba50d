"""What a format must do, and the helpers that all of them use."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.messages.parts import Call, Extra, Media, Opaque, Part, Result, Role, Text
from turnkeep.core.values import MAX_DEPTH, Json, Path, own, spell, to_text, value_at

T = TypeVar("T")

BLANK = "(empty)"
NAMELESS = "unnamed"  # providers refuse a call without a name

JSON_NAMES: dict[type, str] = {
    str: "a string",
    list: "a list",
    dict: "an object",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    type(None): "nothing",
}

# The name of the format that each telltale block type belongs to. Every Format adds its `own_blocks`.
OWNERS: dict[str, str] = {}

_THOUGHT = re.compile(r"(?:\s*+<(think|thinking)>.*?(?:</\1>\s*|\Z))+", re.DOTALL)  # unclosed if it was cut off

_FREE_EXTRA_CHARS = 48  # a message's own charge covers about this much
# The fields that hold blocks, or objects with fields of their own.
_HOLDERS = frozenset(
    {"content", "parts", "output", "tool_calls", "function", "custom", "audio", "provider_specific_fields"}
)

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


class Piece(Struct, frozen=True):
    """One side's share of a message, repaired and ready to render. Results have the role `tool`.

    `body` and the parts' `source` are set only when they are in the format being rendered.
    """

    role: Role
    parts: tuple[Part, ...]
    body: Json | None = None
    intact: bool = False  # `body` says exactly what `parts` say
    repeated: bool = False  # an earlier message had the same `item_id`


class Link(NamedTuple):
    """How a block is tied to hosted calls, by their ids: it starts one, is the result of one, or was made by one."""

    starts: str = ""
    ends: str = ""
    caller: str = ""


class Format(ABC):
    """One provider's way of writing messages: how to parse them into parts, and how to render parts as them.

    No format knows another's messages, since every conversion goes through parts. A subclass sets `name`, `title`,
    `known_fields` and `calls_field`, and defines `read` and `render`. The rest have defaults, which it overrides where
    its provider has a rule of its own. Stored messages name their format, so a name is for good.
    """

    name: ClassVar[str]  # what a host passes as `format`
    title: ClassVar[str]  # what its messages are called, for a person
    # Its contexts go straight to a model, so they are repaired and hold the overview as a message.
    # Otherwise they show messages as they are stored, with turnkeep's own fields.
    for_provider: ClassVar[bool] = True
    own_blocks: ClassVar[tuple[str, ...]] = ()  # block types that give it away when a host names another format
    calls_field: ClassVar[str]  # the list, in an assistant's message, that holds its calls
    usable_id: ClassVar[re.Pattern[str]] = re.compile(r".+", re.DOTALL)  # the call ids that the provider takes
    longest_name: ClassVar[int] = 128  # of a tool, in a call
    itemised: ClassVar[bool] = False  # one reply is several messages
    signs_reasoning: ClassVar[bool] = False  # any reply may hold reasoning that is bound to its context
    user_first: ClassVar[bool] = False  # the first message after the system's must be the user's
    bridges: ClassVar[bool] = False  # the user may not speak straight after a result: see `bridge`
    system_apart: ClassVar[bool] = False  # the leading system messages are a field of the request
    signature_field: ClassVar[str] = "thought_signature"  # where litellm looks for Gemini's signature of a call

    # The fields that the parts account for, or that no model reads, by the type of a block or the name of its holder.
    # A block of any other type is counted whole.
    known_fields: ClassVar[dict[str, frozenset[str]]]
    # The fields that a request may hold, by the same keys. A block of any other type is sent whole, but for `unsent`.
    sent_fields: ClassVar[dict[str, frozenset[str]]] = {}
    unsent: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        OWNERS.update(dict.fromkeys(cls.own_blocks, cls.name))

    def parse(self, body: Json) -> tuple[Role, tuple[Part, ...]]:
        """A message's role and parts. Unknown fields of any size worth counting become a last, Extra part.

        Raises InvalidArgument, naming the field, for anything that is not a message of this format.
        """
        role, parts = self.read(body)
        if role == "assistant":
            for part in parts:
                if type(part) is Text and "<think" in part.text:
                    parts = tuple(map(_with_thought_apart, parts))
                    break
        if len(body) == 2 and type(body.get("content")) is str:
            return role, parts
        paths: list[Path] = []
        kind = body.get("type") if self.itemised else None
        self._find_unknown(body, kind or "message", (), paths)
        if paths:
            words, *blobs = opaque({"": [{str(path[-1]): value_at(body, path)} for path in paths]})
            if blobs or len(placeholder(words)) > _FREE_EXTRA_CHARS:
                return role, (*parts, Extra(placeholder(words), tuple(paths), len(blobs)))
        return role, parts

    def _find_unknown(self, holder: Json, kind: Any, path: Path, found: list[Path]) -> None:
        """Adds to `found` the path of each field in `holder`, at any depth, that `known_fields` lacks."""
        known = self.known_fields.get(kind) if type(kind) is str else None
        if known is None:
            return
        for key, value in holder.items():
            if key not in known:
                if value and self._is_sent(kind, key):
                    found.append((*path, key))
            elif type(value) is str or key not in _HOLDERS:
                continue
            elif type(value) is dict:
                self._find_unknown(value, key, (*path, key), found)
            elif type(value) is list:
                for index, block in enumerate(value):
                    if type(block) is dict:
                        inner = key if key == "tool_calls" else block.get("type") or "text"
                        self._find_unknown(block, inner, (*path, key, index), found)

    def _is_sent(self, kind: str, key: str) -> bool:
        if kind in self.sent_fields:
            return key in self.sent_fields[kind]
        return key not in self.unsent

    def sendable(self, body: Json) -> Json:
        """A rendered message with only the fields that a request may hold. Providers refuse any other."""
        if len(body) == 2 and type(body.get("content")) is str:
            return body
        kind = body.get("type") if self.itemised else None
        return self._with_sent_fields(body, kind or "message")

    def _with_sent_fields(self, holder: Json, kind: str) -> Json:
        sent = {key: value for key, value in holder.items() if self._is_sent(kind, key)}
        if kind not in self.sent_fields:
            return sent
        for key in _HOLDERS.intersection(sent):
            value = sent[key]
            if type(value) is dict:
                sent[key] = self._with_sent_fields(value, key)
            elif type(value) is list:
                sent[key] = [self._sent_block(block, key) for block in value]
        return sent

    def _sent_block(self, block: Any, held_in: str) -> Any:
        if type(block) is not dict:
            return block
        return self._with_sent_fields(block, held_in if held_in == "tool_calls" else str(block.get("type")))

    def take_fields(self, body: Json, given: Json) -> tuple[Json, Json]:
        """Splits an appended message into the body to store and turnkeep's own fields, such as `pinned`.

        `given` are the fields that the host passed beside the message, and they win. Either argument may be changed.
        """
        if len(body) > 2:
            if body.get("pinned") is not None:
                given.setdefault("pinned", body["pinned"])
            if isinstance(body.get("created_at"), str):
                given.setdefault("created_at", body["created_at"])
        return body, given

    @abstractmethod
    def read(self, body: Json) -> tuple[Role, tuple[Part, ...]]:
        """The share of `parse` that is this format's own."""

    @abstractmethod
    def render(self, pieces: Sequence[Piece]) -> list[Json]:
        """The messages for one Step or one lone message: replies, then results, then the user's words.

        A piece whose parts were all dropped is still passed, so that the format can see what was there.
        """

    def convert(self, pieces: Sequence[Piece]) -> list[Json]:
        """Like `render`, for messages that `finish` will not see."""
        return self.render(pieces)

    def join(self, earlier: Json, later: Json) -> Json | None:
        """One message for two, if the provider would refuse them side by side."""
        return None

    def merge(self, earlier: Json, later: Json) -> Json | None:
        """One message for two of the same speaker that only turnkeep has put side by side, so that roles alternate."""
        return None

    def bridge(self, before: Sequence[Json], later: Json) -> Json | None:
        """A reply to stand between the last result and the user's words, where only turnkeep has made those meet."""
        return None

    def link(self, block: Json) -> Link:
        """How the source of a part is tied to tools that the provider runs itself."""
        return Link()

    def runs_on(self, part: Call | Result) -> bool:
        """Whether the provider lets the conversation go on after this part, and takes the call's result later."""
        return False

    def is_setting(self, body: Json) -> bool:
        """Whether a message with no parts is still to be sent, because it changes a setting of the request."""
        return False

    def finish(self, messages: list[Json], tools: Sequence[Any] = ()) -> tuple[Any, list[Json]]:
        """Makes rendered messages a request's. Splits off the system text, for a provider that takes it apart."""
        return None, messages

    def with_cache_breakpoints(self, system: Any, messages: list[Json], tools: Sequence[Any]) -> tuple[Any, list[Json]]:
        """What `finish` returned, marked for a provider that caches a prompt only where it is told to."""
        raise InvalidArgument('cache_breakpoints: only format="anthropic" has them')

    def tool_schema(self, name: str, description: str | None, parameters: Json) -> Json:
        """A tool as a request declares it. The default is OpenAI chat's shape."""
        return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}

    def message_with_call(self, call: Json) -> Json:
        """An assistant's message that holds only `call`, so that a lone call can be parsed."""
        if "role" in call:
            raise InvalidArgument("call: expected one call, got a whole message; pass each of its calls in turn")
        return {"role": "assistant", self.calls_field: [call]}

    def revises(self, earlier: Json, later: Json) -> bool:
        """Whether `finish` may treat a message differently now that this one follows it."""
        return False

    def opens(self, first: Json) -> bool:
        """Whether a request may hold this message before any of the user's."""
        return not self.user_first or first.get("role") == "user"

    def item_id(self, body: Json) -> str | None:
        """The provider's own id for a message, if it refuses to see one twice."""
        return None

    def unlinked(self, body: Json) -> Json:
        """A message of a reply whose reasoning is gone, without what tied it to that."""
        return body

    def same_reply(self, earlier: Json, later: Json) -> bool:
        """Whether two assistant messages show, by themselves, that they are one reply."""
        return False


def field_sets(common: str, **kinds: str) -> dict[str, frozenset[str]]:
    """A value for `known_fields`, from names separated by spaces. Every kind also has the `common` ones."""
    return {kind: frozenset(f"{common} {names}".split()) for kind, names in kinds.items()}


def joined_content(first: Any, second: Any, text_type: str) -> Any:
    """The content of two messages as that of one. It is a string if both are: some chat templates take nothing else."""
    if not isinstance(first, list) and not isinstance(second, list):
        return "\n\n".join(filter(None, (first, second))) or None
    blocks: list[Json] = []
    for content in filter(None, (first, second)):
        blocks += [{"type": text_type, "text": content}] if isinstance(content, str) else content
    return blocks


def text_at(holder: Any, key: str) -> str:
    """The string under `key`, or an empty one for anything else."""
    value = holder.get(key) if isinstance(holder, dict) else None
    return value if isinstance(value, str) else ""


def _with_thought_apart(part: Part) -> Part:
    if type(part) is Text:
        thought = _THOUGHT.match(part.text)
        if thought:
            return Text(part.text[thought.end() :], part.source, thought[0])
    return part


def expect(value: Any, kind: type[T], path: Path) -> T:
    """`value`, if it is of this JSON type. Otherwise InvalidArgument, which names `path`."""
    if not isinstance(value, kind):
        raise InvalidArgument(f"{spell(path)}: expected {JSON_NAMES[kind]}, got {JSON_NAMES[type(value)]}")
    return value


def opaque(block: Json) -> tuple[Opaque | Media, ...]:
    """A block as text. Encoded data in it is left out, and charged for by a Media that renders as nothing."""
    blobs: list[Media] = []

    def readable(value: Any) -> Any:
        if isinstance(value, list):
            return [readable(item) for item in value]
        if not isinstance(value, dict):
            return value
        encoded = [key for key, item in value.items() if isinstance(item, str) and _is_encoded(value, key)]
        blobs.extend(Media("file", source={}) for _ in encoded)
        return {key: "…" if key in encoded else readable(item) for key, item in value.items()}

    text = to_text(readable(block))
    return (Opaque(text, block), *blobs)


def _is_encoded(holder: Json, key: str) -> bool:
    if key in ("data", "blob"):
        return holder.get("type") == "base64" or "mimeType" in holder or "mime_type" in holder
    return key in ("encrypted_content", "base64") or (
        holder[key].startswith("data:") and ";base64," in holder[key][:200]
    )


def placeholder(part: Media | Opaque | Text) -> str:
    """What a format that cannot carry `part` says instead."""
    if not isinstance(part, Media):
        return part.text
    return f"[{part.kind} not shown{': ' + part.name[:100] if part.name else ''}]"


def is_shown(part: Part) -> bool:
    """Whether a part is rendered. Those that only carry a charge in tokens are not."""
    return not (type(part) is Extra or (type(part) is Media and part.source == {}))


def result_text(result: Result) -> str:
    """A result for a format whose results are text alone."""
    return "\n".join(filter(None, [result.text, *map(placeholder, filter(is_shown, result.attachments))]))


def object_text(arguments: str) -> str:
    """A call's arguments as the text of a JSON object, whatever the model wrote, so that one count fits all formats."""
    if _as_object(arguments) is not None:
        return arguments
    return to_text({"input": arguments}) if arguments else "{}"


def arguments_object(arguments: str) -> Json:
    """A call's arguments as an object. Text that is not a JSON object goes under `input`."""
    value = _as_object(arguments or "{}")
    return {"input": arguments} if value is None else value


def _as_object(text: str) -> Json | None:
    try:
        if text.count("[") + text.count("{") < MAX_DEPTH and "\\u" not in text:  # the usual case, and the quick one
            return _decode_object(text)
        value = own(json.loads(text))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def free_text(arguments: str) -> str:
    """The input of a tool that takes text rather than JSON."""
    text = arguments_object(arguments).get("input")
    return text if isinstance(text, str) else arguments
