"""To the doctor, a file that cannot be read is a finding, and no reason to stop."""

from collections.abc import Callable, Iterable

from turnkeep.core.errors import StorageError
from turnkeep.core.store.troubles import Trouble


def or_unreadable(where: str, look: Callable[[], Iterable[Trouble]]) -> list[Trouble]:
    try:
        return list(look())
    except (OSError, StorageError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if not isinstance(cause, OSError):
            raise
        return [Trouble(cause.filename or where, f"It cannot be read: {cause.strerror}.", "Check it, and the disk.")]
