"""The inspector's files, which hold nobody's data, and what its page asks for, which is behind the daemon's keys."""

from collections.abc import Callable
from importlib.resources import files as package_files
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from turnkeep.actors import messages as m
from turnkeep.aio import AsyncRuntime
from turnkeep.core import requests
from turnkeep.core.errors import NotFound
from turnkeep.core.formats import FormatName
from turnkeep.core.messages.views import copies
from turnkeep.core.operations import describe
from turnkeep.core.operations.history import message_named, messages_after
from turnkeep.core.operations.placement import Placement
from turnkeep.core.operations.timeline import STRETCH_MESSAGES, stretch
from turnkeep.core.requests import ReadContext
from turnkeep.core.store.files.session import SessionFiles
from turnkeep.engine import disk_errors
from turnkeep.server.common import Caller, CallerOf, RuntimeOf, ok

router = APIRouter(prefix="/inspector", include_in_schema=False)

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
_STATIC = {file.name: file for file in package_files("turnkeep.inspector").joinpath("static").iterdir()}

Positive = Annotated[int, Query(ge=1, lt=2**53)]


@router.get("")
@router.get("/")
def inspector() -> Response:
    return inspector_file("index.html")


@router.get("/static/{name}")
def inspector_file(name: str) -> Response:
    if name not in _STATIC or not (media_type := _TYPES.get(name.rpartition(".")[2])):
        raise NotFound("the inspector has no such file")
    return Response(_STATIC[name].read_bytes(), headers=_HEADERS, media_type=media_type)


@router.get("/api/caller")
async def inspect_caller(caller: CallerOf, runtime: RuntimeOf) -> Response:
    """Only the root key may act as other users, so only it is told of them."""
    store = runtime.sync.engine.store

    def users() -> list[str]:
        with disk_errors():
            return [user for account, user in store.users() if account == caller.account][:_MAX_USERS]

    return _private(caller._asdict() | {"users": await runtime.workers.run(users) if caller.role == "root" else []})


@router.get("/api/timeline")
async def inspect_timeline(
    caller: CallerOf, runtime: RuntimeOf, session_id: str, around: int | None = None
) -> Response:
    return await _look(caller, runtime, session_id, lambda files: stretch(files, around))


@router.get("/api/context")
async def inspect_context(
    caller: CallerOf, runtime: RuntimeOf, session_id: str, token_budget: Positive, format: FormatName = "openai"
) -> Response:
    request = ReadContext.of({"token_budget": token_budget, "format": format})

    def look(files: SessionFiles) -> dict[str, Any]:
        placement = Placement(files, request)
        runs = [run._asdict() for run in placement.runs]
        return {"context": placement.context.wire(), "checkpoint": placement.checkpoint, "runs": runs}

    return await _look(caller, runtime, session_id, look)


@router.get("/api/messages")
async def inspect_messages(
    caller: CallerOf,
    runtime: RuntimeOf,
    session_id: str,
    seq: Positive = 1,
    message_id: str | None = None,
    count: Annotated[int, Query(ge=1, le=STRETCH_MESSAGES)] = 1,
) -> Response:
    def look(files: SessionFiles) -> object:
        first = seq if message_id is None else message_named(files, message_id).seq
        return copies(messages_after(files, first - 1, count, reasoning=False, whole=False), "native", files.key.uri)

    return await _look(caller, runtime, session_id, look)


@router.get("/api/archive")
async def inspect_archive(caller: CallerOf, runtime: RuntimeOf, session_id: str, archive_id: str) -> Response:
    def look(files: SessionFiles) -> object:
        return describe.archive(files, archive_id, "native").model_dump(exclude={"messages"})

    return await _look(caller, runtime, session_id, look)


@router.post("/api/retry")
async def inspect_retry(caller: CallerOf, runtime: RuntimeOf, session_id: str) -> Response:
    """A browser cannot put every id in a path: it takes ".." for a step up, however that is escaped."""
    return await runtime.workers.run(
        lambda: _private(runtime.sync.engine.ask(caller.key(session_id), requests.Retry()))
    )


async def _look(
    caller: Caller, runtime: AsyncRuntime, session_id: str, look: Callable[[SessionFiles], object]
) -> Response:
    return await runtime.workers.run(lambda: _private(runtime.sync.engine.ask(caller.key(session_id), m.Inspect(look))))


def _private(result: object) -> Response:
    response = ok(result)
    response.headers.update(_HEADERS)
    return response
