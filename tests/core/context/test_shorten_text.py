import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.conversations import WORDS
from turnkeep.core.context.shorten.text import shorten_end, shorten_line, shorten_text
from turnkeep.core.messages import tokens

NOTICE = "[… the whole is in tr_7 …]"
ORDERS = [f"order_{number:06}" for number in range(2000)]
TEXT = " ".join(ORDERS)

texts = st.lists(st.tuples(st.sampled_from(WORDS), st.integers(1, 200)), max_size=12).map(
    lambda runs: "".join(word * times for word, times in runs)
)


def test_text_that_fits_is_returned_whole():
    assert shorten_text("a few words", 3, NOTICE, ["other"]) == "a few words"


def test_both_ends_stand_around_the_notice_and_use_most_of_the_room():
    result = shorten_text(TEXT, 200, NOTICE)
    first, notice, last = result.split("\n")
    assert (notice, TEXT.startswith(first), TEXT.endswith(last)) == (NOTICE, True, True)
    assert 170 <= tokens.count(result) <= 200


@pytest.mark.parametrize("budget", range(20, 60))
def test_no_identifier_is_cut_in_two(budget):
    assert set(shorten_text(TEXT, budget, NOTICE).replace(NOTICE, "").split()) <= set(ORDERS)


def test_only_the_values_that_the_ends_do_not_show_are_listed():
    result = shorten_text(TEXT, 200, NOTICE, [ORDERS[0], ORDERS[1000], ORDERS[-1]])
    assert [result.count(ORDERS[index]) for index in (0, 1000, -1)] == [1, 1, 1]


def test_a_budget_below_the_notice_gives_the_notice():
    assert shorten_text(TEXT, 2, NOTICE) == NOTICE


@pytest.mark.parametrize("unit", ["x", " ", "漢", "😀"])
def test_thirty_megabytes_without_a_break_are_excerpted(unit):
    result = shorten_text(unit * 30_000_000, 100, NOTICE)
    assert NOTICE in result
    assert tokens.count(result) <= 100
    assert unit == " " or result.startswith(unit)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(texts, st.integers(tokens.count(NOTICE), 300), st.lists(texts, max_size=4))
def test_an_excerpt_fits_and_is_whole_or_says_so(text, budget, values):
    result = shorten_text(text, budget, NOTICE, values)
    assert tokens.count(result) <= budget
    assert result == text or NOTICE in result


@pytest.mark.parametrize("shorten", [shorten_end, shorten_line])
def test_a_shortened_line_shows_an_ellipsis(shorten):
    result = shorten(TEXT, 30)
    assert result.startswith(ORDERS[0])
    assert "…" in result
    assert tokens.count(result) <= 30
