"""Every error that turnkeep raises on purpose. `code` and `status` are what HTTP reports."""

from typing import Any, ClassVar


class TurnkeepError(Exception):
    """The base of every error that turnkeep raises on purpose."""

    code: ClassVar[str] = "INTERNAL"
    status: ClassVar[int] = 500
    retryable: ClassVar[bool] = False

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.message = message
        self.details = details


class InvalidArgument(TurnkeepError, ValueError):
    """The caller passed something that turnkeep cannot take. The message names it."""

    code = "INVALID_ARGUMENT"
    status = 400


class BudgetTooSmall(InvalidArgument):
    """No rendering is short enough. `minimum` is the least budget that works."""

    @property
    def minimum(self) -> int:
        return int(self.details["minimum"])


class Unauthenticated(TurnkeepError):
    """The request has no key, or one that the daemon does not know."""

    code = "UNAUTHENTICATED"
    status = 401


class PermissionDenied(TurnkeepError):
    """The caller may not do this."""

    code = "PERMISSION_DENIED"
    status = 403


class NotFound(TurnkeepError, LookupError):
    """The thing that was named does not exist."""

    code = "NOT_FOUND"
    status = 404


class SessionNotFound(NotFound):
    pass


class AlreadyExists(TurnkeepError):
    """The name is taken."""

    code = "ALREADY_EXISTS"
    status = 409


class Conflict(TurnkeepError):
    """The request contradicts what is stored."""

    code = "CONFLICT"
    status = 409


class TooLarge(InvalidArgument):
    """The input is over one of the stated limits."""

    code = "RESOURCE_EXHAUSTED"
    status = 413


class Overloaded(TurnkeepError):
    """Nothing was done. Try again shortly."""

    code = "RESOURCE_EXHAUSTED"
    status = 429
    retryable = True


class Stale(Overloaded):
    """A write was planned on a version of the session that is gone. Nothing was done, and its actor plans it again."""


class NotServed(Overloaded):
    """The store cannot be reached. Nothing was done. Try again shortly."""

    code = "UNAVAILABLE"
    status = 503


class Unavailable(TurnkeepError):
    """The operation was cut short, and may or may not have happened. An append with ids is safe to repeat."""

    code = "UNAVAILABLE"
    status = 503
    retryable = True


class StorageError(Unavailable):
    """The disk refused a read or a write."""


class DiskFull(StorageError):
    code = "RESOURCE_EXHAUSTED"
    status = 507


class ReadOnly(StorageError):
    """The store can be read but not written, as on a mounted backup."""

    code = "FAILED_PRECONDITION"
    status = 409
    retryable = False


class Timeout(Unavailable, TimeoutError):
    code = "DEADLINE_EXCEEDED"
    status = 504


class Closed(TurnkeepError):
    """The runtime was closed."""

    code = "UNAVAILABLE"
    status = 503


class Damaged(TurnkeepError):
    """Stored bytes are missing or fail their checksum."""

    code = "DATA_LOSS"


class UnsupportedFormat(TurnkeepError):
    """The store was written by a newer turnkeep."""

    code = "FAILED_PRECONDITION"


def no_session(id: str) -> SessionNotFound:
    return SessionNotFound(f"there is no session {id!r:.200}", resource=id, type="session")


def session_exists(id: str) -> AlreadyExists:
    return AlreadyExists(f"session {id!r:.200} exists", resource=id, type="session")


def not_in_session(kind: str, id: str) -> NotFound:
    """For a message, an archive or a branch."""
    return NotFound(f"this session has no {kind} {id!r:.100}", resource=id[:256], type=kind)


def unexpected_last(expected: str, last_id: str | None) -> Conflict:
    found = "the session has no messages" if last_id is None else f"the newest message is {last_id!r}"
    return Conflict(f"expect_last: expected {expected!r:.100}, but {found}", last_message_id=last_id)
