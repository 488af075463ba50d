"""All that the actors are asked and told. An `Ask[R]` is answered with an R."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from turnkeep.core import requests, results
from turnkeep.core.coverage import ArchiveMeta
from turnkeep.core.drafts import Draft
from turnkeep.core.formats import FormatName
from turnkeep.core.messages import Message
from turnkeep.core.operations.summarise import Answer
from turnkeep.core.store.layout import SessionKey
from turnkeep.core.store.session import SessionFiles

R = TypeVar("R")


class Ask(Generic[R]):
    pass


# To a SessionActor


@dataclass(frozen=True)
class Open(Ask[results.SessionInfo]):
    """Applies `config`. `create` says what may be so: a new session, an existing one, or either."""

    config: requests.SessionConfig
    create: Literal["must", "may", "never"]


@dataclass(frozen=True)
class Append(Ask[results.Appended]):
    drafts: Sequence[Draft]
    create: bool = False


@dataclass(frozen=True)
class Commit(Ask[results.Committed]):
    request: requests.CommitRequest


@dataclass(frozen=True)
class ReadContext(Ask[results.Context]):
    request: requests.ContextRequest
    shared: bool = False  # the caller promises not to change the messages


@dataclass(frozen=True)
class ReadHistory(Ask[results.Page]):
    request: requests.HistoryRequest


@dataclass(frozen=True)
class Describe(Ask[results.SessionInfo]):
    pass


@dataclass(frozen=True)
class ListArchives(Ask[list[results.ArchiveInfo]]):
    pass


@dataclass(frozen=True)
class ReadArchive(Ask[results.Archive]):
    archive_id: str
    format: FormatName = "native"


@dataclass(frozen=True)
class Retry(Ask[list[str]]):
    from_archive: str | None = None


@dataclass(frozen=True)
class ListToolResults(Ask[list[results.ToolResult]]):
    request: requests.ListToolResults


@dataclass(frozen=True)
class ReadToolResult(Ask[results.ToolResultPage]):
    tool_result_id: str
    request: requests.ReadToolResult


@dataclass(frozen=True)
class SearchToolResult(Ask[list[results.Match]]):
    tool_result_id: str
    request: requests.SearchToolResult


@dataclass(frozen=True)
class ReadTask(Ask[results.Task]):
    task_id: str


@dataclass(frozen=True)
class ListTasks(Ask[list[results.Task]]):
    limit: int
    status: str | None = None


@dataclass(frozen=True)
class Rewind(Ask[results.SessionInfo]):
    up_to_message_id: str | None


@dataclass(frozen=True)
class Fork(Ask[None]):
    session_id: str
    up_to_message_id: str | None


@dataclass(frozen=True)
class Delete(Ask[None]):
    pass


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
