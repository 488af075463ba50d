"""One call to a daemon: who asks, what the reply means, and when to try again."""

import math
import os
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote, urlencode

from turnkeep import __version__
from turnkeep.client.transport import NotSent, Response, Transport, Unanswered
from turnkeep.core import errors, tracing
from turnkeep.core.values import decode, encode
from turnkeep.runtime import DEFAULT

_MAX_TARGET_BYTES = 65_000
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 1

_BY_NAME = {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, errors.TurnkeepError)
} | {"Closed": errors.Unavailable}  # the daemon is stopping, and this connection is not closed

# For replies that name no class, such as a proxy's.
_BY_STATUS: dict[int, type[errors.TurnkeepError]] = {
    400: errors.InvalidArgument,
    401: errors.Unauthenticated,
    403: errors.PermissionDenied,
    413: errors.TooLarge,
    414: errors.TooLarge,
    429: errors.Overloaded,
    502: errors.Unavailable,
    503: errors.Unavailable,
    504: errors.Timeout,
}


class Caller:
    """Sends requests to one daemon, and tries again while that is safe."""

    def __init__(self, url: str, api_key: str | None, retry_seconds: float, timeout_seconds: float) -> None:
        if not (isinstance(retry_seconds, int | float) and 0 <= retry_seconds < math.inf):
            raise errors.InvalidArgument("retry_seconds: expected a number of seconds, 0 or more")
        if not (isinstance(timeout_seconds, int | float) and 0 < timeout_seconds <= 86_400):
            raise errors.InvalidArgument("timeout_seconds: expected a number of seconds above 0, and at most a day")
        self._transport, self._retry_seconds = Transport(url, timeout_seconds), retry_seconds
        self._headers = {"Content-Type": "application/json", "User-Agent": f"turnkeep/{__version__}"}
        if api_key:
            if not (isinstance(api_key, str) and api_key.isascii() and api_key.strip().isprintable()):
                raise errors.InvalidArgument("api_key: a key is one or more printable ASCII characters")
            self._headers["Authorization"] = f"Bearer {api_key.strip()}"

    def call(
        self,
        account: str,
        user: str,
        method: str,
        path: str,
        fields: Mapping[str, Any] | None = None,
        *,
        repeatable: bool,
    ) -> Any:
        """The route's `result`. A request that is not `repeatable` is sent again only if it certainly did nothing."""
        target, body = path, None
        if method == "GET":
            target += _query(fields or {})
        elif fields or method == "POST":
            body = encode(fields)
        if len(target) > _MAX_TARGET_BYTES:
            raise errors.TooLarge(f"an id or a query is over the {_MAX_TARGET_BYTES:,} bytes that a URL holds")
        headers = self._headers | _identity(account, user)
        tracing.add_to_headers(headers)
        deadline, backoff = time.monotonic() + self._retry_seconds, 0.0
        while True:
            asked_pause = 0.0
            try:
                response = self._transport.send(method, target, headers, body, fresh=not repeatable)
                return self._result(response)
            except NotSent as failure:
                error: errors.TurnkeepError = errors.Unavailable(
                    f"cannot reach {self._transport.url}: {failure}; is `turnkeep serve` running there?"
                )
            except Unanswered as failure:
                kind = errors.Timeout if failure.timed_out else errors.Unavailable
                error = kind(f"{self._transport.url} did not answer: {failure}")
                if not repeatable:
                    raise kind(f"{error}. It may have been done, so look before you try again.") from None
                if not backoff and kind is errors.Unavailable:  # most likely an old connection, so always try once more
                    backoff = _FIRST_PAUSE_SECONDS
                    continue
            except (errors.Overloaded, errors.Unavailable) as refusal:
                # A full or failing disk is for the caller to hear of at once, as it would from a Runtime.
                safe = repeatable or isinstance(refusal, errors.Overloaded)
                if not safe or isinstance(refusal, errors.StorageError):
                    raise
                error, asked_pause = refusal, _seconds(response.retry_after)
            backoff = min(2 * backoff or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            # The host's own random numbers are left alone: it may have seeded them.
            pause = max(backoff / 2, asked_pause) + backoff * os.urandom(1)[0] / 512
            if time.monotonic() + pause > deadline:
                raise error from None
            time.sleep(pause)

    def close(self) -> None:
        self._transport.close()

    def _result(self, response: Response) -> Any:
        match _decoded(response.body):
            case {"status": "ok", "result": result} if response.status == 200:
                return result
            case {"error": {"message": str(message), "details": {"error_type": str(name), **details}}}:
                error = (_BY_NAME.get(name) or _BY_STATUS.get(response.status, errors.TurnkeepError))(message)
                error.details = {str(name): value for name, value in details.items()}
                raise error
        raise _BY_STATUS.get(response.status, errors.TurnkeepError)(
            f"{self._transport.url} answered with status {response.status}, and not as turnkeep does; check the url"
        )


def _decoded(body: bytes) -> Any:
    try:
        return decode(body)
    except (ValueError, RecursionError):
        return None


def _query(fields: Mapping[str, Any]) -> str:
    given = {name: str(v).lower() if isinstance(v, bool) else v for name, v in fields.items() if v is not None}
    return f"?{urlencode(given, errors='replace')}" if given else ""


@lru_cache(maxsize=256)
def _identity(account: str, user: str) -> dict[str, str]:
    """The default is left unsaid, so that a user's own key can fill it in."""
    names = {"X-Turnkeep-Account": account, "X-Turnkeep-User": user}
    return {header: quote(name, safe="") for header, name in names.items() if name != DEFAULT}


def _seconds(retry_after: str | None) -> float:
    return float(retry_after) if retry_after and retry_after.isascii() and retry_after.isdigit() else 0
