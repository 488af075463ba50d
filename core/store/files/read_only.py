"""Disks for looking only: one for the doctor, and one for a store that cannot be written, such as a mounted backup."""

import errno
import os
from typing import Any, NoReturn

from turnkeep.core.store.files.disk import File, LocalDisk, LocalFile
from turnkeep.core.store.files.layout import FORMAT, HINTS, LOCK


def is_read_only(store_folder: str) -> bool:
    """Whether there is a store that this process can read but not write, by its mount or by its permissions."""
    if not os.access(f"{store_folder}/{FORMAT}", os.R_OK):
        return False
    return not os.access(store_folder, os.W_OK) and not os.access(f"{store_folder}/{HINTS}", os.W_OK)


class _Absent:
    """Reads as empty."""

    def read(self, offset: int, size: int) -> bytes:
        return b""

    def write(self, offset: int, data: bytes) -> None:
        pass

    def truncate(self, size: int) -> None:
        pass

    def try_lock(self) -> bool:
        return True

    def is_at(self, path: str) -> bool:
        return True

    def close(self) -> None:
        pass

    sync = unlock = close


class LookingDisk(LocalDisk):
    """Makes nothing. Opening a session would make its lock file and its history/ if they were missing."""

    def open(self, path: str, *, create: bool = False) -> File:
        return _Absent() if create and not self.stamp(path) else super().open(path)

    def make_dir(self, path: str) -> None:
        pass

    def sync_dir(self, path: str) -> None:
        pass


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise OSError(errno.EROFS, os.strerror(errno.EROFS))


class _ReadOnlyFile(LocalFile):
    """It can still be locked, so a writer that reaches the same files by another mount is waited for."""

    write = truncate = _refuse

    def sync(self) -> None:
        pass


class ReadOnlyDisk(LocalDisk):
    """Refuses every change in the same way, whatever the reason is that the store cannot be written."""

    rename = remove = make_dir = _refuse

    def open(self, path: str, *, create: bool = False) -> File:
        if create and not self.stamp(path):
            if os.path.basename(path) != LOCK:
                _refuse()
            if self.stamp(os.path.dirname(path)):
                return _Absent()
        return _ReadOnlyFile(path, os.O_RDONLY)

    def sync_dir(self, path: str) -> None:
        pass
