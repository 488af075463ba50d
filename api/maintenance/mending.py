"""The doctor's repairs to one session. Each runs under its lock, and looks again first. None removes a message."""

from zlib import crc32

from msgspec.structs import replace

from turnkeep.core.archive.coverage import DAMAGED_DONE, Done, Unsettled, survey
from turnkeep.core.archive.retry import Attempt
from turnkeep.core.operations.history import messages_after
from turnkeep.core.operations.summarise import Order, Phase2
from turnkeep.core.store.files import ids, locks
from turnkeep.core.store.files.layout import REASONING
from turnkeep.core.store.files.session import SessionFiles
from turnkeep.core.store.files.store import Hint
from turnkeep.core.summary.builtin import BuiltinSummariser
from turnkeep.core.summary.contract import SummaryFailed


def repair_log(files: SessionFiles) -> None:
    files.reload()
    files.repair()


def restore_carried(files: SessionFiles) -> None:
    repair_log(files)
    found = {message.seq: message for message in files.live.messages}
    for seq in set(files.newest_archive.carry) - found.keys():
        found.update((m.seq, m) for m in messages_after(files, seq - 1, 1, reasoning=True, whole=False) if m.seq == seq)
    files.rewrite([found[seq] for seq in sorted(found)])


def leave_work_hint(files: SessionFiles) -> None:
    files.store.leave_hint(Hint(files.key, "work"))


def discard_staging(files: SessionFiles) -> None:
    files.archives.discard_staging()


def remove_id_index(files: SessionFiles) -> None:
    files.announce()
    files.disk.remove(f"{files.folder}/{ids.FILE}")


def remove_reasoning(number: int, files: SessionFiles) -> None:
    if number <= files.coverage.count and all(archive.number != number for archive in files.coverage.unsettled):
        files.archives.remove(number, REASONING)


def remove_orphan(seq: int, id: str, files: SessionFiles) -> None:
    messages = messages_after(files, seq - 1, 1, reasoning=False, whole=False)
    if all(stored.id != id for message in messages for stored in message.stored):
        files.disk.remove(f"{files.results.folder}/{id}")
        files.disk.sync_dir(files.results.folder)


def rewrite_old_overview(number: int, files: SessionFiles) -> None:
    """Later overviews are built on it already, so nothing is gained by asking a model for them all again."""
    archives, summariser = files.archives, BuiltinSummariser()
    with locks.guard(files.store.machine, files.folder, wait=True):
        if not files.coverage.count >= number < min((a.number for a in files.coverage.unsettled), default=number + 1):
            return
        done, meta = archives.done(number), archives.meta(number)
        done = done if done and done != DAMAGED_DONE else Done(at=meta.at, memories=len(archives.memories(number)))
        first = done.coverage[0] if done.coverage else number
        before, overview = survey(archives, first - 1), archives.overview(number, done)
        if meta.hidden:
            done = replace(done, overview_in=before.base.number if before.base and not meta.reset else 0)
        elif overview is None:
            attempt = Attempt(tuple(Unsettled(n, archives.meta(n)) for n in range(first, number + 1)), degraded=True)
            result = Phase2(files.store, files.key, summariser).call(Order("", attempt, before, ())).result
            if isinstance(result, SummaryFailed):
                return
            overview = result.overview
            done = replace(done, summariser=summariser.name, degraded=True, cause="its first overview was lost")
            done = replace(done, checkpoint=done.checkpoint or result.checkpoint)
        data = b"" if meta.hidden or overview is None else overview.encode()
        files.announce()
        archives.publish(number, replace(done, overview_crc=crc32(data)), data, archives.memories(number))
