"""A daemon's sessions, with the interface and the errors of `Runtime`."""

import os
from collections.abc import Callable
from typing import ParamSpec

from turnkeep.aio import AsyncSessions
from turnkeep.client.backend import HttpBackend
from turnkeep.client.caller import Caller
from turnkeep.runtime import DEFAULT, Sessions

__all__ = ["connect", "connect_async"]

P = ParamSpec("P")

DEFAULT_URL = "http://127.0.0.1:1933"
RETRY_SECONDS = 30
TIMEOUT_SECONDS = 90  # longer than the daemon waits for a session, so that its own error comes first


def connect(
    url: str = DEFAULT_URL,
    api_key: str | None = None,
    *,
    user: str = DEFAULT,
    account: str = DEFAULT,
    retry_seconds: float = RETRY_SECONDS,
    timeout_seconds: float = TIMEOUT_SECONDS,
) -> Sessions:
    """Nothing is sent until the first call. Threads and forked processes may share the result.

    `api_key` defaults to `TURNKEEP_API_KEY`. With a key that belongs to one user, leave `user` and `account` out.
    What is safe to repeat is tried again for `retry_seconds`. `timeout_seconds` is the longest silence in one try.
    """
    key = os.environ.get("TURNKEEP_API_KEY") if api_key is None else api_key
    return Sessions(HttpBackend(Caller(url, key, retry_seconds, timeout_seconds)), user=user, account=account)


def _async_twin(function: Callable[P, Sessions]) -> Callable[P, AsyncSessions]:
    def connect_async(*args: P.args, **kwargs: P.kwargs) -> AsyncSessions:
        """Takes what `connect` takes, and gives the interface of `AsyncRuntime`."""
        return AsyncSessions(function(*args, **kwargs))

    return connect_async


connect_async = _async_twin(connect)
