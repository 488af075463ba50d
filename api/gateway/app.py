"""The path of one request through the gateway, once the daemon has admitted it.

1. `fitting.ModelCall` finds its session, syncs it, and says what to send. That runs on a worker thread.
2. The provider is called. If it says "too long", the session learns from that, and a shorter request follows.
3. The answer is relayed as it comes, but for its last event, which waits until the reply is stored.

Any other request is only passed on, with `masks` over what was redacted from its messages. If the client hangs up,
whatever is under way is cancelled.
"""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import quote, unquote

from starlette.types import Receive, Scope, Send

from turnkeep.core.errors import InvalidArgument, NotFound, Timeout, TurnkeepError
from turnkeep.core.keys import UserKey
from turnkeep.core.values import decode, encode
from turnkeep.engine import Engine
from turnkeep.gateway.fitting import UNLIMITED, ModelCall, Shared
from turnkeep.gateway.names import Name, name_in
from turnkeep.gateway.prompt import Prompt
from turnkeep.gateway.protocols import PREFIX, PROTOCOLS, NoWebSocket, Protocol, family_of, vendor_of
from turnkeep.gateway.replies import MAX_ANSWER_BYTES, Reply, StreamReader, whole_reply
from turnkeep.gateway.settings import GatewaySettings
from turnkeep.gateway.upstream import HeaderList, Upstream, relayed_headers
from turnkeep.server.identity import CALLER, Headers
from turnkeep.server.limits import JsonMeter
from turnkeep.server.logs import log
from turnkeep.server.shares import Lanes

if TYPE_CHECKING:
    from aiohttp import ClientResponse

R = TypeVar("R")

_SHORTER_TRIES = 3
_STORE_SECONDS = 10  # how long a request that needs no fitting waits for the store
_REFUSED_FOR_SIZE = (400, 413, 422, 429, 500)  # the statuses with which providers are known to say "too long"


class Gateway:
    """An ASGI application for all under `/v1/`. It lives on the event loop."""

    def __init__(self, engine: Engine, lanes: Lanes, settings: GatewaySettings) -> None:
        self.shared = Shared.of(engine)
        self.lanes = lanes
        self.settings = settings
        self.upstream = Upstream()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = (await receive())["body"]
        relay = _Relay(self, scope, body, send)
        work = asyncio.create_task(relay.run())
        hang_up = asyncio.create_task(_hang_up(receive))
        try:
            await asyncio.wait((work, hang_up), return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            hang_up.cancel()
            work.cancel()
            if not work.done():
                await asyncio.wait((work,))
            await relay.end()

    async def close(self) -> None:
        await self.upstream.close()


class _Relay:
    """One request, and its answer."""

    def __init__(self, gateway: Gateway, scope: Scope, body: bytes, send: Send) -> None:
        self._gateway = gateway
        self._scope = scope
        self._body = body
        self._send = send
        self._headers: Headers = dict(scope["headers"])
        self._owner: UserKey = scope[CALLER].owner
        self._call: ModelCall | None = None  # None once the store needs to hear no more of it
        self._lane: object = self
        self._session_id: str | None = None

    async def run(self) -> None:
        method, path = self._scope["method"], self._scope["path"]
        root = self._gateway.settings.root(vendor_of(path, self._headers))
        if b"sec-websocket-key" in self._headers:
            raise NoWebSocket("the gateway takes no WebSocket; use HTTP")
        if {"..", "."} & set(unquote(path).replace("\\", "/").split("/")):
            raise NotFound("a path may not hold . or .. as a segment")
        rest = "/" + path.removeprefix(PREFIX)
        if self._scope["query_string"]:
            rest += "?" + self._scope["query_string"].decode("latin-1")
        protocol = PROTOCOLS.get(path) if method == "POST" else None
        family = family_of(path) if method == "POST" and self._body else None
        if (protocol or family) and self._headers.get(b"content-encoding", b"identity") != b"identity":
            raise InvalidArgument("the gateway reads no compressed body; turn compression off in the client")
        body = await self._prepare(protocol) if protocol else self._body
        if family and (self._call is None or self._call.is_unread):
            body = await self._masked(family)

        for tries_left in reversed(range(_SHORTER_TRIES + 1)):
            async with self._gateway.upstream.call(method, root, rest, self._scope["headers"], body) as answer:
                call = self._call
                if call and protocol and answer.status == 200:
                    await self._relay_reply(answer, protocol)
                    return
                if call is None or not tries_left or answer.status not in _REFUSED_FOR_SIZE:
                    await self.end()
                    await self._relay_unread(answer, b"")
                    return
                refusal = await _read_some(answer)
                shorter = await self._in_lane(partial(_shorter, call, answer.status, refusal))
                if shorter is None:
                    await self.end()
                    await self._relay_unread(answer, refusal)
                    return
                body = shorter

    async def end(self, reply: Reply | None = None) -> None:
        """Tells the store how the call ended, once."""
        call, self._call = self._call, None
        if call is None or call.session_id is None:
            return
        try:
            async with asyncio.timeout(_STORE_SECONDS):
                await self._in_lane(partial(call.store, reply))
        except (TimeoutError, TurnkeepError) as error:
            log(logging.WARNING, "a reply is relayed unstored", error=type(error).__name__)

    async def _prepare(self, protocol: Protocol) -> bytes:
        budget = _budget_in(self._headers) or self._gateway.settings.token_budget
        name = name_in(self._headers)
        if name:
            self._lane = name.session_id

        abandoned = threading.Event()

        def prepare() -> tuple[ModelCall | None, bytes | None]:
            call = fitted = None
            with suppress(RecursionError):
                prompt = _prompt_in(protocol, self._body)
                if prompt:
                    call = ModelCall(self._gateway.shared, self._owner, name, prompt, budget, abandoned)
                    fitted = call.prepare()
            if call is None or call.session_id is None:  # then no session has checked the messages
                JsonMeter().feed(self._body)
            return call, fitted

        preparing = asyncio.ensure_future(self._in_lane(prepare))
        try:
            await asyncio.wait((preparing,), timeout=_STORE_SECONDS)
            if not preparing.done():
                with suppress(TurnkeepError):  # one that needs fitting waits on
                    self._call = await asyncio.to_thread(self._call_without_store, protocol, name, budget)
                    return self._body
            self._call, fitted = await preparing
        finally:
            if not preparing.done():
                abandoned.set()
                preparing.cancel()
        self._session_id = self._call.session_id if self._call else None
        return fitted or self._body

    async def _masked(self, protocol: Protocol) -> bytes:
        """The body of a request that is only passed on."""
        masked = partial(self._gateway.shared.masks.passed_on, self._owner, name_in(self._headers), protocol)
        try:
            async with asyncio.timeout(_STORE_SECONDS):
                return await self._in_lane(partial(masked, self._body, look=True))
        except TimeoutError:
            return await asyncio.to_thread(masked, self._body, look=False)

    def _call_without_store(self, protocol: Protocol, name: Name | None, budget: int | None) -> ModelCall | None:
        """For a store that is slow to answer. Raises StoreDown if the request needs it."""
        prompt = _prompt_in(protocol, self._body)
        if prompt is None:
            return None
        call = ModelCall(self._gateway.shared, self._owner, name, prompt, budget, threading.Event())
        call.go_without_store(Timeout(f"it has not answered in {_STORE_SECONDS} seconds"))
        return call

    async def _relay_reply(self, answer: "ClientResponse", protocol: Protocol) -> None:
        if answer.content_type != "text/event-stream":
            data = await _read_some(answer)
            await self.end(whole_reply(protocol.format, data))
            await self._relay_unread(answer, data)
            return
        reader = StreamReader(protocol.format)
        await self._start(answer, [])
        async for chunk in answer.content.iter_any():
            last_event = reader.feed(chunk)
            if last_event is not None:
                await self._write(chunk[:last_event])
                await self.end(reader.reply())
            await self._write(chunk[last_event:])
        await self.end(reader.reply())  # some chat servers send no last event
        await self._send({"type": "http.response.body"})

    async def _relay_unread(self, answer: "ClientResponse", start: bytes) -> None:
        """`start` is what has been read of it already."""
        if start and answer.content.at_eof():
            await self._start(answer, [(b"content-length", b"%d" % len(start))])
            await self._send({"type": "http.response.body", "body": start})
            return
        await self._start(answer, [])
        await self._write(start)
        async for chunk in answer.content.iter_any():
            await self._write(chunk)
        await self._send({"type": "http.response.body"})

    async def _start(self, answer: "ClientResponse", own: HeaderList) -> None:
        if self._session_id:
            own = [*own, (b"x-turnkeep-session", quote(self._session_id, safe="/:@").encode())]
        await self._send(
            {"type": "http.response.start", "status": answer.status, "headers": relayed_headers(answer) + own}
        )

    async def _write(self, data: bytes) -> None:
        if data:
            await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def _in_lane(self, call: Callable[[], R]) -> R:
        return await self._gateway.lanes.run(self._owner, self._lane, call)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _prompt_in(protocol: Protocol, data: bytes) -> Prompt | None:
    """None for a request that holds no whole conversation. The provider may take it, or say what is wrong with it."""
    try:
        body = decode(data)
    except ValueError:
        raise InvalidArgument("the body is not JSON") from None
    if not isinstance(body, dict):
        raise InvalidArgument("the body is not a JSON object")
    JsonMeter().feed(encode(body | {protocol.messages_field: None}))
    if protocol.format == "responses" and (body.get("previous_response_id") or body.get("conversation")):
        return None
    try:
        return Prompt.of(protocol, body)
    except InvalidArgument:
        return None


def _budget_in(headers: Headers) -> int | None:
    given = headers.get(b"x-turnkeep-token-budget")
    if given is None:
        return None
    if not (given.isdigit() and len(given) < 12 and 0 < int(given) <= UNLIMITED):
        raise InvalidArgument(f"X-Turnkeep-Token-Budget: expected a whole number from 1 to {UNLIMITED}")
    return int(given)


def _shorter(call: ModelCall, status: int, refusal: bytes) -> bytes | None:
    """What to send after a refusal. None if nothing would fare better."""
    try:
        return call.prepare() if call.learn_from(status, refusal) else None
    except InvalidArgument:
        return None


async def _read_some(answer: "ClientResponse") -> bytes:
    """All of an answer, or the start of one that is too long to hold."""
    chunks = []
    size = 0
    async for chunk in answer.content.iter_any():
        chunks.append(chunk)
        size += len(chunk)
        if size > MAX_ANSWER_BYTES:
            break
    return b"".join(chunks)
