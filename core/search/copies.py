"""A fork has copies of its parent's messages and memories. A search of all sessions shows each once."""

from collections.abc import Callable, Hashable

from turnkeep.core.results import Hit

_MAX_HITS = 16_000  # that are looked through for different ones


def without_copies(search: Callable[[int], list[Hit]], limit: int) -> list[Hit]:
    """`search` gives the best so many hits. It is asked for more while copies take up places."""
    asked = limit
    while True:
        hits = search(asked)
        distinct: dict[Hashable, Hit] = {}
        for hit in hits:
            # A copy keeps its id and its time. The same words said again have neither.
            distinct.setdefault((hit.kind, hit.message_id, hit.created_at, hit.snippet), hit)
        if len(distinct) >= limit or len(hits) < asked or asked >= _MAX_HITS:
            return list(distinct.values())[:limit]
        asked = min(4 * asked, _MAX_HITS)
