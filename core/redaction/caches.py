"""Emptying the caches that the whole process shares, which may hold any session's words.

The process that redacts or erases does so at once. No other is told, so each also does it at intervals.
"""

from turnkeep.core import text_cache
from turnkeep.core.store.outputs import StoredOutputs


def forget_cached_texts() -> None:
    StoredOutputs.forget_last_read()
    text_cache.forget_all()
