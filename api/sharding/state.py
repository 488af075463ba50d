"""What a shard knows of its slots. A move is five steps, and at most one shard serves the slot after each:

    step       on the     the slot goes from    to
    leave      source     served                leaving    refused, and its users set aside
    expect     target     any but served        arriving   parcels follow
    confirm    target     arriving              arrived    all is there, and durable
    let go     source     leaving               left       the point of no return; its copy is removed
    open       target     arrived               served     by way of opening, while its users are put in place

To cancel, the source opens a slot that is still leaving. After any crash the move is simply run again.
"""

from typing import Annotated, Literal

from pydantic import Field

from turnkeep.core.requests import Request
from turnkeep.sharding.slots import SHARD_NAME, SLOTS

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
