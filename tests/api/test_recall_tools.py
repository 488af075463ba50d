import json
import re

import pytest
from anthropic.types import ToolParam
from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionMessageFunctionToolCall
from openai.types.responses import FunctionToolParam
from pydantic import TypeAdapter

from support import provider_rules
from turnkeep import InvalidArgument

BUDGET = 3000
OUTPUT = "\n".join(f"row {n}: 状态 {'needle' if n % 10 == 0 else 'hay'} 🙂" for n in range(1200))


def call_of(name, arguments, id="c1"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": text}}


def ask(session, name, arguments):
    text = session.run_tool(call_of(name, arguments))["content"]
    assert provider_rules.count_text(text) <= BUDGET // 6
    return text


@pytest.fixture
def session(runtime):
    return runtime.session("s", token_budget=BUDGET)


@pytest.fixture
def stored(session):
    session.append({"role": "user", "content": "Dump the table."})
    session.append({"role": "assistant", "tool_calls": [call_of("dump", {}, "d")]})
    session.append({"role": "tool", "tool_call_id": "d", "content": OUTPUT}, ids=["dump"])
    return re.search(r"tr_\w+", session.context().messages[-1]["content"])[0]


@pytest.fixture
def talk(session):
    ids = [f"m{n}" for n in range(60)]
    messages = [{"role": ("user", "assistant")[n % 2], "content": f"word{n} " + "and so on " * 20} for n in range(60)]
    session.append(messages, ids=ids)
    session.commit().wait()
    return ids


def test_a_stored_result_is_read_whole_by_following_each_pages_advice(session, stored):
    read, offset = "", 0
    while offset is not None:
        page, _, advice = ask(session, "read_tool_result", {"tool_result_id": stored, "offset": offset}).rpartition(
            "\n"
        )
        read, offset = read + page, (more := re.search(r"offset=(\d+)", advice)) and more[1]
    assert read == OUTPUT


def test_every_match_in_a_stored_result_is_reached_by_skipping(session, stored):
    offsets, skip = [], 0
    while skip is not None:
        text = ask(session, "search_tool_result", {"tool_result_id": stored, "q": "needle", "skip": skip})
        offsets += map(int, re.findall(r"\[offset (\d+)\]", text))
        skip = (more := re.search(r"skip=(\d+)", text)) and more[1]
    assert offsets == [match.start() for match in re.finditer("needle", OUTPUT)]


def test_a_long_message_is_read_whole_by_its_id(session, stored):
    read, offset = "", 0
    while offset is not None:
        text = ask(session, "read_history", {"message_id": "dump", "offset": offset}).partition("\n")[2]
        more = re.search(r"\n\[For the rest.*offset=(\d+)\.\]$", text)
        read, offset = read + (text[: more.start()] if more else text), more and more[1]
    assert read == OUTPUT


@pytest.mark.parametrize("way", ["after", "before"])
def test_archived_messages_are_walked_in_either_direction(session, talk, way):
    seen, at = [], talk[0 if way == "after" else -1]
    while at:
        text = ask(session, "read_history", {way: at})
        ids = re.findall(r"\[message (m\d+),", text)
        seen = seen + ids if way == "after" else ids + seen
        at = (more := re.search(rf'{way}="(\w+)"', text)) and more[1]
    assert seen == (talk[1:] if way == "after" else talk[:-1])


@pytest.mark.parametrize("way", ["after", "before"])
def test_a_walk_can_go_past_a_message_too_long_for_a_page(session, stored, way):
    session.append({"role": "user", "content": "Thanks."}, ids=["thanks"])
    start = "thanks" if way == "before" else session.page().message_ids[1]
    assert f'{way}="dump"' in ask(session, "read_history", {way: start})


def test_search_names_the_archived_message_and_not_the_question(session, talk):
    call = call_of("search_history", {"q": "word17"})
    session.append({"role": "assistant", "tool_calls": [call]})
    assert re.findall(r"\[message (\w+),", session.run_tool(call)["content"]) == ["m17"]


def test_no_answer_holds_reasoning(session):
    session.append({"role": "assistant", "content": "Use teal.", "reasoning_content": "secret teal"}, ids=["a"])
    for name, arguments in (
        ("read_history", {"message_id": "a"}),
        ("read_history", {}),
        ("search_history", {"q": "teal"}),
    ):
        text = ask(session, name, arguments)
        assert "Use teal." in text and "secret" not in text


@pytest.mark.parametrize(
    ("name", "arguments", "advice"),
    [
        ("read_tool_result", "{broken", "tool_result_id"),
        ("read_tool_result", "[1]", "tool_result_id"),
        ("read_tool_result", {"tool_result_id": "../../format.json"}, "Copy the id"),
        ("read_tool_result", {"tool_result_id": "tr_1_00000000", "offset": -1}, "offset"),
        ("search_tool_result", {"tool_result_id": "tr_1_00000000", "q": ""}, "q"),
        ("read_history", {"message_id": "nope"}, "no message 'nope'"),
        ("read_history", {"before": "a", "after": "b"}, "only one"),
        ("read_history", {"message_id": "\ud800" * 5000}, "Copy the id"),
        ("search_history", {"query": "x"}, "q, skip"),
    ],
)
def test_bad_arguments_get_advice_and_no_exception(session, name, arguments, advice):
    text = ask(session, name, arguments)
    assert text.startswith("Error: ") and advice in text


@pytest.mark.parametrize("format", ["openai", "responses", "anthropic", "native"])
def test_an_answer_pairs_with_its_call_in_every_format(session, stored, format):
    arguments = {"tool_result_id": stored, "offset": None}
    name, text = "read_tool_result", json.dumps(arguments)
    field, call = {
        "openai": ("tool_calls", ChatCompletionMessageFunctionToolCall(**call_of(name, arguments))),
        "responses": (None, {"type": "function_call", "call_id": "c1", "name": name, "arguments": text}),
        "anthropic": ("content", {"type": "tool_use", "id": "c1", "name": name, "input": arguments}),
        "native": ("parts", {"type": "tool", "tool_id": "c1", "tool_name": name, "tool_input": arguments}),
    }[format]
    session.append({"role": "assistant", field: [call]} if field else call, format=format)
    session.append(session.run_tool(call, format=format), format=format)
    last = session.context().messages[-1]
    assert last["tool_call_id"] == "c1" and last["content"].startswith(OUTPUT[:200])
    assert len(session.tool_results()) == 1


@pytest.mark.parametrize(
    ("format", "kind"),
    [("openai", ChatCompletionFunctionToolParam), ("responses", FunctionToolParam), ("anthropic", ToolParam)],
)
def test_schemas_are_of_the_vendors_types(session, format, kind):
    tools = session.tools(format)
    assert [TypeAdapter(kind).validate_python(tool) for tool in tools] == tools
    assert len(tools) == 4


def test_what_is_not_a_recall_call_is_left_to_the_host(session):
    assert session.run_tool(call_of("weather", {})) is None
    assert session.run_tool({"type": "text", "text": "Hello."}, format="anthropic") is None
    with pytest.raises(InvalidArgument, match="whole message"):
        session.run_tool({"role": "assistant", "tool_calls": [call_of("read_history", {})]})
