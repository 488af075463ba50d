"""What an operator does to several shards. It keeps nothing of its own: each run starts from what they say."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from turnkeep.client import RETRY_SECONDS, TIMEOUT_SECONDS
from turnkeep.client.caller import Caller
from turnkeep.core.errors import Conflict, InvalidArgument, NotFound
from turnkeep.runtime import DEFAULT
from turnkeep.sharding.slots import SLOTS, spell_slots
from turnkeep.sharding.state import ShardState
from turnkeep.sharding.steps import PATH


class Remote:
    """One daemon, at its own address and not HAProxy's. The root key is `TURNKEEP_API_KEY`."""

    def __init__(self, url: str) -> None:
        self._caller = Caller(url, os.environ.get("TURNKEEP_API_KEY"), RETRY_SECONDS, TIMEOUT_SECONDS)
        try:
            self.name = self.state().name
        except NotFound:
            raise InvalidArgument(f"{url} is no shard; start its daemon with --shard NAME") from None

    def state(self) -> ShardState:
        return ShardState.of(self.ask("state"))

    def ask(self, step: str, **fields: Any) -> Any:
        return self._caller.call(DEFAULT, DEFAULT, "POST", PATH + step, fields, repeatable=True)


def assign(owners: Mapping[int, str], shards: Sequence[Remote]) -> None:
    """Gives each new or restored shard its slots. All the others must agree with `owners`, so none gets two."""
    states = _at_rest(shards)
    if absent := sorted(set(owners.values()) - states.keys()):
        raise InvalidArgument(f"the map names {', '.join(absent)}; give the URL of every shard")
    wanted = {name: {slot for slot, owner in owners.items() if owner == name} for name in states}
    for name, state in states.items():
        if (state.served or state.moves) and state.served != wanted[name]:
            differing = spell_slots(state.served ^ wanted[name])
            raise Conflict(f"{name} and the map disagree on slots {differing:.200}; nothing was changed")
    for shard in shards:
        shard.ask("assign", slots=sorted(wanted[shard.name]))


def owners_of(shards: Sequence[Remote]) -> dict[int, str]:
    owners: dict[int, str] = {}
    for name, state in _at_rest(shards).items():
        if twice := owners.keys() & state.served:
            raise Conflict(f"{name} and {owners[min(twice)]} both serve slot {min(twice)}; stop the stale one")
        owners.update(dict.fromkeys(state.served, name))
    if missing := set(range(SLOTS)) - owners.keys():
        raise Conflict(f"none of these serves slots {spell_slots(missing):.200}; give the URL of every shard")
    return owners


def move(slot: int, source: Remote, target: Remote) -> bool:
    """Returns False if the slot was there already."""
    states = _states([source, target])
    if slot in states[target.name].served:
        if slot in states[source.name].served:
            raise Conflict(f"{source.name} and {target.name} both serve slot {slot}; stop the stale one")
        return False
    started = source.ask("leave", slot=slot, target=target.name)
    here, there = (partial(shard.ask, slot=slot, id=started["id"]) for shard in (source, target))
    if started["stage"] == "leaving":
        try:
            there("expect", source=source.name)
        except Conflict:  # running it again would not help, so the users need not wait for that
            here("open")
            raise
        start: Any = {}
        while start is not None:
            parcel = here("pack", start=start)
            there("unpack", pieces=parcel["pieces"])
            start = parcel["next"]
        there("confirm", inventory=here("inventory"))
    here("let-go")
    there("open")
    return True


def cancel(slot: int, source: Remote) -> bool:
    """Returns False unless the source still holds the slot's users. It needs no target, which may be gone for good."""
    begun = source.state().moves.get(slot)
    if begun is None or begun.stage not in ("leaving", "opening"):
        return False
    source.ask("open", slot=slot, id=begun.id)
    return True


def discard(slot: int, source: Remote, target: Remote) -> None:
    """Removes the target's copy of a slot that its source serves again."""
    copy, state = target.state().moves.get(slot), source.state()
    if copy and slot in state.served:
        target.ask("discard", slot=slot, id=copy.id)
    elif copy and (gone := state.moves.get(slot)) and gone.id == copy.id and gone.stage == "left":
        raise Conflict(f"slot {slot} has left {source.name}, so it is too late to cancel; run the move again")


def _at_rest(shards: Sequence[Remote]) -> dict[str, ShardState]:
    """A slot in mid-move is served by nobody, but it is not free: its source may still take it back."""
    states = _states(shards)
    for name, state in states.items():
        for slot, under_way in state.moves.items():
            if under_way.stage != "left":
                raise Conflict(f"slot {slot} is between {name} and {under_way.peer}; run that move again, or cancel it")
    return states


def _states(shards: Sequence[Remote]) -> dict[str, ShardState]:
    states = {shard.name: shard.state() for shard in shards}
    if len(states) < len(shards):
        raise InvalidArgument("two of the URLs lead to shards of one name; give each shard's own address")
    return states
