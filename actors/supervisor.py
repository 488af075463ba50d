"""Starts actors on demand, carries messages to them, and retires them.

One lock covers all three, so a message can never be sent to an actor that is being retired. It is held only for a
moment, and never while waiting for an actor.

Waking an actor's thread and being woken by it costs half as much as an fsync. So a caller that finds the SessionActor
idle does its work itself, holding the same `busy` lock that the actor's thread takes.
"""

import resource
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import pykka

from turnkeep.actors import messages as m
from turnkeep.actors.actor import Actor
from turnkeep.actors.archive import ArchiveActor
from turnkeep.actors.failures import logger
from turnkeep.actors.mailbox import Letter, Reply
from turnkeep.actors.outage import Outage
from turnkeep.actors.pacing import SHORT_MESSAGES, PacingClock
from turnkeep.actors.recovery import RecoveryActor
from turnkeep.actors.scheduler import Scheduler
from turnkeep.actors.services import HandOver, Options
from turnkeep.actors.session import SessionActor
from turnkeep.actors.tally import Tally
from turnkeep.core import forks, requests
from turnkeep.core.errors import Closed, Overloaded, Timeout, TurnkeepError
from turnkeep.core.keys import SessionKey
from turnkeep.core.store.interface import AskSession, Store
from turnkeep.core.summary.summariser import MAX_INPUT_TOKENS, Summariser

R = TypeVar("R")

_CLOSE_SECONDS = 10
_FINISH_SECONDS = 2  # for the built-in summariser, and for writing an answer that has come
_DESCRIPTORS_PER_SESSION = 6  # two of its own; the rest are left to the host


class Supervisor:
    """The actors of one runtime. It is also their `Services`."""

    _sessions: OrderedDict[SessionKey, SessionActor]  # least recently used first
    _archivers: dict[SessionKey, ArchiveActor]
    _recovery: RecoveryActor | None

    def __init__(self, store: Store, summariser: Summariser, options: Options, scheduler: Scheduler) -> None:
        self.store = store
        self.summariser = summariser
        self.options = options
        self.scheduler = scheduler
        self.hand_over: HandOver | None = None  # set it before `start`
        self.listeners: list[Callable[[m.SessionEvent], object]] = []
        self.on_removed: list[Callable[[SessionKey, AskSession | None], object]] = []  # run inside the session's actor
        self.on_sweep: list[Callable[[], object]] = []
        self._max_resident = _resident_limit(options)
        self._urgent = store.clock.urgent if isinstance(store.clock, PacingClock) else set()
        self._closed = False
        self.forget_actors()
        forks.in_child(self, Supervisor.forget_actors)

    def start(self) -> None:
        with self.lock:
            self._recovery = self.scheduler.start(RecoveryActor, self)

    # Carrying messages

    def ask(self, key: SessionKey, request: requests.Ask[R]) -> R:
        thread = threading.get_ident()
        held: list[bool] = []
        try:
            with self.lock:
                if self._closed:
                    raise Closed("this runtime is closed")
                actor = self._sessions.get(key)
                if actor is None:
                    actor = self._start_session(key)
                else:
                    self._sessions.move_to_end(key)
                actor.used_at = self.store.clock.monotonic()
                actor.try_occupy(held)
                if not held:
                    letter = self._send(actor, request)
            if not held:
                return self._await(actor, letter)  # type: ignore[no-any-return]
            if type(request) is requests.Append and len(request.drafts) <= SHORT_MESSAGES:
                self._urgent.add(thread)
            return actor.run(request)  # type: ignore[no-any-return]
        finally:
            if held:
                try:
                    self._urgent.discard(thread)
                finally:
                    actor.busy.release()  # type: ignore[union-attr]

    def ask_archiver(self, key: SessionKey, message: m.ChangeArchives) -> None:
        """The sender's hold on the session has to outlast the change, so one that has begun is seen to its end."""
        letter = Letter(message, Reply())
        actor = None
        try:
            with self.lock:
                actor = self._archiver(key)
                self.scheduler.send(actor, letter)
            self._await(actor, letter)
        except BaseException:
            if actor and not actor.mailbox.withdraw(letter) and actor.mailbox.in_hand is letter:
                with suppress(Exception):
                    self.scheduler.wait(actor, letter, threading.TIMEOUT_MAX)
            raise

    def tell_session(self, key: SessionKey, message: m.Reconcile, *, wake: bool = True) -> bool:
        """Returns whether it has an actor. `wake` starts one if need be, unless every resident one is busy."""
        with self.lock:
            actor = self._sessions.get(key)
            if actor is None and wake and not self._closed and self._make_room():
                actor = self._start_session(key)
                self._sessions.move_to_end(key, last=False)  # no host has asked for it, so it is the first to go
            if actor:
                self.tell(actor, message)
            return actor is not None

    def tell_archiver(self, key: SessionKey, message: m.Work | m.ArchivesChanged) -> None:
        if self.hand_over:
            self.hand_over(key, message)
            return
        with self.lock:
            if self.options.summarise and not self._closed:
                self.tell(self._archiver(key), message)

    def tell_recovery(self, message: m.Reminder) -> None:
        if self._recovery:
            self.tell(self._recovery, message)

    def tell(self, actor: Actor, message: object) -> None:
        self.scheduler.send(actor, Letter(message))

    def wake(self, key: SessionKey) -> bool:
        """Has a session reconciled. Returns False if there is no room for its actor yet."""
        archiver = self._archivers.get(key)
        if archiver and archiver.has_work:  # its answer must be published or dropped, even if the session is gone
            self.tell(archiver, m.Work())
        return self.tell_session(key, m.Reconcile())

    def emit(self, event: m.SessionEvent) -> None:
        """Tells the host."""
        for listener in self.listeners:
            if not self.scheduler.call_back(partial(listener, event)):
                logger.warning("a callback is too slow, so it has missed an event")

    def _send(self, actor: Actor, message: object) -> Letter:
        letter = Letter(message, Reply())
        self.scheduler.send(actor, letter)
        return letter

    def _await(self, actor: Actor, letter: Letter) -> Any:
        seconds = self.options.ask_timeout_seconds
        try:
            return self.scheduler.wait(actor, letter, seconds)
        except pykka.Timeout:
            if actor.mailbox.withdraw(letter):
                raise Overloaded(f"the session was busy for {seconds:g} s, and nothing was done; try again") from None
            raise Timeout(f"the session did not answer within {seconds:g} s") from None

    # What there is

    @property
    def is_closed(self) -> bool:
        return self._closed

    def chunk_tokens(self) -> int:
        return min(self.summariser.input_tokens(), self.options.extraction_token_budget or MAX_INPUT_TOKENS)

    def resident(self) -> list[SessionKey]:
        with self.lock:
            return list(self._sessions)

    def actors(self) -> list[Actor]:
        with self.lock:
            return [*self._sessions.values(), *self._archivers.values(), *filter(None, [self._recovery])]

    # Starting and retiring

    def retire_idle(self) -> None:
        horizon = self.store.clock.monotonic() - self.options.retire_after_seconds
        with self.lock:
            for actor in list(self._sessions.values()):
                if actor.used_at is None or actor.used_at <= horizon:
                    self._retire(actor)
        for key in list(self._archivers):
            self.retire_archiver(key)

    def retire_for_memory(self) -> None:
        """The least recently used go first. Those that are busy stay, and so does the one that asks."""
        with self.lock:
            excess = sum(actor.weight for actor in self._sessions.values()) - self.options.max_resident_bytes
            for actor in list(self._sessions.values()):
                if excess <= 0:
                    break
                if self._retire(actor):
                    excess -= actor.weight

    def retire_archiver(self, key: SessionKey) -> None:
        """Unless it has work."""
        with self.lock:
            actor = self._archivers.get(key)
            if actor is None:
                return
            held: list[bool] = []
            try:
                actor.try_occupy(held)
                if held and not actor.has_work:
                    del self._archivers[key]
                    self.tell(actor, m.Stop())
            finally:
                if held:
                    actor.busy.release()

    def close(self) -> None:
        """Answers what is queued. An ArchiveActor that waits for a model stays, and retires when it has published."""
        with self.lock:
            self._closed = True
            sessions = list(self._sessions.values())
            self._sessions.clear()
        self._stop([*sessions, *filter(None, [self._recovery])])
        with self.lock:  # only now, since the sessions' last requests may have needed them
            archivers = list(self._archivers.values())
        deadline = self.store.clock.monotonic() + _FINISH_SECONDS
        for archiver in archivers:
            with suppress(pykka.Timeout, TurnkeepError):  # after this it starts no call, and retires once it has none
                self.scheduler.wait(archiver, self._send(archiver, m.Finish()), self._left_until(deadline))
        self.scheduler.close()
        for archiver in archivers:
            with suppress(pykka.Timeout):
                if not archiver.waits_for_model:
                    self.scheduler.wait(archiver, archiver.stopped, self._left_until(deadline))
            archiver.is_left_behind = True

    def forget_actors(self) -> None:
        """A forked child has its parent's actors but not their threads. It starts its own when first asked."""
        self.lock = threading.Lock()
        self._sessions = OrderedDict()
        self._archivers = {}
        self._recovery = None
        self._urgent.clear()
        self.tally = Tally()
        self.outage = Outage(self.store.clock)

    def _stop(self, actors: Sequence[Actor]) -> None:
        deadline = self.store.clock.monotonic() + _CLOSE_SECONDS
        letters = [self._send(actor, m.Stop()) for actor in actors]
        for actor, letter in zip(actors, letters, strict=True):
            with suppress(pykka.Timeout, TurnkeepError):
                self.scheduler.wait(actor, letter, self._left_until(deadline))

    def _left_until(self, deadline: float) -> float:
        return max(0.0, deadline - self.store.clock.monotonic())

    def _start_session(self, key: SessionKey) -> SessionActor:
        if self._recovery is None:
            self._recovery = self.scheduler.start(RecoveryActor, self)
        self._make_room()
        self._sessions[key] = self.scheduler.start(SessionActor, self, key)
        return self._sessions[key]

    def _archiver(self, key: SessionKey) -> ArchiveActor:
        if key not in self._archivers:
            self._archivers[key] = self.scheduler.start(ArchiveActor, self, key)
        return self._archivers[key]

    def _make_room(self) -> bool:
        """Returns False if there is none to be had, as every resident session is busy."""
        while len(self._sessions) >= self._max_resident:
            if not any(self._retire(actor) for actor in self._sessions.values()):
                return False
        return True

    def _retire(self, actor: SessionActor) -> bool:
        held: list[bool] = []
        try:
            actor.try_occupy(held)
            if held:
                del self._sessions[actor.key]
                self.tell(actor, m.Stop())
                actor.close()  # here, so that a rush of new sessions cannot outrun the closing of old ones
        except BaseException:
            if actor.key not in self._sessions:
                self.tell(actor, m.Stop())
            raise
        finally:
            if held:
                actor.busy.release()
        return bool(held)


def _resident_limit(options: Options) -> int:
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors <= 0:  # there is no limit
        return options.max_resident
    return max(1, min(options.max_resident, descriptors // _DESCRIPTORS_PER_SESSION))
