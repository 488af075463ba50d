"""Copying a store that is in use.

A session's lock is held only to read its live log and to count its archives. Those and its stored results do not
change until its incarnation does, so they are copied afterwards, and the incarnation is then looked at again.
"""

import os
from contextlib import suppress
from dataclasses import dataclass

from turnkeep.actors import messages as m
from turnkeep.core.errors import AlreadyExists, Conflict, InvalidArgument, SessionNotFound
from turnkeep.core.keys import SessionKey, archive_id
from turnkeep.core.results import Reply
from turnkeep.core.store.files import ids, locks
from turnkeep.core.store.files.disk import Disk, ensure_dir, names_in, read_optional, replace_file, write_file
from turnkeep.core.store.files.layout import LOCK, LOG, META, REASONING
from turnkeep.core.store.files.lines import document
from turnkeep.core.store.files.session import SessionFiles
from turnkeep.core.store.files.store import Hint, Store
from turnkeep.engine import Engine, disk_errors
from turnkeep.maintenance.walk import engine_of, is_folder, places
from turnkeep.runtime import Sessions
from turnkeep.sharding.state import read_state

_MARKER = "format.json"
_UNFINISHED = b'{"unfinished_backup":true}\n'  # no version, so nothing opens it as a store
_UNLOCKED_ATTEMPTS = 3


class Backup(Reply):
    destination: str
    sessions: int = 0
    messages: int = 0
    archives: int = 0


@dataclass(frozen=True)
class _Snapshot:
    incarnation: str
    head: int
    archives: int
    unsettled: frozenset[int]
    results: list[str]
    files: dict[str, bytes]
    hints: list[Hint]


def backup(runtime: Sessions, destination: str | os.PathLike[str]) -> Backup:
    """Makes a store in a new or empty folder, with every message that was acknowledged before this call."""
    engine = engine_of(runtime)
    store, disk = engine.store, engine.store.disk
    if not os.fspath(destination):
        raise InvalidArgument("destination: name a new or empty folder")
    copy = Store(os.path.realpath(os.path.expanduser(destination)), store.machine)
    if os.path.commonpath([copy.root, source := os.path.realpath(store.root)]) == source:
        raise InvalidArgument(f"destination: {copy.root} is inside the store; name a folder outside it")
    with disk_errors():
        try:
            _make_folders(disk, copy.root)
            with locks.guard(store.machine, copy.root, wait=False) as mine:
                if not mine or set(disk.names(copy.root)) - {"lost+found"}:
                    raise AlreadyExists(f"destination: {copy.root} is not empty; name a new or empty folder")
                return _fill(engine, copy)
        except (NotADirectoryError, PermissionError) as error:
            raise InvalidArgument(f"cannot use {error.filename or copy.root}: {error.strerror}") from None


def _fill(engine: Engine, copy: Store) -> Backup:
    store, disk, result = engine.store, copy.disk, Backup(destination=copy.root)
    marker, folders = f"{copy.root}/{_MARKER}", [f"{copy.root}/users", f"{copy.root}/trash", copy.hints_folder]
    try:
        write_file(disk, marker, _UNFINISHED)
        disk.sync_dir(copy.root)
        for folder in folders:
            ensure_dir(disk, folder)
        shard = read_state(store)
        for folder, key in places(store):
            target = copy.root + folder.removeprefix(store.root)
            if key is None:
                _make_folders(disk, os.path.dirname(target))
                _copy_tree(disk, folder, target)
                disk.sync_dir(os.path.dirname(target))
            elif snapshot := _copy_session(engine, key, folder, target):
                for hint in snapshot.hints:
                    write_file(disk, f"{copy.hints_folder}/{copy.hint_name(key, hint.kind)}", document(hint))
                result.sessions += 1
                result.messages += snapshot.head
                result.archives += snapshot.archives
        if shard and (shard.in_transit or shard != read_state(store)):
            raise Conflict("a slot is being moved, so its users would be missing; back up once the move has finished")
        disk.sync_dir(copy.hints_folder)
    except BaseException:
        with suppress(OSError):
            for folder in folders:
                disk.remove(folder)
            disk.sync_dir(copy.root)
            disk.remove(marker)
        raise
    replace_file(disk, marker, disk.read(f"{store.root}/{_MARKER}"))
    return result


def _copy_session(engine: Engine, key: SessionKey, folder: str, target: str) -> _Snapshot | None:
    """None if the session was deleted meanwhile."""
    disk = engine.store.disk
    try:
        for _ in range(_UNLOCKED_ATTEMPTS):
            snapshot = _write(disk, engine.ask(key, m.Inspect(_snapshot)), folder, target)
            if engine.ask(key, m.Inspect(lambda files: files.meta.incarnation)) == snapshot.incarnation:
                return snapshot
        return engine.ask(key, m.Inspect(lambda files: _write(disk, _snapshot(files), folder, target)))
    except SessionNotFound:
        if disk.stamp(target):
            disk.remove(target)
            disk.sync_dir(os.path.dirname(target))
        return None


def _snapshot(files: SessionFiles) -> _Snapshot:
    store, key = files.store, files.key
    files.look_at_archives()
    hints = [hint for kind in ("work", "idle") if (hint := store.read_hint(store.hint_name(key, kind)))]
    if (files.coverage.unsettled or files.needs_repair) and all(hint.kind != "work" for hint in hints):
        hints.append(Hint(key, "work"))
    found = {name: read_optional(files.disk, f"{files.folder}/{name}") for name in (META, LOG, ids.FILE)}
    return _Snapshot(
        incarnation=files.meta.incarnation,
        head=files.head,
        archives=files.coverage.count,
        unsettled=frozenset(archive.number for archive in files.coverage.unsettled),
        results=[id for seq, id in files.results.ids() if seq <= files.head],
        files={name: data for name, data in found.items() if data is not None},
        hints=hints,
    )


def _write(disk: Disk, snapshot: _Snapshot, source: str, target: str) -> _Snapshot:
    disk.remove(target)
    _make_folders(disk, target)
    for name in ("history", "tool-results"):
        disk.make_dir(f"{target}/{name}")
    for number in range(snapshot.archives, 0, -1):
        # Phase 2 may be writing to an unsettled archive. The copy takes none of that, and does its own.
        only = (REASONING, META, LOG) if number in snapshot.unsettled else None
        _copy_tree(disk, f"{source}/history/{archive_id(number)}", f"{target}/history/{archive_id(number)}", only)
    for path in (*(f"tool-results/{id}" for id in snapshot.results), "damaged"):
        _copy_tree(disk, f"{source}/{path}", f"{target}/{path}")
    for name, data in (*snapshot.files.items(), (LOCK, b"")):
        write_file(disk, f"{target}/{name}", data)
    for path in (f"{target}/history", f"{target}/tool-results", target):
        disk.sync_dir(path)
    return snapshot


def _copy_tree(disk: Disk, source: str, target: str, only: tuple[str, ...] | None = None) -> None:
    """Durable but for its own name. What is missing is left out: it is damage, or the incarnation has changed."""
    if not disk.stamp(source):
        return
    disk.make_dir(target)
    for name in only or names_in(disk, source):
        if is_folder(disk, f"{source}/{name}"):
            _copy_tree(disk, f"{source}/{name}", f"{target}/{name}")
        elif name != LOCK and (data := read_optional(disk, f"{source}/{name}")) is not None:
            write_file(disk, f"{target}/{name}", data)
    disk.sync_dir(target)


def _make_folders(disk: Disk, path: str) -> None:
    if not disk.stamp(path):
        _make_folders(disk, os.path.dirname(path))
        ensure_dir(disk, path)
