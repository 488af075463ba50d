"""What Phase 2 has done in this process, for metrics and readiness."""

import threading
from dataclasses import dataclass, field

from turnkeep.core.keys import SessionKey
from turnkeep.core.summary.contract import Outcome, SummaryFailed


@dataclass
class Tally:
    calls: int = 0
    failures: int = 0
    degraded: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    last_error: str | None = None  # until a call succeeds here, or another process does what failed
    _last_failed: SessionKey | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def add(self, key: SessionKey, result: Outcome | SummaryFailed, *, degraded: bool) -> None:
        with self._lock:
            if isinstance(result, SummaryFailed):
                self.calls += 1
                self.failures += 1
                self.last_error = result.cause
                self._last_failed = key
            elif degraded:
                self.degraded += 1
            elif result.summariser:
                self.calls += 1
                self.last_error = None
                self.prompt_tokens += result.prompt_tokens
                self.completion_tokens += result.completion_tokens

    def note_summarised(self, key: SessionKey) -> None:
        """The model has answered all of this session's calls. If it did so to another process, no call here says it."""
        with self._lock:
            if key == self._last_failed:
                self.last_error = None
