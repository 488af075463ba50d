"""The folder store as a whole. docs/storage.md describes its files."""

import os
from collections.abc import Iterator
from contextlib import suppress

from turnkeep.core.errors import InvalidArgument, Overloaded, Unavailable
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.store.files import erasures, hints
from turnkeep.core.store.files.archive_store import FileArchiveStore
from turnkeep.core.store.files.archives import Archives
from turnkeep.core.store.files.disk import Machine, folders_in, names_in
from turnkeep.core.store.files.errors import disk_errors, reports_disk_errors
from turnkeep.core.store.files.index import IndexFile
from turnkeep.core.store.files.layout import (
    DONE,
    FAILED,
    FORMAT,
    LOG,
    META,
    OVERVIEW,
    session_dir,
    unescape,
    user_dir,
)
from turnkeep.core.store.files.listing import Listings, read_listed
from turnkeep.core.store.files.loading import load_snapshot
from turnkeep.core.store.files.meta import read_meta, session_id_of
from turnkeep.core.store.files.reader import FolderReader
from turnkeep.core.store.files.root import Root
from turnkeep.core.store.files.session_store import FileSessionStore
from turnkeep.core.store.interface import AskSession
from turnkeep.core.store.records import Hint, HintKind, Listed, Watchable
from turnkeep.core.store.snapshot import Snapshot
from turnkeep.core.store.troubles import Check


class FileStore:
    """A Store in a folder on a local disk, which any number of processes on one machine may share."""

    def __init__(self, folder: str | os.PathLike[str], machine: Machine) -> None:
        self.location = os.path.abspath(os.path.expanduser(folder))
        self.root = Root(self.location, machine)
        self.clock = machine.clock
        self.is_read_only = machine.read_only
        self._machine = machine
        self._disk = machine.disk
        self._listings = Listings(machine)

    @reports_disk_errors
    def open(self) -> None:
        try:
            self.root.open()
        except (PermissionError, NotADirectoryError, FileNotFoundError) as error:
            raise InvalidArgument(f"data: cannot use {self.location}: {error.strerror}") from None

    def exists(self) -> bool:
        return os.path.exists(f"{self.location}/{FORMAT}")

    def close(self) -> None:
        """Only its sessions hold anything."""

    def is_usable(self) -> bool:
        if self.is_read_only:
            return os.access(self.location, os.R_OK)
        return os.access(self.root.hints.folder, os.R_OK | os.W_OK)

    def session(self, key: SessionKey) -> FileSessionStore:
        return FileSessionStore(self.root, key)

    def archives(self, key: SessionKey) -> FileArchiveStore:
        return FileArchiveStore(self._machine, key, session_dir(self.location, key))

    def reader(self, key: SessionKey) -> FolderReader:
        return FolderReader(self._machine, key, session_dir(self.location, key))

    def search_index(self, owner: UserKey) -> IndexFile:
        return self.root.search_index(owner)

    def users(self) -> Iterator[UserKey]:
        with disk_errors():
            for folder in self.root.user_folders():
                owner = self._owner_of(folder)
                if owner:
                    yield owner

    @reports_disk_errors
    def sessions(self, owner: UserKey, after: str = "", limit: int | None = None) -> list[tuple[str, float]]:
        folder = f"{user_dir(self.location, *owner)}/sessions"
        named = [(session_id_of(self._disk, folder, name) or "", name) for name in names_in(self._disk, folder)]
        found: list[tuple[str, float]] = []
        for id, name in sorted(named):
            if len(found) == limit:
                break
            if id <= after:
                continue
            with suppress(NotADirectoryError):  # a stray file
                meta = self._disk.stamp(f"{folder}/{name}/{META}")
                if meta:
                    log = self._disk.stamp(f"{folder}/{name}/{LOG}") or meta
                    found.append((id, max(meta[1], log[1])))
        return found

    def sessions_with_archives(self, owner: UserKey) -> list[tuple[str, float]]:
        return [(listed.id, listed.changed_at) for listed in self.recent(owner) if listed.has_archives]

    def stored_bytes(self, owner: UserKey) -> int:
        total = 0
        for folder, _, names in os.walk(user_dir(self.location, *owner)):
            for name in names:
                with suppress(OSError):  # it was removed meanwhile
                    total += os.path.getsize(f"{folder}/{name}")
        return total

    @reports_disk_errors
    def listed(self, key: SessionKey) -> Listed | None:
        return read_listed(self._disk, session_dir(self.location, key))

    @reports_disk_errors
    def recent(self, owner: UserKey) -> list[Listed]:
        return self._listings.recent(user_dir(self.location, *owner))

    def keys(self) -> Iterator[SessionKey]:
        with disk_errors():
            yield from self.root.keys()

    @reports_disk_errors
    def load(self, key: SessionKey, snapshot: Snapshot) -> None:
        load_snapshot(self.root, key, snapshot, may_make_user=True)

    @reports_disk_errors
    def erase_user(self, owner: UserKey) -> None:
        self._listings.forget(user_dir(self.location, *owner))
        try:
            erasures.erase(self.root, owner)
        except Overloaded as error:  # which would say that nothing was done
            raise Unavailable(f"the erasure may be unfinished: {error.message}") from None

    @reports_disk_errors
    def sweep(self) -> None:
        self.root.trash.empty()
        erasures.finish_abandoned(self.root)

    @reports_disk_errors
    def hints(self, kind: HintKind | None = None) -> list[Hint]:
        return [hint for hint in self.root.hints.all() if kind in (None, hint.kind)]

    def take_hints(self, seconds: float | None) -> list[Hint]:
        return self.hints()

    @reports_disk_errors
    def hint_changed(self, name: str) -> Hint | None:
        return self.root.hints.read_again(name)

    def watch_of_hints(self) -> Watchable:
        return Watchable(self.root.hints.folder, hints.ENDINGS)

    def watch_of_archive(self, key: SessionKey, number: int) -> Watchable:
        archives = Archives(self._machine, session_dir(self.location, key))
        return Watchable(archives.path(number), (OVERVIEW, DONE, FAILED))

    def checks(self, ask: AskSession, *, repairing: bool) -> Iterator[Check]:
        from turnkeep.core.store.files.checks import checks_of  # only the doctor needs these

        return checks_of(self.root, ask, repairing=repairing)

    def _owner_of(self, user_folder: str) -> UserKey | None:
        """One whose name is too long to be spelled out is known by their sessions alone."""
        *_, account_name, user_name = user_folder.split("/")
        account = unescape(account_name)
        user = unescape(user_name)
        if account and user:
            return UserKey(account, user)
        if "~" not in account_name + user_name:
            return None
        for folder in folders_in(self._disk, f"{user_folder}/sessions"):
            meta = read_meta(self._disk, folder)
            if meta and meta.owner:
                return UserKey(*meta.owner)
        return None
