"""Connections to one daemon, kept open between requests.

They are the standard library's, which takes a fraction of httpx's CPU for a request. It follows no redirect and
reads no proxy from the environment, so a key and a conversation go only to the address that was given.
"""

import http.client
import os
import ssl
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from turnkeep.core.errors import Closed, InvalidArgument

_MAX_IDLE = 32
_IDLE_SECONDS = 30  # a firewall forgets a quiet connection without a word
_CONNECT_SECONDS = 5


class Response(NamedTuple):
    status: int
    retry_after: str | None
    body: bytes


class NotSent(Exception):
    """The daemon cannot have seen the request."""


class Unanswered(Exception):
    """The daemon may or may not have carried the request out."""


class Connections:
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
        self._timeout_seconds = timeout_seconds
        # A deque needs no lock, and so a fork can leave none held.
        self._idle: deque[tuple[int, float, http.client.HTTPConnection]] = deque()
        self._closed = False

    def send(self, method: str, target: str, headers: dict[str, str], body: bytes | None, *, fresh: bool) -> Response:
        """`fresh` takes a new connection: on an old one, a daemon that has gone looks like one that did not answer."""
        if self._closed:
            raise Closed("this connection is closed")
        connection = (None if fresh else self._take()) or self._open()
        try:
            # A daemon that refuses a body says why and hangs up, without reading the rest.
            with suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
                connection.request(method, self._prefix + target, body, headers)
            reply = connection.getresponse()
            response = Response(reply.status, reply.getheader("Retry-After"), reply.read())
        except BaseException as error:
            connection.close()
            if not isinstance(error, OSError | http.client.HTTPException):
                raise
            self._drop_idle()  # they led to the same process
            raise Unanswered(_cause(error)) from error
        refused_early = body is not None and response.status in (401, 403, 413, 429, 503)
        if reply.will_close or refused_early or len(self._idle) >= _MAX_IDLE:
            connection.close()
        else:
            self._idle.append((os.getpid(), time.monotonic(), connection))
        if self._closed:
            self._drop_idle()
        return response

    def close(self) -> None:
        self._closed = True
        self._drop_idle()

    def _take(self) -> http.client.HTTPConnection | None:
        with suppress(IndexError):
            while True:
                pid, since, connection = self._idle.pop()
                if pid == os.getpid() and time.monotonic() - since < _IDLE_SECONDS:
                    return connection
                connection.close()  # after a fork this closes only the child's descriptor
        return None

    def _drop_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop()[2].close()

    def _open(self) -> http.client.HTTPConnection:
        timeout = min(_CONNECT_SECONDS, self._timeout_seconds)
        connection = (
            http.client.HTTPSConnection(self._host, self._port or 443, timeout=timeout, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(self._host, self._port or 80, timeout=timeout)
        )
        try:
            connection.connect()
        except ssl.SSLCertVerificationError as error:
            connection.close()
            raise InvalidArgument(
                f"url: the certificate of {self.url} is not trusted: {error.verify_message}; "
                "SSL_CERT_FILE can name an authority of your own"
            ) from None
        except OSError as error:
            connection.close()
            raise NotSent(_cause(error)) from error
        connection.sock.settimeout(self._timeout_seconds)
        return connection


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or f"{error!s:.100}" or type(error).__name__
