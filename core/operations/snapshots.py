"""Copying a session: into a fork, or out to another store.

Only the live messages are read at once. Archives and stored outputs do not change until the incarnation does, so they
are read as the snapshot is loaded, which need not keep the session waiting. The incarnation is checked again after
that.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from turnkeep.core import requests
from turnkeep.core.archive.coverage import MAX_GAPS
from turnkeep.core.archive.states import Summary
from turnkeep.core.errors import Stale
from turnkeep.core.operations.history import message_named
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.operations.rewind import archives_through, live_after
from turnkeep.core.redaction.fingerprints import next_expiry
from turnkeep.core.store.interface import SessionReader, SessionStore
from turnkeep.core.store.records import HintKind, SessionMeta
from turnkeep.core.store.snapshot import ArchiveCopy, Output, Snapshot
from turnkeep.core.sync.branches import named_by


class TakeSnapshot(requests.Ask[Snapshot]):
    """Of the whole session, to be loaded once its actor has moved on."""


def fork(session: OpenSession, request: requests.Fork) -> None:
    store, state = session.store, session.state
    key = session.key.owner.session(request.session_id).checked()
    seq = state.head if request.up_to_message_id is None else message_named(store, request.up_to_message_id).seq
    kept = archives_through(store, seq) if seq < state.head else state.coverage.count
    meta = SessionMeta(
        session_id=key.id,
        incarnation=session.clock.nonce(),
        created_at=session.clock.now(),
        config=state.meta.config,
        scales=state.meta.scales,
        redactions=state.meta.redactions,
        last_removal=state.meta.last_removal,
        unpins=tuple((id, at) for id, at in state.meta.unpins if at <= seq),
        archives=kept,
        archived=store.archives.meta(kept).last_seq,
        owner=(key.account, key.user),
        last_serial=state.meta.last_serial,
        forked_from=(session.key.id, seq),
    )
    source = _Source(store)
    live = live_after(store, kept, seq)
    store.fork(key, Snapshot(meta, live, source.archives(kept), source.outputs(seq), hints=(("work", 0),)))
    session.effects.look_at(key)


def take_snapshot(session: OpenSession, request: TakeSnapshot) -> Snapshot:
    return snapshot_of(session.store)


def snapshot_of(store: SessionStore) -> Snapshot:
    """Between `begin` and `end`."""
    state = store.state
    store.look_at_archives()
    count = state.coverage.count
    gaps = (*state.meta.gaps, *state.unsaved_gaps)[-MAX_GAPS:]
    meta = replace(state.meta, archives=count, archived=state.archived, gaps=gaps)
    hints: list[tuple[HintKind, float]] = []
    if state.coverage.unsettled:
        hints.append(("work", 0))
    if state.commits_when_idle:
        hints.append(("idle", state.last_message_at + state.idle_timeout))
    expiry = next_expiry(meta.redactions)
    if expiry is not None:
        hints.append(("sieve", expiry))
    source = _Source(store)
    branches = store.branches()
    return Snapshot(
        meta=meta,
        live=list(state.live.messages),
        archives=source.archives(count),
        outputs=source.outputs(state.head),
        set_aside=store.reader().set_aside(),
        hints=tuple(hints),
        branches=branches,
        shelf=store.shelved(named_by(branches)),
    )


class _Source:
    """Reads the parts of a session that stay as they are now, from any thread."""

    def __init__(self, store: SessionStore) -> None:
        self._reader: SessionReader = store.reader()
        self._incarnation = store.state.meta.incarnation
        self._unsettled = {archive.number for archive in store.state.coverage.unsettled}

    def archives(self, count: int) -> Iterator[ArchiveCopy]:
        archives = self._reader.archives
        for number in range(1, count + 1):
            # Phase 2 may be writing to an unsettled archive. The copy takes none of that, and does its own.
            is_settled = number not in self._unsettled
            contents = archives.contents(number, reasoning=not is_settled)
            done = archives.done(number) if is_settled else None
            summary = None
            if done:
                summary = Summary(done, archives.overview(number, done) or "", tuple(archives.memories(number)))
            messages = [*contents.carried, *contents.messages]
            yield ArchiveCopy(archives.meta(number), messages, summary, contents.unreadable)
        self._check_unchanged()

    def outputs(self, through_seq: int) -> Iterator[Output]:
        outputs = self._reader.outputs
        for seq, id in outputs.ids():
            if seq <= through_seq:
                yield outputs.as_stored(id)
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        meta = self._reader.meta()
        if meta is None or meta.incarnation != self._incarnation:
            raise Stale("the session was rewound or deleted while it was being copied; try again")
