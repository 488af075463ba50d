"""What the three actors share: handling one message at a time, and failing without harm.

A host's thread does some of the actors' work, and Ctrl-C, or any signal handler that raises, can end it there: as a
function starts, as a loop turns, or just after a call into C has returned. Code on that thread keeps four rules.

- It takes a lock by `with`, and only a lock that is written in C. Condition, Semaphore, Event and Queue take theirs
  inside a Python function, and an interrupt there leaves it held.
- Where `with` will not do, the taking and the note of it are one call into C, inside the `try`: see `try_occupy`.
- It trusts nothing that an interrupted operation has left in memory: see `run`.
- It clears the frames that were cut short. They may hold a file's lock, and a prompt keeps its last traceback.
"""

import threading
import traceback
from queue import SimpleQueue
from typing import Any

import pykka

from turnkeep.actors.failures import public_error
from turnkeep.actors.mailbox import Letter, Mailbox
from turnkeep.actors.messages import Stop
from turnkeep.core import tracing
from turnkeep.core.errors import AlreadyExists, Conflict, Damaged, InvalidArgument, NotFound, TurnkeepError

# These are raised before anything has changed.
_REFUSALS = (InvalidArgument, NotFound, AlreadyExists, Conflict, Damaged)


class Actor(pykka.ThreadingActor):
    """A pykka actor that holds `busy` while it handles a message.

    An actor never dies of an error. It drops all that it remembered, tells whoever asked, and goes on to the next
    message, for which it reads the store again.
    """

    use_daemon_thread = True

    def __init__(self, mailbox_limit: int) -> None:
        super().__init__()
        self.mailbox = Mailbox(mailbox_limit)
        self.busy = threading.Lock()
        self.actor_inbox = self.actor_ref.actor_inbox = SimpleQueue()
        self._is_sound = True  # no message has been left half handled

    def handle(self, message: Any) -> Any:
        """The actor's own work. What it returns is the answer."""
        raise NotImplementedError

    def recover(self) -> None:
        """Drops all that an error may have left half changed."""

    def close(self) -> None:
        """Lets go of all that it holds in the store."""

    def after_letter(self, letter: Letter) -> None:
        """Runs once the letter is answered, with `busy` released."""

    def try_occupy(self, held: list[bool]) -> None:
        """Takes `busy` if the actor has nothing in hand or waiting, and in the same step adds to the empty `held`.

        Call it inside a `try` whose `finally` releases `busy` if `held` is not empty.
        """
        if not self.mailbox.pending:
            held.extend(filter(None, map(self.busy.acquire, (False,))))

    def run(self, message: Any) -> Any:
        """Needs `busy`. Raises only turnkeep's errors, and what is no error at all, such as KeyboardInterrupt."""
        try:
            if not self._is_sound:  # a second interrupt cut the recovery short
                self.recover()
            self._is_sound = False
            answer = self.handle(message)
        except _REFUSALS:
            self._is_sound = True
            raise
        except BaseException as error:
            is_interrupt = not isinstance(error, Exception)
            if is_interrupt:
                traceback.clear_frames(error.__traceback__)
            self.recover()
            self._is_sound = True
            if is_interrupt or isinstance(error, TurnkeepError):
                raise
            raise public_error(error) from error
        self._is_sound = True
        return answer

    def serve(self, letter: Letter) -> None:
        """Handles a letter, unless it has left the mailbox in another way, and answers it."""
        answer = None
        failure = None
        with self.busy:
            if not self.mailbox.begin(letter):
                return
            try:
                if isinstance(letter.message, Stop):
                    self._stop_serving()
                else:
                    with tracing.within(letter.trace):
                        answer = self.run(letter.message)
            except BaseException as error:  # pykka would stop this actor, or even every actor in the process
                failure = error
            finally:
                self.mailbox.done()
        if failure is None:
            letter.answer(answer)
        elif letter.reply:
            letter.fail(public_error(failure))
        self.after_letter(letter)
        letter.message = None  # pykka keeps the last letter for as long as the actor is idle

    def on_receive(self, message: Letter) -> None:
        self.serve(message)

    def _stop_serving(self) -> None:
        self.mailbox.close()  # first, so that nothing is delivered to an actor that has stopped
        self.actor_stopped.set()
        self.close()
