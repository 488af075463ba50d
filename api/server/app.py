"""The FastAPI application: recall, the inspector and /openapi.json. The gate hands it all that it does not serve."""

from functools import cache, partial

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from turnkeep import __version__
from turnkeep.aio import AsyncRuntime
from turnkeep.core.errors import InvalidArgument, NotFound, TurnkeepError
from turnkeep.core.values import spell
from turnkeep.inspector import routes as inspector
from turnkeep.openviking import routes as recall
from turnkeep.server.common import response
from turnkeep.server.envelope import WrongMethod, failure
from turnkeep.server.openapi import describe


def create_app(runtime: AsyncRuntime | None) -> FastAPI:
    """With no runtime, it is good only for `openapi()`."""
    app = FastAPI(
        title="turnkeep",
        version=__version__,
        docs_url=None,  # both pages would load scripts from another site
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys((TurnkeepError, RequestValidationError, HTTPException), _refuse),
    )
    app.state.runtime = runtime
    app.include_router(recall.router)
    app.include_router(inspector.router)
    app.openapi = cache(partial(describe, app))  # type: ignore[method-assign]
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case TurnkeepError():
            typed = error
        case RequestValidationError():
            typed = InvalidArgument("; ".join(f"{spell(e['loc'])}: {e['msg']}" for e in error.errors()[:5]))
        case HTTPException(status_code=404):
            typed = NotFound("turnkeep has no such route; /openapi.json lists those it has")
        case HTTPException(status_code=405):
            typed = WrongMethod((error.headers or {}).get("Allow", ""))
        case _:
            typed = InvalidArgument("the body is not JSON in UTF-8")
    return response(failure(typed))
