"""Operations that take something back or copy it: delete, rewind, fork and summarising again."""

import errno
import os
from contextlib import suppress

from msgspec.structs import replace

from turnkeep.core.errors import AlreadyExists
from turnkeep.core.keys import archive_id
from turnkeep.core.messages.message import Message
from turnkeep.core.operations.commit import Archiver
from turnkeep.core.operations.history import message_named
from turnkeep.core.store.files import ids, locks
from turnkeep.core.store.files.disk import Disk, write_file
from turnkeep.core.store.files.layout import DONE, FAILED, LOCK, LOG, MEMORIES, OVERVIEW
from turnkeep.core.store.files.lines import documents
from turnkeep.core.store.files.meta import SessionMeta, write_meta
from turnkeep.core.store.files.session import SessionFiles
from turnkeep.core.store.files.store import Hint


def delete(files: SessionFiles) -> None:
    store = files.store
    with locks.guard(store.machine, files.folder, wait=True):
        with suppress(OSError):
            files.announce()
        store.throw_away(files.folder)
    files.forget()
    clear_orphan_hints(files)


def clear_orphan_hints(files: SessionFiles) -> None:
    for kind in ("work", "idle"):
        files.store.clear_hint(files.key, kind, if_orphaned=True)


def rewind(files: SessionFiles, up_to_message_id: str | None, archiver: Archiver) -> None:
    """Phase 1 in reverse. A crash before the last rewrite loses nothing: the rewind has then not happened."""
    seq = message_named(files, up_to_message_id).seq if up_to_message_id is not None else 0
    files.repair()
    if seq == files.head:
        files.results.remove_after(seq)  # this may be the retry of one that was cut short
        return
    kept, count = _archives_through(files, seq), files.coverage.count
    with locks.guard(files.store.machine, files.folder, wait=True):
        archived = files.archives.meta(kept).last_seq
        # All that comes back has to be in the log before any archive goes.
        messages = _log_after(files, kept, files.head) if kept < count else files.live.messages
        files.save_meta(replace(files.meta, incarnation=files.clock.nonce(), archives=kept, archived=archived))
        if kept < count:
            files.store.leave_hint(Hint(files.key, "work"))
            files.disk.remove(f"{files.folder}/{ids.FILE}")
            files.rewrite(messages)
            for number in range(count, kept, -1):
                archiver.unseal(number)
        files.rewrite([message for message in messages if message.seq <= seq])
        files.results.remove_after(seq)
    files.reload()


def fork(files: SessionFiles, up_to_message_id: str | None, target: SessionFiles) -> None:
    """Builds the copy aside, so that it appears whole or not at all. `target` must not be locked."""
    store, disk = files.store, files.disk
    seq = message_named(files, up_to_message_id).seq if up_to_message_id is not None else files.head
    kept = _archives_through(files, seq) if seq < files.head else files.coverage.count
    taken = AlreadyExists(f"session {target.key.id!r:.200} exists", resource=target.key.id, type="session")
    if disk.stamp(target.folder):
        raise taken
    with store.scratch() as copy:
        for name in ("history", "tool-results"):
            disk.make_dir(f"{copy}/{name}")
        with locks.guard(store.machine, files.folder, wait=True):
            for number in range(1, kept + 1):
                _copy_folder(disk, files.archives.path(number), f"{copy}/history/{archive_id(number)}")
        for at, id in files.results.ids():
            if at <= seq:
                _copy_folder(disk, f"{files.results.folder}/{id}", f"{copy}/tool-results/{id}")
        write_file(disk, f"{copy}/{LOG}", documents(replace(m, batch=None) for m in _log_after(files, kept, seq)))
        write_file(disk, f"{copy}/{LOCK}", b"")  # or it could not be deleted from a full disk
        for name in ("history", "tool-results"):
            disk.sync_dir(f"{copy}/{name}")
        key = target.key
        meta = SessionMeta(key.id, files.clock.nonce(), files.clock.now(), config=files.meta.config, owner=key[:2])
        write_meta(disk, copy, replace(meta, archives=kept, archived=files.archives.meta(kept).last_seq))
        with store.holding_hint(Hint(key, "work")):
            try:
                disk.rename(copy, target.folder)
            except OSError as error:
                if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                    raise taken from None
                raise
        disk.sync_dir(os.path.dirname(target.folder))
        disk.sync_dir(os.path.dirname(copy))


def retry(files: SessionFiles, start: int | None, archiver: Archiver) -> list[str]:
    """Makes failed archives due now, or has all from `start` on summarised again. Returns those it changed."""
    if start is None:
        numbers = [archive.number for archive in files.coverage.unsettled if archive.failure]
    else:
        numbers = list(range(start, files.coverage.count + 1))
    if numbers:
        with locks.guard(files.store.machine, files.folder, wait=True):
            files.announce()
            files.store.leave_hint(Hint(files.key, "work"))
            if start is not None:
                files.save_meta(replace(files.meta, incarnation=files.clock.nonce()))
            for number in reversed(numbers):
                archiver.unmark(number, (FAILED,) if start is None else (DONE, FAILED, OVERVIEW, MEMORIES))
        files.reload()
    return [archive_id(number) for number in numbers]


def _archives_through(files: SessionFiles, seq: int) -> int:
    """How many archives lie wholly at or before `seq`. A reset that ends there came after it."""
    if not seq:
        return 0
    count = files.coverage.count
    number = files.archives.holding(seq, count)
    if number > count:
        return count
    meta = files.archives.meta(number)
    return number if meta.last_seq == seq and not meta.reset else number - 1


def _log_after(files: SessionFiles, kept: int, seq: int) -> list[Message]:
    """The live log that goes with the first `kept` archives, through `seq`."""
    last, count = files.archives.meta(kept), files.coverage.count
    found = {message.seq: message for message in files.live.messages}
    numbers = {files.archives.holding(at, kept) for at in last.carry if at not in found}
    for number in sorted({*numbers, *range(kept + 1, min(count, files.archives.holding(seq, count)) + 1)}):
        for message in files.contents(number, reasoning=True).messages:
            found.setdefault(message.seq, message)
    carry = set(last.carry)
    return [found[at] for at in sorted(found) if at <= seq and (at > last.last_seq or at in carry)]


def _copy_folder(disk: Disk, source: str, target: str) -> None:
    disk.make_dir(target)
    for name in disk.names(source) if disk.stamp(source) else ():
        write_file(disk, f"{target}/{name}", disk.read(f"{source}/{name}"))
    disk.sync_dir(target)
