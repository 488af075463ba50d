"""What the files of each archive say, and what follows from them: the newest good overview, and what it leaves raw."""

from typing import Protocol

from msgspec import Struct

from turnkeep.core.results import ArchiveState
from turnkeep.core.summary.contract import FailureKind

GapFields = tuple[str, str, int | None, int | None]


class ArchiveMeta(Struct, frozen=True, omit_defaults=True):
    """`.meta.json`, written in Phase 1 and never changed."""

    first_seq: int
    last_seq: int
    last_id: str | None = None
    tokens: int = 0
    at: float = 0
    commit: str = ""  # shared by the chunks of one commit
    ends_commit: bool = True
    carried: tuple[int, ...] = ()
    carry: tuple[int, ...] = ()
    anchor: int | None = None
    had_query: bool = False
    has_reasoning: bool = False
    working_memory: bool = True
    reset: bool = False
    rebuilt: bool = False  # never on disk: the file is damaged, and this was worked out from the messages

    @property
    def hidden(self) -> bool:
        return self.reset or not self.working_memory


class Done(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """`.done`. One that names no coverage covers its own archive."""

    coverage: tuple[int, int] | None = None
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


class Failure(Struct, frozen=True):
    """`.failed.json`."""

    cause: str = "unknown"
    kind: FailureKind = "outage"
    attempts: int = 1
    next_retry_at: float = 0
    take: int = 1  # how many archives the next call may roll together
    shrink: int = 0
    bad_answers: int = 0


class Unsettled(Struct, frozen=True):
    """An archive that Phase 2 has not finished with."""

    number: int
    meta: ArchiveMeta
    failure: Failure | None = None
    invalid: bool = False

    @property
    def state(self) -> ArchiveState:
        if self.meta.hidden:
            return "completed"
        return "invalid" if self.invalid else "failed" if self.failure else "pending"


class Base(Struct, frozen=True):
    """The newest good overview."""

    number: int
    meta: ArchiveMeta
    done: Done
    overview: str


class Coverage(Struct, frozen=True):
    count: int = 0
    base: Base | None = None
    unsettled: tuple[Unsettled, ...] = ()  # oldest first
    hidden: int = 0  # the newest hidden archive that is done, if it comes after the base
    gaps: tuple[GapFields, ...] = ()

    def visible(self) -> "Visible":
        base, hidden, raw = self.base, self.hidden, list[Unsettled]()
        for archive in self.unsettled:
            if archive.meta.reset:
                base, raw = None, []
            if archive.meta.hidden:
                hidden = max(hidden, archive.number)
            else:
                raw.append(archive)
        return Visible(base, tuple(raw), hidden)


class Visible(Struct, frozen=True):
    """The archives' share of a context."""

    base: Base | None
    raw: tuple[Unsettled, ...]
    hidden: int


class Files(Protocol):
    def meta(self, number: int) -> ArchiveMeta: ...
    def failure(self, number: int) -> Failure | None: ...
    def overview(self, number: int, done: Done) -> str | None: ...
    def done(self, number: int) -> Done | None: ...


DAMAGED_DONE = Done(overview_crc=-1)


def survey(files: Files, newest: int) -> Coverage:
    """Walks back from `newest`, and stops at the first good overview: nothing older is opened."""
    unsettled: list[Unsettled] = []
    number, hidden, base = newest, 0, None
    gaps: tuple[GapFields, ...] = ()
    while number > 0:
        done = files.done(number)
        if done and done.overview_in is not None and done.overview_in < number:
            gaps, hidden, number = gaps or done.gaps, hidden or number, done.overview_in
            continue
        meta = files.meta(number)
        if done and not meta.hidden and (overview := files.overview(number, done)):
            gaps, base = gaps or done.gaps, Base(number, meta, done, overview)
            break
        unsettled.append(Unsettled(number, meta, files.failure(number), invalid=done is not None))
        number -= 1
    return Coverage(newest, base, tuple(reversed(unsettled)), hidden, gaps)


def resurvey(files: Files, known: Coverage, reach: int) -> Coverage:
    """Phase 2 works oldest first and less than `reach` archives at a time, so only a backlog's front can change."""
    while len(known.unsettled) > reach:
        front, rest = known.unsettled[:reach], known.unsettled[reach:]
        found = survey(files, front[-1].number)
        known = Coverage(known.count, found.base, found.unsettled + rest, found.hidden, found.gaps)
        if len(found.unsettled) >= reach:
            return known
    return survey(files, known.count)
