"""Finds a session's messages by id or by archive, and remembers the last archive that it opened."""

from collections.abc import Callable, Hashable

from turnkeep.core.messages.message import Message
from turnkeep.core.messages.turns import Timeline
from turnkeep.core.store.files.archives import Archives
from turnkeep.core.store.files.disk import Disk
from turnkeep.core.store.files.ids import IdIndex
from turnkeep.core.store.records import Contents


class Lookup:
    """Good until the session is loaded again. `report` is told of the gaps in what is opened."""

    def __init__(self, disk: Disk, folder: str, archives: Archives, report: Callable[..., None]) -> None:
        self._disk, self._folder, self._archives, self._report = disk, folder, archives, report
        self._opened: tuple[Hashable, Contents] | None = None
        self._opened_ids: tuple[Contents, dict[str, Message]] | None = None
        self._index: IdIndex | None = None
        self._live: Timeline | None = None
        self._live_ids: dict[str, Message] = {}
        self._live_count = 0

    def contents(self, number: int, *, reasoning: bool = False, as_of: int = 0) -> Contents:
        """Reasoning goes once an archive is covered, so it is only remembered while `as_of` stays the same."""
        wanted = (number, as_of if reasoning else None)
        if self._opened is None or self._opened[0] != wanted:
            self._opened = (wanted, self._archives.contents(number, reasoning=reasoning))
            self._report(*self._opened[1].gaps)
        return self._opened[1]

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
            if self._opened_ids is None or self._opened_ids[0] is not contents:
                self._opened_ids = (contents, {message.id: message for message in contents.messages})
            if id in self._opened_ids[1]:
                return self._opened_ids[1][id]
        return None

    def index(self, archives: int) -> IdIndex:
        if self._index is None:
            self._index = IdIndex(self._disk, self._folder, archives, lambda number: self.contents(number).messages)
        return self._index
