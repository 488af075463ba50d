"""The share of context tokens that repeat the previous context's prefix, which is what a prompt cache can serve.

Each coding transcript and each dialogue is replayed, with a read before every reply. A read counts once the history is
over the budget.
"""

import json
import tempfile
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, takewhile

from carry_over import SHARED, users_first
from truth import dialogues

from support import corpus
from support.provider_rules import count_tokens
from turnkeep import Runtime

BUDGET = 16_000


def tokens(messages):
    return sum(_tokens(json.dumps(message)) for message in messages)


@cache
def _tokens(message):
    return count_tokens("openai", [json.loads(message)])


def replies(messages):
    return [index for index, message in enumerate(messages) if message["role"] == "assistant" and index]


def turnkeep_contexts(messages, **settings) -> Iterator[list]:
    with tempfile.TemporaryDirectory() as data, Runtime(data) as runtime:
        session, start = runtime.session("replay", token_budget=BUDGET, **settings), 0
        for stop in replies(messages):
            session.append(messages[start:stop])
            start = stop
            yield session.context().messages
            session.wait()  # a summary lands while the model writes its reply


def window_contexts(messages) -> Iterator[list]:
    """The system prompt, and the newest messages that fit, never beginning with a result."""
    system = list(takewhile(lambda message: message["role"] == "system", messages))
    before = [0, *accumulate(tokens([message]) for message in messages)]
    start = len(system)
    for stop in replies(messages):
        while start < stop and (
            before[stop] - before[start] > BUDGET - tokens(system) or messages[start]["role"] == "tool"
        ):
            start += 1
        yield system + messages[start:stop]


def users_first_contexts(messages) -> Iterator[list]:
    return (users_first(messages[:stop], BUDGET) for stop in replies(messages))


def measure(contexts_of, transcripts):
    """The share, the mean size of a context, and the number of reads."""
    repeated = total = reads = 0
    for messages in transcripts:
        before, previous = [0, *accumulate(tokens([message]) for message in messages)], []
        for stop, context in zip(replies(messages), contexts_of(messages), strict=True):
            if before[stop] > BUDGET:
                same = takewhile(lambda pair: pair[0] == pair[1], zip(previous, context, strict=False))
                repeated += tokens([message for message, _ in same])
                total += tokens(context)
                reads += 1
            previous = context
    return repeated / total, total / reads, reads


def run() -> list[tuple[str, ...]]:
    """A heading and a row for each way of trimming. Nothing without the public transcripts."""
    if not SHARED.is_dir():
        return []
    agents = [corpus.load(path) for path in sorted((SHARED / "corpus" / "coding").glob("*.json"))]
    chats = dialogues()[1::2]
    ways = {
        "turnkeep, auto commit off": lambda messages: turnkeep_contexts(messages, auto_commit_policy=None),
        "turnkeep, auto commit on": turnkeep_contexts,
        "Sliding window": window_contexts,
        "User's messages first": users_first_contexts,
    }
    rows = [(f"At a budget of {BUDGET:,}", "Agents", "Mean context", "Reads", "Chat", "Mean context", "Reads")]
    for name, contexts_of in ways.items():
        cells = []
        for share, size, reads in (measure(contexts_of, agents), measure(contexts_of, chats)):
            cells += [f"{share:.1%}", f"{size:,.0f}", str(reads)]
        rows.append((name, *cells))
    return rows


if __name__ == "__main__":
    for row in run():
        print("".join(cell.ljust(28) for cell in row))
