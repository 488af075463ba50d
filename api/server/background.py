"""The background process, which summarises, indexes and embeds; and how a request process reaches it.

That work is mostly Python, so on a thread it would take the interpreter's lock from requests. It also needs litellm or
an embedding model, each larger than the rest of the daemon. The process is an ordinary engine on the same store.
"""

import signal
import threading
from contextlib import closing
from functools import partial
from typing import NamedTuple

from turnkeep.actors import messages as m
from turnkeep.actors.services import Options
from turnkeep.core import tracing
from turnkeep.core.errors import Unavailable
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.search.embeddings import Meaning
from turnkeep.engine import Engine
from turnkeep.runtime import engine_for
from turnkeep.server.channel import Channel, Peer
from turnkeep.server.children import serve_parent
from turnkeep.server.metrics import ProcessMetrics, ReadMetrics
from turnkeep.settings import Settings

STATUS_SECONDS = 3
EMBED_SECONDS = 60  # the first query waits for the model to load


class TellArchiver(NamedTuple):
    key: SessionKey
    message: m.Work | m.ArchivesChanged
    trace_headers: dict[str, str]


class IndexUsed(NamedTuple):
    owner: UserKey
    is_behind: bool


class TakeUpIndexes(NamedTuple):
    owners: list[UserKey]
    may_make_index: bool


class Embed(NamedTuple):
    query: str


class ReadStatus:
    """The answer is a Status."""


class Status(NamedTuple):
    is_running: bool
    last_error: str | None = None  # the summariser's
    is_embedder_down: bool = False


class Background:
    """The background process, as a request process sees it. It is that engine's `Elsewhere`."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer

    def tell_archiver(self, key: SessionKey, message: m.Work | m.ArchivesChanged) -> None:
        headers: dict[str, str] = {}
        tracing.add_to_headers(headers)
        self._peer.tell(TellArchiver(key, message, headers))

    def index_used(self, owner: UserKey, is_behind: bool) -> None:
        self._peer.tell(IndexUsed(owner, is_behind))

    def take_up_indexes(self, owners: list[UserKey], may_make_index: bool) -> None:
        self._peer.tell(TakeUpIndexes(owners, may_make_index))

    def meaning_of(self, query: str) -> Meaning | None:
        try:
            meaning: Meaning | None = self._peer.ask(Embed(query), EMBED_SECONDS)
        except Unavailable:
            return None
        return meaning

    def is_embedder_down(self) -> bool:
        return self.status().is_embedder_down

    def last_error(self) -> str | None:
        status = self.status()
        if not status.is_running:
            return "the background process is not answering"
        return status.last_error

    def status(self) -> Status:
        try:
            status: Status = self._peer.ask(ReadStatus(), STATUS_SECONDS)
        except Unavailable:
            return Status(is_running=False)
        return status


def main(channel: Channel, settings: Settings, options: Options) -> None:
    """Returns after SIGTERM."""
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    with closing(engine_for(settings, options)) as engine:
        serve_parent(channel, partial(_handle, engine, ProcessMetrics(engine.supervisor)))
        while not stopping.wait(1):  # a signal that another thread receives does not end the wait
            pass


def _handle(engine: Engine, metrics: ProcessMetrics, message: object) -> object:
    embedder = engine.embedder
    match message:
        case TellArchiver():
            headers = {name.encode(): value.encode() for name, value in message.trace_headers.items()}
            with tracing.within(tracing.from_headers(headers)):
                engine.supervisor.tell_archiver(message.key, message.message)
        case IndexUsed():
            engine.upkeep.used(message.owner, message.is_behind)
        case TakeUpIndexes():
            engine.upkeep.take_up(message.owners, may_make_index=message.may_make_index)
        case Embed() if embedder:
            return embedder.meaning_of(message.query)
        case ReadStatus():
            return Status(True, engine.last_error(), embedder is not None and embedder.is_down)
        case ReadMetrics():
            return metrics.read()
    return None
