"""Erasing a user.

One rename takes the user's folder to `erasing.<tag>.<nonce>.<account>` in the store's root. That is the moment of
erasure, and it needs no free space. The renamed folder is also the record that work remains, so it goes last, and a
sweep finishes what a crash leaves.
"""

import os
from contextlib import suppress

from turnkeep.core.keys import UserKey
from turnkeep.core.store.files import locks
from turnkeep.core.store.files.disk import names_in, read_optional
from turnkeep.core.store.files.layout import USERS, escape, user_dir
from turnkeep.core.store.files.lines import read_document
from turnkeep.core.store.files.root import ERASING, Root, tag_of
from turnkeep.core.store.records import Hint


def erase(root: Root, owner: UserKey) -> None:
    folder = user_dir(root.path, *owner)
    moved = f"{root.path}/{ERASING}{tag_of(owner)}.{root.clock.nonce()[:8]}.{escape(owner.account)}"
    # Operations in flight write by path. This lock keeps the path from being made again until they have ended.
    with suppress(FileNotFoundError), locks.hold_folder(root.machine, os.path.dirname(folder), wait=True):
        root.disk.rename(folder, moved)
        root.wait_for_writers(moved)
    finished = [_finish(root, name, wait=True) for name in root.erasures(owner)]
    if not any(finished):
        _remove_strays(root, tag_of(owner))
        root.disk.sync_dir(root.path)  # whoever removed the last of it may have died before this


def finish_abandoned(root: Root) -> None:
    for name in root.erasures():
        _finish(root, name, wait=False)


def _finish(root: Root, name: str, *, wait: bool) -> bool:
    """Returns False if somebody else is doing it, or has."""
    disk = root.disk
    moved = f"{root.path}/{name}"
    _, tag, _, account = name.split(".", 3)
    with suppress(FileNotFoundError), locks.hold_folder(root.machine, moved, wait=wait) as mine:
        if mine:
            disk.sync_dir(root.path)
            with suppress(FileNotFoundError):
                disk.sync_dir(f"{root.path}/{USERS}/{account}")
            root.wait_for_writers(moved)
            _remove_strays(root, tag)
            disk.remove(moved)
            disk.sync_dir(root.path)
            return True
    return False


def _remove_strays(root: Root, tag: str) -> None:
    """What lies outside the user's folder: hints, and sessions on their way into or out of the trash."""
    root.trash.empty(wait=True)
    for name in names_in(root.disk, root.hints.folder):
        _remove_hint(root, f"{root.hints.folder}/{name}", tag)
    root.disk.sync_dir(root.hints.folder)


def _remove_hint(root: Root, path: str, tag: str) -> None:
    data = read_optional(root.disk, path)
    if not data:
        return
    hint = read_document(data, Hint)
    if hint is None:  # it may be anybody's, and is of use to nobody
        root.disk.remove(path)
    elif tag_of(hint.key.owner) == tag:
        with suppress(FileNotFoundError), locks.hold_file(root.machine, path, wait=True) as mine:
            if mine and not root.has_session(hint.key):  # or the user has come back
                root.disk.remove(path)
