"""How users, sessions and archives are named, whatever store holds them."""

import re
from typing import NamedTuple

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.values import clean

MAX_NAME_CHARS = 1024


class UserKey(NamedTuple):
    """One user of one account. Nothing is shared between two of them."""

    account: str
    user: str

    def session(self, session_id: str) -> "SessionKey":
        return SessionKey(self.account, self.user, session_id)

    def checked(self) -> "UserKey":
        """This key, or InvalidArgument if a host has given a name that cannot be stored."""
        _check_name("account", self.account)
        _check_name("user", self.user)
        return self


class SessionKey(NamedTuple):
    """One session of one user."""

    account: str
    user: str
    id: str

    @property
    def owner(self) -> UserKey:
        return UserKey(self.account, self.user)

    @property
    def uri(self) -> str:
        return f"viking://user/{self.user}/sessions/{self.id}"

    def checked(self) -> "SessionKey":
        """This key, or InvalidArgument if a host has given a name that cannot be stored."""
        _check_name("account", self.account)
        _check_name("user", self.user)
        _check_name("session_id", self.id)
        return self


def _check_name(field: str, name: object) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_CHARS or clean(name) != name:
        raise InvalidArgument(f"{field}: expected a string of 1 to {MAX_NAME_CHARS} characters of valid Unicode")


def archive_id(number: int) -> str:
    """The name by which users know an archive. Inside, it goes by its number, which starts at 1."""
    return f"archive_{number:03}"


def archive_number(id: str) -> int | None:
    """The inverse of `archive_id`, or None for a name that it never gives."""
    match = re.fullmatch(r"archive_([0-9]{3,12})", id)
    if match is None or archive_id(int(match[1])) != id:
        return None
    return int(match[1])
