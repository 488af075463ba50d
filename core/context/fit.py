"""What one context holds: which units, how far they are shortened, and how much of the records.

The cut chooses units by their sizes alone. `fit` turns that choice into content. There are four cases, from the
roomiest to the tightest:

1. The cut has never moved. Every unit is shown whole, and so are the records, if they are within their share.
2. It has moved. The head and the tail are shown whole. The records are shortened to the room that the cut gave them,
   and the overview gains quotes, values and notes from the messages that were left out.
3. The cut is *squeezed*: the head alone is over the budget. As 2, but the head is shortened too.
4. The cut *overflows*: even a tail of one unit is too much. There is no tail. Only the essentials are shown, shortened
   if they must be. If they cannot be made to fit, the budget is too small.

In cases 1 to 3 the result does not depend on the units that arrived after the cut last moved, so it holds until the
cut moves again. In case 4 it holds only until the next message.
"""

from bisect import bisect_left
from functools import partial

from msgspec import Struct

from turnkeep.core.archive.coverage import Base
from turnkeep.core.context.cut import RECORDS_SHARE, Cut, checkpoint_tokens, records_room
from turnkeep.core.context.records import CHECKPOINT_LABEL, OVERVIEW_LABEL, Record, record, record_within
from turnkeep.core.context.shorten.overview import (
    LeftOut,
    ledger_fits,
    shorten_checkpoint,
    shorten_overview,
    words_tokens,
)
from turnkeep.core.context.shorten.parts import least_tokens, shorten_units
from turnkeep.core.errors import BudgetTooSmall
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.turns import Timeline, Unit, newest

_RECORDS_SHARE_WHEN_SHORTENING = 0.2
# How far back the left-out messages are read, so that a read costs no more however many wait for a summary.
_RECENT_MESSAGES = 800
_QUOTED_MESSAGES = 2000
_SCANNED_UNITS = 40_000
_SHORT_QUERY_TOKENS = 60


class Records(Struct, frozen=True):
    """The overview and the checkpoint in full, and the unit that the checkpoint follows."""

    overview: Record
    checkpoint: Record
    anchor: int | None
    covered: int = 0  # the seq of the last message that they stand in for
    words_tokens: int = 0  # what the user's words take of the overview

    @classmethod
    def of(cls, base: Base | None, timeline: Timeline) -> "Records":
        """The records of `base`, the newest summarised archive. A checkpoint is dropped if its anchor is gone."""
        if base is None:
            return cls(Record(), Record(), None)
        overview = record(OVERVIEW_LABEL, base.overview)
        checkpoint, anchor = Record(), None
        position = timeline.position_after(base.meta.anchor or 0) - 1
        if position >= 0 and timeline.messages[position].seq == base.meta.anchor:
            checkpoint, anchor = record(CHECKPOINT_LABEL, base.done.checkpoint), timeline.unit_of(position)
        return cls(overview, checkpoint, anchor, base.meta.last_seq, words_tokens(overview.text))

    @property
    def tokens(self) -> int:
        return self.overview.tokens + self.checkpoint.tokens

    def room(self, budget: int) -> int:
        """What they are given of `budget` until the cut first moves."""
        return min(self.tokens, records_room(self.words_tokens, budget), int(budget * RECORDS_SHARE))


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
        if records.tokens <= cut.records_tokens and ledger_fits(records.overview.text, budget):
            return Fit({}, 0, records.overview, records.checkpoint)
        carried = timeline.messages[: timeline.position_after(records.covered)]
        return Fit({}, 0, *_sized(records.overview, records.checkpoint, LeftOut(), carried, cut.records_tokens, budget))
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
    shown = [message for unit in (*head.values(), *timeline.units[start : cut.moved_at]) for message in unit.messages]
    left_out = _left_out(timeline, start, head, records.covered, min(_RECENT_MESSAGES, 50 + room // 4))
    return Fit(head, start, *_sized(records.overview, checkpoint, left_out, shown, room, budget))


def _sized(
    overview: Record, checkpoint: Record, left_out: LeftOut, shown: list[Message], room: int, budget: int
) -> tuple[Record, Record]:
    """The overview and the checkpoint, within `room` together."""
    share = checkpoint_tokens(room)
    if not left_out.recent:
        share = max(share, room - overview.tokens)
    if checkpoint.tokens > share:
        checkpoint = record_within(CHECKPOINT_LABEL, partial(shorten_checkpoint, checkpoint.text), share)
    write = partial(shorten_overview, overview.text, left_out, shown, checkpoint.text, budget=budget)
    return record_within(OVERVIEW_LABEL, write, room - checkpoint.tokens), checkpoint


def _left_out(timeline: Timeline, start: int, head: dict[int, Unit], covered: int, most_recent: int) -> LeftOut:
    """The messages before `start` that the context does not show whole. `covered` ones are in the overview already."""
    recent: list[Message] = []
    spoken: list[Message] = []
    quoted = 0
    wants_reply = False  # the message after this one is quoted, and may be an answer
    for index in range(start - 1, -1, -1):
        if quoted >= _QUOTED_MESSAGES or start - index > _SCANNED_UNITS:
            return LeftOut(recent[::-1], spoken[::-1], unread=True)
        unit = timeline.units[index]
        is_pin = unit.pinned or any(message.pinned for message in unit.messages)
        if len(recent) < most_recent and head.get(index) is not unit and (index in head or not is_pin):
            recent += reversed(unit.messages)
        # A short anchor is read even though it is shown, since the question that it answers is not.
        if is_pin or (index in head and unit.is_anchor and unit.messages[-1].tokens > _SHORT_QUERY_TOKENS):
            continue
        for message in reversed(unit.messages):
            is_quoted = message.role in ("user", "system") and message.seq > covered and bool(message.text)
            if is_quoted or (wants_reply and message.role == "assistant"):
                spoken.append(message)
                wants_reply = is_quoted
            if is_quoted:
                quoted += 1
    return LeftOut(recent[::-1], spoken[::-1])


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
