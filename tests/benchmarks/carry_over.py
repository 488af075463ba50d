"""Carry-over recall: how many of the identifiers and paths in the agent's next call its context still holds.

`PYTHONPATH=tests python tests/benchmarks/carry_over.py tuning` reports the half of the data that is not held out.
Real transcripts are replayed message by message. `scoring.py` says what counts.
"""

import json
import sys
import tempfile
from functools import partial

from langchain_core.messages import convert_to_messages, trim_messages
from scoring import count, needed_values, size, text_of, values_held

from support.corpus import CORPUS
from turnkeep import Runtime

BUDGETS = {"support": 1000, "coding": 4000}
HALVES = {"tuning": 0, "held-out": 1}  # every other transcript, from the first or from the second
HEADER = ("Carry-over recall", *(f"{name}, {budget:,} tokens" for name, budget in BUDGETS.items()))


def transcripts(folder, budget, half):
    """Those with a step to score, each with the values that its steps need."""
    paths = sorted((CORPUS / folder).glob("*.json"))
    if folder != "coding":  # there one session has nearly all of the values, so there is no half to hold out
        paths = paths[half::2]
    for path in paths:
        chat = [message for message in json.loads(path.read_bytes()) if message["role"] != "system"]
        if needs := needed_values(chat, budget):
            yield path.stem, chat, needs


def trimmed_by_langchain(history, budget):
    converted = convert_to_messages([{**message, "content": message.get("content") or ""} for message in history])
    originals = {id(new): old for new, old in zip(converted, history, strict=True)}

    def count_list(messages):
        return size(originals[id(message)] for message in messages)

    kept = trim_messages(converted, max_tokens=budget, token_counter=count_list, strategy="last", start_on="human")
    return [originals[id(message)] for message in kept]


def sliding_window(history, budget):
    """The newest messages that fit, without results whose call has gone."""
    start = len(history)
    while start and (budget := budget - size(history[start - 1 : start])) >= 0:
        start -= 1
    while start < len(history) and history[start]["role"] == "tool":
        start += 1
    return history[start:]


def users_first(history, budget, share=0.5):
    """The user's messages, newest first, in that share of the budget. A sliding window takes what they leave."""
    room, kept = int(budget * share), []
    for index in reversed(range(len(history))):
        if history[index]["role"] == "user":
            room -= size([history[index]])
            if room < 0:
                break
            kept.insert(0, index)
    tail = sliding_window(history, budget - size(history[index] for index in kept))
    return [history[index] for index in kept if index < len(history) - len(tail)] + tail


def old_results_cleared(history, budget):
    """All but the last three tool results are cleared, and a sliding window takes what fits of the rest."""
    old = set([index for index, message in enumerate(history) if message["role"] == "tool"][:-3])
    return sliding_window([{**m, "content": "[cleared]"} if i in old else m for i, m in enumerate(history)], budget)


def baseline(fit, cases, budget):
    for _, chat, needs in cases:
        yield from ((values, fit(chat[:index], budget)) for index, values in needs.items())


def turnkeep(caught_up, cases, budget):
    with tempfile.TemporaryDirectory() as data, Runtime(data, summarise=caught_up) as runtime:
        for name, chat, needs in cases:
            session = runtime.session(name, token_budget=budget)
            for index, message in enumerate(chat[: max(needs) + 1]):
                if index in needs:
                    if caught_up:
                        session.wait()
                    yield needs[index], session.context().messages
                session.append(message)


def ledger_tokens(context):
    texts = (text_of(message) for message in context if message["role"] == "user")
    records = (text.partition("</generated-record>")[0] for text in texts if text.startswith("<generated-record>"))
    return sum(count("".join(record.partition("## Ledger")[1:]).rstrip()) for record in records)


SYSTEMS = {
    "turnkeep, Phase 2 caught up": partial(turnkeep, True),
    "turnkeep, Phase 2 never run": partial(turnkeep, False),
    "LangChain trim_messages": partial(baseline, trimmed_by_langchain),
    "Sliding window": partial(baseline, sliding_window),
    "User's messages first": partial(baseline, users_first),
    "All but 3 tool results cleared": partial(baseline, old_results_cleared),
}


def run(half=HALVES["held-out"]):
    """A heading and a row for each way of trimming. Nothing without the public transcripts."""
    if not CORPUS.is_dir():
        return []
    columns = [_column(list(transcripts(folder, budget, half)), budget) for folder, budget in BUDGETS.items()]
    titles = [
        *SYSTEMS,
        "Ledger's greatest share of the budget",
        "Ledger's greatest share of a context",
        "Values needed",
    ]
    return [HEADER, *zip(titles, *columns, strict=True)]


def _column(cases, budget):
    needed = sum(len(values) for _, _, needs in cases for values in needs.values())
    cells, ledgers = [], []
    for contexts in SYSTEMS.values():
        held = over_budget = 0
        for values, context in contexts(cases, budget):
            held += values_held(values, context, budget)
            if size(context) > budget:
                over_budget += 1
            ledgers.append((ledger_tokens(context), size(context) or 1))
        cells.append(f"{held / needed:.1%}" + (f" ({over_budget} over budget)" if over_budget else ""))
    shares = max(ledger / budget for ledger, _ in ledgers), max(ledger / whole for ledger, whole in ledgers)
    return [*cells, *(f"{share:.1%}" for share in shares), f"{needed:,}"]


if __name__ == "__main__":
    rows = run(HALVES[sys.argv[-1] if sys.argv[1:] else "held-out"]) or sys.exit(
        "The public transcripts are not on this machine."
    )
    for title, *cells in rows:
        print(title.ljust(40), *(cell.rjust(24) for cell in cells))
