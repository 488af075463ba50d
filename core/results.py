"""What each operation returns. `wire()` is the `result` of its HTTP route."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation
from pydantic.alias_generators import to_camel

from turnkeep.core.policies import AutoCommitPolicy, MemoryPolicy
from turnkeep.core.values import Json

ArchiveState = Literal["pending", "failed", "invalid", "completed"]


class Reply(BaseModel):
    model_config = ConfigDict(populate_by_name=True, defer_build=True)

    def wire(self) -> Json:
        return self.model_dump(by_alias=True)


class Gap(Reply):
    """Something stored that cannot be read. `first_seq` and `last_seq` name the messages lost, if any were."""

    model_config = ConfigDict(frozen=True)

    where: str
    cause: str
    first_seq: int | None = None
    last_seq: int | None = None


class Appended(Reply):
    session_id: str
    message_ids: list[str]
    added: int
    message_count: int
    pending_tokens: int


class Synced(Reply):
    """What a sync or a switch did."""

    session_id: str
    message_ids: SkipValidation[list[str]]  # one for each message of the list, or of the branch
    last_message_id: str | None  # of the session's newest message, for `expect_last`
    added: int  # how many of them were not stored before
    branch_id: str | None  # of the branch that has what was set aside, if anything was


class Compared(Reply):
    """How far a list agrees with a session."""

    matched: int  # how many messages at the start of the list the session has
    message_ids: SkipValidation[list[str]]  # one for each of those
    leaving: int  # how many stored messages come after them. A sync would make a branch of these.
    last_message_id: str | None


class BranchInfo(Reply):
    branch_id: str
    after: str | None  # the id of the last message that it shares with the conversation; None: it shares none
    message_count: int  # after that one
    created_at: str
    preview: str  # the first words that neither the conversation nor another branch has there, if it has any


class Stats(Reply):
    model_config = ConfigDict(alias_generator=to_camel)

    total_archives: int
    included_archives: int
    dropped_archives: int
    failed_archives: int
    active_tokens: int
    archive_tokens: int
    omitted_messages: int
    shortened_messages: int


class Recalled(Reply):
    """An old message, or a memory, that a context shows just before the query `query_id`."""

    model_config = ConfigDict(frozen=True)

    query_id: str
    kind: Literal["message", "memory"]
    session_id: str
    message_id: str  # of a memory, the first that it was drawn from


class Context(Reply):
    messages: SkipValidation[list[Json]]
    system: Any = None
    latest_archive_overview: str
    pre_archive_abstracts: list[str] = []
    estimated_tokens: int = Field(serialization_alias="estimatedTokens", validation_alias="estimatedTokens")
    stats: Stats
    epoch: str
    covered_through: str | None
    gaps: list[Gap]
    recalled: list[Recalled] = []
    receipt: str = ""  # names this context to `append` and `tighten`


class Tightened(Reply):
    tightened: bool  # the next context is shorter than the one refused


class Usage(Reply):
    """The sum of what providers reported. The input includes the cached tokens, and the output the reasoning."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0


class Page(Reply):
    """`message_ids` name the stored messages. In another format, one of them may become several, or none."""

    messages: SkipValidation[list[Json]]
    message_ids: SkipValidation[list[str]]
    has_more: bool
    formats: list[str] = []  # those in which these messages were appended
    gaps: list[Gap] = []


class Committed(Reply):
    session_id: str
    status: Literal["accepted", "skipped"]
    reason: Literal["no_messages", "all_within_keep_window", "already_archived"] | None = None
    archived: bool
    archive_ids: list[str] = []
    archive_uri: str | None = None
    task_id: str | None = None
    effective_enable_working_memory: bool
    estimated_active_tokens: int
    budget_exceeded: bool = False
    reset_context: bool = False


class TaskResult(Reply):
    session_id: str
    archive_uri: str
    memories_extracted: dict[str, int]


class Task(Reply):
    """Phase 2 of one commit. `failed` is not final: turnkeep keeps trying."""

    task_id: str
    task_type: Literal["session_commit"] = "session_commit"
    status: Literal["pending", "running", "completed", "failed"]
    resource_id: str
    created_at: float
    updated_at: float
    result: TaskResult | None = None
    error: str | None = None


class SessionEntry(Reply):
    session_id: str
    uri: str
    is_dir: bool = True
    mod_time: str
    active_at: str  # of its newest message, or of its making if that is later
    title: str | None
    metadata: Json


class Owner(Reply):
    account_id: str
    user_id: str


class Erased(Owner):
    """What the user had just before the erasure."""

    sessions: int
    messages: int


class Removal(Reply):
    """The messages that left the conversation, and the branch that has it as it was."""

    message_ids: list[str]
    branch_id: str | None


class Redacted(Reply):
    """The sessions that held the text anywhere, and how many of their messages did."""

    session_ids: list[str]
    messages: int


class Unpinned(Reply):
    """`message_ids` is empty if nothing was pinned under that name."""

    message_ids: list[str]


class SessionInfo(Reply):
    session_id: str
    title: str | None = None
    metadata: Json = {}
    uri: str
    user: Owner
    message_count: int
    total_message_count: int
    commit_count: int
    pending_tokens: int
    uncovered_archives: int
    embedding: bool = False  # some text is still waiting for the embedding model
    recall: Literal["session", "user"] | None = None  # what its contexts recall from
    incarnation: str
    forked_from: str | None = None  # the id of the session that this one is a fork of
    token_budget: int | None
    model: str | None = None
    effective_token_budget: int | None = None  # the host's, or else the model's
    provider_token_limit: int = 0  # the budget in the provider's tokens,
    token_limit: int = 0  # and in turnkeep's, by what usage and refusals have taught
    usage: Usage = Field(default_factory=Usage)
    auto_commit_policy: AutoCommitPolicy | None
    auto_commit_off: bool = False  # turned off, as against never set
    memory_policy: MemoryPolicy | None
    created_at: str
    updated_at: str
    last_message_at: str
    last_commit_at: str
    last_error: str | None
    gaps: list[Gap]


class ArchiveInfo(Reply):
    archive_id: str
    state: ArchiveState
    first_seq: int
    last_seq: int
    message_count: int
    tokens: int
    created_at: str
    working_memory: bool
    reset: bool
    summariser: str | None
    degraded: bool
    attempts: int
    error: str | None


class Archive(ArchiveInfo):
    abstract: str
    overview: str
    checkpoint: str
    memories: list[Json]
    messages: SkipValidation[list[Json]]


class ToolResult(Reply):
    tool_result_id: str
    session_id: str
    message_id: str
    tool_id: str
    tool_name: str
    created_at: str
    original_chars: int
    sha256: str
    storage_uri: str


class ToolResultPage(Reply):
    tool_result_id: str
    content: str
    offset: int
    limit: int
    offset_unit: Literal["unicode_code_point"] = "unicode_code_point"
    total_chars: int
    has_more: bool
    metadata: ToolResult


class Match(Reply):
    offset: int
    offset_unit: Literal["unicode_code_point"] = "unicode_code_point"
    snippet: str


class Hit(Reply):
    """A message or a memory that matches. `score` lies between 0 and 1."""

    kind: Literal["message", "memory"]
    session_id: str
    message_id: str  # for a memory, the first of its sources
    score: float
    snippet: str
    uri: str
    created_at: str
    role: str | None = None
    memory_type: str | None = None
    source_message_ids: list[str] = []
    tool_result_id: str | None = None


def plain(result: Any) -> Any:
    """Any result as JSON: what `wire()` gives, but for the copy that it would make of every message."""
    if isinstance(result, BaseModel):
        if "messages" in result.__dict__:
            return result.model_dump(by_alias=True, exclude={"messages"}) | {"messages": result.__dict__["messages"]}
        return result.model_dump(by_alias=True)
    if isinstance(result, list):
        return [plain(item) for item in result]
    return result
