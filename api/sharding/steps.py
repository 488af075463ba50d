"""The requests that an operator's commands make of a shard."""

from turnkeep.core.policies import Request
from turnkeep.sharding.parcels import Piece, Position
from turnkeep.sharding.state import ShardName, Slot

PATH = "/api/v1/admin/shard/"


class Assign(Request):
    slots: frozenset[Slot]


class Leave(Request):
    slot: Slot
    target: ShardName


class Step(Request):
    slot: Slot
    id: str


class Expect(Step):
    source: ShardName


class Pack(Step):
    start: Position


class Unpack(Step):
    pieces: list[Piece]


class Confirm(Step):
    inventory: str
