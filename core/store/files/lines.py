"""Lines of JSON with a checksum, and how to read what a crash or a bad disk has left of them."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, TypeVar
from zlib import crc32

import msgspec
from msgspec import Struct

from turnkeep.core.archive.coverage import GapFields
from turnkeep.core.messages.message import Message
from turnkeep.core.pacing import paced
from turnkeep.core.values import decode, encode

T = TypeVar("T")

# JSON's whitespace, and never part of a line: inside one, it shows where a write did not land.
PADDING = b"\t"

_SUFFIX = b',"crc":"%08x"}'
_SUFFIX_BYTES = len(_SUFFIX % 0)
_FRAGMENT = re.compile(rb"[^\t\r\0]+|\0+")
_ENDING = re.compile(rb',"crc":"[0-9a-f]{8}"}')
# A sector that did not land leaves more than one byte, unless the write only began or ended in it.
_HOLE = re.compile(rb"[\t\0]{2}")
_BOM = b"\xef\xbb\xbf"
_MALFORMED = (ValueError, RecursionError, msgspec.MsgspecError)


def sealed(value: Any) -> bytes:
    """`value`, an object with at least one key, with the checksum of all before it as its last."""
    opening = encode(value)[:-1]
    return opening + _SUFFIX % crc32(opening)


def document(value: Any) -> bytes:
    return sealed(value) + b"\n"


def documents(values: Iterable[Any]) -> bytes:
    return b"\n".join([*map(sealed, paced(values)), b""])


def unsealed(line: bytes, kind: type[T]) -> T | None:
    opening = line[:-_SUFFIX_BYTES]
    try:
        return decode(opening + b"}", kind) if line[-_SUFFIX_BYTES:] == _SUFFIX % crc32(opening) else None
    except _MALFORMED:
        return None


def read_document(data: bytes, kind: type[T], *, checked: bool = True) -> T | None:
    """A marker that a person wrote has no checksum, so `checked=False` lets one pass."""
    data = data.removeprefix(_BOM).strip()
    if checked or b'"crc"' in data[-_SUFFIX_BYTES:]:
        return unsealed(data, kind)
    try:
        return msgspec.convert(json.loads(data or b"{}"), kind)
    except _MALFORMED:
        return None


class Scan(Struct):
    messages: list[Message] = []
    end: int = 0  # just past the last of `messages`
    last_batch: int = 0  # just past what comes before the last batch
    damage: list[tuple[int | None, int | None]] = []  # the seqs on each side of bytes that cannot be read
    unreadable: list[bytes] = []
    torn: bool = False  # an incomplete final batch was dropped

    @property
    def clean(self) -> bool:
        return not self.unreadable


def _fragments(data: bytes) -> Iterator[tuple[Message | None, int, int]]:
    """Each message, or run of other bytes, with its start and end."""
    offset = len(_BOM) if data.startswith(_BOM) else 0
    for line in paced(data[offset:].split(b"\n")):
        bare = line.rstrip()
        if message := unsealed(bare, Message):
            yield message, offset, offset + len(bare)
        else:
            for match in _FRAGMENT.finditer(bare):
                if not match[0].isspace():
                    yield from _salvaged(match[0], offset + match.start())
        offset += len(line) + 1


def _salvaged(run: bytes, offset: int) -> Iterator[tuple[Message | None, int, int]]:
    """A line is still whole if only the byte that ended it is damaged."""
    start = checked = len(run) - len(run.lstrip())
    checksum = 0
    for ending in _ENDING.finditer(run):
        checksum, checked = crc32(run[checked : ending.start()], checksum), ending.start()
        if ending[0] == _SUFFIX % checksum:
            yield unsealed(run[start : ending.end()], Message), offset + start, offset + ending.end()
            if run[ending.end() : ending.end() + 1].strip():
                yield None, offset + ending.end(), offset + ending.end() + 1
            start = checked = ending.end() + 1
            checksum = 0
    if run[start:].strip():
        yield None, offset + start, offset + len(run)


def scan(data: bytes, *, may_be_torn: bool) -> Scan:
    """Only a log's final batch can be torn. Anything else that is unreadable is damage, and what follows it is kept."""
    found = Scan()
    pending: list[tuple[Message | None, int, int]] = []  # all since the last whole batch
    first_seq = have = 0

    def keep(count: int, following: int | None = None) -> None:
        before = found.end
        for position, (message, start, end) in enumerate(pending[:count]):
            if message and (not found.messages or message.seq > found.messages[-1].seq):
                found.messages.append(message)
                found.last_batch, found.end = before, end
                continue
            found.unreadable.append(data[start:end])
            if message or not position or pending[position - 1][0]:
                after = next((later.seq for later, _, _ in pending[position + 1 : position + 64] if later), following)
                found.damage.append((found.messages[-1].seq if found.messages else None, after))
        del pending[:count]

    for fragment in _fragments(data):
        message = fragment[0]
        if message is None:
            pending.append(fragment)
            continue
        index, size = message.batch or (0, 1)
        if message.seq - index != first_seq:
            if have:
                keep(len(pending), message.seq)
            first_seq, have = message.seq - index, 0
        pending.append(fragment)
        have += 1
        if have == size:
            keep(len(pending))
            have = 0
    keep(_acknowledged(data, pending))
    if pending and may_be_torn and _looks_torn(data, pending):
        found.torn = True
        found.unreadable.append(data[pending[0][1] : pending[-1][2]])
    else:
        keep(len(pending))
    return found


def _acknowledged(data: bytes, tail: list[tuple[Message | None, int, int]]) -> int:
    """How much of `tail` is a batch with a line that is all there, but wrong. No torn write leaves such a line."""
    for position, (message, start, end) in enumerate(tail):
        begins = not start or data[start - 2 : start] == b"}\n"
        if not message and begins and _ENDING.fullmatch(data, max(start, end - _SUFFIX_BYTES), end):
            rest = takewhile(lambda later: later[0] and later[0].batch and later[0].batch[0], tail[position + 1 :])
            return position + 1 + len(list(rest))
    return 0


def _looks_torn(data: bytes, tail: list[tuple[Message | None, int, int]]) -> bool:
    """A torn write stops short or has holes. A tail that is all there, but wrong, was acknowledged and then damaged."""
    tail = tail.copy()
    while tail and not data[tail[-1][1]]:  # spare room that never landed says nothing of what came before it
        tail.pop()
    if not tail:
        return True
    last, start, end = tail[-1]
    began = len(data[: tail[0][1]].rstrip(b"\t\r\n "))
    if _HOLE.search(data, began, end) or data[began] in b"\t\0":
        return True
    if last:
        return bool(last.batch and last.batch[0] + 1 < last.batch[1]) and all(message for message, _, _ in tail)
    line = data[start:end]
    complete = len(line) > _SUFFIX_BYTES and sum(a != b for a, b in zip(line[-_SUFFIX_BYTES:], b',"crc":"')) <= 1  # noqa: B905
    return not complete and all(message for message, _, _ in tail[:-1])


def gaps_in(found: Scan, where: str, first_seq: int, last_seq: int | None = None) -> list[GapFields]:
    """One gap for each run of seqs that is missing from `first_seq` on, and one for damage that cost no message."""
    missing, expected = [], first_seq
    for message in found.messages:
        if message.seq > expected:
            missing.append((expected, message.seq - 1))
        expected = max(expected, message.seq + 1)
    if last_seq is not None and expected <= last_seq:
        missing.append((expected, last_seq))
    gaps: list[GapFields] = [(where, "messages are missing or unreadable", *span) for span in missing]
    if len(found.damage) > len(missing):
        gaps.append((where, "unreadable bytes were skipped", None, None))
    return gaps
