"""Checking what belongs to no one session: permissions, leftovers and search indexes."""

import os
import shutil
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from turnkeep.core.store.files import erasures, locks
from turnkeep.core.store.files.disk import names_in
from turnkeep.core.store.files.errors import reports_disk_errors
from turnkeep.core.store.files.index import IndexFile
from turnkeep.core.store.files.index_tables import VERSION, SqliteIndex
from turnkeep.core.store.files.layout import FORMAT, HINTS, TRASH, USERS
from turnkeep.core.store.files.root import Root
from turnkeep.core.store.troubles import Trouble

_LOW_SPACE_BYTES = 64 * 2**20


def owner_of(root: Root) -> int:
    return os.stat(f"{root.path}/{FORMAT}").st_uid


def permissions(root: Root) -> Iterator[Trouble]:
    """The store's own folder is left as its owner made it. It may hold other files, or be a mount point."""
    if root.machine.read_only:  # nothing is wrong with files that were closed to writing, or copied by another user
        return
    owner = owner_of(root)
    for name in (USERS, HINTS, TRASH):
        top = f"{root.path}/{name}"
        wrong = []
        foreign = []
        for path, found in _entries(top):
            if _mode_for(found):
                wrong.append(path)
            if found.st_uid != owner:
                foreign.append(path)
        if wrong:
            what = f"Files and folders that are open to others, or closed to their owner: {len(wrong):,}."
            yield Trouble(top, what, "Make them private to their owner.", partial(_make_private, top))
        if foreign:
            what = f"Files and folders that the store's owner does not own: {len(foreign):,}. This is the first."
            yield Trouble(foreign[0], what, f"Run chown -R {owner} on the store, and run turnkeep as that user.")


def _entries(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """Follows no link, and lists a folder only after it has been yielded."""
    with suppress(FileNotFoundError, PermissionError):
        found = os.lstat(path)
        if not stat.S_ISLNK(found.st_mode):
            yield path, found
        for name in sorted(os.listdir(path)) if stat.S_ISDIR(found.st_mode) else ():
            yield from _entries(f"{path}/{name}")


def _mode_for(found: os.stat_result) -> int | None:
    """The mode that it should have, or None if it has."""
    wanted = 0o700 if stat.S_ISDIR(found.st_mode) else 0o600
    return None if found.st_mode & (wanted | 0o077) == wanted else wanted


@reports_disk_errors
def _make_private(top: str) -> None:
    for path, found in _entries(top):
        mode = _mode_for(found)
        if mode:
            with suppress(FileNotFoundError):
                os.chmod(path, mode)


def leftovers(root: Root) -> Iterator[Trouble]:
    for name in root.erasures():
        path = f"{root.path}/{name}"
        if _is_abandoned(root, path):
            finish = partial(erasures.finish_abandoned, root)
            yield Trouble(
                path,
                "Erasing a user was cut short, and their files are still here.",
                "Finish it.",
                reports_disk_errors(finish),
            )
    for name in names_in(root.disk, root.trash.folder):
        path = f"{root.trash.folder}/{name}"
        if _is_abandoned(root, path):
            yield Trouble(
                path,
                "A deletion or a fork was cut short.",
                "Remove what it left.",
                reports_disk_errors(root.trash.empty),
            )
    for name in root.hints.names():
        path = f"{root.hints.folder}/{name}"
        if not root.hints.read(name) and root.disk.stamp(path):
            yield Trouble(
                path, "This hint cannot be read.", "Remove it.", partial(reports_disk_errors(root.disk.remove), path)
            )
    free = shutil.disk_usage(root.path).free
    if free < _LOW_SPACE_BYTES and not root.machine.read_only:
        yield Trouble(root.path, f"The disk has {free // 2**20} MiB left.", "Free some, or see `turnkeep gc`.")


def unnamed_sessions(root: Root, user_folder: str) -> Iterator[Trouble]:
    for folder, key in root.places(user_folder):
        if key is None:
            what = "Neither this folder's name nor its .meta.json says which session it is, so it was not checked."
            yield Trouble(folder, what, "If it is a session, read it once by its id. If not, move it elsewhere.")


def _is_abandoned(root: Root, folder: str) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError), locks.hold_folder(root.machine, folder, wait=False) as locked:
        return locked
    return False


def index(root: Root, user_folder: str) -> Iterator[Trouble]:
    if root.machine.read_only:  # its index is not used
        return
    file = IndexFile(root.machine, user_folder)
    with suppress(FileNotFoundError), locks.hold_folder(root.machine, file.sessions_folder, wait=True):
        if not file.exists() or root.disk.stamp(f"{file.path}-journal") or _is_sound(root, file.path):
            return  # a journal is the next search's to roll back
    if file.exists():
        yield Trouble(file.path, "The search index is damaged.", "Remove it. The next search makes it.", file.remove)


def _is_sound(root: Root, path: str) -> bool:
    try:
        with closing(sqlite3.connect(f"{Path(path).as_uri()}?mode=rw", uri=True)) as db:
            if db.execute("PRAGMA user_version").fetchone()[0] == VERSION:  # any other is replaced at the next search
                # The check is spelled as a write, and never committed.
                db.execute("INSERT INTO words (words, rank) VALUES ('integrity-check', 1)")
                if not SqliteIndex(db, root.clock).agrees_with_itself():
                    return False
            return bool(db.execute("PRAGMA quick_check").fetchone()[0] == "ok")
    except (sqlite3.DatabaseError, UnicodeDecodeError):
        return False
