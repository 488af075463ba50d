"""Fits units that must all be shown into too little room. Each gets an equal share, and so does each part of one."""

from bisect import bisect_right
from collections.abc import Sequence

from msgspec.structs import replace

from turnkeep.core.context.shorten.middle import NOTICE, items_of, narrowed
from turnkeep.core.context.shorten.text import excerpt
from turnkeep.core.messages import tokens
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import (
    MESSAGE_TOKENS,
    TOOL_TOKENS,
    Call,
    Extra,
    Media,
    Opaque,
    Part,
    Reasoning,
    Result,
    Text,
    message_tokens,
    part_tokens,
)
from turnkeep.core.messages.turns import Unit
from turnkeep.core.values import to_text

Range = tuple[int, int]  # the least and the most tokens that something can use

_LONGEST_NOTICE_TOKENS = 2000
_FEWEST_ITEMS = 4  # of a unit that has more than twice as many


def least_tokens(units: Sequence[Unit]) -> int:
    return sum(_Sizes(unit, 0).range[0] for unit in units)


def shortened(groups: Sequence[Sequence[Unit]], budget: int) -> list[list[Unit]]:
    """No group can push out another. `budget` is at least `least_tokens` of them all."""
    sizes = [[_Sizes(unit, budget) for unit in group] for group in groups]
    totals = [(sum(size.range[0] for size in group), sum(size.range[1] for size in group)) for group in sizes]
    return [
        [size.within(tokens) for size, tokens in zip(group, _share([s.range for s in group], share), strict=True)]
        for group, share in zip(sizes, _share(totals, budget), strict=True)
    ]


def _share(ranges: Sequence[Range], budget: int) -> list[int]:
    """Fills all to one level, as water would."""

    def at(level: int) -> list[int]:
        return [max(least, min(level, most)) for least, most in ranges]

    return at(bisect_right(range(budget + 1), budget, key=lambda level: sum(at(level))) - 1)


class _Sizes:
    """A unit gives up its unknown fields first, then the middle of each part, and last of all whole parts."""

    def __init__(self, unit: Unit, budget: int) -> None:
        self.whole, self.budget = unit, budget
        messages = [message.without_extras() for message in unit.messages]
        if any(bare is not message for bare, message in zip(messages, unit.messages, strict=True)):
            unit = Unit(unit.is_step)
            for message in messages:
                unit.add(message, is_query=False)
        self.parts = _PartSizes(unit, budget)
        self.items = items_of(unit)
        least = self.parts.least
        if len(self.items) > 2 * _FEWEST_ITEMS:
            least = min(least, self._narrowed(_FEWEST_ITEMS).least)
        self.range = (min(least, self.whole.cost), self.whole.cost)

    def within(self, budget: int) -> Unit:
        if budget >= self.whole.cost:
            return self.whole
        parts = self.parts
        keep = len(self.items) * budget // parts.least
        while parts.least > budget:
            keep = max(keep // 2, _FEWEST_ITEMS)  # half, so that those kept have room for more than a notice
            parts = self._narrowed(keep)
            if keep == _FEWEST_ITEMS:
                break
        return parts.within(budget)

    def _narrowed(self, keep: int) -> "_PartSizes":
        return _PartSizes(narrowed(self.parts.unit, self.items, keep), self.budget)


class _PartSizes:
    def __init__(self, unit: Unit, budget: int) -> None:
        self.unit = unit
        self.ranges = [_range(part, _notice(message), budget) for message in unit.messages for part in message.parts]
        self.fixed = unit.repair_tokens + len(unit.messages) * (MESSAGE_TOKENS + 3)
        self.least = min(unit.cost, self.fixed + sum(least for least, _ in self.ranges))

    def within(self, budget: int) -> Unit:
        if budget >= self.unit.cost:
            return self.unit
        shares = zip(_share(self.ranges, budget - self.fixed), self.ranges, strict=True)
        short = Unit(self.unit.is_step)
        for message in self.unit.messages:
            parts: list[Part] = []
            for part in message.parts:
                share, (_, most) = next(shares)
                if new := part if share >= most else _shorten(part, share, _notice(message)):
                    parts.append(new)
            if tuple(parts) != message.parts:
                message = replace(message, tokens=message_tokens(parts), shortened=True).with_parts(tuple(parts))
            short.add(message, is_query=False)
        return short


def _notice(message: Message) -> str:
    if len(message.stored) == len(message.parts) == 1:
        return f"[… shortened; read_tool_result has all of {message.stored[0].id} …]"
    return f"[… shortened; read_history has all of message {message.id} …]"


def _range(part: Part, notice: str, budget: int) -> Range:
    if type(part) is Text and part.source is NOTICE:
        return part_tokens(part), part_tokens(part)
    limit = max(budget, _LONGEST_NOTICE_TOKENS)
    text = part.arguments if isinstance(part, Call) else "" if isinstance(part, Media) else part.text
    shortest = _shorten(part, 0, notice)
    least = part_tokens(shortest) if shortest else 0
    most = least + limit + 1 if tokens.exceeds(text, limit) else part_tokens(part)
    return min(least, most), most


def _shorten(part: Part, budget: int, notice: str) -> Part | None:
    """At most `budget` tokens, or else the notice alone."""

    def cut(text: str, room: int) -> str:
        return excerpt(text, room, notice) if room > tokens.count(notice) else notice

    match part:
        case Reasoning() | Extra():
            return None  # a provider takes it whole or not at all
        case Media():
            return Text(notice)
        case Text():
            return replace(part, text=cut(part.text, budget - 1) or notice, thought="")
        case Opaque():
            return Text(cut(part.text, budget - 1))
        case Result():
            text = f"{part.text}\n{notice}" if part.attachments else part.text
            return replace(part, text=cut(text, budget - TOOL_TOKENS), slots=(), attachments=())
        case Call():
            room = budget
            while True:  # escaping costs tokens that the excerpt cannot foresee
                text = cut(part.arguments, room)
                call = replace(part, arguments=to_text({"shortened": text}), whole_arguments=part.arguments)
                over = part_tokens(call) - budget
                if over <= 0 or text == notice:
                    return call
                room = min(room - over, room * 9 // 10)
