"""Bounds on what a request may hold, and on how many may be in progress."""

import asyncio
import time
from array import array
from contextlib import suppress
from itertools import accumulate

from starlette.types import Message, Receive

from turnkeep.core.errors import InvalidArgument, Overloaded, TooLarge
from turnkeep.core.keys import UserKey
from turnkeep.server.connections import TRANSFER_SECONDS
from turnkeep.server.identity import Headers
from turnkeep.server.shares import Allowance

MAX_BODY_BYTES = 64 * 2**20
MAX_BODY_DEPTH = 128
MAX_BODY_VALUES = 2_000_000  # parsed, the three bytes of `{},` take seventy
MAX_HELD_BYTES = 4 * MAX_BODY_BYTES  # these two are allowances: one user may have half
MAX_REQUESTS = 2048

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
    """Counts each user's requests in progress, and the bytes of their bodies. It lives on the event loop.

    Each of the daemon's request `processes` has an equal part of the limits, but always room for the largest body.
    """

    def __init__(self, processes: int = 1) -> None:
        self.requests = Allowance(MAX_REQUESTS // processes)
        self.body_bytes = Allowance(max(MAX_HELD_BYTES // processes, 2 * MAX_BODY_BYTES))

    async def admit(self, user: UserKey, headers: Headers, receive: Receive, *, meters: bool = True) -> bytes:
        """Reads the body, and `meters` its JSON. Give it to `release` once the request is answered."""
        declared = int(headers.get(b"content-length", 0))
        self._check_room(user, declared, declared)
        if not self.requests.has_room(user, 1):
            raise Overloaded("too many of this user's requests are in progress; try again shortly")
        self.requests.take(user, 1)
        if not declared and b"transfer-encoding" not in headers:
            return b""
        try:
            return await self._read(user, receive, meters)
        except BaseException:
            self.requests.give_back(user, 1)
            raise

    def release(self, user: UserKey, body: bytes) -> None:
        self.requests.give_back(user, 1)
        self.body_bytes.give_back(user, len(body))

    async def _read(self, user: UserKey, receive: Receive, meters: bool) -> bytes:
        """What it returns is counted against the user."""
        deadline = time.monotonic() + TRANSFER_SECONDS
        event = await _next_event(receive, deadline)
        body: bytes = event.get("body", b"")
        if body and not event.get("more_body") and body.count(b"{") + body.count(b"[") <= MAX_BODY_DEPTH:
            self.body_bytes.take(user, len(body))
            return body
        chunks: list[bytes] = []
        size = 0
        meter = JsonMeter()
        try:
            while True:
                chunk = event.get("body", b"")
                self._check_room(user, size + len(chunk), len(chunk))
                if meters:
                    meter.feed(chunk)
                chunks.append(chunk)
                size += len(chunk)
                self.body_bytes.take(user, len(chunk))
                if not event.get("more_body"):
                    return b"".join(chunks)
                event = await _next_event(receive, deadline)
        except BaseException:
            self.body_bytes.give_back(user, size)
            raise

    def _check_room(self, user: UserKey, body_bytes: int, more_bytes: int) -> None:
        if body_bytes > MAX_BODY_BYTES:
            raise TooLarge(f"the body is over the limit of {MAX_BODY_BYTES // 2**20} MiB; send it in smaller batches")
        if body_bytes > _SMALL_BODY_BYTES and not self.body_bytes.has_room(user, more_bytes):
            raise Overloaded("too many large requests are in progress; try again shortly")


async def _next_event(receive: Receive, deadline: float) -> Message:
    with suppress(TimeoutError):
        async with asyncio.timeout(min(_STALL_SECONDS, deadline - time.monotonic())):
            event = await receive()
            if event["type"] == "http.request":
                return event
    raise InvalidArgument("the body stopped before its end or came too slowly, and nothing was done; send it again")
