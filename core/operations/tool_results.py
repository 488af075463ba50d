"""Listing, reading and searching the tool outputs that were stored aside."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from turnkeep.core import requests
from turnkeep.core.errors import Damaged, NotFound
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.results import Match, ToolResult, ToolResultPage
from turnkeep.core.store.records import OutputMeta
from turnkeep.core.values import clean


def list_tool_results(session: OpenSession, request: requests.ListToolResults) -> list[ToolResult]:
    """Newest first."""
    found: list[ToolResult] = []
    for _, id in reversed(session.store.outputs.ids()):
        if len(found) >= request.limit:
            break
        with suppress(Damaged, NotFound):
            meta = session.store.outputs.meta(id)
            if request.tool_name in (None, meta.tool_name):
                _check_named(session, meta)
                found.append(_described(session, meta))
    return found


def read_tool_result(session: OpenSession, request: requests.ReadToolResult) -> ToolResultPage:
    meta, text = _read(session, request.tool_result_id)
    stop = len(text) if request.limit < 0 else request.offset + request.limit
    return ToolResultPage(
        tool_result_id=request.tool_result_id,
        content=clean(text[request.offset : stop]),
        offset=request.offset,
        limit=request.limit,
        total_chars=len(text),
        has_more=stop < len(text),
        metadata=_described(session, meta),
    )


def search_tool_result(session: OpenSession, request: requests.SearchToolResult) -> list[Match]:
    _, text = _read(session, request.tool_result_id)
    around = request.context_chars
    return [
        Match(offset=offset, snippet=clean(text[max(0, offset - around) : offset + len(request.q) + around]))
        for offset in islice(_occurrences(text, request.q), request.limit)
    ]


def _read(session: OpenSession, id: str) -> tuple[OutputMeta, str]:
    meta = session.store.outputs.meta(id)
    _check_named(session, meta)
    return meta, session.store.outputs.read(meta)


def _check_named(session: OpenSession, meta: OutputMeta) -> None:
    """A crash can leave an output whose message was never written, or has been rewound."""
    id = meta.tool_result_id
    message = session.store.find(meta.message_id)
    if message is None or all(stored.id != id for stored in message.stored):
        raise NotFound(f"this session has no stored result {id!r}", resource=id, type="tool_result")


def _described(session: OpenSession, meta: OutputMeta) -> ToolResult:
    return ToolResult(
        tool_result_id=meta.tool_result_id,
        session_id=session.key.id,
        message_id=meta.message_id,
        tool_id=clean(meta.tool_id),
        tool_name=clean(meta.tool_name),
        created_at=meta.created_at,
        original_chars=meta.original_chars,
        sha256=meta.sha256,
        storage_uri=f"{session.key.uri}/tool-results/{meta.tool_result_id}",
    )


def _occurrences(text: str, query: str) -> Iterator[int]:
    offset = text.find(query)
    while offset >= 0:
        yield offset
        offset = text.find(query, offset + len(query))
