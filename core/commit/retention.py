"""The planner: which live units a commit archives. Each answer costs a few bisections, however long the log."""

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
    """The units before `boundary` leave. Pinned ones, and `anchor` if the boundary cuts its Turn, are carried."""

    boundary: int
    anchor: int | None = None
    budget_exceeded: bool = False

    def freed_tokens(self, live: Timeline) -> int:
        freed = live.costs[self.boundary] - (live.pinned_cost(self.boundary) if live.pins else 0)
        if self.anchor is not None and not live.units[self.anchor].pinned:
            freed -= live.units[self.anchor].cost
        return freed


def plan_retention(live: Timeline, retention: Retention) -> Plan:
    if not live.units:
        return Plan(0)
    if retention.retention_mode:
        return _by_turns(live, retention)
    if keep := retention.keep_recent_count:
        return Plan(live.unit_of(max(0, len(live.messages) - keep)))
    return Plan(_closed_units(live))


def sparing_the_turn(live: Timeline, plan: Plan) -> Plan:
    """The model is about to be called if the log ends on a query or a tool. It then needs both that and the query."""
    last = len(live.units) - 1
    unit = live.units[last]
    if not unit.is_anchor and not any(type(part) in (Call, Result) for part in unit.messages[-1].parts[-1:]):
        return plan
    boundary = min(plan.boundary, last)
    anchor = live.anchors[-1] if live.anchors and live.anchors[-1] < boundary else None
    return Plan(boundary, anchor, plan.budget_exceeded)


def plan_prefix(live: Timeline, stop: int) -> Plan:
    """Archives the first `stop` live messages, or says why not."""
    index = live.unit_of(stop - 1)
    unit = live.units[index]
    is_open = index >= _closed_units(live)
    if stop == live.start_of(index + 1) and not is_open:
        return Plan(index + 1)
    nearest = [live.units[index - 1].messages[-1].id] if index else []
    nearest += [] if is_open else [unit.messages[-1].id]
    raise InvalidArgument(
        f"message {live.messages[stop - 1].id!r} is inside {'an open' if is_open else 'a'} Step; "
        + (f"the nearest valid boundaries are {' and '.join(map(repr, nearest))}" if nearest else "append its results"),
        nearest=nearest,
    )


def _closed_units(live: Timeline) -> int:
    return len(live.units) - live.units[-1].unfinished


def _by_turns(live: Timeline, retention: Retention) -> Plan:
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

    anchor = live.anchors[-1] if live.anchors else None
    body = 0 if anchor is None else anchor + 1
    anchor_tokens = 0 if anchor is None else live.units[anchor].cost
    room = budget - anchor_tokens - min(CHECKPOINT_ROOM_TOKENS, budget // 4)
    boundary = bisect_left(range(end), True, lo=min(body, end), key=lambda start: kept_tokens(start) <= room)
    first_step = bisect_right(live.steps, body - 1)
    if first_step < len(live.steps):
        tail = retention.min_raw_tail_steps or 1
        boundary = min(boundary, live.steps[max(first_step, len(live.steps) - tail)])
    boundary = min(boundary, end - 1)
    if boundary <= body:
        return Plan(anchor or 0, budget_exceeded=True)
    return Plan(boundary, anchor, anchor_tokens + kept_tokens(boundary) > budget)
