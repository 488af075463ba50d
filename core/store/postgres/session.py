"""Catching up: how a process keeps a session in memory while other processes write to its rows.

It remembers the session's nonces (see `schema`), and `begin` sends them to the function `catch_up`. One round trip then
brings all that it lacks:

    The database finds                           Because of                     And sends
    the same version and progress                nothing                        "same"
    the same shape, and our newest message       appends, settings, summaries   "onward", and what is new of each
    anything else                                a commit, a rewind, a restore  "afresh": the live messages, and the
                                                                                archives from the newest summary on

Writers race, and the version check decides. An append can therefore start from what is remembered, without looking.
An operation that keeps losing takes the lease for writing, which makes the others wait their turn.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from turnkeep.core.archive.coverage import GapFields, survey
from turnkeep.core.errors import Overloaded, Stale
from turnkeep.core.messages.message import Message
from turnkeep.core.policies import SessionConfig
from turnkeep.core.store.gaps import missing_messages
from turnkeep.core.store.ids import ArchivedIds
from turnkeep.core.store.interface import Approach
from turnkeep.core.store.lookup import Lookup
from turnkeep.core.store.postgres.database import Row
from turnkeep.core.store.postgres.leases import LEASE_SECONDS, Lease, LeaseKeeper
from turnkeep.core.store.postgres.loading import insert_session
from turnkeep.core.store.postgres.reader import ArchiveRow, Archives, FetchedArchives, Outputs, read_messages
from turnkeep.core.store.postgres.rows import HERE, SessionRows, new_nonce, record
from turnkeep.core.store.records import Contents, SessionMeta, lost_meta, new_meta
from turnkeep.core.store.state import SessionState

LIVE = "live messages"  # where a gap among them is said to be

_CATCH_UP = """
SELECT * FROM turnkeep.catch_up(
    %(owner)s, %(session)s, %(version)s, %(edit)s, %(shape)s, %(progress)s, %(head)s, %(head_version)s
)
"""
_VERSION_AT = f"SELECT version FROM turnkeep.messages WHERE {HERE} AND seq = %(seq)s"
_FIRST_PAUSE_SECONDS = 0.002
_LONGEST_PAUSE_SECONDS = 0.02


class Seen(NamedTuple):
    """A session's row as it was last seen. All are 0 if it has not been."""

    version: int = 0
    edit: int = 0
    shape: int = 0
    progress: int = 0
    head: int = 0
    head_version: int = 0  # of the write that stored the newest message


class _FetchedIds(ArchivedIds):
    """Each archive's row has the entries for its own messages, so only those of new archives are fetched."""

    def __init__(self, archives: Archives) -> None:
        super().__init__()
        self._archives = archives
        self.wanted = 0  # how many archives there are
        self._fetched = 0

    def candidates(self, id: str) -> Iterator[int]:
        if self._fetched < self.wanted:
            self.merge_packed(data for (data,) in self._archives.select("id_hashes", self._fetched + 1, self.wanted))
            self._fetched = self.wanted
        return super().candidates(id)


class SessionInMemory:
    """The reading half of a SessionStore."""

    archives: Archives
    _ids: _FetchedIds
    _lookup: Lookup[_FetchedIds]

    def __init__(self, rows: SessionRows, keeper: LeaseKeeper) -> None:
        self.rows = rows
        self.clock = rows.clock
        self.state = SessionState(rows.key)
        self.outputs = Outputs(rows)
        self._turn = Lease(rows, "writing", keeper)
        self._seen = Seen()
        self._has_looked = False  # since `begin`

    def begin(self, create: SessionConfig | None = None, approach: Approach = "current") -> bool:
        self._has_looked = False
        if approach == "hopeful" and self._seen.version:
            return False
        offered = None
        while not self._catch_up():
            if create is None:
                raise self.rows.not_found()
            offered = new_meta(self.rows.key, create, self.clock)
            insert_session(self.rows, offered, new_nonce(self.clock))
        if approach == "alone":
            self._wait_for_turn()
            self._look()
        return offered is not None and offered.incarnation == self.state.meta.incarnation

    def end(self) -> None:
        if self._turn.holder:
            self._turn.release()

    def forget(self) -> None:
        self._seen = Seen()
        self.end()

    def close(self) -> None:
        self.forget()
        vars(self).pop("_lookup", None)  # it refers back to this, which would leave the messages to the collector

    def look_at_archives(self) -> None:
        """Only Phase 2 may move under an operation, which has planned on all the rest."""
        state = self.state
        unknown_progress = self._seen._replace(progress=-1)
        found = self.rows.run(f"{_CATCH_UP} WHERE kind <> 'message'", **unknown_progress._asdict())
        if not found:
            raise self.rows.not_found()
        if found[0][0] == "afresh":
            raise Stale("the session has changed while it was being read; try again")
        self._survey(found, state.coverage.count)
        self._seen = self._seen._replace(progress=Seen(*found[0][1][:6]).progress)

    def reload(self) -> None:
        self._seen = Seen()
        self._look()

    def reload_after(self, kept: Sequence[Message], shape: int) -> None:
        """As `reload`, but `kept` is not fetched: the first live messages, which the write of `shape` left alone.

        To the database this looks like a process that knows the session through the last of them, and nothing else.
        """
        head = kept[-1].seq
        head_version = self.rows.value(_VERSION_AT, seq=head) or -1
        self._seen = Seen(shape=shape, progress=-1, head=head, head_version=head_version)
        self._catch_up(kept)

    def find(self, id: str) -> Message | None:
        self._ids.wanted = self.state.coverage.count
        return self._lookup.find(id, self.state.live, self.state.coverage.count)

    def contents(self, number: int, *, reasoning: bool = False) -> Contents:
        return self._lookup.contents(number, reasoning=reasoning, as_of=self.state.changes)

    def report(self, *gaps: GapFields) -> None:
        if any(gap not in self.state.seen_gaps for gap in gaps):
            self.archives.check_unchanged()
        self.state.seen_gaps.update(dict.fromkeys(gaps))

    def repair(self) -> None:
        """Every write is one transaction, so a crash leaves nothing."""

    def confirm(self) -> None:
        """All that has been read is durable. But a hopeful `begin` has read nothing, and may be wrong."""
        version = self.state.version
        if not self._has_looked and not (self._catch_up() and self.state.version == version):
            raise Stale("the session has changed since it was last read; try again")

    def _look(self) -> None:
        if not self._catch_up():
            raise self.rows.not_found()

    def _wait_for_turn(self) -> None:
        deadline = self.clock.monotonic() + 2 * LEASE_SECONDS
        pause = _FIRST_PAUSE_SECONDS
        while not self._turn.take():
            if self.clock.monotonic() > deadline:
                raise Overloaded("another process is keeping the session busy, and nothing was done; try again")
            self.clock.sleep(pause * (0.5 + self.clock.chance()))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _catch_up(self, kept: Sequence[Message] = ()) -> bool:
        """Returns False if there is no such session."""
        known = self._seen
        found = self.rows.run(_CATCH_UP, **known._asdict())
        self._has_looked = True
        if found and found[0][0] == "same":
            return True
        self._seen = Seen()  # so that an error on the way leaves nothing half trusted
        if not found:
            return False
        state = self.state
        kind, numbers, stored_meta = found[0][:3]
        seen = Seen(*numbers[:6])
        archived, count = numbers[6:]
        was_incarnation = state.meta.incarnation if known.version else None
        if stored_meta is not None:
            state.adopt(record(stored_meta, SessionMeta) or lost_meta(state.key))
            state.idle_hinted = False
            state.changes += 1
        is_afresh = kind == "afresh" or bool(kept)
        if is_afresh:
            self._start_afresh(was_incarnation, archived)
        if is_afresh or seen.progress != known.progress:
            self._survey(found, count, is_first=is_afresh)
        if is_afresh:
            state.newest_archive = self.archives.meta(count)

        messages, _ = read_messages(self.clock.paced([row[2] for row in found if row[0] == "message"]))
        if kind == "onward":
            messages = [*kept, *messages]
        gaps = missing_messages(messages, LIVE, state.head + 1, seen.head)
        spans = {gap[2:] for gap in state.meta.gaps}  # a copy of a damaged session has them on record
        state.unsaved_gaps += [gap for gap in gaps if gap[2:] not in spans]
        if is_afresh:
            state.load_live(self.clock.paced(messages))
        else:
            state.extend(self.clock.paced(messages))
        state.head = seen.head
        self._know(seen)
        return True

    def _know(self, seen: Seen) -> None:
        self._seen = seen
        self.state.version = seen.version

    def _start_afresh(self, was_incarnation: str | None, archived: int) -> None:
        state = self.state
        if state.meta.incarnation != was_incarnation:
            self.archives = Archives(self.rows, state.meta.incarnation)
            self._ids = _FetchedIds(self.archives)
        ids = self._ids
        self._lookup = Lookup(self.archives, lambda _: ids, self.report)
        state.unsaved_gaps = []
        state.seen_gaps = {}
        state.head = state.archived = archived
        state.id_prefix = f"msg_{self.clock.nonce()[:10]}"

    def _survey(self, found: list[Row], count: int, *, is_first: bool = False) -> None:
        state = self.state
        rows = {row[1][0]: ArchiveRow(*row[2:]) for row in found if row[0] == "archive"}
        coverage = survey(FetchedArchives(self.archives, rows), count)
        if is_first or coverage != state.coverage:
            state.coverage = coverage
            state.changes += 1
            self.archives.forget_read_ahead()
            self.archives.uncovered = range(coverage.settled + 1, count + 1)
