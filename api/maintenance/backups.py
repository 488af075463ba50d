"""A backup: a copy of a store that is in use, in a new folder that opens only once it is whole."""

import os
from contextlib import suppress

from turnkeep.core.errors import SessionNotFound
from turnkeep.core.results import Reply
from turnkeep.core.store.opening import backup_of
from turnkeep.maintenance.access import engine_of
from turnkeep.maintenance.copying import copy_session
from turnkeep.runtime import Sessions


class Backup(Reply):
    destination: str
    sessions: int = 0
    messages: int = 0
    archives: int = 0


def backup(runtime: Sessions, destination: str | os.PathLike[str]) -> Backup:
    """Makes a store in a new or empty folder, with every message that was acknowledged before this call."""
    engine = engine_of(runtime)
    with backup_of(engine.store, destination) as copy:
        result = Backup(destination=copy.location)
        for key in engine.store.keys():  # noqa: SIM118
            with suppress(SessionNotFound):  # it was deleted meanwhile
                size = copy_session(engine.store, key, copy)
                result.sessions += 1
                result.messages += size.messages
                result.archives += size.archives
    return result
