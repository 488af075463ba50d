"""The ArchiveActor: it alone changes one session's archives, and only by events that the table of transitions allows.

Events come from two sides. The SessionActor sends those of Phase 1, a commit's chunks in order, and those that a host
or the doctor asks for. Those of Phase 2 come from the calls that this actor makes to the summariser:

    Work ──> claim, look, plan a call ──> the pool ──> Answered ──> publish ──> plan the next, until all is covered

It never waits, for a model or for the store. Where it cannot go on, it has recovery remind it later.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from turnkeep.actors import messages as m
from turnkeep.actors.actor import Actor
from turnkeep.actors.failures import logger, public_error
from turnkeep.actors.mailbox import Letter
from turnkeep.actors.services import RETRY_SECONDS, Services
from turnkeep.core.archive.coverage import Coverage, resurvey, survey
from turnkeep.core.archive.retry import SURVEY_REACH, wait_seconds
from turnkeep.core.archive.states import Event, next_state, states_in
from turnkeep.core.errors import SessionNotFound, Stale, StorageError
from turnkeep.core.keys import SessionKey, archive_id
from turnkeep.core.operations.summarise import Answer, Call, events_of, make_call, plan_call, tidying
from turnkeep.core.store.interface import Busy
from turnkeep.core.store.records import SessionMeta
from turnkeep.core.summary.contract import SummaryFailed

_MAILBOX_LIMIT = 256
_POOL_FULL_SECONDS = 0.25


class ArchiveActor(Actor):
    def __init__(self, services: Services, key: SessionKey, on_made: Callable[[Self], None]) -> None:
        super().__init__(_MAILBOX_LIMIT)
        self.key = key
        self._services = services
        self._clock = services.store.clock
        self._store = services.store.archives(key)
        self._calling = False
        self._unpublished: Answer | None = None  # paid for, so it is kept until the store takes it
        self._last_look: tuple[str, Coverage] | None = None  # the incarnation and its coverage, under this claim
        on_made(self)

    @property
    def has_work(self) -> bool:
        return self._calling or self._unpublished is not None

    def handle(self, message: Any) -> None:
        match message:
            case m.ChangeArchives():
                self._change(message)
            case m.Answered(answer=None):
                self._calling = False
                self.recover()
            case m.Answered():
                self._calling = False
                self._unpublished = message.answer
                self._work()
            case m.Work() if not self._calling:
                self._work()

    def recover(self) -> None:
        self._last_look = None
        if not self.has_work:
            self._store.release()
        self._remind(RETRY_SECONDS)

    def close(self) -> None:
        self._store.release()

    def after_letter(self, letter: Letter) -> None:
        if not isinstance(letter.message, m.ChangeArchives):  # more chunks may follow one, and then Work does
            self._services.retire_archiver(self.key)

    def _apply(self, incarnation: str, coverage: Coverage, events: Sequence[Event]) -> None:
        """The one place where an archive is changed."""
        states = states_in(coverage, {event.number for event in events})
        for event in events:
            states[event.number] = next_state(states[event.number], event)
            self._store.apply(incarnation, event, states[event.number])

    def _change(self, message: m.ChangeArchives) -> None:
        self._last_look = None
        archives = self._store.reader().archives
        count = archives.count(message.known)
        coverage = Coverage(count)  # enough to tell that a new archive is absent, without reading a backlog
        if any(event.number <= count for event in message.events):
            coverage = survey(archives, count)
        self._apply(message.incarnation, coverage, message.events)

    # Phase 2

    def _work(self) -> None:
        try:
            self._publish()
            self._start_next_call()
        except Busy as busy:
            self._remind(busy.seconds)
        except SessionNotFound:
            self._unpublished = None
            self._remind(RETRY_SECONDS)
        if not self.has_work:
            self._store.release()

    def _publish(self) -> None:
        """Safe to repeat. An answer for another incarnation is dropped."""
        answer = self._unpublished
        if answer is None:
            return
        try:
            with self._store.steady():
                _, coverage = self._look()
                self._apply(answer.call.incarnation, coverage, events_of(answer, self._clock.now()))
        except Stale:
            self._unpublished = None
            return
        self._unpublished = None
        self._report(answer)

    def _start_next_call(self) -> None:
        services = self._services
        if self._store.claim():
            self._last_look = None
        with self._store.steady():
            meta, coverage = self._look()
            self._apply(meta.incarnation, coverage, tidying(coverage))
        if not coverage.unsettled:
            services.tell_session(self.key, m.Reconcile(tidied=coverage.count))
            return
        wait = wait_seconds(coverage.unsettled[0].failure, self._clock.now())
        if wait:
            self._remind(wait)
            return
        call = plan_call(meta, coverage, services.summariser)
        self._calling = services.scheduler.summarise(partial(self._make_call, call))
        if not self._calling:
            self._remind(_POOL_FULL_SECONDS)

    def _look(self) -> tuple[SessionMeta, Coverage]:
        """Of a long backlog, it reads again only the front, which is all that Phase 2 can have changed."""
        reader = self._store.reader()
        meta = reader.meta()
        if meta is None:
            raise SessionNotFound(f"session {self.key.id!r:.200} was removed meanwhile")
        incarnation, known = self._last_look or ("", Coverage())
        if incarnation == meta.incarnation and len(known.unsettled) > SURVEY_REACH:
            coverage = resurvey(reader.archives, known, SURVEY_REACH)
        else:
            coverage = survey(reader.archives, reader.archive_count(meta))
        self._last_look = (meta.incarnation, coverage)
        return meta, coverage

    def _make_call(self, call: Call) -> None:
        """Runs in the pool, and touches nothing of the actor's."""
        answer = None
        try:
            answer = make_call(call, self._store.reader().archives, self._services.summariser, self._clock)
        except StorageError:
            pass  # it has been logged, and says nothing about the summariser
        except Exception as error:
            public_error(error)
            answer = Answer(call, SummaryFailed("bad_answer", f"the summariser raised {type(error).__name__}"))
        finally:
            self._services.tell(self, m.Answered(answer))

    def _report(self, answer: Answer) -> None:
        services, attempt = self._services, answer.call.attempt
        ids = tuple(archive_id(archive.number) for archive in attempt.archives)
        services.tally.add(answer.result, degraded=attempt.degraded)
        if isinstance(answer.result, SummaryFailed):
            logger.warning("session %r: %s was not summarised: %s", self.key.id, ids[0], answer.result.cause)
            services.tell_session(self.key, m.Reconcile(), wake=False)
        else:
            services.emit(m.SessionEvent("summarised", *self.key, ids))

    def _remind(self, seconds: float) -> None:
        self._services.tell_recovery(m.Remind(self.key, "work", seconds))
