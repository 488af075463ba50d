"""Making a session from a snapshot. It is built in the trash, and appears by one rename."""

import errno
import os
from contextlib import ExitStack, suppress

from turnkeep.core.errors import session_exists
from turnkeep.core.keys import SessionKey, archive_id
from turnkeep.core.store.files.archive_store import write_archive, write_summary
from turnkeep.core.store.files.branches import BranchFiles
from turnkeep.core.store.files.disk import Machine, write_file
from turnkeep.core.store.files.layout import HISTORY, LOCK, LOG, META, session_dir
from turnkeep.core.store.files.lines import documents
from turnkeep.core.store.files.meta import write_meta
from turnkeep.core.store.files.outputs import Outputs
from turnkeep.core.store.files.root import Root
from turnkeep.core.store.files.session import set_aside
from turnkeep.core.store.files.session_lock import new_lock_bytes
from turnkeep.core.store.records import Hint
from turnkeep.core.store.snapshot import Snapshot, without_batches


def load_snapshot(root: Root, key: SessionKey, snapshot: Snapshot, *, may_make_user: bool) -> None:
    disk = root.disk
    target = session_dir(root.path, key)
    taken = session_exists(key.id)
    if disk.stamp(target):
        raise taken
    with root.trash.scratch() as folder:
        write_session(root.machine, folder, snapshot)
        if may_make_user:
            root.make_sessions_folder(key.owner)
        with ExitStack() as hints:
            for kind, due in snapshot.hints:  # held, or they would be cleared as those of a session that is gone
                hints.enter_context(root.hints.holding(Hint(key, kind, due)))
            try:
                disk.rename(folder, target)
            except OSError as error:
                if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                    raise taken from None
                raise
        disk.sync_dir(os.path.dirname(target))
        disk.sync_dir(os.path.dirname(folder))


def write_session(machine: Machine, folder: str, snapshot: Snapshot) -> None:
    disk = machine.disk
    history = f"{folder}/{HISTORY}"
    disk.make_dir(history)
    for number, archive in enumerate(snapshot.archives, 1):
        path = f"{history}/{archive_id(number)}"
        write_archive(machine, path, archive.meta, archive.messages)
        if archive.summary:
            write_summary(disk, path, archive.summary)
        if archive.unreadable:
            set_aside(machine, folder, [b"\n".join(archive.unreadable)])
    disk.sync_dir(history)
    Outputs(disk, folder).write(snapshot.outputs)
    if snapshot.branches:
        BranchFiles(machine, folder).create(snapshot.branches, snapshot.shelf)
    set_aside(machine, folder, snapshot.set_aside)
    write_file(disk, f"{folder}/{LOG}", documents(without_batches(snapshot.live)))
    write_file(disk, f"{folder}/{LOCK}", new_lock_bytes(snapshot.head))
    write_meta(disk, folder, snapshot.meta)
    if snapshot.changed_at is not None:
        for name in (LOG, META):
            with suppress(OSError):  # only a listing's time depends on it
                os.utime(f"{folder}/{name}", (snapshot.changed_at, snapshot.changed_at))
