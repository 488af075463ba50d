"""A folder that no longer changes, sent to another machine a parcel at a time. Any parcel may be delivered twice."""

import hashlib
import os
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import closing
from typing import Annotated
from zlib import crc32

from pydantic import Field

from turnkeep.core.errors import Damaged
from turnkeep.core.policies import Count, Request
from turnkeep.core.store.files import index
from turnkeep.core.store.files.disk import Disk
from turnkeep.core.store.files.layout import LOCK
from turnkeep.core.values import encode

PARCEL_BYTES = 4 * 2**20
PARCEL_PIECES = 500

# One name of a path. It cannot be "." or "..".
Name = Annotated[str, Field(pattern=r"^\.*[^/\x00.][^/\x00]*$", max_length=255)]


class Position(Request):
    path: tuple[Name, ...] = ()
    offset: Count = 0


class Piece(Request):
    """Some of a file, in base64. Without `data` it is a folder."""

    path: Annotated[tuple[Name, ...], Field(min_length=1)]
    offset: Count = 0
    data: str | None = None
    crc: int = 0
    changed_at_ns: int = 0


class Parcel(Request):
    pieces: list[Piece]
    next: Position | None = None


def pack(disk: Disk, folder: str, start: Position) -> Parcel:
    pieces: list[Piece] = []
    room = PARCEL_BYTES
    for path, entry in _walk(folder, (), start.path):
        offset = start.offset if path == start.path else 0
        if len(pieces) == PARCEL_PIECES:
            return Parcel(pieces=pieces, next=Position(path=path))
        if entry.is_dir():
            pieces.append(Piece(path=path))
            continue
        with closing(disk.open(entry.path)) as file:
            data = file.read(offset, room)
        stat, text = entry.stat(), b64encode(data).decode()
        pieces.append(Piece(path=path, offset=offset, data=text, crc=crc32(data), changed_at_ns=stat.st_mtime_ns))
        room -= len(data)
        if offset + len(data) < stat.st_size:
            return Parcel(pieces=pieces, next=Position(path=path, offset=offset + len(data)))
    return Parcel(pieces=pieces)


def unpack(disk: Disk, folder: str, pieces: list[Piece]) -> None:
    """Durable when it returns."""
    parents = set()
    for piece in pieces:
        path = "/".join((folder, *piece.path))
        parents.add(os.path.dirname(path))
        if piece.data is None:
            if not disk.stamp(path):
                disk.make_dir(path)
            continue
        data = _bytes_of(piece)
        with closing(disk.open(path, create=True)) as file:
            if piece.offset and not file.read(piece.offset - 1, 1):
                raise Damaged("a parcel arrived before the one that it follows; run the move again")
            file.write(piece.offset, data)
            os.utime(path, ns=(piece.changed_at_ns,) * 2)  # a listing gives it as the session's last change
            file.sync()
    for parent in parents:
        disk.sync_dir(parent)


def inventory(folder: str) -> str:
    """A hash of every name and size. Each piece's own checksum vouches for the bytes."""
    digest = hashlib.sha256()
    for path, entry in _walk(folder, (), ()):
        digest.update(encode([path, None if entry.is_dir() else entry.stat().st_size]))
    return digest.hexdigest()


def _bytes_of(piece: Piece) -> bytes:
    try:
        if crc32(data := b64decode(piece.data or "")) == piece.crc:
            return data
    except ValueError:
        pass
    raise Damaged("a parcel was damaged on its way; run the move again")


def _walk(
    folder: str, inside: tuple[str, ...], start: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], os.DirEntry[str]]]:
    """In the order of their paths, from `start` on. A lock and a user's search index are made again where needed."""
    with os.scandir(folder) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    for entry in entries:
        path = (*inside, entry.name)
        derived = entry.name == LOCK or (len(path) == 3 and entry.name.startswith(index.FILE))
        if derived or path < start[: len(path)]:
            continue
        if path >= start:
            yield path, entry
        if entry.is_dir():
            yield from _walk(entry.path, path, start)
