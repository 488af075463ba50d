"""One session's files, and what is remembered of them between two holds of its lock."""

import os
from collections.abc import Hashable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from turnkeep.core.archive.coverage import ArchiveMeta, Coverage, GapFields, resurvey, survey
from turnkeep.core.archive.retry import MAX_ROLLED
from turnkeep.core.commit.auto_commit import Trigger, trigger_of
from turnkeep.core.commit.tool_outputs import Limits
from turnkeep.core.errors import SessionNotFound
from turnkeep.core.keys import SessionKey
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.turns import Timeline
from turnkeep.core.pacing import paced
from turnkeep.core.policies import Retention, SessionConfig
from turnkeep.core.results import Gap
from turnkeep.core.store.files import locks
from turnkeep.core.store.files.archives import Archives, Contents
from turnkeep.core.store.files.disk import File, ensure_dir, read_optional, write_file
from turnkeep.core.store.files.ids import IdIndex
from turnkeep.core.store.files.layout import LOCK, LOG, META, session_dir
from turnkeep.core.store.files.lines import Scan, gaps_in
from turnkeep.core.store.files.log import Log
from turnkeep.core.store.files.lookup import Lookup
from turnkeep.core.store.files.meta import SessionMeta, read_meta, write_meta
from turnkeep.core.store.files.outputs import ToolResults
from turnkeep.core.store.files.store import Store

_MAX_GAPS = 100


class SessionFiles:
    """Call `lock`, work, then `unlock`. After any unforeseen error call `forget`, and the disk is read afresh."""

    meta: SessionMeta
    config: SessionConfig
    retention: Retention
    trigger: Trigger | None
    limits: Limits
    archives: Archives
    results: ToolResults
    coverage: Coverage
    live: Timeline
    archived: int  # the last seq in an archive
    head: int  # the last seq of all
    had_query: bool
    idle_hinted: bool
    id_prefix: str
    _unreadable: list[bytes]
    _new_gaps: list[GapFields]  # in the log, and not yet saved
    _seen_gaps: dict[GapFields, None]  # in archives and stored results
    _lookup: Lookup

    def __init__(self, store: Store, key: SessionKey) -> None:
        self.store, self.disk, self.clock, self.key = store, store.disk, store.clock, key
        self.folder = session_dir(store.root, key)
        self.log = Log(self.disk, f"{self.folder}/{LOG}")
        self.changes = 0  # counts all but appends
        self.needs_repair = False
        self._lock: File | None = None
        self._signals: bytes | None = None  # None: nothing is remembered
        self._stamp: Hashable = None
        self._restamp = False

    def lock(self, create: SessionConfig | None = None) -> bool:
        """Takes the lock and refreshes. Makes a missing session if `create` is given, and returns whether it did."""
        while True:
            file = self._lock or self._open_lock(create is not None)
            signals, stamp = locks.take_turn(file, self.clock), self.disk.stamp(self.folder)
            if signals == self._signals and stamp == self._stamp:
                self._catch_up()
                return False
            if file.is_at(f"{self.folder}/{LOCK}"):
                break
            self.forget()  # the session was deleted, and this lock with it
        known, self._signals = self._signals, None
        created = False
        if known is not None and stamp == self._stamp and locks.only_phase_2_differs(known, signals):
            self._signals = signals
            self._catch_up()
            self.look_at_archives()
        else:
            created = self._load(signals, create)
        return created

    def unlock(self) -> None:
        if self._lock:
            if self._restamp:
                self._stamp, self._restamp = self.disk.stamp(self.folder), False
                if not self._lock.is_at(f"{self.folder}/{LOCK}"):  # erased meanwhile, so that was not this one's stamp
                    self.forget()
                    return
            self._lock.unlock()

    def forget(self) -> None:
        self._signals = None
        self.log.close()
        if self._lock:
            locks.release(self._lock)
        self._lock = None

    def close(self) -> None:
        """Gives back the log's spare room, if that takes no waiting."""
        with suppress(OSError):
            lock = self._lock
            whole = self._signals is not None and not self.needs_repair  # others count on a repair being announced
            if lock and whole and self.log.has_spare_room and lock.try_lock():
                assert self._signals is not None
                same = lock.read(0, locks.SIGNAL_BYTES)[locks.FILES] == self._signals[locks.FILES]
                if same and self.log.news() is None:
                    self.log.trim()
        self.forget()

    def announce(self) -> None:
        """Makes other processes read everything again. It comes before the change, in case this one dies midway."""
        self._signal(locks.FILES, self.clock.nonce().encode())
        self.touch()

    def touch(self) -> None:
        """Says that the names in the session's folder are about to change."""
        self._restamp = True

    def append(self, messages: Sequence[Message]) -> None:
        try:
            self.log.append(messages)
        except BaseException:
            with suppress(OSError):
                self._signal(locks.SUSPECT, b"!")
            self.log.undo()
            raise
        self._extend(messages)

    def confirm(self) -> None:
        """Comes before acknowledging messages that were found to be there already."""
        try:
            self.log.confirm()
        except OSError:
            self._distrust()
            raise

    def rewrite(self, messages: Sequence[Message]) -> None:
        self.announce()
        self.log.rewrite([replace(message, batch=None) if message.batch else message for message in messages])
        self._signal(locks.SUSPECT, b" ")
        self.live, self.needs_repair = Timeline(messages), False
        self.changes += 1

    def repair(self) -> None:
        """Every write starts here. It leaves a log that is whole, trimmed and known to be on the disk."""
        if not self.needs_repair:
            return
        self.announce()
        if any(self._unreadable):
            ensure_dir(self.disk, folder := f"{self.folder}/damaged")
            write_file(self.disk, f"{folder}/{self.clock.nonce()}", b"\n".join(self._unreadable))
            self.disk.sync_dir(folder)
        if self._new_gaps:
            self.save_meta(replace(self.meta, gaps=(*self.meta.gaps, *self._new_gaps)[-_MAX_GAPS:]))
        self._unreadable, self._new_gaps = [], []
        self.rewrite(self.live.messages)
        if self.meta.archives != self.coverage.count:
            self.save_meta(replace(self.meta, archives=self.coverage.count, archived=self.archived))

    def save_meta(self, meta: SessionMeta) -> None:
        self.announce()
        meta = replace(meta, updated_at=self.clock.now())
        write_meta(self.disk, self.folder, meta)
        self._adopt(meta)

    def reload(self) -> None:
        assert self._lock
        self._load(self._lock.read(0, locks.SIGNAL_BYTES), None)

    def look_at_archives(self) -> None:
        """Sees what Phase 2, or an operator, has done."""
        coverage = resurvey(self.archives, self.coverage, 2 * MAX_ROLLED)
        if coverage != self.coverage:
            self.coverage = coverage
            self.changes += 1

    @property
    def newest_archive(self) -> ArchiveMeta:
        return self.archives.meta(self.coverage.count)

    def contents(self, number: int, *, reasoning: bool = False) -> Contents:
        return self._lookup.contents(number, reasoning=reasoning, as_of=self.changes)

    def find(self, id: str) -> Message | None:
        return self._lookup.find(id, self.live, self.coverage.count)

    @property
    def index(self) -> IdIndex:
        return self._lookup.index(self.coverage.count)

    def report(self, *gaps: GapFields) -> None:
        if gaps and self._lock and not self._lock.is_at(f"{self.folder}/{LOCK}"):
            raise self._not_found()  # an erasure moves the folder without waiting for the lock: that is no damage
        self._seen_gaps.update(dict.fromkeys(gaps))

    @property
    def gaps(self) -> list[Gap]:
        found = dict.fromkeys((*self.coverage.gaps, *self._seen_gaps, *self.meta.gaps, *self._new_gaps))
        return [Gap(where=where, cause=cause, first_seq=first, last_seq=last) for where, cause, first, last in found]

    def _open_lock(self, create: bool) -> File:
        while self._lock is None:
            try:
                self._lock = self.disk.open(f"{self.folder}/{LOCK}", create=True)
            except FileNotFoundError:
                if not create:
                    self.store.sync_absence(self.key)
                    raise self._not_found() from None
                with suppress(FileExistsError, FileNotFoundError):
                    if not self.disk.stamp(os.path.dirname(self.folder)):
                        self.store.make_sessions_folder(self.key)
                    self.disk.make_dir(self.folder)
        return self._lock

    def _not_found(self) -> SessionNotFound:
        return SessionNotFound(f"there is no session {self.key.id!r:.200}", resource=self.key.id, type="session")

    def _signal(self, where: slice, value: bytes) -> None:
        assert self._lock and self._signals is not None
        self._lock.write(where.start, value)
        padded = self._signals.ljust(where.stop, b"\0")
        self._signals = padded[: where.start] + value + padded[where.stop :]

    def _catch_up(self) -> None:
        if self.needs_repair and self._unreadable:
            return  # whoever appends next repairs first, and announces it
        try:
            news = self.log.news()
        except OSError:
            self._distrust()
            raise
        if news is None:
            return
        if news.clean and not gaps_in(news, LOG, self.head + 1):
            self._extend(news.messages)
        else:
            self.reload()

    def _distrust(self) -> None:
        """The fsync of another's tail may be what failed."""
        assert self._lock
        with suppress(OSError):
            self._lock.write(locks.SUSPECT.start, b"!")

    def _extend(self, messages: Sequence[Message]) -> None:
        live = self.live
        for message in paced(messages):
            live.add(message)
            self.head = message.seq
        if live.anchors:
            self.had_query = True

    def _adopt(self, meta: SessionMeta) -> None:
        self.meta, self.config = meta, SessionConfig.of(meta.config)
        self.trigger, self.limits = trigger_of(self.config), Limits.of(self.config)
        self.retention = self.trigger.policy if self.trigger and not meta.retention else Retention.of(meta.retention)

    def _load(self, signals: bytes, create: SessionConfig | None) -> bool:
        disk, self._signals = self.disk, None
        self.archives, self.results = Archives(disk, self.folder), ToolResults(disk, self.folder)
        self._new_gaps = []
        self._seen_gaps = {}
        self._lookup = Lookup(disk, self.folder, self.archives, self.report)
        meta, created = read_meta(disk, self.folder), False
        if meta:
            count = self.archives.count(meta.archives)
        else:
            count = self.archives.count_by_listing()
            meta, created = self._replacement_meta(count, create)
        self._adopt(meta)
        try:
            found = self.log.load()
        except OSError:
            self._distrust()
            raise
        if found is None:
            found = Scan(unreadable=[b""])
            self._new_gaps.append((LOG, "the live log is missing", None, None))
        if not created:  # whoever made the names in these may have died before syncing them
            if disk.stamp(self.archives.folder):
                disk.sync_dir(self.archives.folder)
            else:
                disk.make_dir(self.archives.folder)
            disk.sync_dir(self.folder)
            disk.sync_dir(os.path.dirname(self.folder))
        self.coverage = survey(self.archives, count)
        self._take(found, suspect=signals[locks.SUSPECT] == b"!")
        self.idle_hinted, self.id_prefix = False, f"msg_{self.clock.nonce()[:10]}"
        self._signals, self._restamp = signals, True
        self.changes += 1
        return created

    def _replacement_meta(self, count: int, create: SessionConfig | None) -> tuple[SessionMeta, bool]:
        """For a new session, or for one whose own is lost. Its messages matter more than its policies."""
        disk = self.disk
        if count or read_optional(disk, f"{self.folder}/{LOG}") or disk.stamp(f"{self.folder}/{META}"):
            self._new_gaps.append((META, "the session's policies are missing or unreadable", None, None))
            return SessionMeta(self.key.id, "lost", 0, owner=self.key[:2]), False
        if create is None:
            self.store.sync_absence(self.key)
            raise self._not_found()
        self.log.create()
        with suppress(FileExistsError):
            disk.make_dir(self.archives.folder)
        path = self.folder
        disk.sync_dir(path)
        while len(path) > len(self.store.root):
            disk.sync_dir(path := os.path.dirname(path))
        config = create.model_dump(exclude_unset=True)
        meta = SessionMeta(self.key.id, self.clock.nonce(), self.clock.now(), config=config, owner=self.key[:2])
        write_meta(disk, self.folder, meta)
        return meta, True

    def _take(self, found: Scan, suspect: bool) -> None:
        newest, meta = self.newest_archive, self.meta
        trimmed = meta.archives == self.coverage.count
        self.archived = archived = max(newest.last_seq, meta.archived if trimmed else 0)
        messages = found.messages
        if not newest.rebuilt:
            carry = set(newest.carry)
            messages = [message for message in messages if message.seq > archived or message.seq in carry]
        known = set(meta.gaps)
        self._new_gaps += [gap for gap in gaps_in(found, LOG, archived + 1) if gap not in known]
        self._unreadable = found.unreadable
        self.live, self.head, self.had_query = Timeline(), archived, newest.had_query
        self._extend(messages)
        self.head = max(self.head, archived)
        duplicates = len(messages) < len(found.messages)
        self.needs_repair = suspect or duplicates or not trimmed or not found.clean or bool(self._new_gaps)
