"""Redaction in the simulated modes. A message may end in a secret of its own, which a redaction is later asked for."""

from collections.abc import Mapping

from turnkeep.chaos.reference import State
from turnkeep.chaos.report import Broken
from turnkeep.chaos.world import World
from turnkeep.core.values import Json


def secret_of(id: str) -> str:
    return f"pw{id}wp"


def redacted(state: State, id: str) -> list[State]:
    """A session masks the message from now on, however often it is sent, if it held it anywhere at the time."""
    masked = state._replace(masked=state.masked | {id})
    holders = [aside for aside in state.branches if id in aside.ids]
    if id in state.ids or any(aside.is_certain for aside in holders):
        return [masked]
    return [state, masked] if holders else [state]


def as_stored(state: State, sent: Mapping[str, Json]) -> dict[str, Json]:
    """What each message should come back as."""
    stored = dict(sent)
    for id in state.masked:
        stored[id] = sent[id] | {"content": sent[id]["content"].replace(secret_of(id), "[redacted]")}
    return stored


def check_gone(world: World, name: str, states: set[State]) -> None:
    """What is masked in every state that the session may be in must be in none of its files."""
    for id in sorted(frozenset.intersection(*(state.masked for state in states))):
        for path, blob in world.platter.files(f"{world.root}/users/default/default/sessions/{name}"):
            if secret_of(id).encode() in blob.data:
                raise Broken("Private", f"the secret of {id} was redacted, and is still in {path}")
