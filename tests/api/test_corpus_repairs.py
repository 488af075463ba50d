"""What providers are sent when a history breaks their rules."""

import json

import pytest

from support import provider_rules
from turnkeep.core.errors import BudgetTooSmall

pytestmark = pytest.mark.parametrize("format", ["openai", "responses", "anthropic"])

ASK = {"role": "user", "content": "Check the fares."}
MORE = {"role": "user", "content": "Never mind."}


def calls(*ids, arguments="{}"):
    tool_calls = [{"id": id, "type": "function", "function": {"name": "fare", "arguments": arguments}} for id in ids]
    return {"role": "assistant", "content": None, "tool_calls": tool_calls}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def sent(session, format, budget=None):
    context = session.context(budget, format=format)
    provider_rules.check(format, context.messages, context.system)
    return json.dumps(context.messages, ensure_ascii=False)


def test_lone_surrogates_are_stored_and_context_is_strict_utf8(runtime, format):
    session = runtime.session("s", tool_output_limit_chars=1000)
    messages = [{"role": "user", "content": "half \ud83d"}]
    for id, arguments in (("a", '{"q": "\ud83d"}'), ("b", '{"q": "\\ud83d"}')):
        messages += [calls(id, arguments=arguments), result(id, id * ord(id) + "😀" * 3000 + "\udc00")]
    session.append(messages)
    assert "half \ufffd" in sent(session, format)
    assert "😀" in sent(session, format, 600)
    session.commit().wait()
    assert "half" in sent(session, format)
    assert list(session.history()) == messages


def test_parallel_calls_and_their_results_are_shown_together_at_every_budget(runtime, format):
    session, steps = runtime.session("s"), [[f"call_{step}{n}" for n in "abc"] for step in range(4)]
    session.append(ASK)
    for ids in steps:
        session.append([calls(*ids), *(result(id, "129 EUR " * 8) for id in reversed(ids))])
    with pytest.raises(BudgetTooSmall) as small:
        session.context(1, format=format)
    shown_steps = set()
    for budget in range(small.value.minimum, 600):
        text = sent(session, format, budget)
        mentions = [{text.count(f'"{id}"') for id in ids} for ids in steps]
        assert all(counts in ({0}, {2}) for counts in mentions), budget
        assert "outcome is unknown" not in text
        shown_steps.add(mentions.count({2}))
    assert {1, 4} <= shown_steps


def test_an_abandoned_call_gets_a_result_that_says_the_outcome_is_unknown(runtime, format):
    session = runtime.session("s")
    session.append([ASK, calls("a"), MORE])
    text = sent(session, format)
    assert text.index("outcome is unknown") < text.index(MORE["content"])
    assert list(session.history()) == [ASK, calls("a"), MORE]


def test_a_result_whose_call_was_archived_is_shown_as_fenced_text(runtime, format):
    session = runtime.session("s")
    session.append([ASK, calls("a"), MORE])
    session.commit(1).wait()
    session.append(result("a", "129 EUR"))
    last = json.loads(sent(session, format))[-1]
    assert last["role"] == "user"
    assert "Never mind.\n\n<tool-output>" in last["content"]
    assert "129 EUR" in last["content"]
