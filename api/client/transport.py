"""One HTTP exchange with a daemon, through urllib3, and whether a failed one can have reached it.

urllib3's pool for one host reads no proxy from the environment, and it is told to follow no redirect. So a key and a
conversation go only to the address that was given.
"""

import queue
import ssl
import time
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import urllib3

from turnkeep.core import forks
from turnkeep.core.errors import Closed, InvalidArgument

_NO_RETRIES = urllib3.Retry(False, redirect=False, respect_retry_after_header=False)  # the Caller decides
_MAX_IDLE = 32
_IDLE_SECONDS = 30  # a firewall forgets a quiet connection without a word
_CONNECT_SECONDS = 5
_SMALL_BODY_BYTES = 8 * 2**10  # fits a socket's buffer, so sending it never waits


class Response(NamedTuple):
    status: int
    retry_after: str | None
    body: bytes


class NotSent(Exception):
    """The daemon cannot have seen the request."""


class Unanswered(Exception):
    """The daemon may or may not have carried the request out."""

    def __init__(self, cause: str, *, timed_out: bool) -> None:
        super().__init__(cause)
        self.timed_out = timed_out


class Transport:
    """Threads and forked processes may share one."""

    def __init__(self, url: str, timeout_seconds: float) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = (parts.hostname or "").encode("idna").decode(), parts.port
            usable = parts.scheme in ("http", "https") and self._host.isprintable() and " " not in self._host
        except (ValueError, AttributeError, TypeError):
            usable = False
        if not usable or not self._host or parts.username is not None or parts.query or parts.fragment:
            # It is not quoted, since it may hold a password.
            raise InvalidArgument("url: expected one such as http://127.0.0.1:1933, with no query, and no key in it")
        self._prefix = quote(parts.path.rstrip("/"), safe="/%", errors="replace")
        self.url = f"{parts.scheme}://{parts.netloc}{self._prefix}"
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        # urllib3 applies the limit for connecting to sending as well, and a large body may need longer.
        self._timeout = urllib3.Timeout(connect=min(_CONNECT_SECONDS, timeout_seconds), read=timeout_seconds)
        self._upload_timeout = urllib3.Timeout(connect=timeout_seconds, read=timeout_seconds)
        self._pool, self._used_at = self._new_pool(), time.monotonic()
        self._closed = False
        forks.in_child(self, Transport._abandon_pool)

    def send(self, method: str, target: str, headers: dict[str, str], body: bytes | None, *, fresh: bool) -> Response:
        """`fresh` takes a new connection: on an old one, a daemon that has gone looks like one that did not answer."""
        if self._closed:
            raise Closed("this connection is closed")
        pool = self._new_pool() if fresh else self._shared_pool()
        timeout = self._timeout
        if body and len(body) > _SMALL_BODY_BYTES:
            timeout = self._upload_timeout
        try:
            reply = pool.urlopen(
                method, self._prefix + target, body, headers, redirect=False, assert_same_host=False, timeout=timeout
            )
        except urllib3.exceptions.HTTPError as error:
            self._renew_pool()  # its other connections led to the same process
            raise self._failure(error) from error
        except KeyboardInterrupt:
            self._abandon_pool()
            raise
        finally:
            if fresh:
                pool.close()
        return Response(reply.status, reply.headers.get("Retry-After"), reply.data)

    def close(self) -> None:
        self._closed = True
        self._renew_pool()

    def _shared_pool(self) -> urllib3.HTTPConnectionPool:
        now = time.monotonic()
        if now - self._used_at > _IDLE_SECONDS:
            self._renew_pool()
        self._used_at = now
        return self._pool

    def _renew_pool(self) -> None:
        """The old pool closes its connections once the last request that uses it lets go of it."""
        self._pool = self._new_pool()

    def _abandon_pool(self) -> None:
        if self._pool.pool is not None:
            # The queue's lock may be held for good, after a fork or an interrupt.
            queue.LifoQueue.__init__(self._pool.pool)
        self._renew_pool()

    def _new_pool(self) -> urllib3.HTTPConnectionPool:
        if self._tls is None:
            return urllib3.HTTPConnectionPool(self._host, self._port or 80, maxsize=_MAX_IDLE, retries=_NO_RETRIES)
        return urllib3.HTTPSConnectionPool(
            self._host, self._port or 443, maxsize=_MAX_IDLE, retries=_NO_RETRIES, ssl_context=self._tls
        )

    def _failure(self, error: urllib3.exceptions.HTTPError) -> Exception:
        cause = _first_cause(error)
        if isinstance(cause, ssl.SSLCertVerificationError):
            return InvalidArgument(
                f"url: the certificate of {self.url} is not trusted: {cause.verify_message}; "
                "SSL_CERT_FILE can name an authority of your own"
            )
        words = getattr(cause, "strerror", None) or f"{cause!s:.100}" or type(cause).__name__
        if isinstance(error, urllib3.exceptions.ConnectTimeoutError):  # which every failure to connect is
            return NotSent(words)
        return Unanswered(words, timed_out=isinstance(cause, TimeoutError))


def _first_cause(error: Exception) -> BaseException:
    """The socket's own error, which urllib3 keeps as the cause or among the arguments."""
    for candidate in (error.__cause__, *error.args):
        if isinstance(candidate, OSError):
            return candidate
    return error
