"""What Phase 2 has done in this process, for metrics and readiness."""

import threading
from dataclasses import dataclass, field

from turnkeep.core.summary.contract import Outcome, SummaryFailed


@dataclass
class Tally:
    calls: int = 0
    failures: int = 0
    degraded: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    last_error: str | None = None  # until a call succeeds
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def add(self, result: Outcome | SummaryFailed, *, degraded: bool) -> None:
        with self._lock:
            if isinstance(result, SummaryFailed):
                self.calls += 1
                self.failures += 1
                self.last_error = result.cause
            elif degraded:
                self.degraded += 1
            elif result.summariser:
                self.calls += 1
                self.last_error = None
                self.prompt_tokens += result.prompt_tokens
                self.completion_tokens += result.completion_tokens
