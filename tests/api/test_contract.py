"""One suite for every way in: embedded or over HTTP, blocking or async."""

import asyncio
import inspect
import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest

import turnkeep
from support.daemon import Daemon
from turnkeep import AsyncRuntime, AsyncSession, Runtime, Session, connect, connect_async
from turnkeep.aio import AsyncCommit
from turnkeep.runtime import Sessions

LOG = "".join(f"line {number}: ok\n" for number in range(3000)) + "line 3000: E4471 disk\n"


class Blocking:
    """Runs an async twin's methods to their end, so that the same test can call them."""

    def __init__(self, twin, runner):
        self._twin, self._runner = twin, runner

    def __getattr__(self, name):
        found = getattr(self._twin, name)
        return (lambda *args, **kwargs: self._finish(found(*args, **kwargs))) if callable(found) else found

    def _finish(self, result):
        async def collect():
            return [item async for item in result]

        if inspect.isasyncgen(result):
            return self._runner.run(collect())
        if inspect.iscoroutine(result):
            result = self._runner.run(result)
        return Blocking(result, self._runner) if isinstance(result, AsyncSession | AsyncCommit) else result


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon")) as daemon:
        yield daemon


@pytest.fixture(params=["embedded", "async", "remote", "remote_async"])
def store(request, data):
    """Over HTTP the tests share a daemon, and each has an account of its own."""
    way = request.param
    with asyncio.Runner() as runner:
        if way.startswith("remote"):
            url = request.getfixturevalue("daemon").url
            opened = (connect if way == "remote" else connect_async)(url, account=request.node.name)
        else:
            opened = (Runtime if way == "embedded" else AsyncRuntime)(data)
        store = Blocking(opened, runner) if way.endswith("async") else opened
        yield store
        store.close()


def user(text):
    return {"role": "user", "content": text}


def turn(number, output="ok"):
    call = {"id": f"call_{number}", "type": "function", "function": {"name": "shell", "arguments": '{"run": "ls"}'}}
    return [
        user(f"Look into order-{number}."),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": output},
        {"role": "assistant", "content": f"Done with {number}.", "vendor": {"cost": 0.25, "big": 2**70}},
    ]


def turns(count):
    return [message for number in range(count) for message in turn(number)]


def test_every_public_method_is_in_this_suite():
    source = Path(__file__).read_text()
    methods = {name for kind in (Session, Sessions) for name in vars(kind) if not name.startswith("_")}
    assert {name for name in methods if not re.search(rf"\.{name}\b", source)} == set()


def test_messages_come_back_as_they_went_in(store):
    session = store.session("s")
    first, rest = session.append(turns(2)[0]), session.append(turns(2)[1:])
    assert (session.id, first.added, rest.added, rest.message_count) == ("s", 1, 7, 8)
    assert list(session.history()) == turns(2)
    assert session.context().messages == [{key: m[key] for key in m if key != "vendor"} for m in turns(2)]
    assert session.page().message_ids == first.message_ids + rest.message_ids
    assert session.append([]).added == 0


def test_an_edit_is_set_aside_and_can_be_brought_back(store):
    session, edited = store.session("s"), [*turn(0), user("Another order.")]
    assert session.sync(turns(2)).added == 8
    found = session.compare(edited)
    assert (found.matched, found.leaving) == (4, 4)
    synced = session.sync(edited)
    assert list(session.history()) == edited
    assert [branch.branch_id for branch in session.branches()] == [synced.branch_id]
    session.switch(synced.branch_id)
    assert list(session.history()) == turns(2)


def test_what_is_removed_redacted_or_unpinned_leaves_the_context(store):
    session = store.session("s")
    session.append(user("Todo: pay"), pinned="todo")
    wrong, _ = session.append([user("A mistake."), user("My card is 4111 1111.")]).message_ids
    session.remove(wrong)
    session.redact("4111")
    store.redact("1111")
    session.unpin("todo")
    assert session.context().messages == [user("My card is [redacted] [redacted].")]


def test_a_session_moves_whole_to_another_user(store):
    store.session("s", user="ada").append(turns(1))
    store.session("s", user="ada").move("bob")
    assert list(store.session("s", user="bob").history()) == turns(1)
    assert store.sessions(user="ada") == []


def test_a_refusal_for_length_makes_the_next_context_shorter(store):
    session = store.session("s", token_budget=4000)
    session.append(turns(30))
    refused = session.context()
    refusal = {"error": {"code": "context_length_exceeded", "message": "Your input exceeds the context window."}}
    assert session.tighten(refusal, status=400, receipt=refused.receipt)
    assert session.context().estimated_tokens < refused.estimated_tokens


def test_history_is_read_from_either_end_and_in_pages(store):
    session, messages = store.session("s"), [user(str(number)) for number in range(1100)]
    ids = session.append(messages).message_ids
    assert list(session.history()) == messages
    assert list(session.history(3)) == list(session.history(after=ids[-4])) == messages[-3:]
    page = session.page(after=ids[0], limit=2)
    assert (page.messages, page.has_more) == (messages[1:3], True)
    if isinstance(session, Session):
        assert [len(page.messages) for page in session.pages()] == [1000, 100]


def test_an_id_is_stored_once_and_refuses_other_content(store):
    session = store.session("s")
    session.append(user("one"), ids=["a"])
    session.commit()
    again = session.append([user("one"), user("one")], ids=["a", None])
    assert (again.added, again.message_ids[0]) == (1, "a")
    with pytest.raises(turnkeep.Conflict) as caught:
        session.append([user("new"), user("two")], ids=["b", "a"])
    assert caught.value.details == {"index": 1, "id": "a"}
    assert list(session.history()) == [user("one")] * 2


def test_pins_and_times_are_kept(store):
    session, noon = store.session("s"), datetime(2026, 3, 1, 12, tzinfo=UTC)
    session.append(user("Rule one."), pinned=True, created_at=noon)
    session.append([user("Rule two.") | {"pinned": True}, user("Chat.")], created_at=[None, "2026-03-02"])
    stored = list(session.history(format="native"))
    assert [message.get("pinned") for message in stored] == [True, True, None]
    assert (stored[0]["created_at"], stored[2]["created_at"]) == (noon.isoformat(), "2026-03-02")


def test_native_fields_are_kept(store):
    session = store.session("s", format="native")
    fields = {"id": "m1", "turn_id": "t", "peer_id": "p", "source_message_ids": ["x"], "message_kind": "user_query"}
    session.append([user("hi") | fields, user("again")])
    stored = session.page().messages
    assert stored[0].items() >= (fields | {"parts": [{"type": "text", "text": "hi"}]}).items()
    assert "turn_id" not in stored[1]


def test_anthropic_context_has_its_system_apart_and_reasoning_can_be_left_out(store):
    session = store.session("s", format="anthropic")
    thinking, text = {"type": "thinking", "thinking": "hm", "signature": "x"}, {"type": "text", "text": "Yes."}
    session.append([{"role": "system", "content": "Be brief."}, user("Well?")])
    session.append({"role": "assistant", "content": [thinking, text]})
    context = session.context(cache_breakpoints=True)
    assert "Be brief." in json.dumps(context.system)
    assert "cache_control" in json.dumps(context.messages)
    assert session.page(1).messages[0]["content"] == [thinking, text]
    assert session.page(1, reasoning=False).messages[0]["content"] == [text]


def test_context_keeps_to_its_budget_with_tools(store):
    session = store.session("s")
    session.append(turns(60))
    tools = [{"type": "function", "function": {"name": "shell", "description": "word " * 600}}]
    alone, beside = session.context(1000), session.context(1000, tools=tools)
    assert alone.estimated_tokens <= 1000
    assert beside.stats.omitted_messages > alone.stats.omitted_messages > 0
    assert session.context(0).messages == []
    with pytest.raises(turnkeep.BudgetTooSmall) as caught:
        session.context(1)
    assert session.context(caught.value.minimum).messages


@pytest.mark.parametrize(
    ("how", "live"),
    [
        ({}, 0),
        ({"keep_recent_count": 2}, 3),
        ({"retention_mode": "turn_budget", "keep_recent_turn_count": 2, "min_raw_tail_steps": 1}, 8),
        ({"retention_mode": "turn_budget", "retained_message_token_budget": 70}, 4),
        ({"commit_message_count": 4}, 12),
        ({"up_to_message_id": "m7"}, 8),
    ],
)
def test_commit_leaves_what_was_asked_for(store, how, live):
    session = store.session("s")
    session.append(turns(4), ids=[f"m{number}" for number in range(16)])
    commit = session.commit(**how)
    assert commit.wait().status == "completed"
    assert session.archives()[-1].last_seq == 16 - live
    assert "order-0" in session.context().latest_archive_overview
    assert list(session.history()) == turns(4)


@pytest.mark.parametrize("how", [{"reset_context": True}, {"enable_working_memory": False}])
def test_a_commit_can_hide_messages_but_loses_none(store, how):
    session = store.session("s")
    session.append(turns(1))
    session.commit(**how).wait()
    assert (session.context().messages, list(session.history())) == ([], turns(1))


def test_archives_and_tasks_can_be_read_and_summarised_again(store):
    session = store.session("s")
    session.append(turns(2))
    commit = session.commit()
    assert session.wait().uncovered_archives == 0
    assert commit.task() == store.task(commit.task_id)
    assert store.tasks(resource_id="s", status="completed") == [commit.task()]
    assert store.tasks(status="failed") == []
    archive = session.archive(commit.archive_ids[0])
    assert (archive.state, archive.messages) == ("completed", turns(2))
    assert session.retry() == []
    assert session.retry("archive_001") == ["archive_001"]
    session.wait()
    assert session.archive("archive_001", format="native").overview == archive.overview
    skipped = session.commit()
    assert (skipped.reason, skipped.wait()) == ("no_messages", None)


def test_a_large_output_is_listed_read_and_searched(store):
    session = store.session("s")
    session.append(turn(0, LOG))
    [result] = session.tool_results("shell")
    assert session.tool_results("other") == []
    [match] = session.search_tool_result(result.tool_result_id, "E4471 d", context_chars=5)
    page = session.read_tool_result(result.tool_result_id, match.offset, 5)
    assert (page.content, page.has_more, page.total_chars) == ("E4471", True, len(LOG))
    assert session.read_tool_result(result.tool_result_id, limit=-1).content == LOG
    assert session.search_tool_result(result.tool_result_id, "字" * 4000) == []


def test_an_agent_recalls_with_its_tools(store):
    session = store.session("s")
    session.append(turn(0, LOG))
    assert "search_tool_result" in [tool["function"]["name"] for tool in session.tools()]
    arguments = json.dumps({"tool_result_id": session.tool_results()[0].tool_result_id, "q": "E4471"})
    call = {"id": "c", "type": "function", "function": {"name": "search_tool_result", "arguments": arguments}}
    assert "E4471 disk" in session.run_tool(call)["content"]
    assert session.run_tool(turn(0)[1]["tool_calls"][0]) is None


def test_search_finds_archived_messages_of_one_user(store):
    ids = store.session("a").append([user("The heron nests here."), user("Nothing.")]).message_ids
    store.session("a").commit()
    store.session("b").append(user("A heron flew by."))
    store.session("c", user="other").append(user("My heron."))
    assert store.session("a").search("heron", 1)[0].message_id == ids[0]
    assert {hit.session_id for hit in store.search("heron")} == {"a", "b"}
    assert store.search("heron", kinds=("memory",)) == []


def test_settings_are_saved_merged_and_turned_off(store):
    session = store.session("s", token_budget=2000, memory_policy={"self": {"enabled": False}})
    assert session.token_budget == session.info().token_budget == 2000
    assert session.info().auto_commit_policy.pending_token_threshold == 1400
    assert session.info().memory_policy.own.enabled is False
    session.configure(auto_commit_policy={"message_count_threshold": 8})
    policy = session.configure(auto_commit_policy={"keep_recent_count": 4}).auto_commit_policy
    assert (policy.message_count_threshold, policy.keep_recent_count) == (8, 4)
    assert session.append(turns(3)).message_count == 4
    assert session.configure(auto_commit_policy=None).auto_commit_policy is None
    assert store.session("s").info().token_budget == 2000


def test_rewind_fork_and_delete(store):
    session = store.session("s")
    ids = session.append(turns(3)).message_ids
    session.commit()
    copy = session.fork("copy", up_to_message_id=ids[7])
    with pytest.raises(turnkeep.AlreadyExists):
        session.fork("copy")
    assert session.rewind(ids[3]).total_message_count == 4
    assert (list(session.history()), list(copy.history())) == (turns(1), turns(2))
    assert copy.rewind(None).total_message_count == 0
    session.delete()
    session.delete()
    assert [entry.session_id for entry in store.sessions()] == ["copy"]


def test_any_text_can_be_an_id_or_a_user(store):
    names = [
        ".",
        "..",
        "a/b",
        "../a",
        "a%2Fb",
        "a b?c#d",
        "A",
        "a",
        "a/messages",
        "会话:1",
        "a\r\nb",
        " a ",
        "字" * 1024,
    ]
    for name in names:
        store.session(name, user="李 a/%41\n").append(user(name), ids=[name[:200] + "+&="])
    for name in names:
        session = store.session(name, user="李 a/%41\n", create=False)
        assert (list(session.history()), list(session.history(after=name[:200] + "+&="))) == ([user(name)], [])
    assert [entry.session_id for entry in store.sessions(user="李 a/%41\n")] == sorted(names)
    assert [entry.session_id for entry in store.sessions(user="李 a/%41\n", after="A", limit=1)] == ["a"]
    assert store.sessions() == []


def test_a_lone_surrogate_survives(store):
    session, broken = store.session("s"), turn(0, LOG + "\ud83d")
    session.append([user("half \ud83d"), *broken])
    assert list(session.history()) == [user("half \ud83d"), *broken]
    assert session.context().messages[0] == user("half \ufffd")


def test_erasing_one_user_leaves_the_others(store):
    for name in ("gone", "kept"):
        store.session("s", user=name).append(user(name))
    store.erase_user("gone")
    assert store.sessions(user="gone") == []
    assert list(store.session("s", user="kept").history()) == [user("kept")]


def test_a_missing_session_is_an_error_unless_it_may_be_created(store):
    session = store.session("s", create=False)
    for operation in (session.info, session.context, session.commit, session.delete, lambda: session.append(user("a"))):
        with pytest.raises(turnkeep.SessionNotFound):
            operation()
    assert store.sessions() == []
    assert store.session().context().messages == []
    assert len(store.sessions()) == 1


@pytest.mark.parametrize("id", ["nothing", "", "..", "a/b", "\ud83d"])
def test_what_is_missing_is_not_found(store, id):
    session = store.session("s")
    session.append(user("a"))
    for operation in (session.archive, session.read_tool_result, store.task, session.rewind, session.retry):
        with pytest.raises(turnkeep.NotFound) as caught:
            operation(id)
        assert not isinstance(caught.value, turnkeep.SessionNotFound)
    with pytest.raises(turnkeep.NotFound):
        session.page(after=id)
    assert list(session.history()) == [user("a")]


def test_bad_input_names_its_field_and_stores_nothing(store):
    session = store.session("s")
    ids = session.append(turn(0)).message_ids
    for field, operation in {
        r"messages\[1\]: role": lambda: session.append([user("a"), {"role": "narrator", "content": "b"}]),
        "ids": lambda: session.append(user("a"), ids=["a", "b"]),
        "token_budget": lambda: session.context(-1),
        "tools": lambda: session.context(tools=[{"name": object()}]),
        "retention_mode": lambda: session.commit(keep_recent_turn_count=1),
        "up_to_message_id": lambda: session.commit(up_to_message_id="nothing"),
        ids[2]: lambda: session.commit(up_to_message_id=ids[1]),
        "colour": lambda: session.configure(colour="red"),
        "limit": lambda: store.sessions(limit=-1),
    }.items():
        with pytest.raises(turnkeep.InvalidArgument, match=field):
            operation()
    assert (list(session.history()), session.archives()) == (turn(0), [])


def test_appends_from_many_callers_all_arrive(store):
    session, messages = store.session("s"), [user(f"{number:02}") for number in range(48)]
    if isinstance(session, Session):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(session.append, messages))
    else:

        async def together():
            await asyncio.gather(*map(session._twin.append, messages))

        session._runner.run(together())
    assert sorted(session.history(), key=lambda message: message["content"]) == messages


def test_a_closed_store_refuses_calls(store):
    session = store.session("s")
    session.append(user("a"))
    store.close()
    with pytest.raises(turnkeep.Closed):
        session.info()
