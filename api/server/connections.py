"""The daemon's open connections: how many there may be, and how long each may keep it waiting.

A connection costs a descriptor before anybody has shown a key, and the store needs descriptors too. So there is a cap.
At the cap a new connection takes the place of the least useful one: first a *stranger*, which has never carried a
request with a valid key, and then one that is idle. One that is being served is never closed to make room.

No connection has a timer of its own. Each notes when it began to keep the daemon waiting, and `close_overdue` goes
through them all about once a second.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Hashable
from itertools import chain

MAX_CONNECTIONS = 4096
HEAD_SECONDS = 10  # for a request's line and headers, and for a new connection to begin one
TRANSFER_SECONDS = 120  # for a whole body to arrive, and for a reply that has been written to be read
# Longer than a route waits for a body, so that it can say why it gives up, and than uvicorn keeps an idle connection.
_QUIET_SECONDS = TRANSFER_SECONDS + HEAD_SECONDS


class Connection:
    """One socket, and the times by which its client must have sent and read what is under way."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.peer: Hashable = tuple(transport.get_extra_info("peername") or ())[:2]
        self.send_by = time.monotonic() + HEAD_SECONDS
        self.read_by = math.inf

    def head_began(self) -> None:
        self.send_by = min(self.send_by, time.monotonic() + HEAD_SECONDS)

    def head_ended(self) -> None:
        self.send_by = time.monotonic() + _QUIET_SECONDS

    def request_ended(self) -> None:
        """uvicorn closes an idle connection sooner, but not if the end of the body came after an early refusal."""
        self.send_by = time.monotonic() + _QUIET_SECONDS

    def stopped_reading(self) -> None:
        self.read_by = time.monotonic() + TRANSFER_SECONDS

    def resumed_reading(self) -> None:
        self.read_by = math.inf


class Connections:
    """It lives on the event loop. A peer is a client's address and port, as an ASGI scope has them."""

    def __init__(self, limit: int = MAX_CONNECTIONS) -> None:
        self._limit = limit
        self._strangers: dict[Hashable, Connection] = {}  # oldest first
        self._known: dict[Hashable, Connection] = {}  # least recently served first
        self._being_served: Counter[Hashable] = Counter()

    def __len__(self) -> int:
        return len(self._strangers) + len(self._known)

    def add(self, connection: Connection) -> None:
        """If every other connection is being served, it is the new one that is closed."""
        self._strangers[connection.peer] = connection
        if len(self) > self._limit:
            others = (
                other for other in chain(self._strangers.values(), self._known.values()) if other is not connection
            )
            self._close(next((other for other in others if other.peer not in self._being_served), connection))

    def remove(self, connection: Connection) -> None:
        for group in (self._strangers, self._known):
            if group.get(connection.peer) is connection:
                del group[connection.peer]

    def begin_serving(self, peer: Hashable) -> None:
        """For a request whose caller is known. `end_serving` must follow."""
        connection = self._strangers.pop(peer, None) or self._known.pop(peer, None)
        if connection:
            self._known[peer] = connection
        self._being_served[peer] += 1

    def end_serving(self, peer: Hashable) -> None:
        self._being_served[peer] -= 1
        if not self._being_served[peer]:
            del self._being_served[peer]
        if peer in self._known:
            self._known[peer].request_ended()

    def close_overdue(self, now: float) -> None:
        for connection in [*self._strangers.values(), *self._known.values()]:
            is_silent = now > connection.send_by and connection.peer not in self._being_served
            if is_silent or now > connection.read_by:
                self._close(connection)

    def _close(self, connection: Connection) -> None:
        self.remove(connection)
        connection.transport.abort()
