"""What Phase 2 is given, what it hands back, and how it fails."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from turnkeep.core.clock import Clock
from turnkeep.core.messages.message import Message
from turnkeep.core.persistent import Persistent

FailureKind = Literal["outage", "rejected", "bad_answer"]


@dataclass(frozen=True)
class Job:
    """One call's worth of work: one archive, or several that roll forward together."""

    messages: Sequence[Message]  # in order, without reasoning; stored outputs are previews
    carried: tuple[Message, ...] = ()  # the anchor of a Turn that began earlier
    overview: str = ""  # the one before these messages
    anchor: Message | None = None  # set when the messages end inside a Turn, which then needs a checkpoint
    checkpoint: str = ""  # that Turn's checkpoint so far
    wants_overview: bool = True
    memory_types: tuple[str, ...] = ()  # none: extract no memories
    shrink: int = 0  # how many times to halve the excerpts, after the model refused longer ones
    token_budget: int = 0  # the session's: the greater it is, the more of the user's words are stored
    clock: Clock = field(default_factory=Clock, compare=False)  # which paces the long loops


class Memory(Persistent, frozen=True):
    type: str  # fact, preference or event
    text: str
    date: str
    source_message_ids: tuple[str, ...]


@dataclass(frozen=True)
class Outcome:
    overview: str  # whole, with its ledger; empty if none was wanted
    checkpoint: str = ""
    memories: tuple[Memory, ...] = ()
    summariser: str = "built-in"
    prompt_tokens: int = 0
    completion_tokens: int = 0


class SummaryFailed(Exception):
    """`cause` is written to disk and shown to users, so it holds no key and no message text.

    `retry_after` is the seconds for which the provider has asked to be left alone.
    """

    def __init__(self, kind: FailureKind, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.kind = kind
        self.cause = cause
        self.retry_after = retry_after
