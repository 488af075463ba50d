import json
import socket
from contextlib import closing
from http.client import HTTPConnection, HTTPResponse

import pytest

from support.daemon import result
from turnkeep.server.protocol import MAX_HEAD_BYTES

OFFER = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}


@pytest.mark.parametrize("chunked", [False, True])
def test_a_request_that_offers_an_upgrade_keeps_its_body(daemon, http, path, chunked):
    batch = {"messages": [{"role": "user", "content": "x" * 200_000}] * 3}
    with closing(HTTPConnection("127.0.0.1", daemon.port, timeout=60)) as connection:
        for route, fields in (("messages/batch", batch), ("commit", {"keep_recent_count": 2})):
            body = json.dumps(fields).encode()
            connection.request("POST", f"{path}/{route}", [body] if chunked else body, OFFER)
            assert json.load(connection.getresponse())["status"] == "ok"
    assert result(http.get(path))["message_count"] == 2


@pytest.mark.parametrize(
    "sent",
    [
        b"GET /health HTTP/1.1\r\nX: ".ljust(MAX_HEAD_BYTES + 1, b"a"),
        (b"GET /health HTTP/1.1\r\n" + b"a: b\r\n" * MAX_HEAD_BYTES)[: MAX_HEAD_BYTES + 1],
        b"GET /".ljust(MAX_HEAD_BYTES + 1, b"a"),
        b"CONNECT /health HTTP/1.1\r\n\r\n",
        b"hello\r\n",
    ],
    ids=["long header", "many headers", "long URL", "CONNECT", "not HTTP"],
)
def test_endless_headers_and_what_is_not_http_get_the_envelope(daemon, sent):
    with socket.create_connection(("127.0.0.1", daemon.port), timeout=60) as connection:
        connection.sendall(sent)
        with HTTPResponse(connection) as response:
            response.begin()
            assert (response.status, json.load(response)["error"]["code"]) == (400, "INVALID_ARGUMENT")


@pytest.mark.parametrize("piece_bytes", [1, 7, 10_000])
def test_pipelined_requests_arrive_whole_however_they_are_split(daemon, http, path, piece_bytes):
    start = f"POST {path}/messages HTTP/1.1\r\nHost: localhost\r\n".encode()
    offer = b"Connection: Upgrade\r\nUpgrade: h2c\r\n"
    body = json.dumps({"role": "user", "content": "heron"}).encode()
    sized = b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    chunked = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\nTrailer: x\r\n\r\n" % (len(body), body)
    sent = start + offer + chunked + start + offer + sized + start + chunked + start + b"Connection: close\r\n" + sized
    with socket.create_connection(("127.0.0.1", daemon.port), timeout=60) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for at in range(0, len(sent), piece_bytes):
            connection.sendall(sent[at : at + piece_bytes])
        with connection.makefile("rb") as replies:
            assert replies.read().count(b"HTTP/1.1 200") == 4
    assert result(http.get(path))["message_count"] == 4
