"""The backend that runs in this process: a store, and the actors that work on it."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from turnkeep import erasing
from turnkeep.actors import messages as m
from turnkeep.actors.failures import public_error
from turnkeep.actors.scheduler import Scheduler
from turnkeep.actors.supervisor import Options, Supervisor
from turnkeep.core import requests
from turnkeep.core.errors import InvalidArgument, SessionNotFound
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.messages.message import iso_time
from turnkeep.core.operations import tasks
from turnkeep.core.requests import ListTasks, Search
from turnkeep.core.results import Hit, SessionEntry, Task
from turnkeep.core.store.files.disk import Machine
from turnkeep.core.store.files.store import Store
from turnkeep.core.summary.summariser import Summariser
from turnkeep.search import Searcher

R = TypeVar("R")


class Engine:
    def __init__(
        self,
        data: str | os.PathLike[str],
        summariser: Summariser,
        options: Options,
        machine: Machine | None = None,
        scheduler: Scheduler | None = None,
        listeners: Iterable[Callable[[m.SessionEvent], object]] = (),
    ) -> None:
        self.store = Store(os.path.abspath(os.path.expanduser(data)), machine or Machine())
        with disk_errors():
            try:
                self.store.open()
            except (PermissionError, NotADirectoryError, FileNotFoundError) as error:
                raise InvalidArgument(f"data: cannot use {self.store.root}: {error.strerror}") from None
        self.supervisor = Supervisor(self.store, summariser, options, scheduler or Scheduler())
        self.supervisor.listeners.extend(listeners)
        self.searcher = Searcher(self.supervisor)
        self.supervisor.on_sweep.append(lambda: erasing.finish_pending(self))
        self.supervisor.start()

    def ask(self, key: SessionKey, message: requests.Ask[R]) -> R:
        return self.supervisor.ask(key, message)

    def ask_user(self, owner: UserKey, request: requests.UserAsk[R]) -> R:
        answer: Any = None
        match request:
            case requests.ListSessions():
                answer = self.sessions(*owner, request.after, request.limit)
            case requests.ReadTask():
                answer = self.task(*owner, request.task_id)
            case requests.ListTasks():
                answer = self.tasks(*owner, request)
            case requests.Search():
                answer = self.search(*owner, request)
            case _:
                self.erase_user(*owner)
        return answer  # type: ignore[no-any-return]

    def sessions(self, account: str, user: str, after: str | None, limit: int | None) -> list[SessionEntry]:
        with disk_errors():
            found = self.store.sessions(account, user, after or "", limit)
        return [
            SessionEntry(session_id=id, uri=SessionKey(account, user, id).uri, mod_time=iso_time(changed_at))
            for id, changed_at in found
        ]

    def task(self, account: str, user: str, task_id: str) -> Task:
        try:
            return self.ask(SessionKey(account, user, tasks.session_of(task_id)).checked(), m.ReadTask(task_id))
        except (SessionNotFound, InvalidArgument):
            raise tasks.no_task(task_id) from None

    def tasks(self, account: str, user: str, filter: ListTasks) -> list[Task]:
        """Newest first. A session cannot have a task that is newer than its last change, which bounds the search."""
        if filter.task_type not in (None, "session_commit"):
            return []
        with disk_errors():
            sessions = [(filter.resource_id, 0.0)] if filter.resource_id else self.store.sessions(account, user)
        found: list[Task] = []
        for id, changed_at in sorted(sessions, key=lambda session: -session[1]):
            if len(found) == filter.limit and changed_at + 1 < found[-1].created_at:
                break
            with suppress(SessionNotFound):
                some = self.ask(SessionKey(account, user, id).checked(), m.ListTasks(filter.limit, filter.status))
                found = sorted(found + some, key=lambda task: -task.created_at)[: filter.limit]
        return found

    def search(self, account: str, user: str, request: Search) -> list[Hit]:
        with disk_errors():
            return self.searcher.search(account, user, request)

    def erase_user(self, account: str, user: str) -> None:
        with disk_errors():
            erasing.erase_user(self, account, user)

    def close(self) -> None:
        self.searcher.close()
        self.supervisor.close()


@contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise public_error(error) from error
