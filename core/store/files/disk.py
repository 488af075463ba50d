"""The folder store's one way to the disk. The chaos kit puts a disk in its place that fails, and loses power."""

import errno
import fcntl
import os
import shutil
import sys
from collections.abc import Hashable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Protocol

from turnkeep.core import forks
from turnkeep.core.clock import Clock


class File(Protocol):
    """An open file, or a directory that is open to be locked. Every method may raise OSError."""

    def read(self, offset: int, size: int) -> bytes: ...
    def write(self, offset: int, data: bytes) -> None: ...
    def truncate(self, size: int) -> None: ...
    def sync(self) -> None: ...
    def try_lock(self) -> bool: ...
    def unlock(self) -> None: ...
    def is_at(self, path: str) -> bool: ...
    def close(self) -> None: ...


class Disk(Protocol):
    """Nothing is durable before `File.sync`, and no name is before `sync_dir`. Every method may raise OSError."""

    def open(self, path: str, *, create: bool = False) -> File: ...
    def open_dir(self, path: str) -> File: ...
    def read(self, path: str) -> bytes: ...
    def names(self, path: str) -> list[str]: ...
    def make_dir(self, path: str) -> None: ...
    def sync_dir(self, path: str) -> None: ...
    def rename(self, source: str, target: str) -> None: ...

    def remove(self, path: str) -> None:
        """Removes a file or a whole tree, if it is there."""

    def stamp(self, path: str) -> tuple[Hashable, float] | None:
        """Something that changes when a directory's names or a file's bytes do, and when; None if it is missing."""


if sys.platform == "darwin":

    def _sync_data(fd: int) -> None:
        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # plain fsync stops at the drive's cache

    _sync_all = _sync_data
else:
    _sync_data, _sync_all = os.fdatasync, os.fsync


class LocalFile:
    _fd = -1

    def __init__(self, path: str, flags: int) -> None:
        opened: list[int] = []
        try:
            opened.extend(map(os.open, (path,), (flags,), (0o600,)))  # one step, so that no interrupt loses it
        finally:
            if opened:
                self._fd = opened[0]
        forks.in_child(self, LocalFile.close)  # a child's copy would keep the lock of a parent that has died

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._fd, size, offset)

    def write(self, offset: int, data: bytes) -> None:
        written = os.pwrite(self._fd, data, offset)
        while written < len(data):
            written += os.pwrite(self._fd, memoryview(data)[written:], offset + written)

    def truncate(self, size: int) -> None:
        os.ftruncate(self._fd, size)

    def sync(self) -> None:
        _sync_data(self._fd)

    def sync_all(self) -> None:
        _sync_all(self._fd)

    def try_lock(self) -> bool:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def unlock(self) -> None:
        fcntl.flock(self._fd, fcntl.LOCK_UN)

    def is_at(self, path: str) -> bool:
        try:
            return os.path.samestat(os.fstat(self._fd), os.stat(path))
        except FileNotFoundError:
            return False

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    __del__ = close


class LocalDisk:
    def open(self, path: str, *, create: bool = False) -> File:
        return LocalFile(path, os.O_RDWR | (os.O_CREAT if create else 0))

    def open_dir(self, path: str) -> File:
        return LocalFile(path, os.O_RDONLY | os.O_DIRECTORY)

    def read(self, path: str) -> bytes:
        with open(path, "rb", buffering=0) as file:
            return file.readall()

    def names(self, path: str) -> list[str]:
        return os.listdir(path)

    def make_dir(self, path: str) -> None:
        os.mkdir(path, 0o700)

    def sync_dir(self, path: str) -> None:
        with closing(LocalFile(path, os.O_RDONLY | os.O_DIRECTORY)) as folder:
            folder.sync_all()

    def rename(self, source: str, target: str) -> None:
        os.rename(source, target)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            if os.path.isdir(path):
                shutil.rmtree(path)
            else:
                os.unlink(path)

    def stamp(self, path: str) -> tuple[Hashable, float] | None:
        try:
            stat = os.stat(path)
        except FileNotFoundError:
            return None
        return (stat.st_ino, stat.st_mtime_ns, stat.st_size), stat.st_mtime


@dataclass(frozen=True)
class Machine:
    """The disk and the clock that a folder store runs on."""

    disk: Disk = field(default_factory=LocalDisk)
    clock: Clock = field(default_factory=Clock)
    read_only: bool = False  # the disk refuses every change, so a read must try none


def write_file(disk: Disk, path: str, data: bytes) -> None:
    """Durable but for its name, which is the caller's to sync."""
    disk.remove(path)  # the pages of a leftover may have failed an fsync
    with closing(disk.open(path, create=True)) as file:
        file.write(0, data)
        file.sync()


def replace_file(disk: Disk, path: str, data: bytes) -> None:
    """Atomic and durable. Only one writer at a time may call it for one path."""
    draft = f"{path}.tmp"
    try:
        write_file(disk, draft, data)
    except OSError:
        with suppress(OSError):
            disk.remove(draft)
        raise
    disk.rename(draft, path)
    disk.sync_dir(os.path.dirname(path))


def read_optional(disk: Disk, path: str) -> bytes | None:
    try:
        return disk.read(path)
    except FileNotFoundError:
        return None


def names_in(disk: Disk, path: str) -> list[str]:
    try:
        return sorted(disk.names(path))
    except FileNotFoundError:
        return []


def ensure_dir(disk: Disk, path: str) -> None:
    """Syncs the name even if it was there: whoever made it may have died first."""
    with suppress(FileExistsError):
        disk.make_dir(path)
    disk.sync_dir(os.path.dirname(path))


def make_dirs(disk: Disk, path: str) -> None:
    """Makes a folder and those above it, durably."""
    if not disk.stamp(path):
        make_dirs(disk, os.path.dirname(path))
        ensure_dir(disk, path)
        return
    try:
        disk.sync_dir(os.path.dirname(path))  # whoever made it may have died before syncing it
    except OSError as error:
        if error.errno == errno.EIO:  # any other comes from a parent that is not ours
            raise


def is_folder(disk: Disk, path: str) -> bool:
    try:
        disk.open_dir(path).close()
    except (FileNotFoundError, NotADirectoryError):
        return False
    except PermissionError:
        pass  # whoever reads it will say so
    return True


def folders_in(disk: Disk, path: str) -> Iterator[str]:
    """Their paths. It skips hidden names, which no id is spelled as, and files, such as a file manager leaves."""
    for name in names_in(disk, path):
        if not name.startswith(".") and is_folder(disk, f"{path}/{name}"):
            yield f"{path}/{name}"
