"""Waiting for Phase 2, which may be another process's work, so there is nothing to block on."""

import time
from collections.abc import Iterator

from turnkeep.core.errors import Timeout

_LONGEST_PAUSE_SECONDS = 0.1


def pauses(timeout: float | None) -> Iterator[float]:
    """How long to sleep before each look. It ends when the time is up."""
    started = time.monotonic()
    yield 0
    while timeout is None or time.monotonic() - started < timeout:
        waited = time.monotonic() - started
        pause = min(0.001 + waited / 5, _LONGEST_PAUSE_SECONDS)
        if timeout is not None:
            pause = max(0, min(pause, timeout - waited))
        yield pause


def timed_out(timeout: float | None, error: str | None) -> Timeout:
    cause = f" Its last error: {error}." if error else ""
    return Timeout(f"Phase 2 did not finish within {timeout:g} s.{cause} The messages are safe, and stay in context.")
