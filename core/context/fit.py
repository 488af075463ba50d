"""What one context holds: which units, how far they are shortened, and how much of the records.

The cut chooses units by their sizes alone. `fit` turns that choice into content. There are four cases, from the
roomiest to the tightest:

1. The cut has never moved. Every unit is shown whole, and so are the records, but for a ledger over its share.
2. It has moved. The head and the tail are shown whole. The records are shortened to the room that the cut gave them,
   and the overview gains notes on the messages that were left out.
3. The cut is *squeezed*: the head alone is over the budget. As 2, but the head is shortened too.
4. The cut *overflows*: even a tail of one unit is too much. There is no tail. Only the essentials are shown, shortened
   if they must be. If they cannot be made to fit, the budget is too small.

In cases 1 to 3 the result does not depend on the units that arrived after the cut last moved, so it holds until the
cut moves again. In case 4 it holds only until the next message.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial

from msgspec import Struct

from turnkeep.core.archive.coverage import Base
from turnkeep.core.context.cut import Cut, checkpoint_tokens, ledger_tokens
from turnkeep.core.context.records import CHECKPOINT_LABEL, OVERVIEW_LABEL, Record, record, record_within
from turnkeep.core.context.shorten.overview import ledger_fits, shorten_checkpoint, shorten_overview
from turnkeep.core.context.shorten.parts import least_tokens, shorten_units
from turnkeep.core.errors import BudgetTooSmall
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.turns import Timeline, Unit, newest

_RECORDS_SHARE_WHEN_SHORTENING = 0.2


class Records(Struct, frozen=True):
    """The overview and the checkpoint in full, and the unit that the checkpoint follows."""

    overview: Record
    checkpoint: Record
    anchor: int | None

    @classmethod
    def of(cls, base: Base | None, timeline: Timeline) -> "Records":
        """The records of `base`, the newest summarised archive. A checkpoint is dropped if its anchor is gone."""
        if base is None:
            return cls(Record(), Record(), None)
        overview = record(OVERVIEW_LABEL, base.overview)
        position = timeline.position_after(base.meta.anchor or 0) - 1
        if position < 0 or timeline.messages[position].seq != base.meta.anchor:
            return cls(overview, Record(), None)
        return cls(overview, record(CHECKPOINT_LABEL, base.done.checkpoint), timeline.unit_of(position))

    @property
    def tokens(self) -> int:
        return self.overview.tokens + self.checkpoint.tokens


class Fit(Struct, frozen=True):
    """The content of a context. `head` are the units shown before `start`, by index. All later ones are shown whole."""

    head: dict[int, Unit]
    start: int
    overview: Record
    checkpoint: Record


def fit(timeline: Timeline, cut: Cut, records: Records, budget: int, overflows: bool, reserved: int) -> Fit:
    """The content for `cut`. `overflows` says that the cut's own choice is over `budget`.

    `reserved` is what the caller took off the host's budget, and is only for the figures in an error.
    """
    if cut.moved_at < 0 and not overflows:
        return Fit({}, 0, _with_ledger_shortened(records.overview, budget), records.checkpoint)
    start, room = cut.start, cut.records_tokens
    indexes = sorted({*timeline.pins[: bisect_left(timeline.pins, start)], *cut.kept})
    head = {index: timeline.units[index] for index in indexes}
    if cut.squeezed and not overflows and sum(unit.cost for unit in head.values()) > cut.head_tokens:
        if least_tokens(list(head.values())) > cut.head_tokens:
            overflows = True
        else:
            head = _shortened_head(timeline, indexes, cut.head_tokens)
    if overflows:
        start = len(timeline.units)
        head, room = _essentials(timeline, budget, reserved, cut.records_tokens)
        if not records.tokens and _is_whole_up_to_signed_reasoning(timeline, head):
            return Fit(head, start, Record(), Record())  # notes would come before that reasoning, and so make it void
    anchor_shown = records.anchor is not None and (records.anchor in head or records.anchor >= start)
    checkpoint = records.checkpoint if anchor_shown else Record()
    # The checkpoint comes first, but a ledger with nothing in it would cost the agent more than a shorter checkpoint.
    share = checkpoint_tokens(room, budget)
    if checkpoint.tokens > share:
        checkpoint = record_within(CHECKPOINT_LABEL, partial(shorten_checkpoint, checkpoint.text), share)
    shown = [message for unit in (*head.values(), *timeline.units[start : cut.moved_at]) for message in unit.messages]

    def write_overview(tokens: int) -> str:
        left_out = _left_out(timeline, start, head)
        return shorten_overview(records.overview.text, left_out, shown, tokens, min(tokens, ledger_tokens(budget)))

    return Fit(head, start, record_within(OVERVIEW_LABEL, write_overview, room - checkpoint.tokens), checkpoint)


def _with_ledger_shortened(overview: Record, budget: int) -> Record:
    """The overview as it is, unless its ledger is over its share of `budget`."""
    most = ledger_tokens(budget)
    if ledger_fits(overview.text, most):
        return overview
    write = partial(shorten_overview, overview.text, (), (), ledger_tokens=most)
    return record_within(OVERVIEW_LABEL, write, overview.tokens)


def _left_out(timeline: Timeline, start: int, head: dict[int, Unit]) -> Iterator[Message]:
    """The messages that the context does not show whole, newest first."""
    for index in range(start - 1, -1, -1):
        if head.get(index) is not timeline.units[index]:
            yield from reversed(timeline.units[index].messages)


def _is_whole_up_to_signed_reasoning(timeline: Timeline, head: dict[int, Unit]) -> bool:
    """Whether the last unit has signed reasoning, and `head` shows all the others whole."""
    last = len(timeline.units) - 1
    return last >= 0 and timeline.units[last].signed and all(head.get(i) is timeline.units[i] for i in range(last))


def _essentials(timeline: Timeline, budget: int, reserved: int, records_tokens: int) -> tuple[dict[int, Unit], int]:
    """The units that no context may lack, and the room that they leave for the records.

    They are the pinned ones, the newest anchor, the newest Step and the last unit.
    """
    last = len(timeline.units) - 1
    newest_ones = (newest(timeline.anchors, last), newest(timeline.steps, last), last if last >= 0 else None)
    indexes = sorted({*timeline.pins, *(index for index in newest_ones if index is not None)})
    units = [timeline.units[index] for index in indexes]
    whole = sum(unit.cost for unit in units)
    if whole <= budget:
        return dict(zip(indexes, units, strict=True)), budget - whole
    least = least_tokens(units)
    if least > budget:
        minimum = least + reserved
        raise BudgetTooSmall(
            f"token_budget: {budget + reserved} is too small; the shortest context takes {minimum}", minimum=minimum
        )
    spared = min(records_tokens, int(budget * _RECORDS_SHARE_WHEN_SHORTENING), budget - least)
    head = _shortened_head(timeline, indexes, budget - spared)
    return head, budget - sum(unit.cost for unit in head.values())


def _shortened_head(timeline: Timeline, indexes: list[int], budget: int) -> dict[int, Unit]:
    """The units at `indexes`, within `budget`. All the pinned ones together get one share."""
    pinned = [index for index in indexes if timeline.units[index].pinned]
    groups = [pinned, *([index] for index in indexes if not timeline.units[index].pinned)]
    results = shorten_units([[timeline.units[index] for index in group] for group in groups], budget)
    head: dict[int, Unit] = {}
    for group, units in zip(groups, results, strict=True):
        head.update(zip(group, units, strict=True))
    return {index: head[index] for index in indexes}
