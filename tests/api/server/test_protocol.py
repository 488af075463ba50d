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
