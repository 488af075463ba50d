import asyncio
import json
import re
import resource
import select
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from itertools import chain, repeat
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.daemon import Daemon, eventually, refusal, result, session_path
from support.probes import Probe
from turnkeep import InvalidArgument, Overloaded, Runtime
from turnkeep.core.keys import UserKey
from turnkeep.server import limits, shares

MIB = 2**20
TOO_LARGE, INVALID = (413, "RESOURCE_EXHAUSTED"), (400, "INVALID_ARGUMENT")
ADA, BOB = UserKey("default", "ada"), UserKey("default", "bob")
HELLO = {"role": "user", "content": "hello"}

texts = st.text('"\\[]{},a', max_size=6)
values = st.recursive(texts, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3))


def depth(value):
    if isinstance(value, str):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


@given(values, st.integers(1, 9))
def test_nesting_is_measured_exactly_wherever_the_chunks_end(value, size):
    def feed(levels):
        text, shape = (b"[" * levels + json.dumps(value).encode() + b"]" * levels), limits.JsonMeter()
        for start in range(0, len(text), size):
            shape.feed(text[start : start + size])

    feed(limits.MAX_BODY_DEPTH - depth(value))
    with pytest.raises(InvalidArgument):
        feed(limits.MAX_BODY_DEPTH - depth(value) + 1)


def begin(daemon, path, length, body=b""):
    """A request of which only `body` has been sent."""
    connection = HTTPConnection("127.0.0.1", daemon.port, timeout=60)
    connection.request("POST", path, body, {"Content-Length": length})
    return closing(connection)


def test_a_body_that_says_it_is_too_large_is_refused_before_it_is_sent(daemon, path):
    with begin(daemon, f"{path}/messages", limits.MAX_BODY_BYTES + 1) as connection:
        assert connection.getresponse().status == 413


@pytest.mark.skipif(sys.platform != "linux", reason="sets a limit on another process")
def test_hostile_bodies_are_refused_under_a_cap_on_memory(data, path):
    with Daemon(data) as daemon:
        http, pid = daemon.http, daemon.process.pid
        for _ in range(2):  # the second count loads the whole vocabulary, which must not come out of the allowance
            result(http.post(f"{path}/messages", json=HELLO))
        used = int(re.search(r"VmData:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
        resource.prlimit(pid, resource.RLIMIT_DATA, (used + 100 * MIB,) * 2)
        for target, start, piece, mebibytes, expected in (
            (f"{path}/messages", b'{"role":"user","content":"', b"x", 200, TOO_LARGE),
            (f"{path}/messages", b"", b"[", 60, INVALID),
            (f"{path}/messages/batch", b'{"messages":[', b"{}, ", 60, TOO_LARGE),
            ("/mcp", b"", b'{"":', 60, INVALID),
            ("/api/v1/search/find", b"", b"[", 60, INVALID),
        ):
            body = chain([start], repeat(piece * (MIB // len(piece)), mebibytes))
            assert refusal(http.post(target, content=body)) == expected
        assert result(http.post(f"{path}/messages", json=HELLO))["message_count"] == 3


def test_what_the_engine_takes_is_within_the_limits(http, path):
    nested = json.loads("[" * 99 + "]" * 99)
    assert result(http.post(f"{path}/messages/batch", json={"messages": [HELLO | {"deep": nested}]}))["added"] == 1
    assert result(http.post(f"{path}/messages/batch", json={"messages": [HELLO] * 10_000}))["added"] == 10_000
    assert refusal(http.post(f"{path}/messages/batch", json={"messages": [HELLO] * 10_001})) == TOO_LARGE


def test_a_body_cut_short_stores_nothing(daemon, http, path):
    whole = json.dumps(HELLO).encode()
    with begin(daemon, f"{path}/messages", len(whole) + 1, whole):
        seen = daemon.log().count('"route": "append_message", "status": 400')
    eventually(lambda: daemon.log().count('"route": "append_message", "status": 400') > seen)
    assert http.get(path).status_code == 404


def test_each_user_has_a_share_of_requests_and_of_large_uploads():
    async def admit(intake, user, body):
        async def receive():
            return {"type": "http.request", "body": body}

        return await intake.admit(user, {b"content-length": b"%d" % len(body)}, receive)

    async def run():
        intake, large = limits.Intake(), bytes(limits.MAX_BODY_BYTES)
        for _ in range(2):
            await admit(intake, ADA, large)
        with pytest.raises(Overloaded):
            await admit(intake, ADA, bytes(MIB))
        intake.release(BOB, await admit(intake, BOB, large))
        await admit(intake, ADA, b"{}")
        intake.release(ADA, large)
        await admit(intake, ADA, bytes(MIB))
        while intake.requests.held < 1024:
            await admit(intake, ADA, b"")
        with pytest.raises(Overloaded):
            await admit(intake, ADA, b"")
        await admit(intake, BOB, b"")

    asyncio.run(run())


@contextmanager
def stuck(data, session_id):
    """Holds the session's lock, as another process may."""
    held, done = threading.Event(), threading.Event()
    with Runtime(data, summarise=False) as runtime, ThreadPoolExecutor(1) as pool:
        pool.submit(runtime.backend.ask, runtime.session(session_id).key, Probe(lambda _: (held.set(), done.wait())))
        assert held.wait(60)
        try:
            yield
        finally:
            done.set()


def test_a_stuck_session_sheds_load_and_holds_up_no_other(daemon, http, path, session_id):
    body, room = json.dumps(HELLO).encode(), shares.MAX_SESSION_REQUESTS
    result(http.post(f"{path}/messages", json=HELLO))
    with ExitStack() as stack:
        with stuck(daemon.data, session_id):
            waiting = [stack.enter_context(begin(daemon, f"{path}/messages", len(body), body)) for _ in range(room + 1)]
            [answered], _, _ = select.select([connection.sock for connection in waiting], [], [], 60)
            waiting.remove(shed := next(connection for connection in waiting if connection.sock is answered))
            response = shed.getresponse()
            assert (response.status, response.getheader("Retry-After")) == (429, "1")
            assert result(http.post(f"{session_path(session_id + '-other')}/messages", json=HELLO))["added"] == 1
            assert f"turnkeep_requests_in_progress {room}.0" in http.get("/metrics").text
        assert {connection.getresponse().status for connection in waiting} == {200}
    assert result(http.get(path))["message_count"] == 1 + room


@pytest.mark.parametrize("chunks", [[], [b'{"role":']], ids=["before its first byte", "inside"])
def test_a_body_that_stalls_is_refused(monkeypatch, chunks):
    async def receive():
        return unsent.pop() if unsent else await asyncio.Future()

    monkeypatch.setattr(limits, "_STALL_SECONDS", 0.01)
    intake, unsent = limits.Intake(), [{"type": "http.request", "body": chunk, "more_body": True} for chunk in chunks]
    with pytest.raises(InvalidArgument, match="stopped before its end"):
        asyncio.run(asyncio.wait_for(intake.admit(ADA, {b"content-length": b"50"}, receive), 10))
    assert (intake.requests.held, intake.body_bytes.held) == (0, 0)


def test_a_body_that_trickles_in_is_refused_in_the_end(monkeypatch):
    async def receive():
        await asyncio.sleep(0.001)
        return {"type": "http.request", "body": b" ", "more_body": True}

    monkeypatch.setattr(limits, "TRANSFER_SECONDS", 0.05)
    intake = limits.Intake()
    with pytest.raises(InvalidArgument, match="too slowly"):
        asyncio.run(asyncio.wait_for(intake.admit(ADA, {b"content-length": b"1000000"}, receive), 10))
    assert (intake.requests.held, intake.body_bytes.held) == (0, 0)
