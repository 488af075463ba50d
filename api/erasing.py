"""Erasing a user.

One rename takes the user's folder to `erasing.*` in the store's root. That is the moment of erasure, and it needs no
free space. The renamed folder is also the record that work remains, so it goes last, and a sweep finishes what a
crash leaves.
"""

import hashlib
import os
from contextlib import suppress
from typing import TYPE_CHECKING

from turnkeep.actors import messages as m
from turnkeep.core.errors import SessionNotFound
from turnkeep.core.store import locks
from turnkeep.core.store.disk import names_in, read_optional
from turnkeep.core.store.layout import LOCK, META, escape, session_dir, user_dir
from turnkeep.core.store.lines import read_document
from turnkeep.core.store.root import Hint, Store
from turnkeep.core.values import encode

if TYPE_CHECKING:
    from turnkeep.engine import Engine

_PREFIX = "erasing."


def erase_user(engine: "Engine", account: str, user: str) -> None:
    store, tag = engine.store, _tag(account, user)
    folder = user_dir(store.root, account, user)
    moved = f"{store.root}/{_PREFIX}{tag}.{store.clock.nonce()[:8]}.{escape(account)}"
    # Operations in flight write by path. This guard keeps the path from being made again until they have ended.
    with suppress(FileNotFoundError), locks.guard(store.machine, os.path.dirname(folder), wait=True):
        store.disk.rename(folder, moved)
        wait_for_writers(store, moved)
    engine.searcher.forget_user(account, user)
    for key in engine.supervisor.resident():
        if key[:2] == (account, user):
            with suppress(SessionNotFound):
                engine.ask(key, m.Describe())  # an open file would keep its bytes on the disk
    finished = [_finish(store, name, wait=True) for name in pending(store) if name.startswith(_PREFIX + tag)]
    if not any(finished):
        _remove_strays(store, tag)
        store.disk.sync_dir(store.root)  # whoever removed the last of it may have died before this


def finish_pending(engine: "Engine") -> None:
    for name in pending(engine.store):
        _finish(engine.store, name, wait=False)


def pending(store: Store) -> list[str]:
    return [name for name in names_in(store.disk, store.root) if name.startswith(_PREFIX) and name.count(".") >= 3]


def _tag(account: str, user: str) -> str:
    return hashlib.blake2b(encode((account, user)), digest_size=12).hexdigest()


def _finish(store: Store, name: str, *, wait: bool) -> bool:
    disk, moved = store.disk, f"{store.root}/{name}"
    _, tag, _, account = name.split(".", 3)
    with suppress(FileNotFoundError), locks.guard(store.machine, moved, wait=wait) as mine:
        if mine:
            disk.sync_dir(store.root)
            with suppress(FileNotFoundError):
                disk.sync_dir(f"{store.root}/users/{account}")
            wait_for_writers(store, moved)
            _remove_strays(store, tag)
            disk.remove(moved)
            disk.sync_dir(store.root)
            return True
    return False


def wait_for_writers(store: Store, moved: str) -> None:
    """Whoever takes one of these locks from now on finds that its session is gone."""
    with suppress(FileNotFoundError), locks.guard(store.machine, f"{moved}/sessions", wait=True):
        pass  # the index's lock
    for name in names_in(store.disk, f"{moved}/sessions"):
        folder = f"{moved}/sessions/{name}"
        with suppress(FileNotFoundError, NotADirectoryError):
            lock = store.disk.open(f"{folder}/{LOCK}")
            try:
                locks.acquire(lock, store.clock)
            finally:
                locks.release(lock)
            with locks.guard(store.machine, folder, wait=True):
                pass


def _remove_strays(store: Store, tag: str) -> None:
    """What lies outside the user's folder: hints, and sessions on their way into or out of the trash."""
    disk, trash = store.disk, f"{store.root}/trash"
    with locks.guard(store.machine, trash, wait=True):
        names = names_in(disk, trash)
    for name in names:
        with suppress(FileNotFoundError), locks.guard(store.machine, f"{trash}/{name}", wait=True) as abandoned:
            if abandoned:
                disk.remove(f"{trash}/{name}")
    disk.sync_dir(trash)
    for name in names_in(disk, store.hints_folder):
        _remove_hint(store, f"{store.hints_folder}/{name}", tag)
    disk.sync_dir(store.hints_folder)


def _remove_hint(store: Store, path: str, tag: str) -> None:
    disk = store.disk
    if not (data := read_optional(disk, path)):
        return
    hint = read_document(data, Hint)
    if hint is None:  # it may be anybody's, and is of use to nobody
        disk.remove(path)
    elif _tag(*hint.key[:2]) == tag:
        with suppress(FileNotFoundError), locks.guard(store.machine, path, wait=True, is_file=True) as mine:
            if mine and not disk.stamp(f"{session_dir(store.root, hint.key)}/{META}"):  # or the user has come back
                disk.remove(path)
