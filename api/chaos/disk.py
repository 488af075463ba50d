"""A disk in memory that keeps only what POSIX promises.

A file's writes reach the platter a sector at a time, in any order, until it is synced. A change to a directory is
atomic, a rename across two included, and may be lost until one of them is synced. It outlasts a power loss only with
the earlier changes to the same names.
"""

import errno
import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

SECTOR_BYTES = 512

Coin = Callable[[], bool]  # whether one unsynced thing reached the platter


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


@dataclass(eq=False, slots=True)
class Inode:
    changed_at: float = 0
    holder: object = None  # of its flock


@dataclass(eq=False, slots=True)
class Blob(Inode):
    data: bytes = b""
    durable: bytes = b""
    dirty: tuple[tuple[int, bytes | None], ...] = ()  # whole sectors at an offset, or None for a cut there

    def write(self, offset: int, data: bytes) -> None:
        end = offset + len(data)
        self.data = _patched(self.data, offset, data)
        start = offset - offset % SECTOR_BYTES
        self.dirty += ((start, self.data[start : end + -end % SECTOR_BYTES]),)

    def truncate(self, size: int) -> None:
        self.data = _sized(self.data, size)
        self.dirty += ((size, None),)

    def sync(self) -> None:
        image = self.durable
        for offset, data in self.dirty:
            image = _sized(image, offset) if data is None else _patched(image, offset, data)
        self.durable, self.dirty = _sized(image, len(self.data)), ()

    def spill(self, lands: Coin) -> None:
        """Some of what is dirty lands, and the rest is taken for clean. So it is after a failed fsync, on Linux."""
        image, size = self.durable, len(self.durable)
        for offset, data in self.dirty:
            if data is None:
                if lands():
                    image, size = image[:offset], offset
                continue
            for start in range(0, len(data), SECTOR_BYTES):
                sector = data[start : start + SECTOR_BYTES]
                if lands():
                    image = _patched(image, offset + start, sector.ljust(SECTOR_BYTES, b"\0"))
                if lands():
                    size = max(size, offset + start + len(sector))
        self.durable, self.dirty = _sized(image, size), ()


@dataclass(eq=False, slots=True)
class Folder(Inode):
    names: dict[str, Inode] = field(default_factory=dict)
    durable: dict[str, Inode] = field(default_factory=dict)


Change = tuple[tuple[Folder, str, Inode | None], ...]


def _sized(data: bytes, size: int) -> bytes:
    return data[:size].ljust(size, b"\0")


def _patched(data: bytes, offset: int, patch: bytes) -> bytes:
    return _sized(data, offset) + patch + data[offset + len(patch) :]


def _bind(names: dict[str, Inode], name: str, node: Inode | None) -> None:
    if node is None:
        names.pop(name, None)
    else:
        names[name] = node


class Platter:
    """What all the processes of one machine share: the page cache, and the disk under it."""

    def __init__(self) -> None:
        self.root = Folder()
        self._unsynced: list[Change] = []

    def find(self, path: str) -> Inode | None:
        node: Inode | None = self.root
        for name in path.split("/"):
            if name:
                if type(node) is not Folder:
                    return None
                node = node.names.get(name)
        return node

    def folder(self, path: str) -> Folder:
        node = self.find(path)
        if not isinstance(node, Folder):
            raise os_error(errno.ENOTDIR if node else errno.ENOENT)
        return node

    def blob(self, path: str) -> Blob:
        node = self.find(path)
        if not isinstance(node, Blob):
            raise os_error(errno.EISDIR if node else errno.ENOENT)
        return node

    def files(self, path: str = "") -> Iterator[tuple[str, Blob]]:
        node = self.find(path)
        if isinstance(node, Blob):
            yield path, node
        elif isinstance(node, Folder):
            for name in sorted(node.names):
                yield from self.files(f"{path}/{name}")

    def change(self, change: Change, now: float) -> None:
        for folder, name, node in change:
            _bind(folder.names, name, node)
            folder.changed_at = now
        self._unsynced.append(change)

    def sync(self, folder: Folder) -> None:
        self._land(lambda change: change[0][0] is folder or change[-1][0] is folder)

    def lose_power(self, lands: Coin) -> None:
        self._land(lambda _: lands())
        self._unsynced = []
        stack: list[Inode] = [self.root]
        while stack:
            node = stack.pop()
            if isinstance(node, Blob):
                node.spill(lands)
                node.data = node.durable
            elif isinstance(node, Folder):
                node.names = dict(node.durable)
                stack += node.names.values()

    def copy(self) -> "Platter":
        """As it would be if every process died now."""
        twins: dict[Inode, Inode] = {}

        def twin(node: Inode) -> Inode:
            if node not in twins:
                if isinstance(node, Blob):
                    twins[node] = Blob(node.changed_at, None, node.data, node.durable, node.dirty)
                else:
                    twin_folder(node)
            return twins[node]

        def twin_folder(node: Inode) -> Folder:
            assert isinstance(node, Folder)
            made = twins.get(node)
            if not isinstance(made, Folder):
                twins[node] = made = Folder(node.changed_at)
                made.names = {name: twin(child) for name, child in node.names.items()}
                made.durable = {name: twin(child) for name, child in node.durable.items()}
            return made

        copy = Platter()
        copy.root = twin_folder(self.root)
        copy._unsynced = [
            tuple((twin_folder(folder), name, node and twin(node)) for folder, name, node in change)
            for change in self._unsynced
        ]
        return copy

    def fingerprint(self, ignored: str) -> Hashable:
        """Equal for two disks that read the same, but for the bytes of files named `ignored`."""

        def of(name: str, node: Inode) -> Hashable:
            if isinstance(node, Folder):
                return name, frozenset(of(*entry) for entry in node.names.items())
            return name, node.data if isinstance(node, Blob) and name != ignored else None

        return of("", self.root)

    def _land(self, wanted: Callable[[Change], bool]) -> None:
        needed: set[tuple[Folder, str]] = set()
        landing, waiting = list[Change](), list[Change]()
        for change in reversed(self._unsynced):
            slots = [(folder, name) for folder, name, _ in change]
            if wanted(change) or not needed.isdisjoint(slots):
                needed.update(slots)
                landing.append(change)
            else:
                waiting.append(change)
        for change in reversed(landing):
            for folder, name, node in change:
                _bind(folder.durable, name, node)
        self._unsynced = waiting[::-1]


@dataclass(frozen=True, slots=True)
class Call:
    """One disk operation, about to happen."""

    verb: str
    path: str
    changes: bool = False
    needs_space: bool = False
    spoil: Callable[[Coin], None] | None = None  # what is left behind if it fails or is cut short


class SimulatedDisk:
    """One process's view of a Platter. `before` is told of each operation, and may raise instead of allowing it."""

    def __init__(self, platter: Platter, before: Callable[[Call], None], now: Callable[[], float]) -> None:
        self.platter, self.before, self.now = platter, before, now
        self.locked: list[SimulatedFile] = []

    def drop_locks(self) -> None:
        for file in list(self.locked):
            file.unlock()

    def open(self, path: str, *, create: bool = False) -> "SimulatedFile":
        parent, _, name = path.rpartition("/")
        creates = create and not self.platter.find(path) and bool(self.platter.find(parent))
        self.before(Call("create" if creates else "open", path, creates, creates))
        if create and not self.platter.find(path):
            self.platter.change(((self.platter.folder(parent), name, Blob(self.now())),), self.now())
        return SimulatedFile(self, self.platter.blob(path), path)

    def open_dir(self, path: str) -> "SimulatedFile":
        self.before(Call("open", path))
        return SimulatedFile(self, self.platter.folder(path), path)

    def read(self, path: str) -> bytes:
        self.before(Call("read", path))
        return self.platter.blob(path).data

    def names(self, path: str) -> list[str]:
        self.before(Call("list", path))
        return list(self.platter.folder(path).names)

    def make_dir(self, path: str) -> None:
        new = not self.platter.find(path)
        self.before(Call("mkdir", path, new, new))
        if self.platter.find(path):
            raise os_error(errno.EEXIST)
        parent, _, name = path.rpartition("/")
        self.platter.change(((self.platter.folder(parent), name, Folder(self.now())),), self.now())

    def sync_dir(self, path: str) -> None:
        self.before(Call("sync_dir", path, changes=True))
        self.platter.sync(self.platter.folder(path))

    def rename(self, source: str, target: str) -> None:
        self.before(Call("rename", target, changes=True))
        platter = self.platter
        (old, _, old_name), (new, _, new_name) = source.rpartition("/"), target.rpartition("/")
        node, replaced = platter.find(source), platter.find(target)
        if node is None:
            raise os_error(errno.ENOENT)
        if isinstance(replaced, Folder) and replaced.names and replaced is not node:
            raise os_error(errno.ENOTEMPTY)
        platter.change(((platter.folder(old), old_name, None), (platter.folder(new), new_name, node)), self.now())

    def remove(self, path: str) -> None:
        node = self.platter.find(path)
        for name in list(node.names) if isinstance(node, Folder) else ():
            self.remove(f"{path}/{name}")
        self.before(Call("remove", path, changes=node is not None))
        if self.platter.find(path):
            parent, _, name = path.rpartition("/")
            self.platter.change(((self.platter.folder(parent), name, None),), self.now())

    def stamp(self, path: str) -> tuple[Hashable, float] | None:
        """Times are as coarse as can be: the clock stands still during an operation."""
        self.before(Call("stat", path))
        node = self.platter.find(path)
        if node is None:
            return None
        return (node, node.changed_at, len(node.data) if isinstance(node, Blob) else 0), node.changed_at


class SimulatedFile:
    def __init__(self, disk: SimulatedDisk, node: Inode, path: str) -> None:
        self._disk, self._node, self._path = disk, node, path

    @property
    def _blob(self) -> Blob:
        assert isinstance(self._node, Blob)
        return self._node

    def read(self, offset: int, size: int) -> bytes:
        self._disk.before(Call("read", self._path))
        return self._blob.data[offset : offset + size]

    def write(self, offset: int, data: bytes) -> None:
        blob = self._blob

        def write_some(lands: Coin) -> None:
            size = -offset % SECTOR_BYTES
            while lands():
                size += SECTOR_BYTES
            if 0 < size < len(data):
                blob.write(offset, data[:size])

        self._disk.before(Call("write", self._path, True, offset + len(data) > len(blob.data), write_some))
        if data:
            blob.write(offset, data)
            blob.changed_at = self._disk.now()

    def truncate(self, size: int) -> None:
        self._disk.before(Call("truncate", self._path, changes=True))
        self._blob.truncate(size)

    def sync(self) -> None:
        self._disk.before(Call("sync", self._path, changes=True, spoil=self._blob.spill))
        self._blob.sync()

    def try_lock(self) -> bool:
        self._disk.before(Call("lock", self._path))
        if self._node.holder is None:
            self._node.holder = self
            self._disk.locked.append(self)
        return self._node.holder is self

    def unlock(self) -> None:
        if self._node.holder is self:
            self._node.holder = None
            self._disk.locked.remove(self)

    def is_at(self, path: str) -> bool:
        self._disk.before(Call("stat", path))
        return self._disk.platter.find(path) is self._node

    close = unlock
