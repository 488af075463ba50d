"""Reads for turnkeep's own tools, such as the inspector. They give messages as they are stored, in no host's format."""

from dataclasses import dataclass
from typing import NamedTuple

from turnkeep.core.archive.coverage import ArchiveMeta
from turnkeep.core.keys import archive_id
from turnkeep.core.messages.message import Message
from turnkeep.core.operations import history
from turnkeep.core.operations.archives import number_of
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.requests import Ask


class Located(NamedTuple):
    """One message, as it is stored and as it was appended, and the archive that holds it."""

    stored: Message
    whole: Message
    archive_id: str | None


class StoredArchive(NamedTuple):
    meta: ArchiveMeta
    overview: str | None  # its own, and not that of a later one which covers it
    messages: list[Message]


class Outline(NamedTuple):
    archives: int
    live: list[Message]
    commits_when_idle: bool


@dataclass(frozen=True)
class FindMessage(Ask[Message]):
    id: str


@dataclass(frozen=True)
class LocateMessage(Ask[Located | None]):
    seq: int


@dataclass(frozen=True)
class ReadMessages(Ask[list[Message]]):
    """A page of those after a seq, without reasoning. `whole` puts stored outputs back."""

    after: int
    limit: int
    whole: bool = False


@dataclass(frozen=True)
class ReadStoredArchive(Ask[StoredArchive]):
    number: int
    with_messages: bool = False


class ReadOutline(Ask[Outline]):
    pass


def find_message(session: OpenSession, request: FindMessage) -> Message:
    return history.message_named(session.store, request.id)


def locate_message(session: OpenSession, request: LocateMessage) -> Located | None:
    store, state = session.store, session.state
    message = history.message_at(store, request.seq)
    if message is None:
        return None
    holder = None
    if message.seq <= state.archived:
        holder = archive_id(store.archives.holding(message.seq, state.coverage.count))
    return Located(message, history.restore(store, message), holder)


def read_messages(session: OpenSession, request: ReadMessages) -> list[Message]:
    return history.page_after(session.store, request.after, request.limit, whole=request.whole)


def read_stored_archive(session: OpenSession, request: ReadStoredArchive) -> StoredArchive:
    store = session.store
    number = number_of(session.state, archive_id(request.number))
    done = store.archives.done(number)
    overview = store.archives.overview(number, done) if done else None
    messages = store.contents(number).messages if request.with_messages else []
    return StoredArchive(store.archives.meta(number), overview, messages)


def read_outline(session: OpenSession, request: ReadOutline) -> Outline:
    state = session.state
    return Outline(state.coverage.count, list(state.live.messages), state.commits_when_idle)
