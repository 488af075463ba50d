"""The live log: the one file of a session that is written in place.

An fsync that must also record a new file size costs half as much again. So a busy log keeps spare room, as tabs
before its final newline, and an append overwrites them. The file is valid JSON Lines at every moment:

    {...}\\n{...}\\n{...}\\t\\t\\t\\t\\t\\t\\t\\t\\n
                       ^ _end            ^ _size

Whoever appends next must write at `_end`. So the two bytes there, `_tail`, show whether anybody has.

A failed fsync is the hard case. Linux then marks the pages clean without having written them, so they can be read, and
no later fsync writes them. A process that sees its fsync fail says so in the session's lock, and the next writer copies
the whole log. But it may die before it can. A last batch that another process wrote, and did not note as the head, is
therefore *unproven*. It is written again before anything that depends on it is acknowledged.
"""

from collections.abc import Sequence
from contextlib import suppress

from turnkeep.core.messages.message import Message
from turnkeep.core.store.files.disk import File, Machine, replace_file
from turnkeep.core.store.files.lines import documents, to_line
from turnkeep.core.store.files.recovery import PADDING, Scan, scan

_MAX_SPARE_BYTES = 128 * 1024
_READ_BYTES = 1 << 20


class Log:
    """Every method needs the session's lock. It never calls stat, which would make the next fsync write the inode."""

    def __init__(self, machine: Machine, path: str) -> None:
        self._disk = machine.disk
        self._clock = machine.clock
        self._path = path
        self._file: File | None = None
        self._end = 0  # just past the last message
        self._size = 0
        self._appended = 0  # bytes, as a measure of how busy the log is
        self._tail = b""  # what follows the last message
        self._unproven = 0  # how many bytes before `_end` are a last batch that another process wrote

    def create(self) -> None:
        self._disk.open(self._path, create=True).close()

    def load(self, head: int) -> Scan | None:
        """None if the file is missing. All through the seq `head` is known to have been durable."""
        self.close()
        try:
            self._file = self._disk.open(self._path)
        except FileNotFoundError:
            return None
        self._end = self._unproven = 0
        return self._take(self._disk.read(self._path), head)

    def read_new(self, head: int) -> Scan | None:
        """What another process has appended, or None if none has."""
        assert self._file
        if self._file.read(self._end, 2) == self._tail:
            return None
        blocks: list[bytes] = []
        while not blocks or len(blocks[-1]) == _READ_BYTES:
            blocks.append(self._file.read(self._end + len(blocks) * _READ_BYTES, _READ_BYTES))
        if self._end and self._file.read(self._end - 1, 1) != b"}":  # somebody has cut the file short
            return Scan(unreadable=[b""])
        return self._take(b"".join(blocks), head)

    def append(self, messages: Sequence[Message]) -> None:
        assert self._file
        lines = b"\n".join(map(to_line, self._clock.paced(messages)))
        data = b"\n" + lines if self._end else lines
        start, end = self._end, self._end + len(data)
        if self._unproven:
            start -= self._unproven
            data = self._file.read(start, self._unproven) + data
        if end + 2 <= self._size and self._tail == PADDING * 2:
            self._file.write(start, data)
            tail = PADDING * 2 if end + 2 < self._size else PADDING + b"\n"
        else:
            spare = max(min(self._appended * 4, _MAX_SPARE_BYTES), self._size - end - 1)
            filler = PADDING * spare + b"\n"
            self._file.write(start, data + filler)
            self._size, tail = end + len(filler), filler[:2]
        self._file.sync()
        self._end, self._tail, self._unproven = end, tail, 0
        self._appended += min(len(lines), 4096)

    def confirm(self) -> None:
        """Writes an unproven last batch again, as an append does."""
        if self._unproven:
            assert self._file
            start = self._end - self._unproven
            self._file.write(start, self._file.read(start, self._unproven))
            self._file.sync()
            self._unproven = 0

    def undo(self) -> None:
        """Takes back a failed append, as far as the disk allows."""
        with suppress(OSError):
            self._cut()

    def rewrite(self, messages: Sequence[Message]) -> None:
        data = documents(self._clock.paced(messages))
        replace_file(self._disk, self._path, data)
        self.reopen(data)

    def reopen(self, data: bytes) -> None:
        """Goes on in the file that has just replaced the log, durably, and that holds `data`."""
        self.close()
        self._file = self._disk.open(self._path)
        self._end, self._size, self._tail = max(0, len(data) - 1), len(data), data[-1:]
        self._unproven = 0

    @property
    def has_spare_room(self) -> bool:
        return self._tail.startswith(PADDING)

    def trim(self) -> None:
        """Gives the spare room back."""
        if self.has_spare_room:
            self._cut()

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self._tail = None, b""

    def _cut(self) -> None:
        assert self._file
        tail = b"\n" if self._end else b""
        self._file.truncate(self._end + len(tail))
        self._tail = tail
        self._file.write(self._end, self._tail)
        self._size = self._end + len(self._tail)

    def _take(self, data: bytes, head: int) -> Scan:
        assert self._file
        found = scan(data, may_be_torn=True, head=head, clock=self._clock)
        if found.messages and found.messages[-1].seq > head:
            self._file.sync()  # its writer may have died before its own
            self._unproven = found.end - found.last_batch
        elif found.messages:
            self._unproven = 0
        self._size = self._end + len(data)
        self._end += found.end
        self._tail = data[found.end : found.end + 2]
        return found
