"""Starts actors on demand, carries messages to them, and retires them. One lock covers all three."""

import os
import resource
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import pykka
from pydantic import PositiveFloat

from turnkeep.actors import messages as m
from turnkeep.actors.actor import Actor
from turnkeep.actors.archive import ArchiveActor
from turnkeep.actors.failures import logger
from turnkeep.actors.recovery import RecoveryActor
from turnkeep.actors.scheduler import Scheduler
from turnkeep.actors.session import SessionActor
from turnkeep.actors.tally import Tally
from turnkeep.core import requests
from turnkeep.core.errors import Closed, Overloaded, Timeout
from turnkeep.core.keys import SessionKey
from turnkeep.core.pacing import SHORT_MESSAGES, hurried
from turnkeep.core.policies import Positive, Request
from turnkeep.core.store.files.session import SessionFiles
from turnkeep.core.store.files.store import Store
from turnkeep.core.summary.summariser import MAX_INPUT_TOKENS, Summariser

R = TypeVar("R")

_CLOSE_SECONDS = 10
_DESCRIPTORS_PER_SESSION = 6  # two of its own; the rest are left to the host


class Options(Request):
    summarise: bool = True  # False: do no background work, and leave it all to another runtime
    adopt: bool = True  # False: work only on the sessions that this runtime is asked about
    extraction_token_budget: int | None = None
    sweep_seconds: PositiveFloat | None = 30
    watch: bool = True
    max_resident: Positive = 128
    retire_after_seconds: float = 300
    mailbox_limit: Positive = 256
    ask_timeout_seconds: PositiveFloat = 60


class Supervisor:
    _sessions: OrderedDict[SessionKey, SessionActor]  # least recently used first
    _archivers: dict[SessionKey, ArchiveActor]

    def __init__(self, store: Store, summariser: Summariser, options: Options, scheduler: Scheduler) -> None:
        self.store, self.summariser, self.options, self.scheduler = store, summariser, options, scheduler
        self.listeners: list[Callable[[m.SessionEvent], object]] = []
        self.on_removed: list[Callable[[SessionKey, SessionFiles | None], object]] = []  # under the session's lock
        self.on_sweep: list[Callable[[], object]] = []
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._room = options.max_resident
        if descriptors > 0:
            self._room = max(1, min(self._room, descriptors // _DESCRIPTORS_PER_SESSION))
        self._closed = False
        self._forget_actors()
        _supervisors.add(self)

    def start(self) -> None:
        with self._lock:
            self._start_recovery()

    def ask(self, key: SessionKey, message: requests.Ask[R]) -> R:
        with self._lock:
            if self._closed:
                raise Closed("this runtime is closed")
            actor = self._sessions.get(key)
            if actor is None:
                actor = self._start_session(key)
            else:
                self._sessions.move_to_end(key)
            actor.used_at = self.store.clock.monotonic()
            reply = None if actor.try_turn() else actor.actor_ref.ask(message, block=False)
        if reply is not None:
            return self._await(actor, reply)  # type: ignore[no-any-return]
        try:
            if type(message) is requests.Append and len(message.drafts) <= SHORT_MESSAGES:
                hurried.add(threading.get_ident())
            return actor.run(message)  # type: ignore[no-any-return]
        finally:
            hurried.discard(threading.get_ident())
            actor.turn.release()

    def ask_archiver(self, key: SessionKey, message: requests.Ask[None]) -> None:
        """The caller's lock has to outlast the write, so a request that has started is waited for to its end."""
        with self._lock:
            actor = self._archiver(key)
            reply = None if actor.try_turn() else actor.actor_ref.ask(message, block=False)
        if reply is None:
            try:
                actor.run(message)
            finally:
                actor.turn.release()
            return
        try:
            self._await(actor, reply)
        except Overloaded:
            raise
        except BaseException:
            if not actor.actor_inbox.withdraw(reply):
                with suppress(Exception):
                    self.scheduler.wait(actor, reply, threading.TIMEOUT_MAX)
            raise

    def tell_session(self, key: SessionKey, message: m.Reconcile, *, wake: bool = True) -> bool:
        """`wake` starts the session's actor if need be, unless every resident one is busy."""
        with self._lock:
            actor = self._sessions.get(key)
            if actor is None and wake and not self._closed and self._make_room():
                actor = self._start_session(key)
                self._sessions.move_to_end(key, last=False)
            if actor:
                actor.actor_ref.tell(message)
            return actor is not None

    def tell_archiver(self, key: SessionKey, message: m.Work) -> None:
        with self._lock:
            if self.options.summarise and not self._closed:
                self._archiver(key).actor_ref.tell(message)

    def tell_recovery(self, message: object) -> None:
        if self._recovery:
            self.deliver(self._recovery, message)

    def deliver(self, actor: Actor, message: object) -> None:
        with suppress(pykka.ActorDeadError):
            actor.actor_ref.tell(message)

    def wake(self, key: SessionKey) -> bool:
        """An answer may be waiting to be published even though its session is gone or cannot be read."""
        if (archiver := self._archivers.get(key)) and archiver.has_work:
            self.deliver(archiver, m.Work())
        return self.tell_session(key, m.Reconcile())

    def emit(self, event: m.SessionEvent) -> None:
        for listener in self.listeners:
            if not self.scheduler.call_back(partial(listener, event)):
                logger.warning("a callback is too slow, so it has missed an event")

    def removed(self, key: SessionKey, files: SessionFiles | None = None) -> None:
        """`files` is what a rewind has left."""
        for hook in self.on_removed:
            hook(key, files)

    def swept(self) -> None:
        for hook in self.on_sweep:
            hook()

    def chunk_tokens(self) -> int:
        return min(self.summariser.input_tokens(), self.options.extraction_token_budget or MAX_INPUT_TOKENS)

    def resident(self) -> list[SessionKey]:
        with self._lock:
            return list(self._sessions)

    def actors(self) -> list[Actor]:
        with self._lock:
            return [*self._sessions.values(), *self._archivers.values(), *filter(None, [self._recovery])]

    def retire_idle(self) -> None:
        horizon = self.store.clock.monotonic() - self.options.retire_after_seconds
        with self._lock:
            for actor in list(self._sessions.values()):
                if actor.used_at is None or actor.used_at <= horizon:
                    self._retire(actor)
        for archiver in list(self._archivers.values()):
            self.retire_archiver(archiver)

    def retire_archiver(self, actor: ArchiveActor) -> None:
        with self._lock:
            if self._archivers.get(actor.key) is actor and not actor.has_work and actor.try_turn():
                if not actor.has_work:
                    del self._archivers[actor.key]
                    actor.stop()
                actor.turn.release()

    def close(self) -> None:
        """Answers what is queued. A Phase 2 call in flight is dropped, and the next runtime makes it again."""
        with self._lock:
            self._closed = True
            sessions, self._sessions = list(self._sessions.values()), OrderedDict()
        self.scheduler.close()
        self._stop([*sessions, *filter(None, [self._recovery])])
        with self._lock:
            archivers, self._archivers = list(self._archivers.values()), {}
        self._stop(list(archivers))

    def _stop(self, actors: list[Actor]) -> None:
        deadline = self.store.clock.monotonic() + _CLOSE_SECONDS
        for actor, reply in [(actor, actor.actor_ref.stop(block=False)) for actor in actors]:
            with suppress(pykka.Timeout):
                self.scheduler.wait(actor, reply, max(0.0, deadline - self.store.clock.monotonic()))

    def _await(self, actor: Actor, reply: pykka.Future[Any]) -> Any:
        seconds = self.options.ask_timeout_seconds
        try:
            return self.scheduler.wait(actor, reply, seconds)
        except pykka.Timeout:
            if actor.actor_inbox.withdraw(reply):
                raise Overloaded(f"the session was busy for {seconds:g} s, and nothing was done; try again") from None
            raise Timeout(f"the session did not answer within {seconds:g} s") from None

    def _start_session(self, key: SessionKey) -> SessionActor:
        if self._recovery is None:
            self._start_recovery()
        self._make_room()
        actor = SessionActor(self, key)
        self.scheduler.start(actor)
        self._sessions[key] = actor
        return actor

    def _start_recovery(self) -> None:
        self._recovery: RecoveryActor | None = RecoveryActor(self)
        self.scheduler.start(self._recovery)

    def _archiver(self, key: SessionKey) -> ArchiveActor:
        if key not in self._archivers:
            actor = ArchiveActor(self, key)
            self.scheduler.start(actor)
            self._archivers[key] = actor
        return self._archivers[key]

    def _make_room(self) -> bool:
        while len(self._sessions) >= self._room:
            if not any(self._retire(actor) for actor in self._sessions.values()):
                return False
        return True

    def _retire(self, actor: SessionActor) -> bool:
        if not actor.try_turn():
            return False
        del self._sessions[actor.key]
        try:
            actor.close()  # here, so that a rush of new sessions cannot outrun the closing of old ones
        finally:
            actor.turn.release()
            actor.stop()
        return True

    def _forget_actors(self) -> None:
        self._lock = threading.Lock()
        self._sessions = OrderedDict()
        self._archivers = {}
        self._recovery = None
        self.tally = Tally()


_supervisors: weakref.WeakSet[Supervisor] = weakref.WeakSet()


def _start_afresh() -> None:
    """A forked child has its parent's actors but not their threads. It starts its own when first asked."""
    for supervisor in _supervisors:
        supervisor._forget_actors()
        supervisor.scheduler.reset()


os.register_at_fork(after_in_child=_start_afresh)
