"""Finds the archive that holds a message id, without opening the others.

It is a sorted array of 64-bit entries, each the hash of an id above the number of its archive.
"""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator

from turnkeep.core.messages.message import Message

_NUMBER_BITS = 24


def entry(id: str, number: int) -> int:
    digest = hashlib.blake2b(id.encode(errors="replace"), digest_size=5).digest()
    return int.from_bytes(digest) << _NUMBER_BITS | number


def packed_entries(number: int, messages: Iterable[Message]) -> bytes:
    """Those of one archive."""
    return array("Q", sorted(entry(message.id, number) for message in messages)).tobytes()


class ArchivedIds:
    def __init__(self) -> None:
        self._entries = array("Q")

    def candidates(self, id: str) -> Iterator[int]:
        """The numbers of archives. Hashes collide, so the caller looks inside."""
        entries = self._entries
        if entries:
            low = entry(id, 0)
            position = bisect_left(entries, low)
            while position < len(entries) and entries[position] - low < 1 << _NUMBER_BITS:
                yield entries[position] - low
                position += 1

    def merge(self, entries: Iterable[int]) -> None:
        merged, start = array("Q"), 0
        for one in sorted(entries):
            stop = bisect_left(self._entries, one, start)
            merged.extend(self._entries[start:stop])
            merged.append(one)
            start = stop
        merged.extend(self._entries[start:])
        self._entries = merged

    def merge_packed(self, packed: Iterable[bytes]) -> None:
        self.merge(array("Q", b"".join(packed)))
