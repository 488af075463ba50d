"""Erasing a user.

One rename takes the user's folder to `erasing.*` in the store's root. That is the moment of erasure, and it needs no
free space. The renamed folder is also the record that work remains, so it goes last, and a sweep finishes what a
crash leaves.
"""

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from turnkeep.core import requests
from turnkeep.core.errors import Overloaded, SessionNotFound, Unavailable
from turnkeep.core.search.terms import forget_words
from turnkeep.core.store.files import locks
from turnkeep.core.store.files.disk import names_in, read_optional
from turnkeep.core.store.files.erasures import PREFIX, pending, tag_of, wait_for_writers
from turnkeep.core.store.files.layout import META, escape, session_dir, user_dir
from turnkeep.core.store.files.lines import read_document
from turnkeep.core.store.files.store import Hint, Store
from turnkeep.sharding.state import check_held

if TYPE_CHECKING:
    from turnkeep.engine import Engine


def erase_user(engine: "Engine", account: str, user: str) -> None:
    check_held(engine.store, account, user)
    try:
        _erase(engine, account, user)
    except Overloaded as error:  # which would say that nothing was done
        raise Unavailable(f"the erasure may be unfinished: {error.message}") from None
    check_held(engine.store, account, user)  # or a move took the user aside meanwhile


def _erase(engine: "Engine", account: str, user: str) -> None:
    store, tag = engine.store, tag_of(account, user)
    folder = user_dir(store.root, account, user)
    moved = f"{store.root}/{PREFIX}{tag}.{store.clock.nonce()[:8]}.{escape(account)}"
    # Operations in flight write by path. This guard keeps the path from being made again until they have ended.
    with suppress(FileNotFoundError), locks.guard(store.machine, os.path.dirname(folder), wait=True):
        store.disk.rename(folder, moved)
        wait_for_writers(store.machine, moved)
    forget_words()  # no index stays open between searches, but the words that were last seen are cached
    for key in engine.supervisor.resident():
        if key[:2] == (account, user):
            with suppress(SessionNotFound):
                engine.ask(key, requests.Describe())  # an open file would keep its bytes on the disk
    finished = [_finish(store, name, wait=True) for name in pending(store.machine, store.root, tag)]
    if not any(finished):
        _remove_strays(store, tag)
        store.disk.sync_dir(store.root)  # whoever removed the last of it may have died before this


def finish_pending(engine: "Engine") -> None:
    for name in pending(engine.store.machine, engine.store.root):
        _finish(engine.store, name, wait=False)


def _finish(store: Store, name: str, *, wait: bool) -> bool:
    disk, moved = store.disk, f"{store.root}/{name}"
    _, tag, _, account = name.split(".", 3)
    with suppress(FileNotFoundError), locks.guard(store.machine, moved, wait=wait) as mine:
        if mine:
            disk.sync_dir(store.root)
            with suppress(FileNotFoundError):
                disk.sync_dir(f"{store.root}/users/{account}")
            wait_for_writers(store.machine, moved)
            _remove_strays(store, tag)
            disk.remove(moved)
            disk.sync_dir(store.root)
            return True
    return False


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
    elif tag_of(*hint.key[:2]) == tag:
        with suppress(FileNotFoundError), locks.guard(store.machine, path, wait=True, is_file=True) as mine:
            if mine and not disk.stamp(f"{session_dir(store.root, hint.key)}/{META}"):  # or the user has come back
                disk.remove(path)
