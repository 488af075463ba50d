"""What turnkeep must know of a context to learn from the reply to it. It travels with the context, and back."""

from typing import NamedTuple

from turnkeep.core.errors import InvalidArgument


class Receipt(NamedTuple):
    head: int  # the seq of the session's newest message then
    ours: int  # the context's tokens by turnkeep's count, tools included
    budget: int  # in the provider's tokens
    model: str
    prefix: str = ""  # what signed reasoning in the reply is bound to
    recipe: str = ""  # how to make the context again: see `core.context.recipe`

    def __str__(self) -> str:
        return f"{self.head}:{self.ours}:{self.budget}:{self.prefix}/{self.recipe}:{self.model}"

    @classmethod
    def parse(cls, text: str) -> "Receipt":
        try:
            head, ours, budget, names, model = text.split(":", 4)
            prefix, _, recipe = names.partition("/")
            receipt = cls(int(head), int(ours), int(budget), model, prefix, recipe)
            if receipt.head >= 0 and 0 <= receipt.ours < 2**44 and 0 < receipt.budget < 2**44 and len(text) <= 600:
                return receipt
        except (ValueError, AttributeError):
            pass
        raise InvalidArgument(f"receipt: expected the receipt of a context, got {text!r:.60}")
