"""Another program's folders, only ever read. What is not taken from them is listed, and no link is followed."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.results import Reply
from turnkeep.core.values import Json

# After a crash, the next message may follow half a line or a run of zero bytes.
_RESTART = re.compile(rb'\0+|(?=\{"id": ?"[^"]{1,256}", ?"role":)')


class LeftBehind(Reply):
    path: str
    reason: str


class Line(NamedTuple):
    where: str
    value: Any


class Folder:
    def __init__(self, path: str, where: str, left: list[LeftBehind]) -> None:
        self.where, self.left = where, left
        with _reading(path), os.scandir(path) as found:
            self._entries = {entry.name: entry for entry in sorted(found, key=lambda entry: entry.name)}
        self._taken: set[str] = set()

    def path(self, name: str) -> str:
        """From the top of the source, as the report gives it."""
        return _shown(os.path.join(self.where, name))

    def leave(self, name: str, reason: str) -> None:
        self._taken.add(name)
        self.left.append(LeftBehind(path=self.path(name), reason=reason))

    def leave_rest(self, reason: str, derived: tuple[str, ...] = ()) -> None:
        for name, entry in self._entries.items():
            if entry.is_symlink():
                self.leave(name, "a symbolic link, which is not followed")
            elif name not in self._taken and name not in derived:
                self.leave(name, reason)

    def folder_names(self) -> list[str]:
        return [name for name, entry in self._entries.items() if entry.is_dir(follow_symlinks=False)]

    def folder(self, name: str, left: list[LeftBehind] | None = None) -> "Folder | None":
        entry = self._entries.get(name)
        if entry is None or not entry.is_dir(follow_symlinks=False):
            return None
        self._taken.add(name)
        return Folder(entry.path, self.path(name), self.left if left is None else left)

    def read(self, name: str) -> bytes | None:
        entry = self._entries.get(name)
        if entry is None or not entry.is_file(follow_symlinks=False):
            return None
        self._taken.add(name)
        with _reading(entry.path), open(os.open(entry.path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
            return file.read()

    def object(self, name: str) -> Json | None:
        """An empty file gives an empty object."""
        data = self.read(name)
        if data is None:
            return None
        if not _has_content(data):
            return {}
        value = _parsed(data)
        if isinstance(value, dict):
            return value
        self.leave(name, "not a JSON object")
        return None

    def lines(self, name: str) -> Iterator[Line]:
        """`value` is None for bytes that are not JSON."""
        for number, line in enumerate((self.read(name) or b"").split(b"\n"), 1):
            where = f"{self.path(name)}:{number}"
            value = _parsed(line)
            if value is not None:
                yield Line(where, value)
            else:
                yield from (Line(where, _parsed(piece)) for piece in _RESTART.split(line) if _has_content(piece))


@contextmanager
def _reading(path: str) -> Iterator[None]:
    """A file that cannot be read now is not damaged, so nothing is imported without it."""
    try:
        yield
    except OSError as error:
        raise InvalidArgument(f"cannot read {_shown(path)}: {error.strerror}") from None


def _shown(path: str) -> str:
    return os.fsencode(path).decode(errors="replace")


def _has_content(data: bytes) -> bool:
    return bool(data.removeprefix(b"\xef\xbb\xbf").strip())


def _parsed(data: bytes) -> Any:
    try:
        return json.loads(data, parse_constant=str)
    except (ValueError, RecursionError):
        return None
