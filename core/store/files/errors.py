"""Where an OSError becomes one of turnkeep's own. None gets past the store's interface."""

import errno
import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from turnkeep.core.errors import DiskFull, ReadOnly, SessionNotFound, StorageError, TurnkeepError
from turnkeep.core.keys import SessionKey
from turnkeep.core.store.files.disk import Disk

P = ParamSpec("P")
R = TypeVar("R")

_logger = logging.getLogger("turnkeep")


class OfSession(Protocol):
    """Something that works in one session's folder."""

    disk: Disk
    key: SessionKey
    folder: str


S = TypeVar("S", bound=OfSession)


def read_only_error() -> ReadOnly:
    return ReadOnly("the store is read-only, so nothing was changed; to write, copy it to a disk that you can write to")


def storage_error(error: OSError) -> StorageError:
    if error.errno == errno.EROFS:
        return read_only_error()
    _logger.warning("the disk failed: %s", error.strerror)
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFull("the disk is full; free some space and try again")
    return StorageError(f"the disk failed: {error.strerror or type(error).__name__}; try again")


def session_error(session: OfSession, error: OSError) -> TurnkeepError:
    """An erasure moves a session's folder away without waiting for its users. That is no failure of the disk."""
    if isinstance(error, FileNotFoundError):
        with suppress(OSError):
            if not session.disk.stamp(session.folder):
                id = session.key.id
                return SessionNotFound(f"session {id!r:.200} was removed meanwhile", resource=id, type="session")
    return storage_error(error)


@contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except TurnkeepError:  # Timeout is an OSError too
        raise
    except OSError as error:
        raise storage_error(error) from error


@contextmanager
def session_errors(session: OfSession) -> Iterator[None]:
    try:
        yield
    except TurnkeepError:
        raise
    except OSError as error:
        raise session_error(session, error) from error


def reports_disk_errors(function: Callable[P, R]) -> Callable[P, R]:
    """`disk_errors` around a whole function, at a tenth of the cost."""

    @functools.wraps(function)
    def reporting(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except TurnkeepError:
            raise
        except OSError as error:
            raise storage_error(error) from error

    return reporting


def reports_session_errors(method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """`session_errors` around a whole method."""

    @functools.wraps(method)
    def reporting(session: S, /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return method(session, *args, **kwargs)
        except TurnkeepError:
            raise
        except OSError as error:
            raise session_error(session, error) from error

    return reporting
