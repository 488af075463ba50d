"""From a model's name to the `token_budget` that suits it."""

from turnkeep.core.counting.models import UNKNOWN_FAMILY_MARGIN, family_margin, input_room
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.policies import BudgetWithMargin


def token_budget_for(model: str, *, reply_tokens: int | None = None, window: int | None = None) -> int:
    """The model's window, less the reply and a margin for a tokenizer that counts more than turnkeep's.

    `model` is litellm's name, with or without `provider/` or `provider:`. `reply_tokens` defaults to the longest reply
    that the model can give, but at most half the window. `window` replaces litellm's figure.

    The number remembers its margin, so a session that is given it takes no second one when it learns the real count.
    """
    if not isinstance(model, str):
        raise InvalidArgument(f"model: expected a model's name, got {type(model).__name__}")
    for name, value, least in (("reply_tokens", reply_tokens, 0), ("window", window, 1)):
        if value is not None and (type(value) is not int or value < least):
            raise InvalidArgument(f"{name}: expected a whole number of at least {least}, got {value!r:.60}")
    room = input_room(model, reply_tokens, window)
    if room is None:
        raise InvalidArgument(f"model: litellm's table has no window for {model!r:.100}; check it, or pass window=")
    # Even a tokenizer that is turnkeep's own gets a margin, for what a host that passes no usage adds unseen.
    margin = max(family_margin(model), UNKNOWN_FAMILY_MARGIN)
    if room < margin:
        raise InvalidArgument(f"reply_tokens: the reply leaves nothing of the window of {model!r:.100}")
    budget = BudgetWithMargin(room / margin)
    budget.margin = margin
    return budget
