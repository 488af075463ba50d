"""Replays real agents' logs under a budget, with what their providers really counted.

A log has the provider's count only for its whole history. The growth between two requests is what the messages between
them cost, so that is shared among them by length. A context then costs the log's unseen system prompt and tools, plus
the messages that it shows. Whatever turnkeep wrote itself is charged at the log's average rate.
"""

import json
from itertools import pairwise

import pytest

from support import corpus
from turnkeep import Runtime
from turnkeep.core.messages import tokens

pytestmark = corpus.needs_corpus


def claude_requests(path):
    """For each request: the messages that are new in it, its reply, and its usage."""
    requests, new = [], []
    for record in corpus.load(path):
        message = record.get("message")
        if not isinstance(message, dict) or record.get("isSidechain"):
            continue
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if message["role"] == "user":
            new.append({"role": "user", "content": blocks})
        elif requests and requests[-1][3] == message["id"]:
            requests[-1][1]["content"] += blocks
        else:
            requests.append((new, {"role": "assistant", "content": list(blocks)}, message["usage"], message["id"]))
            new = []
    return [request[:3] for request in requests]


def input_of(usage):
    return usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"]


def texts(messages):
    for message in messages:
        content = message["content"]
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            yield json.dumps([block.get(key) for key in ("text", "thinking", "input", "content", "id", "tool_use_id")])


def replay(session, requests):
    """The provider's count of each context."""
    prices, sizes = {}, []
    for (_, reply, before), (new, _, after) in pairwise(requests):
        lengths = {text: tokens.count(text) for text in texts([reply, *new])}
        growth = input_of(after) - input_of(before)
        prices |= {text: growth * length / sum(lengths.values()) for text, length in lengths.items()}
    rate = sum(prices.values()) / sum(map(tokens.count, prices))
    unseen = input_of(requests[0][2]) - rate * sum(map(tokens.count, texts(requests[0][0])))
    for new, reply, usage in requests:
        session.append(new)
        session.wait()
        shown = texts(session.context().messages)
        sizes.append(round(unseen + sum(prices.get(text) or rate * tokens.count(text) for text in shown)))
        session.append(reply, usage={"input_tokens": sizes[-1], "output_tokens": usage["output_tokens"]})
    return sizes


@pytest.mark.parametrize("commits", [True, False])
@pytest.mark.parametrize(("log", "budget"), [("d3ad", 32_000), ("d3ad", 64_000), ("example", 28_000), ("ba79", 20_000)])
def test_claude_code(tmp_path, log, budget, commits):
    [path] = [path for path in corpus.CLAUDE_CODE if path.name.startswith(log)]
    settings = {} if commits else {"auto_commit_policy": None}
    with Runtime(tmp_path) as runtime:
        sizes = replay(runtime.session("s", format="anthropic", token_budget=budget, **settings), claude_requests(path))
    assert 0.8 * budget <= max(sizes[1:]) <= budget


def test_codex_is_not_underestimated_nor_misled_by_its_web_searches(tmp_path):
    requests, reply = [], []  # the estimate and the real count, of those with no search
    with Runtime(tmp_path) as runtime:
        session = runtime.session("s", format="responses", token_budget=60_000, auto_commit_policy=None)
        for record in corpus.load(corpus.CODEX[0]):
            item = record["payload"]
            if record["type"] == "response_item":
                if item.get("role") in ("user", "developer") or item["type"].endswith("_output"):
                    session.append(item)
                else:
                    reply.append(item)
            elif item.get("type") == "token_count" and item["info"] and reply:
                usage, context = item["info"]["last_token_usage"], session.context()
                assert not context.stats.omitted_messages
                if not any(item["type"] == "web_search_call" for item in reply):
                    requests.append((context.estimated_tokens, usage["input_tokens"]))
                session.append(reply, usage=usage)
                reply = []
        assert session.info().usage.reasoning_tokens == 7562
    assert len(requests) == 6
    # One figure is 8,000 above that of the longer request after it, so it held more than the conversation.
    longest = requests[-1][1]
    assert all(estimate >= 0.96 * min(real, longest) for estimate, real in requests[1:])
