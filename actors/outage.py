"""What one runtime knows of its model being down, so that a thousand waiting sessions do not each find out.

The model counts as down once calls for a few different sessions have met an outage with no answer between them, or one
has been told to retry later. One session's failures prove nothing, since its request may be the cause. Nor,
once the model has answered something, do those of sessions that had failed before.

While it is down, one call at a time is let through as a *probe*, after a growing backoff. Any answer, even a refusal,
ends the outage, and the sessions that were held back are woken. A Retry-After is kept even then. The newest session
that has had no call yet gets a head start as the probe, so that requests which always fail cannot keep it waiting.

This only saves calls. What must outlast the process is in each archive's record of failure.
"""

import threading
from typing import NamedTuple

from turnkeep.core.archive.coverage import Failure
from turnkeep.core.archive.retry import MAX_BACKOFF_SECONDS, asked_wait, backoff_seconds
from turnkeep.core.clock import Clock
from turnkeep.core.keys import SessionKey
from turnkeep.core.summary.contract import Outcome, SummaryFailed

ArchiveName = tuple[str, int]  # a session's incarnation, and an archive's number in it

_SESSIONS_TO_AGREE = 3


class Hold(NamedTuple):
    """Why a call cannot be made now, when to ask again, and what is left of the provider's Retry-After."""

    cause: str
    seconds: float
    retry_after: float


class Outage:
    """Threads may share it."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._is_down = False
        self._cause = ""
        self._failed: set[SessionKey] = set()  # since the last answer, until the model counts as down
        self._waiting: dict[SessionKey, ArchiveName] = {}  # seen with a record of failure while it was down
        self._untried: dict[SessionKey, None] = {}  # those of them that have had no call
        self._probe: SessionKey | None = None
        self._failed_probes = 0
        self._probe_at = 0.0
        self._asked_until = 0.0  # the end of a Retry-After
        self._has_called = False
        self._has_answered = False

    def see(self, key: SessionKey, archive: ArchiveName, failure: Failure | None, wait: float) -> None:
        """Learns from the record of a session's oldest unsettled archive, whose next call is due in `wait` seconds."""
        with self._lock:
            if failure is None:
                if self._waiting.pop(key, None) == archive:  # someone has removed the record, to have it tried now
                    self._let_probe(key)
                return
            if wait and failure.retry_after and not self._has_called:  # an earlier process was told to wait
                self._go_down(failure.cause, min(wait, failure.retry_after))
            if self._is_down and key not in self._waiting:
                self._waiting[key] = archive
                if not failure.attempts:
                    self._untried[key] = None

    def probe_now(self, key: SessionKey) -> None:
        """The host has asked for a retry."""
        with self._lock:
            self._let_probe(key)

    def hold(self, key: SessionKey) -> Hold | None:
        """None if its call could start now."""
        with self._lock:
            now = self._clock.monotonic()
            wait = self._opens_at(key) - now
            if wait <= 0:
                return None
            backoff = backoff_seconds(self._failed_probes, 0)
            if self._probe and self._asked_until <= now:  # it may fail at any moment
                wait = backoff
            return Hold(self._cause, wait + self._clock.chance() * backoff / 2, max(0.0, self._asked_until - now))

    def admit(self, key: SessionKey) -> bool:
        """Whether this call may start. If so, `report` must follow."""
        with self._lock:
            now = self._clock.monotonic()
            if now < self._opens_at(key):
                return False
            if self._is_down:
                if self._untried:
                    self._untried.popitem()  # it is this one, or it has let its head start pass
                self._untried.pop(key, None)
                self._probe = key
                self._probe_at = now + MAX_BACKOFF_SECONDS  # one that hangs does not keep out the next for longer
            self._has_called = True
            return True

    def report(self, key: SessionKey, result: Outcome | SummaryFailed | None, *, is_retry: bool) -> list[SessionKey]:
        """Takes what came of a call, or None if the model was not reached. Returns the sessions to wake."""
        with self._lock:
            was_probe = self._probe == key
            if was_probe:
                self._probe = None
                self._probe_at = 0
            if result is None:
                return []
            if isinstance(result, SummaryFailed) and result.kind == "outage":
                if was_probe:
                    self._failed_probes += 1
                if not self._is_down and not (is_retry and self._has_answered):
                    self._failed.add(key)
                if self._is_down or asked_wait(result) or len(self._failed) >= _SESSIONS_TO_AGREE:
                    self._go_down(result.cause, asked_wait(result))
                return []
            if self._clock.monotonic() < self._asked_until:  # this call began before the provider said to stop
                return []
            waiting = list(self._waiting)
            self._waiting.clear()
            self._untried.clear()
            self._failed.clear()
            self._has_answered = True
            self._is_down = False
            self._probe = None
            self._failed_probes = 0
            self._probe_at = 0
            return waiting

    def _opens_at(self, key: SessionKey) -> float:
        opens_at = max(self._probe_at, self._asked_until)
        if self._untried and key != next(reversed(self._untried)):
            return opens_at + backoff_seconds(self._failed_probes, 0)
        return opens_at

    def _let_probe(self, key: SessionKey) -> None:
        self._probe_at = self._asked_until = 0
        self._has_called = True
        if self._is_down:
            self._untried.pop(key, None)
            self._untried[key] = None

    def _go_down(self, cause: str, retry_after: float) -> None:
        now = self._clock.monotonic()
        self._is_down = True
        self._cause = cause
        self._asked_until = max(self._asked_until, now + retry_after)
        self._probe_at = max(self._probe_at, now + backoff_seconds(self._failed_probes, self._clock.chance()))
