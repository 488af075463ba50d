"""A time limit for a user's own summariser, which cannot be interrupted, only left behind."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from turnkeep.actors.threads import Pool
from turnkeep.core import tracing

T = TypeVar("T")
R = TypeVar("R")

_MAX_CALLS = 64  # those left behind included


def with_deadline(function: Callable[[T], R], seconds: float) -> Callable[[T], R]:
    """Runs `function` on another thread, and raises TimeoutError past `seconds`, so that its caller never hangs."""
    pool = Pool("turnkeep-own-summariser", workers=_MAX_CALLS, backlog=0)

    def run(argument: T, outcome: Future[R]) -> None:
        try:
            outcome.set_result(function(argument))
        except Exception as error:
            outcome.set_exception(error)
        except BaseException:  # such as SystemExit, which must not end the thread that waits
            outcome.set_exception(RuntimeError())

    def limited(argument: T) -> R:
        outcome: Future[R] = Future()
        if not pool.submit(tracing.carried(partial(run, argument, outcome), tracing.current())):
            raise TimeoutError
        return outcome.result(seconds)

    return limited
