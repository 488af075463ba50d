"""The records that cross the store's interface, besides messages and those of `core.archive`."""

from typing import Any, Literal

from msgspec import Struct

from turnkeep.core.archive.coverage import GapFields
from turnkeep.core.clock import Clock
from turnkeep.core.counting.scale import Scale
from turnkeep.core.keys import SessionKey
from turnkeep.core.messages.message import Message
from turnkeep.core.persistent import Persistent
from turnkeep.core.policies import SessionConfig

LOST = "lost"  # the incarnation of a session whose own meta cannot be read

HintKind = Literal["work", "idle", "sieve"]


class Departure(Struct, frozen=True):
    """Says that two incarnations of a session agree through `seq`, so what was derived from that much still holds."""

    old: str
    new: str
    seq: int


class Branch(Persistent, frozen=True):
    """Another way in which a session once went on after `seq`. See `core.sync.branches`."""

    id: str
    seq: int
    runs: tuple[tuple[int, int], ...]  # the serials of its messages, as the first and last of each run
    at: float  # when it was set aside


class Redaction(Persistent, frozen=True):
    """What a redacted text is known again by. See `core.redaction.fingerprints`."""

    salt: str
    hashes: tuple[str, ...]
    places: tuple[tuple[int, int, int, int], ...]  # a string's length, the text's start and end, and a shape
    sieves: tuple[tuple[int, int, int], ...] = ()  # of each form of the text: its length, kinds of character, a byte
    sieves_until: float = 0  # when they expire


class Excerpt(Struct, frozen=True, array_like=True, omit_defaults=True):
    """Points at a part of a passage in the search index."""

    place: int
    piece: int = 0
    start: int = 0
    end: int = 0  # 0: the passage's
    is_memory: bool = False
    session_id: str = ""  # if it is another session's,
    incarnation: str = ""  # and what that one's was
    corrections: tuple[int, ...] = ()  # the positions of earlier excerpts of its Recall, without which it is not shown


class Recall(Persistent, frozen=True):
    """What was chosen for the query with this seq, the best first. See `core.context.recall`."""

    query: int
    incarnation: str
    scope: str
    excerpts: tuple[Excerpt, ...] = ()
    run: int = 0  # rises whenever recalls that may still be shown are dropped
    owed: int = 0  # tokens that it and earlier ones have taken beyond their ration

    def __hash__(self) -> int:
        return hash((self.query, self.incarnation))


class SessionMeta(Persistent, frozen=True):
    """What is stored about a session as a whole. Few appends change it."""

    session_id: str
    incarnation: str  # changes whenever something that was stored is taken back
    created_at: float
    updated_at: float = 0
    config: dict[str, Any] = {}  # the fields of a SessionConfig  # noqa: RUF012
    retention: dict[str, Any] = {}  # the last one used  # noqa: RUF012
    archives: int = 0  # the live log has been trimmed for this many; there may be more
    archived: int = 0  # their last seq
    commit_count: int = 0
    last_commit_at: float = 0
    last_auto_commit_at: float = 0
    gaps: tuple[GapFields, ...] = ()  # found in the live log
    recalls: tuple[Recall, ...] = ()
    owner: tuple[str, str] | None = None  # the account and user, whose folders may not spell them out
    last_serial: int = 0  # the last that a message has been given
    departure: Departure | None = None  # of the last sync or switch that made a branch
    forked_from: tuple[str, int] | None = None  # the parent's id, and the last seq that was copied
    moved_from: str | None = None  # a hash of the original as the last move copied it; see `core.operations.move`
    served: dict[str, str] = {}  # by format, the prefix of the last context that was read  # noqa: RUF012
    scales: tuple[Scale, ...] = ()  # how each model counts, the most recently learned last
    redactions: tuple[Redaction, ...] = ()  # oldest first
    unpins: tuple[tuple[str, int], ...] = ()  # the id of each message that was unpinned, and the head at the time
    last_removal: tuple[int, str] | None = None  # the seq and id of the message before it, for what comes there later
    given_hits: tuple[tuple[str, int], ...] = ()  # a name for each search hit that a prompt was given lately


def new_meta(key: SessionKey, config: SessionConfig, clock: Clock) -> SessionMeta:
    return SessionMeta(
        session_id=key.id,
        incarnation=clock.nonce(),
        created_at=clock.now(),
        config=config.model_dump(exclude_unset=True),
        owner=(key.account, key.user),
    )


def lost_meta(key: SessionKey) -> SessionMeta:
    """Stands in for a meta that is missing or damaged. A session's messages matter more than its settings."""
    return SessionMeta(key.id, LOST, created_at=0, owner=(key.account, key.user))


class Listed(Struct, frozen=True):
    """What a listing shows of a session."""

    id: str
    changed_at: float
    active_at: float  # when its newest message was appended, or when it was made if that is later
    head: int = 0
    title: str | None = None
    metadata: dict[str, Any] = {}
    has_archives: bool = False


class Hint(Persistent, frozen=True, omit_defaults=False):
    """Says that a session may need attention at `due`: Phase 2 for "work", or an idle commit.

    Only the session itself says whether it does. A hint is made durable before what it points to, and cleared after
    that is done, so no crash can leave work that nobody will look for.
    """

    key: SessionKey
    kind: HintKind
    due: float = 0


class Contents(Struct, frozen=True):
    """An archive's messages."""

    messages: list[Message]  # its own range
    carried: list[Message]  # the anchor of a Turn that began earlier
    gaps: list[GapFields]
    unreadable: list[bytes]


class OutputMeta(Persistent, frozen=True):
    """What is known of a tool output that was stored aside."""

    tool_result_id: str
    message_id: str
    tool_id: str
    tool_name: str
    created_at: str
    original_chars: int
    sha256: str


class Watchable(Struct, frozen=True):
    """Something that the operating system can report changes of, and how the names that matter in it end."""

    address: str
    endings: tuple[str, ...]
