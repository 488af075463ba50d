"""Putting a reply together from a stream, however servers word it and networks divide it."""

import json

import pytest

from turnkeep.gateway.replies import StreamReader


def read(format, events, line_end="\n", size=1):
    texts = [event if isinstance(event, str) else json.dumps(event, ensure_ascii=False) for event in events]
    data = "".join(f": ping{line_end}data: {text}{line_end * 2}" for text in texts).encode()
    reader = StreamReader(format)
    ends = [reader.feed(data[start : start + size]) for start in range(0, len(data), size)]
    return reader.reply(), sum(end is not None for end in ends)


def delta(index=0, finish_reason=None, **fields):
    return {"choices": [{"index": index, "delta": fields, "finish_reason": finish_reason}]}


def call(id, arguments):
    return {"id": id, "type": "function", "function": {"name": "read", "arguments": arguments}}


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_a_chat_stream_may_be_divided_anywhere(line_end, size):
    events = [
        delta(role="assistant", content="Ça "),
        delta(1, content="another choice"),
        delta(role="assistant", content="va [DONE]", tool_calls=[call("a", "{") | {"index": 0}]),
        delta(tool_calls=[{"index": 0, "id": "", "function": {"name": "", "arguments": "}"}}]),
        delta(tool_calls=[call("b", "{}") | {"index": 0}], finish_reason="tool_calls"),  # some number every call 0
        {"choices": [], "usage": {"prompt_tokens": 5}},
        "[DONE]",
    ]
    message = {"role": "assistant", "content": "Ça va [DONE]", "tool_calls": [call("a", "{}"), call("b", "{}")]}
    assert read("openai", events, line_end, size) == (([message], {"prompt_tokens": 5}), 1)


def test_hosted_calls_and_citations_are_kept_whole():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    citation = {"type": "web_search_result_location", "url": "https://example.com"}
    deltas = [
        (0, {"type": "input_json_delta", "partial_json": '{"query": '}),
        (0, {"type": "input_json_delta", "partial_json": '"fares"}'}),
        (1, {"type": "citations_delta", "citation": citation}),
        (1, {"type": "text_delta", "text": "129 EUR"}),
    ]
    events = [
        {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 9, "output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": search},
        {"type": "content_block_start", "index": 1, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": index, "delta": change} for index, change in deltas),
        {"type": "message_delta", "usage": {"input_tokens": None, "output_tokens": 20}},
        {"type": "message_stop"},
    ]
    content = [search | {"input": {"query": "fares"}}, {"type": "text", "text": "129 EUR", "citations": [citation]}]
    reply, _ = read("anthropic", events)
    assert reply == ([{"role": "assistant", "content": content}], {"input_tokens": 9, "output_tokens": 20})


@pytest.mark.parametrize(
    ("format", "events"),
    [
        ("openai", [delta(content="Half"), "[DONE]"]),
        ("openai", [delta(content="Half", finish_reason="stop"), {"error": {"message": "down"}}, "[DONE]"]),
        ("openai", ["not JSON", delta(content="Half", finish_reason="stop"), "[DONE]"]),
        ("responses", [{"type": "response.output_item.done", "item": {}}, {"type": "response.failed"}]),
        ("anthropic", [{"type": "message_start", "message": {}}, {"type": "error"}, {"type": "message_stop"}]),
        ("anthropic", [[], {"type": "message_stop"}]),
    ],
)
def test_a_stream_that_fails_has_no_reply(format, events):
    assert read(format, events)[0] is None
