"""Users' folders that have been renamed aside to be erased, and who may still be writing to them."""

import hashlib
from contextlib import suppress

from turnkeep.core.store.files import locks
from turnkeep.core.store.files.disk import Machine, names_in
from turnkeep.core.store.files.layout import LOCK
from turnkeep.core.values import encode

PREFIX = "erasing."


def tag_of(account: str, user: str) -> str:
    return hashlib.blake2b(encode((account, user)), digest_size=12).hexdigest()


def pending(machine: Machine, root: str, tag: str = "") -> list[str]:
    return [name for name in names_in(machine.disk, root) if name.startswith(PREFIX + tag) and name.count(".") >= 3]


def wait_for_writers(machine: Machine, moved: str) -> None:
    """Whoever takes one of these locks from now on finds that its session is gone."""
    with suppress(FileNotFoundError), locks.guard(machine, f"{moved}/sessions", wait=True):
        pass  # the index's lock
    for name in names_in(machine.disk, f"{moved}/sessions"):
        for path, is_file in ((f"{moved}/sessions/{name}/{LOCK}", True), (f"{moved}/sessions/{name}", False)):
            with (
                suppress(FileNotFoundError, NotADirectoryError),
                locks.guard(machine, path, wait=True, is_file=is_file),
            ):
                pass
