"""What becomes of an error that nobody foresaw, and turnkeep's logger."""

import logging
import traceback

from turnkeep.core.errors import TurnkeepError, Unavailable

logger = logging.getLogger("turnkeep")
logger.addHandler(logging.NullHandler())


def public_error(error: BaseException) -> TurnkeepError:
    """What a host is told of `error`.

    For an unforeseen one it logs where that came from, but not what it says, which could quote a message.
    """
    if isinstance(error, TurnkeepError):
        return error
    logger.error("%s in an actor\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return Unavailable(f"turnkeep met an unforeseen {type(error).__name__} and has reloaded the session; try again")
