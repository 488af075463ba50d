"""What the three actors share: handling one message at a time, and failing without harm."""

import threading
from typing import Any

import pykka

from turnkeep.actors.failures import public_error
from turnkeep.actors.mailbox import Letter, Mailbox
from turnkeep.actors.messages import Stop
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

    def handle(self, message: Any) -> Any:
        """The actor's own work. What it returns is the answer."""
        raise NotImplementedError

    def recover(self) -> None:
        """Drops all that an error may have left half changed."""

    def close(self) -> None:
        """Lets go of all that it holds in the store."""

    def after_letter(self, letter: Letter) -> None:
        """Runs once the letter is answered, with `busy` released."""

    def try_occupy(self) -> bool:
        """Takes `busy` if the actor has nothing in hand or waiting. The caller releases it."""
        return not self.mailbox.pending and self.busy.acquire(blocking=False)

    def run(self, message: Any) -> Any:
        """Needs `busy`. Raises only turnkeep's errors, and what is no error at all, such as KeyboardInterrupt."""
        try:
            return self.handle(message)
        except _REFUSALS:
            raise
        except BaseException as error:
            self.recover()
            if isinstance(error, TurnkeepError) or not isinstance(error, Exception):
                raise
            raise public_error(error) from error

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

    def on_receive(self, message: Letter) -> None:
        self.serve(message)

    def _stop_serving(self) -> None:
        self.actor_stopped.set()
        self.mailbox.close()
        self.close()
