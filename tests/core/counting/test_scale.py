"""The budget holds in the provider's tokens, and contexts stay stable."""

import random
from itertools import accumulate, pairwise

import pytest

from support.counting import converse, counted, words
from support.daemon import Daemon
from support.provider_rules import count_tokens
from turnkeep import InvalidArgument, Runtime, connect, token_budget_for
from turnkeep.core.counting.models import discards_reasoning

BUDGET = 8000
LONG = [{"role": role, "content": f"point {n} " * 40} for n in range(150) for role in ("user", "assistant")][:-1]
REPLY = {"role": "assistant", "content": "Done."}


@pytest.fixture
def runtime(tmp_path):
    with Runtime(tmp_path) as runtime:
        yield runtime


def uncommitted(runtime, name="s", **settings):
    return runtime.session(name, auto_commit_policy=None, **{"token_budget": BUDGET} | settings)


@pytest.mark.parametrize(("rate", "overhead"), [(1.6, 0), (1.0, 0), (1.25, 3000), (2.4, 500)])
def test_the_budget_holds_and_is_used_and_the_cache_hits(runtime, rate, overhead):
    contexts, sizes = zip(*converse(uncommitted(runtime), 100, rate, overhead, size=90), strict=True)
    assert 0.8 * BUDGET <= max(sizes) <= BUDGET
    repeats = [later.messages[: len(one.messages)] == one.messages for one, later in pairwise(contexts)]
    assert sum(repeats) / len(repeats) > 0.88
    for repeat, (one, later) in zip(repeats, pairwise(contexts), strict=True):
        assert repeat or one.epoch != later.epoch
    assert 0.95 <= contexts[-1].estimated_tokens / sizes[-1] <= 1.08  # the band in which a scale is kept


def test_auto_commit_keeps_step_so_that_nothing_is_left_out(runtime):
    session = runtime.session("s", token_budget=BUDGET)
    sizes = [size for _, size in converse(session, 100)]
    assert 0.8 * BUDGET <= max(sizes) <= BUDGET
    assert session.info().commit_count >= 3
    usage = session.info().usage
    assert (usage.requests, usage.input_tokens, usage.output_tokens) == (100, sum(sizes), 5000)


@pytest.mark.parametrize("tool_words", [0, 800])
def test_with_usage_a_commit_waits_for_a_nearly_full_request_and_still_comes_before_the_cut(runtime, tool_words):
    session, rng = runtime.session("s", token_budget=BUDGET), random.Random(0)
    tools = [{"type": "function", "function": {"name": "ls", "description": "does " * tool_words}}]
    estimates = []
    while not session.info().commit_count:
        session.append({"role": "user", "content": "Go on."})
        session.wait()
        context = session.context(tools=tools)
        assert not context.stats.omitted_messages
        estimates.append(context.estimated_tokens)
        usage = {"prompt_tokens": counted(context.messages, 1.2, int(1.2 * tool_words))}
        session.append({"role": "assistant", "content": words(rng, 150)}, usage=usage)
    assert 0.8 * BUDGET <= max(estimates) <= 0.85 * BUDGET


def test_learning_starts_no_epoch_while_everything_fits(runtime):
    assert len({context.epoch for context, _ in converse(uncommitted(runtime), 10)}) == 1


@pytest.mark.parametrize(("rate", "overhead"), [(1.6, 0), (1.0, 4000), (2.5, 0)])
def test_a_first_request_over_the_budget_is_the_last(runtime, rate, overhead):
    session = uncommitted(runtime)
    session.append(LONG)
    sizes = [size for _, size in converse(session, 50, rate, overhead)]
    assert 0.8 * BUDGET <= max(sizes[1:]) <= BUDGET


def test_another_process_gives_the_same_context_and_a_fork_or_rewind_forgets_nothing(runtime, tmp_path):
    session = uncommitted(runtime)
    list(converse(session, 40))
    with Runtime(tmp_path) as other:
        assert other.session("s").context() == session.context()
    fork = session.fork()
    session.rewind(None)
    for each in (session, fork):
        each.append(LONG)
        assert counted(each.context().messages) <= BUDGET


def test_a_receipt_carries_a_context_to_another_process(runtime, tmp_path):
    session = runtime.session("s")
    session.append(LONG)
    context = session.context(3000)
    with Runtime(tmp_path) as other:
        other.session("s").append(REPLY, usage={"prompt_tokens": counted(context.messages)}, receipt=context.receipt)
    assert counted(session.context(3000).messages) <= 3000
    assert session.context(3000).estimated_tokens > 1.2 * counted(session.context(3000).messages, rate=1)
    with pytest.raises(InvalidArgument, match="receipt"):
        session.append(REPLY, usage={"prompt_tokens": 5}, receipt="nonsense")


def test_the_client_does_the_same(tmp_path):
    with Daemon(tmp_path) as daemon, connect(daemon.url) as client:
        session = uncommitted(client)
        sizes = [size for _, size in converse(session, 40)]
        assert 0.8 * BUDGET <= max(sizes) <= BUDGET
        assert session.info().usage.input_tokens == sum(sizes)


def running_total():
    sizes = []

    def report(turn, size):
        sizes.append(size)
        return list(accumulate(sizes))[-1]

    return report


@pytest.mark.parametrize(
    "report",
    [
        lambda turn, size: 0,
        lambda turn, size: 1,
        lambda turn, size: size * 100,
        lambda turn, size: size * 100 if turn % 7 == 0 else size,
        lambda turn, size: size * 3 if turn % 9 == 5 else size,
        running_total(),
    ],
)
def test_implausible_figures_leave_a_useful_context(runtime, report):
    sizes = [size for _, size in converse(uncommitted(runtime), 70, rate=1.0, report=report)]
    assert 0.45 * BUDGET <= max(sizes[30:]) <= BUDGET


def test_an_overhead_beyond_the_budget_leaves_it_to_the_messages(runtime):
    sizes = [size - 15_000 for _, size in converse(uncommitted(runtime), 60, rate=1.2, overhead=15_000)]
    assert 0.8 * BUDGET <= max(sizes) <= 1.05 * BUDGET


def test_the_sum_over_a_providers_own_tool_loop_teaches_nothing(runtime):
    session = uncommitted(runtime, format="anthropic")
    session.append(LONG[:21])
    before = session.context().estimated_tokens
    session.append(REPLY, usage={"input_tokens": 3 * before, "server_tool_use": {"web_search_requests": 2}})
    assert session.context().estimated_tokens < before + 20
    assert session.info().usage.input_tokens == 3 * before


def test_hidden_reasoning_is_counted_and_can_be_left_out(runtime):
    session = uncommitted(runtime, format="responses")
    session.append(LONG[0])
    before = session.context().estimated_tokens
    items = [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"}, REPLY]
    usage = {"input_tokens": before, "output_tokens": 2010, "output_tokens_details": {"reasoning_tokens": 2000}}
    session.append({"object": "response", "output": items, "usage": usage})
    assert session.context().estimated_tokens >= before + 2000
    assert session.context(1000).estimated_tokens <= 1000


@pytest.mark.parametrize("figures", [{"reasoning_tokens": 2000}, {}])
def test_hidden_reasoning_is_already_in_the_providers_tokens(runtime, figures):
    session = uncommitted(runtime, format="responses", token_budget=10 * BUDGET)
    session.append(LONG[:41])
    before = counted(session.context().messages)
    items = [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"}, REPLY]
    session.append({"output": items, "usage": {"input_tokens": before, "output_tokens": 2010, **figures}})
    assert session.context().estimated_tokens - before == pytest.approx(2010, rel=0.05)  # and two messages


@pytest.mark.parametrize("commits", [True, False])
@pytest.mark.parametrize(("model", "discards"), [("gpt-5", True), ("gpt-5.6", False)])
def test_reasoning_is_charged_for_as_long_as_the_model_keeps_it(runtime, tmp_path, model, discards, commits):
    settings = {} if commits else {"auto_commit_policy": None}
    session = runtime.session("s", format="responses", model=model, token_budget=BUDGET, **settings)
    rng, sizes = random.Random(0), []

    def answer(item):
        session.wait()
        context = session.context()
        items = context.messages
        query = max(at for at, one in enumerate(items) if one.get("role") == "user") if discards else 0
        thoughts = sum(one.get("type") == "reasoning" for one in items[query:])
        sizes.append(
            count_tokens("responses", [one for one in items if one.get("type") != "reasoning"]) + 400 * thoughts
        )
        thought = {"type": "reasoning", "id": f"rs_{len(sizes)}", "summary": [], "encrypted_content": "x"}
        session.append([thought, item], usage={"input_tokens": sizes[-1], "reasoning_tokens": 400})

    for turn in range(40):
        session.append({"role": "user", "content": words(rng, 20)})
        for id in (f"c{turn}_{step}" for step in range(rng.choice([0, 1, 6]))):
            answer({"type": "function_call", "call_id": id, "name": "look", "arguments": "{}"})
            session.append({"type": "function_call_output", "call_id": id, "output": words(rng, 60)})
        answer({"role": "assistant", "content": words(rng, 120)})
    assert 0.8 * BUDGET <= max(sizes) <= BUDGET
    session.wait()
    with Runtime(tmp_path) as other:
        assert other.session("s", format="responses").context() == session.context()


def test_the_models_that_discard_their_reasoning():
    discarding = "o3-mini azure/o1 ft:o4-mini openai/gpt-5 gpt-5-2025-08-07 gpt-5.2-codex databricks-gpt-5-4-mini"
    keeping = "gpt-5.6-sol databricks-gpt-5-6-sol gpt-5.10 gpt-5-10 gpt-6 marco-o1 claude-sonnet-4-5 my-model"
    assert list(filter(discards_reasoning, [*discarding.split(), *keeping.split()])) == discarding.split()


def test_before_any_usage_the_family_gives_the_margin(runtime):
    session = uncommitted(runtime)
    session.append([{"role": "user", "content": "word " * 20_000}])
    sizes = {
        m: counted(session.context(model=m).messages, 1) for m in ("gpt-4o", "claude-sonnet-4-5", "claude-opus-4-7")
    }
    unnamed = counted(session.context().messages, 1)
    assert [unnamed / size for size in sizes.values()] == pytest.approx([1.05, 1.5, 1.65], rel=0.02)


def test_no_margin_is_taken_twice(runtime):
    budget = token_budget_for("claude-sonnet-4-5", window=BUDGET, reply_tokens=0)
    named = uncommitted(runtime, "named", token_budget=budget, model="claude-sonnet-4-5")
    plain = uncommitted(runtime, "plain", token_budget=int(budget))
    for session in (named, plain):
        session.append(LONG)
    assert len(named.context().messages) == len(plain.context().messages)
    sizes = [size for _, size in converse(named, 50, rate=1.3)]
    assert 0.8 * BUDGET <= max(sizes) <= BUDGET


def test_a_models_budget_follows_the_model_and_the_hosts_wins(runtime):
    session = runtime.session("s", model="gpt-4.1")
    session.append(LONG)
    assert session.info().token_budget is None
    assert session.context().stats.omitted_messages == 0
    assert session.context(model="gpt-4").estimated_tokens <= 4096
    assert session.configure(model="mine", model_budget=24_000).effective_token_budget == 24_000
    info = session.configure(model="gpt-4")
    assert info.effective_token_budget == 4096
    assert info.auto_commit_policy.pending_token_threshold < 4096
    assert session.configure(token_budget=3000, model="gpt-4.1").effective_token_budget == 3000


def test_gpt_5_has_its_reply_taken_off_once():
    assert token_budget_for("gpt-5") == int(272_000 / 1.25)


@pytest.mark.parametrize(
    "refusal",
    [
        "prompt is too long: {size} tokens > 5000 maximum",
        "Your input exceeds the context window of this model.",
        "This model's maximum context length is 5000 tokens.",
    ],
)
def test_a_refusal_makes_the_next_context_fit_and_is_remembered(runtime, tmp_path, refusal):
    session = uncommitted(runtime)
    session.append(LONG[:41])
    size = counted(session.context().messages)
    assert size > 5000
    assert not session.tighten(ValueError("the key is wrong"))
    assert session.tighten(ValueError(refusal.format(size=size)))
    assert counted(session.context().messages) <= 5000
    with Runtime(tmp_path) as other:
        assert 2500 < max(size for _, size in converse(other.session("s"), 30)) <= 5000
    session.configure(token_budget=2 * BUDGET)
    assert counted(session.context().messages) > 5000


def test_a_refusal_that_no_shorter_context_cures_changes_nothing(runtime):
    session = uncommitted(runtime)
    session.append(LONG[0])
    before = session.context()
    assert not session.tighten("context_length_exceeded", status=400)
    assert session.context() == before


def test_deferred_tools_cost_nothing_until_they_are_loaded(runtime):
    session = uncommitted(runtime, format="anthropic")
    session.append(LONG[0])
    tools = [{"name": f"t{n}", "description": "does " * 300, "defer_loading": True} for n in range(200)]
    assert session.context(tools=tools).estimated_tokens == session.context().estimated_tokens
    found = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "tool_reference", "tool_name": "t7"}]}
    call = {"type": "tool_use", "id": "c", "name": "find", "input": {}}
    session.append([{"role": "assistant", "content": [call]}, {"role": "user", "content": [found]}])
    assert 300 < session.context(tools=tools).estimated_tokens - session.context().estimated_tokens < 400


def test_imported_history_counts_in_the_totals_and_teaches_nothing(runtime):
    session = uncommitted(runtime)
    session.append(LONG[:4], usage=[None, {"prompt_tokens": 5000}, None, {"prompt_tokens": 5300}])
    assert session.info().usage.input_tokens == 10_300
    assert session.context().estimated_tokens < 1000
