"""The SessionActor: all that is asked of one session goes through it, one request at a time.

For each request it catches up with the store, runs the operation that the table names, and then starts whatever the
session's new state calls for: Phase 2, a timer, a watch. It alone writes the session's live messages.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from turnkeep.actors import messages as m
from turnkeep.actors.actor import Actor
from turnkeep.actors.failures import public_error
from turnkeep.actors.services import RETRY_SECONDS, Services
from turnkeep.core import requests
from turnkeep.core.archive.states import Event
from turnkeep.core.errors import Conflict, SessionNotFound, Stale
from turnkeep.core.keys import SessionKey
from turnkeep.core.messages.turns import Timeline
from turnkeep.core.operations import reconcile
from turnkeep.core.operations.append import append_together
from turnkeep.core.operations.dispatch import run_on_session
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.operations.weight import Weigher
from turnkeep.core.policies import SessionConfig
from turnkeep.core.results import Appended
from turnkeep.core.search.recaller import ReadWithRecall
from turnkeep.core.store.interface import Approach
from turnkeep.core.store.records import Watchable

R = TypeVar("R")
T = TypeVar("T")

_MAX_TRIES = 20  # of an operation whose writes keep losing to another process's
_TRIES_IN_A_RACE = 2  # after which the others have to wait
# Each of these writes more than once, or is too slow to win a race, or would be refused if it were planned again.
_NEVER_RACING = (requests.Move, requests.Remove, requests.Redact, requests.Switch)
_WEIGHT_STEP_BYTES = 2**16  # of growth, between looks at the weight of all sessions
_NOTHING = Timeline()
_NO_SETTINGS = SessionConfig.model_construct()


class SessionActor(Actor):
    def __init__(self, services: Services, key: SessionKey, on_made: Callable[[Self], None]) -> None:
        super().__init__(services.options.mailbox_limit)
        self.key = key
        self.used_at: float | None = None  # None: only recovery has wanted it
        self.weight = 0  # about how many bytes of memory its messages take
        self._weighers = (Weigher(), Weigher())  # for the live messages, and for those that contexts are made from
        self._services = services
        self._store = services.store.session(key)
        self._session = OpenSession(self._store, self)
        self._followed_changes = 0  # the value of `state.changes` that was last followed up
        self._watched: tuple[Watchable, ...] = ()
        self._has_lost_a_commit = False  # an automatic one, to another writer, as it might every time
        on_made(self)

    def handle(self, message: Any) -> Any:
        if type(message) is requests.Append:
            # Only on its own thread: on a caller's, an interrupt would leave the others with no answer.
            if self.mailbox.in_hand and self.mailbox.pending > 1:
                return self._append_with_others(message)
            return self._perform(run_on_session, message, _NO_SETTINGS if message.create else None)
        if type(message) is m.Reconcile:
            try:
                return self._perform(self._reconcile, message, None)
            except SessionNotFound:
                return self._store.clear_hints_if_gone()
        if isinstance(message, requests.Open) and message.create != "never":
            return self._perform(run_on_session, message, message.config)
        return self._perform(run_on_session, message, None)

    def recover(self) -> None:
        self._forget()
        self._services.tell_recovery(m.Remind(self.key, "work", RETRY_SECONDS))

    def close(self) -> None:
        self._store.close()
        # pykka's actor and its ref refer to each other, so what it kept would stay until the next collection.
        self._store = self._services.store.session(self.key)
        self._session = OpenSession(self._store, self)
        self._weighers = (Weigher(), Weigher())
        self._watch(())

    def _perform(self, operation: Callable[[OpenSession, T], R], request: T, create: SessionConfig | None) -> R:
        """Runs an operation on the session as it is now. `create` are the settings for it if it is missing."""
        store = self._store
        tries = 0
        while True:
            tries += 1
            approach = "alone" if self._has_lost_a_commit else _approach(request, tries)
            try:
                self._session.is_new = store.begin(create, approach)
                self._has_lost_a_commit = False
                answer = operation(self._session, request)
                if store.state.changes != self._followed_changes:
                    self._follow_up()
                self._weigh()
                return answer
            except SessionNotFound:
                self._forget()
                raise
            except Stale:
                if tries == _MAX_TRIES:
                    raise
                if not _is_append(request):  # which has changed nothing in memory
                    self._forget()
            finally:
                store.end()

    def _weigh(self) -> None:
        """Has others retired if it has grown. Where the two timelines overlap, it errs on the high side."""
        live, shown = self._store.state.live, self._session.contexts.timeline
        before = self.weight
        self.weight = self._weighers[0].weigh(live)
        self.weight += self._weighers[1].weigh(_NOTHING if shown is live else shown)
        if self.weight // _WEIGHT_STEP_BYTES > before // _WEIGHT_STEP_BYTES:
            self._services.retire_for_memory()

    def _forget(self) -> None:
        self._store.forget()
        self._session = OpenSession(self._store, self)
        self._followed_changes = self._store.state.changes

    def _append_with_others(self, first: requests.Append) -> Appended:
        """Takes along the appends that wait behind this one, so that they share its fsync, and answers those too."""
        letters = self.mailbox.take_while(lambda other: type(other) is requests.Append and other.create == first.create)
        appends = [first, *(letter.message for letter in letters)]
        for letter in letters:
            letter.message = None  # pykka keeps the last of them for as long as the actor is idle
        try:
            own, *others = self._perform(append_together, appends, _NO_SETTINGS if first.create else None)
        except BaseException as error:
            for letter in letters:
                letter.fail(public_error(error))
            raise
        for letter, answer in zip(letters, others, strict=True):
            if isinstance(answer, Conflict):
                letter.fail(answer)
            else:
                letter.answer(answer)
        if isinstance(own, Conflict):
            raise own
        return own

    def _reconcile(self, session: OpenSession, message: m.Reconcile) -> None:
        services = self._services
        if services.options.summarise:
            seconds = reconcile.drop_expired_sieves(session)
            if seconds is not None:
                services.tell_recovery(m.Remind(self.key, "sieve", seconds))
        if reconcile.reconcile_archives(session, message.tidied):
            services.tell_archiver(self.key, m.Work())
        coverage = session.state.coverage
        if not coverage.unsettled and coverage.base and not coverage.base.done.degraded:
            services.tally.note_summarised(self.key)
        if services.options.summarise:
            seconds = reconcile.commit_if_idle(session)
            if seconds is not None:
                services.tell_recovery(m.Remind(self.key, "idle", seconds))

    def _follow_up(self) -> None:
        """Starts whatever the session's new state calls for."""
        services, state = self._services, self._store.state
        self._followed_changes = state.changes
        if not services.options.summarise:
            return
        coverage = state.coverage
        if coverage.unsettled:
            services.tell_archiver(self.key, m.Work())
        if state.needs_repair:
            services.tell_recovery(m.Changed(self.key))
        if state.idle_hinted and state.idle_timeout:
            services.tell_recovery(m.Remind(self.key, "idle", state.idle_timeout))

        # An operator may damage the overview in use, or remove a failure to have it tried now. While Phase 2 is getting
        # on, it changes these too often to be worth a watch.
        oldest = coverage.unsettled[0] if coverage.unsettled else None
        if oldest is None or oldest.failure:
            numbers = [archive.number for archive in (coverage.base, oldest) if archive]
            places = (services.store.watch_of_archive(self.key, number) for number in numbers)
            self._watch(tuple(place for place in places if place))

    def _watch(self, places: tuple[Watchable, ...]) -> None:
        if places != self._watched:
            self._watched = places
            self._services.tell_recovery(m.Watch(self.key, places))

    # The Effects of an operation

    def change_archives(self, known: int, events: Sequence[Event]) -> None:
        self._services.ask_archiver(self.key, m.ChangeArchives(self._store.state.meta.incarnation, known, events))

    def chunk_tokens(self) -> int:
        return self._services.chunk_tokens()

    def committed(self, archive_ids: Sequence[str]) -> None:
        self._services.emit(m.SessionEvent("committed", *self.key, tuple(archive_ids)))

    def messages_removed(self, *, all_of_them: bool) -> None:
        if all_of_them:
            self._forget()
        for listener in self._services.on_removed:
            listener(self.key, None if all_of_them else self._ask_from_inside)

    def look_at(self, key: SessionKey) -> None:
        self._services.tell_recovery(m.Changed(key))

    def recover_from(self, error: Exception) -> None:
        public_error(error)
        self.recover()
        self._has_lost_a_commit = isinstance(error, Stale)

    def _ask_from_inside(self, key: SessionKey, request: requests.Ask[R]) -> R:
        """For a listener that runs within an operation, and would wait for ever in the mailbox."""
        return run_on_session(self._session, request)


def _is_append(request: object) -> bool:
    """Several that are written together come as a list."""
    return type(request) in (requests.Append, list)


def _approach(request: object, tries: int) -> Approach:
    has_just_looked = type(request) is ReadWithRecall and request.supplied is not None  # the second half of one read
    if tries == 1 and (_is_append(request) or has_just_looked):
        return "hopeful"
    if tries > _TRIES_IN_A_RACE or isinstance(request, _NEVER_RACING):
        return "alone"
    return "current"
