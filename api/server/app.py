"""The daemon as an ASGI application: what every request passes through.

1. The caller is identified from the headers.
2. Starlette's router picks a route. It is shown the path as it was sent, and parameters are decoded afterwards, since
   an id may hold slashes.
3. The request is admitted: it must be within the limits and the user's share.
4. An endpoint runs on a worker thread. A route that is itself an ASGI application, as MCP is, runs on the event loop
   and may stream its reply; `App._mount` makes such a route.
5. Whatever was raised becomes a failure in the envelope, and the metrics and the log record the outcome.

Paths under `/v1/` are the gateway's. There the usual headers hold the provider's key, and failures take its shape.
"""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from time import perf_counter
from urllib.parse import unquote_to_bytes

from starlette.routing import Match, Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnkeep.core import tracing
from turnkeep.core.errors import InvalidArgument, NotFound, TurnkeepError, Unauthenticated, Unavailable
from turnkeep.core.values import encode
from turnkeep.engine import Engine
from turnkeep.gateway import protocols
from turnkeep.gateway.settings import GatewaySettings, no_upstream
from turnkeep.inspector import routes as inspector
from turnkeep.server import openapi
from turnkeep.server.channel import Peer
from turnkeep.server.connections import Connections
from turnkeep.server.endpoints import Call, Endpoint, Endpoints
from turnkeep.server.envelope import Answer, WrongMethod, failure
from turnkeep.server.identity import CALLER, Caller, Headers, Keys, follows_a_link
from turnkeep.server.limits import Intake
from turnkeep.server.logs import log, logger
from turnkeep.server.metrics import ProcessMetrics
from turnkeep.server.probes import Probes
from turnkeep.server.routes import api_endpoints
from turnkeep.server.shares import WORKERS, Lanes
from turnkeep.workers import Workers

INSPECTOR_PAGES = ("/inspector", "/inspector/")
# These hold nobody's data, and can be read without a key.
OPEN_PATHS = ("/health", "/ready", "/openapi.json", *INSPECTOR_PAGES)
OPEN_FOLDER = "/inspector/static/"

_NOBODY = Caller("", "", "user")  # who reads an open path without a key; no session can be theirs
_EXCHANGE = "turnkeep.exchange"  # where the ASGI scope holds it

_own_routes = Endpoints()


@_own_routes.add("GET", "/openapi.json")
def openapi_document(call: Call) -> Answer:
    return Answer(encode(openapi.document()))


class Exchange:
    """One request, and what the metrics and the log will say of it."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self.receive, self._send = scope, receive, send
        self.headers: Headers = dict(scope["headers"])
        self.is_for_gateway: bool = scope["raw_path"].startswith(protocols.PREFIX.encode())
        self.caller: Caller | None = None
        self.parameters: dict[str, str] = {}
        self.route, self.status, self.error = "other", 0, ""

    async def send(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        await self._send(message)

    async def fail(self, error: TurnkeepError) -> None:
        self.error = type(error).__name__
        if self.status:
            return
        if self.is_for_gateway:
            await protocols.provider_failure(error, self.scope["path"], self.headers).send(self.send)
        else:
            await failure(error).send(self.send)


class _Target:
    """The ASGI application behind one of Starlette's routes. It names the exchange, and hands it to `serve`."""

    def __init__(self, name: str, serve: Callable[[Exchange], Awaitable[None]]) -> None:
        self._name, self._serve = name, serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[_EXCHANGE]
        exchange.route = self._name
        exchange.parameters = {name: _decoded(name, raw) for name, raw in scope["path_params"].items()}
        await self._serve(exchange)


class App:
    """One of as many as there are request `processes`."""

    def __init__(
        self,
        engine: Engine,
        keys: Keys,
        connections: Connections,
        gateway: GatewaySettings,
        main_process: Peer,
        processes: int,
    ) -> None:
        self._connections = connections
        self.workers = Workers(WORKERS)
        self.stopping = threading.Event()
        self._engine, self._keys = engine, keys
        self._intake, self._lanes = Intake(processes), Lanes(self.workers, processes)
        self.metrics = ProcessMetrics(engine.supervisor, self._intake.requests)
        probes, mcp = Probes(self._engine, keys, main_process, self._lanes), _LazyMcp(self._engine, self._lanes)
        endpoints = [*api_endpoints(), *inspector.routes, *_own_routes]
        self.gateway = _LazyGateway(self._engine, self._lanes, gateway)
        routes = [
            self._mount("gateway", protocols.PREFIX + "{rest:path}", self.gateway),
            *(self._route(endpoint) for endpoint in endpoints),
            _probe("health", probes.health),
            _probe("ready", probes.ready),
            _probe("metrics", probes.metrics),
            self._mount("mcp", "/mcp", mcp),
            self._mount("mcp", "/mcp/", mcp),
        ]
        anything_else = Route("/{rest:path}", _Unrouted(routes))
        self._router = Router([*routes, anything_else], redirect_slashes=False, default=anything_else.app)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = scope["raw_path"].decode()
        exchange = Exchange(scope, receive, send)
        with tracing.within(tracing.from_headers(exchange.headers)):
            if exchange.is_for_gateway:
                await self._serve_in_span(exchange)
            else:
                await self._serve(exchange)

    async def _serve_in_span(self, exchange: Exchange) -> None:
        with tracing.span("gateway", "SERVER") as attributes:
            await self._serve(exchange)
            attributes["http.response.status_code"] = exchange.status
            if exchange.error or exchange.status >= 500:
                attributes[tracing.ERROR] = exchange.error or str(exchange.status)

    async def _serve(self, exchange: Exchange) -> None:
        started, scope = perf_counter(), exchange.scope
        scope[_EXCHANGE] = exchange
        try:
            exchange.caller = scope[CALLER] = self._identify(exchange)
            await self._router(scope, exchange.receive, exchange.send)
        except TurnkeepError as error:
            await exchange.fail(error)
        except asyncio.CancelledError:
            await exchange.fail(Unavailable("the daemon stopped before this request finished"))
        except Exception as error:
            logger.exception("a request met an unforeseen error")
            await exchange.fail(TurnkeepError(f"turnkeep met an unforeseen {type(error).__name__}; see its log"))
        finally:
            del scope[_EXCHANGE]  # the two refer to each other, which would leave both to the garbage collector
        self._record(exchange, perf_counter() - started)

    def _identify(self, exchange: Exchange) -> Caller | None:
        """None for somebody with no key who reads an open path."""
        if exchange.is_for_gateway:
            return self._keys.gateway_caller(exchange.headers)
        path: str = exchange.scope["path"]
        if path in INSPECTOR_PAGES and exchange.scope["method"] == "GET" and follows_a_link(exchange.headers):
            return None
        caller = self._keys.caller(exchange.headers)
        if caller is not None:
            return caller
        is_open = path in OPEN_PATHS or path.startswith(OPEN_FOLDER)
        if is_open and exchange.scope["method"] in ("GET", "HEAD"):
            return None
        raise Unauthenticated("this daemon needs a key: send it as X-API-Key, or as Authorization: Bearer")

    def _route(self, endpoint: Endpoint) -> Route:
        async def respond(exchange: Exchange, body: bytes) -> None:
            caller = exchange.caller or _NOBODY
            call = Call(self._engine, caller, exchange.parameters, self.stopping)
            query = exchange.scope["query_string"]
            subject = endpoint.session_id(call, query) or endpoint
            answer = await self._lanes.run(caller.owner, subject, partial(endpoint.answer, call, query, body))
            await answer.send(exchange.send)

        return Route(endpoint.path, _Target(endpoint.name, partial(self._admit, respond)), methods=[endpoint.method])

    def _mount(self, name: str, path: str, app: ASGIApp) -> Route:
        async def respond(exchange: Exchange, body: bytes) -> None:
            await app(exchange.scope, _replay(body, exchange.receive), exchange.send)

        return Route(path, _Target(name, partial(self._admit, respond)))

    async def _admit(self, respond: Callable[[Exchange, bytes], Awaitable[None]], exchange: Exchange) -> None:
        if exchange.caller is None:
            await respond(exchange, b"")
            return
        user = exchange.caller.owner
        peer = exchange.scope["client"]
        meters = not exchange.is_for_gateway or protocols.needs_metering(exchange.scope["path"], exchange.headers)
        self._connections.begin_serving(peer)
        try:
            body = await self._intake.admit(user, exchange.headers, exchange.receive, meters=meters)
            try:
                await respond(exchange, body)
            finally:
                self._intake.release(user, body)
        finally:
            self._connections.end_serving(peer)

    def _record(self, exchange: Exchange, seconds: float) -> None:
        route, status = exchange.route, exchange.status
        self.metrics.latency(route, status).observe(seconds)
        if status >= 500:
            level = logging.ERROR
        elif status >= 400 and status != 404:
            level = logging.INFO
        else:
            level = logging.DEBUG
        if logger.isEnabledFor(level):
            log(level, "request", route=route, status=status, error=exchange.error or None, seconds=round(seconds, 6))


class _Unrouted:
    """Refuses what no route takes. Starlette's own 405 would name the methods of only the first route on the path."""

    def __init__(self, routes: list[Route]) -> None:
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        allowed: list[str] = []
        for route in self._routes:
            match, _ = route.matches(scope)
            if match is Match.PARTIAL:
                allowed += [method for method in route.methods or () if method != "HEAD"]
        if allowed:
            raise WrongMethod(", ".join(allowed))
        raise NotFound("turnkeep has no such route; /openapi.json lists those it has")


class _LazyMcp:
    """The MCP endpoint. It is slow to import, so the first request for it loads it."""

    def __init__(self, engine: Engine, lanes: Lanes) -> None:
        self._engine = engine
        self._lanes = lanes
        self._app: ASGIApp | None = None
        self._loading = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._loading:
            if self._app is None:
                self._app = await asyncio.to_thread(self._load)
        await self._app(scope, receive, send)

    def _load(self) -> ASGIApp:
        from turnkeep.mcp import endpoint

        return endpoint(self._engine, self._lanes.run, lambda scope: scope[CALLER].owner)


class _LazyGateway:
    """The gateway. Its HTTP client is slow to import, so a daemon with no upstream never loads it."""

    def __init__(self, engine: Engine, lanes: Lanes, settings: GatewaySettings) -> None:
        self._settings = settings
        self._app = None
        if settings.openai_upstream or settings.anthropic_upstream:
            from turnkeep.gateway.app import Gateway

            self._app = Gateway(engine, lanes, settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._app is None:
            raise no_upstream(protocols.vendor_of(scope["path"], dict(scope["headers"])))
        await self._app(scope, receive, send)

    async def close(self) -> None:
        if self._app:
            await self._app.close()


def _probe(name: str, probe: Callable[[Caller | None, Headers], Awaitable[Answer]]) -> Route:
    """A probe is let past the limits, since it matters most when the daemon is overloaded."""

    async def serve(exchange: Exchange) -> None:
        answer = await probe(exchange.caller, exchange.headers)
        await answer.send(exchange.send)

    return Route(f"/{name}", _Target(name, serve), methods=["GET"])


def _decoded(name: str, raw: str) -> str:
    try:
        return unquote_to_bytes(raw).decode()
    except UnicodeDecodeError:
        raise InvalidArgument(f"{name}: expected percent-encoded UTF-8") from None


def _replay(body: bytes, receive: Receive) -> Receive:
    """A `receive` that first gives the body that was read already."""
    unread = [{"type": "http.request", "body": body}]

    async def again() -> Message:
        if unread:
            return unread.pop()
        return await receive()

    return again
