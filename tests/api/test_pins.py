"""Named pins: only the newest of a name is in a context, in any form."""

import json
import random

import pytest

from support.daemon import Daemon
from support.provider_rules import check
from support.summaries import reply, step, user
from turnkeep import InvalidArgument, Runtime, connect


def system(text):
    return [{"role": "system", "content": text}]


def shown(session, *args, **options):
    context = session.context(*args, **options)
    return json.dumps([context.system, context.messages, context.latest_archive_overview])


def test_sixty_versions_leave_one_in_the_context_and_all_in_the_history(runtime):
    session = runtime.session("s")
    for version in range(60):
        session.append(user(f"TODO-{version}-X"), pinned="todo")
    assert session.context().messages == user("TODO-59-X")
    session.commit().wait()
    assert session.info().message_count == 1
    assert shown(session).count("TODO-") == 1
    assert len(list(session.history())) == 60


def test_a_named_system_prompt_stays_at_the_top(runtime):
    session = runtime.session("s")
    session.append(system("Be brief."), pinned="prompt")
    session.append(user("Hi") + reply("Hello"))
    session.commit().wait()
    session.append(user("Again") + reply("Yes"))
    session.append(system("Be kind."), pinned="prompt")
    assert session.context().messages[0] == system("Be kind.")[0]
    assert session.context().messages[-1] == reply("Yes")[0]
    assert "Be brief" not in shown(session)
    assert "Be kind." in str(session.context(format="anthropic").system)


def test_a_retired_result_leaves_the_other_results_of_its_step(runtime):
    session = runtime.session("s")
    calls = [{"id": id, "type": "function", "function": {"name": "f", "arguments": "{}"}} for id in "ab"]
    session.append([*user("Go"), {"role": "assistant", "content": None, "tool_calls": calls}])
    session.append({"role": "tool", "tool_call_id": "a", "content": "OLD-LIST"}, pinned="todo")
    session.append({"role": "tool", "tool_call_id": "b", "content": "WEATHER"})
    assert len(session.unpin("todo").message_ids) == 1
    assert session.unpin("todo").message_ids == []
    check("openai", session.context().messages)
    assert "WEATHER" in shown(session) and "OLD-LIST" not in shown(session)


@pytest.mark.parametrize("name", ["", "x" * 257, 5, ["todo"]])
def test_a_bad_name_is_refused(runtime, name):
    with pytest.raises(InvalidArgument, match="pinned"):
        runtime.session("s").append(user("Hi"), pinned=name)
    with pytest.raises(InvalidArgument, match="name"):
        runtime.session("s").unpin(name)


@pytest.mark.parametrize("format", ["openai", "native"])
def test_the_messages_of_one_append_hold_a_name_together_through_a_daemon(data, format):
    with Daemon(data) as daemon, connect(daemon.url) as client:
        session = client.session("s", format=format)
        session.append(user("OLD"), pinned="todo")
        session.append(user("ONE") + reply("TWO"), pinned="todo")
        assert [word in shown(session) for word in ("OLD", "ONE", "TWO")] == [False, True, True]
        assert len(session.unpin("todo").message_ids) == 2
        assert session.context().messages == []


@pytest.mark.parametrize("seed", range(6))
def test_random_runs_show_just_the_pins_in_force_and_the_same_in_every_process(data, seed):
    chance = random.Random(seed)
    with Runtime(data) as runtime:
        session = runtime.session("s")
        pins, made, points, epochs = {}, [], [], {}  # a point is a message's id, and the pins in force after it
        for turn in range(45):
            act = chance.choice(["pin"] * 4 + ["say"] * 3 + ["unpin", "commit", "commit", "rewind", "fork"])
            name = chance.choice("ab")
            if act == "pin":
                word = f"PIN-{turn}-X"
                messages = chance.choice([system(word), user(word), reply(word), step("todo", {"a": word}, word)])
                session.append(user("Update it.") + messages[:-1])
                pins = pins | {name: word}
                made.append(word)
                points.append([session.append(messages[-1], pinned=name).message_ids[-1], pins])
            elif act == "say" or not points:
                points.append([session.append(user(f"Q{turn}") + reply(f"A{turn}")).message_ids[-1], pins])
            elif act == "unpin":
                session.unpin(name)
                pins = points[-1][1] = {other: word for other, word in pins.items() if other != name}
            elif act == "commit":
                session.commit(keep_recent_count=chance.choice([0, 0, 3])).wait()
            else:
                del points[chance.randrange(len(points)) + 1 :]
                id, pins = points[-1]
                if act == "fork":
                    session = session.fork(up_to_message_id=id)
                else:
                    session.rewind(id)
                session.wait()
            text, context = shown(session), session.context()
            assert {word for word in made if word in text} == set(pins.values())
            check("openai", context.messages)
            earlier = epochs.get(context.epoch, [])
            assert context.messages[: len(earlier)] == earlier
            epochs[context.epoch] = context.messages
            with Runtime(data, summarise=False, watch=False) as restarted:
                fresh = restarted.session(session.id).context()
            assert (fresh.messages, fresh.epoch) == (context.messages, context.epoch)


@pytest.mark.parametrize("before", [[], [{"role": "user", "content": "Plan."}]])
def test_every_item_of_a_whole_reply_shares_the_name_that_it_is_pinned_under(runtime, before):
    items = [{"type": "message", "role": "assistant", "content": text} for text in ("Step one.", "Step two.")]
    session = runtime.session("s", format="responses")
    pinned = session.append([*before, {"output": items}], pinned="plan").message_ids
    assert len(pinned) == len(before) + 2
    assert session.unpin("plan").message_ids == pinned
