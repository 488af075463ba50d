"""The doctor's check of the summariser's settings."""

from collections.abc import Iterator

from turnkeep.core.store.troubles import Trouble, note
from turnkeep.core.summary.llm import DEFAULT_WINDOW
from turnkeep.core.summary.model_table import model_limits
from turnkeep.core.summary.summariser import Summariser
from turnkeep.settings import Settings


def settings_troubles(settings: Settings, chosen: Summariser) -> Iterator[Trouble]:
    """Calls no model. Failed calls show in the archives that they were for."""
    where = "settings"
    if not chosen.extracts_memories:
        if settings.model_url or settings.model_key:
            what = "A model's URL or key is set, but no model is named, so the built-in summariser is used."
            yield Trouble(where, what, "Set TURNKEEP_MODEL to a litellm model name.")
        else:
            yield note(where, "No model is set here, so the built-in summariser is used.")
    elif settings.model and chosen.name == settings.model:
        if settings.model_url and not settings.model_url.lower().startswith(("http://", "https://")):
            yield Trouble(where, "The model's URL does not start with http:// or https://.", "Set TURNKEEP_MODEL_URL.")
        known = model_limits(settings.model).max_input_tokens
        if not known and not settings.model_window and "num_ctx" not in (settings.model_options or {}):
            what = f"The window of {settings.model} is not known, so {DEFAULT_WINDOW:,} tokens are assumed."
            yield note(where, what, "Set TURNKEEP_MODEL_WINDOW.")
        elif known and (settings.model_window or 0) > known:
            what = f"The window is set to {settings.model_window:,} tokens; litellm gives this model {known:,}."
            yield note(where, what, "If calls are refused as too long, lower TURNKEEP_MODEL_WINDOW.")
    fallback = settings.fallback_model
    if fallback and not settings.fallback_model_window and not model_limits(fallback).max_input_tokens:
        what = (
            f"The window of {fallback} is not known, so archives are kept small enough for {DEFAULT_WINDOW:,} tokens."
        )
        yield note(where, what, "Set TURNKEEP_FALLBACK_MODEL_WINDOW.")
    room = chosen.input_tokens()
    if (settings.extraction_token_budget or 0) > room:
        yield note(where, f"The extraction token budget is more than the summariser can take, so {room:,} is used.")
