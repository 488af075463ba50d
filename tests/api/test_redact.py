"""Redaction, checked by searching every file of the store, and removing one message."""

import json
import shutil
import threading

import pytest

from support.daemon import Daemon
from support.provider_rules import check
from support.stores import Crash, cli, fill, on_hooked_disk, traces
from support.summaries import reply, step, user
from turnkeep import InvalidArgument, NotFound, Runtime, TurnkeepError, connect
from turnkeep.maintenance import doctor

CARD = "4111222233334444"


def assert_valid(session):
    for format in ("openai", "anthropic", "responses"):
        context = session.context(format=format)
        check(format, context.messages, context.system)
        assert not context.gaps


def conversation():
    return [
        *user(f"My card is {CARD}."),
        *step("pay", {"card": int(CARD), CARD: {"note": f"no. {CARD}"}}, f"paid with {CARD}\n" + "ok\n" * 9000),
        *reply(f"Charged {CARD}."),
    ]


def test_no_byte_is_left_anywhere_and_all_else_stays(runtime, data):
    session = runtime.session("s", user="ada", title=f"Card {CARD}", metadata={"card": CARD, "team": "a"})
    session.append(user("Before it.") + reply("Yes."))
    session.commit()
    session.append(conversation())
    session.commit().wait()
    session.append([*user("Again"), {"role": "assistant", "content": "Hm.", "reasoning_content": f"It is {CARD}"}])
    last = session.append(user(f"On a branch: {CARD}")).message_ids[0]
    branch = session.remove(last).branch_id
    session.fork("copy").wait()
    runtime.session("other", user="ada").append(user("Nothing here."))
    untouched = runtime.session("other", user="ada").context().epoch
    runtime.session("s", user="bob").append(user(CARD))
    folder = data / "users/default/ada/sessions/s"
    (folder / "damaged").mkdir()
    (folder / "damaged/x").write_bytes(b'\xff{"body":"' + CARD.encode())
    for place in (folder, folder.with_name("other")):
        (place / "messages.jsonl.tmp").write_text(CARD)
    assert runtime.search(CARD, user="ada") and CARD in str(session.context())
    ids, first_summary = session.page().message_ids, session.archive("archive_001").overview

    redacted = runtime.redact(CARD, user="ada")

    assert redacted.session_ids == ["copy", "s"]
    assert traces(data, CARD) == ["users/default/bob/sessions/s/messages.jsonl"]
    session.wait()
    assert not runtime.search(CARD, user="ada") and runtime.search("charged", user="ada")
    assert len(traces(data, CARD)) == 1 and CARD not in str(session.context())
    assert (session.page().message_ids, session.archive("archive_001").overview) == (ids, first_summary)
    history = list(session.history())
    assert history[2] == user("My card is [redacted].")[0]
    arguments = json.loads(history[3]["tool_calls"][0]["function"]["arguments"])
    assert arguments == {"card": "[redacted]", "[redacted]": {"note": "no. [redacted]"}}
    assert history[4]["content"] == "paid with [redacted]\n" + "ok\n" * 9000
    assert (session.info().title, session.info().metadata) == ("Card [redacted]", {"card": "[redacted]", "team": "a"})
    assert runtime.session("other", user="ada").context().epoch == untouched
    session.switch(branch)
    assert list(session.history(1)) == user("On a branch: [redacted]")
    assert_valid(session)
    assert doctor(runtime).healthy


@pytest.mark.parametrize(
    "text", ['pä"ss\\wo/rd', "two\nlines", "🔑key", "a\\\\", 'k": "v', "user", "text", "red", "]x"]
)
@pytest.mark.parametrize("format", ["openai", "anthropic", "responses", "native"])
def test_escaped_and_awkward_texts_go_and_leave_valid_messages(runtime, text, format):
    source = runtime.session("source")
    source.append([*user(f"Use {text}!"), *step("go", {"k": "v", "p": text, "n": json.dumps([text])}, {"echo": text})])
    session = runtime.session("s", format=format)
    session.append(list(source.history(format=format)))
    assert session.redact(text).messages >= 2
    query, call, result = session.history(format="openai")
    arguments = call["tool_calls"][0]["function"]["arguments"]
    json.loads(arguments)
    for said in (query["content"], arguments, result["content"]):
        for form in (text, json.dumps(text)[1:-1], json.dumps(json.dumps(text)[1:-1])[1:-1]):
            assert form not in said
    assert_valid(session)


@pytest.mark.parametrize(
    ("title", "after"),
    [
        ("My card 4111 2222 33", "My card [redacted] was declined."),
        ("My card 4111 2222…", "My card [redacted] was declined."),
        ("My card 4111 2222 3333 4444 was", "My card [redacted] was declined."),
        ("My card", "My card"),
        ("Ticket 4", "Ticket 4"),
    ],
)
def test_a_title_that_was_cut_from_a_message_keeps_no_part_of_the_text(runtime, data, title, after):
    session = runtime.session("s", title=title)
    session.append(user("My card\n4111 2222\n3333 4444 was declined."))
    session.redact("4111 2222\n3333 4444")
    assert session.info().title == after
    assert not traces(data, "4111 2222")


def test_neither_a_resend_nor_a_retry_brings_it_back(data):
    messages, ids = conversation(), list("abcd")
    with Runtime(data) as runtime, Runtime(data) as other:
        runtime.session("s", title=f"Card {CARD}").append(messages, ids=ids)
        other.session("s").sync(messages)
        runtime.session("s").redact("My card")
        runtime.session("s").redact(CARD)
        session = other.session("s", title=f"Card {CARD}")
        assert session.append(messages, ids=ids).added == 0
        call = messages[1]["tool_calls"][0]["function"]
        call["arguments"] = json.dumps(json.loads(call["arguments"]), indent=2)
        synced = session.sync(messages + user("Thanks"))
        assert (synced.added, synced.branch_id) == (1, None)
        fork = session.fork("copy")
        fork.rewind(None)
        assert fork.append(messages, ids=ids).added == 4
        session.sync(user("An edit") + messages[1:])
        session.append(reply("Charged 5111222233334444."))
        assert list(session.history(1)) == reply("Charged 5111222233334444.")
        assert traces(data, CARD) == traces(data, "My card") == []


def test_signed_reasoning_is_never_sent_changed_or_after_a_change(runtime, data):
    def thought(text):
        blocks = [{"type": "thinking", "thinking": text, "signature": "sig"}, {"type": "text", "text": "Done."}]
        return [{"role": "assistant", "content": blocks}]

    session = runtime.session("s", format="anthropic")
    session.append(user("Pay") + thought(f"Use {CARD}") + user("More") + thought("Plain") + user("Go"))
    assert str(session.context().messages).count("signature") == 2
    session.redact(CARD)
    assert "signature" not in str(session.context().messages)
    assert list(session.history())[1]["content"] == [{"type": "text", "text": "Done."}]
    assert traces(data, CARD) == []


def test_encrypted_reasoning_that_has_seen_it_goes_and_leaves_a_valid_context(runtime, data):
    summary = [{"type": "summary_text", "text": "Use their card"}]
    session = runtime.session("s", format="responses")
    session.append(
        [
            *user(f"Pay by {CARD}"),
            {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": "abc"},
            {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "pay", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "Paid"},
        ]
    )
    session.redact(CARD)
    assert_valid(session)
    assert "fc_1" not in str(session.context().messages) and traces(data, "encrypted_content") == []


def test_a_hosts_own_fields_are_masked_and_an_image_is_not(runtime):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA55512345"}}
    own = {"name": "u55512345", "phone": 55512345, "contact": {"id": "55512345"}, "data": "55512345"}
    session = runtime.session("s")
    session.append({"role": "user", "content": [image], **own})
    session.redact("55512345")
    masked = {"name": "anonymous", "phone": "[redacted]", "contact": {"id": "[redacted]"}, "data": "[redacted]"}
    assert list(session.history()) == [{"role": "user", "content": [image], **masked}]


@pytest.mark.parametrize("place", ["field", "block"])
def test_a_hosts_own_object_that_looks_like_a_block_is_masked(runtime, place):
    session, person = runtime.session("s"), {"type": "person", "id": "Ada Byron", "name": "Ada Byron"}
    fields = {"field": {"content": "Hi.", "author": person}, "block": {"content": [{"type": "json", "json": person}]}}
    session.append({"role": "user", **fields[place]})
    assert session.redact("Ada Byron").messages == 1
    assert "Byron" not in str(list(session.history()))


def test_a_summary_under_way_is_dropped(data):
    started, go = threading.Event(), threading.Event()

    def summariser(request):
        started.set()
        go.wait(30)
        return f"Seen: {request!r}"

    with Runtime(data, summariser=summariser) as runtime, Runtime(data, summarise=False) as other:
        session = runtime.session("s")
        session.append(user(f"Card {CARD}") + reply("Noted."))
        session.commit()
        assert started.wait(30)
        other.session("s").redact(CARD)
        go.set()
        session.wait()
        assert "[redacted]" in session.context().latest_archive_overview
    assert traces(data, CARD) == []


def test_a_crash_at_any_point_leaves_all_of_it_or_none(tmp_path):
    with Runtime(tmp_path / "start") as runtime:
        before = json.dumps(list(fill(runtime.session("s"), CARD, turns=1).history()))
        runtime.search(CARD)
    outcomes = set()
    for changes in range(1000):
        data = shutil.copytree(tmp_path / "start", tmp_path / f"run{changes}")
        disk, runtime = on_hooked_disk(data)
        with runtime:
            disk.crash_after(changes)
            try:
                runtime.session("s").redact(CARD)
                break
            except (Crash, TurnkeepError):
                pass
        with Runtime(data, summarise=False, watch=False) as runtime:
            after = json.dumps(list(runtime.session("s", create=False).history()))
        assert after in (before, before.replace(CARD, "[redacted]"))
        assert after == before or traces(data, CARD) == []
        outcomes.add(after)
    assert len(outcomes) == 2 and traces(data, CARD) == []


@pytest.mark.parametrize("text", ["", " \n", None, 4111, "x" * 10_001])
def test_a_bad_text_is_refused(runtime, text):
    for scope in (runtime, runtime.session("s")):
        with pytest.raises(InvalidArgument, match="text"):
            scope.redact(text)
    assert runtime.sessions() == []


def test_through_a_daemon_and_the_command_line(data):
    with Daemon(data) as daemon, connect(daemon.url) as client:
        session = client.session("s", user="ada")
        session.append(user("one-secret two-secret three-secret") + reply("Gone") + reply("Kept"), ids=list("abc"))
        assert session.redact("one-secret").messages == client.redact("two-secret", user="ada").messages == 1
        options = ("--user", "ada", "--url", daemon.url)
        assert "1 session" in cli("redact", "-", "--yes", *options, input="three-secret\r\n").stdout
        assert "Moved 1 message" in cli("remove", "s", "b", *options).stdout
        assert list(session.history()) == user("[redacted] [redacted] [redacted]") + reply("Kept")
    assert traces(data, "-secret") == []


@pytest.mark.parametrize(("id", "gone"), [("q", ["q"]), ("c", ["c", "r"]), ("r", ["r"]), ("a", ["a"])])
def test_a_removed_message_is_only_on_a_branch(runtime, id, gone):
    session = runtime.session("s")
    words = {"q": "heron", "c": "ibis", "r": "egret", "a": "stork"}
    messages = [*user("heron"), *step("look", {"for": "ibis"}, "egret"), *reply("stork"), *user("Next")]
    session.append(messages, ids=[*words, "n"])
    session.commit(1).wait()
    assert session.search(words[id])
    removal = session.remove(id)
    assert removal.message_ids == gone
    assert session.page().message_ids == [other for other in [*words, "n"] if other not in gone]
    for _ in range(2):
        assert words[id] not in str(session.context()) and not session.search(words[id])
        assert_valid(session)
        session.commit(1).wait()
    with pytest.raises(NotFound):
        session.remove(id)
    session.switch(removal.branch_id)
    assert list(session.history()) == messages


def test_a_removal_undoes_neither_a_reset_nor_an_unpin(runtime):
    session = runtime.session("s")
    session.append(user("Old") + reply("Older"), ids=["a", "b"])
    session.commit(reset_context=True)
    session.append(user("Todo"), pinned="todo")
    session.append(user("New"))
    session.unpin("todo")
    session.remove("a")
    assert session.context().messages == user("New")
