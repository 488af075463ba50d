"""The store as a whole: its format version, its sessions, its hints and its trash."""

import errno
import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Literal

from msgspec import Struct

from turnkeep.core.errors import UnsupportedFormat
from turnkeep.core.keys import SessionKey
from turnkeep.core.store.files import erasures, locks
from turnkeep.core.store.files.disk import Machine, ensure_dir, names_in, read_optional, replace_file
from turnkeep.core.store.files.layout import LOG, META, session_dir, unescape, user_dir
from turnkeep.core.store.files.lines import document, read_document
from turnkeep.core.store.files.meta import read_meta
from turnkeep.core.values import encode

FORMAT_VERSION = 1

HintKind = Literal["work", "idle"]


class _Format(Struct):
    version: int


class Hint(Struct, frozen=True):
    """Says that a session may need attention at `due`. Only the session's own folder says whether it does."""

    key: SessionKey
    kind: HintKind
    due: float = 0


class Store:
    def __init__(self, root: str, machine: Machine) -> None:
        self.root, self.machine, self.disk, self.clock = root, machine, machine.disk, machine.clock
        self.hints_folder, self._trash = f"{root}/unsettled", f"{root}/trash"

    def open(self) -> None:
        disk, marker = self.disk, f"{self.root}/format.json"
        if not disk.stamp(marker):
            self._make_dirs(self.root)
            with locks.guard(self.machine, self.root, wait=True):
                if not disk.stamp(marker):
                    replace_file(disk, marker, b'{"version":%d}\n' % FORMAT_VERSION)
        found = read_document(disk.read(marker), _Format, checked=False)
        if found is None:
            raise UnsupportedFormat(f'{marker}: expected {{"version": {FORMAT_VERSION}}}; is this a turnkeep store?')
        if found.version != FORMAT_VERSION:
            raise UnsupportedFormat(
                f"{marker}: the store has format version {found.version}, and this turnkeep reads version "
                f"{FORMAT_VERSION}; upgrade turnkeep"
            )
        for folder in (self.hints_folder, self._trash):
            with suppress(FileExistsError):
                disk.make_dir(folder)
        disk.sync_dir(self.root)

    def make_sessions_folder(self, key: SessionKey) -> None:
        """The caller must hold no session's lock: an erasure waits for those while it keeps this waiting."""
        folder = user_dir(self.root, key.account, key.user)
        account = os.path.dirname(folder)
        for path in (os.path.dirname(account), account):
            ensure_dir(self.disk, path)
        if not self.disk.stamp(folder):
            with locks.guard(self.machine, account, wait=True), suppress(FileExistsError):
                # Operations in flight write by path, and the eraser may have died while it waited for them.
                for name in erasures.pending(self.machine, self.root, erasures.tag_of(key.account, key.user)):
                    erasures.wait_for_writers(self.machine, f"{self.root}/{name}")
                self.disk.make_dir(folder)
        self.disk.sync_dir(account)
        ensure_dir(self.disk, f"{folder}/sessions")

    def users(self) -> list[tuple[str, str]]:
        """Each account and user. One whose name is too long to be spelled out is known by its sessions alone."""
        folder = f"{self.root}/users"
        pairs = ((a, u) for a in names_in(self.disk, folder) for u in names_in(self.disk, f"{folder}/{a}"))
        return [owner for account, user in pairs if (owner := self._owner(account, user))]

    def _owner(self, account_folder: str, user_folder: str) -> tuple[str, str] | None:
        if (account := unescape(account_folder)) and (user := unescape(user_folder)):
            return account, user
        sessions = f"{self.root}/users/{account_folder}/{user_folder}/sessions"
        for name in names_in(self.disk, sessions) if "~" in account_folder + user_folder else ():
            with suppress(NotADirectoryError):
                if (meta := read_meta(self.disk, f"{sessions}/{name}")) and meta.owner:
                    return meta.owner
        return None

    def sessions(self, account: str, user: str, after: str = "", limit: int | None = None) -> list[tuple[str, float]]:
        """Ids in order, each with the time of its last change."""
        folder = f"{user_dir(self.root, account, user)}/sessions"
        named = []
        for name in names_in(self.disk, folder):
            if id := unescape(name):
                named.append((id, name))
            elif "~" in name and (meta := read_meta(self.disk, f"{folder}/{name}")):
                named.append((meta.session_id, name))
        found: list[tuple[str, float]] = []
        for id, name in sorted(named):
            if id > after and len(found) != limit and (stamp := self.disk.stamp(f"{folder}/{name}/{META}")):
                found.append((id, max(stamp[1], (self.disk.stamp(f"{folder}/{name}/{LOG}") or stamp)[1])))
        return found

    def hint_name(self, key: SessionKey, kind: HintKind) -> str:
        return f"{hashlib.blake2b(encode(key), digest_size=16).hexdigest()}.{kind}"

    def has_hint(self, key: SessionKey, kind: HintKind) -> bool:
        return self.disk.stamp(f"{self.hints_folder}/{self.hint_name(key, kind)}") is not None

    def leave_hint(self, hint: Hint) -> None:
        """Needs the session's lock."""
        with self.holding_hint(hint):
            pass

    @contextmanager
    def holding_hint(self, hint: Hint) -> Iterator[None]:
        """Leaves it, and keeps it from being cleared meanwhile, even if there is no such session yet."""
        name = self.hint_name(hint.key, hint.kind)
        path = f"{self.hints_folder}/{name}"
        while True:
            if self.read_hint(name):
                self.disk.sync_dir(self.hints_folder)
            else:
                replace_file(self.disk, path, document(hint))
            with ExitStack() as stack:
                try:
                    held = stack.enter_context(locks.guard(self.machine, path, wait=True, is_file=True))
                except FileNotFoundError:  # it was cleared just now
                    continue
                if held:
                    yield
                    return

    def clear_hint(self, key: SessionKey, kind: HintKind, *, if_orphaned: bool = False) -> None:
        """Needs the session's lock, unless it is only to go `if_orphaned`."""
        path = f"{self.hints_folder}/{self.hint_name(key, kind)}"
        with suppress(FileNotFoundError), locks.guard(self.machine, path, wait=False, is_file=True) as mine:
            if mine and not if_orphaned:
                self.disk.remove(path)
            elif mine and not self.disk.stamp(f"{session_dir(self.root, key)}/{META}"):
                self.sync_absence(key)
                self.disk.remove(path)
        if not if_orphaned:
            self.disk.remove(f"{path}.tmp")

    def sync_absence(self, key: SessionKey) -> None:
        """Whoever deleted the session, or erased its user, may not have synced that yet."""
        try:
            self.disk.sync_dir(os.path.dirname(session_dir(self.root, key)))
        except FileNotFoundError:
            with suppress(FileNotFoundError):
                self.disk.sync_dir(self.root)
                self.disk.sync_dir(os.path.dirname(user_dir(self.root, key.account, key.user)))

    def hint_names(self) -> list[str]:
        return [name for name in names_in(self.disk, self.hints_folder) if name.endswith((".work", ".idle"))]

    def read_hint(self, name: str) -> Hint | None:
        return read_document(read_optional(self.disk, f"{self.hints_folder}/{name}") or b"", Hint)

    def throw_away(self, folder: str) -> None:
        """The rename is the moment of deletion, and needs no free space. A sweep finishes what a crash leaves.

        The caller holds the folder's guard, which keeps the sweep away meanwhile.
        """
        path = f"{self._trash}/{self.clock.nonce()}"
        self.disk.rename(folder, path)
        self.disk.sync_dir(self._trash)
        self.disk.sync_dir(os.path.dirname(folder))
        self.disk.remove(path)
        self.disk.sync_dir(self._trash)

    @contextmanager
    def scratch(self) -> Iterator[str]:
        """A folder to build something in. Unless it is renamed away, it is trash."""
        path = f"{self._trash}/{self.clock.nonce()}"
        with locks.guard(self.machine, self._trash, wait=True):
            self.disk.make_dir(path)
            lock = self.disk.open_dir(path)
            lock.try_lock()
        try:
            yield path
        finally:
            locks.release(lock)
            self.disk.remove(path)

    def empty_trash(self) -> None:
        if not names_in(self.disk, self._trash):
            return
        with locks.guard(self.machine, self._trash, wait=False) as locked:
            names = names_in(self.disk, self._trash) if locked else []
        self.disk.sync_dir(self._trash)  # or a power loss could bring a session back with half of its files
        for name in names:
            path = f"{self._trash}/{name}"
            with suppress(FileNotFoundError), locks.guard(self.machine, path, wait=False) as abandoned:
                if abandoned:
                    self.disk.remove(path)
        self.disk.sync_dir(self._trash)

    def _make_dirs(self, path: str) -> None:
        if not self.disk.stamp(path):
            self._make_dirs(os.path.dirname(path))
            ensure_dir(self.disk, path)
        else:  # whoever made it may have died before syncing it. If it is not ours, its parent may refuse.
            try:
                self.disk.sync_dir(os.path.dirname(path))
            except OSError as error:
                if error.errno == errno.EIO:
                    raise
