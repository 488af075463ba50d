"""uvicorn's quick HTTP parser, with two faults mended.

It buffers headers without end. And it drops the body of a request that offers an upgrade, as Java's client and
`curl --http2` do: a commit would lose what it asks to keep.
"""

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from turnkeep.core.errors import InvalidArgument
from turnkeep.server.envelope import JSON, failure

MAX_HEAD_BYTES = 64 * 2**10

_REFUSAL = failure(InvalidArgument("this is not HTTP/1.1, or its URL and headers are over 64 KiB")).body


class Protocol(HttpToolsProtocol):
    _head_bytes = 0  # received since the parser last handed anything on

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._head_bytes += len(data)
        try:
            self._parse(data)
        except HttpParserError:
            self._refuse()
        else:
            if self._head_bytes > MAX_HEAD_BYTES:
                self._refuse()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _parse(self, data: bytes) -> None:
        """An offer to upgrade is declined by reading the request again without it."""
        while True:
            try:
                return self.parser.feed_data(data)
            except HttpParserUpgrade as offer:
                lines = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
                if len(lines) == len(self.headers):  # CONNECT
                    return self._refuse()
                start = b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)
                data = b"\r\n".join([start, *lines, b"", data[offer.args[0] :]])
                self.parser = HttpRequestParser(self)

    def _refuse(self) -> None:
        head = b"HTTP/1.1 400 Bad Request\r\ncontent-type: %b\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
        self.transport.write(head % (JSON, len(_REFUSAL)) + _REFUSAL)
        self.transport.close()
