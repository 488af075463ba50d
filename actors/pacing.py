"""Long work makes way for a short append on another thread.

An append lets go of the interpreter at each system call, and a busy thread then keeps it for five milliseconds. The
switch interval is the host's to set, so turnkeep's long loops pause of their own accord. They do so without knowing it,
by going through a sequence that the clock has given them.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from turnkeep.core.clock import Clock

T = TypeVar("T")

SHORT_MESSAGES = 16  # an append of no more is urgent, and a loop over no more never pauses

# Long work runs for this long between pauses, so a steady stream of appends slows it but cannot stop it.
_RUN_SECONDS = 0.000_2
_PAUSE_SECONDS = 0.000_1
_MAX_PAUSES = 3


class PacingClock(Clock):
    """The clock of one runtime."""

    def __init__(self) -> None:
        self.urgent: set[int] = set()  # the threads that are inside a short append

    def paced(self, items: Sequence[T]) -> Sequence[T]:
        if len(items) <= SHORT_MESSAGES:
            return items
        paced = _Paced(items)
        paced.urgent = self.urgent
        return paced


class _Paced(tuple[T, ...]):
    """A tuple whose loops pause while another thread is urgent."""

    urgent: set[int]

    def __iter__(self) -> Iterator[T]:
        return _pausing(super().__iter__(), self.urgent)

    def __reversed__(self) -> Iterator[T]:
        return _pausing(iter(self[::-1]), self.urgent)


def _pausing(items: Iterator[T], urgent: set[int]) -> Iterator[T]:
    run_until = 0.0
    for item in items:
        if urgent and threading.get_ident() not in urgent and time.monotonic() >= run_until:
            for _ in range(_MAX_PAUSES):
                time.sleep(_PAUSE_SECONDS)
                if not urgent:
                    break
            run_until = time.monotonic() + _RUN_SECONDS
        yield item
