"""What crosses the gateway in each direction, and what happens when one end, the daemon or the store fails."""

import json
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psycopg
import pytest

from support.daemon import Daemon
from support.fake_provider import Reply
from support.gateway import PATHS, PROVIDER_KEY, Agent, file_text, gateway, user
from support.postgres import Cluster

LAST_EVENTS = {"openai": "[DONE]", "responses": "response.completed", "anthropic": "message_stop"}
HELLO = [user("Hello")]
DEEP = b"[" * 200 + b"]" * 200


def streaming(agent, messages=HELLO):
    body = agent.body(messages) | {"stream": True}
    return agent.daemon.http.stream("POST", PATHS[agent.format], json=body, headers=agent.headers)


def own_error(response, format):
    """Its message, if it is in the protocol's shape."""
    body = response.json()
    assert body.keys() == ({"type", "error"} if format == "anthropic" else {"error"})
    assert body["error"]["type"].endswith(("_error", "_too_large"))
    return body["error"]["message"]


def test_chunks_come_as_they_are_sent_and_the_reply_is_stored_before_the_last(daemon, provider, format):
    has_first = threading.Event()
    provider.script = lambda request: Reply("Hello there.", midway=lambda _: not has_first.wait(30))
    agent = Agent(daemon, format)
    with streaming(agent) as response:
        agent.session_ids.append(response.headers["x-turnkeep-session"])
        for line in response.iter_lines():
            has_first.set()
            if line.startswith("data:") and LAST_EVENTS[format] in line:
                info = agent.get()
    assert info["total_message_count"] == 2
    assert info["usage"]["input_tokens"] == provider.requests[0].tokens
    assert "Hello there." in json.dumps(agent.history())


def test_a_stream_is_relayed_byte_for_byte(daemon, provider, format):
    agent = Agent(daemon, format)
    with streaming(agent) as response:
        relayed = response.read()
    provider.requests.clear()
    direct = httpx.post(provider.root + PATHS[format], json=agent.body(HELLO) | {"stream": True}, trust_env=False)
    assert relayed == direct.content


def test_a_client_that_hangs_up_ends_the_call(daemon, provider, format):
    has_closed = threading.Event()

    def midway(connection):
        connection.settimeout(30)
        if connection.recv(1) == b"":
            has_closed.set()
        return True

    provider.script = lambda request: Reply("Never finished.", midway=midway)
    agent = Agent(daemon, format)
    with streaming(agent) as response:
        agent.session_ids.append(response.headers["x-turnkeep-session"])
        next(response.iter_raw())
    assert has_closed.wait(30)
    assert agent.history() == HELLO


def test_a_stream_that_the_provider_breaks_off_is_broken_off_and_can_be_retried(daemon, provider, format):
    provider.script = lambda request: Reply("Never finished.", midway=lambda _: True)
    agent = Agent(daemon, format)
    with streaming(agent) as response, pytest.raises(httpx.RemoteProtocolError):
        response.read()
    provider.script = lambda request: Reply("Finished.")
    agent.say("Hello")
    assert agent.sessions() == [response.headers["x-turnkeep-session"]]
    assert agent.history() == agent.messages


def test_a_daemon_killed_in_mid_stream_has_the_query_and_no_half_reply(tmp_path):
    with gateway(tmp_path) as (daemon, provider):
        agent = Agent(daemon, "anthropic")
        agent.say("Hello")
        is_killed = threading.Event()
        provider.script = lambda request: Reply("Never finished.", midway=lambda _: is_killed.wait(30))
        with streaming(agent, [*agent.messages, user("Go on")]) as response:
            chunks = response.iter_raw()
            next(chunks)
            daemon.kill()
            is_killed.set()
        daemon.start()
        assert agent.history() == [*agent.messages, user("Go on")]

        provider.script = lambda request: Reply("Finished.")
        agent.say("Go on")
        assert len(agent.sessions()) == 1
        assert agent.history() == agent.messages


@pytest.mark.parametrize("status", [401, 429, 500, 529])
def test_a_failure_passes_through_and_stores_no_reply(daemon, provider, format, status):
    headers = {"retry-after": "7", "anthropic-ratelimit-requests-remaining": "0", "x-ratelimit-reset-tokens": "6s"}
    provider.script = lambda request: Reply(status=status, headers=headers)
    agent = Agent(daemon, format)
    for _ in range(2):
        response = agent.post(HELLO)
    assert (response.status_code, response.json()["error"]["message"]) == (status, "try again")
    assert headers.items() <= dict(response.headers).items()
    assert len(provider.requests) == 2
    [session_id] = agent.session_ids = agent.sessions()
    assert response.headers["x-turnkeep-session"] == session_id
    assert agent.history() == HELLO


def test_the_providers_headers_pass_and_its_key_is_kept_nowhere(daemon, provider):
    headers = {"x-api-key": PROVIDER_KEY, "anthropic-beta": "a,b", "anthropic-version": "2023-06-01"}
    agent = Agent(daemon, "anthropic", headers | {"cookie": "other=app"})
    daemon.http.post("/v1/messages?beta=true", json=agent.body(HELLO), headers=agent.headers).raise_for_status()
    [request] = provider.requests
    assert request.path == "/v1/messages?beta=true"
    assert headers.items() <= request.headers.items()
    assert request.headers["authorization"] == f"Bearer {PROVIDER_KEY}"
    assert not [name for name in request.headers if name.startswith("x-turnkeep") or name == "cookie"]
    assert PROVIDER_KEY not in daemon.log()
    assert not [file for file in daemon.data.rglob("*.json*") if PROVIDER_KEY.encode() in file.read_bytes()]


def test_other_routes_pass_through(daemon, provider):
    agent = Agent(daemon, "anthropic")
    assert daemon.http.get("/v1/models?limit=2", headers=agent.headers).json()["object"] == "list"
    counted = daemon.http.post("/v1/messages/count_tokens", json=agent.body(HELLO), headers=agent.headers)
    assert counted.json() == {"input_tokens": 1}
    upload = daemon.http.post("/v1/files", files={"file": b"[" * 1000}, headers=agent.headers)
    assert (upload.status_code, upload.json()["error"]["message"]) == (404, "no route")
    assert [path for _, path, _ in provider.others] == ["/v1/models?limit=2", "/v1/messages/count_tokens", "/v1/files"]
    assert agent.sessions() == []


def test_a_websocket_is_answered_with_426(daemon, provider):
    headers = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-key": "a2V5"}
    assert daemon.http.get("/v1/responses", headers=headers).status_code == 426
    assert not provider.others


@pytest.mark.parametrize(
    ("headers", "content", "status", "cause"),
    [
        ({}, b"{", 400, "not JSON"),
        ({}, b"[]", 400, "not a JSON object"),
        ({}, b"[" * 5000 + b"]" * 5000, 400, "nested deeper"),
        ({}, b'{"tools": %b}' % DEEP, 400, "nested deeper"),
        ({}, b'{"messages": [{"role": "user", "content": "Hi", "more": %b}]}' % DEEP, 400, "nested deeper"),
        ({"x-turnkeep-token-budget": "lots"}, b"{}", 400, "X-Turnkeep-Token-Budget"),
        ({"x-turnkeep-session": ""}, b"{}", 400, "X-Turnkeep-Session"),
        ({"origin": "http://elsewhere.test"}, b"{}", 403, "another site"),
        ({"host": "elsewhere.test"}, b"{}", 403, "Host"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_own_errors_are_in_the_protocols_shape(daemon, provider, format, headers, content, status, cause):
    response = daemon.http.post(PATHS[format], content=content, headers=headers)
    assert response.status_code == status
    assert cause in own_error(response, format)
    assert not provider.requests + provider.rejected


def test_a_path_cannot_leave_the_upstreams(daemon, provider):
    assert daemon.http.get("/v1/%2e%2e/models").status_code == 404
    assert not provider.others


@pytest.mark.parametrize(
    "messages", [[], ["text"], [{"role": "wizard", "content": "Hi"}], [{"role": "user", "content": 3}]]
)
def test_the_provider_judges_messages_that_turnkeep_cannot_read(daemon, provider, messages):
    agent = Agent(daemon, "anthropic")
    provider._check = lambda request: None
    try:
        assert agent.post(messages).status_code == 200
    finally:
        del provider._check
    assert provider.requests[-1].raw == agent.sent
    assert agent.sessions() == []


def test_without_an_upstream_it_says_how_to_set_one(tmp_path, provider):
    with Daemon(tmp_path) as daemon:
        for format, option in (("openai", "--openai-upstream"), ("anthropic", "--anthropic-upstream")):
            assert option in own_error(Agent(daemon, format).post(HELLO), format)


def test_keys_quotas_and_an_upstream_that_is_down(tmp_path, provider):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        options = ("--openai-upstream", provider.url, "--anthropic-upstream", down, "--user-quota-bytes", "50000")
        with Daemon(tmp_path, *options, env={"TURNKEEP_API_KEY": "root"}) as daemon:
            for headers in ({}, {"authorization": "Bearer root"}, {"x-turnkeep-key": "wrong"}):
                assert Agent(daemon, headers=headers).post(HELLO).status_code == 401
            assert not provider.requests

            agent = Agent(daemon, headers={"x-turnkeep-key": "root"})
            agent.say("Hello")
            assert "root" not in provider.requests[0].headers.values()
            assert "quota" in own_error(agent.post([*agent.messages, user("word " * 20_000)]), "openai")
            assert len(provider.requests) == 1

            response = Agent(daemon, "anthropic", agent.headers).post(HELLO)
            assert response.status_code == 502
            assert down in own_error(response, "anthropic")


def test_with_the_store_down_a_request_that_fits_goes_through(tmp_path):
    with gateway(tmp_path / "data", "--token-budget", "2000") as (daemon, provider):
        agent = Agent(daemon, headers={"x-turnkeep-user": "ada"})
        agent.say("Hello")
        [folder] = daemon.data.glob("**/ada")
        shutil.move(folder, tmp_path / "aside")
        folder.touch()  # no session can be made under a file

        agent.say("While it is down")
        assert provider.requests[-1].raw == agent.sent
        response = agent.post([*agent.messages, user(file_text("long", 200))])
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert "store" in own_error(response, "openai")

        folder.unlink()
        shutil.move(tmp_path / "aside", folder)
        agent.say("It is back")
        assert len(agent.sessions()) == 1
        assert agent.history() == agent.messages


@pytest.fixture(scope="module")
def on_a_database():
    with Cluster() as cluster, gateway(cluster.new_url(), window=2000) as (daemon, _):
        yield cluster, daemon


def test_a_database_may_stop_and_come_back(on_a_database):
    cluster, daemon = on_a_database
    agent = Agent(daemon, headers={"x-turnkeep-session": "s"})
    agent.say("Hello")
    cluster.stop()
    agent.say("While it is down")
    assert agent.post([*agent.messages, user(file_text("long", 200))]).status_code == 503
    cluster.start()
    agent.say("It is back")
    assert agent.history() == agent.messages


def test_with_the_store_silent_a_request_that_fits_goes_through(on_a_database):
    _, daemon = on_a_database
    agent, wordy = Agent(daemon), Agent(daemon)
    agent.say("Hello")
    url, _, schema = daemon.data.partition("?schema=")
    with psycopg.connect(url) as holder, ThreadPoolExecutor() as pool:
        holder.execute(f"LOCK TABLE {schema}.sessions")
        too_long = pool.submit(wordy.post, [user(file_text("long", 200))])
        agent.say("While it is silent")
        assert too_long.result().status_code == 503  # the provider's "too long" would make the client compact
        assert "has not answered" in own_error(too_long.result(), "openai")
    agent.say("It is back")
    assert len(agent.sessions()) == 1
    assert agent.history() == agent.messages
    assert agent.get("/branches") == []
