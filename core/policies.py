"""What a host can set on a session, and `Request`, the base of every model that parses a host's input."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from turnkeep.core.errors import InvalidArgument, TooLarge
from turnkeep.core.labels import Metadata, Title
from turnkeep.core.values import spell

DEFAULT_TOKEN_BUDGET = 128_000
MEMORY_TYPES = ("fact", "preference", "event")

Count = Annotated[int, Field(ge=0, le=2**40)]
Positive = Annotated[int, Field(ge=1, le=2**40)]

ModelName = Annotated[str, Field(min_length=1, max_length=256)]
Margin = Annotated[float, Field(ge=1, le=3)]

TURN_FIELDS = ("keep_recent_turn_count", "retained_message_token_budget", "min_raw_tail_steps")
_CEILINGS = {
    "pending_token_threshold": 1_000_000,
    "message_count_threshold": 1000,
    "idle_timeout_seconds": 604_800,
    "min_commit_interval_seconds": 604_800,
    "keep_recent_count": 2**40,
}

# What clients call the kinds of memory. Those about an agent or its tools are kept as facts.
_MEMORY_TYPE_NAMES = {"preferences": "preference", "events": "event"} | dict.fromkeys(
    ("facts", "profile", "entities", "cases", "patterns", "tools", "skills", "identity", "soul", "experiences"), "fact"
)


class Request(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def of(cls, fields: Any) -> Self:
        """Parses a dict, raising InvalidArgument that names the field."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problems = [(spell(e["loc"]) + ": " if e["loc"] else "", e["msg"]) for e in error.errors()[:5]]
            message = "; ".join(where + what.removeprefix("Value error, ") for where, what in problems)
            if any(isinstance(e.get("ctx", {}).get("error"), TooLarge) for e in error.errors()):
                raise TooLarge(message) from None
            raise InvalidArgument(message) from None


class BudgetWithMargin(int):
    """A budget that has been divided by `margin` already. Any sum made with it is a plain number again."""

    margin: float


class Budgeted(Request):
    """A request with a `token_budget`, which keeps the margin of a BudgetWithMargin."""

    budget_margin: Margin | None = Field(default=None, description="What token_budget has been divided by already.")

    @model_validator(mode="before")
    @classmethod
    def _keep_margin(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and isinstance(fields.get("token_budget"), BudgetWithMargin):
            return fields | {"budget_margin": fields["token_budget"].margin}
        return fields


class Retention(Request):
    """What a commit leaves live."""

    keep_recent_count: Count = Field(default=0, description="Keep the last N messages, widened to whole Steps.")
    retention_mode: Literal["turn_budget"] | None = Field(default=None, description="Keep Turns instead of a count.")
    keep_recent_turn_count: Count | None = Field(default=None, description="The most Turns to keep. Default 3.")
    retained_message_token_budget: Count | None = Field(default=None, description="Their tokens. Default 12,000.")
    min_raw_tail_steps: Count | None = Field(default=None, description="Steps to keep of a cut Turn. Default 1.")

    @model_validator(mode="after")
    def _turn_fields_need_their_mode(self) -> Self:
        given = [name for name in TURN_FIELDS if getattr(self, name) is not None]
        if given and not self.retention_mode:
            raise ValueError(f'{given[0]} needs retention_mode="turn_budget"')
        return self

    def retention(self) -> "Retention":
        return Retention(**{name: getattr(self, name) for name in Retention.model_fields})


class AutoCommitPolicy(Retention):
    """When a session commits on its own. 0 turns a trigger off, and values are clamped to their ceilings."""

    keep_recent_count: int = 0
    pending_token_threshold: int = 150_000
    message_count_threshold: int = 100
    idle_timeout_seconds: int | float = Field(default=86_400, allow_inf_nan=False)
    min_commit_interval_seconds: int | float = Field(default=0, allow_inf_nan=False)
    extraction_token_budget: Positive | None = None

    @model_validator(mode="after")
    def _clamp(self) -> Self:
        for name, ceiling in _CEILINGS.items():
            self.__dict__[name] = max(0, min(getattr(self, name), ceiling))
        return self


class Switch(Request):
    enabled: bool = True


class MemoryPolicy(Request):
    model_config = ConfigDict(serialize_by_alias=True)

    working_memory: Switch | None = None
    own: Switch | None = Field(default=None, alias="self", description="Whether to extract memories.")
    peer: Switch | None = None
    memory_types: list[str] | None = None

    @model_validator(mode="after")
    def _known_types(self) -> Self:
        for name in self.memory_types or ():
            if name not in MEMORY_TYPES and name not in _MEMORY_TYPE_NAMES:
                raise ValueError(f"memory_types: expected any of {', '.join(MEMORY_TYPES)}, got {name!r:.60}")
        return self

    @property
    def extracted_types(self) -> tuple[str, ...]:
        if self.own and not self.own.enabled and not (self.peer and self.peer.enabled):
            return ()
        names = MEMORY_TYPES if self.memory_types is None else self.memory_types
        return tuple(dict.fromkeys(_MEMORY_TYPE_NAMES.get(name, name) for name in names))


class SessionConfig(Budgeted):
    """A field left out stays as it is; None turns it off. A policy is merged into the one in force."""

    title: Title | None = None
    metadata: Metadata | None = Field(default=None, description="Any JSON object. It replaces the one before.")
    token_budget: Positive | None = None
    model: ModelName | None = Field(default=None, description="Whom contexts are for. It gives a margin and a budget.")
    model_budget: Positive | None = Field(
        default=None, description="The budget for this model, unless token_budget is set. It goes with the model."
    )
    auto_commit_policy: AutoCommitPolicy | None = None
    memory_policy: MemoryPolicy | None = None
    recall: Literal["session", "user"] | None = Field(
        default=None, description="What contexts recall from. Default: the session, if it has a budget."
    )
    tool_output_limit_chars: Positive | None = Field(default=None, description="Store a longer output aside.")
    turn_output_limit_chars: Positive | None = Field(default=None, description="The same, for a Turn's together.")
