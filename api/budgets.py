"""From a model's name to the `token_budget` that suits it."""

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.summary.llm import model_limits
from turnkeep.core.summary.prompt import TOKENIZER_MARGIN

_DEFAULT_REPLY_TOKENS = 4096


def token_budget_for(model: str, *, reply_tokens: int | None = None, window: int | None = None) -> int:
    """The model's window, less the reply and a margin for a tokenizer that counts more than turnkeep's.

    `model` is litellm's name, with or without `provider/` or `provider:`. `reply_tokens` defaults to the longest reply
    that the model can give, but at most half the window. `window` replaces litellm's figure.
    """
    if not isinstance(model, str):
        raise InvalidArgument(f"model: expected a model's name, got {type(model).__name__}")
    for name, value, least in (("reply_tokens", reply_tokens, 0), ("window", window, 1)):
        if value is not None and (type(value) is not int or value < least):
            raise InvalidArgument(f"{name}: expected a whole number of at least {least}, got {value!r:.60}")
    limits = model_limits(model)
    if not limits.max_input_tokens and "/" not in model:
        limits = model_limits(model.replace(":", "/", 1))
    window = window or limits.max_input_tokens
    if not window:
        raise InvalidArgument(f"model: litellm's table has no window for {model!r:.100}; check it, or pass window=")
    if reply_tokens is None:
        reply_tokens = min(limits.max_output_tokens or _DEFAULT_REPLY_TOKENS, window // 2)
    budget = int((window - reply_tokens) / TOKENIZER_MARGIN)
    if budget < 1:
        raise InvalidArgument(f"reply_tokens: {reply_tokens:,} leaves nothing of a window of {window:,}")
    return budget
