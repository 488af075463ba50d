"""`trash/`: sessions on their way out of the store, and into it. What nobody has locked there is a crash's leftover."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from turnkeep.core.store.files import locks
from turnkeep.core.store.files.disk import Machine, names_in


class Trash:
    def __init__(self, machine: Machine, folder: str) -> None:
        self._machine = machine
        self._disk = machine.disk
        self.folder = folder

    def throw_away(self, folder: str) -> None:
        """The rename is the moment of deletion, and needs no free space. The caller holds the folder's lock."""
        path = self._new_path()
        self._disk.rename(folder, path)
        self._disk.sync_dir(self.folder)
        self._disk.sync_dir(os.path.dirname(folder))
        self._disk.remove(path)
        self._disk.sync_dir(self.folder)

    @contextmanager
    def scratch(self) -> Iterator[str]:
        """A folder to build something in. Unless it is renamed away, it is removed."""
        path = self._new_path()
        with locks.hold_folder(self._machine, self.folder, wait=True):  # or it could be listed before it is locked
            self._disk.make_dir(path)
            lock = self._disk.open_dir(path)
            lock.try_lock()
        try:
            yield path
        finally:
            locks.release(lock)
            self._disk.remove(path)

    def empty(self, *, wait: bool = False) -> None:
        """Removes the leftovers. With `wait`, it also sees all that is under way here to its end."""
        if not wait and not names_in(self._disk, self.folder):
            return
        with locks.hold_folder(self._machine, self.folder, wait=wait) as locked:
            names = names_in(self._disk, self.folder) if locked else []
        self._disk.sync_dir(self.folder)  # or a power loss could bring a session back with half of its files
        gone_or_stray = suppress(FileNotFoundError, NotADirectoryError)
        for name in names:
            path = f"{self.folder}/{name}"
            with gone_or_stray, locks.hold_folder(self._machine, path, wait=wait) as abandoned:
                if abandoned:
                    self._disk.remove(path)
        self._disk.sync_dir(self.folder)

    def _new_path(self) -> str:
        return f"{self.folder}/{self._machine.clock.nonce()}"
