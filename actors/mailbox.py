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
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from pykka import ThreadingFuture

from turnkeep.actors.messages import Reminder
from turnkeep.core.errors import Closed, Overloaded
from turnkeep.core.requests import Ask


@dataclass(eq=False, slots=True)
class Letter:
    """A message on its way, and where its answer goes if anybody waits for one."""

    message: Any
    reply: ThreadingFuture[Any] | None = None

    def answer(self, value: Any) -> None:
        if self.reply:
            self.reply.set(value)

    def fail(self, error: BaseException) -> None:
        if self.reply:
            self.reply.set_exception((type(error), error, error.__traceback__))


class Mailbox:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.pending = 0
        self.closed = False
        self._waiting: dict[Letter, None] = {}  # in order
        self._reminders: set[Reminder] = set()  # those of them that are reminders
        self._arrival = threading.Condition(threading.Lock())

    def put(self, letter: Letter) -> bool:
        """Returns whether it is to be delivered. A request that is refused raises instead."""
        message = letter.message
        with self._arrival:
            if self.closed:
                letter.fail(Closed("this runtime is closed"))
                return False
            if isinstance(message, Reminder):
                if message in self._reminders or len(self._reminders) >= self.limit:
                    return False
                self._reminders.add(message)
            elif isinstance(message, Ask) and self.pending - len(self._reminders) >= self.limit:
                raise Overloaded(f"{self.limit} requests are waiting for this session; try again shortly")
            self._waiting[letter] = None
            self.pending += 1
            self._arrival.notify()
            return True

    def begin(self, letter: Letter) -> bool:
        """Whether it was still waiting. If so it is in hand, and `done` must follow."""
        with self._arrival:
            return self._remove(letter)

    def done(self) -> None:
        with self._arrival:
            self.pending -= 1

    def withdraw(self, letter: Letter) -> bool:
        """Whether it was still waiting. If so, it will now never be handled."""
        with self._arrival:
            if not self._remove(letter):
                return False
            self.pending -= 1
        letter.message = None  # pykka keeps the letter until the actor gets to it, which may be long
        return True

    def take_while(self, wanted: Callable[[Any], bool]) -> list[Letter]:
        """The oldest letters, as far as their messages are wanted. The caller answers them."""
        with self._arrival:
            taken = list(takewhile(lambda letter: wanted(letter.message), self._waiting))
            for letter in taken:
                self._remove(letter)
            self.pending -= len(taken)
        return taken

    def oldest(self) -> Letter | None:
        with self._arrival:
            return next(iter(self._waiting), None)

    def wait_for_letter(self, seconds: float) -> bool:
        with self._arrival:
            return self._arrival.wait_for(lambda: bool(self._waiting), seconds)

    def close(self) -> None:
        """Refuses all that is waiting, and all that comes later."""
        with self._arrival:
            self.closed = True
        for letter in self.take_while(lambda message: True):
            letter.fail(Closed("this runtime is closed"))

    def _remove(self, letter: Letter) -> bool:
        if letter not in self._waiting:
            return False
        del self._waiting[letter]
        if isinstance(letter.message, Reminder):
            self._reminders.discard(letter.message)
        return True
