import pytest
from msgspec.structs import replace

from support.summaries import chat, job, ledger, reply, step, user
from turnkeep.core.context.shorten.overview import LeftOut, shorten_checkpoint, shorten_overview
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


def shortened(overview, max_tokens, budget, left_out=(), shown=()):
    return shorten_overview(overview, LeftOut(left_out, left_out), shown, "", max_tokens, budget)


@pytest.mark.parametrize("overview", ["", OVERVIEW, "Written by hand."], ids=["none", "ours", "foreign"])
def test_an_overview_that_fits_with_nothing_left_out_is_unchanged(overview):
    assert shortened(overview, 8000, 16_000, shown=LATER) == overview


@pytest.mark.parametrize("overview", ["", OVERVIEW, FOREIGN], ids=["none", "ours", "foreign"])
def test_both_caps_hold_at_every_size(overview):
    for room in [*range(0, 60, 3), *range(60, 3000, 197)]:
        text = shortened(overview, room, room, LATER)
        assert tokens.count(text) <= room
        assert tokens.count(ledger(text)) <= room // 3
        assert text or room == 0


def test_a_ledger_over_its_cap_is_shortened_though_the_whole_fits():
    text = shortened("## Done\n- Shipped.\n\n" + ledger(OVERVIEW), 100_000, 300)
    assert 50 < tokens.count(ledger(text)) <= 100


def test_what_is_left_out_joins_the_overview():
    text = shortened(OVERVIEW, 1200, 2400, LATER)
    assert all(value in text for value in ("pcl_0069", "TRK000069", "pcl_0059"))
    assert "parcel number 0 " in text
    assert "parcel number 69 " in text


def test_values_that_the_context_shows_are_not_repeated():
    assert "pcl_0040" in ledger(shortened(OVERVIEW, 600, 1200))
    assert "pcl_0040" not in shortened(OVERVIEW, 600, 1200, shown=chat(user("What about pcl_0040?")))


def test_values_of_a_stored_output_join_the_ledger():
    call, result = chat(step("dump", {}, "a preview"))
    stored = replace(result, stored=(StoredOutput("tr_2_0000aaaa", 0, (99_000,), ("deep_value_42",)),))
    assert "deep_value_42" in ledger(shortened("", 300, 600, [call, stored]))


def test_stored_words_are_not_shown_when_what_came_after_them_was_not_all_read():
    text = shorten_overview(OVERVIEW, LeftOut(LATER, LATER, unread=True), [], "", 4000, 8000)
    assert "parcel number 69 " in text and "(Some are left out.)" in text
    assert "parcel number 0 " not in text


def test_a_long_overview_in_another_layout_keeps_both_ends():
    text = shortened(FOREIGN, 300, 600)
    assert "The story goes on" in text
    assert "OPS-9911" in text


def test_a_short_checkpoint_keeps_its_first_item_and_its_last():
    checkpoint = "\n".join(f"- Checked host number {n} and found it well." for n in range(80))
    assert shorten_checkpoint(checkpoint, 5000) == checkpoint
    assert all(tokens.count(shorten_checkpoint(checkpoint, budget)) <= budget for budget in range(100))
    assert all(kept in shorten_checkpoint(checkpoint, 60) for kept in ("number 0 ", "…", "number 79 "))


def test_room_that_a_short_ledger_leaves_goes_to_the_words_before_the_notes():
    rules = [f"Never recommend {food}." for food in ("oysters", "peanuts", "celery", "mustard", "sesame", "lupin")]
    rules += [f"Always book {thing}." for thing in ("aisle seats", "quiet rooms", "morning trains", "small cars")]
    messages = []
    for number, rule in enumerate(rules):
        messages += [
            user(rule),
            reply(f"Museum {number} opens late, and the market beside it is worth a long visit."),
        ]
    text = shortened(BuiltinSummariser().summarise(job(*messages)).overview, 280, 1200)
    assert [rule for rule in rules if rule not in text] == []
