"""From a runtime's settings to its summariser."""

from collections.abc import Callable
from typing import Any

from turnkeep.actors.deadline import with_deadline
from turnkeep.core.clock import Clock
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.summary.builtin import BuiltinSummariser
from turnkeep.core.summary.fallback import WithFallback
from turnkeep.core.summary.llm import ModelSummariser
from turnkeep.core.summary.summariser import CustomSummariser, Summariser
from turnkeep.settings import Settings


def summariser_for(settings: Settings, own: Callable[[Any], Any] | None) -> Summariser:
    """`own` is the host's function, which takes the place of a model."""
    first: Summariser
    if own is not None:
        limited = with_deadline(own, settings.model_timeout_seconds)
        first = CustomSummariser(limited, window=settings.model_window, instructions=settings.instructions)
    elif settings.model:
        first = ModelSummariser(
            settings.model,
            url=settings.model_url,
            key=settings.model_key.get_secret_value() if settings.model_key else None,
            window=settings.model_window,
            instructions=settings.instructions,
            timeout_seconds=settings.model_timeout_seconds,
            options=settings.model_options,
        )
    elif settings.fallback_model:
        raise InvalidArgument("fallback_model: it stands in for `model`, so name that too")
    else:
        return BuiltinSummariser()
    if not settings.fallback_model:
        return first
    second = ModelSummariser(  # with neither the first one's address nor its key, which may be another provider's
        settings.fallback_model,
        window=settings.fallback_model_window,
        instructions=settings.instructions,
        timeout_seconds=settings.model_timeout_seconds,
        options=settings.fallback_model_options,
    )
    return WithFallback(first, second, Clock())
