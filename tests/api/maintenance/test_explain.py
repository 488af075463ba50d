import pytest

from support.stores import cli
from support.summaries import reply, step, user
from turnkeep import InvalidArgument, Runtime
from turnkeep.maintenance.explain import explain

FILLER = "and so on " * 400


@pytest.fixture
def session(runtime):
    return runtime.session("s")


def states(runtime, session, text, token_budget=None):
    return [place.state for place in explain(runtime, session, text, token_budget).places]


def test_text_is_followed_from_raw_to_summarised_to_reset(runtime, session):
    session.append([*user("Use the  Blue\nroom."), *reply("Noted.")])
    assert states(runtime, session, "blue room") == ["raw"]
    session.commit().wait()
    found = explain(runtime, session, "blue room")
    assert (found.places[0].state, found.shown_in, found.in_context) == ("summarised", ["overview"], True)
    assert "session.archive('archive_001')" in found.places[0].to_get_it_back
    session.commit(reset_context=True)
    found = explain(runtime, session, "blue room")
    assert (found.places[0].state, found.shown_in, found.in_context) == ("reset", [], False)


def test_working_memory_off_hides_all_but_pinned_messages(runtime, session):
    session.append([{"role": "system", "content": "Mind the gap."}, *user("What gap?")])
    session.commit(enable_working_memory=False)
    assert states(runtime, session, "gap") == ["raw", "hidden"]


def test_text_behind_a_preview_comes_with_the_offset_that_reads_it(runtime, session):
    session.append([*user("Look."), *step("read", {}, f"start {FILLER * 5} the needle {FILLER * 5}")])
    [place] = explain(runtime, session, "the needle").places
    assert place.state == "preview"
    assert session.read_tool_result(place.tool_result_id, place.offset, 10).content == "the needle"
    assert states(runtime, session, "start and") == ["raw"]


def test_the_budget_decides_what_is_shortened_or_left_out(data):
    with Runtime(data, summarise=False) as runtime:
        session = runtime.session("s")
        session.append([*user("Look."), *step("read", {}, f"order ORD-48213 {FILLER} early words")])
        session.commit()
        session.append(user(f"{FILLER} middle words {FILLER}"))
        assert states(runtime, session, "early words") == states(runtime, session, "middle words") == ["raw"]
        session.append([*reply("Done."), *user(f"{FILLER} later words {FILLER}")])
        assert states(runtime, session, "early words", 1000) == ["left_out"]
        assert states(runtime, session, "later words", 1000) == ["shortened"]


def test_it_says_which_record_still_has_the_text(data):
    with Runtime(data, summariser=lambda request: "An order was looked up.") as runtime:
        session = runtime.session("s")
        session.append([*user("Look."), *step("read", {}, {"order_id": "ORD-48213"}), *reply("Rather slow today.")])
        session.commit().wait()
        session.append(user("And now?"))
        assert explain(runtime, session, "ORD-48213").shown_in == ["overview", "ledger"]  # the call is noted
        assert explain(runtime, session, "order_id: ORD-48213").shown_in == ["ledger"]
        assert explain(runtime, session, "was looked up").shown_in == ["overview"]
        assert explain(runtime, session, "order_id: ORD-48213", 40).cut_from == ["ledger"]
        assert (
            "Neither the overview nor its ledger has it. The history does." in explain(runtime, session, "slow").lines()
        )


def test_recalled_text_is_seen_and_explaining_saves_no_choice(runtime):
    session = runtime.session("s", token_budget=4000)
    session.append([*user("Hello."), *reply("Well. It is late. The walrus sleeps in the boathouse."), *user("Bye.")])
    session.commit().wait()
    session.append(user("Where does the walrus sleep?"))
    before = runtime.engine.store.reader(session.key).meta()
    found = explain(runtime, session, "in the boathouse")
    assert (found.in_context, found.shown_in[-1], found.places[0].state) == (True, "recall", "recalled")
    assert runtime.engine.store.reader(session.key).meta() == before
    assert session.context().recalled
    assert explain(runtime, session, "in the boathouse") == found


def test_a_named_pin_is_raw_until_it_is_retired(runtime, session):
    session.append([{"role": "system", "content": "First rule."}, *user("Go.")])
    for day in ("Monday", "Tuesday"):
        session.append({"role": "system", "content": f"The rule for {day}."}, pinned="day")
    assert states(runtime, session, "rule") == ["raw", "retired", "raw"]
    session.commit().wait()
    assert states(runtime, session, "rule") == ["raw", "retired", "raw"]


@pytest.mark.parametrize("format", ["openai", "anthropic", "native"])
def test_it_agrees_with_the_context_at_every_budget(runtime, format):
    runtime.session("s").append([m for n in range(12) for m in (*user(f"ask {'x' * n}. "), *reply("so " * 30))])
    session = runtime.session("s", format=format)
    for budget in range(430, 640, 3):
        shown = str(session.context(budget).messages)
        assert (states(runtime, session, "ask xx.", budget) == ["raw"]) == ("ask xx. " in shown)


def test_escaped_arguments_are_found_and_reasoning_is_not(runtime, session):
    session.append([*user("Go."), *step("write", {"text": 'say "café"'}, "ok")])
    session.append({"role": "assistant", "content": "Done.", "reasoning_content": "private thought"})
    assert states(runtime, session, 'say "café"') == ["raw"]
    assert "No message of this session holds it" in "\n".join(explain(runtime, session, "private thought").lines())


def test_only_the_newest_of_many_are_listed(runtime, session):
    session.append([message for number in range(1200) for message in user(f"again {number}")])
    found = explain(runtime, session, "again")
    assert (found.occurrences, [place.seq for place in found.places]) == (1200, list(range(1191, 1201)))


@pytest.mark.parametrize("text", ["", " \n", "x" * 2001, None])
def test_there_must_be_something_to_look_for(runtime, session, text):
    with pytest.raises(InvalidArgument, match="text"):
        explain(runtime, session, text)


def test_the_command_says_it_in_words(session, data):
    session.append([*user("Go."), *step("read", {}, f"{FILLER * 5} needle {FILLER * 5}")])
    said = cli("context", "s", "--explain", "needle", "--data", data).stdout
    assert "does not see 'needle'" in said and "behind a preview" in said and "read_tool_result(" in said
