"""OpenViking's own SDK, unchanged, against a real daemon."""

import asyncio

import pytest
from openviking_sdk import AsyncHTTPClient, ContextPart, ImagePart, SyncHTTPClient, TextPart, ToolPart, errors

from support.daemon import eventually


@pytest.fixture
def sdk(daemon, session_id):
    client = SyncHTTPClient(url=daemon.url, account="sdk", user=session_id)
    client.initialize()
    yield client
    client.close()


def texts(messages):
    return [message["parts"][0]["text"] for message in messages]


def talk(count):
    return [{"role": ("user", "assistant")[n % 2], "content": f"message {n}"} for n in range(count)]


def test_sessions_are_created_listed_and_deleted(sdk, session_id):
    assert sdk.health()
    made = sdk.create_session()
    assert made["user"] == {"account_id": "sdk", "user_id": session_id}
    assert sdk.get_session("made-on-read", auto_create=True)["message_count"] == 0
    assert {entry["session_id"] for entry in sdk.list_sessions()} == {made["session_id"], "made-on-read"}
    with pytest.raises(errors.AlreadyExistsError):
        sdk.create_session("made-on-read")
    assert sdk.session_exists("made-on-read")
    sdk.delete_session("made-on-read")
    assert not sdk.session_exists("made-on-read")
    for call in (sdk.get_session, sdk.get_session_context, sdk.commit_session, sdk.delete_session):
        with pytest.raises(errors.NotFoundError):
            call("made-on-read")


def test_policies_are_set_merged_and_turned_off(sdk):
    tags = {"memory_extraction_config": {"events": {"tags": ["team=a"]}}, "telemetry": True}
    policies = {"auto_commit_policy": {"message_count_threshold": 5000}, "memory_policy": {"self": {"enabled": False}}}
    assert sdk.create_session("s", policies | tags)["auto_commit_policy"]["message_count_threshold"] == 1000
    policy = sdk.update_session_config("s", {"auto_commit_policy": {"keep_recent_count": 2}} | tags)
    assert policy["auto_commit_policy"].items() >= {"message_count_threshold": 1000, "keep_recent_count": 2}.items()
    assert sdk.update_session_config("s", {"auto_commit_policy": None})["auto_commit_policy"] is None
    assert sdk.get_session("s")["memory_policy"]["self"] == {"enabled": False}


def test_every_kind_of_part_comes_back(sdk):
    parts = [
        TextPart("Looking."),
        ContextPart(uri="viking://resources/a.md", abstract="A doc"),
        ImagePart(url="data:image/png;base64,iVBORw0KGgo="),
        ToolPart(tool_name="bash", tool_input={"cmd": "ls"}, tool_output="a.txt"),
    ]
    options = {"created_at": "2026-01-02T03:04:05Z", "turn_id": "t", "source_message_ids": ["x"], "telemetry": True}
    sdk.add_message("s", "user", "List the files.")
    assert sdk.add_message("s", "assistant", parts=parts, options=options, peer_id="bot")["message_count"] == 2
    reply = sdk.get_session_context("s")["messages"][1]
    assert [part["type"] for part in reply["parts"]] == ["text", "context", "image_url", "tool"]
    assert reply["parts"][3]["tool_output"] == "a.txt"
    assert (reply["created_at"], reply["turn_id"], reply["peer_id"]) == ("2026-01-02T03:04:05Z", "t", "bot")
    assert "telemetry" not in reply


def test_a_commit_gives_a_task_an_archive_and_an_overview(sdk):
    assert sdk.batch_add_messages("s", talk(6), {"telemetry": True})["added"] == 6
    task_id = sdk.commit_session("s", 2, {"event_tags": ["team=a"], "telemetry": True})["task_id"]
    eventually(lambda: sdk.get_task(task_id)["status"] == "completed")
    assert "memories_extracted" in sdk.get_task(task_id)["result"]
    assert [task["task_id"] for task in sdk.list_tasks("session_commit", "completed", "s")] == [task_id]
    assert sdk.list_tasks(status="failed") == []
    assert sdk.get_task("unknown") is None
    with pytest.raises(errors.PermissionDeniedError):
        sdk.cancel_task(task_id)
    assert texts(sdk.get_session_archive("s", "archive_001")["messages"]) == [f"message {n}" for n in range(4)]
    context = sdk.get_session_context("s")
    assert "message 0" in context["latest_archive_overview"]
    assert texts(context["messages"]) == ["message 4", "message 5"]


def test_a_commit_can_keep_turns(sdk):
    sdk.batch_add_messages("s", talk(6))
    with pytest.raises(errors.InvalidArgumentError):
        sdk.commit_session("s", options={"retention_mode": "turn_budget", "keep_recent_turn_count": -1})
    assert sdk.commit_session("s", options={"retention_mode": "turn_budget", "keep_recent_turn_count": 1})["archived"]
    assert sdk.get_session("s")["message_count"] == 2


@pytest.mark.parametrize("name", ["plain", "a b", "会话:1", "a/b", "50% off?#"])
def test_a_session_handle_does_all_that_it_offers(sdk, name):
    session = sdk.session(name)
    session.add_message("user", "first")
    session.batch_add_messages([{"role": "assistant", "content": "second"}])
    assert session.load()["session_id"] == name
    assert texts(session.get_session_context()["messages"]) == ["first", "second"]
    assert session.commit()["archived"]
    assert session.commit_async()["reason"] == "no_messages"
    assert texts(session.get_archive("archive_001")["messages"]) == ["first", "second"]
    session.delete()
    assert sdk.list_sessions() == []


def test_a_user_is_erased(sdk, session_id):
    sdk.add_message("s", "user", "forget me")
    sdk.admin_remove_user("sdk", session_id)
    assert sdk.list_sessions() == []


def test_the_async_client_appends_side_by_side(daemon, session_id):
    async def run():
        client = AsyncHTTPClient(url=daemon.url)
        await client.initialize()
        await asyncio.gather(*(client.add_message(session_id, "user", str(n)) for n in range(40)))
        context = await client.get_session_context(session_id)
        await client.close()
        return context

    assert sorted(map(int, texts(asyncio.run(run())["messages"]))) == list(range(40))
