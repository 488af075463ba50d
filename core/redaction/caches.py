"""Emptying the caches that the whole process shares, which may hold any session's words."""

import sys

_PACKAGES = ("turnkeep.core.summary.", "turnkeep.core.search.terms", "turnkeep.core.context.")
_NO_TEXT = "turnkeep.core.summary.llm"  # its caches hold a library and its figures, which are slow to load


def forget_cached_texts() -> None:
    """It looks for the caches, so that one which is added later is not missed."""
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGES) and name != _NO_TEXT:
            for value in list(vars(module).values()):
                if hasattr(value, "cache_clear") and value.__module__.startswith(_PACKAGES):
                    value.cache_clear()
