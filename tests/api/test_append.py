import datetime
import json
import os
import stat
import subprocess

import pytest

from support.chat import call, folder, python, reply, result, steps, system, text_of, turns, user, words
from turnkeep import Conflict, InvalidArgument, Runtime, TooLarge, UnsupportedFormat


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def test_messages_come_back_as_they_went_in(data):
    odd = {"role": "assistant", "content": [{"type": "text", "text": "é", "x": 1}], "audio": {"n": 10**30, "f": 0.1}}
    chat = [system(), user(), odd, call("a"), result("a") | {"name": "lookup"}]
    with Runtime(data) as runtime:
        runtime.session("s").append(chat)
    with Runtime(data) as runtime:
        session = runtime.session("s")
        assert list(session.history()) == chat
        assert list(session.history(last=2)) == chat[-2:]
        assert list(session.history(last=0)) == []


def test_the_host_may_change_what_it_sent_and_what_it_got(runtime):
    session, chat = runtime.session("s"), [user(), call("a"), result("a")]
    session.append(sent := json.loads(text_of(chat)))
    sent[1]["tool_calls"].clear()
    for messages in (list(session.history()), session.context().messages):
        messages[0]["content"] = "changed"
        messages[1]["tool_calls"][0]["function"]["name"] = "changed"
        messages.clear()
    session.context(format="native").messages[0]["parts"][0]["text"] = "changed"
    assert list(session.history()) == session.context().messages == chat
    assert "changed" not in text_of(session.context(format="native").messages)


def test_the_same_id_is_stored_once_across_commits_and_restarts(data):
    with Runtime(data) as runtime:
        session = runtime.session("s")
        session.append(user("once"), ids=["one"])
        for batch in range(40):
            session.append(turns(20), ids=[f"{batch}-{n}" for n in range(40)])
            session.commit()
    with Runtime(data) as runtime:
        session = runtime.session("s")
        assert session.append(user("once"), ids=["one"]).added == 0
        assert session.append(turns(20), ids=[f"39-{n}" for n in range(40)]).added == 0
        assert session.append(user("once"), ids=["two"]).added == 1
        assert list(session.history()).count(user("once")) == 2


@pytest.mark.parametrize("harm", [os.remove, lambda path: path.write_bytes(path.read_bytes()[:-9] + b"\xff" * 9)])
def test_ids_are_still_known_after_their_index_is_lost(data, harm):
    ids = [str(n) for n in range(1200)]
    with Runtime(data) as runtime:
        runtime.session("s").append(turns(600), ids=ids)
        runtime.session("s").commit()
    harm(folder(data) / "ids.bin")
    with Runtime(data) as runtime:
        assert runtime.session("s").append(turns(600), ids=ids).added == 0


def test_the_same_id_with_other_content_is_a_conflict_and_stores_nothing(runtime):
    session = runtime.session("s")
    session.append(user("one"), ids=["a"])
    with pytest.raises(Conflict, match=r"messages\[1\].*'a'"):
        session.append([user("new"), user("other")], ids=["b", "a"])
    with pytest.raises(Conflict):
        session.append([user("x"), user("y")], ids=["c", "c"])
    assert session.append([user("x"), user("x")], ids=["d", "d"]).added == 1
    assert list(session.history()) == [user("one"), user("x")]


def test_a_retry_is_compared_with_what_was_sent_not_with_its_preview(runtime):
    session, chat = runtime.session("s"), [call("a"), result("a", words(9000))]
    session.append(chat, ids=["1", "2"])
    assert session.append(chat, ids=["1", "2"]).added == 0
    with pytest.raises(Conflict):
        session.append(result("a", words(4000) + " x " + words(5000)), ids=["2"])


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ({"role": "robot", "content": "x"}, "role"),
        ({"role": "user", "content": 5}, "content"),
        ({"role": "user"}, "content"),
        ({"role": "tool", "content": "x"}, "tool_call_id"),
        ({"role": "assistant", "tool_calls": [{"id": "a"}]}, r"tool_calls\[0\].function"),
        ({"role": "user", "parts": []}, "native"),
        ({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}, "anthropic"),
        ({"type": "function_call", "call_id": "a"}, "responses"),
        ({"role": "user", "content": "x", "extra": nested(5000)}, "nested deeper"),
        ({"role": "user", "content": "x", "extra": float("nan")}, "extra"),
        ({"role": "user", "content": "x", "extra": {1, 2}}, "extra"),
        ({"role": "user", "content": b"x"}, "bytes"),
        ("just text", "expected an object"),
    ],
)
def test_a_bad_message_is_named_and_its_batch_is_not_stored(runtime, bad, named):
    session = runtime.session("s")
    with pytest.raises(InvalidArgument, match=rf"messages\[1\].*{named}"):
        session.append([user(), bad])
    assert list(session.history()) == []


def test_a_message_over_the_limit_is_refused(runtime):
    with pytest.raises(TooLarge, match="32 MiB"):
        runtime.session("s").append(user("x" * (32 * 2**20 + 1)))


@pytest.mark.parametrize("ids", [["a", "b"], "a", [""], [5], ["x" * 300]])
def test_bad_ids_are_refused(runtime, ids):
    with pytest.raises(InvalidArgument, match="id"):
        runtime.session("s").append(user(), ids=ids)


def test_a_newer_format_version_is_refused_untouched(data):
    data.mkdir()
    (data / "format.json").write_text('{"version": 3}')
    with pytest.raises(UnsupportedFormat, match="version 2"):
        Runtime(data)
    assert os.listdir(data) == ["format.json"]


def test_a_lone_surrogate_is_kept_in_the_history_and_replaced_in_a_context(data):
    chat = [user("half \ud83d an emoji"), call("a", text="\udc00"), result("a", "\ud800" + "😀" * 30_000)]
    with Runtime(data) as runtime:
        runtime.session("s").append(chat, ids=["1", "2", "3"])
    with Runtime(data) as runtime:
        session = runtime.session("s")
        assert list(session.history()) == chat
        for format in ("openai", "native"):
            assert "half \ufffd an emoji" in text_of(session.context(format=format).messages).encode().decode()
        session.commit().wait()
        text_of(session.context().messages).encode()
        assert list(session.history()) == chat


def test_special_tokens_and_a_million_spaces_are_counted_with_no_network_and_no_cache(data, tmp_path):
    code = """if True:
        import socket, sys
        socket.socket.connect = None
        from turnkeep import Runtime
        session = Runtime(sys.argv[1]).session("s")
        session.append([{"role": "user", "content": "<|endoftext|>"}, {"role": "user", "content": " " * 10**6 + "x"}])
        print(session.context(0).stats.active_tokens, "litellm" in sys.modules)
    """
    environment = os.environ | {"TIKTOKEN_CACHE_DIR": str(tmp_path / "empty")}
    tokens, imported = python(code, data, env=environment, stdout=subprocess.PIPE).communicate()[0].split()
    assert 7800 < int(tokens) < 9000
    assert imported == "False"


def test_every_file_is_private_and_every_log_is_json_lines_even_while_in_use(runtime, data):
    session = runtime.session("s")
    for message in [user(), *steps(20), call("z"), result("z", words(9000))]:
        session.append(message)
    assert len([json.loads(line) for line in (folder(data) / "messages.jsonl").read_text().splitlines()]) == 43
    session.commit(1).wait()
    runtime.close()
    assert not [path for path in [data, *data.rglob("*")] if stat.S_IMODE(path.stat().st_mode) & 0o077]


@pytest.mark.parametrize("name", ["..", "../../x", "/etc", "a/b", "A", "会话:1", "a b", ".", "%41", "\0", "x" * 900])
def test_any_name_stays_inside_the_store_and_apart_from_others(runtime, data, name):
    for id in (name, "a", name + "y"):
        runtime.session(id, user=name, account=name).append(user(id + "!"))
    assert list(runtime.session(name, user=name, account=name).history()) == [user(name + "!")]
    assert {entry.session_id for entry in runtime.sessions(user=name, account=name)} == {name, "a", name + "y"}
    assert len(list(data.glob("users/*/*/sessions/*/messages.jsonl"))) == 3
    assert os.listdir(data.parent) == ["data"]


def test_native_fields_are_kept(runtime):
    fields = {"id": "q", "turn_id": "t", "peer_id": "p", "source_message_ids": ["x"], "message_kind": "user_query"}
    session = runtime.session("s", format="native")
    session.append({"role": "user", "content": "hi", **fields}, created_at=datetime.date(2026, 1, 2))
    expected = {"role": "user", "seq": 1, "parts": [{"type": "text", "text": "hi"}], "created_at": "2026-01-02"}
    assert list(session.history()) == [expected | fields]


def test_a_reply_object_of_the_openai_sdk_can_be_appended(runtime):
    from openai.types.chat import ChatCompletionMessage

    session = runtime.session("s")
    session.append(ChatCompletionMessage(role="assistant", content="An answer."))
    assert list(session.history()) == [reply()]
