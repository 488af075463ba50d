"""Who is calling: the keys, the three auth modes, and what keeps web pages away from a daemon that has no key."""

import hashlib
import ipaddress
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal, NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from pydantic import Field, ValidationError

from turnkeep.core.errors import InvalidArgument, PermissionDenied, Unauthenticated
from turnkeep.core.keys import MAX_NAME_CHARS, SessionKey, UserKey
from turnkeep.core.policies import Request
from turnkeep.core.values import spell
from turnkeep.runtime import DEFAULT

Headers = Mapping[bytes, bytes]
AuthMode = Literal["dev", "api_key", "trusted"]
Role = Literal["root", "admin", "user"]
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARS)]

CALLER = "turnkeep.caller"  # where the ASGI scope holds it

_PROVIDER_KEY_HEADERS = (b"authorization", b"x-api-key", b"api-key")
_JOINED_KEYS = re.compile(rb"(?P<scheme>(?i:bearer) +)?turnkeep:(?P<ours>[^:]*):?(?P<theirs>.*)")

_SHAPE = 'A keys file is JSON of the form {"keys": [{"key": "...", "user": "ada"}]}'


class Caller(NamedTuple):
    account: str
    user: str
    role: Role

    @property
    def owner(self) -> UserKey:
        return UserKey(self.account, self.user)

    def key(self, session_id: str) -> SessionKey:
        return SessionKey(self.account, self.user, session_id).checked()

    def administers(self, account: str) -> bool:
        return self.role == "root" or (self.role == "admin" and self.account == account)


class KeyEntry(Request):
    key: str
    user: Name
    account: Name = DEFAULT
    role: Literal["admin", "user"] = "user"


class _KeysFile(Request):
    keys: list[KeyEntry]


class Keys:
    """Holds only digests, so the time that a look-up takes says nothing about a key."""

    def __init__(self, root_key: str | None = None, keys_file: Path | None = None) -> None:
        self.mode: AuthMode = "dev" if root_key is None else "trusted"
        self._root_key = root_key
        self._file = keys_file
        self._last_read: bytes | None = b""  # None: it could not be read
        entries: list[KeyEntry] = []
        if keys_file is not None:
            self.mode = "api_key"
            self._last_read = _read(keys_file)
            entries = _entries(keys_file, self._last_read)
            if not entries:
                raise InvalidArgument(f"{keys_file}: keys: name at least 1. {_SHAPE}")
        self.holders = self._holders(entries)

    def reload(self) -> bool:
        """Takes up a change of the keys file, and returns whether there was one. It blocks.

        A file that is wrong raises InvalidArgument, once, and leaves the keys as they were: it may be half written.
        """
        if self._file is None:
            return False
        before = self._last_read
        self._last_read = None
        try:
            self._last_read = _read(self._file)
        except InvalidArgument:
            if before is None:
                return False
            raise
        if self._last_read == before:
            return False
        self.holders = self._holders(_entries(self._file, self._last_read))
        return True

    def caller(self, headers: Headers) -> Caller | None:
        """None if a key is needed and none was sent."""
        if self.mode == "dev":
            refuse_web_pages(headers)
        else:
            key = key_in(headers)
            if not key:
                return None
            digest = hashlib.sha256(key).digest()
            holders = self.holders  # another thread may put new ones in their place
            if digest not in holders:
                raise Unauthenticated("this daemon does not know that key")
            holder = holders[digest]
            if holder is not None:
                _refuse_other_names(headers, holder)
                return holder
        return Caller(_claimed(headers, b"account"), _claimed(headers, b"user"), "root")

    def gateway_caller(self, headers: Headers) -> Caller:
        """The same for a request whose usual headers hold a provider's key."""
        key = headers.get(b"x-turnkeep-key") or _joined_key_in(headers)
        caller = self.caller({**headers, b"authorization": b"", b"x-api-key": key})
        if caller is None:
            raise Unauthenticated(
                "this daemon needs a key of its own: send it as X-Turnkeep-Key, "
                "or set the program's API key to turnkeep:DAEMON_KEY:PROVIDER_KEY"
            )
        return caller

    def _holders(self, entries: Sequence[KeyEntry]) -> dict[bytes, Caller | None]:
        """Who holds each key, by its digest. None is root, who may act as anybody."""
        given: list[tuple[str, str, Caller | None]] = []
        if self._root_key is not None:
            given.append(("TURNKEEP_API_KEY", self._root_key, None))
        for index, entry in enumerate(entries):
            given.append((f"{self._file}: keys[{index}].key", entry.key, Caller(entry.account, entry.user, entry.role)))
        holders: dict[bytes, Caller | None] = {}
        for where, key, holder in given:
            key = key.strip()
            if not (key and key.isascii() and key.isprintable()):
                raise InvalidArgument(f"{where}: a key is one or more printable ASCII characters")
            digest = hashlib.sha256(key.encode()).digest()
            if digest in holders:
                raise InvalidArgument(f"{where}: this key is given twice; each needs one holder")
            holders[digest] = holder
        return holders


def _read(keys_file: Path) -> bytes:
    try:
        return keys_file.read_bytes()
    except OSError as error:
        raise InvalidArgument(f"{keys_file}: cannot read the keys file: {error.strerror}") from None


def _entries(keys_file: Path, data: bytes) -> list[KeyEntry]:
    try:
        return _KeysFile.model_validate(json.loads(data)).keys
    except ValidationError as error:
        first = error.errors()[0]  # the name of an unknown field may be a key
        where = spell(first["loc"][:-1] if first["type"] == "extra_forbidden" else first["loc"])
        cause = first["msg"] if where == spell(()) else f"{where}: {first['msg']}"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise InvalidArgument(f"{keys_file}: {cause}. {_SHAPE}")


def _refuse_other_names(headers: Headers, holder: Caller) -> None:
    account = _named(headers, b"account") or holder.account
    user = _named(headers, b"user") or holder.user
    if (account, user) != (holder.account, holder.user):
        raise PermissionDenied(f"this key belongs to user {holder.user!r}, and cannot act as another")


def key_in(headers: Headers) -> bytes:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return (headers.get(b"x-api-key") or (token if scheme.lower() == b"bearer" else b"")).strip()


def _joined_key_in(headers: Headers) -> bytes:
    """The daemon's part of `turnkeep:DAEMON_KEY:PROVIDER_KEY`, for a program that can set a key but no header.

    A key in the base URL would serve too, but proxies and clients write URLs in their logs.
    """
    for name in _PROVIDER_KEY_HEADERS:
        joined = _JOINED_KEYS.fullmatch(headers.get(name, b""))
        if joined:
            return unquote_to_bytes(joined["ours"])
    return b""


def without_daemon_key(headers: Iterable[tuple[bytes, bytes]]) -> Iterator[tuple[bytes, bytes]]:
    """The same headers, with only the provider's part of a joined key. One that has no such part is left out."""
    for name, value in headers:
        joined = _JOINED_KEYS.fullmatch(value)
        if not joined:
            yield name, value
        elif joined["theirs"]:
            yield name, (joined["scheme"] or b"") + joined["theirs"]


def refuse_web_pages(headers: Headers) -> None:
    """A browser lets any page send requests to loopback, and lets it read the replies if it rebinds its own name."""
    host = headers.get(b"host", b"")
    if not _names_loopback(host):
        raise PermissionDenied("with no key, the Host header must name loopback; set TURNKEEP_API_KEY to use another")
    foreign = headers.get(b"sec-fetch-site", b"none") not in (b"none", b"same-origin")
    if foreign or headers.get(b"origin") not in (None, b"http://" + host):
        raise PermissionDenied("with no key, another site's pages may not use this daemon")


def follows_a_link(headers: Headers) -> bool:
    """Whether a browser is opening this on loopback as a page of its own, which the linking site cannot read."""
    is_page = headers.get(b"sec-fetch-mode") == b"navigate" and headers.get(b"sec-fetch-dest") == b"document"
    return is_page and _names_loopback(headers.get(b"host", b""))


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
    """An empty header is refused: it is what a client sends that has failed to learn its user's name."""
    value = headers.get(b"x-openviking-" + field)
    return _named(headers, field) or (DEFAULT if value is None else _name(value, field))


def _name(value: bytes, field: bytes) -> str:
    try:
        name = value.decode()
    except UnicodeDecodeError:
        name = ""
    if not 0 < len(name) <= MAX_NAME_CHARS:
        raise InvalidArgument(f"{field.decode()}: expected a header of 1 to {MAX_NAME_CHARS} characters in UTF-8")
    return name
