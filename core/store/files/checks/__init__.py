"""The doctor's checks of a folder store. They read every file, and change none."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from turnkeep.core.errors import PermissionDenied
from turnkeep.core.store.files.checks import store
from turnkeep.core.store.files.checks.session import SessionCheck
from turnkeep.core.store.files.checks.unreadable import or_unreadable
from turnkeep.core.store.files.errors import disk_errors, read_only_error
from turnkeep.core.store.files.root import Place, Root
from turnkeep.core.store.interface import AskSession
from turnkeep.core.store.troubles import Check, Trouble


@dataclass
class _PlainCheck:
    """A check of something that is no session."""

    where: str
    look: Callable[[], Iterable[Trouble]]
    sessions: int = 0
    messages: int = 0
    archives: int = 0

    def troubles(self) -> list[Trouble]:
        return or_unreadable(self.where, self.look)


def checks_of(root: Root, ask: AskSession, *, repairing: bool) -> Iterator[Check]:
    with disk_errors():
        if repairing and root.machine.read_only:
            raise read_only_error()
        owner = store.owner_of(root)
        if repairing and owner != os.geteuid():
            raise PermissionDenied(f"mend the store as its owner, user {owner}, who could not read what you wrote")
        yield _PlainCheck(root.path, partial(store.permissions, root))
        yield _PlainCheck(root.path, partial(store.leftovers, root))
        for user_folder in root.user_folders():
            for place in _readable_places(root, user_folder):
                if place.key:
                    yield SessionCheck(root, place.key, ask)
            yield _PlainCheck(user_folder, partial(store.unnamed_sessions, root, user_folder))
            yield _PlainCheck(user_folder, partial(store.index, root, user_folder))


def _readable_places(root: Root, user_folder: str) -> Iterator[Place]:
    try:
        yield from root.places(user_folder)
    except OSError:
        return  # the check for unnamed sessions meets the same error, and reports it
