"""The share of context tokens that repeat the previous context's prefix, which is what a prompt cache can serve.

Each coding transcript and each dialogue is replayed, with a read before every reply. A read counts once the history is
over the budget.
"""

import json
import tempfile
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, takewhile

from carry_over import users_first
from search import locomo
from truth import assistant, dialogues, user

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


def support_chat():
    """The held-out support chats, end to end."""
    chats = [corpus.load(path) for path in sorted((corpus.CORPUS / "support").glob("*.json"))[1::2]]
    return [message for chat in chats for message in chat if message["role"] != "system"][:700]


def quiz():
    """The worst case for recall: a held-out dialogue, and then nothing but questions on it."""
    *_, (_, _, questions) = locomo()
    answer = assistant("It was as you said, I believe, some time ago.")
    return [*dialogues()[-1], *(message for question, _ in questions for message in (user(question), answer))]


def run() -> list[tuple[str, ...]]:
    """A heading and a row for each way of trimming. Nothing without the public transcripts."""
    if not corpus.CORPUS.is_dir():
        return []
    agents = [corpus.load(path) for path in sorted((corpus.CORPUS / "coding").glob("*.json"))]
    kinds = {"Agents": agents, "Chat": dialogues()[3:], "Support": [support_chat()], "Questions": [quiz()]}
    ways = {
        "turnkeep": turnkeep_contexts,
        "turnkeep, auto commit off": lambda messages: turnkeep_contexts(messages, auto_commit_policy=None),
        "turnkeep, recall=None": lambda messages: turnkeep_contexts(messages, recall=None),
        "Sliding window": window_contexts,
        "User's messages first": users_first_contexts,
    }
    rows = [(f"At a budget of {BUDGET:,}, with the mean size of a context", *kinds)]
    for name, contexts_of in ways.items():
        results = [measure(contexts_of, transcripts) for transcripts in kinds.values()]
        rows.append((name, *(f"{share:.1%} of {size:,.0f}" for share, size, _ in results)))
    return rows


if __name__ == "__main__":
    for row in run():
        print("".join(cell.ljust(28) for cell in row))
