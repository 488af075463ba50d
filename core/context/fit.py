"""Decides what one context holds: which units, how shortened, and how much of the overview and the checkpoint."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial

from msgspec import Struct

from turnkeep.core.archive.coverage import Base
from turnkeep.core.context.cut import Cut, checkpoint_tokens, ledger_tokens
from turnkeep.core.context.records import CHECKPOINT_LABEL, OVERVIEW_LABEL, Record, record, record_within
from turnkeep.core.context.shorten.overview import brief, brief_checkpoint, ledger_fits
from turnkeep.core.context.shorten.parts import least_tokens, shortened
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
    """`head` are the units shown before `start`, by index. All from `start` on are shown whole."""

    head: dict[int, Unit]
    start: int
    overview: Record
    checkpoint: Record


def fit(timeline: Timeline, cut: Cut, records: Records, budget: int, tight: bool, reserved: int) -> Fit:
    """`tight` says that even the cut's own choice overflows. `reserved` is only for the error's figure."""
    if cut.moved_at < 0 and not tight:
        whole, most = records.overview, ledger_tokens(budget)
        if not ledger_fits(whole.text, most):
            whole = record_within(OVERVIEW_LABEL, partial(brief, whole.text, (), (), ledger_tokens=most), whole.tokens)
        return Fit({}, 0, whole, records.checkpoint)
    start, room = cut.start, cut.records_tokens
    indexes = sorted({*timeline.pins[: bisect_left(timeline.pins, start)], *cut.kept})
    head = {index: timeline.units[index] for index in indexes}
    if cut.squeezed and not tight and sum(unit.cost for unit in head.values()) > cut.head_tokens:
        tight = least_tokens(list(head.values())) > cut.head_tokens
        head = head if tight else _shorten(timeline, indexes, cut.head_tokens)
    if tight:
        start = len(timeline.units)
        head, room = _essentials(timeline, budget, reserved, cut.records_tokens)
    anchor_shown = records.anchor is not None and (records.anchor in head or records.anchor >= start)
    checkpoint = records.checkpoint if anchor_shown else Record()
    # The checkpoint comes first, but a ledger with nothing in it would cost the agent more than a shorter checkpoint.
    if checkpoint.tokens > (share := checkpoint_tokens(room, budget)):
        checkpoint = record_within(CHECKPOINT_LABEL, partial(brief_checkpoint, checkpoint.text), share)
    shown = [message for unit in (*head.values(), *timeline.units[start : cut.moved_at]) for message in unit.messages]

    def write_overview(tokens: int) -> str:
        left_out = _left_out(timeline, start, head)
        return brief(records.overview.text, left_out, shown, tokens, min(tokens, ledger_tokens(budget)))

    return Fit(head, start, record_within(OVERVIEW_LABEL, write_overview, room - checkpoint.tokens), checkpoint)


def _left_out(timeline: Timeline, start: int, head: dict[int, Unit]) -> Iterator[Message]:
    for index in range(start - 1, -1, -1):
        if head.get(index) is not timeline.units[index]:
            yield from reversed(timeline.units[index].messages)


def _essentials(timeline: Timeline, budget: int, reserved: int, records_tokens: int) -> tuple[dict[int, Unit], int]:
    """What no context may lack, and the room that this leaves for the records."""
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
    head = _shorten(timeline, indexes, budget - spared)
    return head, budget - sum(unit.cost for unit in head.values())


def _shorten(timeline: Timeline, indexes: list[int], budget: int) -> dict[int, Unit]:
    pinned = [index for index in indexes if timeline.units[index].pinned]
    groups = [pinned, *([index] for index in indexes if not timeline.units[index].pinned)]
    results = shortened([[timeline.units[index] for index in group] for group in groups], budget)
    pairs = (pair for group, units in zip(groups, results, strict=True) for pair in zip(group, units, strict=True))
    return dict(sorted(pairs, key=lambda pair: pair[0]))
