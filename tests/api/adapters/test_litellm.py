import asyncio
import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import provider_rules
from support.chat import apart
from turnkeep import InvalidArgument
from turnkeep.adapters.litellm import Recorder


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


def step(*names, id="c", text=None):
    calls = [{"id": f"{id}{n}", "type": "function", "function": {"name": n, "arguments": "{}"}} for n in names]
    results = [{"role": "tool", "tool_call_id": f"{id}{name}", "content": f"from {name}"} for name in names]
    return [{"role": "assistant", "content": text, "tool_calls": calls}, *results]


@pytest.fixture
def session(runtime):
    return runtime.session("s")


@pytest.mark.parametrize("text", [None, "Let me think."])
@pytest.mark.parametrize("others", [(), ("weather",)])
def test_an_internal_tool_is_shown_for_its_turn_and_never_stored(session, text, others):
    recorder, messages = Recorder(session), [user("Hi.")]
    for more in (step("auto_memory_search", *others, text=text), step("map", id="d")):
        messages += more
        shown = recorder.request(messages)["messages"]
        provider_rules.check("openai", shown)
        assert str(shown).count("from auto_memory_search") == 1 and shown[-1]["role"] == "tool"
    messages += [reply("Done."), user("Bye.")]
    assert "auto_memory" not in str(recorder.request(messages)["messages"]) + str(list(session.history()))
    kept = step(*others, text=text) if others else [reply(text)] if text else []
    assert list(session.history()) == [user("Hi."), *kept, *step("map", id="d"), reply("Done."), user("Bye.")]


def test_three_turns_are_kept_without_a_budget(session):
    recorder = Recorder(session)
    recorder.record([message for n in range(5) for message in (user(f"q{n}"), reply(f"a{n}"))])
    recorder.commit().wait()
    policy = session.info().auto_commit_policy
    assert (policy.keep_recent_turn_count, policy.retained_message_token_budget, policy.min_raw_tail_steps) == (
        3,
        6000,
        1,
    )
    assert apart(session.context().messages)[1:3] == [user("q2"), reply("a2")]


@pytest.mark.parametrize("options", [{}, {"token_budget": 8000}])
def test_a_count_replaces_turns_in_commits_by_hand_and_automatic(session, options):
    Recorder(session).record([user("Hi.")])
    recorder, messages = Recorder(session, commit_keep_recent_count=2, **options), []
    while not session.info().commit_count:
        messages += [reply("word " * 500), user("More.")]
        recorder.record(messages)
    assert session.info().message_count == 2
    recorder.record([*messages, reply("Done."), user("Thanks.")])
    recorder.commit()
    assert session.info().message_count == 2


def test_a_budget_replaces_the_three_turns_even_of_an_earlier_recorder(runtime):
    Recorder(runtime.session("s")).record([user("Hi.")])
    Recorder(runtime.session("s"), token_budget=2000).record([reply("Hello.")])
    Recorder(fresh := runtime.session("fresh"), token_budget=2000).record([user("Hi.")])
    assert runtime.session("s").info().auto_commit_policy.retention() == fresh.info().auto_commit_policy.retention()


def test_a_request_is_the_context_with_no_second_trim(session):
    recorder = Recorder(session, recall_tools=False)
    messages = [message for n in range(4) for message in (user(f"q{n}"), reply("word " * 2000))]
    assert asyncio.run(recorder.arequest(messages)) == {"messages": session.context().messages}
    assert recorder.run_tool(step("read_history")[0]["tool_calls"][0]) is None


def test_a_bad_message_is_refused_and_nothing_of_its_batch_is_lost(session):
    recorder, messages = Recorder(session), [user("Hi."), {"role": "robot", "content": "Beep."}]
    with pytest.raises(InvalidArgument, match="role"):
        recorder.record(messages)
    messages[1] = reply("Beep.")
    recorder.record(messages)
    assert list(session.history()) == messages


def test_a_last_reply_that_was_never_recorded_arrives_with_the_next_query(session):
    messages = []
    for _ in range(12):
        messages.append(user("yes"))
        Recorder(session).request(copy.deepcopy(messages))
        messages.append(reply("OK"))
    assert list(session.history()) == messages[:-1]


TURNS = st.tuples(st.sampled_from("ab"), st.integers(0, 2), st.sampled_from(["all", "words", "window", "new"]))


@settings(max_examples=40)
@given(turns=st.lists(st.tuples(TURNS, st.booleans()), max_size=12))
def test_any_mix_of_resending_and_restarts_stores_each_message_once(runtime, turns):
    session = runtime.session()
    recorder, truth = Recorder(session), []
    for (word, steps, way), restart in turns:
        recorder = Recorder(session) if restart else recorder
        words = [message for message in truth if message["role"] != "tool" and message["content"]]
        messages = copy.deepcopy({"all": truth, "words": words, "window": words[-4:], "new": []}[way])
        for more in ([user(word)], *(step("f") for _ in range(steps)), [reply("OK")]):
            messages += more
            truth += more
            recorder.record(messages)
    assert list(session.history()) == truth


def test_what_the_host_chose_on_an_earlier_handle_stays(runtime):
    runtime.session("off", auto_commit_policy=None).info()
    runtime.session("own", auto_commit_policy={"pending_token_threshold": 999}).info()
    for name in ("off", "own"):
        Recorder(runtime.session(name), commit_keep_recent_count=4).record([user("Hi.")])
    assert runtime.session("off").info().auto_commit_policy is None
    policy = runtime.session("own").info().auto_commit_policy
    assert (policy.pending_token_threshold, policy.keep_recent_count) == (999, 4)


def test_results_that_are_resent_in_another_order_are_stored_once(session):
    calls, first, second = step("weather", "map")
    Recorder(session).record([user("Hi."), calls, second, first])
    Recorder(session).record([user("Hi."), calls, first, second, reply("Done.")])
    assert list(session.history()) == [user("Hi."), calls, first, second, reply("Done.")]
