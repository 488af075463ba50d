"""A whole session on its way from one place to another. Fork, backup and import each make one, and a store loads it."""

import hashlib
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from turnkeep.core.archive.coverage import ArchiveMeta
from turnkeep.core.archive.states import Summary
from turnkeep.core.commit.tool_outputs import Aside
from turnkeep.core.messages.message import Message
from turnkeep.core.store.records import Branch, HintKind, OutputMeta, SessionMeta


class ArchiveCopy(Struct, frozen=True):
    """One archive. Without a `summary` it is pending, unless a later one's covers it."""

    meta: ArchiveMeta
    messages: Sequence[Message]  # those carried into it, then its own
    summary: Summary | None = None
    unreadable: Sequence[bytes] = ()


class Output(Struct, frozen=True):
    """A tool output that was stored aside, as its bytes are. Damage may have taken either half."""

    id: str
    meta: OutputMeta | None
    data: bytes | None

    @classmethod
    def of(cls, aside: Aside) -> "Output":
        data = aside.text.encode(errors="surrogatepass")
        meta = OutputMeta(
            tool_result_id=aside.id,
            message_id=aside.message.id,
            tool_id=aside.tool_id,
            tool_name=aside.tool_name,
            created_at=aside.message.timestamp,
            original_chars=len(aside.text),
            sha256=hashlib.sha256(data).hexdigest(),
        )
        return cls(aside.id, meta, data)


class Branching(Struct, frozen=True):
    """What a session gets in the same step in which it loses its end."""

    meta: SessionMeta  # with a new incarnation
    branches: Sequence[Branch]  # all that it then has, oldest first
    messages: Sequence[Message] = ()  # its new end
    outputs: Sequence[Output] = ()  # those that `messages` name, and that are not stored yet
    shelve: Sequence[Message] = ()  # each takes the place of any on the shelf that has its serial
    unshelve: Collection[int] = ()  # serials


class Snapshot(Struct, frozen=True):
    """A session can be far larger than memory, so the iterables may read as they go, and can be gone through once.

    Such a one raises Stale at its end if the source was rewound meanwhile. A store then keeps nothing of the copy.
    """

    meta: SessionMeta
    live: Sequence[Message]
    archives: Iterable[ArchiveCopy] = ()  # oldest first
    outputs: Iterable[Output] = ()
    set_aside: Iterable[bytes] = ()  # what could not be read, kept for a person to look at
    hints: tuple[tuple[HintKind, float], ...] = ()  # each with the time at which it is due
    changed_at: float | None = None  # for listings; None: when it is loaded
    branches: Sequence[Branch] = ()
    shelf: Sequence[Message] = ()  # the messages that only branches have

    @property
    def head(self) -> int:
        return max(self.meta.archived, self.live[-1].seq if self.live else 0)


def without_batches(messages: Iterable[Message]) -> list[Message]:
    """For a log that is written whole. It cannot be torn, and may hold only part of what was once a batch."""
    return [replace(message, batch=None) if message.batch else message for message in messages]
