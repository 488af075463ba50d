"""A filter between each socket and uvicorn, which passes on only requests that uvicorn's quick parser reads rightly.

That parser has two faults. It buffers headers without end. And it drops the body of a request that offers an upgrade,
as Java's client and `curl --http2` do: a commit would lose what it asks to keep. uvicorn's other stable parser, h11,
has neither fault, but takes much more CPU for a request.

The filter parses what arrives, holds a request's head back until it is whole, and writes it out again with no offer to
upgrade. Bodies pass on as they come, and replies do not pass through it. It speaks to uvicorn only as the event loop
would, through `asyncio.Protocol`. Since it sees where each request begins and ends, it also keeps the connection's
deadlines.
"""

import asyncio
from typing import Any, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, parse_url
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from turnkeep.core.errors import InvalidArgument
from turnkeep.server.connections import Connection, Connections
from turnkeep.server.envelope import JSON, failure

MAX_HEAD_BYTES = 64 * 2**10

_REFUSAL = failure(InvalidArgument("this is not HTTP/1.1, or its URL and headers are over 64 KiB")).body
_REFUSAL_HEAD = b"HTTP/1.1 400 Bad Request\r\ncontent-type: %b\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"


class RequestFilter(asyncio.Protocol):
    """One connection. uvicorn makes it, through its `http` option, with the arguments for its own protocol."""

    def __init__(self, connections: Connections, **arguments: Any) -> None:
        self._connections = connections
        self._uvicorn = AutoHTTPProtocol(**arguments)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connection = Connection(self._transport)
        self._requests = _Rewriter(self._connection)
        self._uvicorn.connection_made(transport)
        self._connections.add(self._connection)

    def data_received(self, data: bytes) -> None:
        try:
            rewritten = self._requests.rewrite(data)
        except HttpParserError:
            self._transport.write(_REFUSAL_HEAD % (JSON, len(_REFUSAL)) + _REFUSAL)
            self._transport.close()
            return
        if rewritten:
            self._uvicorn.data_received(rewritten)

    def eof_received(self) -> bool | None:
        return self._uvicorn.eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.remove(self._connection)
        self._uvicorn.connection_lost(error)

    def pause_writing(self) -> None:
        self._connection.stopped_reading()
        self._uvicorn.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resumed_reading()
        self._uvicorn.resume_writing()


class _Rewriter:
    """Turns the bytes of one connection into the same requests with no offer to upgrade. httptools calls `on_*`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._parser = self._new_parser()
        self._output: list[bytes] = []
        self._held_bytes = 0  # received since anything was last passed on
        self._url = b""
        self._header_lines: list[bytes] = []
        self._is_chunked = False

    def rewrite(self, data: bytes) -> bytes:
        """What can be passed on now. Raises HttpParserError for what is not HTTP, or is too long."""
        self._held_bytes += len(data)
        while data:
            try:
                self._parser.feed_data(data)
                data = b""
            except HttpParserUpgrade as offer:
                # The parser has stopped where the body starts. A new one reads the request again, without the offer.
                if self._parser.get_method() == b"CONNECT":
                    raise HttpParserError("a tunnel was asked for") from None
                data = self._head() + data[offer.args[0] :]
                self._parser = self._new_parser()
        if self._held_bytes > MAX_HEAD_BYTES:
            raise HttpParserError("the head has no end")
        rewritten = b"".join(self._output)
        self._output.clear()
        return rewritten

    def on_message_begin(self) -> None:
        self._connection.head_began()
        self._url, self._header_lines, self._is_chunked = b"", [], False

    def on_url(self, piece: bytes) -> None:
        self._url += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"transfer-encoding" and value.strip():
            self._is_chunked = True  # the parser refuses a request whose last coding is any other
        if name != b"upgrade":
            self._header_lines.append(b"%b: %b\r\n" % (name, value))

    def on_headers_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        head = self._head()
        if len(head) > MAX_HEAD_BYTES or not parse_url(self._url).path.isascii():
            raise HttpParserError("the head is too long, or its path is not ASCII")
        self._connection.head_ended()
        self._pass_on(head)

    def on_body(self, piece: bytes) -> None:
        if self._is_chunked and piece:
            piece = b"%x\r\n%b\r\n" % (len(piece), piece)
        self._pass_on(piece)

    def on_message_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        self._connection.request_ended()
        if self._is_chunked:
            self._pass_on(b"0\r\n\r\n")

    def _pass_on(self, data: bytes) -> None:
        self._output.append(data)
        self._held_bytes = 0

    def _head(self) -> bytes:
        version = self._parser.get_http_version().encode()
        start = b"%b %b HTTP/%b\r\n" % (self._parser.get_method(), self._url, version)
        return b"".join([start, *self._header_lines, b"\r\n"])

    def _new_parser(self) -> HttpRequestParser:
        parser = HttpRequestParser(self)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # what follows a last request is ignored
        return parser
