"""Emptying the caches that the whole process shares, which may hold any session's words.

The process that redacts or erases does so at once. No other is told, so each also does it at intervals.
"""

import sys

from turnkeep.core.store.outputs import StoredOutputs

_PACKAGES = ("turnkeep.core.summary.", "turnkeep.core.search.terms", "turnkeep.core.context.")


def forget_cached_texts() -> None:
    """It looks for the caches, so that one which is added later is not missed."""
    StoredOutputs.forget_last_read()
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGES):
            for value in list(vars(module).values()):
                is_cache = hasattr(value, "cache_clear") and value.__module__.startswith(_PACKAGES)
                if is_cache and value.cache_info().maxsize:  # one without a bound holds a library or a table
                    value.cache_clear()
