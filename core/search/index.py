"""What search needs of a store: one index for each user, of passages and of how far each session has been read.

The index is derived. It may be removed at any time, and the next search makes it again. A store only keeps and finds:
it makes no terms and no vectors, and the order that it gives need only be roughly right, since `ranking` scores again.
tests/core/store/test_contract_search.py holds every store to this.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, Self

from msgspec import Struct

from turnkeep.core.errors import NotFound

FORMAT = 5  # of each store's tables, and of how text becomes passages and terms; an index with another is made again
MAX_PIECES = 1 << 16  # of one message, or memories of one archive
MAX_SESSIONS = 1 << 20

_LAST_PLACE = (1 << 26) - 1


class NoSuchUser(NotFound):
    """The user has no sessions, or was erased meanwhile."""


class Source(Struct, frozen=True, omit_defaults=True, array_like=True):
    """The message or the memory that a passage is part of."""

    message_id: str
    created_at: str
    role: str | None = None
    at: float = 0
    tool_result_id: str | None = None
    memory_type: str | None = None
    source_message_ids: tuple[str, ...] = ()
    pinned: bool = False
    speaker: str | None = None


class Passage(Struct, frozen=True):
    """What one hit can be: a piece of a message, or a memory."""

    place: int  # a message's seq, or the number of a memory's archive
    piece: int
    terms: str
    source: Source
    text: str


class Embedded(Struct, frozen=True):
    """What an embedding model has made of a passage. With an empty `sketch`, the passage is passed over for good."""

    id: int
    text: str  # that it was made from
    sketch: bytes  # similar texts differ in few of its bits; one model gives one length, a multiple of 8
    vector: bytes


class Hidden(NamedTuple):
    """A run of archives that a reset, or working memory being off, has taken out of the context."""

    first_archive: int
    last_archive: int
    first_seq: int
    last_seq: int


class Cursor(Struct, frozen=True, array_like=True, gc=False):
    """How far a session has been read."""

    number: int
    session_id: str
    name: str  # the store's own name for the session
    stamp: int = 0  # while the store still gives this one for the session, it has nothing new
    incarnation: str = ""
    seq: int = 0
    archived: int = 0
    carried: tuple[int, ...] = ()  # archived, and still live
    settled: int = 0  # memories have been read through this archive
    settled_at: float = 0
    messages: int = 0
    memories: int = 0
    recalls: tuple[str, ...] = ()  # ids of calls to the recall tools, whose results are yet to come
    archives: int = 0  # how many `hidden` speaks for
    hidden: tuple[Hidden, ...] = ()


class Span(NamedTuple):
    """A range of passage ids. An id's bits are: whether it is a memory, the session's number, place, piece."""

    first: int
    last: int

    @classmethod
    def of(cls, memory: bool, number: int | None = None, first: int = 0, last: int = _LAST_PLACE) -> Self:
        low, high = (0, MAX_SESSIONS - 1) if number is None else (number, number)
        return cls(passage_id(memory, low, first, 0), passage_id(memory, high, last, MAX_PIECES - 1))


def passage_id(memory: bool, number: int, place: int, piece: int) -> int:
    return memory << 62 | number << 42 | place << 16 | piece


def unpack(id: int) -> tuple[bool, int, int, int]:
    """The inverse of `passage_id`."""
    return bool(id >> 62), id >> 42 & MAX_SESSIONS - 1, id >> 16 & _LAST_PLACE, id & MAX_PIECES - 1


def in_session(id: int, number: int) -> int:
    """A passage's id, from that which it would have in session 0."""
    return id | passage_id(False, number, 0, 0)


class Peek(NamedTuple):
    """What an index has of those that were asked for, as of one moment."""

    cursors: dict[str, Cursor]
    texts: dict[int, tuple[Source, str]]


class Index(Protocol):
    """One transaction on a user's index."""

    @property
    def identity(self) -> int:
        """An index that was made again has another."""

    def cursors(self, only: str | None = None) -> dict[str, Cursor]:
        """By session id."""

    def cursor(self, session_id: str) -> Cursor | None: ...

    def session_id(self, id: int) -> str:
        """Of the session that a passage belongs to."""

    def new_number(self) -> int:
        """For a session that has none yet."""

    def save(self, cursor: Cursor) -> None: ...

    def drop(self, session_id: str) -> bool:
        """Removes its cursor and its passages, as `remove` does. Returns whether it has left traces for `purge`."""

    def purge(self) -> None:
        """Removes every trace of the sessions that were dropped. If there is any, it may cost the whole index."""

    def add(self, memory: bool, number: int, passages: Sequence[Passage]) -> None:
        """They come in order, after all that the session has."""

    def remove(self, span: Span) -> int:
        """Returns how many passages went. No byte of them or of their vectors stays, and it costs what it removes."""

    def count(self, term: str, span: Span, at_most: int = -1) -> int:
        """How many passages have the term. Where that is many hundreds, an estimate will do."""

    def counts(self, terms: Sequence[str], span: Span, at_most: int = -1) -> list[int]:
        """The same for each of several."""

    def best(
        self, groups: Iterable[Iterable[str]], span: Span, left_out: Sequence[Span], among: int, limit: int
    ) -> list[int]:
        """By BM25 or its like, the best passage of each of `limit` messages, or memories, with a term of every group.

        Only the newest `among` passages that match are ranked.
        """

    def terms(self, ids: Iterable[int]) -> dict[int, str]:
        """Of those passages that exist."""

    def texts(self, ids: Iterable[int]) -> dict[int, tuple[Source, str]]:
        """Of those passages that exist."""

    def passages(self, span: Span) -> list[tuple[int, Source, str]]: ...

    def last(self, span: Span) -> int | None: ...

    def unembedded(self, model: str, limit: int) -> dict[int, str]:
        """The texts of some passages that `model` has not embedded, by id."""

    def embed(self, model: str, embedded: Sequence[Embedded]) -> None:
        """Takes the answer to `unembedded`, but not for a passage that is gone, or has another text by now.

        A passage has one vector, so another model's may be dropped.
        """

    def nearest(self, model: str, sketch: bytes, span: Span, left_out: Sequence[Span], limit: int) -> dict[int, bytes]:
        """The vectors of the `limit` passages whose sketches differ from this one in the fewest bits, by id."""


class SearchIndex(Protocol):
    """One user's index, and what the store can say cheaply about which of their sessions it is behind on."""

    def exists(self) -> bool: ...

    def open(self) -> AbstractContextManager[Index]:
        """Makes it if need be. Raises NoSuchUser, or Damaged once it has removed an index that cannot be read."""

    def peek(self, wanted: Mapping[str, Collection[int]]) -> Peek:
        """The cursors of these sessions, and some passages of each, whose ids are given with a session number of 0."""

    def remove(self) -> None:
        """Needs no free space."""

    def new_cursor(self, session_id: str) -> Cursor: ...

    def stale(self, cursors: dict[str, Cursor], session_id: str | None = None) -> list[str]:
        """The sessions that may have changed since their cursors were saved, or have none, without opening any."""

    def stamp(self, cursor: Cursor, last_message_at: float) -> int:
        """What a cursor that has reached the head should keep for `stale`. 0 says that it must always be looked at."""
