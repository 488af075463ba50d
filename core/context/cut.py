"""Where a context starts.

A conversation that outgrows its budget is shown as a *head* and a *tail*. The tail is every unit from some point to
the newest, unbroken. The head is the few earlier units that stay: the pinned ones, the newest anchor and the newest
Step. A Cut is that choice. The rest is left out, and the records (overview and checkpoint) stand in for it.

    units    0  1  2  3  4  5  6  7  8  9        P pinned, A the newest anchor
             P  .  .  A  .  .  [----tail----]
                               start

Why it jumps
------------
Showing as much as fits would move the start at every append, and a provider's prompt cache would never hit. So a cut
stays put while everything fits, and each context extends the one before. When a unit overflows the budget, the cut
jumps forward until the tail fills about half of its room. The other half takes many appends to fill.

A jump in mid-Turn costs the model the signed reasoning of the very Turn that it is working on. So where there is such
reasoning, a cut that has jumped before jumps early, at a query, if a Turn like the last one would not fit after it.

How the budget is shared
------------------------
What must stay is paid for first. The records come next, with a share that grows with the budget: a quarter for the
user's words, and some more for the ledger, the notes and the checkpoint. They reserve only what there may be to show.
The tail has the rest.

Why it is a fold
----------------
A cut that stays put depends on its past. If that past were the reads that one process happened to serve, two
processes would disagree, and so would one process after a restart. Instead the cut is defined as if a context had been
read after every unit:

    cut = Cut(records_tokens=records_tokens)
    for last in range(len(timeline.units)):
        cut = advance(cut, timeline, last, budget, words_tokens)

`advance` is pure and looks at no unit after `last`. So anyone with the same messages, records and budget arrives at
the same cut, and nothing about it is stored. It reads only running totals, never text, so the whole fold is cheap.
"""

from bisect import bisect_left, bisect_right

from msgspec import Struct

from turnkeep.core.messages.turns import Timeline, newest
from turnkeep.core.summary.overview import CHECKPOINT_TOKENS, LEDGER_TOKENS, NOTES_TOKENS, WORDS_SHARE

RECORDS_SHARE = 0.55  # of what pinned messages and the anchor leave: the most for the overview and the checkpoint
USUAL_RECORDS_SHARE = 0.28  # of the budget. Auto commit fires at 70%, so up to here only a commit changes the opening.
LEAST_GENERATED_TOKENS = 1400  # for the ledger, the notes and the checkpoint, however much the user has said
MOST_GENERATED_TOKENS = LEDGER_TOKENS + NOTES_TOKENS + CHECKPOINT_TOKENS
LEAST_CHECKPOINT_TOKENS = 100
SQUEEZED_SHARE = 2 / 3  # of the budget: what the head is shortened to, when it alone is over the budget


class Cut(Struct, frozen=True):
    """Which units a context shows, by their index in the timeline, and how it divides the budget."""

    start: int = 0  # the first unit of the unbroken tail
    kept: tuple[int, ...] = ()  # the earlier units that stay, besides the pinned
    head_tokens: int = 0  # what those and the pinned are charged
    squeezed: bool = False  # they have to be shortened to that
    records_tokens: int = 0  # the room for the overview and the checkpoint
    moved_at: int = -1  # the unit whose arrival made the cut jump here, or -1 if it never has


def records_room(words_tokens: int, budget: int) -> int:
    """The most that the records may take of `budget`, when the user's words take `words_tokens` in full."""
    words = min(words_tokens, int(budget * WORDS_SHARE))
    generated = min(max(int(budget * USUAL_RECORDS_SHARE) - words, LEAST_GENERATED_TOKENS), MOST_GENERATED_TOKENS)
    return words + generated


def checkpoint_tokens(room: int) -> int:
    """The checkpoint's share of the records' `room`. It gives way to the overview, down to its first and last items."""
    return min(room // 2, max(room // 5, LEAST_CHECKPOINT_TOKENS))


def fits(cut: Cut, timeline: Timeline, last: int, budget: int) -> bool:
    """Whether the head, the records and the tail up to unit `last` are within `budget`."""
    return cut.head_tokens + timeline.cost(cut.start, last + 1) + cut.records_tokens <= budget


def advance(cut: Cut, timeline: Timeline, last: int, budget: int, words_tokens: int) -> Cut:
    """The cut once unit `last` is in. `words_tokens` is the size of the user's words in the stored overview."""
    if fits(cut, timeline, last, budget - _room_for_the_turn(cut, timeline, last, budget)):
        return cut
    anchor = newest(timeline.anchors, last)
    # What stays wherever the tail starts is paid for first. The records and the tail share what it leaves free.
    standing = timeline.pinned_cost(last)
    if anchor is not None and anchor < last and not timeline.units[anchor].pinned:
        standing += timeline.units[anchor].cost
    squeezed = standing > budget
    if squeezed:
        standing = int(budget * SQUEEZED_SHARE)
    free = budget - standing
    words_tokens += _queries_tokens(timeline, last, int(budget * WORDS_SHARE))
    records = min(records_room(words_tokens, budget), int(free * RECORDS_SHARE))
    # However large the records, a quarter is left to grow into, or the cut would soon have to jump again.
    tail_tokens = free - records - max((free - records) // 2, free // 4)

    def cut_at(start: int, earlier_anchor: int | None) -> Cut:
        wanted = {anchor, newest(timeline.steps, last), earlier_anchor}
        kept = sorted(i for i in wanted if i is not None and i < start and not timeline.units[i].pinned)
        head_tokens = timeline.pinned_cost(start) + sum(timeline.units[index].cost for index in kept)
        if squeezed:
            head_tokens = min(head_tokens, standing)
        return Cut(start, tuple(kept), head_tokens, squeezed, records, moved_at=last)

    start = _tail_start(timeline, cut.start, last, tail_tokens)
    # The end of an earlier Turn makes more sense under its query, unless that query is long.
    earlier_anchor = newest(timeline.anchors, start)
    if earlier_anchor is not None and timeline.units[earlier_anchor].cost * 2 > tail_tokens:
        earlier_anchor = None
    moved = cut_at(start, earlier_anchor)
    if fits(moved, timeline, last, budget):
        return moved
    return cut_at(last, None)


def _room_for_the_turn(cut: Cut, timeline: Timeline, last: int, budget: int) -> int:
    """What to keep free for the Turn that starts at unit `last`, so that the cut need not move in the middle of it."""
    if cut.moved_at < 0 or not timeline.units[last].is_anchor:
        return 0
    before = newest(timeline.anchors, last - 1)
    if before is None or not any(unit.signed and unit.answered for unit in timeline.units[before:last]):
        return 0
    return min(timeline.cost(before + 1, last), (budget - cut.head_tokens - cut.records_tokens) // 2)


def _queries_tokens(timeline: Timeline, last: int, enough: int) -> int:
    """What the queries before unit `last` take, counted no further than `enough`."""
    total = 0
    position = bisect_right(timeline.anchors, last - 1)
    while position > 0 and total < enough:
        position -= 1
        total += timeline.units[timeline.anchors[position]].messages[-1].tokens
    return total


def _tail_start(timeline: Timeline, earliest: int, last: int, tail_tokens: int) -> int:
    """Where a tail of about `tail_tokens` starts: with a Turn, if that leaves it at least half of them."""
    first_that_fits = bisect_left(range(last + 1), True, key=lambda unit: timeline.cost(unit, last + 1) <= tail_tokens)
    start = max(earliest, min(last, first_that_fits))
    position = bisect_left(timeline.anchors, start)
    if start > 0 and position < len(timeline.anchors):
        next_turn = timeline.anchors[position]
        if next_turn <= last and timeline.cost(next_turn, last + 1) * 2 >= tail_tokens:
            return next_turn
    return start
