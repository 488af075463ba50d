"""What `Runtime` and `Session` stand on: the engine in this process, or a daemon over HTTP."""

from typing import Protocol, TypeVar

from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.requests import Ask, UserAsk

R = TypeVar("R")


class Backend(Protocol):
    """Answers requests. Threads may share one. Every method blocks, and raises only TurnkeepError."""

    def ask(self, key: SessionKey, request: Ask[R]) -> R: ...
    def ask_user(self, owner: UserKey, request: UserAsk[R]) -> R: ...
    def close(self) -> None: ...
