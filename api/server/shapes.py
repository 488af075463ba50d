"""The parameters and results that exist only over HTTP. The rest are in `core.requests` and `core.results`."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, SkipValidation, model_validator

from turnkeep.core import policies, requests, results
from turnkeep.core.formats import FormatName
from turnkeep.core.messages.message import MessageKind
from turnkeep.core.policies import AutoCommitPolicy, Count, Request, SessionConfig
from turnkeep.core.results import Reply
from turnkeep.core.values import Json
from turnkeep.server.identity import AuthMode, Role

MAX_BATCH_MESSAGES = 10_000

Unused = Annotated[Any, Field(description="OpenViking's clients send this. It has no effect.")]


class FromOpenViking(Request):
    telemetry: Unused = None
    memory_extraction_config: Unused = None
    extraction_metadata: Unused = None


_UNUSED = frozenset(FromOpenViking.model_fields)


class CreateSession(FromOpenViking, SessionConfig):
    model_config = ConfigDict(extra="allow")

    session_id: str | None = Field(default=None, description="Default: a new id.")


class ChangePolicy(FromOpenViking):
    auto_commit_policy: AutoCommitPolicy | None = Field(default=None, description="Merged in. null turns it off.")
    token_budget: policies.Positive | None = None


class OpenSession(Request):
    config: SessionConfig = Field(default_factory=SessionConfig)
    create: Literal["must", "may", "never"] = "may"


class DescribeSession(Request):
    auto_create: bool = False


class NewMessage(FromOpenViking):
    """A native message, with `content` or `parts`. Other fields are kept as sent."""

    # The engine checks a message, in the same way wherever it comes from.
    model_config = ConfigDict(extra="allow")

    role: SkipValidation[Literal["system", "user", "assistant", "tool"]]
    content: SkipValidation[str | None] = None
    parts: SkipValidation[list[Json] | None] = None
    id: SkipValidation[str | None] = Field(default=None, description="Makes the append safe to repeat.")
    pinned: SkipValidation[bool | None] = None
    created_at: SkipValidation[str | None] = None
    turn_id: SkipValidation[str | None] = None
    message_kind: SkipValidation[MessageKind | None] = None
    source_message_ids: SkipValidation[list[str] | None] = None
    peer_id: SkipValidation[str | None] = None

    def message(self) -> Json:
        given, fields = self.model_fields_set - _UNUSED, vars(self) | (self.model_extra or {})
        return {name: value for name, value in fields.items() if name in given}


class NewMessages(FromOpenViking):
    messages: list[SkipValidation[Json]] = Field(json_schema_extra={"maxItems": MAX_BATCH_MESSAGES})
    format: FormatName = "native"
    ids: list[SkipValidation[str | None]] | None = Field(default=None, description="Make the append safe to repeat.")
    created_at: list[SkipValidation[str | None]] | None = None
    pinned: bool = False
    create: bool = Field(default=True, description="False makes a missing session a 404.")


class CommitSession(FromOpenViking, requests.Commit):
    staged: Annotated[bool, Field(description="Has no effect: every commit is cut into archives.")] = True

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Json) -> Json:
        return {name: value for name, value in fields.items() if value is not None}


class ReadContext(Request):
    token_budget: Count | None = requests.ReadContext.model_fields["token_budget"]  # type: ignore[assignment]
    format: FormatName = "native"
    cache_breakpoints: bool = False


class ReadArchive(Request):
    format: FormatName = "native"


class RetryArchives(Request):
    from_archive: str | None = Field(default=None, description="Summarise again from this archive on.")


class SearchSession(Request):
    q: str = requests.Search.model_fields["q"]  # type: ignore[assignment]
    limit: int = requests.Search.model_fields["limit"]  # type: ignore[assignment]


class RewindSession(Request):
    up_to_message_id: str | None = Field(description="The last message to keep. null removes them all.")


class ForkSession(Request):
    session_id: str | None = Field(default=None, description="The copy's. Default: a new id.")
    up_to_message_id: str | None = Field(default=None, description="The last message to copy. Default: all.")


class ListTasks(requests.ListTasks):
    pagination: str | None = Field(default=None, description='"cursor" gives a page instead of a list.')
    cursor: Count = Field(default=0, description="The `next_cursor` of the page before.")


class TaskPage(Reply):
    items: list[results.Task]
    has_more: bool
    next_cursor: str | None


class Created(results.SessionInfo):
    ignored_fields: list[str] = Field(description="Fields of the request that turnkeep does not know.")


class Deleted(Reply):
    session_id: str


class Retried(Reply):
    archive_ids: list[str]


class ToolResults(Reply):
    tool_results: list[results.ToolResult]


class Matches(Reply):
    tool_result_id: str
    matches: list[results.Match]


class Hits(Reply):
    hits: list[results.Hit]


class SystemStatus(Reply):
    initialized: bool
    user: str


class Server(Reply):
    name: str
    version: str


class Health(Reply):
    """`version` is the level of OpenViking's API. The caller is named only if a key was sent."""

    status: Literal["ok"]
    healthy: bool
    version: str
    auth_mode: AuthMode
    server: Server
    account_id: str | None = None
    user_id: str | None = None
    role: Role | None = None


class SummariserState(Reply):
    name: str
    last_error: str | None


class Readiness(Reply):
    """A model outage leaves the daemon ready, since appends and reads go on. `summariser` needs a key, if any do."""

    status: Literal["ready", "not_ready"]
    checks: dict[str, str]
    summariser: SummariserState | None
