"""Plans a commit: which units of the live log go to an archive, and which stay.

A plan is one boundary between units. Two kinds of unit before it are *carried*, which means archived but also kept
live: the pinned ones, and the anchor of a Turn that the boundary splits.

Auto commit asks for a plan on the append path, so each costs only a few bisections, however long the log.
"""

from bisect import bisect_left, bisect_right

from msgspec import Struct

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.messages.parts import Call, Result
from turnkeep.core.messages.turns import Timeline
from turnkeep.core.policies import Retention

DEFAULT_TURNS = 3
DEFAULT_RETAINED_TOKENS = 12_000
CHECKPOINT_ROOM_TOKENS = 800


class Plan(Struct, frozen=True):
    """What one commit archives: the units before `boundary`. `anchor` is that of the Turn that it splits, if any."""

    boundary: int
    anchor: int | None = None
    budget_exceeded: bool = False  # what must stay is more than the retention's token budget

    def freed_tokens(self, live: Timeline) -> int:
        """How much shorter the live log will be: what is archived, less what is carried."""
        freed = live.cost(0) - live.cost(self.boundary)
        if live.pins:
            freed -= live.pinned_cost(self.boundary)
        if self.anchor is not None and not live.units[self.anchor].pinned:
            freed -= live.units[self.anchor].cost
        return max(freed, 0)  # what is carried is charged in full, even if its reasoning has lapsed


def plan_retention(live: Timeline, retention: Retention) -> Plan:
    """The plan that keeps what `retention` asks for: some Turns, some messages, or only an open Step."""
    if not live.units:
        return Plan(0)
    if retention.retention_mode:
        return _by_turns(live, retention)
    if retention.keep_recent_count:
        return Plan(live.unit_of(max(0, len(live.messages) - retention.keep_recent_count)))
    return Plan(_closed_units(live))


def sparing_the_turn(live: Timeline, plan: Plan) -> Plan:
    """`plan`, changed to keep the last unit and its query if the model is about to be called with them.

    That is so when the log ends on a query, a call or a result.
    """
    last = len(live.units) - 1
    unit = live.units[last]
    if not unit.is_anchor and not any(type(part) in (Call, Result) for part in unit.messages[-1].parts[-1:]):
        return plan
    boundary = min(plan.boundary, last)
    anchor = live.anchors[-1] if live.anchors and live.anchors[-1] < boundary else None
    return Plan(boundary, anchor, plan.budget_exceeded)


def plan_prefix(live: Timeline, stop: int) -> Plan:
    """The plan that archives exactly the first `stop` live messages. InvalidArgument if that would split a Step."""
    index = live.unit_of(stop - 1)
    unit = live.units[index]
    is_open = index >= _closed_units(live)
    if stop == live.start_of(index + 1) and not is_open:
        return Plan(index + 1)
    nearest = []
    if index > 0:
        nearest.append(live.units[index - 1].messages[-1].id)
    if not is_open:
        nearest.append(unit.messages[-1].id)
    step = "an open Step" if is_open else "a Step"
    advice = "append its results"
    if nearest:
        advice = f"the nearest valid boundaries are {' and '.join(map(repr, nearest))}"
    raise InvalidArgument(f"message {live.messages[stop - 1].id!r} is inside {step}; {advice}", nearest=nearest)


def _closed_units(live: Timeline) -> int:
    """How many units may be archived: all but an open Step."""
    if live.units[-1].unfinished:
        return len(live.units) - 1
    return len(live.units)


def _by_turns(live: Timeline, retention: Retention) -> Plan:
    """The plan that keeps as many of the newest Turns as the retention's count and token budget allow."""
    turns = DEFAULT_TURNS if retention.keep_recent_turn_count is None else max(1, retention.keep_recent_turn_count)
    budget = retention.retained_message_token_budget
    budget = DEFAULT_RETAINED_TOKENS if budget is None else budget
    end = len(live.units)
    pinned = live.pinned_cost(end)

    def kept_tokens(start: int) -> int:
        return live.cost(start) - pinned + live.pinned_cost(start)

    # What comes before the first anchor counts as a Turn: its own anchor has been archived.
    starts = live.anchors[-turns:] if len(live.anchors) >= turns else [0, *live.anchors]
    first = bisect_left(starts, True, key=lambda start: kept_tokens(start) <= budget)
    if first < len(starts):
        return Plan(starts[first])

    # Not even the newest Turn fits. It keeps its anchor and its last Steps, and a checkpoint stands in for the rest.
    anchor, after_anchor, anchor_tokens = None, 0, 0
    if live.anchors:
        anchor = live.anchors[-1]
        after_anchor, anchor_tokens = anchor + 1, live.units[anchor].cost
    room = budget - anchor_tokens - min(CHECKPOINT_ROOM_TOKENS, budget // 4)
    boundary = bisect_left(range(end), True, lo=min(after_anchor, end), key=lambda start: kept_tokens(start) <= room)
    first_step = bisect_right(live.steps, after_anchor - 1)
    if first_step < len(live.steps):
        tail = retention.min_raw_tail_steps or 1
        boundary = min(boundary, live.steps[max(first_step, len(live.steps) - tail)])
    boundary = min(boundary, end - 1)
    if boundary <= after_anchor:
        return Plan(anchor or 0, budget_exceeded=True)
    return Plan(boundary, anchor, anchor_tokens + kept_tokens(boundary) > budget)
