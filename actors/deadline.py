"""A time limit for a user's own summariser, which cannot be interrupted, only left behind."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MAX_CALLS = 64  # those left behind included


def with_deadline(function: Callable[[T], R], seconds: float) -> Callable[[T], R]:
    """Raises TimeoutError past `seconds`, so that a call that hangs frees its place in the pool."""
    places = threading.Semaphore(_MAX_CALLS)

    def run(argument: T, outcome: Future[R]) -> None:
        try:
            outcome.set_result(function(argument))
        except BaseException as error:
            outcome.set_exception(error if isinstance(error, Exception) else RuntimeError())
        finally:
            places.release()

    def limited(argument: T) -> R:
        if not places.acquire(blocking=False):
            raise TimeoutError
        outcome: Future[R] = Future()
        threading.Thread(target=run, args=(argument, outcome), name="turnkeep-own-summariser", daemon=True).start()
        return outcome.result(seconds)

    return limited
