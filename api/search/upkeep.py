"""What is done to an index between searches. A user who has never searched has none, and costs nothing here."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from turnkeep.actors.supervisor import Supervisor
from turnkeep.actors.threads import Pool
from turnkeep.core.errors import TurnkeepError
from turnkeep.core.keys import SessionKey
from turnkeep.core.search.indexer import Follower
from turnkeep.core.store.files.session import SessionFiles

_SLICE_MESSAGES = 100
_REST = 9  # times as long as the work, since it takes the GIL from appends
_MAX_REST_SECONDS = 1
_REMOVALS_PER_REBUILD = 4  # each rewrites the full-text index, at about a quarter of the cost of building it
_CLOSE_SECONDS = 10


class Upkeep:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._deleting: tuple[tuple[str, str], int] = (("", ""), 0)  # whose sessions, and how many with no search
        self._start()
        supervisor.on_removed.append(self._removed)
        if supervisor.options.summarise:
            supervisor.on_sweep.append(self._sweep)

    def searched(self, account: str, user: str) -> None:
        if self._deleting[0] == (account, user):
            self._deleting = (("", ""), 0)

    def close(self) -> None:
        if self._pid == os.getpid():
            self._closed.set()
            if self._working.acquire(timeout=_CLOSE_SECONDS):
                self._working.release()

    def _start(self) -> None:
        self._pid, self._pool = os.getpid(), Pool("turnkeep-index", 1, backlog=1)
        self._closed, self._working = threading.Event(), threading.Lock()

    def _removed(self, key: SessionKey, files: SessionFiles | None) -> None:
        follower = Follower(self._supervisor, key.account, key.user)
        if not follower.file.exists:
            return
        owner, count = self._deleting
        count = count * (owner == key[:2]) + (files is None)
        self._deleting = (key[:2], count)
        with suppress(FileNotFoundError, TurnkeepError):  # the next sweep or search finishes it
            if count <= _REMOVALS_PER_REBUILD:
                with suppress(OSError):  # removing the file needs no free space
                    if files:
                        follower.trim(files)
                    else:
                        follower.drop(key.id)
                    return
            follower.file.remove()

    def _sweep(self) -> None:
        if self._pid != os.getpid():
            self._start()
        followers = (Follower(self._supervisor, *owner, in_background=True) for owner in self._supervisor.store.users())
        if indexed := [follower for follower in followers if follower.file.exists]:
            self._pool.submit(lambda: self._work(indexed))

    def _work(self, followers: list[Follower]) -> None:
        with self._working:
            if self._closed.is_set():
                return
            start = time.monotonic()
            for _ in _slices(followers):
                if self._closed.wait(min(_REST * (time.monotonic() - start), _MAX_REST_SECONDS)):
                    return
                start = time.monotonic()


def _slices(followers: list[Follower]) -> Iterator[None]:
    for follower in followers:
        with suppress(OSError, TurnkeepError):  # a search will report it
            if follower.file.exists:
                cursors = follower.cursors()
                yield from follower.steps(cursors, follower.stale(cursors), _SLICE_MESSAGES)
        yield
