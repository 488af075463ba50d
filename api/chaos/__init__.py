"""The chaos kit: turnkeep's own engine on a failing machine, held to its promises. See docs/chaos.md.

Nothing is imported here, because pytest loads `turnkeep.chaos.plugin` in every run.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from turnkeep.chaos.failing import FailingRuntime

__all__ = ["FailingRuntime"]


def __getattr__(name: str) -> Any:
    if name != "FailingRuntime":
        raise AttributeError(f"module 'turnkeep.chaos' has no attribute {name!r}")
    from turnkeep.chaos.failing import FailingRuntime

    return FailingRuntime
