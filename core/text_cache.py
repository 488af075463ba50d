"""Caches for what is worked out from a text. The whole process shares them, so they hold any session's words.

A count of entries would not bound their memory, since a text may be a word or a whole overview. So each is bounded by
the length of its texts, and starts afresh when it is full. That keeps a hit as quick as `functools.cache` makes it.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

P = ParamSpec("P")
R = TypeVar("R")

_ENTRY_CHARS = 100  # what an entry counts for besides its text

_caches: list[Any] = []


def remembered(max_chars: int) -> Callable[[Callable[Concatenate[str, P], R]], Callable[Concatenate[str, P], R]]:
    """For a pure function whose first argument is a text, and whose results nobody changes."""

    def decorate(compute: Callable[Concatenate[str, P], R]) -> Callable[Concatenate[str, P], R]:
        held = 0

        @cache
        @wraps(compute)
        def remembering(text: str, /, *rest: P.args, **named: P.kwargs) -> R:
            nonlocal held
            size = len(text) + _ENTRY_CHARS
            if held + size > max_chars:
                remembering.cache_clear()
                held = 0
            held += size
            return compute(text, *rest, **named)

        _caches.append(remembering)
        return cast(Callable[Concatenate[str, P], R], remembering)

    return decorate


def forget_all() -> None:
    for remembering in _caches:
        remembering.cache_clear()
