"""What a shard knows of its slots. A move is five steps, and at most one shard serves the slot after each:

    step       on the     the slot goes from    to
    leave      source     served                leaving    refused, and its users set aside
    expect     target     any but served        arriving   parcels follow
    confirm    target     arriving              arrived    all is there, and durable
    let go     source     leaving               left       the point of no return; its copy is removed
    open       target     arrived               served     by way of opening, while its users are put in place

To cancel, the source opens a slot that is still leaving. After any crash the move is simply run again.
"""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from turnkeep.core.errors import Damaged, NotServed
from turnkeep.core.policies import Request
from turnkeep.core.store.files.disk import read_optional
from turnkeep.core.store.files.errors import reports_disk_errors
from turnkeep.core.store.files.store import FileStore
from turnkeep.core.store.interface import Store
from turnkeep.core.store.troubles import Trouble
from turnkeep.sharding.slots import SHARD_NAME, SLOTS, slot_of

Slot = Annotated[int, Field(ge=0, lt=SLOTS)]
ShardName = Annotated[str, Field(pattern=f"^{SHARD_NAME.pattern}$")]
Stage = Literal["leaving", "left", "arriving", "arrived", "opening"]


class Move(Request):
    id: str  # so that a copy from an abandoned move is never taken for this one's
    stage: Stage
    peer: ShardName


class ShardState(Request):
    name: ShardName
    served: frozenset[Slot] = frozenset()
    moves: dict[Slot, Move] = Field(default_factory=dict)

    @property
    def in_transit(self) -> list[int]:
        """The slots whose users may lie aside, where nothing else looks."""
        return [slot for slot, move in self.moves.items() if move.stage != "left"]


@reports_disk_errors
def read_state(store: Store) -> ShardState | None:
    """None if the store is not a shard."""
    if not isinstance(store, FileStore):
        return None
    path = f"{store.location}/shard/state.json"
    data = read_optional(store.root.disk, path)
    try:
        return None if data is None else ShardState.model_validate_json(data)
    except ValidationError:
        raise Damaged(f"{path} is unreadable; remove it, and run `turnkeep shards-assign`") from None


def slots_in_transit(store: Store) -> Iterator[Trouble]:
    state = read_state(store)
    for slot in state.in_transit if state else ():
        yield Trouble(f"{store.location}/shard", f"Slot {slot} is between shards, unchecked.", "Finish `shards-move`.")


def check_held(store: Store, account: str, user: str) -> None:
    if (state := read_state(store)) and (slot := slot_of(account, user)) not in state.served:
        raise NotServed(f"this user's slot, {slot}, is not served by {state.name}; go through the proxy", slot=slot)
