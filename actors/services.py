"""What an actor knows of the runtime around it. The supervisor provides it, and no actor knows more of that."""

from collections.abc import Callable
from typing import Protocol

from pydantic import PositiveFloat

from turnkeep.actors import messages as m
from turnkeep.actors.actor import Actor
from turnkeep.actors.outage import Outage
from turnkeep.actors.scheduler import Scheduler
from turnkeep.actors.tally import Tally
from turnkeep.core.keys import SessionKey
from turnkeep.core.policies import Positive, Request
from turnkeep.core.store.interface import AskSession, Store
from turnkeep.core.summary.summariser import Summariser

RETRY_SECONDS = 1  # after an error, until the actor is reminded of its work

# Takes what would be told to an ArchiveActor, where Phase 2 is another process's work.
HandOver = Callable[[SessionKey, m.Work | m.ArchivesChanged], None]


class Options(Request):
    """How a runtime uses threads and memory. docs/python.md describes each."""

    summarise: bool = True  # False: do no background work, and leave it all to another runtime
    adopt: bool = True  # False: work only on the sessions that this runtime is asked about
    upgrade: bool = True  # False: a store of an older format stays as it is, and is read-only
    extraction_token_budget: int | None = None
    sweep_seconds: PositiveFloat | None = 30
    watch: bool = True
    max_resident: Positive = 128
    max_resident_bytes: Positive = 256 * 2**20
    retire_after_seconds: float = 300
    mailbox_limit: Positive = 256
    user_quota_bytes: Positive | None = None
    ask_timeout_seconds: PositiveFloat = 60


class Services(Protocol):
    store: Store
    summariser: Summariser
    options: Options
    scheduler: Scheduler
    tally: Tally
    outage: Outage
    hand_over: HandOver | None
    on_removed: list[Callable[[SessionKey, AskSession | None], object]]
    on_sweep: list[Callable[[], object]]

    @property
    def is_closed(self) -> bool: ...
    def ask_archiver(self, key: SessionKey, message: m.ChangeArchives) -> None: ...
    def tell_archiver(self, key: SessionKey, message: m.Work | m.ArchivesChanged) -> None: ...
    def tell_session(self, key: SessionKey, message: m.Reconcile, *, wake: bool = True) -> bool: ...
    def tell_recovery(self, message: m.Reminder) -> None: ...
    def tell(self, actor: Actor, message: object) -> None: ...
    def wake(self, key: SessionKey) -> bool: ...
    def emit(self, event: m.SessionEvent) -> None: ...
    def chunk_tokens(self) -> int: ...
    def resident(self) -> list[SessionKey]: ...
    def retire_for_memory(self) -> None: ...
    def retire_idle(self) -> None: ...
    def retire_archiver(self, key: SessionKey) -> None: ...
