"""Phase 1: plan, chunk, seal each chunk, trim the log."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, Protocol

from msgspec.structs import replace

from turnkeep.core.archive.coverage import ArchiveMeta, Unsettled
from turnkeep.core.commit.chunking import Chunk, chunks_of
from turnkeep.core.commit.retention import Plan, plan_prefix, plan_retention, sparing_the_turn
from turnkeep.core.commit.tool_outputs import thin_turns
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.keys import archive_id
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Reasoning
from turnkeep.core.operations.tasks import task_id
from turnkeep.core.requests import Commit
from turnkeep.core.results import Committed
from turnkeep.core.store.files.session import SessionFiles
from turnkeep.core.store.files.store import Hint

Cause = Literal["host", "size", "idle"]  # who or what asked for a commit


class Archiver(Protocol):
    """Whoever alone writes `history/`. Each call returns once its change is durable."""

    def seal(self, number: int, meta: ArchiveMeta, messages: Sequence[Message]) -> None: ...
    def unseal(self, number: int) -> None: ...
    def unmark(self, number: int, names: tuple[str, ...]) -> None: ...


def commit(files: SessionFiles, request: Commit, archiver: Archiver, chunk_tokens: int, cause: Cause) -> Committed:
    policy = files.config.memory_policy
    working_memory = request.enable_working_memory
    if working_memory is None:
        working_memory = not (policy and policy.working_memory) or policy.working_memory.enabled
    plan = _plan(files, request, cause)
    files.repair()
    if plan and _thin(files):
        plan = _plan(files, request, cause)
    if files.trigger and files.trigger.policy.extraction_token_budget:
        chunk_tokens = min(chunk_tokens, files.trigger.policy.extraction_token_budget)
    chunks = _chunks(files, request, plan, chunk_tokens) if plan else []
    meta = files.meta
    if not request.has_boundary and not request.reset_context:
        meta = replace(meta, retention=request.retention().model_dump(exclude_none=True))
    result = Committed(
        session_id=files.key.id,
        status="accepted" if chunks else "skipped",
        archived=bool(chunks),
        effective_enable_working_memory=working_memory,
        estimated_active_tokens=files.live.costs[-1],
        budget_exceeded=bool(plan and plan.budget_exceeded),
        reset_context=request.reset_context,
    )
    if not chunks:
        empty = files.head == files.archived
        result.reason = "already_archived" if not plan else "no_messages" if empty else "all_within_keep_window"
        if meta != files.meta and not empty:
            files.save_meta(meta)
        return result

    first = files.coverage.count + 1
    _seal(files, chunks, archiver, working_memory, request.reset_context)
    carry, now = set(chunks[-1].carry), files.clock.now()
    files.rewrite([m for m in files.live.messages if m.seq > files.archived or m.seq in carry])
    meta = replace(meta, archives=files.coverage.count, archived=files.archived, commit_count=meta.commit_count + 1)
    files.save_meta(
        replace(meta, last_commit_at=now, last_auto_commit_at=meta.last_auto_commit_at if cause == "host" else now)
    )
    files.had_query = files.newest_archive.had_query or bool(files.live.anchors)
    if files.index.is_due:
        with suppress(OSError):  # it is derived, and the commit stands without it
            files.index.save()
    result.archive_ids = [archive_id(number) for number in range(first, files.coverage.count + 1)]
    result.archive_uri = f"{files.key.uri}/history/{result.archive_ids[-1]}"
    result.task_id = task_id(files, files.coverage.count)
    result.estimated_active_tokens = files.live.costs[-1]
    return result


def _plan(files: SessionFiles, request: Commit, cause: Cause) -> Plan | None:
    """None if the boundary asked for is already archived."""
    live = files.live
    if request.reset_context:
        return Plan(len(live.units))
    if request.up_to_message_id is not None:
        message = files.find(request.up_to_message_id)
        if message is None:
            raise InvalidArgument(f"up_to_message_id: this session has no message {request.up_to_message_id!r:.100}")
        return plan_prefix(live, live.position_after(message.seq)) if message.seq > files.archived else None
    if count := request.commit_message_count:
        carried = live.position_after(files.archived)
        if count > (available := len(live.messages) - carried):
            raise InvalidArgument(f"commit_message_count: {count} is more than the {available} not yet archived")
        return plan_prefix(live, carried + count)
    plan = plan_retention(live, request)
    return sparing_the_turn(live, plan) if cause == "size" else plan


def _thin(files: SessionFiles) -> bool:
    if sum(unit.tokens for unit in files.live.units if unit.answered) * 64 < files.limits.turn_chars:
        return False
    messages, asides = thin_turns(files.live, files.archived, files.limits)
    if asides:
        files.touch()
        files.results.store(asides)
        files.rewrite(messages)
    return bool(asides)


def _chunks(files: SessionFiles, request: Commit, plan: Plan, chunk_tokens: int) -> list[Chunk]:
    chunks = chunks_of(files.live, plan, files.archived, chunk_tokens)
    if not request.reset_context:
        return chunks if plan.freed_tokens(files.live) or request.has_boundary else []
    visible = files.coverage.visible()
    if not chunks and (files.live.messages or visible.base or visible.raw):
        return [Chunk()]
    return [*chunks[:-1], replace(chunks[-1], carry=())] if chunks else []


def _seal(files: SessionFiles, chunks: list[Chunk], archiver: Archiver, working_memory: bool, reset: bool) -> None:
    index, commit_id, now = files.index, files.clock.nonce()[:12], files.clock.now()
    files.announce()
    files.store.leave_hint(Hint(files.key, "work"))
    number, had_query = files.coverage.count, files.newest_archive.had_query
    sealed = []
    for chunk in chunks:
        number += 1
        is_last, last = chunk is chunks[-1], chunk.messages[-1] if chunk.messages else None
        # Only the last chunk says "reset", so a crash before it hides nothing.
        resets = reset and is_last
        had_query = not resets and (had_query or any(message.kind == "user_query" for message in chunk.messages))
        messages = (*chunk.carried, *chunk.messages)
        meta = ArchiveMeta(
            first_seq=files.archived + 1,
            last_seq=last.seq if last else files.archived,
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
        )
        archiver.seal(number, meta, messages)
        index.add(number, chunk.messages)
        sealed.append(Unsettled(number, meta))
        files.archived = meta.last_seq
    files.coverage = replace(files.coverage, count=number, unsettled=(*files.coverage.unsettled, *sealed))


def _has_reasoning(messages: Sequence[Message]) -> bool:
    return Reasoning in {type(part) for message in messages for part in message.parts}
