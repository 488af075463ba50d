"""The requests and replies that exist only over HTTP. The rest are in `core.requests` and `core.results`."""

from typing import Literal

from pydantic import Field, SkipValidation

from turnkeep.core import requests, results
from turnkeep.core.formats import FormatName
from turnkeep.core.policies import Count, ModelName, Request
from turnkeep.core.results import Reply
from turnkeep.core.values import Json
from turnkeep.openviking.session_models import AppendOptions
from turnkeep.server.identity import AuthMode, Role

MAX_BATCH_MESSAGES = 10_000


class NewMessages(AppendOptions):
    messages: list[SkipValidation[Json]] = Field(json_schema_extra={"maxItems": MAX_BATCH_MESSAGES})
    format: FormatName = "native"
    ids: list[SkipValidation[str | None]] | None = Field(default=None, description="Make the append safe to repeat.")
    created_at: list[SkipValidation[str | None]] | None = None
    pinned: bool | str = Field(default=False, description="A name replaces what was pinned under it.")
    usage: Json | list[Json | None] | None = Field(
        default=None, description="The provider's own, for the last reply. Or a list, with one for each message."
    )
    create: bool = Field(default=True, description="False makes a missing session a 404.")


class SyncMessages(requests.Sync):
    create: bool = Field(default=True, description="False makes a missing session a 404.")


class ReadContext(Request):
    token_budget: Count | None = requests.ReadContext.model_fields["token_budget"]  # type: ignore[assignment]
    format: FormatName = "native"
    cache_breakpoints: bool = False
    model: ModelName | None = None


class SearchSession(Request):
    q: str = requests.Search.model_fields["q"]  # type: ignore[assignment]
    limit: int = requests.Search.model_fields["limit"]  # type: ignore[assignment]


class ForkSession(Request):
    session_id: str | None = Field(default=None, description="The copy's. Default: a new id.")
    up_to_message_id: str | None = Field(default=None, description="The last message to copy. Default: all.")


class ListTools(Request):
    format: FormatName = "native"


class RunTool(Request):
    call: Json = Field(
        description="One of `tool_calls`, a content block, an output item or a part, as the format has it."
    )
    format: FormatName = "native"


class Tools(Reply):
    tools: list[Json]


class ToolAnswer(Reply):
    message: Json | None = Field(description="To append. null if the call is to some other tool.")


class Hits(Reply):
    hits: list[results.Hit]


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
