"""The connection to the providers, and which headers cross it."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from turnkeep.gateway.protocols import UpstreamUnreachable
from turnkeep.server.identity import without_daemon_key

HeaderList = list[tuple[bytes, bytes]]

_CONNECT_SECONDS = 30
_SILENCE_SECONDS = 3600  # a model may think for long, and a client that tires of it hangs up
_KEEP_ALIVE_SECONDS = 30
_LONGEST_HEADER_BYTES = 64 * 2**10

# These describe one connection, or one encoding of the body.
_OF_ONE_HOP = frozenset(
    {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade", b"content-length"}
)
# These were meant for the daemon: a browser sends it the cookies of every other server on its host.
_NOT_SENT = _OF_ONE_HOP | {b"host", b"accept-encoding", b"expect", b"cookie", b"http2-settings"}
_NOT_SENT_PREFIXES = (b"x-turnkeep-", b"x-openviking-", b"proxy-")
# These would speak for the daemon's own origin.
_NOT_RELAYED = _OF_ONE_HOP | {b"content-encoding", b"date", b"set-cookie", b"alt-svc", b"strict-transport-security"}
_NOT_RELAYED_PREFIXES = (b"x-turnkeep-", b"access-control-", b"proxy-")


class Upstream:
    """Make it on the event loop. It keeps no cookies and follows no redirect, so users share nothing but sockets."""

    def __init__(self) -> None:
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("User-Agent", "Accept", "Content-Type"),
            max_field_size=_LONGEST_HEADER_BYTES,
        )
        self._proxies: dict[str, str | None] = {}  # by root. aiohttp's own look-up takes a thread for every request.

    @asynccontextmanager
    async def call(
        self, method: str, root: str, rest: str, headers: Iterable[tuple[bytes, bytes]], body: bytes
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving before the answer has been read closes the connection, which ends the call."""
        sent = [
            (name.decode("latin-1"), value.decode(errors="replace"))
            for name, value in without_daemon_key(headers)
            if name not in _NOT_SENT and not name.startswith(_NOT_SENT_PREFIXES)
        ]
        sent.append(("accept-encoding", "identity"))  # a compressor may hold a stream's events back
        url = URL(root + rest, encoded=True)
        try:
            async with self._client.request(
                method, url, headers=sent, data=body or None, allow_redirects=False, proxy=self._proxy_for(root)
            ) as answer:
                yield answer
        except (aiohttp.ClientError, TimeoutError) as error:  # its text may quote the request
            raise UpstreamUnreachable(f"the call to {root} failed with {type(error).__name__}") from None

    async def close(self) -> None:
        await self._client.close()

    def _proxy_for(self, root: str) -> str | None:
        if root not in self._proxies:
            parts = urlsplit(root)
            self._proxies[root] = None if proxy_bypass(parts.netloc) else getproxies().get(parts.scheme)
        return self._proxies[root]


def relayed_headers(answer: aiohttp.ClientResponse) -> HeaderList:
    headers = ((name.lower(), value) for name, value in answer.raw_headers)
    return [pair for pair in headers if pair[0] not in _NOT_RELAYED and not pair[0].startswith(_NOT_RELAYED_PREFIXES)]
