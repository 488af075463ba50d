"""Shapes that a provider refuses, or that it takes and turnkeep must leave alone, through a session."""

import json
import random
import re

import pytest
from openai.types.responses import ParsedResponseFunctionToolCall, ParsedResponseOutputMessage

from support.chat import call, reply, result, system, turns, user, words
from support.provider_rules import check, check_alternation, check_reasoning_content, count_tokens

PROVIDERS = ["openai", "responses", "anthropic"]
ASK = user("Go.")


def sent(session, budget=None, **options):
    context = session.context(budget, **options)
    format = options.get("format", session.format)
    check(format, context.messages, context.system, options.get("tools", ()))
    assert count_tokens(format, context.messages, context.system) <= context.estimated_tokens
    return context.messages


def holding(runtime, format, messages):
    session = runtime.session(format=format)
    session.append(messages)
    return session


def text(said):
    return {"type": "text", "text": said}


def use(id, **fields):
    return {"type": "tool_use", "id": id, "name": "ls", "input": {}, **fields}


def answer(id, content="ok", **fields):
    return user([{"type": "tool_result", "tool_use_id": id, "content": content, **fields}])


def program(n, size=5):
    """A hosted program that calls the host's tool twice, over three replies."""
    id = f"srvtoolu_{n}"
    caller = {"type": "code_execution_20250825", "tool_id": id}
    start = {"type": "server_tool_use", "id": id, "name": "code_execution", "input": {"code": "ls()"}}
    end = {"type": "code_execution_tool_result", "tool_use_id": id, "content": {"stdout": words(size * 3)}}
    return [
        reply([start, use(f"a{n}", caller=caller)]),
        answer(f"a{n}", words(size)),
        reply([use(f"b{n}", caller=caller)]),
        answer(f"b{n}", words(size)),
        reply([end, text("Done.")]),
    ]


@pytest.mark.parametrize("seed", range(4))
def test_an_alternating_chat_alternates_through_every_cut_pin_and_summary(runtime, seed):
    rng, session = random.Random(seed), runtime.session()
    session.append(system())
    for n in range(24):
        session.append(user(f"Order ZX-{n}00. {words(rng.choice([3, 90]))}"), pinned=rng.random() < 0.1)
        for format in PROVIDERS:
            check_alternation(sent(session, rng.choice([700, 1500, 50_000]), format=format))
        session.append(reply(words(rng.choice([0, 3, 90, 90]))), pinned=rng.random() < 0.1)
        if rng.random() < 0.2:
            session.commit(rng.randrange(5)).wait()


PICTURE = [{"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}]


@pytest.mark.parametrize("seed", range(6))
def test_an_agent_alternates_through_pictures_pinned_steps_and_calls_that_were_broken_off(runtime, seed):
    rng, session = random.Random(seed), runtime.session()

    def append(messages, **options):
        session.append(messages, **options)
        check_alternation(sent(session, rng.choice([900, 2500, 50_000])))

    for n in range(16):
        append(user(f"Order ZX-{n}00. {words(rng.choice([3, 90]))}"))
        for id in (f"a{n}", f"b{n}")[: rng.randrange(3)]:
            append([call(id), result(id, rng.choice([PICTURE, "ok", words(200)]))], pinned=rng.random() < 0.1)
        append(rng.choice([reply(words(90)), reply("Done."), reply(""), call(f"c{n}")]))
        if rng.random() < 0.2:
            session.commit(rng.randrange(5)).wait()


def test_a_reply_stands_between_a_result_and_its_picture(runtime):
    thinking = call("a") | {"reasoning_content": "Look."}
    *_, bridge, shown = sent(holding(runtime, "openai", [ASK, thinking, result("a", PICTURE), user("Well?")]))
    assert bridge == reply("(continued)") | {"reasoning_content": ""}
    assert shown == user([*PICTURE, text("Well?")])


@pytest.mark.parametrize("format", PROVIDERS)
def test_a_recalled_block_shares_its_querys_message(runtime, format):
    session = runtime.session(format=format, recall="session")
    session.append([ASK, reply("The heron nests behind the boathouse."), *turns(20)])
    session.commit(2).wait()
    session.append(user("Where does the heron nest?"))
    assert session.context().recalled
    check_alternation(sent(session))


def test_a_checkpoint_shares_its_querys_message(runtime):
    steps = [message for n in range(20) for message in (call(f"c{n}"), result(f"c{n}", words(50)))]
    session = holding(runtime, "openai", [ASK, *steps])
    session.commit(retention_mode="turn_budget", retained_message_token_budget=300).wait()
    check_alternation(sent(session))
    assert "Go.\n\n<generated-record>\nCheckpoint" in sent(session)[0]["content"]


def test_the_hosts_own_messages_in_a_row_stay_apart(runtime):
    chat = [ASK, call("a"), result("a"), user("Stop."), user("Now."), reply("One."), reply("Two.")]
    assert sent(holding(runtime, "openai", chat)) == chat


def test_a_replaced_id_is_nine_letters_or_digits(runtime):
    messages = sent(holding(runtime, "openai", [ASK, *[call("a"), result("a")] * 2]))
    assert re.fullmatch("[a-zA-Z0-9]{9}", messages[-1]["tool_call_id"])


@pytest.mark.parametrize("format", PROVIDERS)
def test_what_a_model_botched_is_repaired_and_kept_in_the_history(runtime, format):
    botched = call("a", name="files.write")
    botched["tool_calls"][0]["function"]["arguments"] = '{"path": "a.txt", "text": "hel'
    chat = [ASK, botched, result("a"), reply("It failed. \n")]
    session = holding(runtime, "openai", chat)
    assert all(word in json.dumps(sent(session, format=format)) for word in ("files_write", "hel", "It failed."))
    assert list(session.history()) == chat


def test_a_hosted_call_is_sent_unchanged_at_every_stage(runtime):
    start, *_, end = program(1)
    paused = [reply(start["content"][:1]), end]
    for rest in (program(1), paused):
        session, chat = runtime.session(format="anthropic"), [ASK, *rest]
        for count, message in enumerate(chat, 1):
            session.append(message)
            if message["role"] == "user" or message["content"][-1]["type"] != "tool_use":
                assert sent(session) == chat[:count]


def test_no_cut_or_commit_parts_a_hosted_call_from_its_result(runtime):
    session = holding(runtime, "anthropic", [ASK, *(m for n in range(8) for m in program(n, size=60))])
    shown = [json.dumps(sent(session, budget)) for budget in range(250, 2500, 75)]
    assert {'"caller"' in messages for messages in shown} == {True, False}
    session.commit(2).wait()
    assert sent(session)[-5:] == program(7, size=60)


def test_a_hosted_call_that_the_user_broke_off_becomes_text(runtime):
    messages = sent(holding(runtime, "anthropic", [ASK, *program(1)[:2], user("Stop.")]))
    assert [block["type"] for block in messages[1]["content"]] == ["text", "tool_use"]


def test_a_program_that_has_lost_its_reasoning_is_named_by_no_call(runtime):
    thought = {"type": "reasoning", "id": "rs_1", "summary": []}
    start = {"type": "program", "id": "pg_1", "call_id": "p", "code": "ls()", "fingerprint": "Zg"}
    made = {"type": "function_call", "call_id": "a", "name": "ls", "arguments": "{}"}
    chat = [ASK, thought, reply("Yes."), ASK, thought, start, made | {"caller": {"type": "program", "caller_id": "p"}}]
    assert sent(holding(runtime, "responses", [*chat, LATE]))[-2:] == [made, LATE]  # no item is sent twice


ASYNC = {"type": "function_call", "call_id": "a", "name": "ls", "arguments": "{}", "async": True}
LATE = {"type": "function_call_output", "call_id": "a", "output": "129 EUR"}
MEANWHILE = [reply("Started."), user("And?"), reply("Waiting.")]
UNHURRIED = {
    "responses": [ASK, ASYNC, *MEANWHILE, LATE],
    "anthropic": [
        ASK,
        reply([use("a")]),
        answer("a", status="running"),
        *MEANWHILE,
        answer("a", status="running"),
        reply("Nearly."),
        answer("a", "129 EUR"),
    ],
}


@pytest.mark.parametrize("format", UNHURRIED)
def test_an_asynchronous_call_takes_its_result_later(runtime, format):
    session, chat = runtime.session(format=format), UNHURRIED[format]
    for count, message in enumerate(chat, 1):
        session.append(message)
        assert message == reply([use("a")]) or sent(session) == chat[:count]
    for other in PROVIDERS:
        assert "129 EUR" in json.dumps(sent(session, format=other))
    session.commit(1).wait()
    assert "<tool-output>" in json.dumps(sent(session))  # its call is gone


def test_the_sdks_parsed_items_are_sent_as_plain_ones(runtime):
    block = {"type": "output_text", "text": "{}", "annotations": []}
    message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [block]}
    made = {"type": "function_call", "call_id": "a", "name": "ls", "arguments": "{}"}
    parsed = [
        ParsedResponseOutputMessage[dict](**message | {"content": [block | {"parsed": {"a": 1}}]}),
        ParsedResponseFunctionToolCall(**made, parsed_arguments={"a": 1}),
    ]
    session = holding(runtime, "responses", [ASK, *parsed, LATE])
    assert sent(session) == [ASK, message, made, LATE]
    assert list(session.history())[2]["parsed_arguments"] == {"a": 1}


@pytest.mark.parametrize("format", PROVIDERS)
def test_a_hosts_own_fields_are_kept_but_neither_sent_nor_counted(runtime, format):
    chat = [ASK | {"timestamp": 1, "metadata": {"notes": words(500)}}, reply("Yes.") | {"diagnostics": {"a": 1}}]
    session = holding(runtime, format, chat)
    assert sent(session) == [ASK, reply("Yes.")]
    assert session.context().estimated_tokens < 100
    assert list(session.history()) == chat


def test_a_shortened_step_keeps_its_reasoning_content(runtime):
    chat = [ASK, call("a") | {"reasoning_content": words(3000, "think")}, result("a", words(3000))]
    for budget in (300, 1000, 5000):
        check_reasoning_content(sent(holding(runtime, "openai", chat), budget))


HOUR, MINUTES = {"type": "ephemeral", "ttl": "1h"}, {"type": "ephemeral"}


@pytest.mark.parametrize("tool_marks", [[], [MINUTES], [HOUR, HOUR], [HOUR, MINUTES, MINUTES], [HOUR] * 4])
def test_cache_breakpoints_leave_room_for_those_on_tools_and_keep_the_hour(runtime, tool_marks):
    tools = [{"name": f"t{n}", "input_schema": {}, "cache_control": mark} for n, mark in enumerate(tool_marks)]
    chat = [system([text("Be brief.") | {"cache_control": HOUR}]), ASK, reply("Yes."), ASK, *program(1)[:2]]
    session = holding(runtime, "anthropic", chat)
    messages = sent(session, tools=tools, cache_breakpoints=True)
    assert ("cache_control" in json.dumps(messages)) == (len(tools) < 4)
    if len(tools) < 3:
        expected = MINUTES if MINUTES in tool_marks else HOUR
        assert session.context(tools=tools, cache_breakpoints=True).system[0]["cache_control"] == expected


def test_the_oldest_of_a_hosts_own_marks_give_way(runtime):
    marked = [text("Go.") | {"cache_control": MINUTES}]
    messages = sent(holding(runtime, "anthropic", [system(marked), *[user(marked), reply("Yes.")] * 5]))
    assert ["cache_control" in message["content"][0] for message in messages[::2]] == [False, False, True, True, True]


def test_a_hosts_own_marks_leave_room_for_those_on_tools_and_count_inside_results(runtime):
    marked = [text("ok") | {"cache_control": MINUTES}]
    steps = [message for n in range(5) for message in (reply([use(f"c{n}")]), answer(f"c{n}", marked))]
    tools = [{"name": "ls", "input_schema": {}, "cache_control": MINUTES}]
    messages = sent(holding(runtime, "anthropic", [ASK, *steps]), tools=tools)
    assert ["cache_control" in json.dumps(message) for message in messages[2::2]] == [False, False, True, True, True]


EFFORT = {"role": "system", "content": [], "output_config": {"effort": "low"}}
MORE_TOOLS = {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "ls"}]}


@pytest.mark.parametrize(
    ("format", "chat"),
    [
        ("anthropic", [ASK, reply("Yes."), EFFORT, ASK]),
        ("anthropic", [EFFORT, ASK]),
        ("responses", [ASK, {"id": "msg_x"}, ASK, {"type": "item_reference", "id": "msg_y"}]),
        ("responses", [MORE_TOOLS, ASK, reply("Yes."), MORE_TOOLS, ASK]),
    ],
)
def test_messages_without_words_are_kept(runtime, format, chat):
    session = holding(runtime, format, chat)
    assert sent(session) == list(session.history()) == chat
    for other in PROVIDERS:
        sent(session, format=other)


@pytest.mark.parametrize(
    ("format", "messages", "breach"),
    [
        ("openai", [ASK | {"timestamp": 1}], "fields"),
        ("openai", [ASK, call("a", name="a.b"), result("a")], "unusable name"),
        ("responses", [ASK, ASYNC | {"arguments": '{"a'}], "not a JSON object"),
        ("responses", [ASK, ASYNC | {"parsed_arguments": {}}], "fields"),
        ("responses", [ASK, ASYNC | {"caller": {"type": "program", "caller_id": "p"}}], "program"),
        ("anthropic", [ASK, reply("Yes. ")], "white space"),
        ("anthropic", [ASK, *program(1)[2:4]], "caller"),
        ("anthropic", [ASK, program(1)[-1]], "without its use"),
        ("anthropic", [ASK, *program(1)[:2], ASK], "without their results"),
        ("anthropic", [ASK, program(1)[0], answer("a1", cache_control=MINUTES)], "program's call"),
        ("anthropic", [user([text("a") | {"cache_control": mark} for mark in (MINUTES, HOUR)])], "an hour"),
    ],
)
def test_the_checker_refuses_each_shape(format, messages, breach):
    with pytest.raises(AssertionError, match=breach):
        check(format, messages)


def test_a_speakers_name_is_sent_as_the_provider_takes_it(runtime):
    names = ["Zoë Smith", "crew/lead", "李雷", "n" * 70, ""]
    messages = [{"role": "user", "name": name, "content": "Hello."} for name in names]
    session = holding(runtime, "openai", messages)
    assert [message.get("name") for message in sent(session)] == ["Zoë_Smith", "crew_lead", "李雷", "n" * 64, None]
    assert list(session.history()) == messages


SOUND = {"id": "audio_1", "data": "UklGRiQ7" * 20_000, "expires_at": 1, "transcript": "The ferry leaves at nine."}
SPOKEN = [ASK, {"role": "assistant", "content": None, "audio": SOUND}, user("From where?")]
SPOKEN_BY_ID = [ASK, {"role": "assistant", "audio": {"id": "audio_1"}}, user("From where?")]


@pytest.mark.parametrize("format", PROVIDERS)
def test_a_spoken_reply_is_sent_as_its_transcript(runtime, format):
    session = holding(runtime, "openai", SPOKEN)
    messages = sent(session, 100, format=format)
    assert len(messages) == 3 and SOUND["transcript"] in json.dumps(messages[1]) and "audio" not in messages[1]
    assert list(session.history()) == SPOKEN


def test_a_spoken_reply_without_a_transcript_is_sent_by_its_id_and_is_the_same_reply(runtime):
    by_id = holding(runtime, "openai", SPOKEN_BY_ID)
    assert sent(by_id) == SPOKEN_BY_ID
    assert "[audio not shown]" in json.dumps(sent(by_id, format="anthropic")[1])
    whole = holding(runtime, "openai", SPOKEN)
    assert whole.sync(SPOKEN_BY_ID).branch_id is None
    assert list(whole.history()) == SPOKEN
