"""The store's own folder: its format version, and what lies outside any one session."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

from turnkeep.core.errors import UnsupportedFormat
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.persistent import Persistent
from turnkeep.core.store.files import former_shard, locks
from turnkeep.core.store.files.disk import Machine, ensure_dir, folders_in, make_dirs, names_in, replace_file
from turnkeep.core.store.files.hints import Hints
from turnkeep.core.store.files.index import IndexFile
from turnkeep.core.store.files.layout import FORMAT, HINTS, LOCK, META, TRASH, USERS, session_dir, unescape, user_dir
from turnkeep.core.store.files.lines import read_marker
from turnkeep.core.store.files.meta import read_meta
from turnkeep.core.store.files.temporary_index import TemporaryIndex
from turnkeep.core.store.files.trash import Trash
from turnkeep.core.store.records import HintKind
from turnkeep.core.values import encode

FORMAT_VERSION = 2
FORMAT_MARKER = b'{"version":%d}\n' % FORMAT_VERSION

_MAX_TEMPORARY_INDEXES = 8

ERASING = "erasing."  # how the name begins that a user's folder has while it is being erased


class _Format(Persistent, frozen=True):
    version: int


class Place(NamedTuple):
    """A session's folder."""

    folder: str
    key: SessionKey | None  # None: neither the path nor the session's meta says whose it is


class Root:
    def __init__(self, path: str, machine: Machine) -> None:
        self.path = path
        self.machine = machine
        self.disk = machine.disk
        self.clock = machine.clock
        self.hints = Hints(machine, f"{path}/{HINTS}")
        self.trash = Trash(machine, f"{path}/{TRASH}")
        self._temporary_index = lru_cache(_MAX_TEMPORARY_INDEXES)(partial(TemporaryIndex, machine))

    def search_index(self, owner: UserKey) -> IndexFile:
        folder = user_dir(self.path, *owner)
        if self.machine.read_only:
            return self._temporary_index(folder)
        return IndexFile(self.machine, folder)

    def open(self) -> None:
        """Makes the store if it is missing, and makes it ready for writing."""
        if self.machine.read_only:
            if self.format_version() < FORMAT_VERSION:
                former_shard.check_readable(self.disk, self.path)
            return
        disk = self.disk
        marker = f"{self.path}/{FORMAT}"
        if not disk.stamp(marker):
            make_dirs(disk, self.path)
            with locks.hold_folder(self.machine, self.path, wait=True):
                if not disk.stamp(marker):
                    replace_file(disk, marker, FORMAT_MARKER)
        if self.format_version() < FORMAT_VERSION:
            self._upgrade()
        for folder in (self.hints.folder, self.trash.folder):
            with suppress(FileExistsError):
                disk.make_dir(folder)
        disk.sync_dir(self.path)

    def format_version(self) -> int:
        """Writes nothing. Raises UnsupportedFormat unless this release can read the store as it is."""
        marker = f"{self.path}/{FORMAT}"
        found = read_marker(self.disk.read(marker), _Format)
        if found is None or found.version < 1:
            raise UnsupportedFormat(f'{marker}: expected {{"version": {FORMAT_VERSION}}}; is this a turnkeep store?')
        if found.version > FORMAT_VERSION:
            raise UnsupportedFormat(
                f"{marker}: the store has format version {found.version}, and this turnkeep reads version "
                f"{FORMAT_VERSION}; upgrade turnkeep"
            )
        return found.version

    def _upgrade(self) -> None:
        """Version 2 only adds to version 1, so little but the marker changes. It keeps out releases that misread."""
        with locks.hold_folder(self.machine, self.path, wait=True):
            if self.format_version() < FORMAT_VERSION:
                former_shard.make_plain(self.machine, self.path, self.keys)
                replace_file(self.disk, f"{self.path}/{FORMAT}", FORMAT_MARKER)

    def make_sessions_folder(self, owner: UserKey) -> None:
        """The caller must hold no session's lock: an erasure waits for those while it keeps this waiting."""
        folder = user_dir(self.path, *owner)
        account = os.path.dirname(folder)
        ensure_dir(self.disk, os.path.dirname(account))
        ensure_dir(self.disk, account)
        if not self.disk.stamp(folder):
            with locks.hold_folder(self.machine, account, wait=True), suppress(FileExistsError):
                # Operations in flight write by path, and the eraser may have died while it waited for them.
                for name in self.erasures(owner):
                    self.wait_for_writers(f"{self.path}/{name}")
                self.disk.make_dir(folder)
        self.disk.sync_dir(account)
        ensure_dir(self.disk, f"{folder}/sessions")

    def erasures(self, owner: UserKey | None = None) -> list[str]:
        """The names of the folders that are being erased: all, or one user's."""
        start = ERASING + tag_of(owner) if owner else ERASING
        return [name for name in names_in(self.disk, self.path) if name.startswith(start) and name.count(".") >= 3]

    def wait_for_writers(self, moved: str) -> None:
        """Takes each lock in a user's folder that has been moved. Whoever takes one later finds the session gone."""
        sessions = f"{moved}/sessions"
        with suppress(FileNotFoundError), locks.hold_folder(self.machine, sessions, wait=True):
            pass
        gone = suppress(FileNotFoundError, NotADirectoryError)
        for name in names_in(self.disk, sessions):
            with gone, locks.hold_file(self.machine, f"{sessions}/{name}/{LOCK}", wait=True):
                pass
            with gone, locks.hold_folder(self.machine, f"{sessions}/{name}", wait=True):
                pass

    def has_session(self, key: SessionKey) -> bool:
        return self.disk.stamp(f"{session_dir(self.path, key)}/{META}") is not None

    def sync_absence(self, key: SessionKey) -> None:
        """Comes before saying that a session is gone. Whoever deleted or erased it may not have synced that yet."""
        try:
            self.disk.sync_dir(os.path.dirname(session_dir(self.path, key)))
        except FileNotFoundError:
            with suppress(FileNotFoundError):
                self.disk.sync_dir(self.path)
                self.disk.sync_dir(os.path.dirname(user_dir(self.path, *key.owner)))

    def clear_hint_if_gone(self, key: SessionKey, kind: HintKind) -> None:
        path = self.hints.path(key, kind)
        with suppress(FileNotFoundError), locks.hold_file(self.machine, path, wait=False) as unheld:
            if unheld and not self.has_session(key):
                self.sync_absence(key)
                self.disk.remove(path)

    def keys(self) -> Iterator[SessionKey]:
        for user_folder in self.user_folders():
            yield from (place.key for place in self.places(user_folder) if place.key)

    def user_folders(self) -> Iterator[str]:
        for account in folders_in(self.disk, f"{self.path}/{USERS}"):
            yield from folders_in(self.disk, account)

    def places(self, user_folder: str) -> Iterator[Place]:
        for folder in folders_in(self.disk, f"{user_folder}/sessions"):
            yield Place(folder, self._key_of(folder))

    def _key_of(self, folder: str) -> SessionKey | None:
        *_, account, user, _, id = folder.split("/")
        names = [unescape(name) or "" for name in (account, user, id)]
        meta = None if all(names) else read_meta(self.disk, folder)
        if meta:  # it has the names that are too long to be spelled out
            written = (*(meta.owner or ("", "")), meta.session_id)
            names = [name or other for name, other in zip(names, written, strict=True)]
        key = SessionKey(*names)
        return key if session_dir(self.path, key) == folder else None


def tag_of(owner: UserKey) -> str:
    """Stands for a user in the name of a folder that is being erased."""
    return hashlib.blake2b(encode(owner), digest_size=12).hexdigest()
