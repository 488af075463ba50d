"""Long work makes way for a short append on another thread.

An append lets go of the interpreter at each system call, and a busy thread then keeps it for five milliseconds.
The switch interval is the host's to set, so turnkeep's own loops pause of their own accord.
"""

import os
import time
from collections.abc import Iterable, Iterator
from threading import get_ident, local
from typing import TypeVar

T = TypeVar("T")

# Long work runs for this long between pauses, so a steady stream of appends slows it but cannot stop it.
_RUN_SECONDS = 0.000_2
_PAUSE_SECONDS = 0.000_1
_MAX_PAUSES = 3

SHORT_MESSAGES = 16

hurried: set[int] = set()  # the threads that are inside a short append
os.register_at_fork(after_in_child=hurried.clear)

_own = local()


def give_way() -> None:
    if not hurried or get_ident() in hurried or time.monotonic() < getattr(_own, "until", 0):
        return
    for _ in range(_MAX_PAUSES):
        time.sleep(_PAUSE_SECONDS)
        if not hurried:
            break
    _own.until = time.monotonic() + _RUN_SECONDS


def paced(items: Iterable[T]) -> Iterator[T]:
    for position, item in enumerate(items):
        if hurried and position >= SHORT_MESSAGES:
            give_way()
        yield item
