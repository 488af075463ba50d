"""What OpenViking's clients can ask of a search. Each option either works or is refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from turnkeep.core.policies import Count, Positive
from turnkeep.core.values import clean
from turnkeep.openviking.dedup import MAX_TURNS
from turnkeep.openviking.session_models import NullIsAbsent, Unused


def _refuse(value: Any) -> Any:
    if value:
        raise ValueError("turnkeep does not have this option; leave it out")
    return value


def _as_list(value: Any) -> Any:
    if isinstance(value, str | int):
        return [value]
    return value


def _levels(value: Any) -> Any:
    if isinstance(value, str):
        return [level for level in value.split(",") if level.strip()]
    return _as_list(value)


OneOrMore = BeforeValidator(_as_list)
Refused = Annotated[Any, AfterValidator(_refuse), Field(description="Refused, unless it is empty.")]
Uri = Annotated[str, Field(max_length=16_384), AfterValidator(clean)]
Limit = Annotated[int, Field(ge=1, le=1000)]
Query = Annotated[str, Field(min_length=1, max_length=100_000)]
Category = Literal["events", "entities", "preferences", "experiences", "resources", "skills"]
Detail = Literal["auto", "abstract", "overview", "full"]

_ONLY_FOR_CONTEXT = ("max_tokens", "detail", "dedup_turns")


class Options(NullIsAbsent):
    telemetry: Unused = None


class FindRequest(Options):
    query: Query
    target_uri: Uri | Annotated[list[Uri], Field(max_length=32)] = ""
    limit: Limit = 10
    node_limit: Limit | None = None
    score_threshold: Annotated[float, Field(allow_inf_nan=False)] | None = None
    context_type: str | list[str] = Field(default="", description='Every hit is a "memory".')
    level: Annotated[list[int], BeforeValidator(_levels)] = Field(default=[], description="Every hit is at level 2.")
    since: str | None = Field(default=None, description="An ISO 8601 date or time, or an age such as 2h or 7d.")
    until: str | None = Field(default=None, description="Likewise.")
    time_field: Literal["created_at", "updated_at"] = Field(default="created_at", description="A hit has one time.")
    read_content: bool = Field(default=False, description="Give each hit's whole text.")
    session_id: str | None = Field(default=None, description="The asking session. Its live messages are left out.")
    exclude_uris: Annotated[list[Uri], Field(max_length=1000)] = Field(default=[])
    filter: Refused = None
    tags: Refused = None
    image: Refused = None
    image_url: Refused = None
    include_provenance: Refused = None
    events_time_decay_protection: Refused = None


class RecallRequest(FindRequest):
    mode: Literal["list", "context"] = "list"
    search_type: Literal["semantic", "keywords"] = Field(
        default="semantic", description="keywords leaves out the embedding model, if there is one."
    )
    max_tokens: Positive = Field(default=1600, description="The most that `rendered` may take.")
    quotas: dict[Category, Count] = Field(default={}, description="The most of each category, and none of any other.")
    purpose: Literal["chat", "coding"] | None = Field(default=None, description="Keeps places for memories.")
    detail: Detail | dict[Category, Detail] = Field(default="auto", description="overview and full give whole texts.")
    dedup_turns: Annotated[int, Field(ge=0, le=MAX_TURNS)] = Field(
        default=0, description="Leave out what the asking session was given within its last so many messages."
    )
    query_expansion: Literal["off", "auto"] = Field(default="auto", description="auto never chooses to.")
    rewrite: bool | Literal["off", "auto"] = Field(default=False, description="auto never chooses to; true is refused.")
    rewrite_max_bullets: Positive = Field(default=6, description="Bounds a rewrite, and there is none.")
    peer_scope: Literal["all"] = "all"
    other_peer_penalty: Refused = None

    @model_validator(mode="after")
    def _can_be_done(self) -> Self:
        if self.rewrite is True:
            raise ValueError("rewrite: turnkeep quotes what it recalls, and has no model rewrite it; leave it out")
        for name in _ONLY_FOR_CONTEXT:
            if self.mode != "context" and getattr(self, name) != RecallRequest.model_fields[name].default:
                raise ValueError(f'{name}: it needs mode "context"')
        return self
