"""The spans of a host's requests. They begin on its own thread, so they include the wait for the session.

Those of commits and summaries begin in `core.operations`, since turnkeep also starts such work by itself.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from turnkeep.core import requests, results, tracing
from turnkeep.core.keys import SessionKey

R = TypeVar("R")

_NAMES = {requests.Append: "append", requests.Sync: "sync", requests.ReadContext: "context"}


def ask_in_span(ask: Callable[[SessionKey, requests.Ask[R]], R], key: SessionKey, request: requests.Ask[R]) -> R:
    name = next((name for kind, name in _NAMES.items() if isinstance(request, kind)), None)
    if name is None:
        return ask(key, request)
    with tracing.span(name) as attributes:
        attributes[tracing.SESSION] = key.id
        answer = ask(key, request)
        attributes.update(_counts_of(answer))
        return answer


def _counts_of(answer: Any) -> tracing.Attributes:
    if isinstance(answer, results.Context):
        return {"turnkeep.tokens": answer.estimated_tokens, "turnkeep.epoch": answer.epoch}
    return {"turnkeep.added": answer.added}
