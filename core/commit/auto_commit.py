"""When a session commits on its own: once its live log has too many tokens or messages, or has been idle."""

from msgspec import Struct

from turnkeep.core.commit.retention import plan_retention, sparing_the_turn
from turnkeep.core.messages.turns import Timeline
from turnkeep.core.policies import TURN_FIELDS, AutoCommitPolicy, SessionConfig

FIRE_SHARE = 0.7  # of the token budget: a live log this long is committed,
KEEP_SHARE = 0.3  # and this much of it stays live
LATEST_SHARE = 0.85  # how long it may grow while a commit waits: see `_can_wait`
_UNITS_SINCE_USAGE = 4  # how far back a reply's usage still tells the size of the next request


class Trigger(Struct, frozen=True):
    """The auto-commit policy in force for a session, and the questions that it answers."""

    policy: AutoCommitPolicy
    from_budget: bool = False  # the policy was derived from the token budget, not set by the host

    def is_due(self, live: Timeline, unarchived: int, idle_seconds: float = 0) -> bool:
        """Whether to commit now: a threshold is met, and a commit would free enough to be worth its summary.

        `unarchived` is how many of the live messages are in no archive yet.
        """
        policy = self.policy
        threshold = policy.pending_token_threshold
        full = 0 < threshold <= live.cost(0)
        counted = 0 < policy.message_count_threshold <= unarchived
        idle = 0 < policy.idle_timeout_seconds <= idle_seconds
        if not (full or counted or idle):
            return False
        plan = plan_retention(live, policy)
        if not idle and live.units:
            plan = sparing_the_turn(live, plan)
        freed = plan.freed_tokens(live)
        if not freed:
            return False
        # When what must stay fills most of a trigger, waiting for a fair batch spares a model call for each append.
        leaving = unarchived - len(live.messages) + live.start_of(plan.boundary)
        if leaving <= 0:  # only a carried anchor would go, and that makes no archive
            return False
        if idle or (counted and leaving * 4 >= policy.message_count_threshold):
            return True
        if not full:
            return False
        if self.from_budget and _can_wait(live, threshold * LATEST_SHARE / FIRE_SHARE):
            return False
        stays = live.cost(0) - freed
        if self.from_budget and stays < threshold:
            return freed >= threshold // 4
        return freed >= threshold

    def is_outgrown(self, live: Timeline) -> bool:
        """Whether what must stay is itself over the token threshold."""
        threshold = self.policy.pending_token_threshold
        if not 0 < threshold <= live.cost(0):
            return False
        stays = live.cost(0) - plan_retention(live, self.policy).freed_tokens(live)
        return stays >= threshold


def _can_wait(live: Timeline, most_tokens: float) -> bool:
    """Whether a budget's commit is better made later.

    FIRE_SHARE leaves room for an overview and tools of any likely size. Usage tells what they really take, so then
    the commit waits until the whole request is nearly full.
    """
    if live.cost(0) >= most_tokens:
        return False
    beside = _tokens_beside(live)
    if beside is not None and live.cost(0) + beside < most_tokens:
        return True
    return _is_reasoning(live)


def _tokens_beside(live: Timeline) -> int | None:
    """What the last request held besides the live messages. None without usage, or if it left some of them out."""
    for index in reversed(range(len(live.units))[-_UNITS_SINCE_USAGE:]):
        for message in live.units[index].messages:
            if message.usage and "estimated_tokens" in message.usage:
                beside = message.usage["estimated_tokens"] - live.cost(0, index)
                return beside if beside >= 0 else None
    return None


def _is_reasoning(live: Timeline) -> bool:
    """Whether the model is in mid-Turn, with signed reasoning that a new overview would make void."""
    last = live.units[-1]
    if last.is_anchor or not (last.waiting or last.answered):
        return False
    return any(unit.signed for unit in live.units[live.anchors[-1] if live.anchors else 0 :])


def trigger_of(config: SessionConfig) -> Trigger | None:
    """The trigger that `config` asks for, or None if the session never commits on its own.

    A policy of the host's own wins over the budget's, and so does turning it off.
    """
    if config.auto_commit_policy:
        return Trigger(config.auto_commit_policy)
    if not config.token_budget or "auto_commit_policy" in config.model_fields_set:
        return None
    policy = AutoCommitPolicy(
        pending_token_threshold=max(1, int(config.token_budget * FIRE_SHARE)),
        message_count_threshold=0,
        idle_timeout_seconds=0,
        retention_mode="turn_budget",
        keep_recent_turn_count=1000,
        retained_message_token_budget=int(config.token_budget * KEEP_SHARE),
    )
    return Trigger(policy, from_budget=True)


def merged(config: SessionConfig, change: SessionConfig) -> SessionConfig:
    """`config` with the fields that `change` sets. An auto-commit policy is merged field by field."""
    fields = config.model_dump(exclude_unset=True) | change.model_dump(exclude_unset=True)
    if "token_budget" in change.model_fields_set and not change.budget_margin:
        fields.pop("budget_margin", None)
    if fields.get("model") != config.model and not change.model_budget:
        fields.pop("model_budget", None)
    if config.auto_commit_policy and change.auto_commit_policy:
        policy = config.auto_commit_policy.model_dump(exclude_unset=True) | fields["auto_commit_policy"]
        if not policy.get("retention_mode"):
            policy |= dict.fromkeys(policy.keys() & TURN_FIELDS)
        fields["auto_commit_policy"] = policy
    return SessionConfig.of(fields)
