"""Routes as a table, from which requests are both served and described.

These routes are matched before FastAPI sees a request. It decodes a path first, which would cut an id at its
slashes, and it parses bodies on the event loop.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl, unquote_to_bytes

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.keys import SessionKey
from turnkeep.core.policies import Request
from turnkeep.core.requests import Ask
from turnkeep.core.values import Json, decode
from turnkeep.engine import Engine
from turnkeep.server.envelope import Answer, WrongMethod, success
from turnkeep.server.identity import Caller

R = TypeVar("R")
Handler = TypeVar("Handler", bound=Callable[..., Any])


class Call(NamedTuple):
    engine: Engine
    caller: Caller
    path: dict[str, str]

    @property
    def key(self) -> SessionKey:
        return self.caller.key(self.path["session_id"])

    def ask(self, message: Ask[R]) -> R:
        return self.engine.ask(self.key, message)


@dataclass(frozen=True, eq=False)
class Route:
    """`takes` is read from the query of a GET, and from the body of any other method."""

    method: str
    path: str
    handler: Callable[..., Any]
    takes: type[Request] | None
    gives: Any

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        return re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", self.path).encode())

    def answer(self, call: Call, query: bytes, body: bytes) -> Answer:
        """Blocks, so it runs on a worker."""
        if self.takes is None:
            return success(self.handler(call))
        if self.method == "GET":
            fields = {name: value for name, value in _query(query) if name in self.takes.model_fields}
        elif query and (misplaced := [name for name, _ in _query(query) if name in self.takes.model_fields]):
            raise InvalidArgument(f"{misplaced[0]}: this route reads it from the JSON body, not from the query")
        else:
            fields = _object(body)
        if "tool_result_id" in call.path:
            fields["tool_result_id"] = call.path["tool_result_id"]
        return success(self.handler(call, self.takes.of(fields)))


Found = tuple[Route, dict[str, str]]  # with the parameters in its path


class Routes(list[Route]):
    def add(
        self, method: str, path: str, *, takes: type[Request] | None = None, gives: Any
    ) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self.append(Route(method, path, handler, takes, gives))
            return handler

        return register

    def find(self, method: str, raw_path: bytes) -> Found | None:
        for route in self:
            if route.method == method and (match := route.pattern.fullmatch(raw_path)):
                return route, {name: _segment(name, value) for name, value in match.groupdict().items()}
        if allowed := ", ".join(route.method for route in self if route.pattern.fullmatch(raw_path)):
            raise WrongMethod(allowed)
        return None


def _segment(name: str, raw: bytes) -> str:
    try:
        return unquote_to_bytes(raw).decode()
    except UnicodeDecodeError:
        raise InvalidArgument(f"{name}: expected percent-encoded UTF-8") from None


def _query(raw: bytes) -> list[tuple[str, str]]:
    try:
        return parse_qsl(raw.decode(), keep_blank_values=True, errors="strict")
    except UnicodeDecodeError:
        raise InvalidArgument("the query is not percent-encoded UTF-8") from None


def _object(body: bytes) -> Json:
    try:
        fields = decode(body) if body else None
    except ValueError as error:
        raise InvalidArgument(f"the body is not JSON in UTF-8: {error}") from None
    if fields is not None and not isinstance(fields, dict):
        raise InvalidArgument(f"the body must be a JSON object, not {type(fields).__name__}")
    return fields or {}
