"""What a FastAPI router needs from the daemon: the caller, the runtime and the envelope."""

from typing import Annotated, Any

from fastapi import Depends, Request, Response

from turnkeep.aio import AsyncRuntime
from turnkeep.server.envelope import Answer, Success, success
from turnkeep.server.identity import CALLER, Caller

__all__ = ["Caller", "CallerOf", "RuntimeOf", "documented", "ok", "response"]


async def _caller(request: Request) -> Caller:
    caller: Caller = request.scope[CALLER]
    return caller


async def _runtime(request: Request) -> AsyncRuntime:
    runtime: AsyncRuntime = request.app.state.runtime
    return runtime


CallerOf = Annotated[Caller, Depends(_caller)]
RuntimeOf = Annotated[AsyncRuntime, Depends(_runtime)]


def ok(result: Any) -> Response:
    """`result` is a model, a list of them, or plain JSON."""
    return response(success(result))


def response(answer: Answer) -> Response:
    headers = {name.decode(): value.decode() for name, value in answer.headers}
    return Response(answer.body, answer.status, headers, answer.content_type.decode())


def documented(result: Any) -> dict[int | str, dict[str, Any]]:
    """A route's `responses`, given the type of its result."""
    return {200: {"model": Success[result]}}
