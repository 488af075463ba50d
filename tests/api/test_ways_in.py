"""Editing, labels and the recall tools have the same names in Python, async, the client, plain HTTP and the CLI."""

import asyncio
import inspect
import json

import pytest

from support.chat import call, reply, user
from support.daemon import Daemon
from turnkeep import AsyncRuntime, Runtime, connect, connect_async
from turnkeep.cli import main
from turnkeep.core.errors import Conflict

USAGE = {"prompt_tokens": 30, "completion_tokens": 4}
SESSIONS = "/api/v1/sessions"
CALLS = {
    "openai": call("c", name="search_history", q="heron")["tool_calls"][0],
    "responses": {"type": "function_call", "call_id": "c", "name": "search_history", "arguments": '{"q": "heron"}'},
    "anthropic": {"type": "tool_use", "id": "c", "name": "search_history", "input": {"q": "heron"}},
    "native": {"type": "tool", "tool_id": "c", "tool_name": "search_history", "tool_input": {"q": "heron"}},
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("ways")) as daemon:
        yield daemon


async def done(outcome):
    return await outcome if inspect.isawaitable(outcome) else outcome


@pytest.mark.parametrize("way", [Runtime, AsyncRuntime, connect, connect_async])
def test_in_python(way, daemon, data):
    async def story():
        store, ada = way(data if inspect.isclass(way) else daemon.url), way.__name__
        session = store.session("s", user=ada, title="Trip", metadata={"team": "a"}, recall="user")
        await done(session.append(user("Key hunter2."), ids=["q"], expect_last=""))
        await done(session.append(reply("One."), ids=["r"], usage=USAGE, expect_last="q"))
        with pytest.raises(Conflict):
            await done(session.append(reply(), expect_last="q"))
        synced = await done(session.sync([reply("Two.")], after="q", expect_last="r"))
        assert [branch.branch_id for branch in await done(session.branches())] == [synced.branch_id]
        assert (await done(session.switch(synced.branch_id))).last_message_id == "r"
        await done(session.append(user("Pack."), ids=["p"], pinned="todo"))
        assert (await done(session.unpin("todo"))).message_ids == (await done(session.remove("p"))).message_ids == ["p"]
        assert (await done(session.redact("hunter2"))).messages == (await done(store.redact("One", user=ada))).messages
        info = await done(session.info())
        assert (info.title, info.metadata, info.recall, info.usage.input_tokens) == ("Trip", {"team": "a"}, "user", 30)
        await done(store.session("t", user=ada).append(user()))
        assert [entry.session_id for entry in await done(store.sessions(user=ada, order="recent"))] == ["t", "s"]
        assert [entry.title for entry in await done(store.sessions(user=ada, metadata={"team": "a"}))] == ["Trip"]
        await done(store.close())

    asyncio.run(story())


def test_over_plain_http(daemon):
    def send(path, method="POST", status=200, **fields):
        where = {"params": fields} if method == "GET" else {"json": fields}
        answer = daemon.http.request(method, SESSIONS + path, headers={"X-Turnkeep-User": "ada"}, **where)
        assert answer.status_code == status, answer.text
        return answer.json().get("result")

    assert send("", session_id="s", title="Old", metadata={"team": "b"}, recall="session")["ignored_fields"] == []
    send("/s/config", "PATCH", title="Trip", metadata={"team": "a"}, recall="user")
    send("/s/messages", id="q", expect_last="", **user("Key hunter2."))
    send("/s/messages", id="r", expect_last="q", usage=USAGE, **reply())
    send("/s/messages", status=409, expect_last="q", **reply())
    send("/gone/messages", status=409, expect_last="q", auto_commit_policy={}, **reply())
    send("/gone", "GET", status=404)
    assert "expect_last" not in json.dumps(send("/s/messages", "GET"))
    branch_id = send("/s/sync", messages=[reply("Two.")], after="q", expect_last="r")["branch_id"]
    assert [branch["branch_id"] for branch in send("/s/branches", "GET")] == [branch_id]
    assert send(f"/s/branches/{branch_id}/switch")["last_message_id"] == "r"
    send("/s/messages", id="p", pinned="todo", **user("Pack."))
    assert send("/s/unpin", name="todo")["message_ids"] == send("/s/remove", message_id="p")["message_ids"] == ["p"]
    assert send("/s/redact", text="hunter2")["messages"] == 1
    info = send("/s", "GET")
    assert (info["recall"], info["usage"]["input_tokens"]) == ("user", 30)
    assert [entry["title"] for entry in send("", "GET", order="recent", metadata='{"team": "a"}')] == ["Trip"]


@pytest.mark.parametrize("format", CALLS)
def test_the_recall_tools_over_http_are_those_of_python(daemon, format):
    path = f"{SESSIONS}/{format}/tools"
    with connect(daemon.url) as store:
        session = store.session(format, format=format)
        assert daemon.http.get(path, params={"format": format}).json()["result"]["tools"] == session.tools()
        assert daemon.http.post(f"{path}/run", json={"call": CALLS[format], "format": format}).status_code == 404
        session.append(user("The heron job failed."))
        answer = daemon.http.post(f"{path}/run", json={"call": CALLS[format], "format": format}).json()["result"]
        assert answer["message"] == session.run_tool(CALLS[format])
    assert "The heron job failed." in json.dumps(answer)
    other = json.loads(json.dumps(CALLS[format]).replace("search_history", "shell"))
    assert daemon.http.post(f"{path}/run", json={"call": other, "format": format}).json()["result"] == {"message": None}


def test_on_the_command_line(runtime, data, capsys):
    def run(*words):
        with pytest.raises(SystemExit) as exit:
            main([*words, "--data", str(data)])
        return exit.value.code, "".join(capsys.readouterr())

    runtime.session("s", token_budget=9000).append([user(), reply()], usage=USAGE)
    assert run("configure", "s", "--title", "Trip", "--metadata", '{"team": "a"}', "--recall", "off")[0] == 0
    info = runtime.session("s").info()
    assert (info.title, info.metadata, info.recall) == ("Trip", {"team": "a"}, None)
    assert "1 request, with 30 tokens in and 4 out" in run("info", "s")[1]
    for bad in (["--metadata", "{"], ["--metadata", "[]"], ["--recall", "user"]):
        code, said = run("configure", "s", *bad)
        assert code == 1 and bad[0].strip("-") in said
