"""An endpoint is one JSON route: its method and path, the models that it takes and gives, and a blocking handler.

The daemon serves endpoints, and OpenAPI describes them, from this one declaration.
"""

import inspect
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl

from pydantic import create_model

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.keys import SessionKey
from turnkeep.core.operations.table import BY_REQUEST, Operation
from turnkeep.core.policies import Request
from turnkeep.core.requests import Ask, UserAsk
from turnkeep.core.results import Reply, plain
from turnkeep.core.values import Json, decode
from turnkeep.engine import Engine
from turnkeep.server.envelope import Answer, success
from turnkeep.server.identity import Caller

R = TypeVar("R")
Handler = TypeVar("Handler", bound=Callable[..., Any])


class Call(NamedTuple):
    """What a handler is given: the engine, who is calling, and the decoded parameters of the path."""

    engine: Engine
    caller: Caller
    path: dict[str, str]
    stopping: threading.Event = threading.Event()  # set once the daemon stops, for a handler that waits

    @property
    def key(self) -> SessionKey:
        return self.caller.key(self.path["session_id"])

    def ask(self, request: Ask[R]) -> R:
        return self.engine.ask(self.key, request)

    def ask_user(self, request: UserAsk[R]) -> R:
        return self.engine.ask_user(self.caller.owner, request)


@dataclass(frozen=True, kw_only=True, eq=False)
class Endpoint:
    """The handler gets a `Call`, and the parsed `takes` if there is one. It returns a result, or a whole `Answer`."""

    name: str
    summary: str
    method: str
    path: str
    handler: Callable[..., Any]
    takes: type[Request] | None
    gives: Any
    in_query: bool  # whether `takes` is read from the query, and not from the body

    @property
    def parameters(self) -> list[str]:
        """The names in the path."""
        return re.findall(r"\{(\w+)\}", self.path)

    def session_id(self, call: Call, query: bytes) -> str | None:
        """Of the session that a request is about, as far as its path or its query says."""
        if "session_id" in call.path:
            return call.path["session_id"]
        return dict(_query(query)).get("session_id") if query else None

    def answer(self, call: Call, query: bytes, body: bytes) -> Answer:
        """Parses the request and runs the handler. Both block, so this runs on a worker."""
        if self.takes is None:
            result = self.handler(call)
        else:
            result = self.handler(call, self._parse(self.takes, call.path, query, body))
        if isinstance(result, Answer):
            return result
        return success(result)

    def _parse(self, model: type[Request], path: dict[str, str], query: bytes, body: bytes) -> Request:
        fields: Json = {}
        if query:
            fields = {name: value for name, value in _query(query) if name in model.model_fields}
        if not self.in_query:
            if fields:
                misplaced = next(iter(fields))
                raise InvalidArgument(f"{misplaced}: this route reads it from the JSON body, not from the query")
            fields = _object(body)
        for name, value in path.items():
            if name != "session_id" and name in model.model_fields:
                fields[name] = value
        return model.of(fields)


class Endpoints(list[Endpoint]):
    """Endpoints that are written by hand, with the decorators that declare them."""

    def add(
        self, method: str, path: str, *, takes: type[Request] | None = None, gives: Any = None, in_query: bool = False
    ) -> Callable[[Handler], Handler]:
        """Declares a route that the table of operations does not have. The handler's docstring is its summary."""

        def register(handler: Handler) -> Handler:
            endpoint = Endpoint(
                name=handler.__name__,
                summary=inspect.getdoc(handler) or "",
                method=method,
                path=path,
                handler=handler,
                takes=takes,
                gives=gives,
                in_query=in_query or method == "GET",
            )
            self.append(endpoint)
            return handler

        return register

    def replace(
        self, request: type[Any], *, takes: type[Request] | None = None, gives: Any
    ) -> Callable[[Handler], Handler]:
        """Declares the route of a row of the table, where that takes or gives other shapes than the row says."""

        def register(handler: Handler) -> Handler:
            self.append(_endpoint_of(BY_REQUEST[request], handler, takes, gives))
            return handler

        return register


def derived(operation: Operation) -> Endpoint:
    """The route of a row of the table: it parses the row's request, asks the engine, and gives the row's result."""

    def handler(call: Call, request: Any = None) -> Any:
        if request is None:
            request = operation.request()
        ask = call.ask_user if operation.asks_user else call.ask
        result = ask(request)
        return operation.wrap(plain(result), call.path)

    takes = operation.request if operation.request.model_fields else None
    return _endpoint_of(operation, handler, takes, _reply_type(operation))


def _endpoint_of(
    operation: Operation, handler: Callable[..., Any], takes: type[Request] | None, gives: Any
) -> Endpoint:
    return Endpoint(
        name=operation.name,
        summary=operation.description,
        method=operation.method,
        path=operation.path,
        handler=handler,
        takes=takes,
        gives=gives,
        in_query=operation.method == "GET",
    )


def _reply_type(operation: Operation) -> Any:
    """The type of what `operation.wrap` gives."""
    fields = operation.wrap(operation.result, dict.fromkeys(operation.echoes, str))
    if not isinstance(fields, dict):
        return operation.result
    return create_model(f"{operation.request.__name__}Reply", __base__=Reply, **fields)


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
