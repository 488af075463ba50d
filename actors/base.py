"""What the three actors share: taking turns, and failing without harm."""

import errno
import logging
import threading
import traceback
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pykka

from turnkeep.actors.mailbox import Mailbox
from turnkeep.core.errors import (
    AlreadyExists,
    Conflict,
    Damaged,
    DiskFull,
    InvalidArgument,
    NotFound,
    SessionNotFound,
    StorageError,
    TurnkeepError,
    Unavailable,
)
from turnkeep.core.store.layout import SessionKey, session_dir

if TYPE_CHECKING:
    from turnkeep.actors.supervisor import Supervisor

logger = logging.getLogger("turnkeep")
logger.addHandler(logging.NullHandler())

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
        return typed(error)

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
                raise typed(error) from error.__cause__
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
        return typed(error)


def typed(error: BaseException) -> TurnkeepError:
    """Logs where an unforeseen error came from, but not what it says, which could quote a message."""
    if isinstance(error, TurnkeepError):
        return error
    if isinstance(error, OSError):
        logger.warning("the disk failed: %s", error.strerror)
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return DiskFull("the disk is full; free some space and try again")
        return StorageError(f"the disk failed: {error.strerror or type(error).__name__}; try again")
    logger.error("%s in an actor\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return Unavailable(f"turnkeep met an unforeseen {type(error).__name__} and has reloaded the session; try again")
