"""Listing a session's archives, reading one, and having them summarised again."""

import msgspec

from turnkeep.core import requests
from turnkeep.core.archive.coverage import Done, Unsettled
from turnkeep.core.archive.states import Event, Redone, Retried
from turnkeep.core.errors import not_in_session
from turnkeep.core.keys import archive_id, archive_number
from turnkeep.core.messages.message import iso_time
from turnkeep.core.messages.views import copies_in_format
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.results import Archive, ArchiveInfo
from turnkeep.core.store.interface import SessionStore
from turnkeep.core.store.state import SessionState

_ABSTRACT_CHARS = 200


def list_archives(session: OpenSession, request: requests.ListArchives) -> list[ArchiveInfo]:
    store = session.store
    store.look_at_archives()
    coverage = session.state.coverage
    unsettled = {archive.number: archive for archive in coverage.unsettled}
    found = []
    covering = None
    for number in range(coverage.count, 0, -1):
        covering = store.archives.done(number) or covering
        found.append(_archive_info(store, number, unsettled.get(number), covering))
    return found[::-1]


def read_archive(session: OpenSession, request: requests.ReadArchive) -> Archive:
    store = session.store
    number = number_of(session.state, request.archive_id)
    unsettled = next((archive for archive in session.state.coverage.unsettled if archive.number == number), None)
    holder, done = (number, None) if unsettled else _covering(store, number)
    overview = (done and store.archives.overview(holder, done)) or ""
    memories = store.archives.memories(number) if done and holder == number else []
    return Archive(
        **dict(_archive_info(store, number, unsettled, done)),
        abstract=_first_item(overview)[:_ABSTRACT_CHARS],
        overview=overview,
        checkpoint=done.checkpoint if done else "",
        memories=msgspec.to_builtins(memories),
        messages=copies_in_format(store.contents(number).messages, request.format, session.key.uri),
    )


def retry(session: OpenSession, request: requests.Retry) -> list[str]:
    """Makes the failed archives due now, or has all from one on summarised again. Returns those that it changed."""
    state = session.state
    events: list[Event]
    if request.from_archive is None:
        events = [Retried(archive.number) for archive in state.coverage.unsettled if archive.failure]
    else:
        first = number_of(state, request.from_archive)
        events = [Redone(number) for number in range(first, state.coverage.count + 1)]
    if events:
        session.store.leave_hint("work")
        with session.store.revising_archives(state.version, anew=request.from_archive is not None):
            # Newest first, so that a crash midway leaves no overview that is built on one that has gone.
            session.effects.change_archives(state.coverage.count, events[::-1])
    return [archive_id(event.number) for event in events]


def number_of(state: SessionState, id: str) -> int:
    """Raises NotFound unless the session has this archive."""
    number = archive_number(id)
    if not number or number > state.coverage.count:
        raise not_in_session("archive", id)
    return number


def _covering(store: SessionStore, number: int) -> tuple[int, Done | None]:
    """The archive that holds a completed one's summary: itself, or the last of the call that took it."""
    for later in range(number, store.state.coverage.count + 1):
        done = store.archives.done(later)
        if done:
            return later, done
    return number, None


def _first_item(overview: str) -> str:
    """An overview may open with a note on who wrote it, so its first line serves only if it lists nothing."""
    lines = [line for line in overview.splitlines() if line.strip() and not line.startswith("#")]
    items = [line for line in lines if line.startswith(("- ", "* "))]
    return next(iter(items or lines), "").lstrip("-* ")


def _archive_info(store: SessionStore, number: int, unsettled: Unsettled | None, done: Done | None) -> ArchiveInfo:
    meta = store.archives.meta(number)
    info = ArchiveInfo(
        archive_id=archive_id(number),
        state=unsettled.state if unsettled else "completed",
        first_seq=meta.first_seq,
        last_seq=meta.last_seq,
        message_count=meta.last_seq - meta.first_seq + 1,
        tokens=meta.tokens,
        created_at=iso_time(meta.at),
        working_memory=meta.working_memory,
        reset=meta.reset,
        summariser=None,
        degraded=False,
        attempts=0,
        error=None,
    )
    if unsettled and unsettled.failure:
        info.attempts = unsettled.failure.attempts
        info.error = unsettled.failure.cause
    elif done and not unsettled:
        info.summariser = done.summariser
        info.degraded = done.degraded
        info.error = done.cause
    return info
