"""The folder that a backup is made in. Its format marker comes last, so an unfinished one never opens as a store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from turnkeep.core.errors import AlreadyExists, InvalidArgument
from turnkeep.core.store.files import locks
from turnkeep.core.store.files.disk import (
    Disk,
    Machine,
    ensure_dir,
    is_folder,
    make_dirs,
    names_in,
    read_optional,
    replace_file,
    write_file,
)
from turnkeep.core.store.files.errors import disk_errors
from turnkeep.core.store.files.layout import FORMAT, HINTS, LOCK, TRASH, USERS
from turnkeep.core.store.files.root import FORMAT_MARKER, Root
from turnkeep.core.store.files.store import FileStore
from turnkeep.core.store.interface import Store

_UNFINISHED = b'{"unfinished_backup":true}\n'


@contextmanager
def new_backup(source: Store, destination: str | os.PathLike[str]) -> Iterator[FileStore]:
    if not os.fspath(destination):
        raise InvalidArgument("destination: name a new or empty folder")
    path = os.path.realpath(os.path.expanduser(destination))
    original = source.root if isinstance(source, FileStore) else None
    if original and _is_inside(path, os.path.realpath(original.path)):
        raise InvalidArgument(f"destination: {path} is inside the store; name a folder outside it")
    machine = Machine()
    if original and not original.machine.read_only:
        machine = original.machine
    with disk_errors():
        try:
            make_dirs(machine.disk, path)
            with locks.hold_folder(machine, path, wait=False) as mine:
                if not mine or set(machine.disk.names(path)) - {"lost+found"}:
                    raise AlreadyExists(f"destination: {path} is not empty; name a new or empty folder")
                with _unfinished(machine.disk, path):
                    if original:
                        _copy_unnamed_sessions(original, path)
                    yield FileStore(path, machine)
        except (NotADirectoryError, PermissionError) as error:
            raise InvalidArgument(f"cannot use {error.filename or path}: {error.strerror}") from None


def _is_inside(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder


@contextmanager
def _unfinished(disk: Disk, path: str) -> Iterator[None]:
    """A backup that fails leaves the folder empty again, as far as the disk allows."""
    marker = f"{path}/{FORMAT}"
    folders = [f"{path}/{name}" for name in (USERS, TRASH, HINTS)]
    try:
        write_file(disk, marker, _UNFINISHED)
        disk.sync_dir(path)
        for folder in folders:
            ensure_dir(disk, folder)
        yield
    except BaseException:
        with suppress(OSError):
            for folder in folders:
                disk.remove(folder)
            disk.sync_dir(path)
            disk.remove(marker)
        raise
    replace_file(disk, marker, FORMAT_MARKER)


def _copy_unnamed_sessions(source: Root, destination: str) -> None:
    """Damage has taken their ids, so nobody can ask for them. Their files may still be of use to a person."""
    for user_folder in source.user_folders():
        for folder, key in source.places(user_folder):
            if key is None:
                target = destination + folder.removeprefix(source.path)
                make_dirs(source.disk, os.path.dirname(target))
                _copy_tree(source.disk, folder, target)
                source.disk.sync_dir(os.path.dirname(target))


def _copy_tree(disk: Disk, source: str, target: str) -> None:
    disk.make_dir(target)
    for name in names_in(disk, source):
        if is_folder(disk, f"{source}/{name}"):
            _copy_tree(disk, f"{source}/{name}", f"{target}/{name}")
        elif name != LOCK:
            write_file(disk, f"{target}/{name}", read_optional(disk, f"{source}/{name}") or b"")
    disk.sync_dir(target)
