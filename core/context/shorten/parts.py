"""Shortens units that must all be shown but have too little room. Each gets an equal share, as do its parts."""

from bisect import bisect_right
from collections.abc import Sequence

from msgspec.structs import replace

from turnkeep.core.context.shorten.middle import NOTICE, items_of, without_middle
from turnkeep.core.context.shorten.text import shorten_text
from turnkeep.core.formats.base import is_shown, placeholder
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
    """What `units` take when they are shortened as far as they can be."""
    return sum(_UnitShortener(unit, 0).range[0] for unit in units)


def shorten_units(groups: Sequence[Sequence[Unit]], budget: int) -> list[list[Unit]]:
    """The same groups of units, within `budget` together. It must be at least `least_tokens` of them all.

    The budget is shared among the groups first, so that no group can push out another.
    """
    shorteners = [[_UnitShortener(unit, budget) for unit in group] for group in groups]
    ranges = [[shortener.range for shortener in group] for group in shorteners]
    totals = [(sum(least for least, _ in group), sum(most for _, most in group)) for group in ranges]
    shortened = []
    for group, group_ranges, group_share in zip(shorteners, ranges, _share(totals, budget), strict=True):
        shares = _share(group_ranges, group_share)
        shortened.append([shortener.within(share) for shortener, share in zip(group, shares, strict=True)])
    return shortened


def _share(ranges: Sequence[Range], budget: int) -> list[int]:
    """Divides `budget`: each gets the same amount, but no less than its least and no more than its most."""

    def at(level: int) -> list[int]:
        return [max(least, min(level, most)) for least, most in ranges]

    return at(bisect_right(range(budget + 1), budget, key=lambda level: sum(at(level))) - 1)


class _UnitShortener:
    """Shortens one unit. `range` is what it can take, and `within` gives it at a size in that range.

    A unit gives up its unknown fields first, then the middle of each part, and last of all whole parts.
    """

    def __init__(self, unit: Unit, budget: int) -> None:
        self.whole, self.budget = unit, budget
        messages = [message.without_extras() for message in unit.messages]
        if any(bare is not message for bare, message in zip(messages, unit.messages, strict=True)):
            unit = Unit(unit.is_step)
            for message in messages:
                unit.add(message, is_query=False)
        self.parts = _PartShortener(unit, budget)
        self.items = items_of(unit)
        least = self.parts.least
        if len(self.items) > 2 * _FEWEST_ITEMS:
            least = min(least, self._without_middle(_FEWEST_ITEMS).least)
        self.range = (min(least, self.whole.cost), self.whole.cost)

    def within(self, budget: int) -> Unit:
        if budget >= self.whole.cost:
            return self.whole
        parts = self.parts
        keep = len(self.items) * budget // parts.least
        while parts.least > budget:
            keep = max(keep // 2, _FEWEST_ITEMS)  # half, so that those kept have room for more than a notice
            parts = self._without_middle(keep)
            if keep == _FEWEST_ITEMS:
                break
        return parts.within(budget)

    def _without_middle(self, keep: int) -> "_PartShortener":
        return _PartShortener(without_middle(self.parts.unit, self.items, keep), self.budget)


class _PartShortener:
    """Shortens each part of one unit to an equal share, down to a notice apiece. That takes `least` tokens."""

    def __init__(self, unit: Unit, budget: int) -> None:
        self.unit = unit
        self.ranges = [
            _token_range(part, _notice(message), budget) for message in unit.messages for part in message.parts
        ]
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
                if share >= most:
                    parts.append(part)
                    continue
                shorter = _shorten_part(part, share, _notice(message))
                if shorter is not None:
                    parts.append(shorter)
            if tuple(parts) != message.parts:
                message = replace(message, tokens=message_tokens(parts), shortened=True).with_parts(tuple(parts))
            else:  # what it was charged when it was stored may be more than its share was worked out from
                message = replace(message, tokens=message_tokens(parts)).with_parts(message.parts)
            short.add(message, is_query=False)
        return short


def _notice(message: Message) -> str:
    """What stands where text was taken out. It tells the agent how to get that text back."""
    if len(message.stored) == len(message.parts) == 1:
        return f"[… shortened; read_tool_result has all of {message.stored[0].id} …]"
    return f"[… shortened; read_history has all of message {message.id} …]"


def _token_range(part: Part, notice: str, budget: int) -> Range:
    """The tokens that `part` takes at its shortest, and whole."""
    if type(part) is Text and part.source is NOTICE:
        return part_tokens(part), part_tokens(part)
    limit = max(budget, _LONGEST_NOTICE_TOKENS)
    if isinstance(part, Call):
        text = part.arguments
    elif isinstance(part, Media):
        text = ""
    else:
        text = part.text
    shortest = _shorten_part(part, 0, notice)
    least = part_tokens(shortest) if shortest else 0
    if tokens.exceeds(text, limit):  # it cannot be shown whole, so there is no need to count it all
        return least, least + limit + 1
    most = part_tokens(part)
    return min(least, most), most


def _shorten_part(part: Part, budget: int, notice: str) -> Part | None:
    """`part` in at most `budget` tokens, or else the notice alone. None if it can only be left out."""

    def within(text: str, room: int) -> str:
        return shorten_text(text, room, notice) if room > tokens.count(notice) else notice

    match part:
        case Reasoning(path=("reasoning_content",), signed=False):  # DeepSeek and Kimi refuse a call without it
            return replace(part, text=within(part.text, budget - 1))
        case Reasoning() | Extra():
            return None  # a provider takes it whole or not at all
        case Media():
            return Text(f"{placeholder(part)} {notice}" if is_shown(part) else notice)
        case Text():
            return replace(part, text=within(part.text, budget - 1) or notice, thought="")
        case Opaque():
            return Text(within(part.text, budget - 1))
        case Result():
            media = [placeholder(inner) for inner in part.attachments if isinstance(inner, Media)]
            text = "\n".join([part.text, *media, notice]) if part.attachments else part.text
            return replace(part, text=within(text, budget - TOOL_TOKENS), slots=(), attachments=())
        case Call():
            room = budget
            while True:  # escaping costs tokens that shortening cannot foresee
                text = within(part.arguments, room)
                call = replace(part, arguments=to_text({"shortened": text}), whole_arguments=part.arguments)
                over = part_tokens(call) - budget
                if over <= 0 or text == notice:
                    return call
                room = min(room - over, room * 9 // 10)
