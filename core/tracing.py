"""OpenTelemetry spans, for a host that has set up an SDK. For any other, nothing is imported and nothing is done.

A span holds ids and counts, and never text. Of an exception it takes only the type, since the message may quote what a
user wrote.

OpenTelemetry keeps the current span for each thread. So work that changes threads takes its *trace* along: `current`
gives it on the one thread, and `within` restores it on the other.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Literal, TypeAlias, TypeVar

from turnkeep.core.errors import SessionNotFound

if TYPE_CHECKING:
    from opentelemetry.context import Context

R = TypeVar("R")

Trace: TypeAlias = "Context | None"  # None: tracing is off
Attributes = dict[str, str | int | bool]
Kind = Literal["INTERNAL", "SERVER"]

SESSION = "gen_ai.conversation.id"
ERROR = "error.type"  # marks a span as failed

_NOTHING = nullcontext()


def is_on() -> bool:
    """Whether the host has given OpenTelemetry a provider, which it cannot do without importing the API."""
    if "opentelemetry.trace" not in sys.modules:
        return False
    import opentelemetry.trace as trace

    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def span(name: str, kind: Kind = "INTERNAL") -> AbstractContextManager[Attributes]:
    """A span around a block, named `turnkeep.<name>`. Put its attributes into the dict that it gives."""
    if not is_on():
        return nullcontext({})
    return _span(f"turnkeep.{name}", kind)


def current() -> Trace:
    if not is_on():
        return None
    from opentelemetry.context import get_current

    return get_current()


def within(trace: Trace) -> AbstractContextManager[None]:
    if trace is None:
        return _NOTHING
    return _within(trace)


def carried(function: Callable[[], R], trace: Trace) -> Callable[[], R]:
    """`function`, made to run within `trace` on whichever thread calls it."""
    if trace is None:
        return function
    return partial(_call_within, trace, function)


def add_to_headers(headers: dict[str, str]) -> None:
    """Lets the daemon continue the current trace."""
    if is_on():
        from opentelemetry.propagate import inject

        inject(headers)


def from_headers(headers: Mapping[bytes, bytes]) -> Trace:
    """The trace that a request continues."""
    if not is_on():
        return None
    from opentelemetry.propagate import extract

    return extract({name.decode("latin-1"): value.decode("latin-1") for name, value in headers.items()})


def flush() -> None:
    """Sends the spans that wait, for a process that will end without running exit handlers."""
    if is_on():
        from opentelemetry.trace import get_tracer_provider

        provider = get_tracer_provider()
        if hasattr(provider, "force_flush"):  # the SDK's has it, and the API does not promise it
            provider.force_flush()


@contextmanager
def _span(name: str, kind: Kind) -> Iterator[Attributes]:
    from opentelemetry.trace import SpanKind, StatusCode, get_tracer

    attributes: Attributes = {}
    with get_tracer("turnkeep").start_as_current_span(
        name, kind=SpanKind[kind], record_exception=False, set_status_on_exception=False
    ) as started:
        try:
            yield attributes
        except Exception as error:
            if not isinstance(error, SessionNotFound):  # which is how a handle learns that it must make its session
                attributes[ERROR] = type(error).__name__
            raise
        finally:
            started.set_attributes(attributes)
            if ERROR in attributes:
                started.set_status(StatusCode.ERROR)


@contextmanager
def _within(trace: "Context") -> Iterator[None]:
    from opentelemetry.context import attach, detach

    token = attach(trace)
    try:
        yield
    finally:
        detach(token)


def _call_within(trace: "Context", function: Callable[[], R]) -> R:
    with _within(trace):
        return function()
