"""The inspector's files, which hold nobody's data, and what its page asks for, which is behind the daemon's keys."""

from importlib.resources import files as package_files
from typing import Annotated, TypeVar

from pydantic import Field

from turnkeep.core import requests
from turnkeep.core.errors import NotFound
from turnkeep.core.formats import FormatName
from turnkeep.core.operations.inspection import Inspect, ReadBranchUsage, ReadStamp
from turnkeep.core.operations.placement import Placement
from turnkeep.core.operations.spans import ReadSpan, SpanKind
from turnkeep.core.operations.stored_messages import FindMessage
from turnkeep.core.operations.timeline import STRETCH_MESSAGES, ReadTimeline
from turnkeep.core.policies import Request
from turnkeep.core.results import plain
from turnkeep.core.values import Json
from turnkeep.inspector.rows import context_rows, payload, stored_row
from turnkeep.inspector.verdict import verdict
from turnkeep.server.endpoints import Call, Endpoints
from turnkeep.server.envelope import Answer, success

R = TypeVar("R")

routes = Endpoints()

_MAX_USERS = 1000
_QUERY_CHARS = 200
_OUTPUT_PAGE_CHARS = 20_000
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_RAW_HEADERS = tuple((name.lower().encode(), value.encode()) for name, value in _HEADERS.items())
_STATIC = {file.name: file for file in package_files("turnkeep.inspector").joinpath("static").iterdir()}

Positive = Annotated[int, Field(ge=1, lt=2**53)]


class SessionQuery(Request):
    """A browser cannot put every id in a path: it takes ".." for a step up, however that is escaped."""

    session_id: str


class SessionsQuery(Request):
    q: str = ""
    limit: Positive = 100


class ViewQuery(SessionQuery):
    around: Positive | None = None
    size: Annotated[int, Field(ge=1, le=STRETCH_MESSAGES)] = STRETCH_MESSAGES
    token_budget: Positive | None = None
    format: FormatName | None = None
    reply: Positive | None = None  # the seq of the one whose context is wanted
    as_json: bool = False
    q: str = ""  # a search,
    hit: Positive | None = None  # and the seq of the hit that is open


class SpanQuery(SessionQuery):
    kind: SpanKind
    name: str
    start: Annotated[int, Field(ge=0, lt=2**53)] = 0


class MessageQuery(SessionQuery):
    message_id: str


class OutputQuery(SessionQuery):
    tool_result_id: str
    offset: Annotated[int, Field(ge=0, lt=2**40)] = 0


class RetryQuery(SessionQuery):
    from_archive: str | None = None


@routes.add("GET", "/inspector")
@routes.add("GET", "/inspector/")
def inspector(call: Call) -> Answer:
    return _file("index.html")


@routes.add("GET", "/inspector/static/{name}")
def inspector_file(call: Call) -> Answer:
    return _file(call.path["name"])


@routes.add("GET", "/inspector/api/caller")
def inspect_caller(call: Call) -> Answer:
    """Only the root key may act as other users, so only it is told of them."""
    users = sorted(call.engine.store.users()) if call.caller.role == "root" else []
    return _private(call.caller._asdict() | {"users": users[:_MAX_USERS], "has_more": len(users) > _MAX_USERS})


@routes.add("GET", "/inspector/api/sessions", takes=SessionsQuery)
def inspect_sessions(call: Call, query: SessionsQuery) -> Answer:
    """The most recently active of those whose id or title holds `q`."""
    wanted = query.q.casefold()
    entries = call.ask_user(requests.ListSessions(order="recent", limit=None if wanted else query.limit + 1))
    entries = [one for one in entries if wanted in one.session_id.casefold() or wanted in (one.title or "").casefold()]
    listed = [entry.model_dump(include={"session_id", "title", "active_at"}) for entry in entries[: query.limit]]
    return _private({"sessions": listed, "has_more": len(entries) > query.limit})


@routes.add("GET", "/inspector/api/stamp", takes=SessionQuery)
def inspect_stamp(call: Call, query: SessionQuery) -> Answer:
    return _private(_ask(call, query, ReadStamp()))


@routes.add("GET", "/inspector/api/timeline", takes=ViewQuery)
def inspect_timeline(call: Call, query: ViewQuery) -> Answer:
    """A stretch of the timeline, with a context and all else that must agree with it."""
    timeline = ReadTimeline(query.around, query.size)
    found = _ask(call, query, Inspect(timeline, query.token_budget, query.format, query.reply))
    unwell = [archive for archive in found.archives if archive.state != "completed" or archive.degraded]
    view = {
        "stamp": found.stamp,
        "stretch": found.stretch.wire(),
        "format": found.format,
        "unwell": plain(unwell),
        "branches": [branch.wire() | {"seq": seq} for seq, branch in found.branches],
        "redactions": found.redactions,
        "is_unfitted": found.is_unfitted,
    }
    placement = found.placement
    if isinstance(placement, str):
        return _private(view | {"context": None, "why_none": placement})
    context = _context(placement, query.as_json)
    if query.hit:
        context["verdict"] = verdict(call.engine, call.caller.key(query.session_id), placement, query.q, query.hit)
    return _private(view | {"context": context})


@routes.add("GET", "/inspector/api/branch-usage", takes=SessionQuery)
def inspect_branch_usage(call: Call, query: SessionQuery) -> Answer:
    """Apart from the timeline, since it reads every branch whole, and the slider should not wait for that."""
    return _private(_ask(call, query, ReadBranchUsage()).wire())


@routes.add("GET", "/inspector/api/span", takes=SpanQuery)
def inspect_span(call: Call, query: SpanQuery) -> Answer:
    span = _ask(call, query, ReadSpan(query.kind, query.name, query.start))
    found = span._asdict() | {"messages": [stored_row(message) for message in span.messages]}
    if query.kind == "archive":
        archive = _ask(call, query, requests.ReadArchive(archive_id=query.name))
        found["archive"] = archive.model_dump(exclude={"messages"})
    return _private(found)


@routes.add("GET", "/inspector/api/seq", takes=MessageQuery)
def inspect_seq(call: Call, query: MessageQuery) -> Answer:
    return _private(_ask(call, query, FindMessage(query.message_id)).seq)


@routes.add("GET", "/inspector/api/output", takes=OutputQuery)
def inspect_output(call: Call, query: OutputQuery) -> Answer:
    read = requests.ReadToolResult(tool_result_id=query.tool_result_id, offset=query.offset, limit=_OUTPUT_PAGE_CHARS)
    return _private(_ask(call, query, read).model_dump(exclude={"metadata"}))


@routes.add("POST", "/inspector/api/retry", takes=RetryQuery, in_query=True)
def inspect_retry(call: Call, query: RetryQuery) -> Answer:
    return _private(_ask(call, query, requests.Retry(from_archive=query.from_archive)))


def _context(placement: Placement, as_json: bool) -> Json:
    lines = [line for block in placement.blocks for line in block.lines]
    queries = {message.id: message.text[:_QUERY_CHARS] for message in placement.shown.values() if lines}
    recalled = [
        one.wire() | {"query": queries.get(one.query_id, ""), "text": line.text}
        for one, line in zip(placement.recalled, lines, strict=True)
    ]
    return {
        "format": placement.format,
        "token_budget": placement.token_budget,
        "tokens": placement.tokens,
        "tool_tokens": placement.tool_tokens,
        "head": placement.head,
        "runs": [run._asdict() for run in placement.runs],
        "overview": placement.overview,
        "checkpoint": placement.checkpoint,
        "recalled": recalled,
        "pins": [stored_row(message) for message in placement.pins if message.seq in placement.shown],
        "rows": None if as_json else context_rows(placement),
        "payload": payload(placement) if as_json else None,
    }


def _ask(call: Call, query: SessionQuery, request: requests.Ask[R]) -> R:
    return call.engine.ask(call.caller.key(query.session_id), request)


def _private(result: object) -> Answer:
    return success(result)._replace(headers=_RAW_HEADERS)


def _file(name: str) -> Answer:
    media_type = _TYPES.get(name.rpartition(".")[2])
    if name not in _STATIC or media_type is None:
        raise NotFound("the inspector has no such file")
    return Answer(_STATIC[name].read_bytes(), 200, f"{media_type}; charset=utf-8".encode(), _RAW_HEADERS)
