import random

import pytest
from anthropic.types import MessageParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import EasyInputMessageParam, ResponseFunctionToolCallParam
from openai.types.responses.response_input_item_param import FunctionCallOutput
from pydantic import TypeAdapter

from support import provider_rules
from support.conversations import WRITERS, untidy
from support.rendering import parsed, rendered
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats import FORMATS, repair
from turnkeep.core.messages.drafts import drafts_of

CALL = {"id": "a", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
TELLING = {
    "openai": [
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "a.txt"},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "https://a.example/a.png"}}]},
    ],
    "anthropic": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "ls", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "a.txt"}]},
    ],
    "responses": [
        {"type": "function_call", "call_id": "a", "name": "ls", "arguments": "{}"},
        {"role": "user", "content": [{"type": "input_text", "text": "Go."}]},
    ],
    "native": [{"role": "user", "parts": [{"type": "text", "text": "Go."}]}],
}
SDK_TYPES = {
    "openai": ChatCompletionMessageParam,
    "anthropic": MessageParam,
    "responses": EasyInputMessageParam | ResponseFunctionToolCallParam | FunctionCallOutput,
}


@pytest.mark.parametrize(("right", "wrong"), [(a, b) for a in TELLING for b in TELLING if a != b])
def test_a_message_in_the_wrong_format_is_refused_with_the_right_one(right, wrong):
    for message in TELLING[right]:
        with pytest.raises(InvalidArgument, match=f'pass format="{right}"'):
            drafts_of([message], wrong)


def unfolded(value):
    """pydantic checks an Iterable only as it is read."""
    if isinstance(value, dict):
        return {key: unfolded(item) for key, item in value.items()}
    return [unfolded(item) for item in value] if hasattr(value, "__next__") or isinstance(value, list) else value


@pytest.mark.parametrize("target", SDK_TYPES)
def test_converted_messages_are_of_the_sdks_types_with_no_other_field(target):
    adapter = TypeAdapter(SDK_TYPES[target])
    for source in sorted(WRITERS.keys() - {target}):
        for message in rendered(source, untidy(source, random.Random(1), steps=60), target):
            assert unfolded(adapter.validate_python(message)) == message


@pytest.mark.parametrize("target", ["openai", "anthropic"])
def test_converted_history_keeps_parallel_calls_together(target):
    call = TELLING["responses"][0]
    items = [{"role": "user", "content": "Go."}, call, call | {"call_id": "b"}]
    items += [{"type": "function_call_output", "call_id": id, "output": id} for id in "ab"]
    provider_rules.check(target, list(repair.converted_all(parsed("responses", items), FORMATS[target])))


ASK = {"role": "user", "content": "Go."}


@pytest.mark.parametrize(
    ("format", "messages", "breach"),
    [
        ("openai", [ASK, TELLING["openai"][0]], "without their tool message"),
        ("openai", [ASK, TELLING["openai"][1]], "answers no call"),
        ("openai", [ASK, *TELLING["openai"][:2] * 2], "used twice"),
        ("openai", [ASK, {"role": "assistant", "content": "Hi"}, *TELLING["openai"][:2]], "Gemini"),
        ("openai", [{"role": "user", "content": "\ud83d"}], "UTF-8"),
        ("responses", [ASK, TELLING["responses"][0]], "without their output"),
        ("responses", [ASK, {"type": "reasoning", "id": "rs_1", "summary": []}, ASK], "following item"),
        ("anthropic", TELLING["anthropic"], "first message"),
        ("anthropic", [ASK, TELLING["anthropic"][0], ASK], "results"),
        ("anthropic", [{"role": "user", "content": " "}], "blank"),
    ],
)
def test_the_checker_of_provider_rules_can_fail(format, messages, breach):
    with pytest.raises(AssertionError, match=breach):
        provider_rules.check(format, messages)
