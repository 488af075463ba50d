"""What Phase 2 tries next, and what each kind of failure changes about the try after that.

    outage        Waited out, with a growing backoff or for as long as the provider asks. It never degrades.
    rejected      A smaller request: first fewer archives, then shorter messages, then the built-in summariser.
    bad answer    Tried a few times, then the built-in summariser.
    interrupted   The process ended during the call. After a few in a row, the built-in summariser, which is quick.

An outage may be a rejection in disguise: a request that is too large can time out, or meet a 429, every time. So an
outage also halves the number of archives, which costs nothing. Shorter messages do cost something, so when one archive
keeps failing they are sent only as a *trial*. If the trial is answered, the model is up, and the whole request is made
once more. Only if that fails does the trial's answer stand.

Every wait has jitter, so that sessions which failed together do not return together.
"""

from msgspec import Struct
from msgspec.structs import replace

from turnkeep.core.archive.coverage import Failure, Unsettled
from turnkeep.core.summary.contract import SummaryFailed

MAX_ROLLED = 16  # archives in one call
MAX_SHRINK = 3
MAX_BAD_ANSWERS = 5
MAX_INTERRUPTIONS = 3
MAX_BACKOFF_SECONDS = 60
MAX_RETRY_AFTER_SECONDS = 3600  # Azure asks for a day when one request is too large

SURVEY_REACH = 2 * MAX_ROLLED  # how far into a backlog one call can change anything, with room to spare

_OUTAGES_BEFORE_TRIAL = 3
_LEAST_TRIAL_TOKENS = 256  # no model fails on an archive this small for its size
_NO_FAILURE = Failure(attempts=0, take=MAX_ROLLED)
_INTERRUPTED = "the process ended before the model answered; keep it running, or close with wait_seconds"


class Attempt(Struct, frozen=True):
    """The archives of the next call. `degraded` hands them to the built-in summariser."""

    archives: tuple[Unsettled, ...]
    shrink: int = 0
    degraded: bool = False
    trial_shrink: int = 0  # if not 0, a trial with this shrink comes first


def backoff_seconds(failures_before: int, chance: float) -> float:
    """From half to all of 1, 2, 4 and so on. `chance` is from 0 to 1."""
    return min(2.0 ** min(failures_before, 10), MAX_BACKOFF_SECONDS) * (1 - chance / 2)


def asked_wait(error: SummaryFailed) -> float:
    """The provider's Retry-After as far as it is honoured, or 0."""
    if error.kind == "outage" and error.retry_after > 0:
        return min(error.retry_after, MAX_RETRY_AFTER_SECONDS)
    return 0


def wait_seconds(failure: Failure | None, now: float, summariser: str = "") -> float:
    """How long until the next call is due. One further off than any wait means that the clock was set back."""
    if failure is None:
        return 0
    longest: float = MAX_BACKOFF_SECONDS + 1
    if failure.summariser == summariser:  # another model need not keep this one's Retry-After
        longest += failure.retry_after
    wait = failure.next_retry_at - now
    return wait if 0 < wait <= longest else 0


def next_attempt(unsettled: tuple[Unsettled, ...], input_tokens: int) -> Attempt:
    """A first try takes one archive. A retry also takes those that have queued up behind it, as far as they fit."""
    first = unsettled[0]
    failure = first.failure
    if failure is None:
        return Attempt((first,))
    if failure.shrink > MAX_SHRINK or failure.bad_answers >= MAX_BAD_ANSWERS:
        return Attempt((first,), degraded=True)
    archives = _rolled(unsettled[: max(1, failure.take)], input_tokens)
    if failure.interruptions >= MAX_INTERRUPTIONS:
        return Attempt(archives, degraded=True)
    trials = failure.lone_outages - _OUTAGES_BEFORE_TRIAL
    if trials >= 0 and len(archives) == 1 and first.meta.tokens >= _LEAST_TRIAL_TOKENS:
        return Attempt(archives, failure.shrink, trial_shrink=failure.shrink + 1 + trials % MAX_SHRINK)
    return Attempt(archives, failure.shrink)


def after_failure(attempt: Attempt, error: SummaryFailed, now: float, chance: float, summariser: str = "") -> Failure:
    """The record to leave with the attempt's archives."""
    before = attempt.archives[0].failure or _NO_FAILURE
    failure = replace(
        before,
        cause=error.cause,
        kind=error.kind,
        attempts=before.attempts + 1,
        interruptions=0,
        retry_after=asked_wait(error),
        summariser=summariser,
    )
    wait = backoff_seconds(before.attempts, chance)
    if error.kind == "bad_answer":
        failure = replace(failure, bad_answers=before.bad_answers + 1, take=max(1, before.take // 2))
    elif len(attempt.archives) > 1:
        failure = replace(failure, take=len(attempt.archives) // 2)
    elif error.kind == "rejected":
        failure = replace(failure, take=1, shrink=before.shrink + 1)
    else:
        failure = replace(failure, lone_outages=before.lone_outages + 1)
    if error.kind == "rejected":
        wait = backoff_seconds(0, chance)  # a smaller request is worth trying soon
    asked = failure.retry_after + chance * min(failure.retry_after / 10, MAX_BACKOFF_SECONDS)
    return replace(failure, next_retry_at=now + max(wait, asked))


def after_interruption(before: Failure | None) -> Failure:
    """The record of a call that began and left no answer. The next is due at once."""
    before = before or _NO_FAILURE
    return replace(
        before,
        cause=_INTERRUPTED,
        attempts=before.attempts + 1,
        interruptions=before.interruptions + 1,
        next_retry_at=0,
        retry_after=0,
    )


def held_back(cause: str, retry_after: float, now: float, summariser: str) -> Failure:
    """The record of an archive that has had no call, because other calls have shown that the model is down."""
    return replace(
        _NO_FAILURE, cause=cause, next_retry_at=now + retry_after, retry_after=retry_after, summariser=summariser
    )


def _rolled(waiting: tuple[Unsettled, ...], input_tokens: int) -> tuple[Unsettled, ...]:
    first = waiting[0]
    if first.meta.hidden:
        return (first,)
    taken = [first]
    tokens = first.meta.tokens
    for archive in waiting[1:]:
        tokens += archive.meta.tokens
        if archive.meta.hidden or archive.number != taken[-1].number + 1 or tokens > input_tokens:
            break
        taken.append(archive)
    return tuple(taken)
