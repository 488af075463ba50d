"""What can be asked of a session or of a user. A request is also the message that carries the question to an actor.

Each has one model, which Python, HTTP, MCP and the command line all parse their arguments with.
Each also has a row in `operations/table.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import Field, SkipValidation, model_validator

from turnkeep.core import results
from turnkeep.core.counting.receipt import Receipt
from turnkeep.core.formats import FormatName
from turnkeep.core.formats.earlier import ELSEWHERE
from turnkeep.core.labels import MetadataFilter
from turnkeep.core.messages.drafts import Draft, drafts_of
from turnkeep.core.policies import Budgeted, Count, ModelName, Positive, Request, Retention, SessionConfig

R = TypeVar("R")

SearchKinds = tuple[Literal["message", "memory"], ...]
DEFAULT_SEARCH_KINDS: SearchKinds = ("message", "memory")


class Ask(Generic[R]):
    """A message to one session, which is answered with an R."""

    __slots__ = ()


class UserAsk(Generic[R]):
    """A request about all the sessions of one user, which is answered with an R."""

    __slots__ = ()


class Open(Request, Ask[results.SessionInfo]):
    """Applies `config`. `create` says whether the session must be new, may be, or must exist already."""

    config: SessionConfig = Field(default_factory=SessionConfig)
    create: Literal["must", "may", "never"] = "may"


@dataclass(frozen=True)
class Append(Ask[results.Appended]):
    """Stores messages that `drafts_of` has checked already, which is why this one is no model."""

    drafts: Sequence[Draft]
    create: bool = False
    expect_last: str | None = None
    receipt: str | None = None  # of the context that a reply answers
    learns: bool = True  # a reply's usage says how the provider counts this session's contexts

    def __post_init__(self) -> None:
        """A bad receipt is refused here, since later it would fail the appends that are written with this one."""
        if self.receipt and self.receipt != ELSEWHERE:
            Receipt.parse(self.receipt)


EXPECT_LAST = 'Refuse with a conflict unless this is the id of the newest message. "" expects no messages.'

SyncMode = Literal["whole", "auto"]


class _HostList(Request):
    """A host's list of messages, and what it stands for. The session checks the messages, as it knows most already."""

    messages: SkipValidation[list[Any]]
    format: FormatName = "native"
    after: str | None = Field(default=None, description="The list is the conversation after this message id.")
    mode: SyncMode = Field(
        default="whole", description="auto works out whether it is all of that, its later Turns, or new messages."
    )
    keep_steps: bool = Field(default=True, description="A Turn that comes back without its tool Steps keeps them.")

    @model_validator(mode="after")
    def _is_a_list(self) -> Self:
        if not isinstance(self.messages, list):
            raise ValueError(f"messages: expected a list, got {type(self.messages).__name__}")
        return self


class Compare(_HostList, Ask[results.Compared]):
    pass


class Sync(_HostList, Ask[results.Synced]):
    ids: list[Any] | None = Field(default=None, description="One for each message, used for those that are new.")
    created_at: list[Any] | None = Field(default=None, description="One for each message, likewise.")
    usage: list[Any] | None = Field(default=None, description="Likewise. It adds to the totals, and moves no budget.")
    made_elsewhere: bool = Field(
        default=False, description="New replies followed a prompt that the list lacks: send none of their thinking."
    )
    expect_last: str | None = Field(default=None, description=EXPECT_LAST)

    @model_validator(mode="after")
    def _one_for_each(self) -> Self:
        for name, column in (("ids", self.ids), ("created_at", self.created_at), ("usage", self.usage)):
            if column is not None and len(column) != len(self.messages):
                raise ValueError(f"{name}: expected a list with one for each of the {len(self.messages)} messages")
        return self

    def drafts(self, start: int = 0) -> list[Draft]:
        """Of the messages from this index on."""
        ids = self.ids and self.ids[start:]
        times = self.created_at and self.created_at[start:]
        usage = self.usage and self.usage[start:]
        return drafts_of(self.messages[start:], self.format, ids, created_at=times, first_index=start, usage=usage)


class ListBranches(Request, Ask[list[results.BranchInfo]]):
    pass


class Switch(Request, Ask[results.Synced]):
    branch_id: str


class Describe(Request, Ask[results.SessionInfo]):
    pass


class Commit(Retention, Ask[results.Committed]):
    up_to_message_id: str | None = Field(default=None, description="Archive through this message.")
    commit_message_count: Positive | None = Field(default=None, description="Archive the oldest N live messages.")
    enable_working_memory: bool | None = Field(default=None, description="False hides what is archived, unsummarised.")
    reset_context: bool = Field(default=False, description="Archive everything and empty the context at once.")

    @property
    def has_boundary(self) -> bool:
        return self.up_to_message_id is not None or self.commit_message_count is not None

    @model_validator(mode="after")
    def _one_way_to_choose(self) -> Self:
        ways = {
            "up_to_message_id": self.up_to_message_id is not None,
            "commit_message_count": self.commit_message_count is not None,
            "reset_context": self.reset_context,
            "retention_mode" if self.retention_mode else "keep_recent_count": bool(
                self.retention_mode or self.keep_recent_count
            ),
        }
        chosen = [name for name, given in ways.items() if given]
        if len(chosen) > 1:
            raise ValueError(f"{' and '.join(chosen)} each choose what is archived; pass only one")
        return self


class ReadContext(Budgeted, Ask[results.Context]):
    token_budget: Count | None = Field(
        default=None, description="Default: the session's, else 128,000. 0: stats alone."
    )
    format: FormatName = "native"
    tools: list[Any] | None = Field(default=None, description="Tool schemas, whose tokens come out of the budget.")
    cache_breakpoints: bool = Field(default=False, description="Mark the prefix for Anthropic's prompt cache.")
    model: ModelName | None = Field(default=None, description="Whom it is for. Default: the session's model.")


class ReadSharedContext(ReadContext):
    """The same without the copies, for a caller that only serialises the messages and never changes them."""


class Tighten(Request, Ask[results.Tightened]):
    input_tokens: Positive | None = Field(default=None, description="What the provider counted, if it said.")
    window: Positive | None = Field(default=None, description="What it takes, if it said.")
    reply_tokens: Count | None = Field(default=None, description="The reply that must fit in that too.")
    receipt: str | None = Field(default=None, description="That of the context which it refused.")


class ReadHistory(Request, Ask[results.Page]):
    after: str | None = Field(default=None, description="Start after this message id.")
    limit: Annotated[int, Field(ge=1, le=10_000)] = 1000
    last: Count | None = Field(default=None, description="Start this many messages before the end.")
    through: str | None = Field(default=None, description="Take this message id as the end.")
    format: FormatName = "native"
    reasoning: bool = Field(default=True, description="Include reasoning that is still kept.")

    @model_validator(mode="after")
    def _one_start(self) -> Self:
        if self.after is not None and self.last is not None:
            raise ValueError("after and last each choose where to start; pass only one")
        return self


class ListArchives(Request, Ask[list[results.ArchiveInfo]]):
    pass


class ReadArchive(Request, Ask[results.Archive]):
    archive_id: str = Field(description="Such as archive_001.")
    format: FormatName = "native"


class Retry(Request, Ask[list[str]]):
    from_archive: str | None = Field(default=None, description="Summarise again from this archive on.")


class ListToolResults(Request, Ask[list[results.ToolResult]]):
    tool_name: str | None = None
    limit: Positive = 50


class ReadToolResult(Request, Ask[results.ToolResultPage]):
    tool_result_id: str
    offset: Count = 0
    limit: Annotated[int, Field(ge=-1, le=2**40)] = Field(default=20_000, description="In code points; -1 for all.")


class SearchToolResult(Request, Ask[list[results.Match]]):
    tool_result_id: str
    q: Annotated[str, Field(min_length=1, max_length=4000)]
    limit: Annotated[int, Field(ge=1, le=1000)] = 20
    context_chars: Annotated[int, Field(ge=0, le=10_000)] = 300


class Rewind(Request, Ask[results.SessionInfo]):
    up_to_message_id: str | None = Field(description="The last message to keep. null removes them all.")


class Unpin(Request, Ask[results.Unpinned]):
    name: Annotated[str, Field(min_length=1, max_length=256, description="As it was given in `pinned`.")]


class Remove(Request, Ask[results.Removal]):
    message_id: str


class _Redaction(Request):
    text: str = Field(max_length=10_000, repr=False, description="Matched exactly, and as JSON escapes it.")

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.text.strip():
            raise ValueError("text: it is blank; give the text to redact")
        return self


class Redact(_Redaction, Ask[results.Redacted]):
    pass


class RedactForUser(_Redaction, UserAsk[results.Redacted]):
    pass


class Fork(Request, Ask[None]):
    session_id: str = Field(description="The copy's.")
    up_to_message_id: str | None = Field(default=None, description="The last message to copy. Default: all.")


class Move(Request, Ask[None]):
    user: str = Field(description="Who gets it, in the same account.")


class Delete(Request, Ask[None]):
    pass


class Search(Request, UserAsk[list[results.Hit]]):
    q: Annotated[str, Field(min_length=1, max_length=100_000, description="Plain text, never query syntax.")]
    limit: Annotated[int, Field(ge=1, le=1000)] = 10
    session_id: str | None = Field(default=None, description="Search only this session.")
    kinds: SearchKinds = DEFAULT_SEARCH_KINDS
    asking_session_id: str | None = Field(default=None, description="Leave out this session's live messages.")


class ListSessions(Request, UserAsk[list[results.SessionEntry]]):
    after: str | None = Field(default=None, description="Start after this session id.")
    limit: Positive | None = None
    order: Literal["id", "recent"] = Field(default="id", description="recent: the one with the newest message first.")
    metadata: MetadataFilter | None = Field(default=None, description="Only those that have these keys and values.")


class ListTasks(Request, UserAsk[list[results.Task]]):
    task_type: str | None = None
    status: str | None = None
    resource_id: str | None = None
    limit: Annotated[int, Field(ge=1, le=1000)] = 50


class ReadTask(Request, UserAsk[results.Task]):
    task_id: str


class EraseUser(Request, UserAsk[results.Erased]):
    pass
