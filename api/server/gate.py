"""What every request passes through: identity, limits, routing, metrics and the log. It is plain ASGI."""

import asyncio
import logging
import os
from functools import partial
from time import perf_counter

from starlette.types import Message, Receive, Scope, Send

from turnkeep import __version__
from turnkeep.aio import AsyncRuntime
from turnkeep.core.errors import TurnkeepError, Unauthenticated, Unavailable
from turnkeep.core.values import encode
from turnkeep.server import metrics, shapes
from turnkeep.server.envelope import Answer, WrongMethod, failure
from turnkeep.server.identity import CALLER, Caller, Headers, Keys, key_in
from turnkeep.server.limits import Intake, Lanes
from turnkeep.server.logs import log, logger
from turnkeep.server.mounts import Mount, load_mcp, load_routers
from turnkeep.server.routes import routes
from turnkeep.server.routing import Call, Found
from turnkeep.sharding.door import Door

API_LEVEL = "0.5.2"  # clients compare it with OpenViking's version

# These hold nobody's data, and can be read without a key.
OPEN_PATHS = ("/health", "/ready", "/openapi.json", "/inspector", "/inspector/")
OPEN_FOLDER = "/inspector/static/"

# These are let past the limits, since they matter most when the daemon is overloaded.
_PROBES = ("/health", "/ready", "/metrics")


class Exchange:
    """One request, and what the metrics and the log will say of it."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self.scope, self._send = scope, send
        self.headers: Headers = dict(scope["headers"])
        self.method = "GET" if scope["method"] == "HEAD" else scope["method"]
        self.route, self.status, self.error = "other", 0, ""

    async def send(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        await self._send(message)

    async def fail(self, error: TurnkeepError) -> None:
        self.error = type(error).__name__
        if not self.status:
            await failure(error).send(self.send)


class Gate:
    def __init__(self, runtime: AsyncRuntime, keys: Keys, shard: str | None = None) -> None:
        self._engine, self._keys = runtime.sync.engine, keys
        self._door = Door(self._engine, shard)
        self._intake, self._lanes = Intake(), Lanes(runtime.workers)
        self._metrics = metrics.Metrics(self._engine.supervisor, self._intake)
        self._mcp, self._routers = Mount(load_mcp, runtime), Mount(load_routers, runtime)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, exchange = perf_counter(), Exchange(scope, send)
        try:
            await self._serve(exchange, receive)
        except TurnkeepError as error:
            await exchange.fail(error)
        except asyncio.CancelledError:
            await exchange.fail(Unavailable("the daemon stopped before this request finished"))
        except Exception as error:
            logger.exception("a request met an unforeseen error")
            await exchange.fail(TurnkeepError(f"turnkeep met an unforeseen {type(error).__name__}; see its log"))
        self._record(exchange, perf_counter() - started)

    def _identify(self, exchange: Exchange) -> Caller | None:
        """None for somebody with no key who reads an open path."""
        path: str = exchange.scope["path"]
        caller = self._keys.caller(exchange.headers)
        if caller is None and not (exchange.method == "GET" and (path in OPEN_PATHS or path.startswith(OPEN_FOLDER))):
            raise Unauthenticated("this daemon needs a key: send it as X-API-Key, or as Authorization: Bearer")
        return caller

    async def _serve(self, exchange: Exchange, receive: Receive) -> None:
        caller, scope = self._identify(exchange), exchange.scope
        if scope["path"] in _PROBES:
            answer = await self._probe(exchange, caller)
            return await answer.send(exchange.send)
        if caller is None:
            return await self._hand_over(exchange, _replay(b"", receive))
        scope[CALLER] = caller
        asked = exchange.method, scope["raw_path"]
        found = routes.find(*asked) or self._door.routes.find(*asked)
        if found:
            exchange.route = found[0].handler.__name__
        with self._door.serving(caller, found):
            return await self._admit(exchange, caller, found, receive)

    async def _admit(self, exchange: Exchange, caller: Caller, found: Found | None, receive: Receive) -> None:
        body = await self._intake.admit(exchange.headers, receive)
        try:
            if found:
                route, path = found
                work = partial(route.answer, Call(self._engine, caller, path), exchange.scope["query_string"], body)
                answer = await self._lanes.run((caller.account, caller.user, path.get("session_id", route)), work)
                await answer.send(exchange.send)
            else:
                await self._hand_over(exchange, _replay(body, receive))
        finally:
            self._intake.release(body)

    async def _hand_over(self, exchange: Exchange, receive: Receive) -> None:
        scope = exchange.scope
        if scope["path"] in ("/mcp", "/mcp/"):
            exchange.route = "mcp"
            await self._mcp({**scope, "path": "/mcp"}, receive, exchange.send)
        else:
            await self._routers(scope, receive, exchange.send)
            exchange.route = getattr(scope.get("route"), "name", exchange.route)

    async def _probe(self, exchange: Exchange, caller: Caller | None) -> Answer:
        exchange.route = exchange.scope["path"].removeprefix("/")
        if exchange.method != "GET":
            raise WrongMethod("GET")
        if exchange.route == "health":
            return self._health(caller if key_in(exchange.headers) else None)
        if exchange.route == "ready":
            return await asyncio.to_thread(self._ready, caller)
        return Answer(await asyncio.to_thread(self._metrics.scrape), content_type=metrics.CONTENT_TYPE)

    def _health(self, caller: Caller | None) -> Answer:
        server = {"name": "turnkeep", "version": __version__}
        health = {"status": "ok", "healthy": True, "version": API_LEVEL, "auth_mode": self._keys.mode, "server": server}
        if caller:
            health |= {"account_id": caller.account, "user_id": caller.user, "role": caller.role}
        return Answer(encode(health))

    def _ready(self, caller: Caller | None) -> Answer:
        supervisor = self._engine.supervisor
        usable, error = os.access(supervisor.store.hints_folder, os.R_OK | os.W_OK), supervisor.tally.last_error
        readiness = shapes.Readiness(
            status="ready" if usable else "not_ready",
            checks={"store": "ok" if usable else "unusable", "summariser": "failing" if error else "ok"},
            summariser=shapes.SummariserState(name=supervisor.summariser.name, last_error=error) if caller else None,
        )
        return Answer(encode(readiness.wire()), 200 if usable else 503)

    def _record(self, exchange: Exchange, seconds: float) -> None:
        route, status = exchange.route, exchange.status
        self._metrics.latency(route, status).observe(seconds)
        level = logging.ERROR if status >= 500 else logging.DEBUG if status < 400 or status == 404 else logging.INFO
        if logger.isEnabledFor(level):
            log(level, "request", route=route, status=status, error=exchange.error or None, seconds=round(seconds, 6))


def _replay(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def again() -> Message:
        return unread.pop() if unread else await receive()

    return again
