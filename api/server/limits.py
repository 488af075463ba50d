"""Bounds on what a request may hold, and on how many may wait."""

import asyncio
from array import array
from collections.abc import Callable, Hashable
from contextlib import suppress
from itertools import accumulate
from typing import TypeVar

from starlette.types import Message, Receive

from turnkeep.core.errors import InvalidArgument, Overloaded, TooLarge
from turnkeep.server.identity import Headers
from turnkeep.workers import Workers

R = TypeVar("R")

MAX_BODY_BYTES = 64 * 2**20
MAX_BODY_DEPTH = 128
MAX_BODY_VALUES = 2_000_000  # parsed, the three bytes of `{},` take seventy
MAX_HELD_BYTES = 2 * MAX_BODY_BYTES
MAX_REQUESTS = 1024
MAX_SESSION_REQUESTS = 256
SESSION_WORKERS = 8

_SMALL_BODY_BYTES = 64 * 2**10  # always let in, so that large uploads cannot keep out ordinary appends
_STALL_SECONDS = 30
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_LEVEL_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class JsonMeter:
    """Measures the depth of JSON and counts its values as it arrives, without parsing it.

    A loop over bytes would be too slow, so each step is one call on the whole chunk. Escaped quotes are dropped, and
    then all but quotes, brackets and commas. Split at the quotes, every other piece lies outside a string. There, each
    bracket becomes +1 or -1, and the running sum is the depth.
    """

    def __init__(self) -> None:
        self._depth = self._values = self._in_string = 0
        self._escape = b""

    def feed(self, chunk: bytes) -> None:
        text = (self._escape + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if text.endswith(b"\\") else b""
        pieces = text.translate(None, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        structure = b"".join(pieces[self._in_string :: 2])
        self._in_string = (self._in_string + len(pieces) - 1) % 2
        changes = structure.translate(_LEVEL_CHANGES, b",")
        if max(accumulate(array("b", changes), initial=self._depth)) > MAX_BODY_DEPTH:
            raise InvalidArgument(f"the body is nested deeper than {MAX_BODY_DEPTH} levels")
        closed = changes.count(b"\xff")
        self._depth += len(changes) - 2 * closed
        self._values += len(structure) - closed
        if self._values > MAX_BODY_VALUES:
            raise TooLarge(f"the body holds over {MAX_BODY_VALUES:,} JSON values; send it in smaller batches")


class Intake:
    """Counts the requests in progress, and the bytes of their bodies. It lives on the event loop."""

    def __init__(self) -> None:
        self.requests = self.held_bytes = 0

    async def admit(self, headers: Headers, receive: Receive) -> bytes:
        """Reads the body. Give it to `release` once the request is answered."""
        declared = int(headers.get(b"content-length", 0))
        self._check_room(declared, declared)
        body = await self._read(receive) if declared or b"transfer-encoding" in headers else b""
        self._check_room(0, 0)
        self.requests += 1
        self.held_bytes += len(body)
        return body

    def release(self, body: bytes) -> None:
        self.requests -= 1
        self.held_bytes -= len(body)

    async def _read(self, receive: Receive) -> bytes:
        event = await _next_event(receive)
        body: bytes = event.get("body", b"")
        if body and not event.get("more_body") and body.count(b"{") + body.count(b"[") <= MAX_BODY_DEPTH:
            return body
        chunks, size, meter = list[bytes](), 0, JsonMeter()
        try:
            while True:
                chunk = event.get("body", b"")
                self._check_room(size + len(chunk), len(chunk))
                meter.feed(chunk)
                chunks.append(chunk)
                size += len(chunk)
                self.held_bytes += len(chunk)
                if not event.get("more_body"):
                    return b"".join(chunks)
                event = await _next_event(receive)
        finally:
            self.held_bytes -= size

    def _check_room(self, body_bytes: int, more_bytes: int) -> None:
        if body_bytes > MAX_BODY_BYTES:
            raise TooLarge(f"the body is over the limit of {MAX_BODY_BYTES // 2**20} MiB; send it in smaller batches")
        if self.requests >= MAX_REQUESTS:
            raise Overloaded(f"{MAX_REQUESTS:,} requests are in progress; try again shortly")
        if body_bytes > _SMALL_BODY_BYTES and self.held_bytes + more_bytes > MAX_HELD_BYTES:
            raise Overloaded("too many large requests are in progress; try again shortly")


async def _next_event(receive: Receive) -> Message:
    with suppress(TimeoutError):
        async with asyncio.timeout(_STALL_SECONDS):
            event = await receive()
            if event["type"] == "http.request":
                return event
    raise InvalidArgument("the body stopped before its end, and nothing was done; send it again")


class Lanes:
    """Gives each session a few of the workers, so that one that is stuck cannot hold them all."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._lanes: dict[Hashable, _Lane] = {}

    async def run(self, name: Hashable, call: Callable[[], R]) -> R:
        if name not in self._lanes:
            self._lanes[name] = _Lane()
        lane = self._lanes[name]
        if lane.requests >= MAX_SESSION_REQUESTS:
            raise Overloaded(f"{MAX_SESSION_REQUESTS} requests are waiting ahead of this one; try again shortly")
        lane.requests += 1
        try:
            async with lane.free_workers:
                return await self._workers.run(call)
        finally:
            lane.requests -= 1
            if not lane.requests:
                del self._lanes[name]


class _Lane:
    def __init__(self) -> None:
        self.requests = 0
        self.free_workers = asyncio.Semaphore(SESSION_WORKERS)
