"""The inspector's files, which hold nobody's data, and what its page asks for, which is behind the daemon's keys."""

from importlib.resources import files as package_files
from typing import Annotated, TypeVar

from pydantic import Field

from turnkeep.core import requests
from turnkeep.core.errors import NotFound
from turnkeep.core.formats import FormatName
from turnkeep.core.messages.views import copies_in_format
from turnkeep.core.operations.placement import ReadPlacement
from turnkeep.core.operations.stored_messages import FindMessage, ReadMessages
from turnkeep.core.operations.timeline import STRETCH_MESSAGES, ReadTimeline
from turnkeep.core.policies import Request
from turnkeep.core.requests import ReadContext
from turnkeep.server.endpoints import Call, Endpoints
from turnkeep.server.envelope import Answer, success

R = TypeVar("R")

routes = Endpoints()

_MAX_USERS = 500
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


class TimelineQuery(SessionQuery):
    around: int | None = None


class ContextQuery(SessionQuery):
    token_budget: Positive
    format: FormatName = "openai"


class MessagesQuery(SessionQuery):
    seq: Positive = 1
    message_id: str | None = None
    count: Annotated[int, Field(ge=1, le=STRETCH_MESSAGES)] = 1


class ArchiveQuery(SessionQuery):
    archive_id: str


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
    users = []
    if call.caller.role == "root":
        users = [user for account, user in call.engine.store.users() if account == call.caller.account]
    return _private(call.caller._asdict() | {"users": users[:_MAX_USERS]})


@routes.add("GET", "/inspector/api/timeline", takes=TimelineQuery)
def inspect_timeline(call: Call, query: TimelineQuery) -> Answer:
    return _private(_ask(call, query, ReadTimeline(query.around)))


@routes.add("GET", "/inspector/api/context", takes=ContextQuery)
def inspect_context(call: Call, query: ContextQuery) -> Answer:
    request = ReadContext.of({"token_budget": query.token_budget, "format": query.format})
    placement = _ask(call, query, ReadPlacement(request))
    runs = [run._asdict() for run in placement.runs]
    return _private({"context": placement.context.wire(), "checkpoint": placement.checkpoint, "runs": runs})


@routes.add("GET", "/inspector/api/messages", takes=MessagesQuery)
def inspect_messages(call: Call, query: MessagesQuery) -> Answer:
    first = query.seq if query.message_id is None else _ask(call, query, FindMessage(query.message_id)).seq
    messages = _ask(call, query, ReadMessages(first - 1, query.count))
    return _private(copies_in_format(messages, "native", call.caller.key(query.session_id).uri))


@routes.add("GET", "/inspector/api/archive", takes=ArchiveQuery)
def inspect_archive(call: Call, query: ArchiveQuery) -> Answer:
    archive = _ask(call, query, requests.ReadArchive(archive_id=query.archive_id))
    return _private(archive.model_dump(exclude={"messages"}))


@routes.add("POST", "/inspector/api/retry", takes=SessionQuery, in_query=True)
def inspect_retry(call: Call, query: SessionQuery) -> Answer:
    return _private(_ask(call, query, requests.Retry()))


def _ask(call: Call, query: SessionQuery, request: requests.Ask[R]) -> R:
    return call.engine.ask(call.caller.key(query.session_id), request)


def _private(result: object) -> Answer:
    return success(result)._replace(headers=_RAW_HEADERS)


def _file(name: str) -> Answer:
    media_type = _TYPES.get(name.rpartition(".")[2])
    if name not in _STATIC or media_type is None:
        raise NotFound("the inspector has no such file")
    return Answer(_STATIC[name].read_bytes(), 200, f"{media_type}; charset=utf-8".encode(), _RAW_HEADERS)
