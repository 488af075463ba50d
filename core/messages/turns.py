"""How messages group into Steps and Turns.

A **unit** is what no cut may split: a Step, or a lone message. A Turn runs from one anchor unit to the next.
A user message that both answers calls and says something stays with its Step, and that whole unit is the anchor.
"""

from bisect import bisect_right
from collections.abc import Iterable

from turnkeep.core.formats import FORMATS
from turnkeep.core.formats.pairing import Waiting, answers, paired
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import MESSAGE_TOKENS, Call, Extra, Reasoning, Result

# The most that rendering adds for a call with no result, and for a result with no call.
MISSING_RESULT_TOKENS = 24
STRAY_RESULT_TOKENS = 72


class Unit:
    __slots__ = ("answered", "is_anchor", "is_step", "messages", "pinned", "repair_tokens", "tokens", "waiting")

    def __init__(self, is_step: bool) -> None:
        self.messages: list[Message] = []
        self.waiting: Waiting = {}
        self.is_step = is_step
        self.is_anchor = self.pinned = self.answered = False
        self.tokens = self.repair_tokens = 0

    def add(self, message: Message, is_query: bool) -> None:
        self.messages.append(message)
        self.tokens += message.tokens
        self.pinned |= message.pinned
        self.is_anchor |= is_query
        for part in message.parts:
            if type(part) is Call or type(part) is Result:
                self._pair(message)
                break

    def _pair(self, message: Message) -> None:
        after_result = False
        for _, part, call in paired(self.waiting, message.role, message.parts):
            if type(part) is Call:
                self.repair_tokens += MISSING_RESULT_TOKENS
            elif type(part) is Result:
                self.answered, after_result = True, message.role == "assistant"
                self.repair_tokens += STRAY_RESULT_TOKENS if call is None else -MISSING_RESULT_TOKENS
            elif after_result and type(part) not in (Reasoning, Extra):  # rendering starts another reply here
                self.repair_tokens += MESSAGE_TOKENS
                after_result = False

    @property
    def cost(self) -> int:
        """Its tokens once rendered."""
        return self.tokens + self.repair_tokens

    @property
    def unfinished(self) -> bool:
        """Whether more of it is expected. It is open if it is also the last."""
        if not self.is_step or self.is_anchor:
            return False
        last = self.messages[-1]
        thinking = FORMATS[last.format].itemised and all(type(part) is Reasoning for part in last.parts)
        return bool(self.waiting) or thinking


class Timeline:
    """Messages in order, grouped as they arrive. Running totals make every question about it cheap."""

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self.messages: list[Message] = []
        self.units: list[Unit] = []
        self.starts: list[int] = []  # each unit's first message
        self.costs = [0]  # of the units before each index
        self.anchors: list[int] = []
        self.steps: list[int] = []
        self.pins: list[int] = []
        self.pin_costs = [0]
        self.revisions = 0  # how often what came earlier has changed: Steps regrouped, outputs stored aside later
        for message in messages:
            self.add(message)

    def add(self, message: Message) -> None:
        kind = message.kind
        units = self.units
        if not (units and units[-1].is_step and self._continues(message)):
            self.starts.append(len(self.messages))
            self.costs.append(0)
            if is_step := message.role == "assistant":
                self.steps.append(len(units))
            units.append(Unit(is_step))
        self.messages.append(message)
        index, unit = len(units) - 1, units[-1]
        unit.add(message, kind == "user_query")
        cost = unit.tokens + unit.repair_tokens
        self.costs[-1] = self.costs[-2] + cost
        if kind == "user_query":
            self.anchors.append(index)
        if unit.pinned:
            if self.pins[-1:] != [index]:
                self.pins.append(index)
                self.pin_costs.append(0)
            self.pin_costs[-1] = self.pin_costs[-2] + cost
        if message.stored:
            self.revisions += sum(stored.at_commit for stored in message.stored)

    def cost(self, start: int, stop: int | None = None) -> int:
        return self.costs[-1 if stop is None else stop] - self.costs[start]

    def pinned_cost(self, stop: int) -> int:
        return self.pin_costs[bisect_right(self.pins, stop - 1)]

    def start_of(self, unit: int) -> int:
        return self.starts[unit] if unit < len(self.starts) else len(self.messages)

    def unit_of(self, message: int) -> int:
        return bisect_right(self.starts, message) - 1

    def position_after(self, seq: int) -> int:
        """The index of the first message with a greater seq."""
        return bisect_right(self.messages, seq, key=lambda message: message.seq)

    def _continues(self, message: Message) -> bool:
        step = self.units[-1]
        last = step.messages[-1]
        if step.is_anchor or message.seq != last.seq + 1:
            return False
        if message.role == "assistant":
            if step.waiting and answers(step.waiting, message.parts):
                return True
            reply = next(earlier for earlier in reversed(step.messages) if earlier.role == "assistant")
            if reply.format == message.format and FORMATS[message.format].same_reply(reply.body, message.body):
                return True
            if not FORMATS[message.format].itemised or step.answered:
                return False
            return step.unfinished or any(type(part) is Call for part in message.parts)
        results = [part.id for part in message.parts if type(part) is Result]
        if not results:
            return False
        self._regroup(set(results) - step.waiting.keys())
        return bool(self.units[-1].waiting)

    def _regroup(self, ids: set[str]) -> None:
        """A result for an earlier one of several replies in a row shows that they were one reply."""
        first = index = len(self.units) - 1
        while index > max(0, len(self.units) - 64) and ids:
            index -= 1
            unit = self.units[index]
            adjacent = unit.messages[-1].seq + 1 == self.units[index + 1].messages[0].seq
            if not unit.is_step or unit.answered or not adjacent:
                break
            if ids & unit.waiting.keys():
                first, ids = index, ids - unit.waiting.keys()
        if first == len(self.units) - 1:
            return
        merged = Unit(is_step=True)
        for message in self.messages[self.starts[first] :]:
            merged.add(message, is_query=False)
        self.units[first:] = [merged]
        del self.starts[first + 1 :], self.costs[first + 2 :], self.steps[bisect_right(self.steps, first) :]
        kept = bisect_right(self.pins, first - 1)
        del self.pins[kept:], self.pin_costs[kept + 1 :]
        self.revisions += 1


def newest(indexes: list[int], at: int) -> int | None:
    """The greatest of `indexes` that is not past `at`."""
    position = bisect_right(indexes, at)
    return indexes[position - 1] if position else None
