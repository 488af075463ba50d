"""Who is calling: the keys, the three auth modes, and what keeps web pages away from a daemon that has no key."""

import hashlib
import ipaddress
import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self
from urllib.parse import unquote_to_bytes, urlsplit

from pydantic import Field, ValidationError

from turnkeep.core.errors import InvalidArgument, PermissionDenied, Unauthenticated
from turnkeep.core.keys import MAX_NAME_CHARS, SessionKey
from turnkeep.core.policies import Request
from turnkeep.core.values import spell
from turnkeep.runtime import DEFAULT

Headers = Mapping[bytes, bytes]
AuthMode = Literal["dev", "api_key", "trusted"]
Role = Literal["root", "admin", "user"]
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARS)]

CALLER = "turnkeep.caller"  # where the ASGI scope holds it


class Caller(NamedTuple):
    account: str
    user: str
    role: Role

    def key(self, session_id: str) -> SessionKey:
        return SessionKey(self.account, self.user, session_id).checked()

    def administers(self, account: str) -> bool:
        return self.role == "root" or (self.role == "admin" and self.account == account)


class UserKey(Request):
    key: str
    user: Name
    account: Name = DEFAULT
    role: Literal["admin", "user"] = "user"


class _KeysFile(Request):
    keys: Annotated[list[UserKey], Field(min_length=1)]


class Keys:
    """Holds only digests, so the time that a look-up takes says nothing about a key."""

    def __init__(self, root_key: str | None = None, user_keys: Sequence[UserKey] = ()) -> None:
        self.mode: AuthMode = "api_key" if user_keys else "dev" if root_key is None else "trusted"
        self.holders: dict[bytes, Caller | None] = {}  # None: root, who may act as anybody
        if root_key is not None:
            self._add("TURNKEEP_API_KEY", root_key, None)
        for index, entry in enumerate(user_keys):
            self._add(f"keys[{index}].key", entry.key, Caller(entry.account, entry.user, entry.role))

    @classmethod
    def of(cls, root_key: str | None, keys_file: Path | None) -> Self:
        if keys_file is None:
            return cls(root_key)
        try:
            return cls(root_key, _KeysFile.model_validate(json.loads(keys_file.read_bytes())).keys)
        except OSError as error:
            raise InvalidArgument(f"{keys_file}: cannot read the keys file: {error.strerror}") from None
        except ValidationError as error:
            first = error.errors()[0]  # the name of an unknown field may be a key
            where = spell(first["loc"][:-1] if first["type"] == "extra_forbidden" else first["loc"])
            cause = first["msg"] if where == spell(()) else f"{where}: {first['msg']}"
        except (ValueError, RecursionError) as error:
            cause = str(error)
        shape = '{"keys": [{"key": "...", "user": "ada"}]}'
        raise InvalidArgument(f"{keys_file}: {cause}. A keys file is JSON of the form {shape}")

    def caller(self, headers: Headers) -> Caller | None:
        """None if a key is needed and none was sent."""
        if self.mode == "dev":
            refuse_web_pages(headers)
        else:
            key = key_in(headers)
            if not key:
                return None
            digest = hashlib.sha256(key).digest()
            if digest not in self.holders:
                raise Unauthenticated("this daemon does not know that key")
            holder = self.holders[digest]
            if holder is not None:
                _refuse_other_names(headers, holder)
                return holder
        return Caller(_claimed(headers, b"account"), _claimed(headers, b"user"), "root")

    def _add(self, where: str, key: str, holder: Caller | None) -> None:
        key = key.strip()
        if not (key and key.isascii() and key.isprintable()):
            raise InvalidArgument(f"{where}: a key is one or more printable ASCII characters")
        digest = hashlib.sha256(key.encode()).digest()
        if digest in self.holders:
            raise InvalidArgument(f"{where}: this key is given twice; each needs one holder")
        self.holders[digest] = holder


def _refuse_other_names(headers: Headers, holder: Caller) -> None:
    account = _named(headers, b"account") or holder.account
    user = _named(headers, b"user") or holder.user
    if (account, user) != (holder.account, holder.user):
        raise PermissionDenied(f"this key belongs to user {holder.user!r}, and cannot act as another")


def key_in(headers: Headers) -> bytes:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return (headers.get(b"x-api-key") or (token if scheme.lower() == b"bearer" else b"")).strip()


def refuse_web_pages(headers: Headers) -> None:
    """A browser lets any page send requests to loopback, and lets it read the replies if it rebinds its own name."""
    host = headers.get(b"host", b"")
    if not _names_loopback(host):
        raise PermissionDenied("with no key, the Host header must name loopback; set TURNKEEP_API_KEY to use another")
    foreign = headers.get(b"sec-fetch-site", b"none") not in (b"none", b"same-origin")
    if foreign or headers.get(b"origin") not in (None, b"http://" + host):
        raise PermissionDenied("with no key, another site's pages may not use this daemon")


@lru_cache(maxsize=16)
def _names_loopback(host: bytes) -> bool:
    try:
        name = urlsplit(f"//{host.decode()}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _named(headers: Headers, field: bytes) -> str | None:
    """turnkeep's own headers are percent-encoded, since a header cannot carry every name."""
    value = headers.get(b"x-turnkeep-" + field)
    return None if value is None else _name(unquote_to_bytes(value), field)


def _claimed(headers: Headers, field: bytes) -> str:
    value = headers.get(b"x-openviking-" + field)
    return _named(headers, field) or (_name(value, field) if value else DEFAULT)


def _name(value: bytes, field: bytes) -> str:
    try:
        name = value.decode()
    except UnicodeDecodeError:
        name = ""
    if not 0 < len(name) <= MAX_NAME_CHARS:
        raise InvalidArgument(f"{field.decode()}: expected a header of 1 to {MAX_NAME_CHARS} characters in UTF-8")
    return name
