"""The ArchiveActor: it alone changes one session's archives, and only by events that the table of transitions allows.

Events come from two sides. The SessionActor sends those of Phase 1, a commit's chunks in order, and those that a host
or the doctor asks for. Those of Phase 2 come from the calls that this actor makes to the summariser:

    Work ──> claim, look, plan a call ──> the pool ──> Answered ──> publish ──> plan the next, until all is covered

It never waits, for a model or for the store. Where it cannot go on, it has recovery remind it later.

A call to a model is paid for once it begins. So if the runtime closes meanwhile, this actor stays behind with its
claim, which keeps other runtimes from repeating the call, until it has published the answer. It begins no other. Its
thread does not keep the process alive: if that ends first, the next worker finds the call's Started, and counts it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

from turnkeep.actors import messages as m
from turnkeep.actors.actor import Actor
from turnkeep.actors.failures import logger, public_error
from turnkeep.actors.mailbox import Letter, Reply
from turnkeep.actors.services import RETRY_SECONDS, Services
from turnkeep.core import tracing
from turnkeep.core.archive.coverage import Coverage, resurvey, survey
from turnkeep.core.archive.retry import SURVEY_REACH, after_interruption, held_back, wait_seconds
from turnkeep.core.archive.states import Event, Failed, Redone, Retried, Started, next_state, states_in
from turnkeep.core.errors import SessionNotFound, Stale, StorageError
from turnkeep.core.keys import SessionKey, archive_id
from turnkeep.core.operations.summarise import Answer, Call, events_of, make_call, plan_call, tidying
from turnkeep.core.store.interface import Busy
from turnkeep.core.store.records import SessionMeta
from turnkeep.core.summary.contract import SummaryFailed

_MAILBOX_LIMIT = 256
_POOL_FULL_SECONDS = 0.25
_PUBLISH_AFTER_CLOSE_SECONDS = 30  # how long it goes on offering an answer that the store refuses


class ArchiveActor(Actor):
    def __init__(self, services: Services, key: SessionKey, on_made: Callable[[Self], None]) -> None:
        super().__init__(_MAILBOX_LIMIT)
        self.key = key
        self._services = services
        self._clock = services.store.clock
        self._store = services.store.archives(key)
        self.stopped = Letter(None, Reply())  # answered when it has let go of everything
        self.is_left_behind = False  # by a runtime that has closed, whose host expects no more callbacks
        self._call: Call | None = None  # in the pool
        self._starts_calls = services.options.summarise and not services.hand_over  # until it is told to finish
        self._waited_after_close = 0.0
        self._unpublished: Answer | None = None  # paid for, so it is kept until the store takes it
        self._last_look: tuple[str, Coverage] | None = None  # the incarnation and its coverage, under this claim
        self._traces: dict[int, tracing.Trace] = {}  # by archive, that of the change which left it to be summarised
        on_made(self)

    @property
    def has_work(self) -> bool:
        return self._call is not None or self._unpublished is not None

    @property
    def waits_for_model(self) -> bool:
        call = self._call
        return call is not None and bool(call.model)

    def handle(self, message: Any) -> None:
        match message:
            case m.ChangeArchives():
                self._change(message)
            case m.ArchivesChanged():
                self._note_change(message)
                if message.is_retry and self._call is None:
                    self._work()
            case m.Calling():
                self._note_start(message.call)
            case m.Answered(answer=None):
                self._call = None
                self.recover()
            case m.Answered():
                self._unpublished = message.answer
                self._call = None
                self._work()
            case m.Work() if self._call is None:
                self._work()
            case m.Finish():
                self._finish()

    def recover(self) -> None:
        self._last_look = None
        if not self.has_work:
            self._store.release()
        self._remind(RETRY_SECONDS)

    def close(self) -> None:
        self._store.release()
        self.stopped.answer(None)

    def after_letter(self, letter: Letter) -> None:
        if not isinstance(letter.message, m.ChangeArchives | m.ArchivesChanged):  # more may follow, and then Work does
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
        is_retry = any(isinstance(event, Retried | Redone) for event in message.events)
        change = m.ArchivesChanged(tuple(event.number for event in message.events), is_retry)
        if not self._services.hand_over:
            self._note_change(change)
        elif is_retry or tracing.is_on():
            self._services.hand_over(self.key, change)

    def _note_change(self, change: m.ArchivesChanged) -> None:
        self._last_look = None
        trace = tracing.current()
        if trace:
            self._traces.update(dict.fromkeys(change.numbers, trace))
        if change.is_retry:
            self._services.outage.probe_now(self.key)

    # Phase 2

    def _work(self) -> None:
        try:
            self._publish()
            if self._starts_calls:
                self._start_next_call()
        except Busy as busy:
            self._remind(busy.seconds)
        except SessionNotFound:
            self._unpublished = None
            self._remind(RETRY_SECONDS)
        if not self.has_work:
            self._store.release()

    def _finish(self) -> None:
        """A call that is due still begins, or runtimes that each live for a moment would never make one."""
        try:
            if self._call is None:
                self._work()
        finally:
            self._starts_calls = False

    def _publish(self) -> None:
        """Safe to repeat. An answer for another incarnation is dropped."""
        answer = self._unpublished
        if answer is None:
            return
        try:
            with self._store.steady():
                _, coverage = self._look()
                events = events_of(answer, self._clock.now(), self._clock.chance())
                self._apply(answer.call.incarnation, coverage, events)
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
            if self._count_interruption(meta.incarnation, coverage):
                meta, coverage = self._look()
        if not coverage.unsettled:
            services.tell_session(self.key, m.Reconcile(tidied=coverage.count))
            return
        first = coverage.unsettled[0]
        wait = wait_seconds(first.failure, self._clock.now(), services.summariser.name)
        services.outage.see(self.key, (meta.incarnation, first.number), first.failure, wait)
        if wait:
            self._remind(wait)
            return
        call = plan_call(meta, coverage, services.summariser)
        if call.model and self._hold_back(call):
            return
        on_dropped = partial(services.tell, self, m.Answered(None))
        traces = [self._traces.pop(archive.number, None) for archive in call.attempt.archives]
        job = tracing.carried(partial(self._run_call, call), traces[-1])
        if services.scheduler.summarise(self.key.owner, job, on_dropped):
            self._call = call
        else:
            self._remind(_POOL_FULL_SECONDS)

    def _count_interruption(self, incarnation: str, coverage: Coverage) -> bool:
        """It holds the claim and has no call in hand, so one that was started has ended with its process."""
        if not coverage.unsettled:
            return False
        first = coverage.unsettled[0]
        if not self._store.reader().archives.was_started(first.number, incarnation):
            return False
        self._apply(incarnation, coverage, [Failed(first.number, after_interruption(first.failure))])
        self._services.tell_session(self.key, m.Reconcile(), wake=False)
        return True

    def _hold_back(self, call: Call) -> bool:
        """If the model is down. The archive gets the cause, for the host to see, and the wait, for the next process."""
        outage = self._services.outage
        hold = outage.hold(self.key)
        if hold is None:
            return False
        first = call.attempt.archives[0]
        if first.failure is None:
            failure = held_back(hold.cause, hold.retry_after, self._clock.now(), call.model)
            with self._store.steady(), suppress(Stale):
                self._apply(call.incarnation, call.coverage, [Failed(first.number, failure)])
            outage.see(self.key, (call.incarnation, first.number), failure, 0)
            self._services.tell_session(self.key, m.Reconcile(), wake=False)
        self._remind(hold.seconds)
        return True

    def _note_start(self, call: Call) -> None:
        """Missing one costs only a count."""
        with suppress(Busy, Stale, SessionNotFound), self._store.steady():
            self._apply(call.incarnation, call.coverage, [Started(call.attempt.archives[0].number)])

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

    def _run_call(self, call: Call) -> None:
        """Runs in the pool, and touches nothing of the actor's. Much may have changed while it waited for a thread."""
        services = self._services
        answer = None
        try:
            if not call.model:
                answer = self._make_call(call)
            elif services.outage.admit(self.key):
                answer = self._make_call(call)
                failure = call.attempt.archives[0].failure
                is_retry = failure is not None and failure.attempts > 0
                for key in services.outage.report(self.key, answer.result if answer else None, is_retry=is_retry):
                    services.tell_recovery(m.Remind(key, "work", 0))
        finally:
            services.tell(self, m.Answered(answer))

    def _make_call(self, call: Call) -> Answer | None:
        with tracing.span("summarise") as attributes:
            attributes.update({tracing.SESSION: self.key.id, "turnkeep.archives": len(call.attempt.archives)})
            if call.model:
                attributes["turnkeep.summariser"] = call.model
            answer = self._answer(call)
            if answer is None:
                attributes[tracing.ERROR] = StorageError.__name__
            elif isinstance(answer.result, SummaryFailed):
                attributes[tracing.ERROR] = SummaryFailed.__name__
            return answer

    def _answer(self, call: Call) -> Answer | None:
        on_start = partial(self._services.tell, self, m.Calling(call))
        try:
            return make_call(call, self._store.reader().archives, self._services.summariser, self._clock, on_start)
        except StorageError:
            return None  # it has been logged, and says nothing about the summariser
        except Exception as error:
            public_error(error)
            return Answer(call, SummaryFailed("bad_answer", f"the summariser raised {type(error).__name__}"))

    def _report(self, answer: Answer) -> None:
        services, attempt = self._services, answer.call.attempt
        ids = tuple(archive_id(archive.number) for archive in attempt.archives)
        services.tally.add(self.key, answer.result, degraded=attempt.degraded)
        if isinstance(answer.result, SummaryFailed):
            logger.warning("session %r: %s was not summarised: %s", self.key.id, ids[0], answer.result.cause)
            services.tell_session(self.key, m.Reconcile(), wake=False)
        elif not self.is_left_behind:
            services.emit(m.SessionEvent("summarised", *self.key, ids))

    def _remind(self, seconds: float) -> None:
        services = self._services
        if not services.is_closed:
            services.tell_recovery(m.Remind(self.key, "work", seconds))
        elif self._unpublished:  # recovery has stopped, so a thread of the pool keeps the time
            self._waited_after_close += seconds
            is_in_time = self._waited_after_close <= _PUBLISH_AFTER_CLOSE_SECONDS
            later = partial(self._work_after, seconds)
            if not (is_in_time and services.scheduler.summarise(self.key.owner, later, partial(self._work_after, 0))):
                self._unpublished = None

    def _work_after(self, seconds: float) -> None:
        """Runs in the pool."""
        self._clock.sleep(seconds)
        self._services.tell(self, m.Work())
