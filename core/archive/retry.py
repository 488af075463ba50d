"""Every way that an archive changes state, and what Phase 2 does next.

An archive is born `pending`, by the rename that ends Phase 1. A call that succeeds makes it `completed`. One that
fails makes it `failed`, which only says when and how to try again: its messages stay in context either way.
`invalid` is not written by anyone. It is what a `.done` becomes when its overview is lost.
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from turnkeep.core.archive.coverage import Failure, Unsettled
from turnkeep.core.results import ArchiveState
from turnkeep.core.summary.contract import SummaryFailed

Event = Literal["seal", "summarised", "failed", "retry", "redo", "rewind"]
State = ArchiveState | Literal["absent"]

TRANSITIONS: dict[tuple[State, Event], State] = {
    ("absent", "seal"): "pending",
    ("pending", "summarised"): "completed",
    ("pending", "failed"): "failed",
    ("failed", "summarised"): "completed",
    ("failed", "failed"): "failed",
    ("failed", "retry"): "pending",
    ("invalid", "summarised"): "completed",
    ("invalid", "failed"): "invalid",
    ("invalid", "retry"): "invalid",
    ("invalid", "redo"): "pending",
    ("completed", "redo"): "pending",
    ("pending", "rewind"): "absent",
    ("failed", "rewind"): "absent",
    ("invalid", "rewind"): "absent",
    ("completed", "rewind"): "absent",
}

MAX_ROLLED = 16
MAX_SHRINK = 3
MAX_BAD_ANSWERS = 5
MAX_BACKOFF_SECONDS = 60


class Attempt(Struct, frozen=True):
    """The next call. `degraded` hands it to the built-in summariser."""

    archives: tuple[Unsettled, ...]
    shrink: int = 0
    degraded: bool = False


def wait_seconds(failure: Failure | None, now: float) -> float:
    """A retry further off than any backoff means that the clock was set back, so it is due."""
    wait = failure.next_retry_at - now if failure else 0
    return wait if 0 < wait <= MAX_BACKOFF_SECONDS + 1 else 0


def next_attempt(unsettled: tuple[Unsettled, ...], input_tokens: int) -> Attempt:
    first = unsettled[0]
    failure = first.failure
    if failure is None:
        return Attempt((first,))
    if failure.shrink > MAX_SHRINK or failure.bad_answers >= MAX_BAD_ANSWERS:
        return Attempt((first,), degraded=True)
    taken, tokens = [first], first.meta.tokens
    for archive in unsettled[1 : 1 if first.meta.hidden else failure.take]:
        tokens += archive.meta.tokens
        if archive.meta.hidden or archive.number != taken[-1].number + 1 or tokens > input_tokens:
            break
        taken.append(archive)
    return Attempt(tuple(taken), failure.shrink)


def after_failure(attempt: Attempt, error: SummaryFailed, now: float) -> Failure:
    before = attempt.archives[0].failure or Failure(attempts=0, take=MAX_ROLLED)
    failure = replace(before, cause=error.cause, kind=error.kind, attempts=before.attempts + 1)
    backoff = min(2 ** min(before.attempts, 10), MAX_BACKOFF_SECONDS)
    if error.kind == "bad_answer":
        failure = replace(failure, bad_answers=before.bad_answers + 1, take=max(1, before.take // 2))
    elif error.kind == "rejected":  # a smaller request is worth trying soon
        rolled = len(attempt.archives)
        failure, backoff = replace(failure, take=max(1, rolled // 2), shrink=before.shrink + (rolled == 1)), 1
    return replace(failure, next_retry_at=now + backoff)
