"""Taking a named pin out of the context. `messages/pins.py` explains how that is kept."""

from msgspec.structs import replace

from turnkeep.core import requests
from turnkeep.core.messages.pins import in_force
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.results import Unpinned


def unpin(session: OpenSession, request: requests.Unpin) -> Unpinned:
    store, state = session.store, session.state
    store.repair()
    kept = in_force(state.live, state.meta.unpins, state.head)
    ids = [message.id for message in state.live.named.get(request.name, ()) if message.seq in kept]
    if ids:
        unpins = (*state.meta.unpins, *((id, state.head) for id in ids))
        store.save_meta(state.version, replace(state.meta, unpins=unpins))
    return Unpinned(message_ids=ids)


def forget_later_unpins(session: OpenSession) -> None:
    """After a rewind: those that came after the new head must not count again when the session has grown back."""
    state = session.state
    unpins = tuple((id, at) for id, at in state.meta.unpins if at <= state.head)
    if unpins != state.meta.unpins:
        session.store.save_meta(state.version, replace(state.meta, unpins=unpins))
