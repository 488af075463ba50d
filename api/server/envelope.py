"""The JSON envelope around every reply, for success and for failure."""

from typing import Any, Generic, Literal, NamedTuple, TypeVar

from starlette.types import Send

from turnkeep.core.errors import TurnkeepError, Unauthenticated
from turnkeep.core.results import Reply, plain
from turnkeep.core.values import encode

R = TypeVar("R")

JSON = b"application/json"


class Success(Reply, Generic[R]):
    status: Literal["ok"]
    result: R


class Problem(Reply):
    """`details.error_type` names the class of the error in turnkeep's Python package."""

    code: str
    message: str
    details: dict[str, Any]


class Failure(Reply):
    status: Literal["error"]
    error: Problem


class WrongMethod(TurnkeepError):
    code = "UNKNOWN"
    status = 405

    def __init__(self, allowed: str) -> None:
        super().__init__(f"this path takes {allowed}", allow=allowed)


class Answer(NamedTuple):
    """A whole HTTP response."""

    body: bytes
    status: int = 200
    content_type: bytes = JSON
    headers: tuple[tuple[bytes, bytes], ...] = ()

    async def send(self, send: Send) -> None:
        headers = [(b"content-type", self.content_type), (b"content-length", b"%d" % len(self.body)), *self.headers]
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        await send({"type": "http.response.body", "body": self.body})


def success(result: Any) -> Answer:
    return Answer(encode({"status": "ok", "result": plain(result)}))


def failure(error: TurnkeepError) -> Answer:
    details = error.details | {"error_type": type(error).__name__}
    body = {"status": "error", "error": {"code": error.code, "message": error.message, "details": details}}
    headers: tuple[tuple[bytes, bytes], ...] = ()
    if error.status in (429, 503):
        headers = ((b"retry-after", b"1"),)
    elif isinstance(error, Unauthenticated):
        headers = ((b"www-authenticate", b"Bearer"),)
    elif isinstance(error, WrongMethod):
        headers = ((b"allow", details["allow"].encode()),)
    return Answer(encode(body), error.status, JSON, headers)
