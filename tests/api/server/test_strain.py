"""One user, or somebody with no key, cannot take the daemon away from the others."""

import json
import resource
import socket
import subprocess
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from unittest.mock import Mock

import pytest

from support.daemon import Daemon, eventually, refusal, result
from turnkeep import Runtime
from turnkeep.server.connections import HEAD_SECONDS, TRANSFER_SECONDS, Connection, Connections

HELLO = {"role": "user", "content": "hello"}
SESSIONS = [f"stuck-{number}" for number in range(5)]


def through_rest(id):
    return "GET", f"/api/v1/sessions/{id}/context", None


def through_the_inspector(id):
    return "GET", f"/inspector/api/timeline?session_id={id}", None


def through_mcp(id):
    call = {"name": "context", "arguments": {"session_id": id}}
    return "POST", "/mcp", json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call})


@pytest.mark.parametrize("read", [through_rest, through_the_inspector, through_mcp])
def test_a_user_whose_sessions_are_stuck_holds_up_no_other(daemon, read):
    headers = {"X-Turnkeep-User": "ada", "Content-Type": "application/json", "Accept": "application/json"}
    with Runtime(daemon.data, summarise=False) as runtime, ExitStack() as connections:
        waiting = []
        with ExitStack() as locks:
            for id in SESSIONS:
                session = runtime.session(id, user="ada")
                session.info()
                held = runtime.engine.store.session(session.key)
                held.begin()
                locks.callback(held.forget)
            for number in range(300):
                connection = connections.enter_context(closing(HTTPConnection("127.0.0.1", daemon.port, timeout=60)))
                connection.request(*read(SESSIONS[number % len(SESSIONS)]), headers)
                waiting.append(connection)
            eventually(lambda: "turnkeep_requests_in_progress 300.0" in daemon.http.get("/metrics").text)
            result(daemon.http.post("/api/v1/sessions/s/messages", json=HELLO, headers={"X-Turnkeep-User": "bob"}))
            assert "turnkeep_requests_in_progress 300.0" in daemon.http.get("/metrics").text
        assert {connection.getresponse().status for connection in waiting} == {200}


def test_silent_connections_leave_the_store_its_descriptors(data, monkeypatch):
    start = subprocess.Popen

    def with_few_descriptors(command, **options):
        return start(command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)), **options)

    monkeypatch.setattr(subprocess, "Popen", with_few_descriptors)
    with Daemon(data, env={"TURNKEEP_API_KEY": "root"}) as daemon, ExitStack() as stack:
        silent = []
        for number in range(400):
            silent.append(stack.enter_context(socket.create_connection(("127.0.0.1", daemon.port), timeout=60)))
            if number % 2:
                silent[-1].sendall(b"GET /health HTTP/1.1\r\nHo")
        for number in range(20):
            result(daemon.http.post(f"/api/v1/sessions/{number}/messages", json=HELLO, headers={"X-API-Key": "root"}))
        for connection in silent:  # the oldest made room, and the rest meet their deadline
            with suppress(ConnectionResetError):
                assert connection.recv(1) == b""


def connection_from(port):
    return Connection(Mock(get_extra_info=lambda name: ("127.0.0.1", port)))


def test_room_is_made_by_closing_strangers_then_the_idle_and_never_the_busy():
    connections = Connections(limit=3)
    busy, idle, stranger, *later = map(connection_from, range(6))
    for connection in (busy, idle, stranger):
        connections.add(connection)
    for connection in (busy, idle):
        connections.begin_serving(connection.peer)
    connections.end_serving(idle.peer)
    for newcomer, closed in zip(later, (stranger, idle, later[2]), strict=True):
        assert not closed.transport.abort.called
        connections.add(newcomer)
        connections.begin_serving(newcomer.peer)
        assert closed.transport.abort.called
    assert not busy.transport.abort.called


@pytest.mark.parametrize(
    ("steps", "seconds"),
    [
        ((), HEAD_SECONDS),
        (("head_began", "head_ended"), TRANSFER_SECONDS + HEAD_SECONDS),
        (("head_began", "head_ended", "request_ended"), TRANSFER_SECONDS + HEAD_SECONDS),
        (("head_began", "head_ended", "request_ended", "head_began"), HEAD_SECONDS),
        (("head_began", "head_ended", "request_ended", "stopped_reading"), TRANSFER_SECONDS),
    ],
)
def test_a_connection_that_keeps_the_daemon_waiting_is_closed_at_its_deadline(steps, seconds):
    connections, connection, before = Connections(), connection_from(1), time.monotonic() - 1
    connections.add(connection)
    for step in steps:
        getattr(connection, step)()
    connections.close_overdue(before + seconds - 1)
    assert len(connections) == 1
    connections.close_overdue(time.monotonic() + seconds + 1)
    assert connection.transport.abort.called and len(connections) == 0


def test_a_connection_is_not_closed_however_long_its_answer_takes():
    connections, connection = Connections(), connection_from(1)
    connections.add(connection)
    connection.request_ended()
    connections.begin_serving(connection.peer)
    connection.send_by = time.monotonic() - 3600
    connections.close_overdue(time.monotonic())
    connections.end_serving(connection.peer)
    connections.close_overdue(time.monotonic() + TRANSFER_SECONDS)
    assert not connection.transport.abort.called
    connections.close_overdue(time.monotonic() + 3600)
    assert connection.transport.abort.called


@pytest.mark.parametrize("header", ["X-OpenViking-User", "X-OpenViking-Account"])
def test_an_empty_name_is_refused(http, header):
    assert refusal(http.get("/api/v1/sessions", headers={header: ""})) == (400, "INVALID_ARGUMENT")


def test_the_keys_file_can_change_without_a_restart(data, tmp_path):
    keys = tmp_path / "keys.json"

    def status(key):
        return daemon.http.get("/api/v1/sessions", headers={"X-API-Key": key}).status_code

    keys.write_text(json.dumps({"keys": [{"key": "first", "user": "ada"}]}))
    with Daemon(data, "--keys-file", str(keys)) as daemon:
        keys.write_text(json.dumps({"keys": [{"key": "key-two", "user": "ada"}]}))
        eventually(lambda: status("key-two") == 200)
        assert status("first") == 401
        keys.write_text('{"keys": [{"key": "thi')
        eventually(lambda: "the keys stay as they were" in daemon.log())
        assert status("key-two") == 200
        keys.write_text('{"keys": []}')
        eventually(lambda: status("key-two") == 401)
        assert daemon.http.get("/api/v1/sessions").status_code == 401
    assert "key-two" not in daemon.log()
