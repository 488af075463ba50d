"""The async twins. Each method runs its blocking namesake on a worker thread, so the logic exists once."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from inspect import iscoroutinefunction
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from pydantic import PrivateAttr

from turnkeep.core import results
from turnkeep.core.formats import FormatName
from turnkeep.core.values import Json
from turnkeep.runtime import Runtime, Sessions
from turnkeep.session import Commit, Session
from turnkeep.waiting import pauses, timed_out
from turnkeep.workers import Workers

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

_CALLBACK_SECONDS = 60  # how long one holds up the next


def _twin(method: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]:
    return _wrapping(method, lambda _, result: result)


def _wrapping(
    method: Callable[Concatenate[Any, P], R], wrap: Callable[[Any, R], T]
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def twin(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        line = None if method in (Session.search, Session.run_tool) else self.line  # these two can be slow
        return wrap(self, await self.workers.run(functools.partial(method, self.blocking, *args, **kwargs), line))

    return twin


class AsyncCommit(results.Committed):
    _commit: Commit = PrivateAttr()
    _workers: Workers = PrivateAttr()

    @staticmethod
    def of(session: "AsyncSession", commit: Commit) -> "AsyncCommit":
        twin = AsyncCommit(**dict(commit))
        twin._commit, twin._workers = commit, session.workers
        return twin

    async def task(self) -> results.Task | None:
        return await self._workers.run(self._commit.task)

    async def wait(self, timeout: float | None = 60) -> results.Task | None:
        task = None
        for pause in pauses(timeout):
            await asyncio.sleep(pause)
            task = await self.task()
            if task is None or task.status == "completed":
                return task
        raise timed_out(timeout, task.error if task else None)


class AsyncSession:
    """Calls on one session take effect in the order in which they were started, but for `search` and `run_tool`."""

    def __init__(self, blocking: Session, workers: Workers) -> None:
        self.blocking, self.workers, self.line = blocking, workers, blocking.key
        self.id, self.key, self.format, self.tools = blocking.id, blocking.key, blocking.format, blocking.tools

    @property
    def token_budget(self) -> int | None:
        return self.blocking.token_budget

    append = _twin(Session.append)
    sync = _twin(Session.sync)
    compare = _twin(Session.compare)
    branches = _twin(Session.branches)
    switch = _twin(Session.switch)
    context = _twin(Session.context)
    tighten = _twin(Session.tighten)
    commit = _wrapping(Session.commit, AsyncCommit.of)
    page = _twin(Session.page)
    info = _twin(Session.info)
    configure = _twin(Session.configure)
    archives = _twin(Session.archives)
    archive = _twin(Session.archive)
    retry = _twin(Session.retry)
    tool_results = _twin(Session.tool_results)
    read_tool_result = _twin(Session.read_tool_result)
    search_tool_result = _twin(Session.search_tool_result)
    search = _twin(Session.search)
    run_tool = _twin(Session.run_tool)
    rewind = _twin(Session.rewind)
    remove = _twin(Session.remove)
    move = _twin(Session.move)
    redact = _twin(Session.redact)
    unpin = _twin(Session.unpin)
    delete = _twin(Session.delete)

    async def fork(self, session_id: str | None = None, *, up_to_message_id: str | None = None) -> "AsyncSession":
        copy = await self.workers.run(
            lambda: self.blocking.fork(session_id, up_to_message_id=up_to_message_id), self.line
        )
        return AsyncSession(copy, self.workers)

    async def history(
        self,
        last: int | None = None,
        *,
        after: str | None = None,
        format: FormatName | None = None,
        reasoning: bool = True,
    ) -> AsyncIterator[Json]:
        async for page in self.pages(last, after=after, format=format, reasoning=reasoning):
            for message in page.messages:
                yield message

    async def pages(
        self,
        last: int | None = None,
        *,
        after: str | None = None,
        format: FormatName | None = None,
        reasoning: bool = True,
    ) -> AsyncIterator[results.Page]:
        pages = self.blocking.pages(last, after=after, format=format, reasoning=reasoning)
        while True:
            page = await self.workers.run(lambda: next(pages), self.line)
            yield page
            if not page.has_more:
                return

    async def wait(self, timeout: float | None = 60) -> results.SessionInfo:
        for pause in pauses(timeout):
            await asyncio.sleep(pause)
            info = await self.info()
            if not info.uncovered_archives and not info.embedding:
                return info
        raise timed_out(timeout, info.last_error)


def _session_twin(method: Callable[Concatenate[Any, P], Session]) -> Callable[Concatenate[Any, P], AsyncSession]:
    @functools.wraps(method)
    def twin(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> AsyncSession:
        return AsyncSession(method(self.sync, *args, **kwargs), self.workers)

    return twin


class AsyncSessions:
    line = None

    def __init__(self, sync: Sessions) -> None:
        self.sync, self.workers = sync, Workers()

    @property
    def blocking(self) -> Sessions:
        """What the twins run their namesakes on."""
        return self.sync

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.to_thread(self.workers.close)
        await asyncio.to_thread(self.sync.close)

    session = _session_twin(Sessions.session)
    sessions = _twin(Sessions.sessions)
    task = _twin(Sessions.task)
    tasks = _twin(Sessions.tasks)
    search = _twin(Sessions.search)
    redact = _twin(Sessions.redact)
    erase_user = _twin(Sessions.erase_user)


class AsyncRuntime(AsyncSessions):
    """Takes what `Runtime` takes. Its callbacks may be async, and then run on the host's loop."""

    sync: Runtime

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.workers = Workers()
        for name in ("on_committed", "on_summarised"):
            if iscoroutinefunction(kwargs.get(name)):
                kwargs[name] = functools.partial(self._call_back, kwargs[name])
        with suppress(RuntimeError):
            self.workers.loop = asyncio.get_running_loop()
        self.sync = Runtime(*args, **kwargs)

    async def close(self, wait_seconds: float = 0) -> None:
        await asyncio.to_thread(self.workers.close)
        await asyncio.to_thread(self.sync.close, wait_seconds)

    def _call_back(self, callback: Callable[[Any], Coroutine[Any, Any, object]], event: object) -> None:
        loop = self.workers.loop
        if loop and loop.is_running():
            asyncio.run_coroutine_threadsafe(callback(event), loop).result(_CALLBACK_SECONDS)
        else:
            asyncio.run(callback(event))
