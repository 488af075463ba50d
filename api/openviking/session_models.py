"""The requests and replies about sessions that have their shape because OpenViking's clients expect it."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, SkipValidation, model_validator

from turnkeep.core import requests, results
from turnkeep.core.messages.message import MessageKind
from turnkeep.core.policies import AutoCommitPolicy, Count, Request, SessionConfig
from turnkeep.core.results import Reply
from turnkeep.core.values import Json

API_LEVEL = "0.5.2"  # what /health gives as its version, which clients compare with OpenViking's

Unused = Annotated[Any, Field(description="OpenViking's clients send this. It has no effect.")]


class NullIsAbsent(Request):
    """A request whose clients send null for an option that they leave out."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Json) -> Json:
        return {name: value for name, value in fields.items() if value is not None}


class FromOpenViking(Request):
    telemetry: Unused = None
    memory_extraction_config: Unused = None
    extraction_metadata: Unused = None


class AppendOptions(FromOpenViking):
    """What may come with one message, or with a batch."""

    expect_last: str | None = Field(default=None, description=requests.EXPECT_LAST)
    receipt: str | None = Field(default=None, description="That of the context which the reply answers.")
    auto_commit_policy: AutoCommitPolicy | None = Field(default=None, description="Merged into the session's.")


_OPTIONS = frozenset({*AppendOptions.model_fields, "usage"})


class CreateSession(FromOpenViking, SessionConfig):
    model_config = ConfigDict(extra="allow")

    session_id: str | None = Field(default=None, description="Default: a new id.")


class ChangePolicy(FromOpenViking, SessionConfig):
    @model_validator(mode="after")
    def _keeps_the_memory_policy(self) -> Self:
        if "memory_policy" in self.model_fields_set:  # as OpenViking refuses it
            raise ValueError("memory_policy: this route does not change it; use /open")
        return self


class DescribeSession(Request):
    auto_create: bool = False


class NewMessage(AppendOptions):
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
    usage: Json | None = Field(default=None, description="The provider's own, if this is a reply.")

    def message(self) -> Json:
        given, fields = self.model_fields_set - _OPTIONS, vars(self) | (self.model_extra or {})
        return {name: value for name, value in fields.items() if name in given}


class CommitSession(NullIsAbsent, FromOpenViking, requests.Commit):
    staged: Annotated[bool, Field(description="Has no effect: every commit is cut into archives.")] = True


class ListTasks(requests.ListTasks):
    pagination: str | None = Field(default=None, description='"cursor" gives a page instead of a list.')
    cursor: Count = Field(default=0, description="The `next_cursor` of the page before.")


class TaskPage(Reply):
    items: list[results.Task]
    has_more: bool
    next_cursor: str | None


class Created(results.SessionInfo):
    ignored_fields: list[str] = Field(description="Fields of the request that turnkeep does not know.")
