"""What every adapter needs of a session, whether it is blocking or async, embedded or remote."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from turnkeep import recall_tools
from turnkeep.adapters.chat import blocks_of
from turnkeep.aio import AsyncSession
from turnkeep.core.counting.models import input_room
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats import FORMATS, FormatName
from turnkeep.core.formats.base import Piece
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
        self._model: str | None = None
        self._has_budget = False

    def in_thread(self, call: Callable[[], R]) -> Awaitable[R]:
        """Runs a blocking call off the event loop.

        One session's calls run in order, so that a write whose run was cancelled cannot land after the next run's.
        """
        return self._workers.run(call, self.session.key)

    def follow(self, model: object) -> None:
        """Gives the session the adapter's budget, and names its model, whose budget holds if nobody chose one."""
        name = model if isinstance(model, str) and model else None
        if self._has_budget and name in (None, self._model):
            return
        info = self.session.info()
        change: Json = {}
        if self._token_budget is not None:
            change["token_budget"] = self._token_budget
        if name and name != info.model:
            change["model"] = name
        needs_budget = "model" in change or not info.effective_token_budget
        if needs_budget and (not name or input_room(name) is None):
            change["model_budget"] = UNKNOWN_MODEL_TOKEN_BUDGET
        if change:
            self.session.configure(**change)
        self._model = name
        self._has_budget = True

    def context(self, format: FormatName, beside: Sequence[Any]) -> Context:
        """A context with room for `beside`: all else that the request will hold, such as tools and instructions."""
        return self.session.context(tools=[item for item in beside if item], format=format, model=self._model)

    def recall_in_thread(self, name: str, arguments: Json, format: FormatName) -> Awaitable[tuple[str, list[Json]]]:
        return self._workers.run(lambda: recall(self.session, name, arguments, format))


def recall(session: Session, name: str, arguments: Json, format: FormatName) -> tuple[str, list[Json]]:
    """A recall tool's answer: its text, and any attachment as content blocks of `format`."""
    result = recall_tools.result_of(session, name, arguments)
    if not result.attachments:
        return result.text, []
    [shown] = FORMATS[format].convert([Piece("user", result.attachments)])
    return result.text, blocks_of(shown)


def function_schema(name: str, description: str | None, parameters: Json, *, deferred: bool = False) -> Json:
    """A tool in the wordiest shape that any provider is sent."""
    parameters = {"additionalProperties": False, **parameters}
    function = {"name": name, "description": description, "parameters": parameters, "strict": True}
    if deferred:
        function["defer_loading"] = True
    return {"type": "function", "function": function}
