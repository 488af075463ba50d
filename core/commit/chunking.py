"""Splits what a commit archives into chunks that the summariser can take: between Turns, or else between Steps."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, pairwise

from msgspec import Struct

from turnkeep.core.commit.retention import Plan
from turnkeep.core.messages.message import PAGE_BYTES, Message
from turnkeep.core.messages.pins import Unpins, pinned_after
from turnkeep.core.messages.turns import Timeline, newest


class Chunk(Struct, frozen=True):
    """The messages of one archive, and what links it to the archives before and after it."""

    messages: tuple[Message, ...] = ()  # one contiguous range
    carried: tuple[Message, ...] = ()  # the anchor of a Turn that began before it
    carry: tuple[int, ...] = ()  # the seqs, up to its last, that stay live after it
    anchor: int | None = None  # the seq of the query whose Turn it ends inside


def chunks_of(live: Timeline, plan: Plan, archived: int, budget: int, unpins: Unpins = ()) -> list[Chunk]:
    """What `plan` archives, as chunks of about `budget` tokens, and PAGE_BYTES, at most.

    A larger unit gets a chunk to itself. `archived` is the last seq that is in an archive already.
    """
    position = live.position_after(archived)
    first = live.unit_of(position) if position < len(live.messages) else len(live.units)
    if first >= plan.boundary:
        return []
    edges = [first, *_edges(live, first, plan.boundary, budget), plan.boundary]
    chunks = []
    for start, stop in pairwise(edges):
        before = _anchor_split_at(live, start)
        after = plan.anchor if stop == plan.boundary else _anchor_split_at(live, stop)
        staying = pinned_after(live, unpins, stop)
        if after is not None:
            staying.add(after)
        chunks.append(
            Chunk(
                messages=tuple(live.messages[max(position, live.starts[start]) : live.start_of(stop)]),
                carried=() if before is None else tuple(live.units[before].messages),
                carry=tuple(message.seq for index in sorted(staying) for message in live.units[index].messages),
                anchor=None if after is None else live.units[after].messages[-1].seq,
            )
        )
    return chunks


def _anchor_split_at(live: Timeline, edge: int) -> int | None:
    """The anchor of the Turn that an edge before this unit would split, or None if it splits none."""
    return None if live.units[edge].is_anchor else newest(live.anchors, edge)


def _edges(live: Timeline, first: int, boundary: int, budget: int) -> Iterator[int]:
    """The index of the first unit of every chunk but the first."""

    def room_from(start: int) -> int:
        anchor = _anchor_split_at(live, start)
        return budget if anchor is None else budget - min(live.units[anchor].cost, budget // 2)

    sizes = (sum(message.size for message in unit.messages) for unit in live.units[:boundary])
    bytes_before = list(accumulate(sizes, initial=0))
    start = first
    while True:
        furthest = bisect_right(live.costs, live.costs[start] + room_from(start)) - 1
        furthest_by_bytes = bisect_right(bytes_before, bytes_before[start] + PAGE_BYTES) - 1
        edge = max(start + 1, min(furthest, furthest_by_bytes))
        if edge >= boundary:
            return
        # The Turn that this edge would split goes whole into the next chunk, if it fits in one.
        following = bisect_right(live.anchors, edge)
        turn = live.anchors[following - 1] if following else first
        turn_end = boundary
        if following < len(live.anchors):
            turn_end = min(boundary, live.anchors[following])
        if turn > start and live.cost(turn, turn_end) <= budget:
            edge = turn
        yield edge
        start = edge
