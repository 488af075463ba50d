import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.chat import apart, call, conversations, result, steps, system, text_of, turns, user, words
from support.provider_rules import check, count_tokens
from support.timelines import stored, timeline
from turnkeep import BudgetTooSmall
from turnkeep.core.archive.coverage import ArchiveMeta, Base, Done, Visible
from turnkeep.core.context.cut import RECORDS_SHARE
from turnkeep.core.context.window import Window
from turnkeep.core.formats import FORMATS
from turnkeep.core.messages.turns import Timeline

budgets = st.integers(1, 300) | st.integers(300, 5000)
formats = st.sampled_from(["openai", "openai", "anthropic", "responses"])
overviews = st.sampled_from(["", "## Facts\n- one", "## Facts\n" + "\n".join(f"- fact {n}" for n in range(600))])


def window(line, budget, format="openai", overview="", anchor=None):
    done = Done(checkpoint=words(200, "checked") if anchor else "")
    base = Base(1, ArchiveMeta(1, 0, anchor=anchor), done, overview) if overview else None
    return Window(line, Visible(base, (), 0), "one", "uri", FORMATS[format], budget, b"")


def workable(chat, budget, format="openai", overview=""):
    """The context at `budget`, or else at the minimum that the error names."""
    anchor = next((seq for seq, message in enumerate(chat, 1) if message["role"] == "user"), None)
    try:
        return window(timeline(chat), budget, format, overview, anchor).read(), budget
    except BudgetTooSmall as error:
        assert error.minimum > budget
        with pytest.raises(BudgetTooSmall):
            window(timeline(chat), error.minimum - 1, format, overview, anchor).read()
        return window(timeline(chat), error.minimum, format, overview, anchor).read(), error.minimum


def has(shown, chat, index):
    """Whole, cut to its head, or named by a notice."""
    text = text_of(shown.bodies)
    return f"message m{index + 1} " in text or chat[index]["content"][:4] in text


@settings(max_examples=300)
@given(conversations(), budgets, formats, overviews)
def test_every_workable_budget_gives_a_valid_context_within_it(chat, budget, format, overview):
    shown, budget = workable(chat, budget, format, overview)
    system_text, messages = FORMATS[format].finish(shown.bodies)
    if any(message["role"] != "system" for message in chat):
        check(format, messages, system_text)
    assert count_tokens(format, messages, system_text) <= budget
    assert shown.message_tokens + shown.overview_tokens <= budget


@settings(max_examples=200)
@given(conversations(), budgets, overviews)
def test_the_anchor_the_final_step_and_the_pinned_are_always_there(chat, budget, overview):
    shown, _ = workable(chat, budget, overview=overview)
    line = timeline(chat)
    for index in {*line.pins, *line.anchors[-1:], *line.steps[-1:]}:
        for message in line.units[index].messages:
            assert not message.body["content"] or has(shown, chat, message.seq - 1)


@pytest.mark.parametrize(("anchor", "output"), [(50_000, 10), (10, 50_000), (50_000, 50_000)])
@pytest.mark.parametrize("budget", [400, 1000, 8000])
def test_neither_a_huge_anchor_nor_a_huge_final_step_pushes_out_the_other(anchor, output, budget):
    query, final = user(f"QUERY {words(anchor)}"), result("z", f"FINAL {words(output)}")
    shown = window(timeline([system("RULES"), *turns(3), query, *steps(5), call("z"), final]), budget).read()
    check("openai", shown.bodies)
    assert count_tokens("openai", shown.bodies) <= budget
    assert all(word in text_of(shown.bodies) for word in ("RULES", "QUERY", "FINAL", "shortened"))
    assert (query in apart(shown.bodies), final in shown.bodies) == (anchor == 10, output == 10)


@settings(max_examples=150)
@given(conversations(huge=600), st.integers(300, 2500), formats, overviews)
def test_contexts_of_one_epoch_extend_each_other_and_match_a_cold_read(chat, budget, format, overview):
    line, seen = Timeline(), {}
    warm = window(line, budget, format, overview)
    for message in stored(chat):
        line.add(message)
        if warm.revisions != line.revisions:
            warm = window(line, budget, format, overview)
        try:
            shown = warm.read()
        except BudgetTooSmall:
            continue
        cold = window(Timeline(line.messages), budget, format, overview).read()
        assert (shown.bodies, shown.epoch) == (cold.bodies, cold.epoch)
        before = seen.get(shown.epoch, [])
        seen[shown.epoch] = FORMATS[format].finish(shown.bodies)[1]
        assert seen[shown.epoch][: len(before)] == before


def test_the_cut_drops_to_about_half_and_then_stays():
    line, sizes, epochs = Timeline(), [], []
    reader = window(line, 4000)
    for message in stored(turns(200, size=50)):
        line.add(message)
        sizes.append(reader.read().message_tokens)
        epochs.append(reader.read().epoch)
    drops = [sizes[n] for n in range(1, len(sizes)) if epochs[n] != epochs[n - 1]]
    assert 4 <= len(drops) <= 12
    room = 4000 * (1 - RECORDS_SHARE)  # these queries are long enough to claim all that the records may take
    assert all(room * 0.4 <= size <= room * 0.6 for size in drops)


def test_identifiers_of_what_is_left_out_join_the_overview():
    chat = [
        user("Look up order ZX-48213."),
        call("a"),
        result("a", "saved to /srv/orders/zx.json"),
        *turns(60, size=50),
    ]
    shown = window(timeline(chat), 1500).read()
    assert shown.omitted > 3
    assert "ZX-48213" in shown.overview and "/srv/orders/zx.json" in shown.overview


def test_under_pins_that_barely_shorten_enough_a_window_gives_what_a_fresh_one_does():
    messages = stored([*(system("rule " * 200) for _ in range(24)), *turns(3)])
    for budget in range(650, 850, 50):
        line = Timeline(messages[:24])
        kept = window(line, budget)
        for message in messages[24:]:
            line.add(message)
            assert kept.read() == window(line, budget).read()
