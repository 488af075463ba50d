"""A session's counts, settings and times."""

from copy import deepcopy

from turnkeep.core import requests
from turnkeep.core.commit.retention import plan_retention
from turnkeep.core.context.recall import scope_of
from turnkeep.core.counting.budget import budget_for
from turnkeep.core.messages.message import iso_time
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.results import Owner, SessionInfo, Usage
from turnkeep.core.store.state import SessionState


def describe(session: OpenSession, request: requests.Describe) -> SessionInfo:
    return info(session.state)


def pending_tokens(state: SessionState) -> int:
    """What a commit with the last retention used would free now."""
    live = state.live
    plan = plan_retention(live, state.retention)
    if not plan.boundary or live.units[plan.boundary - 1].messages[-1].seq <= state.archived:
        return 0
    return plan.freed_tokens(live)


def info(state: SessionState) -> SessionInfo:
    meta, key, config = state.meta, state.key, state.config
    unsettled = state.coverage.unsettled
    failure = unsettled[0].failure if unsettled else None
    budget = budget_for(config, meta.scales)
    return SessionInfo(
        session_id=key.id,
        title=config.title,
        metadata=deepcopy(config.metadata or {}),
        uri=key.uri,
        user=Owner(account_id=key.account, user_id=key.user),
        message_count=len(state.live.messages),
        total_message_count=state.head,
        commit_count=meta.commit_count,
        pending_tokens=pending_tokens(state),
        uncovered_archives=len(unsettled),
        recall=scope_of(config),
        incarnation=meta.incarnation,
        forked_from=meta.forked_from[0] if meta.forked_from else None,
        token_budget=config.token_budget,
        model=config.model,
        effective_token_budget=None if budget.is_default else budget.scale.room(budget.given),
        provider_token_limit=budget.tokens,
        token_limit=budget.limit,
        usage=Usage.model_validate(state.usage),
        auto_commit_policy=state.trigger.policy if state.trigger else None,
        auto_commit_off=not state.trigger and "auto_commit_policy" in config.model_fields_set,
        memory_policy=config.memory_policy and config.memory_policy.model_copy(deep=True),
        created_at=iso_time(meta.created_at),
        updated_at=iso_time(state.updated_at),
        last_message_at=_time_or_blank(state.last_message_at),
        last_commit_at=_time_or_blank(meta.last_commit_at),
        last_error=failure.cause if failure else None,
        gaps=state.gaps,
    )


def _time_or_blank(seconds: float) -> str:
    return iso_time(seconds) if seconds else ""
