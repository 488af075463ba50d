"""Turning a store that was a shard in format 1 into a plain one.

A shard kept its users where any store does, except during a move of a *slot* of users to another shard. Then they lay
in `shard/slot-<n>/<account>/<user>`, and `shard/state.json` gave the stage of the move:

    stage       this store was the    that folder holds                        so it is
    leaving     source                the users, or those set aside so far     brought in
    arrived     target                a whole, checked copy                    brought in
    opening     either                those not yet put in place               brought in
    arriving    target                part of a copy; the source has them all  removed
    left        source                what was not yet removed; it arrived     removed

So at least one of the two stores has each user whole. Both have, if one was `leaving` and the other `arrived`; the
copies are then equal, and `turnkeep copy` stores equal sessions once. Every step here can be repeated after a crash.
"""

import logging
import os
from collections.abc import Callable, Iterable
from typing import Literal
from zlib import crc32

from turnkeep.core.errors import Conflict, Damaged, ReadOnly
from turnkeep.core.keys import SessionKey
from turnkeep.core.persistent import Persistent
from turnkeep.core.store.files import locks
from turnkeep.core.store.files.disk import Disk, Machine, ensure_dir, folders_in, read_optional
from turnkeep.core.store.files.hints import Hints
from turnkeep.core.store.files.layout import HINTS, USERS
from turnkeep.core.store.files.lines import read_marker
from turnkeep.core.store.records import Hint

_SHARD = "shard"
_SLOTS = 4096
_WHOLE_STAGES = ("leaving", "arrived", "opening")

_logger = logging.getLogger("turnkeep")


class _Move(Persistent, frozen=True):
    id: str
    stage: Literal["leaving", "arrived", "opening", "arriving", "left"]  # no other may be taken for a leftover
    peer: str


class _State(Persistent, frozen=True):
    moves: dict[str, _Move]  # by slot


def make_plain(machine: Machine, store: str, keys: Callable[[], Iterable[SessionKey]]) -> None:
    """Does nothing to a store that was no shard. `keys` lists the sessions that are in place."""
    disk = machine.disk
    folder = f"{store}/{_SHARD}"
    if not disk.stamp(folder):
        return
    with locks.hold_folder(machine, folder, wait=False) as unheld:
        if not unheld:
            raise Conflict(f"a daemon of turnkeep 0.1.0 serves the shard in {store}; stop it first")
        for slot, move in _moves_to_bring_in(disk, store).items():
            _bring_in(disk, store, slot)
            _leave_hints(machine, store, int(slot), keys())
            _logger.warning(
                "%s: the move of slot %s was unfinished, so its users are kept here. Shard %s may have them too.",
                store,
                slot,
                move.peer,
            )
        for leftover in folders_in(disk, folder):
            disk.remove(leftover)
        disk.sync_dir(folder)  # before the state goes, which says that they are not needed
        disk.remove(folder)
        disk.sync_dir(store)


def check_readable(disk: Disk, store: str) -> None:
    """For a store that cannot be written, where users who lie aside would seem not to exist."""
    if _moves_to_bring_in(disk, store):
        raise ReadOnly(f"{store} is a shard with an unfinished move; open a copy of it that can be written")


def _moves_to_bring_in(disk: Disk, store: str) -> dict[str, _Move]:
    path = f"{store}/{_SHARD}/state.json"
    state = read_marker(read_optional(disk, path) or b"", _State)
    if state is not None:
        return {slot: move for slot, move in state.moves.items() if move.stage in _WHOLE_STAGES}
    for aside in folders_in(disk, f"{store}/{_SHARD}"):
        raise Damaged(f"{path} is unreadable, so {aside} may be partial; move its users to {USERS}/, or remove it")
    return {}


def _bring_in(disk: Disk, store: str, slot: str) -> None:
    users = f"{store}/{USERS}"
    ensure_dir(disk, users)
    for account_aside in folders_in(disk, f"{store}/{_SHARD}/slot-{slot}"):
        account = f"{users}/{os.path.basename(account_aside)}"
        ensure_dir(disk, account)
        for user_aside in folders_in(disk, account_aside):
            user = f"{account}/{os.path.basename(user_aside)}"
            if disk.stamp(user):
                raise Conflict(f"{user_aside} and {user} hold the same user; move one of them away")
            disk.rename(user_aside, user)
        disk.sync_dir(account)
        disk.sync_dir(account_aside)


def _leave_hints(machine: Machine, store: str, slot: int, keys: Iterable[SessionKey]) -> None:
    """Hints did not move with a slot, and only a session's own folder can say whether it has work due."""
    hints = Hints(machine, f"{store}/{HINTS}")
    ensure_dir(machine.disk, hints.folder)
    for key in keys:
        if crc32(f"{key.account}/{key.user}".encode()) % _SLOTS == slot:
            hints.leave(Hint(key, "work"))
