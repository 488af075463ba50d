import random

from support.chat import call, reply, result, system, user
from support.timelines import timeline
from turnkeep.core.messages.turns import Timeline, Unit


def groups(chat):
    return [[message.seq for message in unit.messages] for unit in timeline(chat).units]


def test_a_step_is_a_reply_with_all_its_results():
    assert groups([system(), user(), call("a", "b"), result("b"), result("a"), reply()]) == [[1], [2], [3, 4, 5], [6]]


def test_a_reused_id_pairs_with_the_nearest_unanswered_call():
    line = timeline([user(), call("a"), result("a"), call("a"), result("a")])
    assert [(len(unit.messages), unit.waiting) for unit in line.units] == [(1, {}), (2, {}), (2, {})]


def test_the_last_step_is_open_until_every_call_has_a_result():
    assert timeline([user(), call("a", "b"), result("a")]).units[-1].unfinished
    assert not timeline([user(), call("a", "b"), result("a"), result("b")]).units[-1].unfinished


def test_abandoned_calls_in_a_row_are_separate_steps():
    assert groups([user(), call("a"), call("b"), call("c"), result("c")]) == [[1], [2], [3], [4, 5]]


def test_a_reply_split_over_messages_is_one_step_once_its_results_show_it():
    assert groups([user(), call("a"), call("b"), result("a"), result("b"), reply()]) == [[1], [2, 3, 4, 5], [6]]


def test_split_reply_is_one_step_whichever_result_comes_first():
    assert groups([user(), call("a"), call("b"), result("b"), result("a")]) == [[1], [2, 3, 4, 5]]


def test_a_result_after_the_next_query_is_late():
    assert groups([user(), call("a"), user(), result("a")]) == [[1], [2], [3], [4]]


def described(line):
    units = [[getattr(unit, name) for name in Unit.__slots__] for unit in line.units]
    return {name: getattr(line, name) for name in vars(Timeline())} | {"units": units}


def test_a_timeline_that_succeeds_another_is_as_one_made_afresh():
    chance = random.Random(0)
    kinds = [user(), reply(), system(), call("a"), call("b"), call("a", "b"), result("a"), result("b")]
    reused = 0
    for _ in range(500):
        shared, old, new = (chance.choices(kinds, k=chance.randrange(8)) for _ in range(3))
        before = timeline(shared + old)
        messages = before.messages[: len(shared)] + timeline(shared + new).messages[len(shared) :]
        after = before.succeeded_by(messages)
        assert described(after) == described(Timeline(messages))
        reused += bool(set(after.units) & set(before.units))
    assert reused > 100
