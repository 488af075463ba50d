"""Errors."""

import errno
import logging
import traceback

from turnkeep.core.errors import DiskFull, StorageError, TurnkeepError, Unavailable

logger = logging.getLogger("turnkeep")
logger.addHandler(logging.NullHandler())


def public_error(error: BaseException) -> TurnkeepError:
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
