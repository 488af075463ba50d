"""The ArchiveActor: alone writes one session's `history/`. It never waits for a model or for the session's lock."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from turnkeep.actors import messages as m
from turnkeep.actors.actor import ActorOfSession
from turnkeep.actors.failures import logger, public_error
from turnkeep.core.keys import SessionKey, archive_id
from turnkeep.core.operations.summarise import Answer, Busy, Order, Phase2
from turnkeep.core.store.files.archives import Archives
from turnkeep.core.summary.contract import SummaryFailed

if TYPE_CHECKING:
    from turnkeep.actors.supervisor import Supervisor

_RETRY_SECONDS = 1


class ArchiveActor(ActorOfSession):
    def __init__(self, supervisor: Supervisor, key: SessionKey) -> None:
        super().__init__(supervisor, key)
        store = supervisor.store
        self._archives = Archives(store.disk, self.folder)
        self._phase2 = Phase2(store, key, supervisor.summariser)
        self._calling = False
        self._unpublished: Answer | None = None  # paid for, so it is kept until the disk takes it

    @property
    def has_work(self) -> bool:
        return self._calling or self._unpublished is not None

    def recover(self) -> None:
        if not self.has_work:
            self._phase2.release()
        self._remind(_RETRY_SECONDS)

    def close(self) -> None:
        self._phase2.release()

    def handle(self, message: Any) -> None:
        match message:
            case m.Seal():
                self._archives.seal(message.number, message.meta, message.messages)
            case m.Unseal():
                self._archives.unseal(message.number)
            case m.Unmark():
                self._archives.remove(message.number, *message.names)
            case m.Answered(None):
                self._calling = False
                self.recover()
            case m.Answered():
                self._calling, self._unpublished = False, message.answer
                self._advance()
            case m.Work() if not self._calling:
                self._advance()

    def on_receive(self, message: Any) -> Any:
        try:
            return super().on_receive(message)
        finally:
            self.supervisor.retire_archiver(self)

    def _advance(self) -> None:
        phase2, supervisor = self._phase2, self.supervisor
        try:
            if answer := self._unpublished:
                published = phase2.publish(answer)
                self._unpublished = None
                if published:
                    self._report(answer)
            order = phase2.next_order()
        except Busy as busy:
            order = busy.seconds
        except FileNotFoundError:  # the session was deleted
            self._unpublished, order = None, _RETRY_SECONDS
        if isinstance(order, Order):
            self._calling = supervisor.scheduler.summarise(partial(self._call, order))
            order = None if self._calling else _RETRY_SECONDS / 4
        elif order is None:
            supervisor.tell_session(self.key, m.Reconcile(tidied=phase2.coverage.count))
        if not self.has_work:
            phase2.release()
        if order is not None:
            self._remind(order)

    def _call(self, order: Order) -> None:
        """Runs in the pool."""
        answer = None
        try:
            answer = self._phase2.call(order)
        except OSError as error:
            public_error(error)
        except Exception as error:
            public_error(error)
            answer = Answer(order, SummaryFailed("bad_answer", f"the summariser raised {type(error).__name__}"))
        finally:
            self.supervisor.deliver(self, m.Answered(answer))

    def _report(self, answer: Answer) -> None:
        supervisor, result, attempt = self.supervisor, answer.result, answer.order.attempt
        ids = tuple(archive_id(archive.number) for archive in attempt.archives)
        supervisor.tally.add(result, degraded=attempt.degraded)
        if isinstance(result, SummaryFailed):
            logger.warning("session %r: %s was not summarised: %s", self.key.id, ids[0], result.cause)
            supervisor.tell_session(self.key, m.Reconcile(), wake=False)
        else:
            supervisor.emit(m.SessionEvent("summarised", *self.key, ids))

    def _remind(self, seconds: float) -> None:
        self.supervisor.tell_recovery(m.Remind(self.key, "work", seconds))
