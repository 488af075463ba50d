"""Every row of the table of operations gives the same answer through Python, the HTTP client and MCP."""

import asyncio
import inspect
import shutil

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from support.daemon import Daemon, session_path
from turnkeep import Runtime, connect
from turnkeep.core import requests
from turnkeep.core.keys import SessionKey
from turnkeep.core.messages.drafts import drafts_of
from turnkeep.core.operations.table import BY_REQUEST, OPERATIONS
from turnkeep.core.results import plain
from turnkeep.server.openapi import document

CALL = {"id": "c1", "type": "function", "function": {"name": "shell", "arguments": "{}"}}
MESSAGES = [
    {"role": "user", "content": "Why did the heron job fail?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "line: ok\n" * 4000 + "E4471 disk\n"},
    {"role": "assistant", "content": "The disk is full."},
    {"role": "user", "content": "Clear it."},
    {"role": "assistant", "content": "Cleared."},
]
SESSION = "a/b c"
UNPREDICTABLE = {
    "branch_id",
    "task_id",
    "incarnation",
    "updated_at",
    "last_message_at",
    "last_commit_at",
    "mod_time",
    "active_at",
}

# A new row needs a sample here. In one that is a function, `ids` are those that the store made up.
SAMPLES = {
    requests.Append: {"messages": [{"role": "user", "content": "More."}], "ids": ["g"]},
    requests.Commit: {"up_to_message_id": "f"},
    requests.ReadContext: {"format": "openai", "token_budget": 3000, "tools": [{"name": "shell"}]},
    requests.ReadSharedContext: {"format": "anthropic"},
    requests.Tighten: {"window": 4096, "input_tokens": 5000, "receipt": "6:4000:8000::"},
    requests.ReadHistory: {"after": "c", "limit": 2, "reasoning": False},
    requests.Search: {"q": "heron"},
    requests.ListSessions: {"limit": 1, "order": "recent"},
    requests.Open: {"config": {"token_budget": 9000}},
    requests.Describe: {},
    requests.ListArchives: {},
    requests.ReadArchive: {"archive_id": "archive_001", "format": "openai"},
    requests.Retry: {"from_archive": "archive_001"},
    requests.ListToolResults: {"tool_name": "shell"},
    requests.ReadToolResult: lambda ids: {"tool_result_id": ids["tool_result"], "offset": 5, "limit": 9},
    requests.SearchToolResult: lambda ids: {"tool_result_id": ids["tool_result"], "q": "E4471"},
    requests.Sync: {"messages": MESSAGES[:4], "format": "openai", "expect_last": "f"},
    requests.Compare: {"messages": MESSAGES[:4], "format": "openai"},
    requests.ListBranches: {},
    requests.Switch: lambda ids: {"branch_id": ids["branch"]},
    requests.Rewind: {"up_to_message_id": "e"},
    requests.Remove: {"message_id": "b"},
    requests.Redact: {"text": "heron"},
    requests.RedactForUser: {"text": "heron"},
    requests.Unpin: {"name": "todo"},
    requests.Fork: {"session_id": "copy"},
    requests.Move: {"user": "heir"},
    requests.Delete: {},
    requests.ListTasks: {"status": "completed"},
    requests.ReadTask: lambda ids: {"task_id": ids["task"]},
    requests.EraseUser: {},
}


@pytest.fixture(scope="module")
def ways(tmp_path_factory):
    """Three copies of one store, in which each row has a user of its own."""
    folder, ids = tmp_path_factory.mktemp("table"), {}
    with Runtime(folder / "python") as runtime:
        for request in BY_REQUEST:
            session = runtime.session(SESSION, user=request.__name__)
            session.append([*MESSAGES, {"role": "user", "content": "Unsaid."}], ids=list("abcdefx"))
            branch = session.sync(MESSAGES).branch_id
            task = session.commit(keep_recent_count=2).wait()
            ids[request] = {
                "branch": branch,
                "task": task.task_id,
                "tool_result": session.tool_results()[0].tool_result_id,
            }
    for name in ("http", "mcp"):
        shutil.copytree(folder / "python", folder / name)
    with Runtime(folder / "python") as runtime, Daemon(folder / "http") as http, Daemon(folder / "mcp") as mcp:
        yield runtime, http, mcp, ids


def comparable(value):
    if isinstance(value, dict):
        return {name: comparable(item) for name, item in value.items() if name not in UNPREDICTABLE}
    if isinstance(value, list):
        return [comparable(item) for item in value]
    return value


def ask(store, operation, key, fields):
    if operation.request is requests.Append:
        request = requests.Append(drafts_of(fields["messages"], "native", fields["ids"]))
    else:
        request = operation.request.of(fields)
    if operation.asks_user:
        return store.backend.ask_user(key.owner, request)
    return store.backend.ask(key, request)


def message_counts(store, user):
    ids = [entry.session_id for entry in store.sessions(user=user)]
    return {id: store.session(id, user=user).info().total_message_count for id in ids}


async def call_tool(daemon, user, name, arguments):
    async with (
        httpx2.AsyncClient(headers={"X-Turnkeep-User": user}, trust_env=False, timeout=60) as http,
        Client(streamable_http_client(f"{daemon.url}/mcp", http_client=http)) as client,
    ):
        return await client.call_tool(name, arguments)


def test_every_request_has_one_row_and_a_route_in_the_document():
    bases = (requests.Ask, requests.UserAsk)
    classes = {kind for _, kind in inspect.getmembers(requests, inspect.isclass) if issubclass(kind, bases)}
    assert classes - set(bases) == set(BY_REQUEST)
    assert len(OPERATIONS) == len(BY_REQUEST)
    for operation in OPERATIONS:
        assert document()["paths"][operation.path][operation.method.lower()]["operationId"] == operation.name


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.request.__name__)
def test_a_row_gives_the_same_answer_every_way(ways, operation):
    runtime, http, mcp, ids = ways
    key, fields = SessionKey("default", operation.request.__name__, SESSION), SAMPLES[operation.request]
    if callable(fields):
        fields = fields(ids[operation.request])
    before = message_counts(runtime, key.user)
    expected = ask(runtime, operation, key, fields)
    assert expected or message_counts(runtime, key.user) != before
    with connect(http.url) as client:
        answer = ask(client, operation, key, fields)
        assert type(answer) is type(expected)
        assert comparable(plain(answer)) == comparable(plain(expected))
        assert message_counts(client, key.user) == message_counts(runtime, key.user)
    if operation.tool:
        arguments = fields if operation.asks_user else fields | {"session_id": SESSION}
        reply = asyncio.run(call_tool(mcp, key.user, operation.tool.name, arguments))
        assert not reply.is_error, reply.content
        content = reply.structured_content
        if isinstance(expected, list):
            content = content[operation.result_field or operation.tool.name]
        assert comparable(content) == comparable(plain(expected))


def test_a_search_covers_memories_by_default_but_not_within_one_session(ways, monkeypatch):
    runtime, asked = ways[0], []
    monkeypatch.setattr(runtime.backend, "ask_user", lambda owner, request: asked.append(request.kinds))
    runtime.search("heron")
    runtime.session("s").search("heron")
    assert asked == [("message", "memory"), ("message",)]
    assert requests.Search(q="heron").kinds == asked[0]


def test_a_wrong_method_is_told_all_that_the_path_takes(ways):
    reply = ways[1].http.put(session_path(SESSION) + "/messages")
    assert (reply.status_code, reply.headers["allow"]) == (405, "POST, GET")
