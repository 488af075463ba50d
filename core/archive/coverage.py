"""What is stored about each archive, and what follows from it: the newest good overview, and what that leaves raw.

Archives are summarised oldest first, and each overview is built on the one before it. So the newest good overview, the
*base*, covers every archive up to its own, and only those after it are *unsettled*. To learn this, `survey` walks back
from the newest archive and stops at the base. Opening a session therefore costs the same however long its history is.

A *hidden* archive, made by a reset or with working memory off, has no overview of its own. Its `Done` names the archive
whose overview stays in force, and the walk jumps there.
"""

from bisect import bisect_left
from typing import Literal, Protocol
from zlib import crc32

from msgspec import Struct

from turnkeep.core.persistent import Persistent
from turnkeep.core.results import ArchiveState
from turnkeep.core.summary.contract import FailureKind

# Something stored that cannot be read: where it is, the cause, and the first and last seq that it cost, if any.
GapFields = tuple[str, str, int | None, int | None]

MAX_GAPS = 100  # that one record keeps


class ArchiveMeta(Persistent, frozen=True):
    """What Phase 1 knows of an archive. It never changes."""

    first_seq: int
    last_seq: int
    last_id: str | None = None
    tokens: int = 0
    at: float = 0
    commit: str = ""  # shared by the chunks of one commit
    ends_commit: bool = True
    carried: tuple[int, ...] = ()  # the seqs of earlier messages that were copied into it
    carry: tuple[int, ...] = ()  # the seqs, up to its last, that stay live after it
    anchor: int | None = None  # the seq of the query whose Turn it cuts
    had_query: bool = False
    has_reasoning: bool = False
    working_memory: bool = True
    reset: bool = False
    usage: dict[str, int] | None = None  # the session's totals, through its last message
    rebuilt: bool = False  # never stored: the record is damaged, and this was worked out from the messages

    @property
    def hidden(self) -> bool:
        return self.reset or not self.working_memory


class Done(Persistent, frozen=True):
    """The record that Phase 2 has finished. One that names no coverage covers its own archive."""

    coverage: tuple[int, int] | None = None  # the first and last archive of the call
    covered_failed_archives: tuple[str, ...] = ()
    overview_crc: int | None = None
    overview_in: int | None = None  # for a hidden archive: the one whose overview stays, or 0
    checkpoint: str = ""
    summariser: str | None = None
    degraded: bool = False
    cause: str | None = None
    memories: int = 0
    gaps: tuple[GapFields, ...] = ()  # all found so far, so that a read need not open older archives
    at: float = 0

    def vouches_for(self, overview: bytes) -> bool:
        return not overview.isspace() and self.overview_crc in (None, crc32(overview))


DAMAGED_DONE = Done(overview_crc=-1)  # stands for one that cannot be read: no overview has this checksum


class Failure(Persistent, frozen=True, omit_defaults=False):
    """The record that a call has failed, with when and how to make the next."""

    cause: str = "unknown"
    kind: FailureKind = "outage"
    attempts: int = 1
    next_retry_at: float = 0
    take: int = 1  # how many archives the next call may roll together
    shrink: int = 0
    bad_answers: int = 0
    lone_outages: int = 0  # those of calls that took this archive alone
    interruptions: int = 0  # calls in a row whose process ended first
    retry_after: float = 0  # the seconds that the provider asked for
    summariser: str = ""  # the one that failed


class Unsettled(Struct, frozen=True):
    """An archive that Phase 2 has not finished with."""

    number: int
    meta: ArchiveMeta
    failure: Failure | None = None
    invalid: bool = False

    @property
    def stage(self) -> Literal["pending", "failed", "invalid"]:
        """Its state in the table of transitions."""
        if self.invalid:
            return "invalid"
        return "failed" if self.failure else "pending"

    @property
    def state(self) -> ArchiveState:
        """Its state as users see it. A hidden archive leaves the context at once, so nobody waits for it."""
        return "completed" if self.meta.hidden else self.stage


class Base(Struct, frozen=True):
    """The newest good overview, and the archive that holds it."""

    number: int
    meta: ArchiveMeta
    done: Done
    overview: str


class Visible(Struct, frozen=True):
    """The archives' share of a context: an overview, and the archives whose messages are shown as they were."""

    base: Base | None
    raw: tuple[Unsettled, ...]
    hidden: int  # the newest hidden archive, or 0


class Coverage(Struct, frozen=True):
    """How far Phase 2 has come with a session's `count` archives."""

    count: int = 0
    base: Base | None = None
    unsettled: tuple[Unsettled, ...] = ()  # oldest first
    hidden: int = 0  # the newest hidden archive that is done, if it comes after the base
    gaps: tuple[GapFields, ...] = ()

    @property
    def settled(self) -> int:
        """The number of the last archive before the first unsettled one."""
        return self.unsettled[0].number - 1 if self.unsettled else self.count

    def visible(self) -> Visible:
        base = self.base
        hidden = self.hidden
        raw: list[Unsettled] = []
        for archive in self.unsettled:
            if archive.meta.reset:
                base = None
                raw = []
            if archive.meta.hidden:
                hidden = max(hidden, archive.number)
            else:
                raw.append(archive)
        return Visible(base, tuple(raw), hidden)


class ArchiveRecords(Protocol):
    """What a survey reads of each archive."""

    def meta(self, number: int) -> ArchiveMeta:
        """That of number 0 is empty, and ends before the first message."""

    def failure(self, number: int) -> Failure | None: ...

    def done(self, number: int) -> Done | None:
        """DAMAGED_DONE if there is one that cannot be read."""

    def overview(self, number: int, done: Done) -> str | None:
        """None if it is missing, or is not the one that `done` vouches for."""


def holding(archives: ArchiveRecords, seq: int, count: int) -> int:
    """The number of the archive whose range has `seq`. It is past `count` if none of the first `count` does."""
    return bisect_left(range(count + 1), seq, lo=1, key=lambda number: archives.meta(number).last_seq)


def survey(archives: ArchiveRecords, newest: int) -> Coverage:
    """Walks back from `newest`, and stops at the first good overview: nothing older is opened."""
    unsettled: list[Unsettled] = []
    gaps: tuple[GapFields, ...] = ()
    base = None
    hidden = 0
    number = newest
    while number > 0:
        done = archives.done(number)
        if done and done.overview_in is not None and done.overview_in < number:
            gaps = gaps or done.gaps
            hidden = hidden or number
            number = done.overview_in
            continue
        meta = archives.meta(number)
        if done and not meta.hidden:
            overview = archives.overview(number, done)
            if overview:
                gaps = gaps or done.gaps
                base = Base(number, meta, done, overview)
                break
        unsettled.append(Unsettled(number, meta, archives.failure(number), invalid=done is not None))
        number -= 1
    return Coverage(newest, base, tuple(reversed(unsettled)), hidden, gaps)


def resurvey(archives: ArchiveRecords, known: Coverage, reach: int) -> Coverage:
    """A survey that spares a long backlog, as an outage leaves one.

    Phase 2 works oldest first and fewer than `reach` archives at a time, so only the front of a backlog can change.
    """
    while len(known.unsettled) > reach:
        front = known.unsettled[:reach]
        rest = known.unsettled[reach:]
        found = survey(archives, front[-1].number)
        known = Coverage(known.count, found.base, found.unsettled + rest, found.hidden, found.gaps)
        if len(found.unsettled) >= reach:
            return known
    return survey(archives, known.count)
