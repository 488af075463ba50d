"""Each write to a session's folder, in the order of steps that lets a crash between any two lose nothing."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import get_args

from msgspec.structs import replace

from turnkeep.core.archive.states import Sealed
from turnkeep.core.errors import Stale
from turnkeep.core.keys import SessionKey
from turnkeep.core.messages.message import Message
from turnkeep.core.store.files import ids, locks
from turnkeep.core.store.files.archive_store import STAGING
from turnkeep.core.store.files.branches import BranchFiles
from turnkeep.core.store.files.disk import names_in
from turnkeep.core.store.files.errors import reports_session_errors, session_errors
from turnkeep.core.store.files.index import IndexFile
from turnkeep.core.store.files.layout import INCOMING, session_dir
from turnkeep.core.store.files.lines import documents
from turnkeep.core.store.files.loading import load_snapshot, write_session
from turnkeep.core.store.files.outputs import Outputs
from turnkeep.core.store.files.reader import FolderReader
from turnkeep.core.store.files.replacing import finish_swap
from turnkeep.core.store.files.session import SessionFolder, set_aside
from turnkeep.core.store.records import Branch, Hint, HintKind, SessionMeta
from turnkeep.core.store.snapshot import Branching, Output, Snapshot, without_batches


class FileSessionStore(SessionFolder):
    """A SessionStore. It holds the session's lock from `begin` to `end`, so no other writer comes between."""

    def reader(self) -> FolderReader:
        return FolderReader(self.root.machine, self.key, self.folder)

    def search_index(self) -> IndexFile:
        return self.root.search_index(self.key.owner)

    @reports_session_errors
    def branches(self) -> list[Branch]:
        return self._branch_files().branches()

    @reports_session_errors
    def shelved(self, serials: Iterable[int]) -> list[Message]:
        return self._branch_files().shelved(serials)

    @reports_session_errors
    def append(self, version: int, messages: Sequence[Message], outputs: Sequence[Output]) -> None:
        self._check(version)
        self._tell_listers()
        self._write_outputs(outputs)
        size = len(messages)
        if size > 1:  # so that recovery can tell whether all of them landed
            messages = [replace(one, batch=(index, size)).with_parts(one.parts) for index, one in enumerate(messages)]
        try:
            self.log.append(messages)
        except BaseException:
            self._lock.distrust_log()
            self.log.undo()
            raise
        self._lock.raise_head(messages[-1].seq)
        self.state.extend(self.clock.paced(messages))
        self.state.version += 1

    @reports_session_errors
    def confirm(self) -> None:
        self._confirm_log()

    @reports_session_errors
    def replace_live(self, version: int, messages: Sequence[Message], outputs: Sequence[Output]) -> None:
        self._check(version)
        self._write_outputs(outputs)
        self._write_log(messages)

    @reports_session_errors
    def save_meta(self, version: int, meta: SessionMeta) -> None:
        self._check(version)
        self._write_meta(meta)

    @reports_session_errors
    def note_read(self, version: int, meta: SessionMeta) -> None:
        self._check(version)
        if self.root.machine.read_only:
            self.state.adopt(meta)
        else:
            self._write_meta_undated(meta)

    @reports_session_errors
    def remove_outputs(self, version: int, ids: Sequence[str]) -> None:
        self._check(version)
        self.outputs.remove(ids)

    @reports_session_errors
    def drop_derived(self) -> None:
        self._announce()
        self._branch_files().settle()
        self.disk.remove(f"{self.folder}/{ids.FILE}")

    @reports_session_errors
    def replace(self, version: int, snapshot: Snapshot) -> None:
        """`replacing` has the steps."""
        self._check(version)
        machine, trash = self.root.machine, self.root.trash
        with trash.scratch() as copy:
            write_session(machine, copy, snapshot)
            self.leave_hint("work")  # so that a swap which a crash cuts short is finished with nobody asking
            with locks.hold_folder(machine, self.folder, wait=True):
                self._write_meta(replace(self.state.meta, incarnation=self.clock.nonce()))
                with self._replacing_log(snapshot.live, snapshot.meta.archived):
                    self.disk.rename(copy, f"{self.folder}/{INCOMING}")
                    finish_swap(machine, self.folder, trash.folder)
        self.reload()

    @reports_session_errors
    def drop_leftovers(self) -> None:
        Outputs.forget_last_read()
        self._branch_files().settle()
        drafts = [name for name in names_in(self.disk, self.folder) if name.endswith(".tmp")]
        for name in (*drafts, STAGING):
            self.disk.remove(f"{self.folder}/{name}")
        self.disk.sync_dir(self.archives.folder)
        self.disk.sync_dir(self.folder)
        self.root.trash.empty()

    @reports_session_errors
    def fork(self, key: SessionKey, snapshot: Snapshot) -> None:
        load_snapshot(self.root, key, snapshot, may_make_user=key.owner != self.key.owner)

    @reports_session_errors
    def durable_meta_of(self, key: SessionKey) -> SessionMeta | None:
        folder = session_dir(self.root.path, key)
        meta = FolderReader(self.root.machine, key, folder).meta()
        if meta is not None:
            self.root.disk.sync_dir(os.path.dirname(folder))
        return meta

    @reports_session_errors
    def delete(self, version: int) -> None:
        self._check(version)
        with locks.hold_folder(self.root.machine, self.folder, wait=True):
            with suppress(OSError):  # deleting must work on a full disk
                self._announce()
            self.root.trash.throw_away(self.folder)
        self.forget()
        self.clear_hints_if_gone()

    @contextmanager
    def committing(self, version: int, chunks: Sequence[Sealed], meta: SessionMeta) -> Iterator[None]:
        """Each chunk counts from its own rename. Until the log is trimmed its messages are in both, as a load knows."""
        state = self.state
        with session_errors(self):
            self._check(version)
            index = self._lookup.index(state.coverage.count)
            self._announce()
            self.leave_hint("work")
            yield
            for chunk in chunks:
                index.add(chunk.number, chunk.messages[len(chunk.meta.carried) :])
            newest = chunks[-1]
            state.take_sealed(chunks)
            self._write_log(state.live_after_sealing(newest.meta))
            self._write_meta(replace(meta, archives=newest.number, archived=state.archived))
            state.had_query = newest.meta.had_query or bool(state.live.anchors)
            if index.is_due:
                with suppress(OSError):  # it is derived, and the commit stands without it
                    index.save()

    @contextmanager
    def rewinding(
        self, version: int, archives: int, messages: Sequence[Message], seq: int, branching: Branching | None = None
    ) -> Iterator[None]:
        """A commit in reverse. It counts from the last writing of the log: until then, every message is there."""
        state = self.state
        with session_errors(self):
            self._check(version)
            with locks.hold_folder(self.root.machine, self.folder, wait=True):
                meta = branching.meta if branching else replace(state.meta, incarnation=self.clock.nonce())
                self._write_meta(replace(meta, archives=archives, archived=self.archives.meta(archives).last_seq))
                if archives < state.coverage.count:
                    self.leave_hint("work")
                    self.disk.remove(f"{self.folder}/{ids.FILE}")
                    self._write_log(messages)  # all that comes back has to be in the log before any archive goes
                yield
                live = without_batches(message for message in messages if message.seq <= seq)
                if branching:
                    live += without_batches(branching.messages)
                    self._write_branching(live, branching)
                else:
                    self._branch_files().settle()  # or a sync that a crash cut short would keep its text
                    self._write_log(live)
                named = {stored.id for message in live for stored in message.stored}
                self.outputs.remove([id for at, id in self.outputs.ids() if at > seq and id not in named])
        self.reload(written=live)

    @contextmanager
    def revising_archives(self, version: int, *, anew: bool) -> Iterator[None]:
        with session_errors(self):
            self._check(version)
            with locks.hold_folder(self.root.machine, self.folder, wait=True):
                self._announce()
                if anew:
                    self._write_meta(replace(self.state.meta, incarnation=self.clock.nonce()))
                yield
        self.reload()

    @reports_session_errors
    def has_unfinished_archive(self) -> bool:
        return self.disk.stamp(f"{self.folder}/{STAGING}") is not None

    @reports_session_errors
    def has_hint(self, kind: HintKind) -> bool:
        return self.root.hints.has(self.key, kind)

    @reports_session_errors
    def leave_hint(self, kind: HintKind, due: float = 0) -> None:
        self.root.hints.leave(Hint(self.key, kind, due))

    @reports_session_errors
    def clear_hint(self, kind: HintKind) -> None:
        if kind == "idle":
            self._announce()  # another process may remember that it is there
        self.root.hints.clear(self.key, kind)

    @reports_session_errors
    def clear_hints_if_gone(self) -> None:
        for kind in get_args(HintKind):
            self.root.clear_hint_if_gone(self.key, kind)

    def _check(self, version: int) -> None:
        if version != self.state.version:
            raise Stale("the session has changed since this write was planned; try again")

    def _branch_files(self) -> BranchFiles:
        return BranchFiles(self.root.machine, self.folder)

    def _write_branching(self, live: Sequence[Message], branching: Branching) -> None:
        files = self._branch_files()
        files.branches()  # to find its damaged lines, which are about to be written over
        changed = files.changed_files(branching.branches, branching.shelve, branching.unshelve)
        set_aside(self.root.machine, self.folder, [b"\n".join(lines) for lines in files.unreadable.values()])
        self._write_outputs(branching.outputs)
        log = documents(self.clock.paced(live))
        with self._replacing_log(live):
            files.replace_with_log(changed, log)
        self.log.reopen(log)

    def _write_outputs(self, outputs: Sequence[Output]) -> None:
        """An output is durable before the line that names it."""
        if outputs:
            self._names_changed = True
            self.outputs.write(outputs)
