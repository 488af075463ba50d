"""Catching up: how a process keeps a session in memory while other processes write to its folder.

Reading the folder for each operation would be correct, and slow. So a process keeps its SessionState between holds of
the session's lock, and each hold starts by finding out, as cheaply as it can, what has happened since the last:

    It finds                                          Because of                       And reads
    the same signals and stamp, the same log's tail   nothing                          nothing
    the same signals and stamp, another tail          appends                          the new lines
    only the signal of Phase 2 changed                a summary, or a failure          those, and the newest archives
    anything else                                     a commit, a rewind, a person     everything: a *load*

The *signals* are the bytes of the lock (see `session_lock`). A writer changes them before it changes anything else, so
one that dies midway has still warned the others. The *stamp* of the folder changes with the names in it, which catches
a person's editor, and a session that was deleted and made again.

A load writes nothing that a reader could notice. It only notes, in `needs_repair`, what a crash has left: a torn write,
or messages that are both in an archive and in the log. The next write calls `repair` first.

Whoever made a name or wrote a line may have died before syncing it. A load therefore syncs what it has read, so that
nothing is ever acknowledged on top of something that a power loss could still take away.

A log that has lost its end looks like one that was never longer. So the lock also notes the head, and a load that finds
less reports the rest as a gap. The head stays where it was, so the lost seqs are not given to other messages.
"""

import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from turnkeep.core.archive.coverage import MAX_GAPS, GapFields, resurvey, survey
from turnkeep.core.archive.retry import SURVEY_REACH
from turnkeep.core.errors import SessionNotFound, no_session
from turnkeep.core.keys import SessionKey
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.turns import DeferredTimeline
from turnkeep.core.policies import SessionConfig
from turnkeep.core.store.files import locks
from turnkeep.core.store.files.archives import Archives
from turnkeep.core.store.files.disk import Machine, ensure_dir, read_optional, write_file
from turnkeep.core.store.files.errors import reports_session_errors
from turnkeep.core.store.files.ids import IdIndex
from turnkeep.core.store.files.layout import DAMAGED, HISTORY, INCOMING, LOG, META, session_dir
from turnkeep.core.store.files.listing import tell_listers
from turnkeep.core.store.files.log import Log
from turnkeep.core.store.files.meta import read_meta, write_meta
from turnkeep.core.store.files.outputs import Outputs
from turnkeep.core.store.files.recovery import Scan, gaps_in
from turnkeep.core.store.files.replacing import finish_swap
from turnkeep.core.store.files.root import Root
from turnkeep.core.store.files.session_lock import SessionLock
from turnkeep.core.store.gaps import MISSING
from turnkeep.core.store.interface import Approach
from turnkeep.core.store.lookup import Lookup
from turnkeep.core.store.records import Contents, SessionMeta, lost_meta, new_meta
from turnkeep.core.store.snapshot import without_batches
from turnkeep.core.store.state import SessionState, still_live


class SessionFolder:
    """The reading half of a SessionStore, and the repair that every write starts with."""

    archives: Archives
    outputs: Outputs
    _lookup: Lookup[IdIndex]
    _unreadable: list[bytes]  # found in the log, and not yet set aside

    def __init__(self, root: Root, key: SessionKey) -> None:
        self.root = root
        self.disk = root.disk
        self.clock = root.clock
        self.key = key
        self.folder = session_dir(root.path, key)
        self.state = SessionState(key)
        self.log = Log(root.machine, f"{self.folder}/{LOG}")
        self._open_lock: SessionLock | None = None
        self._is_loaded = False
        self._stamp: Hashable = None
        self._names_changed = False  # by this process, so the stamp has to be taken again

    @reports_session_errors
    def begin(self, create: SessionConfig | None = None, approach: Approach = "current") -> bool:
        """It is always alone, whatever the approach."""
        while True:
            lock = self._open_lock or self._find_lock(create is not None)
            known = lock.signals
            lock.acquire()
            same_names = self.disk.stamp(self.folder) == self._stamp and self._is_loaded
            if same_names and lock.signals == known:
                self._read_appends()
                return False
            if lock.is_in_place():
                break
            self.forget()
        if same_names and lock.only_phase_2_since(known):
            self._read_appends()
            self._resurvey()
            return False
        return self._load(create)

    @reports_session_errors
    def end(self) -> None:
        lock = self._open_lock
        if lock is None:
            return
        if self._names_changed:
            self._names_changed = False
            self._stamp = self.disk.stamp(self.folder)
            if not lock.is_in_place():  # erased meanwhile, so that was another session's stamp
                self.forget()
                return
        lock.unlock()

    def forget(self) -> None:
        self._is_loaded = False
        lock, self._open_lock = self._open_lock, None
        if lock:
            lock.close()
        self.log.close()

    def close(self) -> None:
        """Gives back the log's spare room, if that takes no waiting."""
        lock = self._open_lock
        # A log that needs repair is left as it is, since the others count on a repair being signalled.
        if lock and self._is_loaded and not self.state.needs_repair and self.log.has_spare_room:
            with suppress(OSError):
                known = lock.signals
                if lock.try_acquire() and lock.only_phase_2_since(known) and self.log.read_new(lock.head) is None:
                    self.log.trim()
        self.forget()
        vars(self).pop("_lookup", None)  # it refers back to this, which would leave the messages to the collector

    def look_at_archives(self) -> None:
        count = self.state.coverage.count
        if self.archives.count(count) != count:
            self.reload()
        self._resurvey()

    @reports_session_errors
    def reload(self, written: list[Message] | None = None) -> None:
        """`written` is the whole log, if this process has just written it, and spares reading it back."""
        self._lock.read_signals()
        self._load(None, written)

    @reports_session_errors
    def find(self, id: str) -> Message | None:
        return self._lookup.find(id, self.state.live, self.state.coverage.count)

    def contents(self, number: int, *, reasoning: bool = False) -> Contents:
        return self._lookup.contents(number, reasoning=reasoning, as_of=self.state.changes)

    @reports_session_errors
    def report(self, *gaps: GapFields) -> None:
        if gaps and self._open_lock and not self._open_lock.is_in_place():
            raise self._not_found()
        self.state.seen_gaps.update(dict.fromkeys(gaps))

    @reports_session_errors
    def repair(self) -> None:
        """Leaves a log that is whole, trimmed and known to be on the disk."""
        state = self.state
        if not state.needs_repair or self.root.machine.read_only:  # there, the write that follows fails by itself
            return
        self._announce()
        if any(self._unreadable):
            set_aside(self.root.machine, self.folder, [b"\n".join(self._unreadable)])
        if state.unsaved_gaps:
            self._write_meta_undated(replace(state.meta, gaps=(*state.meta.gaps, *state.unsaved_gaps)[-MAX_GAPS:]))
        self._unreadable = []
        state.unsaved_gaps = []
        self._write_log(state.live.messages)
        if state.meta.archives != state.coverage.count:
            self._write_meta_undated(replace(state.meta, archives=state.coverage.count, archived=state.archived))

    @property
    def _lock(self) -> SessionLock:
        assert self._open_lock, "call begin first"
        return self._open_lock

    def _announce(self) -> None:
        """Makes other processes load again. It comes before the change, in case this one dies midway."""
        self._tell_listers()
        self._lock.signal_change()
        self._names_changed = True

    def _tell_listers(self) -> None:
        if self._lock.is_listed:
            tell_listers(self.root.machine, self.folder, self._lock)

    def _write_log(self, messages: Sequence[Message]) -> None:
        state = self.state
        self._announce()
        with self._replacing_log(messages):
            self.log.rewrite(without_batches(messages))
        self._lock.trust_log()
        state.live = DeferredTimeline(self.clock.paced(messages))
        self._lookup.forget_live()
        state.needs_repair = False
        state.changes += 1
        state.version += 1

    @contextmanager
    def _replacing_log(self, messages: Sequence[Message], archived: int | None = None) -> Iterator[None]:
        """Keeps the note of the head true. Whatever makes `messages` the live log does it, durably, inside this.

        `archived` is the last seq in an archive afterwards, if the archives are replaced as well.
        """
        if archived is None:
            meta = self.state.meta
            newest = self.archives.meta(self.archives.count(meta.archives))  # they may have just changed
            archived = max(meta.archived, newest.last_seq)
        head = max(archived, messages[-1].seq if messages else 0)
        takes_back = head < self.state.last_stored
        if takes_back:
            self._lock.lower_head(head)
        yield
        if head > self._lock.head:
            self._lock.raise_head(head)

    def _write_meta(self, meta: SessionMeta) -> None:
        """For a change that counts as use of the session."""
        self._write_meta_undated(replace(meta, updated_at=self.clock.now()))

    def _write_meta_undated(self, meta: SessionMeta) -> None:
        self._announce()
        write_meta(self.disk, self.folder, meta)
        self.state.adopt(meta)
        self.state.version += 1

    def _find_lock(self, create: bool) -> SessionLock:
        while self._open_lock is None:
            try:
                self._open_lock = SessionLock(self.root.machine, self.folder)
            except FileNotFoundError:
                if not create:
                    self.root.sync_absence(self.key)
                    raise self._not_found() from None
                with suppress(FileExistsError, FileNotFoundError):  # somebody else made it, or erased the user
                    if not self.disk.stamp(os.path.dirname(self.folder)):
                        self.root.make_sessions_folder(self.key.owner)
                    self.disk.make_dir(self.folder)
        return self._open_lock

    def _not_found(self) -> SessionNotFound:
        return no_session(self.key.id)

    def _read_appends(self) -> None:
        state = self.state
        if state.needs_repair and self._unreadable:
            return  # whoever appends next repairs first, and announces it
        try:
            found = self.log.read_new(self._lock.head)
        except OSError:
            self._lock.distrust_log()  # what failed may be the fsync of another's lines
            raise
        if found is None:
            if self._lock.head > state.head:  # what another process appended has been lost already
                self._load(None)
            return
        if found.clean and not gaps_in(found, LOG, state.head + 1, self._lock.head):
            state.extend(self.clock.paced(found.messages))
            state.version += 1
        else:
            self._load(None)

    def _resurvey(self) -> None:
        state = self.state
        coverage = resurvey(self.archives, state.coverage, SURVEY_REACH)
        if coverage != state.coverage:
            state.coverage = coverage
            state.changes += 1

    def _load(self, create: SessionConfig | None, written: list[Message] | None = None) -> bool:
        """Reads everything. Returns whether there was nothing, and the session was made."""
        state = self.state
        self._is_loaded = False
        if self.disk.stamp(f"{self.folder}/{INCOMING}"):
            with locks.hold_folder(self.root.machine, self.folder, wait=True):
                self._announce()
                finish_swap(self.root.machine, self.folder, self.root.trash.folder)
        self.archives = Archives(self.root.machine, self.folder)
        self.outputs = Outputs(self.disk, self.folder)
        self._lookup = Lookup(self.archives, self._read_ids, self.report)
        state.unsaved_gaps = []
        state.seen_gaps = {}

        created = False
        meta = read_meta(self.disk, self.folder)
        count = self.archives.count(meta.archives) if meta else self.archives.count_by_listing()
        if meta is None and (count or self._lock.head or self._has_remains()):
            state.unsaved_gaps.append((META, "the session's policies are missing or unreadable", None, None))
            meta = lost_meta(self.key)
        elif meta is None:
            meta = self._create(create)
            created = True
        state.adopt(meta)

        found = self._read_log() if written is None else Scan(written)
        if not created and not self.root.machine.read_only:
            self._sync_names()
        state.coverage = survey(self.archives, count)
        state.newest_archive = self.archives.meta(count)
        self._take_live(found)
        if state.head and not (self._lock.head or state.needs_repair or self.root.machine.read_only):
            try:  # format 1 noted no head, and one of its sessions may never be appended to again
                self._confirm_log()
            except OSError:
                state.needs_repair = True
        state.idle_hinted = False
        state.id_prefix = f"msg_{self.clock.nonce()[:10]}"
        state.changes += 1
        state.version += 1
        self._is_loaded = True
        self._names_changed = True
        return created

    def _confirm_log(self) -> None:
        """Makes sure that all of the log is on the disk, and then notes its head."""
        try:
            self.log.confirm()
        except OSError:
            self._lock.distrust_log()
            raise
        self._lock.raise_head(self.state.head)

    def _read_ids(self, archives: int) -> IdIndex:
        return IdIndex(self.disk, self.folder, archives, lambda number: self._lookup.contents(number).messages)

    def _has_remains(self) -> bool:
        return bool(read_optional(self.disk, f"{self.folder}/{LOG}") or self.disk.stamp(f"{self.folder}/{META}"))

    def _create(self, config: SessionConfig | None) -> SessionMeta:
        """The meta comes last: a session exists from the moment that it has one."""
        if config is None:
            self.root.sync_absence(self.key)
            raise self._not_found()
        self.log.create()
        with suppress(FileExistsError):
            self.disk.make_dir(self.archives.folder)
        path = self.folder
        self.disk.sync_dir(path)
        while len(path) > len(self.root.path):
            path = os.path.dirname(path)
            self.disk.sync_dir(path)
        meta = new_meta(self.key, config, self.clock)
        write_meta(self.disk, self.folder, meta)
        return meta

    def _read_log(self) -> Scan:
        try:
            found = self.log.load(self._lock.head)
        except OSError:
            self._lock.distrust_log()
            raise
        if found is None:
            self.state.unsaved_gaps.append((LOG, "the live log is missing", None, None))
            return Scan(unreadable=[b""])
        return found

    def _sync_names(self) -> None:
        if self.disk.stamp(self.archives.folder):
            self.disk.sync_dir(self.archives.folder)
        else:
            self.disk.make_dir(self.archives.folder)
        self.disk.sync_dir(self.folder)
        self.disk.sync_dir(os.path.dirname(self.folder))

    def _take_live(self, found: Scan) -> None:
        """A crash between sealing an archive and trimming the log leaves its messages in both. The archive wins."""
        state = self.state
        newest = state.newest_archive
        is_trimmed = state.meta.archives == state.coverage.count
        state.archived = max(newest.last_seq, state.meta.archived) if is_trimmed else newest.last_seq
        messages = found.messages
        if not newest.rebuilt:  # or nothing says which of them are carried
            messages = still_live(messages, state.archived, newest.carry)
        gaps = gaps_in(found, LOG, state.archived + 1, self._lock.head)
        if newest.last_seq < state.archived:
            gaps.append((HISTORY, MISSING, newest.last_seq + 1, state.archived))
        state.unsaved_gaps += [gap for gap in gaps if gap not in state.meta.gaps]
        self._unreadable = found.unreadable
        state.load_live(self.clock.paced(messages))
        state.head = max(state.head, self._lock.head)
        state.needs_repair = (
            self._lock.log_is_suspect
            or len(messages) < len(found.messages)
            or not is_trimmed
            or not found.clean
            or bool(state.unsaved_gaps)
        )


def set_aside(machine: Machine, session_folder: str, unreadable: Iterable[bytes]) -> None:
    """Keeps each in a file of its own in `damaged/`, for a person to look at."""
    folder = f"{session_folder}/{DAMAGED}"
    for data in unreadable:
        ensure_dir(machine.disk, folder)
        write_file(machine.disk, f"{folder}/{machine.clock.nonce()}", data)
        machine.disk.sync_dir(folder)
