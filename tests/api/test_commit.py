import logging

import pytest

from support.chat import apart, call, reply, result, states, steps, system, text_of, turns, user, words
from support.daemon import eventually
from support.provider_rules import check, count_tokens
from turnkeep import BudgetTooSmall, InvalidArgument, Runtime
from turnkeep.core.summary.overview import LEAST_WORDS_TOKENS, LEDGER_TOKENS, NOTES_TOKENS

BY_TURNS = {"retention_mode": "turn_budget", "retained_message_token_budget": 300}


def test_a_commit_moves_messages_from_the_context_to_the_overview(runtime):
    session, chat = runtime.session("s"), [system(), *turns(5)]
    ids = session.append(chat).message_ids
    assert session.commit(keep_recent_count=2).wait().status == "completed"
    context = session.context()
    assert [context.messages[0], *apart(context.messages)[2:]] == [system(), *chat[-2:]]
    assert "FACT-q0" in context.messages[1]["content"] and "built-in" in context.latest_archive_overview
    assert context.covered_through == ids[-3]
    assert list(session.history()) == chat


def test_retention_that_keeps_everything_makes_no_archive_and_calls_no_summariser(data):
    calls = []
    with Runtime(data, summariser=calls.append) as runtime:
        session = runtime.session("s")
        assert session.commit().reason == "no_messages"
        session.append([system(), *turns(2)])
        for retention in ({"keep_recent_count": 50}, {"keep_recent_count": 4}, {"retention_mode": "turn_budget"}):
            commit = session.commit(**retention)
            assert (commit.status, commit.reason, commit.wait()) == ("skipped", "all_within_keep_window", None)
        assert session.archives() == calls == []


def test_pinned_messages_stay_through_every_commit_and_are_in_the_history_once(data):
    chat = [system(), *turns(2), user("Keep this."), *turns(2, start=2)]
    with Runtime(data) as runtime:
        session = runtime.session("s")
        for message in chat:
            session.append(message, pinned=message == user("Keep this."))
            session.commit().wait()
    with Runtime(data) as runtime:
        session = runtime.session("s")
        session.append(system("Not pinned: it follows a query."))
        session.commit().wait()
        assert apart(session.context().messages)[::2] == [system(), user("Keep this.")]
        assert list(session.history())[:-1] == chat


def test_a_prefix_boundary_is_safe_to_repeat(runtime):
    session = runtime.session("s")
    ids = session.append(turns(3)).message_ids
    assert session.commit(up_to_message_id=ids[1]).archived
    assert session.commit(up_to_message_id=ids[1]).reason == "already_archived"
    assert session.commit(commit_message_count=2).archived
    assert [archive.message_count for archive in session.archives()] == [2, 2]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"up_to_message_id": "nope"}, "up_to_message_id.*'nope'"),
        ({"up_to_message_id": "2"}, "inside a Step.*'1' and '3'"),
        ({"up_to_message_id": "4"}, "open Step"),
        ({"commit_message_count": 9}, "commit_message_count"),
        ({"up_to_message_id": "1", "commit_message_count": 1}, "only one"),
        ({"up_to_message_id": "1", "keep_recent_count": 1}, "only one"),
        ({"commit_message_count": 1, "retention_mode": "turn_budget"}, "only one"),
        ({"reset_context": True, "keep_recent_count": 1}, "only one"),
        ({"keep_recent_turn_count": 1}, "needs retention_mode"),
        ({"keep_recent_count": -1}, "keep_recent_count"),
    ],
)
def test_a_bad_commit_is_refused_and_archives_nothing(runtime, arguments, named):
    session = runtime.session("s")
    session.append([user(), call("a"), result("a"), call("b")], ids=list("1234"))
    with pytest.raises(InvalidArgument, match=named):
        session.commit(**arguments)
    assert session.archives() == []


def test_the_cut_query_stays_the_last_user_query_word_for_word(runtime):
    session, query = runtime.session("s"), user("Query B: move order 77-B.")
    session.append([user("Query A."), reply(), query, *steps(30, size=50)])
    session.commit(**BY_TURNS).wait()
    native = session.context(format="native").messages
    assert [m["message_kind"] for m in native[:3]] == ["user_query", "checkpoint", "assistant_step"]
    assert native[1]["source_message_ids"][0] == native[0]["id"]
    shown = apart(session.context().messages)
    said = [m for m in shown if m["role"] == "user" and "<generated-record>" not in m["content"]]
    assert said == [query]


def test_a_result_that_arrives_after_its_call_was_archived_is_shown_but_not_as_a_tool_message(runtime):
    session = runtime.session("s")
    session.append([user(), call("a"), user("Never mind.")])
    session.commit().wait()
    session.append(result("a", "LATE-OUTPUT"))
    messages = session.context().messages
    check("openai", messages)
    assert messages[-1]["role"] == "user" and "LATE-OUTPUT" in messages[-1]["content"]


def test_reading_with_a_tiny_budget_then_committing_loses_nothing(runtime):
    session, chat = runtime.session("s"), [user(words(500)), *steps(20, size=200)]
    session.append(chat)
    with pytest.raises(BudgetTooSmall) as refusal:
        session.context(5)
    assert session.context(refusal.value.minimum).stats.shortened_messages == 2
    assert (session.context(0).messages, session.context(0).stats.omitted_messages) == ([], 41)
    session.commit().wait()
    assert list(session.history()) == session.archive("archive_001").messages == chat


def test_tool_schemas_come_out_of_the_budget(runtime):
    session = runtime.session("s")
    session.append(turns(30, size=50))
    tools = [{"type": "function", "function": {"name": "f", "description": words(1500)}}]
    assert count_tokens("openai", session.context(2500).messages) > 1000
    assert count_tokens("openai", session.context(2500, tools=tools).messages) < 1000


def test_with_working_memory_off_a_commit_hides_messages_and_the_earlier_overview_stays(runtime):
    session = runtime.session("s")
    session.append(turns(1))
    session.commit().wait()
    session.append(turns(1, start=1))
    session.commit(enable_working_memory=False)
    assert states(session) == ["completed", "completed"]
    session.append(turns(1, start=2))
    session.commit().wait()
    text = text_of(session.context().messages)
    assert ("FACT-q0" in text, "FACT-q1" in text, "FACT-q2" in text) == (True, False, True)
    assert list(session.history()) == turns(3)


@pytest.mark.parametrize("summarise", [True, False])
def test_a_reset_empties_the_context_at_once_and_keeps_the_history(data, summarise):
    with Runtime(data, summarise=summarise) as runtime:
        session = runtime.session("s")
        session.append([system(), *turns(2)])
        session.commit()
        session.append([user(), call("open")])
        assert session.commit(reset_context=True).archived
        assert session.context().messages == []
        session.append([system("New rules."), *turns(1, start=7)])
    with Runtime(data) as runtime:
        session = runtime.session("s")
        session.commit().wait()
        first, overview = session.context().messages
        assert first == system("New rules.") and "FACT-q7" in overview["content"] and "FACT-q0" not in text_of(overview)
        assert len(list(session.history())) == 10


def test_a_reset_with_nothing_live_still_drops_the_overview(runtime):
    session = runtime.session("s")
    session.append(turns(1))
    session.commit().wait()
    session.commit(reset_context=True).wait()
    assert session.context().messages == []
    assert session.commit(reset_context=True).status == "skipped"


def test_the_overview_is_still_under_its_cap_after_200_commits(runtime):
    session, sizes = runtime.session("s", token_budget=48_000), []
    for n in range(200):
        session.append([user(f"Request {n}: open /srv/app/module_{n}/main.py. {words(40, f'topic{n}')}"), reply()])
        session.commit()
        if n in (149, 199):
            session.wait()
            sizes.append(session.context().stats.archive_tokens)
    assert sizes[1] < LEAST_WORDS_TOKENS + LEDGER_TOKENS + NOTES_TOKENS and sizes[1] < sizes[0] * 1.1


def test_pending_tokens_count_only_what_the_last_retention_would_archive(runtime):
    session = runtime.session("s")
    session.append(turns(3, size=100))
    session.commit(keep_recent_count=4)
    assert session.info().pending_tokens == 0
    assert 100 < session.append(turns(1, size=100)).pending_tokens < 140


class TestAutoCommit:
    def test_nothing_commits_without_a_budget_or_a_policy(self, runtime):
        for session in (runtime.session("a"), runtime.session("b", token_budget=500, auto_commit_policy=None)):
            session.append(turns(300, size=600))
            assert session.archives() == []

    def test_a_budget_fires_at_70_percent_and_keeps_30(self, runtime):
        session, peak = runtime.session("s", token_budget=10_000), 0
        while not session.archives():
            peak = session.context(0).stats.active_tokens
            session.append(turns(1, size=100))
        session.wait()
        assert 6800 < peak < 7000
        assert 2800 < session.context(0).stats.active_tokens <= 3000

    def test_a_policy_survives_a_restart(self, data):
        with Runtime(data) as runtime:
            runtime.session("s", auto_commit_policy={"message_count_threshold": 10, "keep_recent_count": 2}).info()
        with Runtime(data) as runtime:
            counts = [runtime.session("s").append(message).message_count for message in turns(6)]
        assert counts == [*range(1, 10), 2, 3, 4]

    def test_pending_tokens_trigger_it_no_sooner_than_the_minimum_interval(self, runtime):
        policy = {"pending_token_threshold": 200, "min_commit_interval_seconds": 3600}
        session = runtime.session("s", auto_commit_policy=policy)
        for message in turns(10, size=100):
            session.append(message)
        assert [archive.message_count for archive in session.archives()] == [4]

    def test_a_policy_that_keeps_nothing_still_leaves_the_model_its_query_and_its_last_result(self, runtime):
        session = runtime.session("s", auto_commit_policy={"message_count_threshold": 5})
        for n in range(4):
            for message in [query := user(f"Query {n}."), *steps(n * 2)]:
                session.append(message)
                session.wait()
                messages = apart(session.context().messages)
                assert query in messages and message in messages
            session.append(reply())
        assert len(session.archives()) > 4

    def test_an_idle_session_is_committed_even_if_nobody_opens_it_again(self, data):
        with Runtime(data, summarise=False) as runtime:
            runtime.session("s", auto_commit_policy={"idle_timeout_seconds": 0.2}).append(turns(2))
        events = []
        with Runtime(data, on_summarised=events.append):
            assert eventually(lambda: events)[0].session_id == "s"
            eventually(lambda: not list((data / "unsettled").iterdir()))

    def test_idle_commits_keep_coming_in_one_runtime(self, runtime):
        session = runtime.session("s", auto_commit_policy={"idle_timeout_seconds": 0.1})
        for count in (1, 2):
            session.append(turns(1))
            eventually(lambda: len(session.archives()) == count)  # noqa: B023

    def test_when_what_must_stay_is_over_the_threshold_it_says_so_once_and_calls_no_model(self, data, caplog):
        calls = []
        with Runtime(data, summariser=calls.append) as runtime, caplog.at_level(logging.WARNING, "turnkeep"):
            session = runtime.session("s", token_budget=4000)
            for message in [user(words(3000)), *steps(20)]:
                session.append(message)
            assert session.archives() == calls == []
        assert caplog.text.count("must stay") == 1

    def test_a_policy_is_merged_and_clamped(self, runtime):
        session = runtime.session("s", auto_commit_policy={"keep_recent_count": 2})
        policy = session.configure(auto_commit_policy={"message_count_threshold": 5000}).auto_commit_policy
        assert (policy.keep_recent_count, policy.message_count_threshold) == (2, 1000)


def test_only_an_export_drops_the_item_ids_that_belong_with_reasoning(runtime):
    thought = {"type": "reasoning", "id": "rs_1", "summary": []}
    called = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "a", "output": "ok"}
    session = runtime.session("s", format="responses")
    session.append([user(), thought, called | {"id": "fc_1"}, output])
    assert list(session.history(last=2, reasoning=False)) == [called, output]
    session.commit().wait()
    assert list(session.history()) == [user(), called | {"id": "fc_1"}, output]
    assert list(session.history(reasoning=False)) == [user(), called, output]
