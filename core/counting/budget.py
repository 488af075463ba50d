"""Which budget and which Scale apply, from a session's settings and what one read asks for."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from turnkeep.core.counting.models import family_margin, input_room
from turnkeep.core.counting.scale import Scale
from turnkeep.core.policies import DEFAULT_TOKEN_BUDGET, SessionConfig


class Budget(NamedTuple):
    """A budget, with all that is needed to keep it."""

    given: int  # the number as the host knows it
    margin: float  # what was taken off that already, by `token_budget_for`
    scale: Scale
    tokens: int  # the budget in the provider's tokens
    limit: int  # the most that a context may have, in turnkeep's
    is_default: bool  # nobody chose it, so it sets no auto commit
    is_unscaled: bool  # nothing is known that `given` does not allow for, so it is the limit

    def estimate(self, ours: int) -> int:
        """A context's size, in the terms of `given`."""
        if self.is_unscaled:
            return ours
        theirs = self.scale.theirs(ours)
        if self.scale.overhead >= self.scale.room(self.tokens):  # the budget is for the messages alone
            theirs -= self.scale.overhead
        return int(theirs / self.margin)


def budget_for(
    config: SessionConfig,
    scales: Sequence[Scale],
    given: int | None = None,
    margin: float | None = None,
    model: str | None = None,
) -> Budget:
    """The last three are one read's own. The host's budget wins over the model's."""
    model = model or config.model
    if given is None:
        given, margin = config.token_budget, config.budget_margin
    if given is None and model == config.model:
        given, margin = config.model_budget, None
    if given is None and model:
        given = input_room(model)
    margin = margin if margin and given else 1.0
    scale = _scale_of(scales, model, margin)
    is_default = given is None and not scale.window and not scale.ceiling
    given = given or scale.window or DEFAULT_TOKEN_BUDGET
    tokens = round(given * margin)
    is_unscaled = scale == Scale(scale.model, margin)
    return Budget(given, margin, scale, tokens, given if is_unscaled else scale.limit(tokens), is_default, is_unscaled)


def for_commits(config: SessionConfig, scales: Sequence[Scale]) -> SessionConfig:
    """`config` with its budget in turnkeep's tokens, in which auto commit and the size of tool outputs are planned."""
    if not scales and not config.model and not config.model_budget:
        return config
    budget = budget_for(config, scales)
    if budget.is_default:
        return config
    return config.model_copy(update={"token_budget": budget.scale.ours(budget.tokens)})


def _scale_of(scales: Sequence[Scale], model: str | None, margin: float) -> Scale:
    """`scales` are stored oldest first. With no model named, the newest is the best guess."""
    for scale in reversed(scales):
        if not model or scale.model == model:
            return scale
    if scales and not scales[-1].model:
        return replace(scales[-1], model=model or "")
    # Another model will count differently, but the host will go on adding what it added.
    overhead = scales[-1].overhead if scales else 0
    return Scale(model or "", max(margin, family_margin(model)), overhead)
