"""Copying a store that is in use, one snapshot of a session at a time."""

import os
from contextlib import suppress

from turnkeep.core.errors import SessionNotFound, Stale
from turnkeep.core.keys import SessionKey
from turnkeep.core.operations.snapshots import CopyInto, TakeSnapshot
from turnkeep.core.results import Reply
from turnkeep.core.store.interface import Store
from turnkeep.core.store.opening import backup_of
from turnkeep.core.store.snapshot import Snapshot
from turnkeep.engine import Engine
from turnkeep.maintenance.access import engine_of
from turnkeep.runtime import Sessions

_TRIES_WITHOUT_WAITING = 3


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
                snapshot = _copy_session(engine, key, copy)
                result.sessions += 1
                result.messages += snapshot.head
                result.archives += snapshot.meta.archives
    return result


def _copy_session(engine: Engine, key: SessionKey, destination: Store) -> Snapshot:
    for _ in range(_TRIES_WITHOUT_WAITING):
        snapshot = engine.ask(key, TakeSnapshot())
        with suppress(Stale):
            destination.load(key, snapshot)
            return snapshot
    return engine.ask(key, CopyInto(destination))
