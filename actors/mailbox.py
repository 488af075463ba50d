"""A pykka inbox with a bound, that drops repeated reminders and lets a caller take a request back."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from pykka import Future
from pykka._envelope import Envelope

from turnkeep.actors.messages import Answered, Tick
from turnkeep.core.errors import Overloaded
from turnkeep.core.requests import Ask


class Mailbox:
    def __init__(self) -> None:
        self.limit = 256
        self.pending = 0  # queued, or taken and not yet `done`
        self.patience: Callable[[], float | None] = lambda: None  # how long `get` waits before it makes up a Tick
        self._queue: deque[Envelope[Any]] = deque()
        self._told: set[object] = set()
        self._in_hand: Envelope[Any] | None = None  # taken by the actor's thread, which may still be waiting its turn
        self._arrival = threading.Condition(threading.Lock())

    def put(self, envelope: Envelope[Any], /) -> None:
        message = envelope.message
        with self._arrival:
            if envelope.reply_to is None and not isinstance(message, Answered):
                if message in self._told:
                    return
                if len(self._told) >= self.limit:
                    return  # what is told is only ever a hint, and a sweep finds the same work
                self._told.add(message)
            elif isinstance(message, Ask) and self.pending - len(self._told) >= self.limit:
                raise Overloaded(f"{self.limit} requests are waiting for this session; try again shortly")
            self._queue.append(envelope)
            self.pending += 1
            self._arrival.notify()

    def get(self) -> Envelope[Any]:
        with self._arrival:
            if not self._arrival.wait_for(lambda: self._queue, self.patience()):
                self.pending += 1
                self._in_hand = Envelope(Tick())
                return self._in_hand
            envelope = self._in_hand = self._queue.popleft()
            if envelope.reply_to is None and not isinstance(envelope.message, Answered):
                self._told.discard(envelope.message)
            return envelope

    def begin(self) -> Envelope[Any] | None:
        """What `get` gave last, unless it has been withdrawn since. From now on it cannot be."""
        with self._arrival:
            envelope, self._in_hand = self._in_hand, None
            return envelope

    def done(self) -> None:
        with self._arrival:
            self.pending -= 1

    def empty(self) -> bool:
        return not self._queue

    def take_while(self, kind: type) -> list[Envelope[Any]]:
        """The caller answers these itself."""
        taken = []
        with self._arrival:
            while self._queue and isinstance(self._queue[0].message, kind):
                taken.append(self._queue.popleft())
            self.pending -= len(taken)
        return taken

    def withdraw(self, reply: Future[Any]) -> bool:
        """Whether the request was still waiting. If so, it will now never run."""
        with self._arrival:
            if self._in_hand and self._in_hand.reply_to is reply:
                self._in_hand = None
                return True
            for envelope in self._queue:
                if envelope.reply_to is reply:
                    self._queue.remove(envelope)
                    self.pending -= 1
                    return True
        return False
