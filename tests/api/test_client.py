"""What only the HTTP client has: keys, retries and connections."""

import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import turnkeep
from support.daemon import Daemon
from turnkeep import connect

KEYS = [
    {"key": "key-one", "user": "one", "account": "shop"},
    {"key": "key-two", "user": "two", "account": "shop"},
    {"key": "key-admin", "user": "admin", "account": "shop", "role": "admin"},
]


def user(text):
    return {"role": "user", "content": text}


def refusal(status, error_type):
    return status, json.dumps({"error": {"message": "no", "details": {"error_type": error_type}}}).encode(), {}


class Relay(BaseHTTPRequestHandler):
    """Stands before the daemon. Each entry of `script` spoils one request: "lose" its reply, "stall", or answer."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.seen.append((self.path, self.client_address[1]))
        act = server.script.pop(0) if server.script else None
        if act == "stall":
            server.ending.wait(60)
        elif not isinstance(act, tuple):
            reply = server.daemon.http.request(self.command, self.path.removeprefix("/prefix"), content=body)
            act = act or (reply.status_code, reply.content, {})
        if isinstance(act, str):
            self.close_connection = True
            return
        self.send_response(act[0])
        for name, value in (act[2] | {"Content-Length": len(act[1])}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(act[1])

    do_GET = do_DELETE = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon")) as daemon:
        yield daemon


@contextmanager
def relaying(daemon, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon, server.script, server.seen, server.ending = daemon, [], [], threading.Event()
        server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/prefix/"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.ending.set()
        server.shutdown()


@pytest.fixture
def relay(daemon):
    with relaying(daemon) as server:
        yield server


@pytest.fixture
def session(relay):
    with connect(relay.url) as store:
        yield store.session()


@pytest.fixture
def nowhere():
    """A port of this test's own, on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def pauses(monkeypatch):
    """The client's sleeps, which pass at once."""

    class Clock(list):
        sleep = list.append

        def monotonic(self):
            return sum(self)

    monkeypatch.setattr("turnkeep.client.caller.time", clock := Clock())
    return clock


def test_an_append_whose_reply_is_lost_is_stored_once(relay, session):
    relay.script = ["lose", "lose"]
    assert session.append([user("same"), user("same")]).added == 2
    assert len(relay.seen) == 3
    assert list(session.history()) == [user("same")] * 2


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_appends_go_on_across_a_restart(data, end):
    flowing, back = threading.Event(), threading.Event()

    def write(session):
        count = 0
        while count < 20 or not back.is_set():
            session.append(user(str(count)))
            if (count := count + 1) == 10:
                flowing.set()
        return count

    with Daemon(data) as daemon, connect(daemon.url) as store, ThreadPoolExecutor(3) as pool:
        writers = {name: pool.submit(write, store.session(name)) for name in "abc"}
        try:
            assert flowing.wait(60)
            getattr(daemon, end)()
            daemon.start()
        finally:
            back.set()
        for name, writer in writers.items():
            expected = [user(str(number)) for number in range(writer.result())]
            assert list(store.session(name).history()) == expected
        assert store.session("a").commit().archived


@pytest.mark.parametrize(
    "operation",
    [
        lambda session: session.commit(),
        lambda session: session.commit(commit_message_count=1),
        lambda session: session.commit(reset_context=True),
        lambda session: session.rewind(None),
        lambda session: session.fork(),
        lambda session: session.delete(),
    ],
)
@pytest.mark.parametrize("fault", ["lose", (503, b"", {})])
def test_what_could_harm_later_messages_is_not_repeated(relay, session, operation, fault):
    session.append([user("a"), user("b")])
    relay.script, relay.seen = [fault], []
    with pytest.raises(turnkeep.Unavailable):
        operation(session)
    assert len(relay.seen) == 1


def test_a_commit_to_a_named_message_is_repeated(relay, session):
    ids = session.append([user("a"), user("b")]).message_ids
    relay.script = ["lose"]
    assert session.commit(up_to_message_id=ids[0]).reason == "already_archived"
    assert [archive.last_seq for archive in session.archives()] == [1]


def test_overload_is_waited_out_for_as_long_as_the_daemon_asks(relay, session, pauses):
    session.append(user("a"))
    relay.script = [(*refusal(429, "Overloaded")[:2], {"Retry-After": "7"})]
    assert session.commit().archived
    assert len(pauses) == 1 and 7 <= pauses[0] < 8
    relay.script = [(429, b"slow down", {"Retry-After": "3600"})]
    with pytest.raises(turnkeep.Overloaded):
        session.info()
    assert len(pauses) == 1


def test_retries_back_off_and_end_in_time_with_the_ids_to_go_on_with(nowhere, pauses):
    with pytest.raises(turnkeep.Unavailable, match="cannot reach") as caught:
        connect(nowhere, retry_seconds=10).session("s").append([user("a"), user("b")], ids=["mine", None])
    assert 9 <= sum(pauses) <= 10
    assert pauses[0] < 0.05 and pauses[-1] >= 0.5
    assert caught.value.details["ids"][0] == "mine" and len(caught.value.details["ids"]) == 2


def test_a_stopping_daemon_is_waited_for_but_a_full_disk_is_reported(relay, session):
    relay.script = [refusal(503, "Closed"), (502, b"<html>", {}), None, refusal(507, "DiskFull")]
    session.append(user("a"))
    with pytest.raises(turnkeep.DiskFull):
        session.append(user("b"))
    assert list(session.history()) == [user("a")]


def test_silence_is_a_timeout(relay):
    relay.script = ["stall"]
    with pytest.raises(turnkeep.Timeout):
        connect(relay.url, retry_seconds=0, timeout_seconds=0.05).sessions()


@pytest.mark.parametrize("status", [200, 307, 404])
def test_another_kind_of_server_is_named_and_no_redirect_is_followed(relay, session, status):
    relay.script = [(status, b"<html>", {"Location": relay.url})]
    with pytest.raises(turnkeep.TurnkeepError, match="not as turnkeep does") as caught:
        session.info()
    assert (len(relay.seen), isinstance(caught.value, turnkeep.NotFound)) == (1, False)


def test_a_connection_is_kept_and_no_proxy_is_used(relay, nowhere, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, nowhere)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with connect(relay.url, retry_seconds=0) as store:
        store.sessions(), store.sessions()
    assert len(relay.seen) == 2 and relay.seen[0] == relay.seen[1]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_checks_the_certificate(daemon, tmp_path, monkeypatch):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=relay -addext"
    subprocess.run([*make.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with relaying(daemon, tls) as relay:
        with pytest.raises(turnkeep.InvalidArgument, match="not trusted"):
            connect(relay.url).sessions()
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        with connect(relay.url) as store:
            assert store.session().append(user("a")).added == len(relay.seen) == 1


def test_forked_children_take_connections_and_ids_of_their_own(daemon):
    script = """if True:
        import os, sys, turnkeep
        session = turnkeep.connect(sys.argv[1]).session("forked")
        session.append({"role": "user", "content": "first"})
        child = os.fork()
        for number in range(100):
            id = f"{os.getpid()}-{number}"
            assert session.append([{"role": "user", "content": "same"}] * 2, ids=[id, None]).message_ids[0] == id
        sys.exit(child and os.wait()[1])
    """
    subprocess.run([sys.executable, "-c", script, daemon.url], check=True, timeout=60, cwd=os.sep)
    with connect(daemon.url) as store:
        assert store.session("forked").info().total_message_count == 401


def test_a_batch_past_the_limits_is_refused_whole(daemon):
    with connect(daemon.url) as store:
        session = store.session()
        with pytest.raises(turnkeep.TooLarge, match="10,000"):
            session.append([user("a")] * 10_001)
        with pytest.raises(turnkeep.TooLarge, match="64 MiB"):
            session.append([user("a" * 2**20)] * 70)
        with pytest.raises(turnkeep.TooLarge, match="URL"):
            session.page(after="字" * 10_000)
        assert list(session.history()) == []


def test_a_key_says_who_calls(data, tmp_path, monkeypatch):
    (keys := tmp_path / "keys.json").write_text(json.dumps({"keys": KEYS}))
    with Daemon(data, env={"TURNKEEP_KEYS_FILE": keys}) as daemon:
        one, two = connect(daemon.url, "key-one"), connect(daemon.url, "key-two", user="two", account="shop")
        one.session("s").append(user("mine"))
        assert (one.session("s").info().user.user_id, two.sessions()) == ("one", [])
        for forbidden in (lambda: two.sessions(user="one"), lambda: two.erase_user("one")):
            with pytest.raises(turnkeep.PermissionDenied):
                forbidden()
        for key in (None, "wrong"):
            with pytest.raises(turnkeep.Unauthenticated):
                connect(daemon.url, key).session("s").append(user("a" * 2**23))
        monkeypatch.setenv("TURNKEEP_API_KEY", "key-admin\n")
        connect(daemon.url).erase_user("one", account="shop")
        assert one.sessions() == []


@pytest.mark.parametrize(
    "arguments",
    [
        *({"url": url} for url in ("127.0.0.1:1933", "", "ftp://localhost", "http://localhost:x", "http://a b", None)),
        {"url": "http://me:secret@localhost"},
        {"api_key": "secret\r\nX: y"},
        {"retry_seconds": float("inf")},
        {"timeout_seconds": 0},
    ],
)
def test_bad_settings_are_refused_without_quoting_a_secret(arguments):
    with pytest.raises(turnkeep.InvalidArgument, match=next(iter(arguments))) as caught:
        connect(**arguments)
    assert "secret" not in str(caught.value)
