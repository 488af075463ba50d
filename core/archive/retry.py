"""What Phase 2 tries next, and what each kind of failure changes about the try after that.

An outage is waited out, with a growing backoff. A rejection asks for a smaller request: first fewer archives, then
shorter messages. Bad answers are tried a few times. When nothing else is left, the built-in summariser stands in.
"""

from msgspec import Struct
from msgspec.structs import replace

from turnkeep.core.archive.coverage import Failure, Unsettled
from turnkeep.core.summary.contract import SummaryFailed

MAX_ROLLED = 16  # archives in one call
MAX_SHRINK = 3
MAX_BAD_ANSWERS = 5
MAX_BACKOFF_SECONDS = 60

SURVEY_REACH = 2 * MAX_ROLLED  # how far into a backlog one call can change anything, with room to spare


class Attempt(Struct, frozen=True):
    """The archives of the next call. `degraded` hands them to the built-in summariser."""

    archives: tuple[Unsettled, ...]
    shrink: int = 0
    degraded: bool = False


def wait_seconds(failure: Failure | None, now: float) -> float:
    """How long until the next call is due. One further off than any backoff means that the clock was set back."""
    if failure is None:
        return 0
    wait = failure.next_retry_at - now
    return wait if 0 < wait <= MAX_BACKOFF_SECONDS + 1 else 0


def next_attempt(unsettled: tuple[Unsettled, ...], input_tokens: int) -> Attempt:
    """A first try takes one archive. A retry also takes those that have queued up behind it, as far as they fit."""
    first = unsettled[0]
    failure = first.failure
    if failure is None:
        return Attempt((first,))
    if failure.shrink > MAX_SHRINK or failure.bad_answers >= MAX_BAD_ANSWERS:
        return Attempt((first,), degraded=True)
    if first.meta.hidden:
        return Attempt((first,), failure.shrink)
    taken = [first]
    tokens = first.meta.tokens
    for archive in unsettled[1 : failure.take]:
        tokens += archive.meta.tokens
        if archive.meta.hidden or archive.number != taken[-1].number + 1 or tokens > input_tokens:
            break
        taken.append(archive)
    return Attempt(tuple(taken), failure.shrink)


def after_failure(attempt: Attempt, error: SummaryFailed, now: float) -> Failure:
    """The record to leave with the attempt's archives."""
    before = attempt.archives[0].failure or Failure(attempts=0, take=MAX_ROLLED)
    failure = replace(before, cause=error.cause, kind=error.kind, attempts=before.attempts + 1)
    backoff = min(2 ** min(before.attempts, 10), MAX_BACKOFF_SECONDS)
    if error.kind == "bad_answer":
        failure = replace(failure, bad_answers=before.bad_answers + 1, take=max(1, before.take // 2))
    elif error.kind == "rejected":
        backoff = 1  # a smaller request is worth trying soon
        if len(attempt.archives) > 1:
            failure = replace(failure, take=len(attempt.archives) // 2)
        else:
            failure = replace(failure, take=1, shrink=before.shrink + 1)
    return replace(failure, next_retry_at=now + backoff)
