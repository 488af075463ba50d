"""`ids.bin`, which holds a session's ArchivedIds.

It is derived: if it is missing or damaged it is made again. The newest few archives are not in it yet, and are read
instead.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from zlib import crc32

from turnkeep.core.messages.message import Message
from turnkeep.core.store.files.disk import Disk, read_optional, replace_file
from turnkeep.core.store.ids import ArchivedIds, entry

FILE = "ids.bin"

_HEADER = struct.Struct("<II")  # the checksum of what follows it, and the last archive in the file
_MAX_LOOSE_IDS = 1024
_MAX_LOOSE_ARCHIVES = 32


class IdIndex(ArchivedIds):
    """`read` gives the messages of an archive that the file does not cover yet."""

    def __init__(self, disk: Disk, folder: str, count: int, read: Callable[[int], Iterable[Message]]) -> None:
        self._disk, self._path = disk, f"{folder}/{FILE}"
        super().__init__()
        self._loose: dict[str, int] = {}
        self._saved = 0
        data = read_optional(disk, self._path) or b""
        if len(data) >= _HEADER.size:
            checksum, saved = _HEADER.unpack_from(data)
            if checksum == crc32(memoryview(data)[4:]) and saved <= count:
                self._entries.frombytes(memoryview(data)[_HEADER.size :])
                self._saved = saved
        self._count = self._saved
        for number in range(self._saved + 1, count + 1):
            self.add(number, read(number))

    def add(self, number: int, messages: Iterable[Message]) -> None:
        self._loose.update((message.id, number) for message in messages)
        self._count = number

    def candidates(self, id: str) -> Iterator[int]:
        if id in self._loose:
            yield self._loose[id]
        yield from super().candidates(id)

    @property
    def is_due(self) -> bool:
        """Whether enough has been added that it should be saved."""
        return len(self._loose) >= _MAX_LOOSE_IDS or self._count - self._saved >= _MAX_LOOSE_ARCHIVES

    def save(self) -> None:
        self.merge(entry(id, number) for id, number in self._loose.items())
        self._loose = {}
        checked = _HEADER.pack(0, self._count)[4:] + self._entries.tobytes()
        replace_file(self._disk, self._path, crc32(checked).to_bytes(4, "little") + checked)
        self._saved = self._count
