"""Finds a session's messages by id or by archive, and remembers the last archive that it opened."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Generic, TypeVar

from turnkeep.core.messages.message import Message
from turnkeep.core.messages.turns import Timeline
from turnkeep.core.store.ids import ArchivedIds
from turnkeep.core.store.interface import ArchiveReader
from turnkeep.core.store.records import Contents

Ids = TypeVar("Ids", bound=ArchivedIds)

_LARGE_BYTES = 256 * 1024


class Lookup(Generic[Ids]):
    """Good until the session is loaded again.

    `read_ids` gives the ids in so many archives, when they are first needed. `report` is told of the gaps in what is
    opened.
    """

    # A large archive is remembered by only one session of the process: the last to open one.
    _last_with_large: ClassVar[weakref.ref["Lookup[Any]"] | None] = None

    def __init__(self, archives: ArchiveReader, read_ids: Callable[[int], Ids], report: Callable[..., None]) -> None:
        self._archives, self._read_ids, self._report = archives, read_ids, report
        self._opened: tuple[Hashable, Contents] | None = None
        self._opened_ids: tuple[Contents, dict[str, Message]] | None = None
        self._index: Ids | None = None
        self._live: Timeline | None = None
        self._live_ids: dict[str, Message] = {}
        self._live_count = 0

    def contents(self, number: int, *, reasoning: bool = False, as_of: int = 0) -> Contents:
        """Reasoning goes once an archive is covered, so it is only remembered while `as_of` stays the same."""
        wanted = (number, as_of if reasoning else None)
        opened = self._opened  # another session's thread may clear it
        if opened and opened[0] == wanted:
            return opened[1]
        self._forget_archive()
        contents = self._archives.contents(number, reasoning=reasoning)
        if sum(message.size for message in (*contents.carried, *contents.messages)) > _LARGE_BYTES:
            other = Lookup._last_with_large and Lookup._last_with_large()
            if other:
                other._forget_archive()
            Lookup._last_with_large = weakref.ref(self)
        self._opened = (wanted, contents)
        self._report(*contents.gaps)
        return contents

    def _forget_archive(self) -> None:
        self._opened = self._opened_ids = None

    def find(self, id: str, live: Timeline, archives: int) -> Message | None:
        if live is not self._live:
            self._live, self._live_ids, self._live_count = live, {}, 0
        if self._live_count < len(live.messages):
            self._live_ids.update((message.id, message) for message in live.messages[self._live_count :])
            self._live_count = len(live.messages)
        if id in self._live_ids or not archives:
            return self._live_ids.get(id)
        for number in self.index(archives).candidates(id):
            contents = self.contents(number)
            ids = self._opened_ids
            if ids is None or ids[0] is not contents:
                ids = self._opened_ids = (contents, {message.id: message for message in contents.messages})
            if id in ids[1]:
                return ids[1][id]
        return None

    def forget_live(self) -> None:
        """The live log has been replaced, and its old messages are not to be kept in memory."""
        self._live, self._live_ids, self._live_count = None, {}, 0

    def index(self, archives: int) -> Ids:
        if self._index is None:
            self._index = self._read_ids(archives)
        return self._index
