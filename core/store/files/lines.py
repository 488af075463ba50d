"""One record as a line of JSON that ends in its own checksum. Most files of the store are made of these."""

import json
from collections.abc import Iterable, Sequence
from typing import TypeVar
from zlib import crc32

import msgspec

from turnkeep.core.persistent import Persistent, from_fields, from_json, to_json

P = TypeVar("P", bound=Persistent)

CHECKSUM = b',"crc":"%08x"}'  # how a line ends: the CRC-32 of all before it, as the object's last key
CHECKSUM_BYTES = len(CHECKSUM % 0)
BOM = b"\xef\xbb\xbf"

_MALFORMED = (ValueError, RecursionError, msgspec.MsgspecError)


def to_line(record: Persistent) -> bytes:
    """Without a newline. The record has at least one field that is written."""
    opening = to_json(record)[:-1]
    return opening + CHECKSUM % crc32(opening)


def from_line(line: bytes, kind: type[P]) -> P | None:
    """None unless it is whole."""
    opening = line[:-CHECKSUM_BYTES]
    if line[-CHECKSUM_BYTES:] != CHECKSUM % crc32(opening):
        return None
    try:
        return from_json(opening + b"}", kind)
    except _MALFORMED:
        return None


def from_lines(lines: Sequence[bytes], kind: type[P]) -> list[P] | None:
    """Several at once, which is quicker. None if any is not whole, or needs the care that `from_line` takes."""
    openings = [line[:-CHECKSUM_BYTES] for line in lines]
    if [line[-CHECKSUM_BYTES:] for line in lines] != [CHECKSUM % checksum for checksum in map(crc32, openings)]:
        return None
    try:
        records: list[P] = msgspec.json.decode(b"[%b}]" % b"},".join(openings), type=list[kind])  # type: ignore[valid-type]
    except _MALFORMED:
        return None
    return records if len(records) == len(lines) else None


def document(record: Persistent) -> bytes:
    """A file of one record."""
    return to_line(record) + b"\n"


def documents(records: Iterable[Persistent]) -> bytes:
    """A file of one record to a line."""
    return b"\n".join([*map(to_line, records), b""])


def read_document(data: bytes | None, kind: type[P]) -> P | None:
    """The record in a file of one. None if the file is missing or damaged."""
    return from_line((data or b"").removeprefix(BOM).strip(), kind)


def has_checksum(data: bytes) -> bool:
    return b'"crc"' in data.rstrip()[-CHECKSUM_BYTES:]


def read_marker(data: bytes, kind: type[P]) -> P | None:
    """As `read_document`, for a file that a person may have written: it needs no checksum, and may be empty."""
    if has_checksum(data):
        return read_document(data, kind)
    try:
        return from_fields(json.loads(data.removeprefix(BOM).strip() or b"{}"), kind)
    except _MALFORMED:
        return None
