"""Reading a file of messages after a crash or a bad disk may have had its way with it.

Two different things leave bytes that cannot be read, and they call for opposite answers:

- A *torn write*: the process or the power failed during an append. That append was never acknowledged, so all of it is
  dropped, its readable lines too, since a batch is stored whole or not at all. Nothing is reported.
- *Damage*: bytes changed after they were acknowledged. The bad line is lost, and is reported as a gap. Every line
  around it is kept, its own batch's included.

Appends go to the end, and each is synced before the next begins. So only the last batch can be torn, and anything
unreadable before a later batch is damage. Each line of a batch carries its index and the batch's size, which shows
where batches begin and whether one is complete.

That leaves the *tail*, all after the last complete batch. A disk writes whole sectors, in any order. A sector that
did not land still holds what was there before: zeros, or the tabs with which the log keeps spare room. Neither ever
occurs in a line, as JSON escapes both. So a torn write either stops short or has holes, and this decides it:

    The tail                                                  Is
    has a line that is known to have been durable             kept, through the last such line
    has a line that begins and ends as one, but is wrong      damage, through the end of that line's batch
    has a hole of zeros or tabs                               torn
    is good lines, and the rest of their batch is absent      torn
    is good lines, then one that stops before its checksum    torn
    is anything else                                          damage

Damage can look like a torn write. The session then still reports what is missing, since it has noted its head.

Bytes that are dropped for either reason are returned in `unreadable`, and the session sets them aside before it writes.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple
from zlib import crc32

from msgspec import Struct

from turnkeep.core.archive.coverage import GapFields
from turnkeep.core.clock import Clock
from turnkeep.core.messages.message import Message
from turnkeep.core.store.files.lines import BOM, CHECKSUM, CHECKSUM_BYTES, from_line, from_lines
from turnkeep.core.store.gaps import missing_messages

# JSON's white space, and never part of a line: inside one, it shows where a write did not land.
PADDING = b"\t"

_RUN = re.compile(rb"[^\t\r\0]+|\0+")
_ENDING = re.compile(rb',"crc":"[0-9a-f]{8}"}')
_ENDING_START = b',"crc":"'
# A sector that did not land leaves more than one byte, unless the write only began or ended in it.
_HOLE = re.compile(rb"[\t\0]{2}")
_UNPACED = Clock()
_LINES_AT_ONCE = 100


class Scan(Struct):
    """What was found in a file of messages."""

    messages: list[Message] = []
    end: int = 0  # just past the last of `messages`
    last_batch: int = 0  # just past what comes before the last batch
    damaged_places: int = 0  # runs of bytes that were acknowledged and cannot be read
    unreadable: list[bytes] = []
    torn: bool = False  # an incomplete final batch was dropped

    @property
    def clean(self) -> bool:
        return not self.unreadable


class _Piece(NamedTuple):
    """A message, or a run of bytes that is none, and where it lies."""

    message: Message | None
    start: int
    end: int


def scan(data: bytes, *, may_be_torn: bool, head: int = 0, clock: Clock = _UNPACED) -> Scan:
    """Only the live log `may_be_torn`: every other file is synced before it gets its name.

    All through the seq `head` is known to have been durable.
    """
    intact = _intact(data, clock)
    if intact is not None:
        return intact

    found = Scan()
    tail: list[_Piece] = []  # all since the last complete batch
    batch_start = 0  # the seq at which the batch in `tail` began
    lines_seen = 0  # of that batch
    for piece in _pieces(data, clock):
        message = piece.message
        if message is None:
            tail.append(piece)
            continue
        index, size = message.batch or (0, 1)
        if message.seq - index != batch_start:
            if lines_seen:  # a later batch has begun, so the incomplete one before it was acknowledged
                _keep(found, data, tail)
                tail = []
            batch_start = message.seq - index
            lines_seen = 0
        tail.append(piece)
        lines_seen += 1
        if lines_seen == size:
            _keep(found, data, tail)
            tail = []
            lines_seen = 0

    durable = [count for count, piece in enumerate(tail, 1) if piece.message and piece.message.seq <= head]
    acknowledged = max([_acknowledged_part(data, tail), *durable])
    _keep(found, data, tail[:acknowledged])
    tail = tail[acknowledged:]
    if tail and may_be_torn and _looks_torn(data, tail):
        found.torn = True
        found.unreadable.append(data[tail[0].start : tail[-1].end])
    else:
        _keep(found, data, tail)
    return found


def gaps_in(found: Scan, where: str, first_seq: int, last_seq: int | None = None) -> list[GapFields]:
    """One gap for each run of seqs that is missing from `first_seq` on, and one for damage that cost no message."""
    gaps = missing_messages(found.messages, where, first_seq, last_seq)
    if found.damaged_places > len(gaps):
        gaps.append((where, "unreadable bytes were skipped", None, None))
    return gaps


def _intact(data: bytes, clock: Clock) -> Scan | None:
    """The usual case, at a third of the cost: nothing but good lines, in order and in whole batches. Otherwise None."""
    bare = data.rstrip()
    lines = bare.split(b"\n")
    messages: list[Message] = []
    for start in clock.paced(range(0, len(lines), _LINES_AT_ONCE)):
        some = from_lines(lines[start : start + _LINES_AT_ONCE], Message)
        if some is None:
            return None
        messages += some
    seq = index = size = 0  # of the line before
    for message, line in zip(messages, lines, strict=True):
        if message.seq <= seq:
            return None
        place = message.batch or (0, 1)
        if index + 1 < size:
            if place != (index + 1, size) or message.seq != seq + 1:
                return None
        elif place[0]:
            return None
        seq, (index, size) = message.seq, place
        message.__dict__["size"] = len(line)
    if index + 1 != size:
        return None
    last_batch = len(bare) - sum(map(len, lines[-size:])) - size
    return Scan(messages, end=len(bare), last_batch=max(last_batch, 0))


def _keep(found: Scan, data: bytes, pieces: list[_Piece]) -> None:
    """Takes these as acknowledged. A message that is out of order is damage, as other bytes are."""
    batch_began = found.end
    follows_a_message = True
    for message, start, end in pieces:
        if message and (not found.messages or message.seq > found.messages[-1].seq):
            found.messages.append(message)
            found.last_batch = batch_began
            found.end = end
        else:
            found.unreadable.append(data[start:end])
            if message or follows_a_message:
                found.damaged_places += 1
        follows_a_message = message is not None


def _pieces(data: bytes, clock: Clock) -> Iterator[_Piece]:
    offset = len(BOM) if data.startswith(BOM) else 0
    for line in clock.paced(data[offset:].split(b"\n")):
        bare = line.rstrip()
        message = from_line(bare, Message)
        if message:
            yield _Piece(message, offset, offset + len(bare))
        else:
            for run in _RUN.finditer(bare):
                if not run[0].isspace():
                    yield from _salvaged(run[0], offset + run.start())
        offset += len(line) + 1


def _salvaged(run: bytes, offset: int) -> Iterator[_Piece]:
    """Lines that have run together. Each is still whole if only the newline that ended it is damaged."""
    start = len(run) - len(run.lstrip())
    summed_to = start
    checksum = 0
    for ending in _ENDING.finditer(run):
        checksum = crc32(run[summed_to : ending.start()], checksum)
        summed_to = ending.start()
        if ending[0] != CHECKSUM % checksum:
            continue
        end = ending.end()
        yield _Piece(from_line(run[start:end], Message), offset + start, offset + end)
        if run[end : end + 1].strip():  # what was the newline
            yield _Piece(None, offset + end, offset + end + 1)
        start = summed_to = end + 1
        checksum = 0
    if run[start:].strip():
        yield _Piece(None, offset + start, offset + len(run))


def _acknowledged_part(data: bytes, tail: list[_Piece]) -> int:
    """How many pieces of `tail` are a batch with a line that is all there, but wrong. No torn write leaves one."""
    for position, (message, start, end) in enumerate(tail):
        begins_as_a_line = start == 0 or data[start - 2 : start] == b"}\n"
        ends_as_a_line = _ENDING.fullmatch(data, max(start, end - CHECKSUM_BYTES), end)
        if message is None and begins_as_a_line and ends_as_a_line:
            count = position + 1
            while count < len(tail) and _continues_a_batch(tail[count].message):
                count += 1
            return count
    return 0


def _continues_a_batch(message: Message | None) -> bool:
    return message is not None and message.batch is not None and message.batch[0] > 0


def _looks_torn(data: bytes, tail: list[_Piece]) -> bool:
    """The last four rows of the table above."""
    tail = tail.copy()
    while tail and data[tail[-1].start] == 0:  # spare room that never landed says nothing of what came before it
        tail.pop()
    if not tail:
        return True
    last = tail[-1]
    write_began = len(data[: tail[0].start].rstrip(b"\t\r\n "))
    if _HOLE.search(data, write_began, last.end) or data[write_began] in b"\t\0":
        return True
    if not all(piece.message for piece in tail[:-1]):
        return False
    if last.message:
        index, size = last.message.batch or (0, 1)
        return index + 1 < size
    return not _reaches_its_checksum(data[last.start : last.end])


def _reaches_its_checksum(line: bytes) -> bool:
    """One flipped bit in the checksum's key must not make a whole line pass for half of one."""
    if len(line) <= CHECKSUM_BYTES:
        return False
    pairs = zip(line[-CHECKSUM_BYTES:], _ENDING_START, strict=False)
    return len([found for found, expected in pairs if found != expected]) <= 1
