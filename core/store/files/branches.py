"""A session's `branches/`: the list of its branches, and the shelf of messages that only they have.

These must change in one step with the live log. So each new file is first written beside its old one, under a name
that ends in `.next`, and one rename decides for them all:

    1. Write `messages.jsonl.next`, the new log.   While it is there, the other `.next` files are void.
    2. Write the `.next` files of `branches/`.
    3. Rename the new log into place.              From here on they count, in place of the old ones.
    4. Rename them into place.

A reader applies that rule and writes nothing. A writer first *settles* what a crash has left, by the same rule.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from turnkeep.core.messages.message import Message
from turnkeep.core.persistent import Persistent
from turnkeep.core.store.files.disk import Machine, ensure_dir, names_in, read_optional, write_file
from turnkeep.core.store.files.layout import LOG
from turnkeep.core.store.files.lines import BOM, documents, from_line
from turnkeep.core.store.records import Branch

P = TypeVar("P", bound=Persistent)

FOLDER = "branches"
LIST = "branches.jsonl"

_NEXT = ".next"
_SERIALS_PER_FILE = 64  # a change rewrites only the files of the shelf that it touches


class BranchFiles:
    """Every method needs the session's lock."""

    def __init__(self, machine: Machine, session_folder: str) -> None:
        self._disk = machine.disk
        self._clock = machine.clock
        self._session_folder = session_folder
        self._next_log = f"{session_folder}/{LOG}{_NEXT}"
        self.folder = f"{session_folder}/{FOLDER}"
        self.unreadable: dict[str, list[bytes]] = {}  # the damaged lines of each file that has been read

    def branches(self) -> list[Branch]:
        return self._read(LIST, Branch)

    def shelved(self, serials: Iterable[int]) -> list[Message]:
        wanted = set(serials)
        names = sorted({_file_of(serial) for serial in wanted})
        return [message for name in names for message in self._read(name, Message) if message.serial in wanted]

    def changed_files(
        self, branches: Sequence[Branch], shelve: Iterable[Message], unshelve: Iterable[int]
    ) -> dict[str, bytes]:
        """The new contents of each file that this change touches."""
        added: dict[str, list[Message]] = defaultdict(list)
        gone = set(unshelve)
        for message in shelve:
            added[_file_of(message.serial)].append(message)
            gone.add(message.serial)
        files = {LIST: documents(branches)}
        for name in sorted({_file_of(serial) for serial in gone}):
            kept = [message for message in self._read(name, Message) if message.serial not in gone]
            files[name] = documents(self._clock.paced([*kept, *added[name]]))
        return files

    def create(self, branches: Sequence[Branch], shelf: Iterable[Message]) -> None:
        """For a session that is being built, which nobody can see yet."""
        self._disk.make_dir(self.folder)
        for name, data in self.changed_files(branches, shelf, ()).items():
            write_file(self._disk, f"{self.folder}/{name}", data)
        self._disk.sync_dir(self.folder)

    def replace_with_log(self, files: dict[str, bytes], log: bytes) -> None:
        """The four steps above."""
        disk = self._disk
        ensure_dir(disk, self.folder)
        self.settle()
        write_file(disk, self._next_log, log)
        disk.sync_dir(self._session_folder)
        for name, data in files.items():
            write_file(disk, f"{self.folder}/{name}{_NEXT}", data)
        disk.sync_dir(self.folder)
        disk.rename(self._next_log, f"{self._session_folder}/{LOG}")
        self.settle()
        for name, data in files.items():
            if not data:
                disk.remove(f"{self.folder}/{name}")

    def is_settled(self) -> bool:
        return not self._staged() and not self._disk.stamp(self._next_log)

    def settle(self) -> None:
        """Undoes a change that had not come to its third step, or finishes one that had."""
        disk = self._disk
        if not disk.stamp(self.folder):
            return
        disk.sync_dir(self._session_folder)  # whoever renamed the log may have died before syncing that
        is_void = disk.stamp(self._next_log) is not None
        for path in self._staged():
            if is_void:
                disk.remove(path)
            else:
                disk.rename(path, path.removesuffix(_NEXT))
        disk.sync_dir(self.folder)
        if is_void:
            disk.remove(self._next_log)
            disk.sync_dir(self._session_folder)

    def _staged(self) -> list[str]:
        return [f"{self.folder}/{name}" for name in names_in(self._disk, self.folder) if name.endswith(_NEXT)]

    def _read(self, name: str, kind: type[P]) -> list[P]:
        path = f"{self.folder}/{name}"
        data = read_optional(self._disk, path + _NEXT)
        if data is None or self._disk.stamp(self._next_log):
            data = read_optional(self._disk, path) or b""
        records = []
        unreadable = []
        for line in self._clock.paced(data.removeprefix(BOM).splitlines()):
            record = from_line(line.strip(), kind)
            if record:
                records.append(record)
            elif line.strip():
                unreadable.append(line)
        if unreadable:
            self.unreadable[name] = unreadable
        return records


def _file_of(serial: int) -> str:
    return f"shelf_{serial // _SERIALS_PER_FILE:04}.jsonl"
