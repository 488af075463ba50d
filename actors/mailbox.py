"""The account of what is waiting for one actor.

pykka's own inbox is a plain queue. It delivers in order, and that is all that it is used for. A store needs four more
things of it, so each message travels as a `Letter`, which is also entered here:

- A bound. Past `limit`, a request is refused at once, and a reminder is dropped.
- Merging. A reminder that is already waiting is not sent again.
- Taking back. A caller that has waited too long can withdraw its letter, and then knows that nothing was done.
- Taking along. The actor can take the appends that wait behind the one in hand, and write them with one fsync.

A letter is *waiting* from `put` until exactly one of `begin`, `take_while`, `withdraw` and `close` removes it. Whoever
removed it decides its fate. pykka still delivers every letter, but `begin` then refuses one that is no longer waiting.

    put ──> waiting ──begin──> in hand ──done──> gone
               └── take_while, withdraw, close ──> gone

`pending` counts those that are waiting or in hand. While it is 0, a caller may do the actor's work on its own thread
without overtaking anybody.

`put` and `withdraw` run on the host's thread, where an interrupt can come between any two steps (see `actor`). So a
letter starts waiting by one last assignment, after it has been delivered. If `put` is cut short, `begin` refuses it.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from queue import Empty, SimpleQueue
from typing import Any

import pykka

from turnkeep.actors.messages import Reminder
from turnkeep.core import tracing
from turnkeep.core.errors import Closed, Overloaded
from turnkeep.core.requests import Ask


class Reply:
    """The answer to one letter. A pykka future would do, but an interrupt can leave its lock held."""

    def __init__(self) -> None:
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._bell: SimpleQueue[None] = SimpleQueue()

    def set(self, value: Any, error: BaseException | None) -> None:
        self._outcome = (value, error)
        self._bell.put(None)

    def get(self, timeout: float) -> Any:
        """Hands the answer over, once, so that the letter does not keep it. Raises its error, or pykka.Timeout."""
        if self._outcome is None:
            try:
                self._bell.get(timeout=timeout)
            except Empty:
                raise pykka.Timeout(f"{timeout} seconds") from None
        assert self._outcome
        value, error = self._outcome
        self._outcome = None
        if error is not None:
            raise error
        return value


@dataclass(eq=False, slots=True)
class Letter:
    """A message on its way, and where its answer goes if anybody waits for one."""

    message: Any
    reply: Reply | None = None
    trace: tracing.Trace = field(default_factory=tracing.current)  # the sender's

    def answer(self, value: Any) -> None:
        if self.reply:
            self.reply.set(value, None)

    def fail(self, error: BaseException) -> None:
        if self.reply:
            self.reply.set(None, error)


class Mailbox:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.closed = False
        self.in_hand: Letter | None = None  # from `begin` to `done`
        self._waiting: dict[Letter, None] = {}  # in order
        self._reminders: dict[Reminder, Letter] = {}  # those of them that are reminders
        self._lock = threading.Lock()
        self._bell = threading.Lock()  # `wait_for_letter` waits for it, and `put` releases it

    @property
    def pending(self) -> int:
        waiting = len(self._waiting)
        if self.in_hand is None:
            return waiting
        return waiting + 1

    def put(self, letter: Letter, deliver: Callable[[Letter], object] = lambda letter: None) -> None:
        """Has it delivered, unless it is merged or dropped. A request that is refused raises instead."""
        message = letter.message
        with self._lock:
            if self.closed:
                letter.fail(Closed("this runtime is closed"))
                return
            if isinstance(message, Reminder):
                if self._reminders.get(message) in self._waiting or len(self._reminders) >= self.limit:
                    return
                self._reminders[message] = letter
            elif isinstance(message, Ask) and self.pending - len(self._reminders) >= self.limit:
                raise Overloaded(f"{self.limit} requests are waiting for this session; try again shortly")
            deliver(letter)
            if self._bell.locked():
                self._bell.release()
            self._waiting[letter] = None

    def begin(self, letter: Letter) -> bool:
        """Whether it was still waiting. If so it is in hand, and `done` must follow."""
        with self._lock:
            if letter not in self._waiting:
                return False
            self.in_hand = letter  # first, since `pending` is read without the lock
            self._remove(letter)
            return True

    def done(self) -> None:
        self.in_hand = None

    def withdraw(self, letter: Letter) -> bool:
        """Whether it was still waiting. If so, it will now never be handled."""
        with self._lock:
            if letter not in self._waiting:
                return False
            self._remove(letter)
        letter.message = None  # pykka keeps the letter until the actor gets to it, which may be long
        return True

    def take_while(self, wanted: Callable[[Any], bool]) -> list[Letter]:
        """The oldest letters, as far as their messages are wanted. The caller answers them."""
        with self._lock:
            taken = list(takewhile(lambda letter: wanted(letter.message), self._waiting))
            for letter in taken:
                self._remove(letter)
        return taken

    def oldest(self) -> Letter | None:
        with self._lock:
            return next(iter(self._waiting), None)

    def wait_for_letter(self, seconds: float) -> bool:
        """Returns whether one has been delivered."""
        with self._lock:
            if self._waiting:
                return True
            self._bell.acquire(blocking=False)
        return self._bell.acquire(timeout=seconds)

    def close(self) -> None:
        """Refuses all that is waiting, and all that comes later."""
        with self._lock:
            self.closed = True
        for letter in self.take_while(lambda message: True):
            letter.fail(Closed("this runtime is closed"))

    def _remove(self, letter: Letter) -> None:
        del self._waiting[letter]
        if isinstance(letter.message, Reminder):
            del self._reminders[letter.message]
