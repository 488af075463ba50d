import itertools

import pytest
from msgspec.structs import replace

from support.summaries import chat, job, ledger, reply, step, user
from turnkeep.core.context.shorten.overview import shorten_checkpoint, shorten_overview
from turnkeep.core.messages import tokens
from turnkeep.core.messages.message import StoredOutput
from turnkeep.core.summary.builtin import BuiltinSummariser


def turns(numbers):
    for n in numbers:
        yield user(f"Please ship parcel number {n} to its owner.")
        yield step("ship", {"parcel_id": f"pcl_{n:04}"}, {"tracking": f"TRK{n:06}"})
        yield reply(f"Parcel {n} is on its way.")


OVERVIEW = BuiltinSummariser().summarise(job(*turns(range(60)))).overview
LATER = chat(*turns(range(60, 70)))
FOREIGN = "# Notes\n" + "The story goes on and on. " * 2000 + "It ends with ticket OPS-9911."


@pytest.mark.parametrize("overview", ["", OVERVIEW, "Written by hand."], ids=["none", "ours", "foreign"])
def test_an_overview_that_fits_with_nothing_left_out_is_unchanged(overview):
    assert shorten_overview(overview, [], LATER, 5000, 2000) == overview


@pytest.mark.parametrize("overview", ["", OVERVIEW, FOREIGN], ids=["none", "ours", "foreign"])
def test_both_caps_hold_at_every_size_and_shortening_shows(overview):
    for budget in [*range(60), *range(60, 3000, 97)]:
        text = shorten_overview(overview, reversed(LATER), [], budget, budget // 3)
        assert tokens.count(text) <= budget
        assert tokens.count(ledger(text)) <= budget // 3
        assert budget == 0 or text.startswith(("…", "(Shortened"))


def test_a_ledger_over_its_cap_is_shortened_though_the_whole_fits():
    assert (
        50
        < tokens.count(ledger(shorten_overview("## Done\n- Shipped.\n\n" + ledger(OVERVIEW), [], [], 100_000, 100)))
        <= 100
    )


def test_what_is_left_out_joins_the_overview():
    text = shorten_overview(OVERVIEW, reversed(LATER), [], 1200, 400)
    assert all(value in text for value in ("pcl_0069", "TRK000069", "pcl_0059"))
    assert "parcel number 0 " in text
    assert "parcel number 69 " in text


def test_values_that_the_context_shows_are_not_repeated():
    assert "pcl_0040" in ledger(shorten_overview(OVERVIEW, [], [], 600, 400))
    assert "pcl_0040" not in shorten_overview(OVERVIEW, [], chat(user("What about pcl_0040?")), 600, 400)


def test_values_of_a_stored_output_join_the_ledger():
    call, result = chat(step("dump", {}, "a preview"))
    stored = replace(result, stored=(StoredOutput("tr_2_0000aaaa", 0, (99_000,), ("deep_value_42",)),))
    assert "deep_value_42" in ledger(shorten_overview("", [stored, call], [], 300, 100))


def test_it_reads_only_as_much_as_the_budget_can_use():
    assert "pcl_0069" in shorten_overview("", itertools.cycle(reversed(LATER)), [], 400, 130)


def test_a_long_overview_in_another_layout_keeps_both_ends():
    text = shorten_overview(FOREIGN, [], [], 300, 100)
    assert "The story goes on" in text
    assert "OPS-9911" in text


def test_a_short_checkpoint_keeps_its_first_item_and_its_last():
    checkpoint = "\n".join(f"- Checked host number {n} and found it well." for n in range(80))
    assert shorten_checkpoint(checkpoint, 5000) == checkpoint
    assert all(tokens.count(shorten_checkpoint(checkpoint, budget)) <= budget for budget in range(100))
    assert all(kept in shorten_checkpoint(checkpoint, 60) for kept in ("number 0 ", "…", "number 79 "))
