"""Evidence: once a question on a long dialogue is appended, how much of what answers it the context holds.

Only `token_budget` is set.
"""

import statistics
import tempfile

from benchmarks.search import locomo

from support import corpus
from support.provider_rules import count_tokens
from turnkeep import Runtime

BUDGETS = (2000, 4000)


def message_of(line):
    _, role, text, _ = line
    return {"role": role, "content": text}


def turnkeep(lines, questions, budget, embedding_model=None, **settings):
    with tempfile.TemporaryDirectory() as data, Runtime(data, embedding_model=embedding_model) as runtime:
        session = runtime.session("dialogue", token_budget=budget, **settings)
        for line in lines:
            session.append(message_of(line), ids=[line[0]], created_at=[line[3]])
        for question in questions:
            session.append({"role": "user", "content": question})
            session.wait(600)
            context = session.context()
            assert context.estimated_tokens <= budget
            yield context.messages
            session.rewind(lines[-1][0])


def _newest_that_fit(messages, room):
    for message in reversed(messages):
        room -= count_tokens("openai", [message])
        if room < 0:
            return
        yield message


def sliding_window(lines, questions, budget):
    for question in questions:
        yield list(_newest_that_fit([*map(message_of, lines), {"role": "user", "content": question}], budget))


def users_first(lines, questions, budget):
    """The user's messages, newest first, in half of the budget, and then the tail."""
    users = list(_newest_that_fit([message_of(line) for line in lines if line[1] == "user"], budget // 2))
    rest = [line for line in lines if message_of(line) not in users]
    for tail in sliding_window(rest, questions, budget - count_tokens("openai", users)):
        yield users + tail


def evidence(contexts_of, budget, *, tuned_on=False, every=1):
    """The mean share of a question's evidence lines that stand in its context, word for word."""
    shares = []
    for is_tuned_on, lines, questions in locomo():
        if is_tuned_on != tuned_on:
            continue
        texts = {id: " ".join(text.split()) for id, _, text, _ in lines}
        contexts = contexts_of(lines, [question for question, _ in questions[::every]], budget)
        for (_, wanted), context in zip(questions[::every], contexts, strict=True):
            shown = " ".join(word for message in context for word in message["content"].split())
            shares.append(sum(id in texts and texts[id] in shown for id in wanted) / len(wanted))
    return statistics.mean(shares)


def run() -> list[tuple[str, ...]]:
    """On the dialogues that were held out. Nothing without the public data."""
    if not corpus.files("dialogues"):
        return []
    rows = [("", *(f"Evidence at {budget:,}" for budget in BUDGETS))]
    for name, settings in {"turnkeep": {}, "turnkeep, recall=None": {"recall": None}}.items():

        def contexts_of(*case, settings=settings):
            return turnkeep(*case, **settings)

        shares = [evidence(contexts_of, budget) for budget in BUDGETS]
        rows.append((name, *(f"{share:.1%}" for share in shares)))
    for name, baseline in {"Sliding window": sliding_window, "The user's messages, then the tail": users_first}.items():
        rows.append((name, *(f"{evidence(baseline, budget):.1%}" for budget in BUDGETS)))
    return rows


if __name__ == "__main__":
    for row in run():
        print(*row, sep=" | ")
