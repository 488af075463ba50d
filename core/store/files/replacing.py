"""Swapping all that a session's folder holds for a new copy, so that a crash leaves the old or the new.

No portable call exchanges two folders. So the copy is built in the trash, and renamed to `.incoming` inside the
session's folder. That rename is the moment of the swap. Whoever next loads the session finishes it, if need be:

    While `.incoming/.lock` is there    remove the old files, and the user's search index; then remove that file
    After that                          move each new file up, the meta last; then remove `.incoming`

The session keeps its own `.lock`, and always has a meta, so it never seems to be missing. Its incarnation is changed
before the swap and again by the new meta, so nobody who read without the lock takes half of each for a whole.
"""

import os

from turnkeep.core.store.files.disk import Machine, names_in
from turnkeep.core.store.files.index import IndexFile
from turnkeep.core.store.files.layout import INCOMING, LOCK, META


def finish_swap(machine: Machine, folder: str, trash_folder: str) -> None:
    """The caller holds the session's lock, and that of its folder."""
    disk = machine.disk
    incoming = f"{folder}/{INCOMING}"
    for path in (folder, trash_folder, incoming):  # whoever came this far may have died before syncing
        disk.sync_dir(path)

    if disk.stamp(f"{incoming}/{LOCK}"):
        IndexFile(machine, os.path.dirname(os.path.dirname(folder))).remove()
        for name in names_in(disk, folder):
            if name not in (INCOMING, LOCK, META):
                disk.remove(f"{folder}/{name}")
        disk.sync_dir(folder)
        disk.remove(f"{incoming}/{LOCK}")
        disk.sync_dir(incoming)

    names = names_in(disk, incoming)
    for group in ([name for name in names if name != META], [name for name in names if name == META]):
        for name in group:
            disk.rename(f"{incoming}/{name}", f"{folder}/{name}")
        disk.sync_dir(folder)
        disk.sync_dir(incoming)
    disk.remove(incoming)
    disk.sync_dir(folder)
