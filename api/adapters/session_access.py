"""What every adapter needs of a session, whether it is blocking or async, embedded or remote."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from turnkeep import recall_tools
from turnkeep.aio import AsyncSession
from turnkeep.budgets import token_budget_for
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats import FormatName
from turnkeep.core.results import Context
from turnkeep.core.values import Json
from turnkeep.session import Session
from turnkeep.workers import Workers

R = TypeVar("R")

UNKNOWN_MODEL_TOKEN_BUDGET = 24_000  # fits a window of 32,768

RECALL_FUNCTIONS: list[Json] = [tool["function"] for tool in recall_tools.schemas("openai")]

_workers = Workers()


class SessionAccess:
    """An adapter's way to a session: its budget, its contexts, the recall tools, and threads for async hosts."""

    def __init__(self, session: Session | AsyncSession, token_budget: int | None) -> None:
        if not isinstance(session, Session | AsyncSession):
            raise InvalidArgument(f"session: expected what runtime.session() returns, got {type(session).__name__}")
        self.session = session.blocking if isinstance(session, AsyncSession) else session
        self._workers = session.workers if isinstance(session, AsyncSession) else _workers
        self._token_budget = token_budget
        self._has_budget = False

    def in_thread(self, call: Callable[[], R]) -> Awaitable[R]:
        """Runs a blocking call off the event loop.

        One session's calls run in order, so that a write whose run was cancelled cannot land after the next run's.
        """
        return self._workers.run(call, self.session.key)

    def ensure_budget(self, model: str | None) -> None:
        """Gives the session the adapter's budget or, if neither has one, the model's. Without one it never commits."""
        if self._has_budget:
            return
        if self._token_budget is not None:
            self.session.configure(token_budget=self._token_budget)
        elif not (self.session.token_budget or self.session.info().token_budget):
            self.session.configure(token_budget=budget_of(model))
        self._has_budget = True

    def context(self, format: FormatName, beside: Sequence[Any]) -> Context:
        """A context with room for `beside`: all else that the request will hold, such as tools and instructions."""
        return self.session.context(tools=[item for item in beside if item], format=format)

    def recall(self, name: str, arguments: Json) -> str:
        return recall_tools.answer(self.session, name, arguments)

    def recall_in_thread(self, name: str, arguments: Json) -> Awaitable[str]:
        return self._workers.run(lambda: self.recall(name, arguments))


def budget_of(model: str | None) -> int:
    with suppress(InvalidArgument):
        return token_budget_for(model or "")
    return UNKNOWN_MODEL_TOKEN_BUDGET


def function_schema(name: str, description: str | None, parameters: Json) -> Json:
    """A tool in the wordiest shape that any provider is sent."""
    parameters = {"additionalProperties": False, **parameters}
    function = {"name": name, "description": description, "parameters": parameters, "strict": True}
    return {"type": "function", "function": function}
