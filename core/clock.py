"""Time and chance. The rules take both from a Clock, so that the chaos kit can replay any run from its seed."""

import os
import time
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


class Clock:
    """The machine's own time and random numbers."""

    now = staticmethod(time.time)
    monotonic = staticmethod(time.monotonic)
    sleep = staticmethod(time.sleep)

    def nonce(self) -> str:
        """Sixteen hex digits that nobody else will pick."""
        return os.urandom(8).hex()

    def chance(self) -> float:
        """From 0 up to 1. It draws nothing from the `random` module, which the host may have seeded."""
        return int(self.nonce(), 16) / 2**64

    def paced(self, items: Sequence[T]) -> Sequence[T]:
        """`items`, for a long loop. A runtime's clock makes such a loop pause for more urgent work on other threads."""
        return items
