"""The backend that runs in this process: a store, and the actors that work on it."""

import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from turnkeep.actors.messages import SessionEvent
from turnkeep.actors.pacing import PacingClock
from turnkeep.actors.scheduler import Scheduler
from turnkeep.actors.services import Options
from turnkeep.actors.supervisor import Supervisor
from turnkeep.core import requests, tracing
from turnkeep.core.errors import SessionNotFound, TurnkeepError
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.operations.dispatch import ask_session, run_for_user
from turnkeep.core.redaction.caches import forget_cached_texts
from turnkeep.core.search.embedding_models import EmbeddingModel
from turnkeep.core.search.embeddings import Embedder
from turnkeep.core.search.recaller import Recaller
from turnkeep.core.search.searcher import Searcher
from turnkeep.core.store.interface import Store
from turnkeep.core.store.opening import store_at
from turnkeep.core.summary.summariser import Summariser
from turnkeep.elsewhere import Elsewhere, EmbedderElsewhere
from turnkeep.index_upkeep import IndexUpkeep
from turnkeep.quotas import Quotas
from turnkeep.request_spans import ask_in_span
from turnkeep.waiting import pauses

R = TypeVar("R")


class Engine:
    """A Backend. `data` is what the host has named or, from the chaos kit, a store."""

    def __init__(
        self,
        data: str | os.PathLike[str] | Store,
        summariser: Summariser,
        options: Options,
        scheduler: Scheduler | None = None,
        listeners: Iterable[Callable[[SessionEvent], object]] = (),
        embedding_model: EmbeddingModel | None = None,
        *,
        reads_ahead: bool = True,
        elsewhere: Elsewhere | None = None,
    ) -> None:
        """Without `reads_ahead`, no thread works on a search index in the background."""
        if isinstance(data, str | os.PathLike):
            data = store_at(data, PacingClock(), upgrade=options.upgrade)
        self.store = data
        self.store.open()
        if self.store.is_read_only:
            options = options.model_copy(update={"summarise": False})
        self.supervisor = Supervisor(self.store, summariser, options, scheduler or Scheduler())
        self.supervisor.listeners.extend(listeners)
        self._elsewhere = elsewhere
        if elsewhere:
            self.supervisor.hand_over = elsewhere.tell_archiver
        self.embedder: Embedder | None = None
        if embedding_model and elsewhere:
            self.embedder = EmbedderElsewhere(embedding_model, self.store.clock, elsewhere)
        elif embedding_model:
            self.embedder = Embedder(embedding_model, self.store.clock)
        self.upkeep = IndexUpkeep(self.supervisor, self.embedder, reads_ahead=reads_ahead, elsewhere=elsewhere)
        self.searcher = Searcher(self.store, self.supervisor.ask, self.upkeep.before_search, self.embedder)
        self.recaller = Recaller(self.store, self.supervisor.ask, self.upkeep.used, self.embedder)
        self._quotas = None
        if options.user_quota_bytes:
            self._quotas = Quotas(self.store, self.supervisor.ask, options.user_quota_bytes)
        # No actor refers to the engine, so it goes with the last Runtime or Session that does.
        self._when_dropped = weakref.finalize(self, _close_in_background, self.upkeep, self.supervisor)
        self._when_dropped.atexit = False
        if scheduler:  # whoever brings one decides when things run
            self._when_dropped.detach()
        self.supervisor.start()

    def ask(self, key: SessionKey, request: requests.Ask[R]) -> R:
        if tracing.is_on():
            return ask_in_span(self._ask, key, request)
        return self._ask(key, request)

    def _ask(self, key: SessionKey, request: requests.Ask[R]) -> R:
        if self._quotas:
            self._quotas.check(key, request)
        return ask_session(self, key, request)

    def ask_actor(self, key: SessionKey, request: requests.Ask[R]) -> R:
        return self.supervisor.ask(key, request)

    def is_embedding(self, key: SessionKey) -> bool:
        return self.upkeep.is_embedding(key)

    def ask_user(self, owner: UserKey, request: requests.UserAsk[R]) -> R:
        try:
            return run_for_user(self, owner, request)
        except KeyboardInterrupt as interrupt:
            traceback.clear_frames(interrupt.__traceback__)  # they may hold the search index's lock
            raise

    def erase(self, owner: UserKey) -> None:
        self.store.erase_user(owner)
        forget_cached_texts()
        for key in self.supervisor.resident():
            if key.owner == owner:
                with suppress(SessionNotFound):
                    self.ask(key, requests.Describe())  # so that its actor finds it gone, and lets go of it

    def last_error(self) -> str | None:
        """The summariser's, until a call succeeds."""
        if self._elsewhere:
            return self._elsewhere.last_error()
        return self.supervisor.tally.last_error

    def wait_for_summaries(self, seconds: float) -> None:
        """Until the sessions that it works on, and that have work due now, are covered or the time is up."""
        options = self.supervisor.options
        if self.supervisor.is_closed or not options.summarise:
            return
        keys = [hint.key for hint in self.store.hints() if hint.kind == "work"]
        if not options.adopt:
            keys = list(set(keys).intersection(self.supervisor.resident()))
        for pause in pauses(seconds):
            time.sleep(pause)
            while keys and not self._has_uncovered(keys[-1]):
                keys.pop()
            if not keys:
                return

    def _has_uncovered(self, key: SessionKey) -> bool:
        try:
            return self.ask(key, requests.Describe()).uncovered_archives > 0
        except TurnkeepError:  # a session that is gone or unreadable is no reason not to close
            return False

    def close(self) -> None:
        _close(self.upkeep, self.supervisor)
        self._when_dropped.detach()


def _close(upkeep: IndexUpkeep, supervisor: Supervisor) -> None:
    upkeep.close()
    supervisor.close()
    supervisor.store.close()


def _close_in_background(upkeep: IndexUpkeep, supervisor: Supervisor) -> None:
    """The collector calls this on any thread, which may hold a lock that closing needs."""
    threading.Thread(target=_close, args=(upkeep, supervisor), name="turnkeep-closing", daemon=True).start()
