import json

import pytest

from support.provider_rules import check, count_text, count_tokens
from support.rendering import by_unit, parsed, rendered

PROVIDERS = ["openai", "responses", "anthropic"]


def text(words):
    return {"type": "text", "text": words}


def tool(name, **fields):
    return {"type": "tool", "tool_name": name, **{f"tool_{key}": value for key, value in fields.items()}}


def user(*parts):
    return {"role": "user", "parts": list(parts)}


def assistant(*parts):
    return {"role": "assistant", "parts": list(parts)}


ASK = user(text("Go."))


def story(*bodies):
    """What an OpenAI model reads after the query, once every provider's rendering has been checked."""
    for format in PROVIDERS:
        check(format, rendered("native", [ASK, *bodies], format))
        for unit, messages in by_unit(parsed("native", [ASK, *bodies]), format):
            assert count_tokens(format, messages) <= unit.cost
    names, lines = {}, []
    for message in rendered("native", [ASK, *bodies], "openai")[1:]:
        calls = {call["id"]: call["function"]["name"] for call in message.get("tool_calls", [])}
        names |= calls
        lines.append((names.get(message.get("tool_call_id")), message["content"], *calls.values()))
    return lines


def test_results_without_ids_pair_by_name():
    calls = assistant(tool("weather"), tool("balance"))
    results = user(tool("balance", output="$5"), tool("weather", output="rain"))
    assert story(calls, results)[1:] == [("balance", "$5"), ("weather", "rain")]


def test_text_after_a_result_is_the_next_reply():
    reply = assistant(tool("ls", output="a.txt"), text("Reading."), tool("cat", output="42"), text("It is 42."))
    assert story(reply) == [
        (None, None, "ls"),
        ("ls", "a.txt"),
        (None, "Reading.", "cat"),
        ("cat", "42"),
        (None, "It is 42."),
    ]


@pytest.mark.parametrize("side", [user, assistant])
@pytest.mark.parametrize("echo", [{}, {"input": {"x": 1}}])
def test_a_part_that_answers_a_waiting_call_is_only_a_result(side, echo):
    call, answer = assistant(tool("pay", id="a", input={"x": 1})), side(tool("pay", id="a", output="paid", **echo))
    assert story(call, answer) == [(None, None, "pay"), ("pay", "paid")]


def test_a_reused_id_with_other_input_is_a_new_call():
    first, second = tool("pay", id="a", input={"x": 1}), tool("pay", id="a", input={"x": 2}, output="paid")
    lines = story(assistant(first), assistant(second))
    assert "unknown" in lines[1][1]
    assert lines[2:] == [(None, None, "pay"), ("pay", "paid")]


def test_a_call_that_only_a_user_message_holds_is_sent_and_summarised(runtime):
    both = user(tool("bash", id="a", input={"cmd": "rm /srv/ORD-77123.db"}, output="done"))
    assert story(both) == [(None, None, "bash"), ("bash", "done")]
    session = runtime.session(format="native")
    session.append([ASK, both])
    session.commit().wait()
    assert session.context().latest_archive_overview.count("/srv/ORD-77123.db") >= 2


@pytest.mark.parametrize("side", [user, assistant])
@pytest.mark.parametrize("format", ["native", "openai"])
def test_an_echoed_input_is_counted_and_shortened(runtime, side, format):
    call = tool("write", id="a", input={"text": "lorem ipsum " * 5000})
    session = runtime.session(format="native")
    session.append([ASK, assistant(call), side(call | {"tool_output": "ok"})])
    context = session.context(500, format=format)
    assert context.estimated_tokens <= 500
    assert count_text(json.dumps(context.messages, ensure_ascii=False)) < 900  # with ids, times and JSON's own marks


@pytest.mark.parametrize("format", ["native", *PROVIDERS])
@pytest.mark.parametrize("apart", [False, True])
def test_a_very_wide_step_loses_its_middle_behind_one_notice(runtime, format, apart):
    calls = [tool("read", id=f"t{n}", input={"path": f"/src/module_{n}/index.ts"}) for n in range(400)]
    outputs = [{"tool_output": "a line of code\n" * (3000 if n == 399 else 30)} for n in range(400)]
    if apart:
        step = [assistant(*calls), *(user(tool("read", id=f"t{n}") | out) for n, out in enumerate(outputs))]
    else:
        step = [assistant(*map(dict.__or__, calls, outputs))]
    session = runtime.session(format="native")
    session.append([ASK, *step, user(text("Next?"))])
    for budget in (700, 8000):
        context = session.context(budget, format=format)
        sent = json.dumps(context.messages)
        assert context.estimated_tokens <= budget
        assert sent.count("parts left out") == 1
        assert all(word in sent for word in ('"t0"', '"t399"', "Next?"))
        if format != "native":
            check(format, context.messages, context.system)
            assert count_tokens(format, context.messages, context.system) <= context.estimated_tokens


def test_null_text_is_empty():
    assert story(user(text(None))) == [(None, "(empty)")]
