"""What the three actors share: taking turns, and failing without harm."""

import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pykka

from turnkeep.actors.failures import public_error
from turnkeep.actors.mailbox import Mailbox
from turnkeep.core.errors import (
    AlreadyExists,
    Conflict,
    Damaged,
    InvalidArgument,
    NotFound,
    SessionNotFound,
    TurnkeepError,
)
from turnkeep.core.keys import SessionKey
from turnkeep.core.store.files.layout import session_dir

if TYPE_CHECKING:
    from turnkeep.actors.supervisor import Supervisor


# These are raised before anything has changed.
_REFUSALS = (InvalidArgument, NotFound, AlreadyExists, Conflict, Damaged)


class Actor(pykka.ThreadingActor):
    """Handles one message at a time, under `turn`.

    Waking a thread twice costs half as much as an fsync. So a caller that finds the actor idle takes `turn` and runs
    the handler itself, and the actor's own thread serves whatever had to wait.

    It is never in pykka's registry, which belongs to the host.
    """

    use_daemon_thread = True
    actor_inbox: Mailbox

    def __init__(self) -> None:
        super().__init__()
        self.turn = threading.Lock()

    @staticmethod
    def _create_actor_inbox() -> Mailbox:
        return Mailbox()

    def start_thread(self) -> None:
        self._start_actor_loop()

    def handle(self, message: Any) -> Any:
        raise NotImplementedError

    def recover(self) -> None:
        """Drops all that an error may have left half changed. The next message rebuilds it from the disk."""

    def close(self) -> None:
        """Lets go of files and locks."""

    def explained(self, error: BaseException) -> TurnkeepError:
        return public_error(error)

    def try_turn(self) -> bool:
        return not self.actor_inbox.pending and self.turn.acquire(blocking=False)

    def run(self, message: Any) -> Any:
        """Needs `turn`. Raises only typed errors, and what is not an error at all, such as KeyboardInterrupt."""
        try:
            return self.handle(message)
        except _REFUSALS:
            raise
        except BaseException as error:
            self.recover()
            if isinstance(error, TurnkeepError) or not isinstance(error, Exception):
                raise
            raise self.explained(error) from error

    def on_receive(self, message: Any) -> Any:
        envelope = None
        try:
            with self.turn:
                envelope = self.actor_inbox.begin()
                return self.run(message) if envelope else None
        except BaseException as error:  # pykka would stop this actor, or even every actor in the process
            if envelope and envelope.reply_to:
                raise public_error(error) from error.__cause__
            return None
        finally:
            self.actor_inbox.done()

    def on_stop(self) -> None:
        with self.turn:
            self.close()


class ActorOfSession(Actor):
    def __init__(self, supervisor: "Supervisor", key: SessionKey) -> None:
        super().__init__()
        self.supervisor, self.key = supervisor, key
        self.folder = session_dir(supervisor.store.root, key)

    def explained(self, error: BaseException) -> TurnkeepError:
        with suppress(OSError):
            if isinstance(error, FileNotFoundError) and not self.supervisor.store.disk.stamp(self.folder):
                id = self.key.id
                return SessionNotFound(f"session {id!r:.200} was removed meanwhile", resource=id, type="session")
        return public_error(error)
