"""Reads that describe a session, its archives and its stored results."""

from contextlib import suppress
from itertools import islice

import msgspec

from turnkeep.core.archive.coverage import Done, Unsettled
from turnkeep.core.commit.retention import plan_retention
from turnkeep.core.errors import Damaged, NotFound
from turnkeep.core.keys import archive_id, archive_number
from turnkeep.core.messages.message import iso_time
from turnkeep.core.messages.views import copies
from turnkeep.core.requests import ListToolResults, ReadToolResult, SearchToolResult
from turnkeep.core.results import Archive, ArchiveInfo, Match, Owner, SessionInfo, ToolResult, ToolResultPage
from turnkeep.core.store.files.outputs import ResultMeta, occurrences
from turnkeep.core.store.files.session import SessionFiles
from turnkeep.core.values import clean

_ABSTRACT_CHARS = 200


def pending_tokens(files: SessionFiles) -> int:
    """What a commit with the last retention used would free now."""
    live = files.live
    plan = plan_retention(live, files.retention)
    if not plan.boundary or live.units[plan.boundary - 1].messages[-1].seq <= files.archived:
        return 0
    return plan.freed_tokens(live)


def last_message_at(files: SessionFiles) -> float:
    return (
        files.live.messages[-1].at if files.head > files.archived and files.live.messages else files.newest_archive.at
    )


def info(files: SessionFiles) -> SessionInfo:
    meta, key, unsettled = files.meta, files.key, files.coverage.unsettled
    last_message = last_message_at(files)
    return SessionInfo(
        session_id=key.id,
        uri=key.uri,
        user=Owner(account_id=key.account, user_id=key.user),
        message_count=len(files.live.messages),
        total_message_count=files.head,
        commit_count=meta.commit_count,
        pending_tokens=pending_tokens(files),
        uncovered_archives=len(unsettled),
        incarnation=meta.incarnation,
        token_budget=files.config.token_budget,
        auto_commit_policy=files.trigger.policy if files.trigger else None,
        auto_commit_off=not files.trigger and "auto_commit_policy" in files.config.model_fields_set,
        memory_policy=files.config.memory_policy and files.config.memory_policy.model_copy(deep=True),
        created_at=iso_time(meta.created_at),
        updated_at=iso_time(max(meta.created_at, meta.updated_at, last_message)),
        last_message_at=iso_time(last_message) if last_message else "",
        last_commit_at=iso_time(meta.last_commit_at) if meta.last_commit_at else "",
        last_error=unsettled[0].failure.cause if unsettled and unsettled[0].failure else None,
        gaps=files.gaps,
    )


def archives(files: SessionFiles) -> list[ArchiveInfo]:
    unsettled = {archive.number: archive for archive in files.coverage.unsettled}
    found, covering = [], None
    for number in range(files.coverage.count, 0, -1):
        covering = files.archives.done(number) or covering
        found.append(_archive_info(files, number, unsettled.get(number), covering))
    return found[::-1]


def archive(files: SessionFiles, id: str, format: str) -> Archive:
    number = number_of(files, id)
    unsettled = next((archive for archive in files.coverage.unsettled if archive.number == number), None)
    later = range(number, number if unsettled else files.coverage.count + 1)
    holder, done = next(((n, done) for n in later if (done := files.archives.done(n))), (number, None))
    overview = (done and files.archives.overview(holder, done)) or ""
    lines = (line.lstrip("-* ") for line in overview.splitlines() if line.strip() and not line.startswith("#"))
    contents = files.contents(number)
    return Archive(
        **dict(_archive_info(files, number, unsettled, done)),
        abstract=next(lines, "")[:_ABSTRACT_CHARS],
        overview=overview,
        checkpoint=done.checkpoint if done else "",
        memories=msgspec.to_builtins(files.archives.memories(number)) if done and holder == number else [],
        messages=copies(contents.messages, format, files.key.uri),
    )


def number_of(files: SessionFiles, id: str) -> int:
    number = archive_number(id)
    if not number or number > files.coverage.count:
        raise NotFound(f"this session has no archive {id!r:.100}", resource=id[:256], type="archive")
    return number


def _archive_info(files: SessionFiles, number: int, unsettled: Unsettled | None, done: Done | None) -> ArchiveInfo:
    meta, failure = files.archives.meta(number), unsettled.failure if unsettled else None
    done = None if unsettled else done
    return ArchiveInfo(
        archive_id=archive_id(number),
        state=unsettled.state if unsettled else "completed",
        first_seq=meta.first_seq,
        last_seq=meta.last_seq,
        message_count=meta.last_seq - meta.first_seq + 1,
        tokens=meta.tokens,
        created_at=iso_time(meta.at),
        working_memory=meta.working_memory,
        reset=meta.reset,
        summariser=done.summariser if done else None,
        degraded=bool(done and done.degraded),
        attempts=failure.attempts if failure else 0,
        error=failure.cause if failure else done.cause if done else None,
    )


def tool_results(files: SessionFiles, request: ListToolResults) -> list[ToolResult]:
    """Newest first."""
    found: list[ToolResult] = []
    for _, id in reversed(files.results.ids()):
        if len(found) >= request.limit:
            break
        with suppress(Damaged, NotFound):
            meta = files.results.meta(id)
            if request.tool_name in (None, meta.tool_name):
                found.append(_tool_result(files, _named(files, meta)))
    return found


def read_tool_result(files: SessionFiles, id: str, request: ReadToolResult) -> ToolResultPage:
    meta = _named(files, files.results.meta(id))
    text = files.results.read(meta)
    stop = len(text) if request.limit < 0 else request.offset + request.limit
    return ToolResultPage(
        tool_result_id=id,
        content=clean(text[request.offset : stop]),
        offset=request.offset,
        limit=request.limit,
        total_chars=len(text),
        has_more=stop < len(text),
        metadata=_tool_result(files, meta),
    )


def search_tool_result(files: SessionFiles, id: str, request: SearchToolResult) -> list[Match]:
    text, around = files.results.read(_named(files, files.results.meta(id))), request.context_chars
    return [
        Match(offset=offset, snippet=clean(text[max(0, offset - around) : offset + len(request.q) + around]))
        for offset in islice(occurrences(text, request.q), request.limit)
    ]


def _named(files: SessionFiles, meta: ResultMeta) -> ResultMeta:
    """A crash can leave an output whose message was never written, or has been rewound."""
    message, id = files.find(meta.message_id), meta.tool_result_id
    if message is None or all(stored.id != id for stored in message.stored):
        raise NotFound(f"this session has no stored result {id!r}", resource=id, type="tool_result")
    return meta


def _tool_result(files: SessionFiles, meta: ResultMeta) -> ToolResult:
    fields = {name: clean(v) if isinstance(v, str) else v for name, v in msgspec.structs.asdict(meta).items()}
    uri = f"{files.key.uri}/tool-results/{meta.tool_result_id}"
    return ToolResult.model_validate(fields | {"session_id": files.key.id, "storage_uri": uri})
