"""What a model's name says before its provider has said anything: its window, and how its tokenizer compares."""

import re
from functools import lru_cache

from turnkeep.core.summary.model_table import ModelLimits, model_limits

_DEFAULT_REPLY_TOKENS = 4096
UNKNOWN_FAMILY_MARGIN = 1.25

# How many of a family's tokens to allow for each of turnkeep's. The first row that matches counts.
_MARGINS = (
    (re.compile(r"claude-(instant|2|3)|claude-(sonnet|opus|haiku)-4([-.][0-6])?(?![-.]?\d\b)\b"), 1.5),
    (re.compile(r"claude|sonnet|opus|haiku"), 1.65),
    (re.compile(r"gpt-(3|4(?![o.]))"), 1.25),  # cl100k_base, which is far longer outside English
    (re.compile(r"gpt-|\bo[134]\b|codex"), 1.05),  # o200k_base, with the provider's own framing
    (re.compile(r"gemini|gemma|[a-z]stral|mixtral|llama-?2"), 1.35),
)

# These count the reasoning of the Turn in hand, and discard that of earlier ones. Their successors keep all of it.
# Some Claude models discard theirs too, but only by default: a request may keep it, and Claude Code's requests do.
_DISCARDING = re.compile(r"(^|[/:.]|openai-)o[134]\b|gpt-5([-.][0-5])?(?!\d|[-.]\d\d?\b)")

# litellm's table gives these a limit on the input alone: the reply has room of its own beside it.
_INPUT_ONLY_LIMITS = {272_000}


@lru_cache(maxsize=256)
def family_margin(model: str | None) -> float:
    """1 if no model is named."""
    if not model:
        return 1.0
    for pattern, margin in _MARGINS:
        if pattern.search(model.lower()):
            return margin
    return UNKNOWN_FAMILY_MARGIN


def discards_reasoning(model: str | None) -> bool:
    """False unless it is known to, since that only leaves room unused."""
    return bool(model and _DISCARDING.search(model.lower()))


def input_room(model: str, reply_tokens: int | None = None, window: int | None = None) -> int | None:
    """How many of its own tokens a request to `model` may have. None if its window is neither given nor known.

    `reply_tokens` defaults to the longest reply that the model can give, but at most half the window.
    """
    limits = _limits(model)
    if window is None and limits.max_input_tokens in _INPUT_ONLY_LIMITS:
        return limits.max_input_tokens
    window = window or limits.max_input_tokens
    if not window:
        return None
    if reply_tokens is None:
        reply_tokens = min(limits.max_output_tokens or _DEFAULT_REPLY_TOKENS, window // 2)
    return window - reply_tokens


def _limits(model: str) -> ModelLimits:
    limits = model_limits(model)
    if not limits.max_input_tokens and "/" not in model:
        return model_limits(model.replace(":", "/", 1))
    return limits
