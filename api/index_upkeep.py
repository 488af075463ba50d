"""What is done to a search index between searches: removed text is taken out, and new text read ahead and embedded.

Reading ahead only makes a later search quicker, so it is done for the users whom this process has lately served. A
sweep also visits a few of the others in turn, which finishes any removal that a crash cut short. So its cost does not
grow with the number of users.

A deletion takes its text out of the index at once. The last traces go with a *purge*, which may write the whole index
again. That is put off for a little, so that no deletion waits for it and many share one, but never past `close`.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from turnkeep.actors.messages import SessionEvent
from turnkeep.actors.supervisor import Supervisor
from turnkeep.actors.threads import Pool
from turnkeep.core import forks
from turnkeep.core.errors import Closed, StorageError, TurnkeepError
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.search.embeddings import Embedder
from turnkeep.core.search.index import SearchIndex
from turnkeep.core.search.indexer import Indexer
from turnkeep.core.store.interface import AskSession
from turnkeep.elsewhere import Elsewhere

_SLICE_MESSAGES = 100
_REST = 9  # times as long as the work, since it takes the GIL from appends
_MAX_REST_SECONDS = 1
PURGE_AFTER_SECONDS = 30
_CLOSE_SECONDS = 10
_LATELY_SECONDS = 300
_USERS_PER_SWEEP = 20


class IndexUpkeep:
    """One thread at most does the background work, a slice for each user in turn. Or it is done `elsewhere`."""

    def __init__(
        self,
        supervisor: Supervisor,
        embedder: Embedder | None = None,
        *,
        reads_ahead: bool = True,
        elsewhere: Elsewhere | None = None,
    ) -> None:
        self._elsewhere = elsewhere
        self._supervisor = supervisor
        self._store = supervisor.store
        self._embedder = embedder
        self._works = reads_ahead and supervisor.options.summarise
        self._unvisited: Iterator[UserKey] = iter(())  # the rest of this round of all users
        self._start()
        forks.in_child(self, IndexUpkeep._start)
        supervisor.on_removed.append(self._removed)
        if self._works:
            supervisor.on_sweep.append(self._sweep)
        if self._works and embedder:
            supervisor.listeners.append(self._archived)

    def before_search(self, owner: UserKey) -> None:
        if self._closed.is_set():
            raise Closed("this runtime is closed")
        self.used(owner, is_behind=False)

    def used(self, owner: UserKey, is_behind: bool) -> None:
        """Their index has been read. If it `is_behind`, the work on it starts now, and otherwise at the next sweep."""
        if self._elsewhere:
            self._elsewhere.index_used(owner, is_behind)
        elif self._works:
            self._used_at[owner] = time.monotonic()
            if is_behind or self._embedder:
                self.take_up([owner])

    def is_embedding(self, key: SessionKey) -> bool:
        """Indexes the session's words, and says whether any text is still to be embedded. If so, that is under way."""
        if not (self._embedder and self._works) or self._embedder.is_down:
            return False
        embedder = self._embedder
        indexer = Indexer(self._store, self._supervisor.ask, key.owner)
        try:
            is_behind = indexer.read(key.id, lambda index, _: embedder.is_behind(index))
        except TurnkeepError:  # a search will report it
            return False
        if is_behind:
            self.take_up([key.owner])
        return is_behind

    def close(self) -> None:
        self._closed.set()
        self._purge_all()
        if self._working.acquire(timeout=_CLOSE_SECONDS):
            self._working.release()

    def _start(self) -> None:
        self._pool = Pool("turnkeep-index", 1, backlog=1)
        self._purger = Pool("turnkeep-purge", 1, backlog=1)
        self._purging = threading.Lock()
        self._unpurged: set[UserKey] = set()
        self._closed = threading.Event()
        self._working = threading.Lock()
        self._used_at: dict[UserKey, float] = {}
        self._waiting: dict[UserKey, bool] = {}  # and whether an index may be made for them

    def _removed(self, key: SessionKey, ask: AskSession | None) -> None:
        """Runs inside the session's actor. `ask` reaches what a rewind has left, and is None after a deletion."""
        indexer = Indexer(self._store, ask or self._supervisor.ask, key.owner)
        if not indexer.index.exists():
            return
        with _or_else_removed(indexer.index):
            if ask:
                indexer.trim(key.id)
            elif indexer.drop(key.id):
                self._unpurged.add(key.owner)
                self._purger.submit(self._purge_soon)  # if the pool is full, the job that waits in it will do

    def _purge_soon(self) -> None:
        self._closed.wait(PURGE_AFTER_SECONDS)
        self._purge_all()

    def _purge_all(self) -> None:
        with self._purging:
            while self._unpurged:
                indexer = Indexer(self._store, self._supervisor.ask, self._unpurged.pop())
                with _or_else_removed(indexer.index):
                    if indexer.index.exists():
                        indexer.purge()

    def _archived(self, event: SessionEvent) -> None:
        self.take_up([UserKey(event.account, event.user)], may_make_index=True)

    def _sweep(self) -> None:
        horizon = time.monotonic() - _LATELY_SECONDS
        for owner, used_at in list(self._used_at.items()):
            if used_at < horizon:
                del self._used_at[owner]
        visited = list(islice(self._unvisited, _USERS_PER_SWEEP))
        if not visited:
            self._unvisited = self._store.users()
            visited = list(islice(self._unvisited, _USERS_PER_SWEEP))
        self.take_up([*self._used_at, *(owner for owner in visited if self._store.search_index(owner).exists())])

    def take_up(self, owners: list[UserKey], *, may_make_index: bool = False) -> None:
        """Starts the work on their indexes."""
        if self._elsewhere:
            self._elsewhere.take_up_indexes(owners, may_make_index)
            return
        for owner in owners:
            self._waiting[owner] = may_make_index or self._waiting.get(owner, False)
        if owners:
            self._pool.submit(self._work)  # if the pool is full, the job that waits in it will see them

    def _work(self) -> None:
        with self._working:
            jobs: dict[UserKey, Iterator[float]] = {}
            while not self._closed.is_set():
                for owner in [owner for owner in list(self._waiting) if owner not in jobs]:
                    jobs[owner] = self.slices(owner, may_make_index=self._waiting.pop(owner))
                if not jobs:
                    return
                for owner, job in list(jobs.items()):
                    seconds = next(job, None)
                    if seconds is None:
                        del jobs[owner]
                    elif self._closed.wait(min(_REST * seconds, _MAX_REST_SECONDS)):
                        return

    def slices(self, owner: UserKey, *, may_make_index: bool = False) -> Iterator[float]:
        """Brings one index up to date. After each slice, it yields how long that has held the GIL."""
        indexer = Indexer(self._store, self._supervisor.ask, owner, in_background=True)
        with suppress(TurnkeepError):  # a search will report it
            if not may_make_index and not indexer.index.exists():
                return
            indexer.purge()  # in case the process that owed one has died
            start = time.monotonic()
            cursors = indexer.cursors()
            for _ in indexer.steps(cursors, indexer.index.stale(cursors), _SLICE_MESSAGES):
                yield time.monotonic() - start
                start = time.monotonic()
            while self._embedder and self._embedder.embed_some(indexer.index):
                yield 0  # a model works without the GIL


@contextmanager
def _or_else_removed(index: SearchIndex) -> Iterator[None]:
    """Around taking something out of an index. If the disk refuses, the whole index goes, which needs no free space."""
    with suppress(TurnkeepError):  # the next sweep finishes it
        try:
            yield
        except StorageError:
            index.remove()
