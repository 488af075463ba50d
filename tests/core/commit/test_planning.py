import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.chat import call, conversations, result, steps, system, turns, user, words
from support.timelines import timeline
from turnkeep import InvalidArgument
from turnkeep.core.commit.chunking import chunks_of
from turnkeep.core.commit.retention import plan_prefix, plan_retention
from turnkeep.core.policies import Retention

retentions = st.builds(Retention, keep_recent_count=st.integers(0, 12)) | st.builds(
    Retention,
    retention_mode=st.just("turn_budget"),
    keep_recent_turn_count=st.integers(1, 4),
    retained_message_token_budget=st.sampled_from([0, 50, 300, 2000, 12_000]),
    min_raw_tail_steps=st.integers(0, 3),
)


def by_turns(budget, count=3, tail=1):
    return Retention(
        retention_mode="turn_budget",
        keep_recent_turn_count=count,
        retained_message_token_budget=budget,
        min_raw_tail_steps=tail,
    )


def staying(chat, retention):
    live = timeline(chat)
    plan = plan_retention(live, retention)
    units = [unit for i, unit in enumerate(live.units) if i >= plan.boundary or i == plan.anchor or unit.pinned]
    return [message.body for unit in units for message in unit.messages]


@given(conversations(), retentions, st.sampled_from([1, 100, 500, 64_000]))
def test_chunks_and_the_live_tail_partition_the_log(chat, retention, budget):
    live = timeline(chat)
    plan = plan_retention(live, retention)
    chunks = chunks_of(live, plan, 0, budget)
    tail = live.messages[live.start_of(plan.boundary) :]
    assert [m.body for chunk in chunks for m in chunk.messages] + [m.body for m in tail] == chat
    for chunk in chunks:
        alone = len({live.unit_of(message.seq - 1) for message in chunk.messages}) == 1
        assert alone or sum(message.tokens for message in chunk.messages) <= budget
        assert {m.seq for m in live.messages[: chunk.messages[-1].seq] if m.pinned} <= set(chunk.carry)


@given(conversations(), retentions, st.sampled_from([1, 100, 500]))
def test_no_boundary_parts_a_call_from_the_results_that_follow_it(chat, retention, budget):
    live = timeline(chat)
    for chunk in chunks_of(live, plan_retention(live, retention), 0, budget):
        end = chunk.messages[-1].seq
        start = max((i for i in range(end) if chat[i]["role"] != "tool"), default=0)
        waiting = {c["id"] for c in chat[start].get("tool_calls", ())} - {
            m.get("tool_call_id") for m in chat[start:end]
        }
        assert not waiting or (end < len(chat) and chat[end].get("tool_call_id") not in waiting)


@given(conversations(), retentions.filter(lambda retention: retention.retention_mode))
def test_turn_budget_keeps_the_anchor_and_the_final_step(chat, retention):
    kept = staying(chat, retention)
    last_query = max((i for i, message in enumerate(chat) if message["role"] == "user"), default=-1)
    assert last_query < 0 or chat[last_query] in kept
    final = max((i for i, message in enumerate(chat) if message["role"] == "assistant"), default=-1)
    if final > last_query:
        assert kept[final - len(chat) :] == chat[final:]


@given(conversations(), retentions.filter(lambda retention: retention.retention_mode))
def test_what_stays_is_within_the_budget_unless_reported(chat, retention):
    live = timeline(chat)
    plan = plan_retention(live, retention)
    units = [unit for i, unit in enumerate(live.units) if (i >= plan.boundary or i == plan.anchor) and not unit.pinned]
    assert plan.budget_exceeded or sum(unit.tokens for unit in units) <= retention.retained_message_token_budget


def test_a_count_is_widened_only_to_keep_a_step_whole():
    chat = [user(), *steps(1), call("a", "b"), result("a"), result("b")]
    assert staying(chat, Retention(keep_recent_count=1)) == chat[-3:]
    assert staying(chat, Retention(keep_recent_count=3)) == chat[-3:]


def test_an_open_step_stays_and_an_abandoned_one_does_not():
    assert staying([user(), call("a")], Retention()) == [call("a")]
    assert staying([user(), call("a"), user()], Retention()) == []


def test_the_last_turns_that_fit_stay_beside_the_system_prompt():
    chat = [system(words(5000)), *turns(6, size=100)]
    assert staying(chat, by_turns(12_000)) == [chat[0], *chat[-6:]]
    assert staying(chat, by_turns(260)) == [chat[0], *chat[-4:]]


def test_a_long_turn_keeps_its_anchor_and_its_latest_steps():
    chat = [*turns(1), user("The task."), *steps(30, size=100)]
    assert staying(chat, by_turns(400)) == [user("The task."), *chat[-4:]]
    assert staying(chat, by_turns(0, tail=3)) == [user("The task."), *chat[-6:]]
    assert plan_retention(timeline(chat), by_turns(0, tail=3)).budget_exceeded


def test_chunks_end_between_turns_unless_a_turn_is_too_large():
    live = timeline([*turns(4, size=100), user(), *steps(6, size=100)])
    chunks = chunks_of(live, plan_retention(live, Retention()), 0, 300)
    assert [chunk.anchor for chunk in chunks] == [None, 9, 9, 9, None]
    assert [[message.seq for message in chunk.carried] for chunk in chunks] == [[], [], [9], [9], [9]]


def test_a_boundary_inside_a_step_names_the_nearest_valid_ones():
    with pytest.raises(InvalidArgument, match="'m1' and 'm4'"):
        plan_prefix(timeline([user(), call("a", "b"), result("a"), result("b")]), 3)
