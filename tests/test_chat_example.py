"""examples/chat, as a real process in front of a loopback provider."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from support.fake_provider import FakeProvider, Reply

APP = Path(__file__).resolve().parents[1] / "examples/chat/app.py"


@contextmanager
def running(data, provider):
    command = [sys.executable, APP, "--model", "gpt-4o", "--token-budget", "4000", "--data", data, "--port", "0"]
    with subprocess.Popen(command, env=os.environ | provider.environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            with httpx.Client(base_url=process.stdout.readline().strip(), trust_env=False, timeout=60) as http:
                yield http
        finally:
            process.kill()


@pytest.fixture(scope="module")
def shared_provider():
    with FakeProvider(counts=True) as provider:
        yield provider


@pytest.fixture
def provider(shared_provider):
    shared_provider.forget()
    shared_provider.window = None
    shared_provider.script = lambda request: Reply(f"Reply {len(shared_provider.requests)}")
    return shared_provider


@pytest.fixture(scope="module")
def http(tmp_path_factory, shared_provider):
    with running(tmp_path_factory.mktemp("chat"), shared_provider) as http:
        yield http


def send(http, chat, text, after=None):
    response = http.post(f"/chats/{chat}", json={"text": text, "after": after}).raise_for_status()
    return [json.loads(line) for line in response.text.splitlines()]


def seen(http, chat):
    return [message["text"] for message in http.get(f"/chats/{chat}").json()["messages"]]


def sent(provider):
    return [message["content"] for message in provider.requests[-1].messages]


def test_the_model_gets_what_the_user_sees_through_edits_and_versions(http, provider):
    *pieces, first = send(http, "trip", "Plan a trip")
    assert [piece["text"] for piece in pieces] == ["Rep", "ly 1"]
    send(http, "trip", "To Oslo", first["id"])
    send(http, "trip", "To Oslo", first["id"])
    assert sent(provider) == ["Plan a trip", "Reply 1", "To Oslo"]
    assert seen(http, "trip") == [*sent(provider), "Reply 3"]
    [regenerated] = http.get("/chats/trip").json()["versions"]
    assert regenerated["preview"] == "Reply 2"

    send(http, "trip", "To Riga", first["id"])
    assert sent(provider) == ["Plan a trip", "Reply 1", "To Riga"]
    send(http, "trip", "Plan a party")
    assert sent(provider) == ["Plan a party"]
    assert http.get("/chats").json()[0] == {"id": "trip", "title": "Plan a party"}

    http.put(f"/chats/trip/version/{regenerated['id']}").raise_for_status()
    send(http, "trip", "Go on", http.get("/chats/trip").json()["messages"][-1]["id"])
    assert sent(provider) == ["Plan a trip", "Reply 1", "To Oslo", "Reply 2", "Go on"]
    assert not provider.rejected


def test_a_chat_that_is_deleted_in_mid_stream_stays_deleted(http, provider):
    started, deleted = threading.Event(), threading.Event()

    def pause(connection):
        started.set()
        deleted.wait(60)

    provider.script = lambda request: Reply("Too late", midway=pause)
    with ThreadPoolExecutor() as pool:
        events = pool.submit(send, http, "gone", "Hello")
        assert started.wait(60)
        http.delete("/chats/gone").raise_for_status()
        deleted.set()
        assert "dropped" in events.result()[-1]["error"]
    assert http.get("/chats/gone").status_code == 404


@pytest.mark.parametrize("reply", [Reply(status=401), Reply("Half", midway=lambda _: True)], ids=["refused", "broken"])
def test_a_failed_reply_is_reported_and_not_stored(http, provider, reply):
    provider.script = lambda request: reply
    assert send(http, "failing", "Hello")[-1]["error"]
    assert seen(http, "failing") == ["Hello"]


def test_a_request_that_is_too_long_is_sent_again_shorter(http, provider):
    provider.window = 1500
    after = None
    for number in range(12):
        after = send(http, "long", f"Part {number}. " + "The story goes on. " * 40, after)[-1]["id"]
    assert len(provider.rejected) == 1
    assert len(seen(http, "long")) == 24


def test_a_bad_request_makes_no_chat(http, provider):
    assert http.post("/chats/bad", json={"text": "", "after": None}).status_code == 400
    assert http.post("/chats/bad", json={"text": "Hello", "after": "unknown"}).status_code == 404
    assert http.post("/chats/bad", content='{"text": "Hello", "after": null}').status_code == 415
    assert http.get("/chats/bad").status_code == 404
    assert not provider.requests


def test_a_chat_goes_on_after_a_kill(tmp_path, provider):
    with running(tmp_path, provider) as http:
        assert "<form>" in http.get("/").text
        last = send(http, "kept", "Hello")[-1]["id"]
    with running(tmp_path, provider) as http:
        send(http, "kept", "Again", last)
    assert sent(provider) == ["Hello", "Reply 1", "Again"]
