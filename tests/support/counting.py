"""A provider's count that owes nothing to turnkeep's, and a host that talks to it."""

import json
import random

from turnkeep.core.messages import tokens

SENTENCE = "the disk heron job failed because a quota of 4471 blocks ran out on node seven after midnight"


def words(rng, count):
    return " ".join(rng.choices(SENTENCE.split(), k=count))


def counted(messages, rate=1.6, overhead=0):
    """What a provider with this rate and unseen overhead counts for OpenAI messages."""
    texts = [(m.get("content") or "") + json.dumps(m.get("tool_calls") or "") for m in messages]
    return overhead + int(rate * sum(tokens.count(text) + 3 for text in texts))


def converse(session, turns, rate=1.6, overhead=0, report=None, seed=0, size=150):
    """Yields each request's context and its size. `report` may falsify the figure that the provider gives."""
    rng = random.Random(seed)
    for turn in range(turns):
        session.append({"role": "user", "content": words(rng, rng.randrange(5, size))})
        session.wait()
        context = session.context()
        size_sent = counted(context.messages, rate, overhead)
        usage = {"prompt_tokens": report(turn, size_sent) if report else size_sent, "completion_tokens": 50}
        session.append({"role": "assistant", "content": words(rng, rng.randrange(5, size))}, usage=usage)
        yield context, size_sent
