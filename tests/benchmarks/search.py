"""How often search finds the evidence for a question, and how long it takes over 100,000 messages."""

import random
import re
import sqlite3
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from datetime import datetime, timedelta

from support import corpus
from turnkeep import Runtime

TOP = 10
TUNED_ON = 3  # the ranking's constants were chosen on the first three dialogues alone
MESSAGES = 100_000
QUERIES = 200


def dialogues():
    """Each one's lines as (id, text, time), and its questions of categories 1 to 4 with their evidence."""
    for sample in (sample for path in corpus.files("dialogues") for sample in corpus.load(path)):
        talk = sample["conversation"]
        lines = [
            (line["dia_id"], f"{line['speaker']}: {line['text']}", _time(talk[f"{name}_date_time"]))
            for name in sorted(filter(re.compile(r"session_\d+").fullmatch, talk), key=lambda name: int(name[8:]))
            for line in talk[name]
        ]
        questions = [
            (qa["question"], evidence)
            for qa in sample["qa"]
            if qa["category"] <= 4 and (evidence := set(re.findall(r"D\d+:\d+", " ".join(qa["evidence"]))))
        ]
        yield lines, questions


def _time(text):
    return datetime.strptime(text, "%I:%M %p on %d %B, %Y").isoformat()


def turnkeep_finds(lines, questions):
    ids, texts, times = zip(*lines, strict=True)
    with tempfile.TemporaryDirectory() as data, Runtime(data) as runtime:
        session = runtime.session("dialogue")
        session.append([{"role": "user", "content": text} for text in texts], ids=list(ids), created_at=list(times))
        return [[hit.message_id for hit in session.search(question, TOP)] for question in questions]


def bm25_finds(lines, questions):
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE VIRTUAL TABLE lines USING fts5(id UNINDEXED, text, tokenize=porter)")
        db.executemany("INSERT INTO lines VALUES (?, ?)", [line[:2] for line in lines])
        best = f"SELECT id FROM lines WHERE lines MATCH ? ORDER BY rank LIMIT {TOP}"
        matches = (" OR ".join(f'"{word}"' for word in re.findall(r"\w+", question)) for question in questions)
        return [[id for (id,) in db.execute(best, (match,))] for match in matches]


def recall_rows():
    """For each question, the share of its evidence lines among the first ten hits; then the mean."""
    shares = defaultdict(list)
    for number, (lines, questions) in enumerate(dialogues()):
        for finds in (turnkeep_finds, bm25_finds):
            found = finds(lines, [question for question, _ in questions])
            some = [len(wanted & set(ids)) / len(wanted) for (_, wanted), ids in zip(questions, found, strict=True)]
            shares["all dialogues", finds] += some
            shares["those tuned on" if number < TUNED_ON else "those held out", finds] += some
    return [
        (
            f"Evidence recall at {TOP}, {name} ({len(shares[name, bm25_finds])} questions)",
            *(f"{statistics.mean(shares[name, finds]):.1%}" for finds in (turnkeep_finds, bm25_finds)),
        )
        for name in ("all dialogues", "those tuned on", "those held out")
    ]


def _history(chance):
    """Runs of real sentences from chat, support and coding, with new numbers, in messages of very varied length."""
    chat = [text for lines, _ in dialogues() for _, text, _ in lines]
    work = [
        [m["content"] for path in paths for m in corpus.load(path) if isinstance(m.get("content"), str)]
        for paths in (corpus.SUPPORT, corpus.CODING)
    ]
    pools = [
        [sentence[:300] for text in texts for sentence in re.split(r"(?<=[.?!])\s+|\n+", text) if sentence.strip()]
        for texts in (chat, *work)
    ]
    for number in range(MESSAGES):
        pool = pools[number // 50 % len(pools)]
        starts = chance.choices(range(len(pool)), k=2)
        text = " ".join(s for at in starts for s in pool[at : at + 1 + int(chance.lognormvariate(0, 1))])
        text = re.sub(r"\d{3,}", lambda digits: str(chance.randrange(10 ** len(digits[0]))), text)
        yield {"role": ("user", "assistant")[number % 2], "content": text}


def _queries(chance):
    """Whole questions and requests as people typed them, common words and all."""
    asked = [question for _, questions in dialogues() for question, _ in questions]
    typed = [
        [m["content"] for path in paths for m in corpus.load(path) if m["role"] == "user"]
        for paths in (corpus.SUPPORT, corpus.CODING)
    ]
    typed = [[text[:2000] for text in texts if isinstance(text, str) and text.strip()] for texts in typed]
    return chance.sample(asked, QUERIES // 2) + [q for texts in typed for q in chance.choices(texts, k=QUERIES // 4)]


def fill(runtime, sessions):
    messages, size = list(_history(random.Random(1))), MESSAGES // sessions
    for start in range(0, MESSAGES, batch := min(size, 1000)):
        session = runtime.session(f"session-{start // size}")
        day = datetime(2023, 1, 1) + timedelta(days=start // 300)
        session.append(messages[start : start + batch], created_at=[day] * batch)


def latency_row(sessions, clock):
    with tempfile.TemporaryDirectory() as data, Runtime(data) as runtime:
        fill(runtime, sessions)
        seconds = []
        for query in ["The first search builds the index.", *_queries(random.Random(2))]:
            start = clock()
            runtime.search(query, TOP)
            seconds.append(clock() - start)
    first, *rest = seconds
    median, slow = statistics.median(rest), statistics.quantiles(rest, n=20)[-1]
    return (
        f"Search over {MESSAGES:,} messages in {sessions:,} session{'s' * (sessions > 1)}, median",
        f"{median * 1000:.1f} ms (95th percentile {slow * 1000:.1f} ms; first search {first:.1f} s)",
        "",
    )


def run(clock=time.perf_counter) -> list[tuple[str, ...]]:
    """The first row names the columns."""
    return [("Measure", "turnkeep", "BM25 with porter"), *recall_rows(), *(latency_row(n, clock) for n in (1, 1000))]


if __name__ == "__main__":
    for row in run():
        print(*row, sep=" | ")
