"""Two summarisers as one: the second is asked whenever the first fails."""

from turnkeep.core.archive.retry import MAX_BACKOFF_SECONDS, asked_wait
from turnkeep.core.clock import Clock
from turnkeep.core.summary.contract import Job, Outcome, SummaryFailed
from turnkeep.core.summary.summariser import Summariser


class WithFallback(Summariser):
    """After an outage the first is left alone for a minute, or for as long as it asked.

    If both fail, the first one's kind of failure decides what follows. So a weak fallback cannot degrade an archive
    during an outage, and one that is down cannot hold up an archive that the first will never take.
    """

    extracts_memories = True

    def __init__(self, first: Summariser, second: Summariser, clock: Clock) -> None:
        self.name = first.name
        self.first = first
        self.second = second
        self._clock = clock
        self._outage: tuple[SummaryFailed, float] | None = None  # the first one's, and when to ask it again

    def input_tokens(self) -> int:
        return min(self.first.input_tokens(), self.second.input_tokens())

    def summarise(self, job: Job) -> Outcome:
        outage = self._outage
        if outage and self._clock.monotonic() < outage[1]:
            failure = outage[0]
        else:
            try:
                return self.first.summarise(job)
            except SummaryFailed as error:
                failure = SummaryFailed(error.kind, error.cause, error.retry_after)
            if failure.kind == "outage":
                self._outage = (failure, self._clock.monotonic() + (asked_wait(failure) or MAX_BACKOFF_SECONDS))
        try:
            return self.second.summarise(job)
        except SummaryFailed as error:
            if not asked_wait(failure):
                self._outage = None  # with neither at work, the next call may as well try both
            cause = f"{failure.cause}; and of the fallback: {error.cause}"
            raise SummaryFailed(failure.kind, cause, min(asked_wait(failure), asked_wait(error))) from None
