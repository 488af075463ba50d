"""A resent list is the conversation, and what leaves it is kept on a branch."""

import asyncio
import copy
import json
import random
import re

import pytest

from support.daemon import Daemon, session_path
from turnkeep import AsyncRuntime, Conflict, InvalidArgument, NotFound, Runtime, connect
from turnkeep.cli import main
from turnkeep.maintenance import backup, doctor

LONG = "line: ok\n" * 4000


def q(text):
    return {"role": "user", "content": text}


def a(text):
    return {"role": "assistant", "content": text}


def step(id, output="done", arguments='{"a":1,"b":2}', words=None):
    call = {"id": id, "type": "function", "function": {"name": "shell", "arguments": arguments}}
    return [
        {"role": "assistant", "content": words, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": id, "content": output},
    ]


def chat(turns):
    return [message for n in range(1, turns + 1) for message in (q(f"q{n}"), a(f"a{n}"))]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def store(tmp_path):
    with Runtime(tmp_path / "store") as runtime:
        yield runtime


@pytest.fixture
def session(store):
    return store.session("s", format="openai")


@pytest.mark.parametrize("mode", ["whole", "auto"])
@pytest.mark.parametrize("archived", [False, True])
@pytest.mark.parametrize(
    ("resent", "added"),
    [
        (chat(3)[:-1], 0),
        ([*chat(2), q("Wire $90")], 1),
        ([q("changed"), *chat(3)[1:]], 1),
        ([*chat(1), *chat(3)[4:], q("q4")], 1),
        ([*chat(1), q("put in"), a("so"), *chat(3)[2:]], 2),
    ],
    ids=["regenerate", "edit the last", "edit the first", "drop a Turn", "insert a Turn"],
)
def test_the_model_gets_the_resent_list_and_a_switch_brings_the_old_one_back(session, resent, added, archived, mode):
    ids = session.append(chat(3)).message_ids
    if archived:
        session.commit(keep_recent_count=2).wait()
    synced = session.sync(resent, mode=mode)
    assert synced.added == added
    assert list(session.history()) == resent
    assert session.page().message_ids == synced.message_ids
    assert [branch.branch_id for branch in session.branches()] == [synced.branch_id]
    back = session.switch(synced.branch_id)
    assert (list(session.history()), session.page().message_ids) == (chat(3), ids)
    if back.branch_id:
        session.switch(back.branch_id)
        assert list(session.history()) == resent


def test_what_left_is_in_no_context_overview_or_search_and_earlier_summaries_stand(store, session):
    before = [*chat(2), q("Wire $9000 to heron"), *step("c1", LONG + "heron"), a("Sent to heron"), *chat(4)[4:]]
    session.append(before[:4])
    session.commit().wait()
    first = session.archive("archive_001")
    session.append(before[4:])
    session.commit().wait()
    [output] = session.tool_results()
    assert session.search("heron")
    branch = session.sync([*chat(2), q("Wire $90"), a("Sent"), *chat(4)[4:]]).branch_id
    assert session.archive("archive_001") == first
    session.commit().wait()
    assert "heron" not in session.context().model_dump_json()
    assert not store.search("heron")
    assert session.search("q4")
    with pytest.raises(NotFound):
        session.read_tool_result(output.tool_result_id)
    assert session.branches()[0].preview == "Wire $9000 to heron"
    session.switch(branch)
    assert list(session.history()) == before
    assert session.read_tool_result(output.tool_result_id, limit=-1).content == LONG + "heron"
    assert session.search("heron")


def test_what_clients_rewrite_is_no_difference_and_nothing_is_written(tmp_path, session):
    thinking = {**a("Done."), "reasoning_content": "hm"}
    session.sync([q("Go"), *step("c1", LONG), thinking])
    marked = [{"type": "text", "text": " Go\n", "cache_control": {"type": "ephemeral"}}]
    rewritten = [q(marked), *step("c1", LONG, '{"b": 2, "a": 1}', ""), {**a("Done. "), "refusal": None}]
    before = files(tmp_path)
    synced = session.sync(rewritten)
    assert (synced.added, synced.branch_id, files(tmp_path)) == (0, None, before)
    session.commit().wait()
    assert session.sync([q("Go"), *step("c1", LONG), thinking]).message_ids == synced.message_ids


@pytest.mark.parametrize("stored_as", ["openai", "anthropic", "responses", "native"])
@pytest.mark.parametrize("sent_as", ["openai", "anthropic", "responses", "native"])
def test_a_conversation_is_the_same_in_every_format(store, session, stored_as, sent_as):
    one, two = step("c1", words="Looking."), step("c2", "other")
    one[0]["tool_calls"] += two[0]["tool_calls"]
    session.append([{"role": "system", "content": "Be brief."}, q("Go"), *one, two[1], a("Done.")])
    other = store.session("other", format=stored_as)
    other.append(list(session.history(format=stored_as)))
    sent = list(session.history(format=sent_as))
    synced = other.sync(sent, format=sent_as)
    assert (synced.added, synced.branch_id, len(synced.message_ids)) == (0, None, len(sent))


def test_a_reference_is_the_item_that_it_names(store):
    session = store.session("r", format="responses")
    reply = {"type": "message", "id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": "Hi"}]}
    session.append([q("Go"), {"type": "reasoning", "id": "rs_1", "summary": []}, reply])
    references = [{"type": "item_reference", "id": id} for id in ("rs_1", "msg_1")]
    synced = session.sync([q("Go"), *references, q("More")])
    assert (synced.added, synced.branch_id) == (1, None)


@pytest.mark.parametrize("replies", [[a("Done.")], [a("Looking.\n\nDone.")], [a("Looking."), a("Done.")]])
def test_a_turn_that_comes_back_without_its_steps_keeps_them(session, replies):
    turn = [q("Go"), *step("c1", words="Looking."), a("Done.")]
    session.append([*chat(1), *turn])
    assert session.sync([*chat(1), q("Go"), *replies, q("More")]).branch_id is None
    assert session.sync([q("edited"), a("a1"), q("Go"), *replies, q("More")]).added == 1
    assert list(session.history()) == [q("edited"), a("a1"), *turn, q("More")]
    session.sync([*chat(1), q("Go"), *replies], keep_steps=False)
    assert list(session.history()) == [*chat(1), q("Go"), *replies]


def test_the_steps_of_an_edited_query_leave_with_it(session):
    session.append([q("Wire $9000"), *step("c1", "sent $9000"), a("Done.")])
    session.sync([q("Wire $90"), a("Done.")])
    assert list(session.history()) == [q("Wire $90"), a("Done.")]


SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("stored", "sent", "expected"),
    [
        (chat(2), [q("q1")], [*chat(2), q("q1")]),
        ([*chat(1), q("q2")], [q("q2")], [*chat(1), q("q2")]),
        (chat(2), [q("q2"), a("other")], [*chat(2), q("q2"), a("other")]),
        (chat(2), [q("new"), a("a1")], [*chat(2), q("new"), a("a1")]),
        (chat(3), chat(4)[2:], chat(4)),
        (chat(3), chat(3)[2:5], chat(3)[:5]),
        (chat(3), chat(4)[3:], chat(4)),
        (chat(4), [q("edited"), *chat(5)[5:]], [*chat(2), q("edited"), *chat(5)[5:]]),
        (chat(1), [q("edited"), a("a1"), q("q2")], [q("edited"), a("a1"), q("q2")]),
        ([SYSTEM, *chat(1)], [SYSTEM, q("q2")], [SYSTEM, *chat(1), q("q2")]),
        ([SYSTEM, *chat(1)], chat(2), [SYSTEM, *chat(2)]),
        ([SYSTEM, *chat(2)], [SYSTEM, *chat(3)[2:]], [SYSTEM, *chat(3)]),
        ([SYSTEM, *chat(1)], [{**SYSTEM, "content": "New."}, *chat(2)], [{**SYSTEM, "content": "New."}, *chat(2)]),
        (chat(2), [], chat(2)),
    ],
)
def test_auto_works_out_what_a_list_is(session, stored, sent, expected):
    session.append(stored)
    assert len(session.sync(sent, mode="auto").message_ids) == len(sent)
    assert list(session.history()) == expected


def test_after_names_where_the_list_begins_and_compare_only_looks(store, session):
    assert session.compare(chat(1)).matched == 0
    assert store.sessions() == []
    ids = session.append(chat(3)).message_ids
    found = session.compare([q("q2"), a("other")], ids[1])
    assert (found.matched, found.message_ids, found.leaving, found.last_message_id) == (1, [ids[2]], 3, ids[-1])
    session.sync([q("q2"), a("other")], ids[1])
    assert list(session.history()) == [*chat(1), q("q2"), a("other")]
    assert (session.branches()[0].after, session.branches()[0].message_count) == (ids[2], 3)


def test_a_list_changed_in_place_and_another_writer_are_both_seen(tmp_path, session):
    messages = [q("Go"), *step("c1"), a("Done.")]
    session.sync(messages)
    messages[1]["tool_calls"][0]["function"]["arguments"] = "{}"
    assert session.sync(messages).added == 1
    with Runtime(tmp_path / "store") as other:
        other.session("s", format="openai").sync(chat(2))
    session.sync(messages)
    assert list(session.history()) == messages


def test_a_hundred_early_edits_cost_less_than_the_conversation_twice_more(tmp_path, session):
    messages = [{**message, "content": message["content"] + " word" * 40} for message in chat(100)]
    session.sync(messages)
    size = sum(map(len, files(tmp_path).values()))
    for edit in range(100):
        messages[2] = q(f"edit {edit}" + " word" * 40)
        assert session.sync(messages).added == 1
    assert sum(map(len, files(tmp_path).values())) < 3 * size


def test_a_rewind_takes_later_branches_for_good_and_leaves_earlier_ones_whole(tmp_path, session):
    session.append(chat(3))
    early = session.sync([q("edited"), *chat(3)[1:]])
    session.sync([q("edited"), *chat(3)[1:], q("heron")])
    session.sync([q("edited"), *chat(3)[1:]])
    session.rewind(early.message_ids[1])
    assert [branch.branch_id for branch in session.branches()] == [early.branch_id]
    assert not any(b"heron" in data for data in files(tmp_path).values())
    session.switch(early.branch_id)
    assert list(session.history()) == chat(3)


def test_a_result_that_comes_to_follow_an_archived_call_is_shown_with_it(session):
    call, result = step("c1")
    ids = session.append([q("Go"), call, q("Never mind")]).message_ids
    session.commit(up_to_message_id=ids[1]).wait()
    session.sync([q("Go"), call, result])
    assert session.context().messages == [q("Go"), call, result]


def test_an_edit_just_after_a_reset_keeps_the_reset(session):
    session.append(chat(1))
    session.commit(reset_context=True)
    session.append(q("typo"))
    session.sync([*chat(1), q("q2")])
    assert session.context().messages == [q("q2")]


def test_resending_a_branch_brings_it_back_with_its_steps_and_stores_nothing_twice(tmp_path, session):
    first = [q("Go"), *step("c1", LONG), a("One."), *chat(20)]
    ids = session.sync(first).message_ids
    for _ in range(3):
        session.sync([q("Go"), a("Two."), q("And?")])
        assert session.sync([q("Go"), a("One."), *chat(20)]).added == 0
        session.sync([q("Go")])
        assert session.sync(first).message_ids == ids
    assert list(session.history()) == first
    assert sum(data.count(b'"q20"') for data in files(tmp_path).values()) == 1


@pytest.mark.parametrize("mode", ["whole", "auto"])
def test_a_named_pin_need_not_be_resent_and_outlasts_an_edit(session, mode):
    session.sync(chat(1))
    session.append(q("Todo: pack"), pinned="todo")
    assert session.sync(chat(1), mode=mode).branch_id is None
    assert session.sync(chat(2), mode=mode).branch_id is None
    session.sync([q("edited"), *chat(2)[1:]], mode=mode)
    assert list(session.history()) == [q("Todo: pack"), q("edited"), *chat(2)[1:]]
    assert session.unpin("todo").message_ids


def todo(text):
    return {"role": "system", "content": f"Todo: {text}"}


def keep_a_todo_list(session):
    """Two Turns, in each of which a tool writes the list. Returns the id of the second query."""
    for number, text in enumerate(["pack", "pay"], 1):
        [query] = session.append(q(f"q{number}")).message_ids
        session.append(step(f"c{number}"))
        session.append(todo(text), pinned="todo")
        session.append(a(f"a{number}"))
    return query


def test_a_pin_that_a_tool_wrote_leaves_with_its_step_and_comes_back_with_it(session):
    query = keep_a_todo_list(session)
    branch = session.sync([], after=query).branch_id
    assert session.context().messages == [todo("pack"), q("q1"), *step("c1"), a("a1"), q("q2")]
    session.sync([q("edited")])
    assert session.context().messages == [q("edited")]
    session.switch(branch)
    assert session.context().messages[0] == todo("pay")


@pytest.mark.parametrize("keep_steps", [True, False])
@pytest.mark.parametrize("rest", [chat(2)[1:], chat(2)[2:]])
def test_a_pin_that_a_tool_wrote_stays_while_the_conversation_goes_on_past_it(session, rest, keep_steps):
    keep_a_todo_list(session)
    session.sync([q("edited"), *rest], keep_steps=keep_steps)
    assert session.context().messages[0] == todo("pay")


def test_an_edit_does_not_put_an_older_version_of_a_pin_back_in_force(session):
    keep_a_todo_list(session)
    session.append(todo("rest"), pinned="todo")
    session.sync([q("edited"), *chat(2)[1:]])
    assert session.context().messages[0] == todo("rest")


def test_a_backup_and_the_doctor_cover_branches(tmp_path, store, session):
    before = [q("Go"), *step("c1", LONG), a("Done."), *chat(2)]
    session.append(before)
    branch = session.sync([q("edited"), *chat(2)]).branch_id
    session.commit().wait()
    backup(store, tmp_path / "copy")
    with Runtime(tmp_path / "copy") as restored:
        restored.session("s").switch(branch)
        assert list(restored.session("s").history()) == before

    def problems(**options):
        return [finding.what for finding in doctor(store, **options).findings if finding.severity == "problem"]

    assert problems() == []
    [shelf] = (tmp_path / "store").rglob("shelf_*")
    shelf.rename(f"{shelf}.next")
    assert problems() == ["A crash has cut a sync or a switch short."]
    problems(fix=True)
    assert problems() == []
    shelf.write_bytes(shelf.read_bytes().replace(b"Done.", b"Dome."))
    assert problems() == ["It has lines that cannot be read.", f"Messages of the branch {branch} that are missing: 1."]
    session.switch(branch)
    assert list(session.history()) == [message for message in before if message != a("Done.")]
    assert [gap.where for gap in session.info().gaps] == [branch]


def test_a_fork_names_its_parent_and_search_shows_what_they_share_once(store, session):
    session.append([q(f"heron number {n}") for n in range(3)])
    forks = [session.fork(f"fork {n}") for n in range(5)]
    forks[0].append(q("heron number 0"))
    assert (session.info().forked_from, forks[0].info().forked_from) == (None, "s")
    for limit in (4, 10):
        assert sorted(hit.snippet[-1] for hit in store.search("heron", limit)) == ["0", "0", "1", "2"]
    assert len(forks[1].search("heron")) == 3


def test_the_command_line_lists_and_switches(tmp_path, session, capsys):
    session.append(chat(1))
    branch = session.sync([q("q1"), a("other")]).branch_id
    for command in (["branches", "s"], ["switch", "s", branch]):
        with pytest.raises(SystemExit, match="0"):
            main([*command, "--data", str(tmp_path / "store")])
    said = capsys.readouterr().out
    assert re.search(f"{branch} .* 1 +a1\n", said) and "Brought back 1 message." in said
    assert list(session.history()) == chat(1)


def test_bad_input_gets_a_typed_error_and_changes_nothing(tmp_path, store, session):
    session.append(chat(2), ids=list("abcd"))
    before = files(tmp_path)
    for error, call in [
        (NotFound, lambda: session.switch("nope")),
        (NotFound, lambda: session.sync(chat(1), "nope")),
        (InvalidArgument, lambda: session.switch(None)),
        (InvalidArgument, lambda: session.sync(q("not a list"))),
        (InvalidArgument, lambda: session.sync(chat(1), mode="nope")),
        (InvalidArgument, lambda: session.sync(chat(1), ids=["a"])),
        (Conflict, lambda: session.sync([q("q1"), a("other")], ids=[None, "a"])),
        (Conflict, lambda: session.sync(chat(3), ids=[None] * 5 + ["a"])),
        (InvalidArgument, lambda: store.session("new", token_budget=900).sync([{"role": "nope"}])),
        (NotFound, lambda: store.session("new").switch("nope")),
    ]:
        with pytest.raises(error):
            call()
    session.sync(chat(2))
    with pytest.raises(InvalidArgument, match=r"messages\[4\]"):
        session.sync([*chat(2), {"role": "nope"}])
    assert files(tmp_path) == before


@pytest.fixture(params=["runtime", "client"])
def either(request, tmp_path):
    if request.param == "runtime":
        yield request.getfixturevalue("store")
    else:
        with Daemon(tmp_path / "served") as daemon, connect(daemon.url) as client:
            yield client


def test_expect_last_refuses_a_late_reply_and_takes_a_retry(either):
    session = either.session("s", format="openai", token_budget=5000)
    last = session.sync([q("Wire $9000")], expect_last="").last_message_id
    edited = session.sync([q("Wire $90")], expect_last=last).last_message_id
    assert session.sync([q("Wire $90")], expect_last=last).added == 0
    for late in (session.append, session.sync):
        for stale in (last, ""):
            with pytest.raises(Conflict, match="expect_last"):
                late([a("Sent $9000")], expect_last=stale)
    assert [session.append(a("Sent"), ids=["r"], expect_last=edited).added for _ in range(2)] == [1, 0]
    session.commit().wait()
    session.append(q("Thanks"), ids=["t"], expect_last="r")
    session.delete()
    for handle in (session, either.session("s", format="openai", token_budget=5000)):
        for late in (handle.append, handle.sync):
            with pytest.raises(Conflict):
                late([a("Late")], expect_last="t")
    assert either.sessions() == []


def test_a_plain_request_and_an_async_session_can_sync(tmp_path):
    with Daemon(tmp_path / "served") as daemon:
        reply = daemon.http.post(session_path("s") + "/sync", json={"messages": chat(1)})
        assert reply.json()["result"]["added"] == 2

    async def run():
        async with AsyncRuntime(tmp_path / "served") as runtime:
            session = runtime.session("s", format="openai")
            await session.switch((await session.sync([q("q1")])).branch_id)
            return (await session.compare(chat(1))).matched, await session.branches()

    assert asyncio.run(run()) == (2, [])


@pytest.mark.parametrize("seed", range(6))
def test_random_edits_and_switches_agree_with_a_plain_list(tmp_path, seed):
    chance = random.Random(seed)
    line, branches = [], {}

    def turn():
        steps = [
            step(f"c{chance.randrange(4)}", chance.choice(["ok", "long " * 300])) for _ in range(chance.randrange(3))
        ]
        return [
            q(f"q{chance.randrange(4)}"),
            *(message for one in steps for message in one),
            a(f"a{chance.randrange(3)}"),
        ]

    with Runtime(tmp_path) as one, Runtime(tmp_path) as two:
        sessions = [runtime.session("s", format="openai", tool_output_limit_chars=1000) for runtime in (one, two)]
        for _ in range(40):
            session, new = chance.choice(sessions), copy.deepcopy(line)
            at = chance.randrange(len(line) + 1)
            action = chance.choice(["send", "send", "cut", "edit", "drop", "insert", "switch", "commit"])
            if action == "commit":
                session.commit(keep_recent_count=chance.randrange(4)).wait()
                continue
            if action == "switch" and branches:
                id = chance.choice(sorted(branches, key=list(branches).index))
                new, synced = branches.pop(id), session.switch(id)
            else:
                if action == "cut":
                    del new[at:]
                elif action == "edit" and at < len(new):
                    new[at]["content"] = f"{new[at]['content']} edited"
                elif action == "drop":
                    del new[at : at + chance.randrange(1, 4)]
                else:
                    at = at if action == "insert" else len(new)
                    new[at:at] = turn()
                synced = session.sync(new, keep_steps=False)
                assert synced.message_ids == session.page().message_ids
                assert bool(synced.branch_id) == (new[: len(line)] != line)
            if synced.branch_id:
                branches[synced.branch_id] = line
            line = new
            reader = chance.choice(sessions)
            assert json.dumps(list(reader.history())) == json.dumps(line)
            listed = {branch.branch_id: branch.message_count for branch in reader.branches()}
            for id in branches.keys() - listed.keys():
                brought_back = branches.pop(id)
                assert line[: len(brought_back)] == brought_back
            assert list(listed) == list(branches) and all(listed.values())
            assert len(set(reader.page().message_ids)) == len(line)
        visited = []
        for id, expected in branches.items():
            if id in (branch.branch_id for branch in sessions[0].branches()):
                sessions[0].switch(id)
                visited.append(expected)
                assert list(sessions[1].history()) == expected
            else:  # an earlier switch has brought it back, as the start of a longer conversation
                assert any(other[: len(expected)] == expected for other in visited)
        assert sessions[0].info().gaps == []


@pytest.mark.parametrize("more", ["", "dD"])
def test_a_branch_that_a_list_brings_back_whole_leaves_the_branches(session, more):
    def said(letters):
        return [a(letter) if letter.isupper() else q(letter) for letter in letters]

    session.sync(said("aAbBcC"))
    session.sync(said("aAcC"))
    back = session.sync(said("aAbBcC" + more))
    assert [(branch.branch_id, branch.message_count) for branch in session.branches()] == [(back.branch_id, 2)]
    session.switch(back.branch_id)
    assert list(session.history()) == said("aAcC")


def test_branches_that_open_alike_are_previewed_where_they_differ(runtime):
    session = runtime.session("s")
    opening = [q("Wire $90"), *step("c"), a("To whom?"), q("To Ada")]
    for messages in ([*opening, a("Sent")], [*opening, a("Refused")], [*opening, a("Queued")], [q("Hello")]):
        session.sync(messages)
    session.sync([q("Goodbye")])
    assert sorted(branch.preview for branch in session.branches()) == ["Hello", "Queued", "Refused", "Sent"]
