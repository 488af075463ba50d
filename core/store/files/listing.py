"""A user's sessions by recent activity, without looking at each of them every time, and without slowing an append.

A process that lists keeps what it has read of each session. It must then learn which sessions any process has changed
since. Writers could record every change, but most are never listed. So the lister asks to be told, once:

1. The lister takes a session's lock, sets LISTED in it, reads the session, and lets go.
2. A writer reads the lock's bytes anyway. If LISTED is set, it writes a new random value to the session's *slot* in the
   user's file `changes`, and clears LISTED. It does both before it changes anything, in case it dies midway.
3. The next listing compares `changes` with its own copy, and does step 1 again for the sessions whose slots differ.

So an append pays only if it is the first since a listing. The file has a fixed size, and sessions share slots, which
costs a few needless reads. A lister never waits: a session whose lock is held is read anyway, and again the next time.
Sessions that are new or gone show in the names of the folder.

Nothing here is synced, because after a power loss no process remembers anything. A `changes` that is missing is filled
with a new random value, which makes every lister read everything again.
"""

import os
import threading
from bisect import bisect_left, insort
from contextlib import closing, suppress
from operator import attrgetter
from zlib import crc32

from turnkeep.core import forks
from turnkeep.core.keys import archive_id
from turnkeep.core.messages.message import Message
from turnkeep.core.store.files.disk import Disk, Machine, read_optional
from turnkeep.core.store.files.layout import HISTORY, LOG, META, unescape
from turnkeep.core.store.files.lines import from_line
from turnkeep.core.store.files.meta import read_meta
from turnkeep.core.store.files.session_lock import SessionLock
from turnkeep.core.store.records import Listed

CHANGES = "changes"

_SLOTS = 2048
_SLOT_BYTES = 8
_FIRST_TAIL_BYTES = 8192
_MAX_REMEMBERED_SESSIONS = 200_000

_activity = attrgetter("active_at", "id")


def tell_listers(machine: Machine, session_folder: str, lock: SessionLock) -> None:
    """Step 2, for a writer that holds the lock and has found LISTED set."""
    sessions_folder, name = os.path.split(session_folder)
    path = f"{os.path.dirname(sessions_folder)}/{CHANGES}"
    try:
        with closing(machine.disk.open(path)) as file:
            file.write(_slot_of(name) * _SLOT_BYTES, _new_value(machine))
    except OSError:
        machine.disk.remove(path)  # which tells them too, and needs no free space
    lock.set_listed(False)


def read_listed(disk: Disk, folder: str) -> Listed | None:
    """None if the folder holds no session, or one whose id is lost."""
    try:
        meta_stamp = disk.stamp(f"{folder}/{META}")
    except NotADirectoryError:
        return None
    if meta_stamp is None:
        return None
    log_stamp = disk.stamp(f"{folder}/{LOG}") or meta_stamp
    changed_at = max(meta_stamp[1], log_stamp[1])
    meta = read_meta(disk, folder)
    id = unescape(os.path.basename(folder))
    if meta is None:
        return Listed(id, changed_at, changed_at, has_archives=_has_first_archive(disk, folder)) if id else None
    if id is None and "~" not in os.path.basename(folder):
        return None

    # A file's own time will not do: it is coarser than appends are frequent, and a commit or a close moves it.
    newest = _last_message(disk, f"{folder}/{LOG}")
    if meta.archives and (newest is None or newest.seq < meta.archived):
        newest = _last_message(disk, f"{folder}/{HISTORY}/{archive_id(meta.archives)}/{LOG}") or newest
    active_at = max(meta.created_at, newest.at if newest else 0)
    head = max(meta.archived, newest.seq if newest else 0)
    metadata = meta.config.get("metadata") or {}
    has_archives = meta.archives > 0 or _has_first_archive(disk, folder)
    return Listed(id or meta.session_id, changed_at, active_at, head, meta.config.get("title"), metadata, has_archives)


class Listings:
    """What this process remembers of the users whom it has listed most recently. Threads may share it."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._reset()
        forks.in_child(self, Listings._reset)

    def _reset(self) -> None:
        self._by_folder: dict[str, _Listing] = {}  # least recently used first
        self._lock = threading.Lock()

    def recent(self, user_folder: str) -> list[Listed]:
        with self._lock:
            listing = self._by_folder.pop(user_folder, None)
            if listing is None:
                self._make_room()
                listing = _Listing(self._machine, user_folder)
            self._by_folder[user_folder] = listing
        return listing.recent()

    def forget(self, user_folder: str) -> None:
        self._by_folder.pop(user_folder, None)

    def _make_room(self) -> None:
        sizes = [(folder, listing.size) for folder, listing in list(self._by_folder.items())]
        total = sum(size for _, size in sizes)
        for folder, size in sizes:
            if total <= _MAX_REMEMBERED_SESSIONS:
                return
            self.forget(folder)
            total -= size


class _Listing:
    """One user's sessions, by the names of their folders."""

    def __init__(self, machine: Machine, user_folder: str) -> None:
        self._machine = machine
        self._sessions_folder = f"{user_folder}/sessions"
        self._changes_path = f"{user_folder}/{CHANGES}"
        self._lock = threading.Lock()
        self._changes = b""  # as the file was before the last reading
        self._names: set[str] = set()
        self._slots: dict[int, set[str]] = {}
        self._unsure: set[str] = set()  # those that have to be read, whatever their slots say
        self._listed: dict[str, Listed] = {}
        self._in_order: list[Listed] = []  # the least recently active first

    @property
    def size(self) -> int:
        """Roughly what it takes of memory, in sessions. The copy of `changes` is worth about 50."""
        return 50 + len(self._names)

    def recent(self) -> list[Listed]:
        with self._lock:
            self._follow_names()
            if self._names:
                self._follow_changes()
            for name in list(self._unsure):
                self._read(name)
            return self._in_order[::-1]

    def _follow_names(self) -> None:
        try:
            names = set(self._machine.disk.names(self._sessions_folder))
        except FileNotFoundError:
            names = set()
        if names == self._names:
            return
        for name in self._names - names:
            self._slots[_slot_of(name)].remove(name)
            self._unsure.discard(name)
            self._remember(name, None)
        for name in names - self._names:
            self._slots.setdefault(_slot_of(name), set()).add(name)
            self._unsure.add(name)
        self._names = names

    def _follow_changes(self) -> None:
        changes = read_optional(self._machine.disk, self._changes_path) or b""
        if len(changes) != _SLOTS * _SLOT_BYTES:
            changes = _new_value(self._machine) * _SLOTS
            with suppress(OSError), closing(self._machine.disk.open(self._changes_path, create=True)) as file:
                file.write(0, changes)
        if changes == self._changes:
            return
        for slot, names in self._slots.items():
            place = slice(slot * _SLOT_BYTES, (slot + 1) * _SLOT_BYTES)
            if changes[place] != self._changes[place]:
                self._unsure |= names
        self._changes = changes

    def _read(self, name: str) -> None:
        """Step 1."""
        folder = f"{self._sessions_folder}/{name}"
        disk = self._machine.disk
        try:
            lock = SessionLock(self._machine, folder, create=False)
        except OSError:
            self._remember(name, read_listed(disk, folder))
            return
        with closing(lock):
            will_be_told = False
            with suppress(OSError):
                if lock.try_acquire() and lock.is_in_place():
                    lock.set_listed(True)
                    will_be_told = True
            listed = read_listed(disk, folder)
        self._remember(name, listed)
        if will_be_told and listed:
            self._unsure.remove(name)

    def _remember(self, name: str, listed: Listed | None) -> None:
        before = self._listed.pop(name, None)
        if before:
            del self._in_order[bisect_left(self._in_order, _activity(before), key=_activity)]
        if listed:
            self._listed[name] = listed
            insort(self._in_order, listed, key=_activity)


def _has_first_archive(disk: Disk, folder: str) -> bool:
    """A crash in mid-commit leaves an archive that the meta does not count yet."""
    return disk.stamp(f"{folder}/{HISTORY}/{archive_id(1)}") is not None


def _slot_of(name: str) -> int:
    return crc32(os.fsencode(name)) % _SLOTS


def _new_value(machine: Machine) -> bytes:
    return bytes.fromhex(machine.clock.nonce()[: 2 * _SLOT_BYTES])


def _last_message(disk: Disk, path: str) -> Message | None:
    """The last that can be read. It reads ever more of the file's end until it has a whole one."""
    with suppress(FileNotFoundError), closing(disk.open(path)) as file:
        size = os.path.getsize(path)
        length = _FIRST_TAIL_BYTES
        while True:
            for line in reversed(file.read(max(0, size - length), length).split(b"\n")):
                message = from_line(line.strip(), Message)
                if message:
                    return message
            if length >= size:
                break
            length *= 8
    return None
