"""A stored message: the body as the host sent it, and what turnkeep knows about it."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, Generic, Literal, TypeVar

from msgspec import structs

from turnkeep.core.formats import FORMATS, FormatName
from turnkeep.core.messages.parts import (
    Call,
    Extra,
    Part,
    Reasoning,
    Result,
    Role,
    Text,
    message_tokens,
    with_hidden_tokens,
)
from turnkeep.core.persistent import Persistent
from turnkeep.core.values import Json, encode, removed

MessageKind = Literal["user_query", "assistant_step", "tool_transport", "checkpoint"]

# The most that a page of messages, or an archive, holds. Only a single message, or a single unit, may be larger.
PAGE_BYTES = 16 * 2**20

T = TypeVar("T")


class computed_once(Generic[T]):
    """A property that is computed once for each instance.

    It replaces `functools.cached_property`, which in Python 3.11 takes one lock for all instances. A forked child may
    find that lock held.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type) -> T:
        if instance is None:
            raise AttributeError(self._compute.__name__)
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value


class StoredOutput(Persistent, frozen=True):
    """A message's reference to a tool output that was stored aside, because it was too long to keep inline."""

    id: str
    result: int  # which of the message's results
    lengths: tuple[int, ...]  # of the strings that the output was joined from
    values: tuple[str, ...] = ()  # what the ledger found in the whole output
    at_commit: bool = False  # stored aside by a commit, so earlier contexts showed it whole
    rows: tuple[str, ...] = ()  # the records in the whole output, as lines of the ledger

    @property
    def chars(self) -> int:
        return sum(self.lengths) + len(self.lengths) - 1


class Message(Persistent, frozen=True, dict=True):
    """One message of a session, as it is stored. Its fields are one line of a log.

    `body` is the message in the host's `format`. Nobody changes it: hosts get copies.
    """

    seq: int  # its place in the session, from 1
    id: str
    role: Role
    format: FormatName
    body: Json
    tokens: int
    at: float  # when turnkeep took it
    created_at: str | None = None  # when the host says that it was written
    pinned: bool = False
    message_kind: MessageKind | None = None
    turn_id: str | None = None
    source_message_ids: tuple[str, ...] | None = None
    peer_id: str | None = None
    digest: str | None = None  # of what the host sent, when it also chose the id
    stored: tuple[StoredOutput, ...] = ()  # its tool outputs that were stored aside; `body` has their previews
    prefix: str | None = None  # names the context that signed reasoning was made in
    answered: str | None = None  # the receipt of the context that it is the reply to
    recalled: tuple[tuple[Any, ...], ...] = ()  # of a query's first reply: the fields of each Excerpt chosen for it
    pin_name: str | None = None  # see `pins`: no overview, memory or recall may be made of a message that has one
    pin_continues: bool = False  # it shares its name with the message before it, and does not replace that
    meets: tuple[str, ...] = ()  # ids of those that a removal has put straight before it; "" is the session's start
    batch: tuple[int, int] | None = None  # its index in the batch that it was appended in, and that batch's size
    serial: int = 0  # what branches know it by, once one has needed that
    usage: dict[str, int] | None = None  # of the reply that it ends: see `core.operations.counting`
    hidden_tokens: int = 0  # of `tokens`, those of reasoning that the provider counts and does not show
    lapsing_tokens: int = 0  # of `tokens`, those of reasoning that the provider counts only until the Turn is over
    shortened: bool = False  # never on disk: a context's own version, whose parts say less than its body

    @computed_once
    def parts(self) -> tuple[Part, ...]:
        """What the body holds, in terms that are the same for every format."""
        parts = FORMATS[self.format].parse(self.body)[1] if self.body else ()
        return with_hidden_tokens(parts, self.hidden_tokens) if self.hidden_tokens else parts

    @computed_once
    def size(self) -> int:
        """About how many bytes it takes: its body as JSON, unless a store has set this from the line that it read."""
        return len(encode(self.body))

    @property
    def calls(self) -> list[Call]:
        return [part for part in self.parts if type(part) is Call]

    @property
    def results(self) -> list[Result]:
        return [part for part in self.parts if type(part) is Result]

    @property
    def text(self) -> str:
        """The words of its author, without reasoning or tool traffic."""
        return "\n".join(part.text for part in self.parts if type(part) is Text)

    @property
    def kind(self) -> MessageKind | None:
        """Its place in a Turn, as the host gave it or else inferred. A system message has none."""
        return self.message_kind or infer_kind(self.role, self.parts)

    @property
    def timestamp(self) -> str:
        return self.created_at or iso_time(self.at)

    def with_parts(self, parts: tuple[Part, ...]) -> "Message":
        """Sets `parts` on a message that was just made, to save parsing its body again, and returns it."""
        self.__dict__["parts"] = parts
        return self

    def without_reasoning(self) -> "Message":
        """The message less the model's reasoning. If it was nothing else, it keeps its place with an empty body."""
        paths = [part.path for part in self.parts if type(part) is Reasoning]
        if not paths:
            return self
        body = self.body
        for path in reversed(paths):
            body = removed(body, path) if path else {}
        return structs.replace(self, body=body)

    def without_extras(self) -> "Message":
        """A shortened version for a context, without the unknown fields that were counted."""
        extra = self.parts[-1] if self.parts else None
        if type(extra) is not Extra:
            return self
        body = self.body
        for path in extra.paths:
            body = removed(body, path)
        parts = FORMATS[self.format].parse(body)[1]
        return structs.replace(self, body=body, tokens=message_tokens(parts), shortened=True).with_parts(parts)


def infer_kind(role: Role, parts: tuple[Part, ...]) -> MessageKind | None:
    """A message's kind, where the host gave none. A user message that only carries results is no query."""
    if role == "user":
        if not parts or (len(parts) == 1 and type(parts[0]) is Text):
            return "user_query"
        if any(type(part) is Result for part in parts) and not any(map(_says_something, parts)):
            return "tool_transport"
        return "user_query"
    if role == "assistant":
        return "assistant_step"
    return "tool_transport" if role == "tool" else None


def _says_something(part: Part) -> bool:
    if type(part) is Text:
        return bool(part.text.strip())
    return type(part) not in (Call, Result, Extra)


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
