"""Phase 1 of a commit: plan what leaves, cut that into chunks, have each sealed as an archive, and trim the live log.

Phase 2, which summarises the archives, starts by itself afterwards: see `summarise`.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from turnkeep.core import tracing
from turnkeep.core.archive.coverage import ArchiveMeta
from turnkeep.core.archive.states import Sealed
from turnkeep.core.commit.chunking import Chunk, chunks_of
from turnkeep.core.commit.retention import Plan, plan_prefix, plan_retention, sparing_the_turn
from turnkeep.core.commit.tool_outputs import thin_turns
from turnkeep.core.counting.usage import total
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.keys import archive_id
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Reasoning
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.operations.tasks import task_id
from turnkeep.core.requests import Commit
from turnkeep.core.results import Committed
from turnkeep.core.store.records import SessionMeta
from turnkeep.core.store.snapshot import Output
from turnkeep.core.store.state import SessionState

Cause = Literal["host", "size", "idle"]  # who or what asked for a commit

_MOST_CHARS_PER_TOKEN = 64


def commit(session: OpenSession, request: Commit, cause: Cause = "host", *, boundary: int | None = None) -> Committed:
    """With a `boundary`, it archives that many units, whatever the request would choose."""
    with tracing.span("commit") as attributes:
        attributes.update({tracing.SESSION: session.key.id, "turnkeep.cause": cause})
        result = _commit(session, request, cause, boundary)
        attributes["turnkeep.archives"] = len(result.archive_ids)
        return result


def _commit(session: OpenSession, request: Commit, cause: Cause, boundary: int | None) -> Committed:
    store, state = session.store, session.state
    # First, so that a request that is refused changes nothing.
    plan = _plan(session, request, cause) if boundary is None else Plan(boundary)
    store.repair()
    if plan and boundary is None and _store_outputs_aside(session):
        plan = _plan(session, request, cause)
    chunks = _chunks(session, request, plan) if plan else []

    meta = state.meta
    if boundary is None and not request.has_boundary and not request.reset_context:
        meta = replace(meta, retention=request.retention().model_dump(exclude_none=True))
    working_memory = _keeps_working_memory(state, request)
    result = Committed(
        session_id=session.key.id,
        status="accepted" if chunks else "skipped",
        archived=bool(chunks),
        effective_enable_working_memory=working_memory,
        estimated_active_tokens=state.live.costs[-1],
        budget_exceeded=bool(plan and plan.budget_exceeded),
        reset_context=request.reset_context,
    )
    if not chunks:
        result.reason = _why_skipped(state, plan)
        if meta != state.meta and state.head > state.archived:
            store.save_meta(state.version, meta)
        return result

    events = _events(session, chunks, working_memory, request.reset_context)
    with store.committing(state.version, events, _counted(meta, cause, session.clock.now())):
        for event in events:  # a message each, in order: if one fails, none after it is sent
            session.effects.change_archives(event.number - 1, [event])

    result.archive_ids = [archive_id(event.number) for event in events]
    result.archive_uri = f"{session.key.uri}/history/{result.archive_ids[-1]}"
    result.task_id = task_id(session.key, events[-1].number, events[-1].meta)
    result.estimated_active_tokens = state.live.costs[-1]
    session.effects.committed(result.archive_ids)
    return result


def auto_commit_due(session: OpenSession, idle_seconds: float = 0) -> Commit | None:
    """The commit that the session's policy calls for now, if any."""
    state = session.state
    trigger = state.trigger
    if not trigger or not trigger.is_due(state.live, state.head - state.archived, idle_seconds):
        return None
    if seconds_until_allowed(session):
        return None
    return Commit(**dict(trigger.policy.retention()))


def seconds_until_allowed(session: OpenSession) -> float:
    """What is left of the least interval between automatic commits. A clock that was set back does not stretch it."""
    state = session.state
    interval = state.trigger.policy.min_commit_interval_seconds if state.trigger else 0
    since = session.clock.now() - state.meta.last_auto_commit_at
    return interval - since if 0 <= since < interval else 0


def _plan(session: OpenSession, request: Commit, cause: Cause) -> Plan | None:
    """None if the boundary asked for is already archived."""
    state = session.state
    live = state.live
    if request.reset_context:
        return Plan(len(live.units))
    if request.up_to_message_id is not None:
        message = session.store.find(request.up_to_message_id)
        if message is None:
            raise InvalidArgument(f"up_to_message_id: this session has no message {request.up_to_message_id!r:.100}")
        if message.seq <= state.archived:
            return None
        return plan_prefix(live, live.position_after(message.seq))
    count = request.commit_message_count
    if count:
        carried = live.position_after(state.archived)
        available = len(live.messages) - carried
        if count > available:
            raise InvalidArgument(f"commit_message_count: {count} is more than the {available} not yet archived")
        return plan_prefix(live, carried + count)
    plan = plan_retention(live, request)
    return sparing_the_turn(live, plan) if cause == "size" else plan


def _store_outputs_aside(session: OpenSession) -> bool:
    """Does so for the largest outputs of each Turn that has too many. Returns whether there were any."""
    state = session.state
    tool_tokens = sum(unit.tokens for unit in state.live.units if unit.answered)
    if tool_tokens * _MOST_CHARS_PER_TOKEN < state.limits.turn_chars:
        return False
    messages, asides = thin_turns(state.live, state.archived, state.limits)
    if asides:
        session.store.replace_live(state.version, messages, [Output.of(aside) for aside in asides])
    return bool(asides)


def _chunks(session: OpenSession, request: Commit, plan: Plan) -> list[Chunk]:
    state = session.state
    chunk_tokens = session.effects.chunk_tokens()
    if state.trigger and state.trigger.policy.extraction_token_budget:
        chunk_tokens = min(chunk_tokens, state.trigger.policy.extraction_token_budget)
    chunks = chunks_of(state.live, plan, state.archived, chunk_tokens, state.meta.unpins)
    if not request.reset_context:
        return chunks if plan.freed_tokens(state.live) or request.has_boundary else []
    if chunks:
        return [*chunks[:-1], replace(chunks[-1], carry=())]  # not even a pinned message outlasts a reset
    visible = state.coverage.visible()
    if state.live.messages or visible.base or visible.raw:
        return [Chunk()]  # nothing is left to archive, but the reset itself has to be recorded
    return []


def _keeps_working_memory(state: SessionState, request: Commit) -> bool:
    if request.enable_working_memory is not None:
        return request.enable_working_memory
    policy = state.config.memory_policy
    return policy.working_memory.enabled if policy and policy.working_memory else True


def _why_skipped(
    state: SessionState, plan: Plan | None
) -> Literal["no_messages", "all_within_keep_window", "already_archived"]:
    if plan is None:
        return "already_archived"
    return "no_messages" if state.head == state.archived else "all_within_keep_window"


def _counted(meta: SessionMeta, cause: Cause, now: float) -> SessionMeta:
    meta = replace(meta, commit_count=meta.commit_count + 1, last_commit_at=now)
    return meta if cause == "host" else replace(meta, last_auto_commit_at=now)


def _events(session: OpenSession, chunks: list[Chunk], working_memory: bool, reset: bool) -> list[Sealed]:
    state = session.state
    commit_id = session.clock.nonce()[:12]
    now = session.clock.now()
    had_query = state.newest_archive.had_query
    archived = state.archived
    usage = state.newest_archive.usage
    events = []
    for number, chunk in enumerate(chunks, state.coverage.count + 1):
        is_last = chunk is chunks[-1]
        resets = reset and is_last  # only the last says so, so that a crash before it hides nothing
        had_query = not resets and (had_query or any(message.kind == "user_query" for message in chunk.messages))
        messages = (*chunk.carried, *chunk.messages)
        last = chunk.messages[-1] if chunk.messages else None
        usage = total([usage, *(message.usage for message in chunk.messages)]) or None
        meta = ArchiveMeta(
            first_seq=archived + 1,
            last_seq=last.seq if last else archived,
            last_id=last.id if last else None,
            tokens=sum(message.tokens for message in chunk.messages),
            at=now,
            commit=commit_id,
            ends_commit=is_last,
            carried=tuple(message.seq for message in chunk.carried),
            carry=chunk.carry,
            anchor=chunk.anchor,
            had_query=had_query,
            has_reasoning=working_memory and not resets and _has_reasoning(messages),
            working_memory=working_memory,
            reset=resets,
            usage=usage,
        )
        events.append(Sealed(number, meta, messages))
        archived = meta.last_seq
    return events


def _has_reasoning(messages: Sequence[Message]) -> bool:
    return Reasoning in {type(part) for message in messages for part in message.parts}
