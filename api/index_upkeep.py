"""What is done to a search index between searches. A user who has never searched has none, and costs nothing here."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from turnkeep.actors.supervisor import Supervisor
from turnkeep.actors.threads import Pool
from turnkeep.core import forks
from turnkeep.core.errors import Closed, StorageError, TurnkeepError
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.search.indexer import Indexer
from turnkeep.core.store.interface import AskSession

_SLICE_MESSAGES = 100
_REST = 9  # times as long as the work, since it takes the GIL from appends
_MAX_REST_SECONDS = 1
_DELETIONS_PER_REBUILD = 4  # each rewrites the full-text index, at about a quarter of the cost of building it
_CLOSE_SECONDS = 10


class IndexUpkeep:
    """Takes removed messages out of an index at once, and lets each sweep bring it up to date in the background."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._store = supervisor.store
        self._deleter: UserKey | None = None  # the user whose sessions were last deleted
        self._deletions = 0  # of theirs, with no search between
        self._start()
        forks.in_child(self, IndexUpkeep._start)
        supervisor.on_removed.append(self._removed)
        if supervisor.options.summarise:
            supervisor.on_sweep.append(self._sweep)

    def before_search(self, owner: UserKey) -> None:
        if self._closed.is_set():
            raise Closed("this runtime is closed")
        if owner == self._deleter:
            self._deletions = 0

    def close(self) -> None:
        self._closed.set()
        if self._working.acquire(timeout=_CLOSE_SECONDS):
            self._working.release()

    def _start(self) -> None:
        self._pool = Pool("turnkeep-index", 1, backlog=1)
        self._closed = threading.Event()
        self._working = threading.Lock()

    def _removed(self, key: SessionKey, ask: AskSession | None) -> None:
        """Runs inside the session's actor. `ask` reaches what a rewind has left, and is None after a deletion."""
        indexer = Indexer(self._store, ask or self._supervisor.ask, key.owner)
        if not indexer.index.exists():
            return
        if key.owner != self._deleter:
            self._deleter = key.owner
            self._deletions = 0
        if ask is None:
            self._deletions += 1
        with suppress(TurnkeepError):  # the next sweep or search finishes it
            if self._deletions <= _DELETIONS_PER_REBUILD:
                with suppress(StorageError):  # removing the whole index needs no free space
                    if ask:
                        indexer.trim(key.id)
                    else:
                        indexer.drop(key.id)
                    return
            indexer.index.remove()

    def _sweep(self) -> None:
        ask = self._supervisor.ask
        indexers = [Indexer(self._store, ask, owner, in_background=True) for owner in self._store.users()]
        indexed = [indexer for indexer in indexers if indexer.index.exists()]
        if indexed:
            self._pool.submit(lambda: self._work(indexed))

    def _work(self, indexers: list[Indexer]) -> None:
        with self._working:
            if self._closed.is_set():
                return
            start = time.monotonic()
            for _ in _slices(indexers):
                if self._closed.wait(min(_REST * (time.monotonic() - start), _MAX_REST_SECONDS)):
                    return
                start = time.monotonic()


def _slices(indexers: list[Indexer]) -> Iterator[None]:
    for indexer in indexers:
        with suppress(TurnkeepError):  # a search will report it
            if indexer.index.exists():
                cursors = indexer.cursors()
                yield from indexer.steps(cursors, indexer.index.stale(cursors), _SLICE_MESSAGES)
        yield
