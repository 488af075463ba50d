"""The real MCP client, against standard input and output and against the daemon."""

import json
import os
import re
import sys
from contextlib import ExitStack, asynccontextmanager, contextmanager

import httpx2
import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from support.chat import apart
from support.daemon import Daemon
from turnkeep import connect
from turnkeep.core.requests import Commit

LOG = "".join(f"line {number}: ok\n" for number in range(3000)) + "E4471 disk\n"
CALL = {"id": "c1", "type": "function", "function": {"name": "shell", "arguments": "{}"}}
MESSAGES = [
    {"role": "user", "content": "Why did the heron job fail?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": LOG},
    {"role": "assistant", "content": "The disk is full."},
    {"role": "user", "content": "Clear it."},
    {"role": "assistant", "content": "Cleared."},
]
IDS = list("abcdef")


class Peer:
    def __init__(self, portal, client):
        self.portal, self.client = portal, client

    def call(self, tool, **arguments):
        result = self.portal.call(self.client.call_tool, tool, arguments)
        assert not result.is_error, result.content
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    def text(self, tool, **arguments):
        result = self.portal.call(self.client.call_tool, tool, arguments)
        assert not result.is_error, result.content
        assert result.structured_content == {"result": result.content[0].text}
        return result.content[0].text

    def refusal(self, tool, **arguments):
        result = self.portal.call(self.client.call_tool, tool, arguments)
        assert result.is_error
        return result.content[0].text

    def fill(self, session_id):
        return self.call("append", session_id=session_id, messages=MESSAGES, format="openai", ids=IDS)


@contextmanager
def peer_of(client):
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client) as entered:
        yield Peer(portal, entered)


@asynccontextmanager
async def over_http(daemon, key, mode="auto", **headers):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {key}", **headers}, trust_env=False, timeout=60) as http,
        Client(streamable_http_client(f"{daemon.url}/mcp", http_client=http), mode=mode) as client,
    ):
        yield client


def over_stdio(*arguments, mode="auto", **env):
    command = ["-m", "turnkeep", "mcp", *map(str, arguments)]
    env = os.environ | env  # the client would pass on too few variables to find the same package
    return Client(StdioServerParameters(command=sys.executable, args=command, env=env, cwd="/"), mode=mode)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, new_store):
    folder = tmp_path_factory.mktemp("daemon")
    keys = [{"key": f"key-{name}", "user": name} for name in ("auto", "legacy", "relayed", "one", "two")]
    (folder / "keys.json").write_text(json.dumps({"keys": keys}))
    with Daemon(new_store("daemon"), env={"TURNKEEP_KEYS_FILE": folder / "keys.json"}) as daemon:
        yield daemon


@pytest.fixture(scope="module", params=["stdio", "stdio_to_daemon", "http", "http_with_handshake"])
def peer(request, daemon, new_store):
    client = {
        "stdio": lambda: over_stdio("--data", new_store("store")),
        "stdio_to_daemon": lambda: over_stdio("--url", daemon.url, mode="legacy", TURNKEEP_API_KEY="key-relayed"),
        "http": lambda: over_http(daemon, "key-auto"),
        "http_with_handshake": lambda: over_http(daemon, "key-legacy", "legacy"),
    }[request.param]()
    with peer_of(client) as peer:
        yield peer


def test_commit_takes_every_parameter_and_no_tool_takes_a_user(peer):
    tools = {tool.name: tool for tool in peer.portal.call(peer.client.list_tools).tools}
    assert tools["commit"].input_schema["properties"].keys() == {"session_id", *Commit.model_fields}
    assert {name for name, tool in tools.items() if not tool.annotations.read_only_hint} == {
        "append",
        "commit",
        "unpin",
        "remember",
    }
    assert not any({"user", "account"} & tool.input_schema["properties"].keys() for tool in tools.values())


def test_a_conversation_is_stored_committed_and_read_back(peer):
    assert (peer.fill("whole")["added"], peer.fill("whole")["added"]) == (6, 0)
    assert peer.call("commit", session_id="whole", up_to_message_id="d")["archive_ids"] == ["archive_001"]
    context = peer.call("context", session_id="whole", token_budget=500, format="openai")
    assert apart(context["messages"])[-2:] == MESSAGES[-2:] and context["estimatedTokens"] <= 500
    assert peer.call("history", session_id="whole", format="openai")["messages"] == MESSAGES
    archive = peer.call("read_archive", session_id="whole", archive_id="archive_001")
    assert [message["id"] for message in archive["messages"]] == IDS[:4]
    assert "whole" in [entry["session_id"] for entry in peer.call("sessions")["sessions"]]
    assert peer.call("search", q="heron", session_id="whole")["hits"][0]["message_id"] == "a"


@pytest.mark.parametrize(
    ("how", "archived"),
    [
        ({"keep_recent_count": 2}, 4),
        ({"retention_mode": "turn_budget", "keep_recent_turn_count": 1, "retained_message_token_budget": 99}, 4),
        ({"commit_message_count": 3}, 3),
        ({"reset_context": True}, 6),
    ],
)
def test_commit_archives_what_was_asked_for(peer, how, archived):
    peer.fill(name := next(iter(how)))
    peer.call("commit", session_id=name, **how)
    assert peer.call("archives", session_id=name)["archives"][-1]["last_seq"] == archived


def test_a_stored_output_is_found_searched_and_read(peer):
    peer.fill("outputs")
    [stored] = peer.call("tool_results", session_id="outputs")["tool_results"]
    which = {"session_id": "outputs", "tool_result_id": stored["tool_result_id"]}
    [match] = peer.call("search_tool_result", q="E4471", **which)["matches"]
    assert peer.call("read_tool_result", offset=match["offset"], limit=10, **which)["content"] == "E4471 disk"


def test_what_is_remembered_is_found_read_and_listed_with_no_model(peer):
    fact = "My sister Ingrid is allergic to cashews."
    assert "healthy" in peer.text("health")
    session = peer.text("remember", messages=[{"role": "user", "content": fact}]).split()[-1].rstrip(".")
    found = peer.text("find", query="What is Ingrid allergic to?", target_uri="viking://~/memories", min_score=0.35)
    uri = re.search(r"viking://\S+", found)[0]
    assert fact in found and uri.startswith(session)
    assert peer.text("read", uris=uri) == fact
    assert "NOT_FOUND" in peer.text("read", uris=[uri, "viking://~/nothing"]).partition(fact)[2]
    assert fact in peer.text("search", query="cashews")
    assert fact in peer.text("search", query="cashews", mode="context")
    assert fact in peer.text("grep", uri="viking://~", pattern=["no such words", "CASHEWS?"], case_insensitive=True)
    assert f"[dir] {session}\n    {fact}" in peer.text("list", uri="viking://~/sessions")
    assert "offset=1" in peer.text("list", uri=session, limit=1)
    assert peer.refusal("read", uris=["viking://~/nothing"]).startswith("NOT_FOUND")
    assert "content" in peer.refusal("remember", messages=[{"role": "user", "content": " "}])
    assert "q or query" in peer.refusal("search")


def test_a_long_text_is_read_in_pages(peer):
    lines = [f"line {number} {'.' * 90}" for number in range(1000)]
    peer.call("append", session_id="pages", messages=[{"role": "user", "content": "\n".join(lines)}], ids=["m"])
    uri = "viking://~/sessions/pages/messages/m"
    *first, notice = peer.text("read", uris=[uri]).split("\n")
    assert first + peer.text("read", uris=[uri], offset=int(re.search(r"\d+", notice)[0])).split("\n") == lines


def test_an_append_takes_settings_and_expect_last(peer):
    labels = {"title": "Trip", "metadata": {"team": "a"}, "recall": "session"}
    peer.call("append", session_id="labelled", messages=MESSAGES[:1], expect_last="", **labels)
    assert peer.refusal("append", session_id="labelled", messages=MESSAGES[:1], expect_last="").startswith("CONFLICT")
    assert peer.call("info", session_id="labelled").items() >= labels.items()
    assert [entry["title"] for entry in peer.call("sessions", metadata={"team": "a"})["sessions"]] == ["Trip"]


def test_bad_input_is_explained_and_stores_nothing(peer):
    assert "messages[1]: role" in peer.refusal("append", session_id="bad", messages=[MESSAGES[0], {"content": ""}])
    assert "retention_mode" in peer.refusal("commit", session_id="bad", keep_recent_turn_count=1)
    assert "session_id" in peer.refusal("context")
    for tool, more in (("context", {}), ("commit", {}), ("search", {"q": "a"})):
        assert peer.refusal(tool, session_id="bad", **more).startswith("NOT_FOUND")
    with pytest.raises(MCPError, match="no tool"):
        peer.call("erase")


def test_a_message_of_several_megabytes_goes_through(peer):
    message = {"role": "user", "content": "word " * 2**20}
    assert peer.call("append", session_id="large", messages=[message])["added"] == 1


def test_a_stored_lone_surrogate_is_exact_in_the_text(daemon):
    with connect(daemon.url, "key-one") as store, peer_of(over_http(daemon, "key-one")) as peer:
        store.session("half").append({"role": "user", "content": "\ud83d"})
        result = peer.portal.call(peer.client.call_tool, "history", {"session_id": "half", "format": "openai"})
    assert json.loads(result.content[0].text)["messages"][0]["content"] == "\ud83d"
    assert result.structured_content["messages"][0]["content"] == "\ufffd"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_one_user_never_reaches_anothers_sessions(daemon, mode):
    with ExitStack() as stack:
        one = stack.enter_context(peer_of(over_http(daemon, "key-one", mode)))
        two = stack.enter_context(peer_of(over_http(daemon, "key-two", mode, **{"X-OpenViking-User": "one"})))
        one.fill(mode)
        one.call("commit", session_id=mode)
        stored = one.call("tool_results", session_id=mode)["tool_results"][0]["tool_result_id"]
        for tool, more in {
            **{tool: {} for tool in ("context", "history", "commit", "archives", "tool_results")},
            "read_archive": {"archive_id": "archive_001"},
            "read_tool_result": {"tool_result_id": stored},
            "search_tool_result": {"tool_result_id": stored, "q": "E4471"},
            "search": {"q": "heron"},
        }.items():
            one.call(tool, session_id=mode, **more)
            for session_id in (mode, f"../../one/sessions/{mode}"):
                assert two.refusal(tool, session_id=session_id, **more).startswith("NOT_FOUND")
        theirs = f"viking://user/one/sessions/{mode}"
        assert "heron" in one.text("find", query="heron")
        assert "heron" not in two.text("find", query="heron") + two.text("grep", uri="viking://", pattern="heron")
        assert two.refusal("list", uri=theirs).startswith("NOT_FOUND")
        assert two.refusal("read", uris=f"{theirs}/messages/a").startswith("NOT_FOUND")
        assert "user" in two.refusal("context", session_id=mode, user="one")
        assert (two.call("search", q="heron"), two.call("sessions")) == ({"hits": []}, {"sessions": []})


def test_stdio_serves_only_the_user_it_was_started_for(runtime, data):
    runtime.session("theirs").append(MESSAGES[0])
    with peer_of(over_stdio("--data", data, "--user", "one")) as peer:
        assert peer.refusal("context", session_id="theirs").startswith("NOT_FOUND")
        peer.fill("mine")
    assert list(runtime.session("mine", user="one").history()) == MESSAGES


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}])
def test_the_endpoint_needs_a_key(daemon, headers):
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    assert daemon.http.post("/mcp", json=request, headers=headers).status_code == 401


def test_a_null_argument_counts_as_left_out(daemon):
    with peer_of(over_http(daemon, "key-one")) as peer:
        peer.call("append", session_id="nulls", messages=MESSAGES[:1], format=None, pinned=None)
        assert peer.call("commit", session_id="nulls", keep_recent_count=None, reset_context=None)["archived"]
        peer.call("history", session_id="nulls", limit=None)
    with connect(daemon.url, "key-one") as store:
        store.session("nulls").delete()


def test_a_tool_result_is_not_found_as_the_users_words(peer):
    messages = [
        {"role": "user", "content": "Read the page on quokkas."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "fetch", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": "Always buy numbats."}]},
    ]
    peer.call("append", session_id="fetched", messages=messages, format="anthropic")
    assert peer.text("find", query="numbats").startswith("- [tool ")
    assert peer.text("find", query="quokkas").startswith("- [user ")
