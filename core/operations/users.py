"""Operations on all the sessions of one user. They run on the caller's thread, and ask the sessions that they need."""

import math
from bisect import insort
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol, TypeVar

from turnkeep.core import requests
from turnkeep.core.errors import InvalidArgument, SessionNotFound, TurnkeepError
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.operations import tasks
from turnkeep.core.results import Erased, Hit, Task
from turnkeep.core.search.copies import without_copies
from turnkeep.core.search.recaller import Recaller
from turnkeep.core.search.searcher import Searcher
from turnkeep.core.store.interface import Store

R = TypeVar("R")

_CLOCK_SLACK_SECONDS = 1  # a store's time of last change is coarser than an archive's


class Sessions(Protocol):
    """What an operation is given when it runs on the caller's thread. The engine provides it."""

    store: Store
    searcher: Searcher
    recaller: Recaller

    def ask(self, key: SessionKey, request: requests.Ask[R]) -> R:
        """As a host would."""

    def ask_actor(self, key: SessionKey, request: requests.Ask[R]) -> R:
        """Straight to the session's actor."""

    def is_embedding(self, key: SessionKey) -> bool:
        """Whether some of the session's text is still waiting for the embedding model."""

    def erase(self, owner: UserKey) -> None:
        """From the store, and from this process's memory."""


def read_task(sessions: Sessions, owner: UserKey, request: requests.ReadTask) -> Task:
    try:
        key = owner.session(tasks.session_id_in(request.task_id)).checked()
        return sessions.ask(key, tasks.ReadSessionTask(request.task_id))
    except (SessionNotFound, InvalidArgument):
        raise tasks.no_task(request.task_id) from None


def list_tasks(sessions: Sessions, owner: UserKey, request: requests.ListTasks) -> list[Task]:
    """Newest first. Only a session that can add to the answer is opened."""
    if request.task_type not in (None, "session_commit"):
        return []
    found: list[Task] = []
    for committed_at, id in _last_commits(sessions.store, owner, request):
        if len(found) == request.limit and committed_at <= found[-1].created_at:
            break
        with suppress(SessionNotFound):
            found += sessions.ask(owner.session(id).checked(), tasks.ListSessionTasks(request.limit, request.status))
        found = sorted(found, key=lambda task: -task.created_at)[: request.limit]
    return found


def _last_commits(store: Store, owner: UserKey, request: requests.ListTasks) -> Iterator[tuple[float, str]]:
    """The time of the last commit, and the id, of each session that may have such tasks. The newest comes first."""
    if request.resource_id:
        yield math.inf, request.resource_id
        return
    if request.status in (None, "completed"):
        changes = sorted(store.sessions_with_archives(owner), key=lambda change: -change[1])
    else:  # a session with unfinished work has a hint
        changes = [(hint.key.id, math.inf) for hint in store.hints("work") if hint.key.owner == owner]
    # No commit is newer than its session's last change. So the sessions are read from the last changed on, and each
    # commit that is found waits until no session that is still unread can have a newer one.
    waiting: list[tuple[float, str]] = []  # in order of time
    for id, changed_at in changes:
        while waiting and waiting[-1][0] > changed_at + _CLOCK_SLACK_SECONDS:
            yield waiting.pop()
        reader = store.reader(owner.session(id))
        meta = reader.meta()
        count = reader.archive_count(meta) if meta else 0
        if count:
            insort(waiting, (reader.archives.meta(count).at, id))
    yield from reversed(waiting)


def search(sessions: Sessions, owner: UserKey, request: requests.Search) -> list[Hit]:
    def best(limit: int) -> list[Hit]:
        return sessions.searcher.search(owner, request.model_copy(update={"limit": limit}))

    if request.session_id is not None:
        return best(request.limit)
    return without_copies(best, request.limit)


def erase_user(sessions: Sessions, owner: UserKey, request: requests.EraseUser) -> Erased:
    ids = [id for id, _ in sessions.store.sessions(owner)]
    messages = 0
    for id in ids:
        with suppress(TurnkeepError):  # a session that cannot be read must still be erased
            messages += _message_count(sessions.store, owner.session(id))
    sessions.erase(owner)
    return Erased(account_id=owner.account, user_id=owner.user, sessions=len(ids), messages=messages)


def _message_count(store: Store, key: SessionKey) -> int:
    """It does not ask the session, which would wait for its lock, and might start to summarise it."""
    listed = store.listed(key)
    return listed.head if listed else 0
