"""All that the actors are asked and told. An `Ask[R]` is answered with an R."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from turnkeep.core import results
from turnkeep.core.archive.coverage import ArchiveMeta
from turnkeep.core.keys import SessionKey
from turnkeep.core.messages.message import Message
from turnkeep.core.operations.summarise import Answer
from turnkeep.core.requests import Ask
from turnkeep.core.store.files.session import SessionFiles

R = TypeVar("R")


# To a SessionActor


@dataclass(frozen=True)
class ReadTask(Ask[results.Task]):
    task_id: str


@dataclass(frozen=True)
class ListTasks(Ask[list[results.Task]]):
    limit: int
    status: str | None = None


@dataclass(frozen=True)
class Inspect(Ask[R]):
    """Runs `look` under the session's lock. It must be quick, and must not ask the same session."""

    look: Callable[[SessionFiles], R]


@dataclass(frozen=True)
class Reconcile:
    """Look at the directory, and do what it calls for. `tidied`: Phase 2 had nothing to do at this archive count."""

    tidied: int | None = None


# To an ArchiveActor


@dataclass(frozen=True)
class Seal(Ask[None]):
    number: int
    meta: ArchiveMeta
    messages: Sequence[Message]


@dataclass(frozen=True)
class Unseal(Ask[None]):
    number: int


@dataclass(frozen=True)
class Unmark(Ask[None]):
    number: int
    names: tuple[str, ...]


@dataclass(frozen=True)
class Work:
    pass


@dataclass(frozen=True)
class Answered:
    answer: Answer | None  # None: the archives could not be read


# To the RecoveryActor


@dataclass(frozen=True)
class Remind:
    key: SessionKey
    reason: Literal["work", "idle"]
    seconds: float


@dataclass(frozen=True)
class Watch:
    key: SessionKey
    folders: tuple[str, ...]


@dataclass(frozen=True)
class Changed:
    key: SessionKey


@dataclass(frozen=True)
class HintSeen:
    name: str


@dataclass(frozen=True)
class Sweep:
    pass


@dataclass(frozen=True)
class Tick:
    pass


# To the host


@dataclass(frozen=True)
class SessionEvent:
    """A commit has sealed these archives, or Phase 2 has covered them."""

    kind: Literal["committed", "summarised"]
    account: str
    user: str
    session_id: str
    archive_ids: tuple[str, ...]
