"""Where a context starts. The cut is a fold over the units, so it depends only on the log and the budget.

While the messages fit, it stays put, and each context extends the one before. When they overflow it jumps forward,
leaving about half of their room free, so that the prefix changes seldom.
"""

from bisect import bisect_left

from msgspec import Struct

from turnkeep.core.messages.turns import Timeline, newest

RECORDS_SHARE = 0.55  # of what pinned messages and the anchor leave: the most for overview, ledger and checkpoint
LEDGER_SHARE = 1 / 3
MAX_LEDGER_TOKENS = 2500
RECORD_FRAME_TOKENS = 60
LEAST_CHECKPOINT_TOKENS = 100
SQUEEZED_SHARE = 2 / 3


class Cut(Struct, frozen=True):
    start: int = 0  # the first unit of the unbroken tail
    kept: tuple[int, ...] = ()  # the earlier units that stay, besides the pinned
    head_tokens: int = 0  # what those and the pinned are charged
    squeezed: bool = False  # they have to be shortened to that
    records_tokens: int = 0
    moved_at: int = -1  # the unit that overflowed


def ledger_tokens(budget: int) -> int:
    return min(int(budget * LEDGER_SHARE), MAX_LEDGER_TOKENS)


def checkpoint_tokens(room: int, budget: int) -> int:
    """Its part of the records' `room`. It gives way to the ledger, down to its first item and its last."""
    beside_the_ledger = room - ledger_tokens(budget) - RECORD_FRAME_TOKENS
    return min(room // 2, max(beside_the_ledger, LEAST_CHECKPOINT_TOKENS))


def fits(cut: Cut, timeline: Timeline, last: int, budget: int) -> bool:
    return cut.head_tokens + timeline.cost(cut.start, last + 1) + cut.records_tokens <= budget


def advance(cut: Cut, timeline: Timeline, last: int, budget: int, records_tokens: int) -> Cut:
    """The cut once unit `last` is in. `records_tokens` is the size of the whole overview and checkpoint."""
    if fits(cut, timeline, last, budget):
        return cut
    anchor = newest(timeline.anchors, last)
    standing = timeline.pinned_cost(last)
    if anchor is not None and anchor < last and not timeline.units[anchor].pinned:
        standing += timeline.units[anchor].cost
    squeezed = standing > budget
    free = budget - (int(budget * SQUEEZED_SHARE) if squeezed else standing)
    records = min(records_tokens + ledger_tokens(budget) + RECORD_FRAME_TOKENS, int(free * RECORDS_SHARE))
    target = (free - records) // 2

    def cut_at(start: int, lead: int | None) -> Cut:
        wanted = {anchor, newest(timeline.steps, last), lead}
        kept = sorted(i for i in wanted if i is not None and i < start and not timeline.units[i].pinned)
        head = timeline.pinned_cost(start) + sum(timeline.units[index].cost for index in kept)
        return Cut(start, tuple(kept), min(head, budget - free) if squeezed else head, squeezed, records, last)

    start = max(cut.start, min(last, bisect_left(timeline.costs, timeline.costs[last + 1] - target, hi=last + 1)))
    following = bisect_left(timeline.anchors, start)
    turn = timeline.anchors[following] if following < len(timeline.anchors) else last + 1
    if start and turn <= last and timeline.cost(turn, last + 1) * 2 >= target:
        start = turn
    # The end of an earlier Turn makes more sense under its query.
    lead = newest(timeline.anchors, start)
    if lead is not None and timeline.units[lead].cost * 2 > target:
        lead = None
    moved = cut_at(start, lead)
    return moved if fits(moved, timeline, last, budget) else cut_at(last, None)
