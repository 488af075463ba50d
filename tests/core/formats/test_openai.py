import pytest

from support.rendering import rendered
from turnkeep.core.formats.repair import MISSING_RESULT

ASK = {"role": "user", "content": "Go."}


def call(id, arguments="{}"):
    return {"id": id, "type": "function", "function": {"name": "ls", "arguments": arguments}}


def step(id, **fields):
    return [
        {"role": "assistant", "content": None, "tool_calls": [call(id)], **fields},
        {"role": "tool", "tool_call_id": id, "content": "a.txt"},
    ]


@pytest.mark.parametrize("fields", [{"content": ""}, {"reasoning_content": "Hmm."}, {"extra_content": {"a": 1}}])
def test_a_valid_step_is_sent_as_it_came(fields):
    assert rendered("openai", [ASK, *step("a", **fields)]) == [ASK, *step("a", **fields)]


def test_a_reused_id_is_replaced_in_the_call_and_its_result():
    _, first, _, second, result = rendered("openai", [ASK, *step("a"), *step("a")])
    assert first["tool_calls"][0]["id"] == "a"
    assert second["tool_calls"][0]["id"] == result["tool_call_id"] != "a"


def test_litellm_still_finds_a_gemini_signature_that_was_in_a_long_id():
    signature = "c2lnbmF0dXJl" * 20
    _, reply, result = rendered("openai", [ASK, *step(f"call_1__thought__{signature}")])
    [sent] = reply["tool_calls"]
    assert len(sent["id"]) <= 40
    assert sent["id"] == result["tool_call_id"]
    assert sent["provider_specific_fields"] == {"thought_signature": signature}


def test_words_before_a_call_join_its_message():
    words = [{"role": "assistant", "content": text} for text in ("One.", "Two.")]
    assert rendered("openai", [ASK, *words, *step("a")]) == [ASK, *step("a", content="One.\n\nTwo.")]


def test_an_empty_reply_and_an_empty_list_of_calls_are_left_out():
    replies = [{"role": "assistant", "content": None, "reasoning_content": "Hmm."}, ASK]
    replies.append({"role": "assistant", "content": "Done.", "tool_calls": []})
    assert rendered("openai", [ASK, *replies]) == [ASK, ASK, {"role": "assistant", "content": "Done."}]


def test_pinned_is_not_sent():
    reply, result = step("a")
    assert rendered("openai", [ASK | {"pinned": True}, reply, result | {"pinned": True}]) == [ASK, reply, result]


def test_a_legacy_function_call_becomes_a_tool_call():
    legacy = {"role": "assistant", "content": None, "function_call": call("")["function"]}
    _, reply, result = rendered("openai", [ASK, legacy, {"role": "function", "name": "ls", "content": "a.txt"}])
    assert reply == step(result["tool_call_id"])[0]
    assert (result["role"], result["content"]) == ("tool", "a.txt")


def test_broken_arguments_are_wrapped_in_an_object():
    messages = [ASK, {"role": "assistant", "content": None, "tool_calls": [call("a", '{"path": "a.t')]}]
    missing = {"role": "tool", "tool_call_id": "a", "content": MISSING_RESULT}
    wrapped = messages[1] | {"tool_calls": [call("a", '{"input":"{\\"path\\": \\"a.t"}')]}
    assert rendered("openai", messages) == [ASK, wrapped, missing]
    assert rendered("openai", messages, "anthropic")[1]["content"][0]["input"] == {"input": '{"path": "a.t'}
