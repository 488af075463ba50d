"""The requests and replies about sessions that have their shape because OpenViking's clients expect it."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, SkipValidation, model_validator

from turnkeep.core import policies, requests, results
from turnkeep.core.messages.message import MessageKind
from turnkeep.core.policies import AutoCommitPolicy, Count, Request, SessionConfig
from turnkeep.core.results import Reply
from turnkeep.core.values import Json

API_LEVEL = "0.5.2"  # what /health gives as its version, which clients compare with OpenViking's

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
    pinned: SkipValidation[bool | str | None] = None
    created_at: SkipValidation[str | None] = None
    turn_id: SkipValidation[str | None] = None
    message_kind: SkipValidation[MessageKind | None] = None
    source_message_ids: SkipValidation[list[str] | None] = None
    peer_id: SkipValidation[str | None] = None

    def message(self) -> Json:
        given, fields = self.model_fields_set - _UNUSED, vars(self) | (self.model_extra or {})
        return {name: value for name, value in fields.items() if name in given}


class CommitSession(FromOpenViking, requests.Commit):
    staged: Annotated[bool, Field(description="Has no effect: every commit is cut into archives.")] = True

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Json) -> Json:
        return {name: value for name, value in fields.items() if value is not None}


class ListTasks(requests.ListTasks):
    pagination: str | None = Field(default=None, description='"cursor" gives a page instead of a list.')
    cursor: Count = Field(default=0, description="The `next_cursor` of the page before.")


class TaskPage(Reply):
    items: list[results.Task]
    has_more: bool
    next_cursor: str | None


class Created(results.SessionInfo):
    ignored_fields: list[str] = Field(description="Fields of the request that turnkeep does not know.")


class SystemStatus(Reply):
    initialized: bool
    user: str
