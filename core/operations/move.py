"""Giving a session to another user.

No store changes two users in one step, so a move makes a copy and then deletes the original. A crash between the two
leaves both. The copy therefore notes what it was made from, and a repeated move that finds that note only deletes.
Whatever the new user has done with the copy meanwhile stands. But an original that has changed since has something that
the copy lacks, so it no longer matches the note, and both stay.
"""

from hashlib import blake2b

from msgspec.json import encode
from msgspec.structs import replace

from turnkeep.core import requests
from turnkeep.core.errors import AlreadyExists
from turnkeep.core.operations.delete import delete
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.operations.snapshots import snapshot_of
from turnkeep.core.store.state import SessionState


def move(session: OpenSession, request: requests.Move) -> None:
    store = session.store
    key = session.key._replace(user=request.user).checked()
    store.repair()
    snapshot = snapshot_of(store)
    original = _digest(session.state)
    meta = replace(
        snapshot.meta,
        incarnation=session.clock.nonce(),
        departure=None,
        owner=(key.account, key.user),
        moved_from=original,
    )
    try:
        store.fork(key, replace(snapshot, meta=meta))
    except AlreadyExists:
        existing = store.durable_meta_of(key)
        if existing is None or existing.moved_from != original:
            raise
    session.effects.look_at(key)
    delete(session, requests.Delete())


def _digest(state: SessionState) -> str:
    """A hash that changes with the messages, pins, settings and redactions, and with no read, commit or summary."""
    meta = state.meta
    redactions = [redaction.salt for redaction in meta.redactions]
    parts = (meta.incarnation, state.head, meta.unpins, meta.config, redactions)
    return blake2b(encode(parts, order="sorted"), digest_size=16).hexdigest()
