"""Phase 2: choosing the next call, making it, and publishing what came of it. None of it takes the session's lock."""

from contextlib import closing, suppress
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from turnkeep.core.archive.coverage import Coverage, Done, Failure, GapFields, resurvey, survey
from turnkeep.core.archive.retry import MAX_ROLLED, TRANSITIONS, Attempt, after_failure, next_attempt, wait_seconds
from turnkeep.core.keys import SessionKey, archive_id
from turnkeep.core.policies import MemoryPolicy, SessionConfig
from turnkeep.core.store.files import locks
from turnkeep.core.store.files.archives import Archives
from turnkeep.core.store.files.disk import File
from turnkeep.core.store.files.layout import FAILED, LOCK, REASONING, session_dir
from turnkeep.core.store.files.meta import SessionMeta, read_meta
from turnkeep.core.store.files.store import Store
from turnkeep.core.summary.builtin import BuiltinSummariser
from turnkeep.core.summary.contract import Job, Outcome, SummaryFailed
from turnkeep.core.summary.summariser import Summariser

_MAX_GAPS = 100


class Busy(Exception):
    """Another worker has the lock. Look again in `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class Order(Struct, frozen=True):
    """All that one call needs, fixed before it starts."""

    incarnation: str
    attempt: Attempt
    coverage: Coverage
    memory_types: tuple[str, ...]


class Answer(Struct, frozen=True):
    order: Order
    result: Outcome | SummaryFailed
    gaps: tuple[GapFields, ...] = ()


class Phase2:
    """One session's side of it. Holds the Phase 2 lock from `next_order` until `release`."""

    def __init__(self, store: Store, key: SessionKey, summariser: Summariser) -> None:
        self._store, self._summariser = store, summariser
        self._folder = session_dir(store.root, key)
        self._lock: File | None = None
        self._incarnation = ""
        self._archives = Archives(store.disk, self._folder)
        self.coverage = Coverage()

    def next_order(self) -> Order | float | None:
        """The next call, or how long until it is due, or None if all is settled. Raises Busy or FileNotFoundError."""
        store = self._store
        if self._lock and not self._lock.is_at(self._archives.folder):
            self.release()
        if not self._lock:
            self._lock, self._incarnation = store.disk.open_dir(self._archives.folder), ""
            if not self._lock.try_lock():
                self.release()
                raise Busy(1)
        with locks.guard(store.machine, self._folder, wait=False) as locked:
            if not locked:
                raise Busy(0.02)
            meta = self._look()
            self._tidy()
        if not self.coverage.unsettled:
            return None
        if wait := wait_seconds(self.coverage.unsettled[0].failure, store.clock.now()):
            return wait
        policy = SessionConfig.of(meta.config).memory_policy or MemoryPolicy()
        attempt = next_attempt(self.coverage.unsettled, self._summariser.input_tokens())
        memory_types = policy.extracted_types if self._summariser.extracts_memories and not attempt.degraded else ()
        return Order(meta.incarnation, attempt, self.coverage, memory_types)

    def call(self, order: Order) -> Answer:
        """The slow part. It changes nothing, so any thread may run it."""
        archives, attempt, base = Archives(self._store.disk, self._folder), order.attempt, order.coverage.base
        last = attempt.archives[-1].meta
        contents = [archives.contents(archive.number, reasoning=False) for archive in attempt.archives]
        messages = tuple(message for one in contents for message in one.messages)
        gaps = tuple(gap for one in contents for gap in one.gaps)
        if last.hidden and not (order.memory_types and messages):
            return Answer(order, Outcome("", summariser=""), gaps)
        carried = tuple(contents[0].carried)
        anchor = None if last.hidden else next((m for m in (*carried, *messages) if m.seq == last.anchor), None)
        job = Job(
            messages=messages,
            carried=carried,
            overview=base.overview if base else "",
            anchor=anchor,
            checkpoint=base.done.checkpoint if base and anchor and base.meta.anchor == anchor.seq else "",
            wants_overview=not last.hidden,
            memory_types=order.memory_types,
            shrink=attempt.shrink,
        )
        try:
            summariser = BuiltinSummariser() if attempt.degraded or not messages else self._summariser
            return Answer(order, summariser.summarise(job), gaps)
        except SummaryFailed as failure:
            return Answer(order, failure)

    def publish(self, answer: Answer) -> bool:
        """Returns False if the answer was for another incarnation. Safe to repeat. Raises Busy or OSError."""
        store, order = self._store, answer.order
        with locks.guard(store.machine, self._folder, wait=False) as locked:
            if not locked:
                raise Busy(0.02)
            if self._meta().incarnation != order.incarnation:
                return False
            event = "failed" if isinstance(answer.result, SummaryFailed) else "summarised"
            first = order.attempt.archives[0]
            assert first.meta.hidden or (first.state, event) in TRANSITIONS
            if isinstance(answer.result, SummaryFailed):
                failure = after_failure(order.attempt, answer.result, store.clock.now())
                for archive in reversed(order.attempt.archives):
                    self._archives.mark_failed(archive.number, failure)
            else:
                self._write(answer, answer.result, first.failure)
            with suppress(OSError), closing(store.disk.open(f"{self._folder}/{LOCK}")) as signals:
                signals.write(locks.PHASE_2.start, store.clock.nonce().encode())
        return True

    def release(self) -> None:
        if self._lock:
            locks.release(self._lock)
        self._lock = None

    def _meta(self) -> SessionMeta:
        return read_meta(self._store.disk, self._folder) or SessionMeta("", "lost", 0)

    def _look(self) -> SessionMeta:
        meta, known = self._meta(), self.coverage
        if meta.incarnation == self._incarnation and len(known.unsettled) > 2 * MAX_ROLLED:
            self.coverage = resurvey(self._archives, known, 2 * MAX_ROLLED)
        else:
            self._archives, self._incarnation = Archives(self._store.disk, self._folder), meta.incarnation
            count = self._archives.count(meta.archives) if meta.session_id else self._archives.count_by_listing()
            self.coverage = survey(self._archives, count)
        return meta

    def _write(self, answer: Answer, outcome: Outcome, failure: Failure | None) -> None:
        order = answer.order
        archives, base = order.attempt.archives, order.coverage.base
        last, overview = archives[-1], outcome.overview.encode()
        done = Done(
            coverage=(archives[0].number, last.number),
            covered_failed_archives=tuple(archive_id(archive.number) for archive in archives if archive.failure),
            summariser=outcome.summariser or None,
            degraded=order.attempt.degraded,
            cause=failure.cause if failure and order.attempt.degraded else None,
            memories=len(outcome.memories),
            gaps=tuple(dict.fromkeys((*order.coverage.gaps, *answer.gaps)))[-_MAX_GAPS:],
            at=self._store.clock.now(),
        )
        if last.meta.hidden:
            done, overview = replace(done, overview_in=base.number if base and not last.meta.reset else 0), b""
        else:
            done = replace(done, overview_crc=crc32(overview), checkpoint=outcome.checkpoint)
        self._archives.publish(last.number, done, overview, outcome.memories)
        for archive in archives:
            self._archives.remove(archive.number, REASONING, FAILED)

    def _tidy(self) -> None:
        """Finishes what a crash may have left undone after the newest `.done`."""
        base, hidden = self.coverage.base, self.coverage.hidden
        if base:
            self._clear(*base.done.coverage or (base.number, base.number))
        if hidden:
            self._clear(hidden, hidden)

    def _clear(self, first: int, last: int) -> None:
        """Syncs even where nothing is left to do: whoever did it may have died first, and the hint is about to go."""
        for number in range(last, first - 1, -1):  # `.done` first
            with suppress(FileNotFoundError):
                self._store.disk.sync_dir(self._archives.path(number))
            self._archives.remove(number, REASONING, FAILED)
