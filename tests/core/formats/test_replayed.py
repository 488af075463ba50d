"""A reply is sent back as a request's types take it, whether it came as the SDK's object or as its `model_dump()`."""

import pytest
from anthropic.types import TextBlock, ToolUseBlock
from openai.types import responses

from support.rendering import rendered
from turnkeep.core.values import own

ASK = {"role": "user", "content": "Go."}


def sent(format, bodies):
    return rendered(format, [ASK, *own(bodies)])[1:]


def test_a_required_field_is_sent_as_null():
    run = {"type": "code_interpreter_call", "id": "ci_1", "container_id": "c", "status": "completed", "code": "1"}
    assert sent("responses", [responses.ResponseCodeInterpreterToolCall(**run)]) == [run | {"outputs": None}]


@pytest.mark.parametrize(
    ("call", "output", "extra"),
    [
        ({"type": "custom_tool_call", "name": "ls", "input": "."}, "a.txt", {"status": "completed"}),
        ({"type": "shell_call", "action": {}}, [{"stdout": "a"}], {"output": [{"stdout": "a", "created_by": "x"}]}),
    ],
)
def test_an_output_loses_what_only_a_reply_has(call, output, extra):
    answer = {"type": f"{call['type']}_output", "call_id": "c", "output": output}
    assert sent("responses", [call | {"call_id": "c"}, answer | extra])[1] == answer


def test_anthropic_gets_no_null_caller_and_no_cited_file_id():
    place = {"type": "char_location", "cited_text": "Hi", "document_index": 0, "document_title": "A"}
    place |= {"start_char_index": 0, "end_char_index": 2}
    blocks = [
        TextBlock(type="text", text="It greets.", citations=[place | {"file_id": "file_1"}]).model_dump(),
        ToolUseBlock(type="tool_use", id="c", name="ls", input={"caller": None}).model_dump(),
    ]
    text, call = sent("anthropic", [{"role": "assistant", "content": blocks}])[0]["content"]
    assert text["citations"] == [place]
    assert "caller" not in call and call["input"] == {"caller": None}
