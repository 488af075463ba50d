"""Usage in each provider's shape, and whole replies."""

import anthropic.types
import litellm
import pytest
from agents.usage import Usage as AgentsUsage
from langchain_core.messages.ai import UsageMetadata
from openai.types import CompletionUsage
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseUsage
from pydantic_ai.usage import RequestUsage

from turnkeep import InvalidArgument, Runtime

QUERY = {"role": "user", "content": "Hello"}
REPLY = {"role": "assistant", "content": "Hi"}
CHAT = {
    "prompt_tokens": 100,
    "completion_tokens": 20,
    "total_tokens": 120,
    "prompt_tokens_details": {"cached_tokens": 60},
    "completion_tokens_details": {"reasoning_tokens": 5},
}
RESPONSES = {
    "input_tokens": 100,
    "output_tokens": 20,
    "total_tokens": 120,
    "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 5},
}
ANTHROPIC = {"input_tokens": 10, "output_tokens": 20, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}


@pytest.fixture
def session(tmp_path):
    with Runtime(tmp_path) as runtime:
        session = runtime.session("s")
        session.append(QUERY)
        yield session


def totals(session):
    usage = session.info().usage
    return usage.requests, usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.reasoning_tokens


@pytest.mark.parametrize(
    ("usage", "reasoning"),
    [
        (CHAT, 5),
        (CompletionUsage(**CHAT), 5),
        (ResponseUsage(**RESPONSES), 5),
        (AgentsUsage(requests=1, **RESPONSES), 5),
        (ANTHROPIC, 0),
        (anthropic.types.Usage(**ANTHROPIC), 0),
        (litellm.Usage(100, 20, 120, cache_read_input_tokens=60, cache_creation_input_tokens=30), 0),
        (RequestUsage(input_tokens=100, output_tokens=20, cache_read_tokens=60, details={"reasoning_tokens": 5}), 5),
        (
            UsageMetadata(
                input_tokens=100,
                output_tokens=20,
                total_tokens=120,
                input_token_details={"cache_read": 60},
                output_token_details={"reasoning": 5},
            ),
            5,
        ),
    ],
)
def test_every_shape_gives_the_same_totals(session, usage, reasoning):
    session.append(REPLY, usage=usage)
    assert totals(session) == (1, 100, 20, 60, reasoning)


def test_a_whole_reply_brings_its_own_and_is_counted_once(session):
    choices = [{"index": 0, "finish_reason": "stop", "message": REPLY}]
    chat = ChatCompletion(id="c", object="chat.completion", created=1, model="m", choices=choices, usage=CHAT)
    text = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hi"}]}
    response = Response.construct(
        id="r", output=[{"type": "reasoning", "id": "rs", "summary": []}, text], usage=RESPONSES
    )
    content = [{"type": "text", "text": "Hi"}]
    message = anthropic.types.Message(
        id="m", type="message", role="assistant", model="m", content=content, usage=ANTHROPIC
    )
    for format, reply in {"openai": chat, "responses": response, "anthropic": message}.items():
        for _ in range(2):
            session.append([reply, QUERY], ids=[format, f"after {format}"], format=format)
    assert [message["content"] for message in session.context().messages[:3]] == ["Hello", "Hi", "Hello"]
    assert session.info().total_message_count == 8
    assert totals(session) == (3, 300, 60, 180, 10)
    session.commit(keep_recent_count=2).wait()
    assert totals(session) == (3, 300, 60, 180, 10)
    with pytest.raises(InvalidArgument, match='format="responses"'):
        session.append(response)


def test_the_blocks_of_one_streamed_reply_are_one_request(session):
    for output in (1, 1, 20):
        session.append(REPLY | {"id": "m", "usage": ANTHROPIC | {"output_tokens": output}}, format="anthropic")
    assert totals(session) == (1, 100, 20, 60, 0)


def test_figures_that_are_no_counts_cost_no_reply(session):
    session.append(REPLY, usage={"prompt_tokens": -4, "completion_tokens": float("nan"), "prompt_tokens_details": 3})
    assert totals(session) == (1, 0, 0, 0, 0)


@pytest.mark.parametrize(("message", "usage"), [(REPLY, 120), (REPLY, {"tokens": 1}), (QUERY, CHAT), (REPLY, [1, 2])])
def test_a_hosts_mistake_is_named_and_stores_nothing(session, message, usage):
    with pytest.raises(InvalidArgument, match="usage"):
        session.append(message, usage=usage)
    assert session.info().total_message_count == 1
