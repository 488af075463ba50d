"""How messages group into units, Steps and Turns.

A *Step* is one reply of the assistant together with the results of its tool calls. An *anchor* is a query of the
user's, and a *Turn* runs from one anchor to the next. A *unit* is a Step, or any message that is not in one:

    system | user | assistant(call a, call b), result a, result b | assistant | user | assistant
     unit    unit                 unit (a Step)                    unit (Step)  unit   unit (Step)
             `--------------------------- Turn ------------------------------'  `----- Turn -----'

Providers refuse a call without its result, and a result without its call. So commits and contexts never split a unit:
they count, keep and drop whole ones, and name them by their index in a Timeline.

A user message that both answers calls and says something stays with its Step, and that whole unit is the anchor.
A Step also holds the later replies of a tool that the provider runs itself: see formats/hosted.py.

Some models discard their reasoning once the user speaks again. Its charge then *lapses*, so what a stretch of units
costs depends on where the stretch ends. `Timeline.cost` allows for that, and `Timeline.costs` has the charge in full.
"""

import operator
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, takewhile
from typing import Any

from turnkeep.core.formats import FORMATS, hosted
from turnkeep.core.formats.pairing import Waiting, answers, paired
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import MESSAGE_TOKENS, Call, Extra, Opaque, Reasoning, Result
from turnkeep.core.messages.speakers import label_tokens

# The most that rendering adds for a call with no result, and for a result with no call.
MISSING_RESULT_TOKENS = 24
STRAY_RESULT_TOKENS = 72
MOVED_MEDIA_TOKENS = 20  # and for a result's attachments: see formats/tool_media.py


class Unit:
    """Messages that stay together in every commit and context: a Step, or one message that is not in a Step."""

    __slots__ = (
        "answered",
        "has_attachments",
        "has_strays",
        "hosted",
        "is_anchor",
        "is_step",
        "lapsing_tokens",
        "messages",
        "pinned",
        "repair_tokens",
        "tokens",
        "waiting",
    )

    def __init__(self, is_step: bool) -> None:
        self.messages: list[Message] = []
        self.waiting: Waiting = {}  # its calls that have no result yet
        self.hosted: set[str] = set()  # and the ids of such calls that the provider runs itself
        self.is_step = is_step
        self.is_anchor = False  # it holds a query, and so starts a Turn
        self.pinned = False  # any of its messages is
        self.answered = False  # it holds a result
        self.has_strays = False  # and one that answers none of its calls
        self.has_attachments = False  # and one that is more than text
        self.tokens = 0  # of its messages as they are stored
        self.lapsing_tokens = 0  # of those
        self.repair_tokens = 0  # the most that rendering adds to make a provider accept it, and to name its authors

    def add(self, message: Message, is_query: bool) -> None:
        self.messages.append(message)
        self.tokens += message.tokens
        self.repair_tokens += label_tokens(message)
        if message.lapsing_tokens:
            self.lapsing_tokens += min(message.lapsing_tokens, message.tokens)
        self.pinned |= message.pinned
        self.is_anchor |= is_query
        kinds = set(map(type, message.parts))
        if Call in kinds or Result in kinds:
            self._pair(message)
        if Opaque in kinds:
            hosted.follow(self.hosted, message.parts, FORMATS[message.format])

    def _pair(self, message: Message) -> None:
        """Matches the message's results to waiting calls, and prices the repair of whatever is left unmatched."""
        after_result = False
        for _, part, call in paired(self.waiting, message.role, message.parts):
            if type(part) is Call:
                self.repair_tokens += MISSING_RESULT_TOKENS
            elif type(part) is Result:
                self.answered, after_result = True, message.role == "assistant"
                if part.attachments:
                    self.has_attachments = True
                    self.repair_tokens += MOVED_MEDIA_TOKENS
                if call is None:
                    self.has_strays = True
                    self.repair_tokens += STRAY_RESULT_TOKENS
                else:
                    self.repair_tokens -= MISSING_RESULT_TOKENS
            elif after_result and type(part) not in (Reasoning, Extra):  # rendering starts another reply here
                self.repair_tokens += MESSAGE_TOKENS
                after_result = False

    @property
    def cost(self) -> int:
        """Its tokens once rendered."""
        return self.tokens + self.repair_tokens

    @property
    def signed(self) -> bool:
        """Whether it holds reasoning that is lost if anything before it changes."""
        return any(type(part) is Reasoning and part.signed for message in self.messages for part in message.parts)

    @property
    def unfinished(self) -> bool:
        """Whether more of it is expected: a result, or the reply that follows reasoning.

        An unfinished Step is *open* if it is also the last unit.
        """
        if not self.is_step or self.is_anchor:
            return False
        last = self.messages[-1]
        thinking = FORMATS[last.format].itemised and all(type(part) is Reasoning for part in last.parts)
        return bool(self.waiting or self.hosted) or thinking


class Timeline:
    """Messages in order, grouped into units as they arrive. Running totals make every question about it cheap."""

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self.messages: list[Message] = []
        self.units: list[Unit] = []
        self.starts: list[int] = []  # the position in `messages` of each unit's first
        self.costs = [0]  # costs[i] is the cost of all the units before unit i
        self.lapsing = [0]  # and lapsing[i] how much of that can lapse
        self.anchors: list[int] = []  # the indexes of the units that are anchors,
        self.lone_anchors: list[int] = []  # of those among them that are no Steps, at which reasoning lapses,
        self.steps: list[int] = []  # of those that are Steps,
        self.pins: list[int] = []  # and of those that are pinned
        self.pin_costs = [0]  # pin_costs[n] is the cost of the first n pinned units
        self.named: dict[str, list[Message]] = {}  # for each pin's name, the last messages that were given it
        self.replaced_at: dict[int, int] = {}  # for the seq of each earlier one, that of the message that took over
        self.revisions = 0  # how often what came earlier has changed: Steps regrouped, outputs stored aside later
        for message in messages:
            self.add(message)

    def add(self, message: Message) -> None:
        """Puts the next message in the last unit if it continues that Step, and otherwise in a new unit."""
        kind = message.kind
        units = self.units
        if not (units and units[-1].is_step and self._continues(message)):
            self.starts.append(len(self.messages))
            self.costs.append(0)
            self.lapsing.append(0)
            is_step = message.role == "assistant"
            if is_step:
                self.steps.append(len(units))
            units.append(Unit(is_step))
        self.messages.append(message)
        index, unit = len(units) - 1, units[-1]
        unit.add(message, kind == "user_query")
        cost = unit.tokens + unit.repair_tokens
        self.costs[-1] = self.costs[-2] + cost
        self.lapsing[-1] = self.lapsing[-2] + unit.lapsing_tokens
        if kind == "user_query":
            self.anchors.append(index)
            if not unit.is_step:
                self.lone_anchors.append(index)
        if unit.pinned:
            if self.pins[-1:] != [index]:
                self.pins.append(index)
                self.pin_costs.append(0)
            self.pin_costs[-1] = self.pin_costs[-2] + cost
        if message.pin_name:
            self._take_name(message.pin_name, message)
        if message.stored:
            self.revisions += sum(stored.at_commit for stored in message.stored)

    def succeeded_by(self, messages: Sequence[Message]) -> "Timeline":
        """The Timeline of `messages`. Where they open with this one's own, it takes over those units.

        That spares an edit near the end of a long session from grouping all of it again.
        """
        same = len(list(takewhile(bool, map(operator.is_, self.messages, messages))))
        if not same or self.named or self.revisions:  # later messages have then left their mark on earlier units
            return DeferredTimeline(messages)
        count = self.unit_of(same - 1)  # the last of the shared units may grow, so it is made anew
        pins = bisect_right(self.pins, count - 1)
        successor = Timeline()
        successor.messages = self.messages[: self.starts[count]]
        successor.units = self.units[:count]
        successor.starts = self.starts[:count]
        successor.costs = self.costs[: count + 1]
        successor.anchors = self.anchors[: bisect_right(self.anchors, count - 1)]
        successor.lapsing = self.lapsing[: count + 1]
        successor.lone_anchors = self.lone_anchors[: bisect_right(self.lone_anchors, count - 1)]
        successor.steps = self.steps[: bisect_right(self.steps, count - 1)]
        successor.pins = self.pins[:pins]
        successor.pin_costs = self.pin_costs[: pins + 1]
        for message in messages[self.starts[count] :]:
            successor.add(message)
        return successor

    def cost(self, start: int, stop: int | None = None) -> int:
        """The tokens of the units from `start` up to `stop`, or to the end, in a request that ends there."""
        if stop is None:
            stop = len(self.units)
        return self.costs[stop] - self.costs[start] - self.lapsed(start, stop)

    def lapsed(self, start: int, stop: int) -> int:
        """Of those units' full cost, the tokens of reasoning whose Turn is over by then."""
        if self.lapsing[stop] == self.lapsing[start]:
            return 0
        anchor = newest(self.lone_anchors, stop - 1) or 0
        return self.lapsing[max(anchor, start)] - self.lapsing[start]

    def pinned_cost(self, stop: int) -> int:
        """The tokens of the pinned units before `stop`."""
        return self.pin_costs[bisect_right(self.pins, stop - 1)]

    def start_of(self, unit: int) -> int:
        """The position of a unit's first message, or the number of messages if it is past the last unit."""
        return self.starts[unit] if unit < len(self.starts) else len(self.messages)

    def unit_of(self, message: int) -> int:
        """The index of the unit that holds the message at this position."""
        return bisect_right(self.starts, message) - 1

    def position_after(self, seq: int) -> int:
        """The index of the first message with a greater seq."""
        return bisect_right(self.messages, seq, key=lambda message: message.seq)

    def _take_name(self, name: str, message: Message) -> None:
        """The units of those that had the name are pinned no longer, so a commit counts them as freed."""
        holders = self.named.setdefault(name, [])
        if holders and not message.pin_continues:
            self.replaced_at.update((holder.seq, message.seq) for holder in holders)
            holders.clear()
            for unit in (self.units[index] for index in self.pins):
                unit.pinned = any(one.pinned and one.seq not in self.replaced_at for one in unit.messages)
            self.pins = [index for index in self.pins if self.units[index].pinned]
            self.pin_costs = [0, *accumulate(self.units[index].cost for index in self.pins)]
        holders.append(message)

    def _continues(self, message: Message) -> bool:
        """Whether `message` belongs to the last unit, which is a Step. Finding out may merge the last few Steps."""
        step = self.units[-1]
        last = step.messages[-1]
        if step.is_anchor or message.seq != last.seq + 1:
            return False
        if message.role == "assistant":
            if step.waiting and answers(step.waiting, message.parts):
                return True
            format = FORMATS[message.format]
            if step.hosted and (format.itemised or hosted.continues(step.hosted, message.parts, format)):
                return True
            reply = next(earlier for earlier in reversed(step.messages) if earlier.role == "assistant")
            if reply.format == message.format and format.same_reply(reply.body, message.body):
                return True
            if not format.itemised or step.answered:
                return False
            return step.unfinished or any(type(part) is Call for part in message.parts)
        results = [part.id for part in message.parts if type(part) is Result]
        if not results:
            return False
        self._regroup(set(results) - step.waiting.keys())
        return bool(self.units[-1].waiting)

    def _regroup(self, ids: set[str]) -> None:
        """Merges the last Steps into one, if results with these `ids` answer calls of the earlier ones.

        Some hosts append parallel calls as several replies in a row. Only a result shows that they were one reply.
        """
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
        del self.lapsing[first + 2 :]
        kept = bisect_right(self.pins, first - 1)
        del self.pins[kept:], self.pin_costs[kept + 1 :]
        self.revisions += 1


class DeferredTimeline(Timeline):
    """A Timeline that groups its messages when it is first asked for anything but them.

    Grouping parses every body. That is most of the cost of opening a session, and reading its history needs none of it.
    """

    def __init__(self, messages: Sequence[Message]) -> None:
        self.messages = list(messages)
        self._ungrouped: Sequence[Message] | None = messages

    def __getattr__(self, name: str) -> Any:
        """Python calls this only for an attribute that is not there."""
        if name.startswith("_") or self._ungrouped is None:
            raise AttributeError(name)
        grouped = Timeline(self._ungrouped)
        vars(self).update(vars(grouped), messages=self.messages, _ungrouped=None)
        return getattr(self, name)


def newest(indexes: list[int], at: int) -> int | None:
    """The greatest of `indexes` that is not past `at`."""
    position = bisect_right(indexes, at)
    return indexes[position - 1] if position else None
