"""Operations on all the sessions of one user. They run on the caller's thread, and ask the sessions that they need."""

from contextlib import suppress
from typing import Protocol, TypeVar

from turnkeep.core import requests
from turnkeep.core.errors import InvalidArgument, SessionNotFound, TurnkeepError
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.operations import tasks
from turnkeep.core.results import Erased, Hit, Task
from turnkeep.core.search.searcher import Searcher
from turnkeep.core.store.interface import Store

R = TypeVar("R")

_CLOCK_SLACK_SECONDS = 1  # a store's time of last change is coarser than an archive's


class Sessions(Protocol):
    """What an operation on a user is given. The engine provides it."""

    store: Store
    searcher: Searcher

    def ask(self, key: SessionKey, request: requests.Ask[R]) -> R: ...

    def erase(self, owner: UserKey) -> None:
        """From the store, and from this process's memory."""


def read_task(sessions: Sessions, owner: UserKey, request: requests.ReadTask) -> Task:
    try:
        key = owner.session(tasks.session_id_in(request.task_id)).checked()
        return sessions.ask(key, tasks.ReadSessionTask(request.task_id))
    except (SessionNotFound, InvalidArgument):
        raise tasks.no_task(request.task_id) from None


def list_tasks(sessions: Sessions, owner: UserKey, request: requests.ListTasks) -> list[Task]:
    """Newest first. A session cannot have a task that is newer than its last change, which bounds the search."""
    if request.task_type not in (None, "session_commit"):
        return []
    candidates = [(request.resource_id, 0.0)] if request.resource_id else sessions.store.sessions(owner)
    found: list[Task] = []
    for id, changed_at in sorted(candidates, key=lambda candidate: -candidate[1]):
        if len(found) == request.limit and changed_at + _CLOCK_SLACK_SECONDS < found[-1].created_at:
            break
        with suppress(SessionNotFound):
            found += sessions.ask(owner.session(id).checked(), tasks.ListSessionTasks(request.limit, request.status))
        found = sorted(found, key=lambda task: -task.created_at)[: request.limit]
    return found


def search(sessions: Sessions, owner: UserKey, request: requests.Search) -> list[Hit]:
    return sessions.searcher.search(owner, request)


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
