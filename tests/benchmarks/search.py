"""How often search finds the evidence for a question, and how long search and recall take over 100,000 messages."""

import random
import re
import sqlite3
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from datetime import datetime, timedelta
from functools import partial
from itertools import islice

from support import corpus
from turnkeep import Runtime
from turnkeep.core.keys import UserKey
from turnkeep.core.search.embedding_models import model_named
from turnkeep.core.search.index import Embedded

TOP = 10
TUNED_ON = 3  # the ranking's constants were chosen on the first three dialogues alone
PREFERENCE_GROUPS = 2
SCATTERINGS = 15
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


def locomo():
    """A case is whether it was tuned on, its lines as (id, role, text, time), and its questions with evidence."""
    for number, (lines, questions) in enumerate(dialogues()):
        first_speaker = lines[0][1].partition(":")[0]
        roles = ["user" if text.startswith(first_speaker) else "assistant" for _, text, _ in lines]
        yield number < TUNED_ON, [(id, role, *rest) for (id, *rest), role in zip(lines, roles, strict=True)], questions


def _preference_groups():
    """Groups of records from all topics, with the same number of each. Every other group was tuned on."""
    topics = defaultdict(list)
    for path in corpus.files("preferences"):
        for record in corpus.load(path):
            topics[record["topic"]].append(record)
    for number in range(PREFERENCE_GROUPS):
        group = [record for records in topics.values() for record in records[number::PREFERENCE_GROUPS]]
        yield number % 2 == 0, random.Random(number).sample(group, len(group))


def stated_preferences():
    """The user states preferences, and nothing else. Each question bears on one of them, in other words."""
    for is_tuned_on, group in _preference_groups():
        lines = [(f"p{n}", "user", record["preference"], None) for n, record in enumerate(group)]
        yield is_tuned_on, lines, [(record["question"], {f"p{n}"}) for n, record in enumerate(group)]


def scattered_preferences():
    """One preference of each topic, scattered through a long dialogue on other things."""
    talks = {is_tuned_on: lines for is_tuned_on, lines, _ in locomo()}
    for is_tuned_on, group in _preference_groups():
        topics = defaultdict(list)
        for record in group:
            topics[record["topic"]].append(record)
        for records in islice(zip(*topics.values(), strict=False), SCATTERINGS):
            lines = [(id, role, text, None) for id, role, text, _ in talks[is_tuned_on]]
            for n, record in enumerate(records):
                lines.insert(n * len(lines) // len(records), (f"p{n}", "user", record["preference"], None))
            yield is_tuned_on, lines, [(record["question"], {f"p{n}"}) for n, record in enumerate(records)]


def _assistant_chat(group):
    """For each record, a request, a long reply that lists options, the user's choice, and an acknowledgement."""
    parts = {"query": "user", "assistant_options": "assistant", "user_selection": "user"}
    parts["assistant_acknowledgment"] = "assistant"
    return [
        (f"{part}{n}", role, record["implicit"][part], None)
        for n, record in enumerate(group)
        for part, role in parts.items()
    ]


def preferences_among_replies():
    """The stated preferences again, scattered through a chat with long replies on the same topics."""
    for is_tuned_on, group in _preference_groups():
        lines = _assistant_chat(group[::-1])
        for n, record in reversed(list(enumerate(group))):
            lines.insert(4 * n, (f"p{n}", "user", record["preference"], None))
        yield is_tuned_on, lines, [(record["question"], {f"p{n}"}) for n, record in enumerate(group)]


def choices():
    """The query is a preference in full, and the evidence is the choice that showed it."""
    for is_tuned_on, group in _preference_groups():
        questions = [(record["preference"], {f"user_selection{n}"}) for n, record in enumerate(group)]
        yield is_tuned_on, _assistant_chat(group), questions


def replies():
    """The query is the user's choice, and the evidence is the long reply that offered it."""
    for is_tuned_on, group in _preference_groups():
        lines = [line for line in _assistant_chat(group) if line[0].startswith(("query", "assistant_options"))]
        asked = [(record["implicit"]["user_selection"], {f"assistant_options{n}"}) for n, record in enumerate(group)]
        yield is_tuned_on, lines, asked


KINDS = {
    "Questions on a long dialogue": locomo,
    "A preference that the question does not repeat, in a long dialogue": scattered_preferences,
    "The same, among some 25 others on its topic": stated_preferences,
    "The same, among those and long replies on its topic": preferences_among_replies,
    "A choice that showed a preference": choices,
    "The long reply that offered a choice": replies,
}


def turnkeep_finds(lines, questions, embedding_model=None, new_store=tempfile.TemporaryDirectory):
    ids, roles, texts, times = zip(*lines, strict=True)
    with new_store() as data, Runtime(data, embedding_model=embedding_model) as runtime:
        session = runtime.session("dialogue")
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
        session.append(messages, ids=list(ids), created_at=list(times))
        session.wait(600)
        return [[hit.message_id for hit in session.search(question, TOP)] for question in questions]


def bm25_finds(lines, questions):
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE VIRTUAL TABLE lines USING fts5(id UNINDEXED, text, tokenize=porter)")
        db.executemany("INSERT INTO lines VALUES (?, ?)", [(id, text) for id, _, text, _ in lines])
        best = f"SELECT id FROM lines WHERE lines MATCH ? ORDER BY rank LIMIT {TOP}"
        matches = (" OR ".join(f'"{word}"' for word in re.findall(r"\w+", question)) for question in questions)
        return [[id for (id,) in db.execute(best, (match,))] for match in matches]


FINDERS = {
    "turnkeep": turnkeep_finds,
    "With embeddings": partial(turnkeep_finds, embedding_model="local"),
    "BM25 with porter": bm25_finds,
}


def shares(kind, finds, *, tuned_on=False):
    """For each question, the share of its evidence among the first ten hits."""
    return [
        len(wanted & set(ids)) / len(wanted)
        for is_tuned_on, lines, questions in kind()
        if is_tuned_on == tuned_on
        for (_, wanted), ids in zip(questions, finds(lines, [question for question, _ in questions]), strict=True)
    ]


def recall_rows():
    """On the data that was held out."""
    for name, kind in KINDS.items():
        columns = [shares(kind, finds) for finds in FINDERS.values()]
        yield f"{name} ({len(columns[0])})", *(f"{statistics.mean(column):.1%}" for column in columns)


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


def _timed(calls, clock):
    seconds = []
    for call in calls:
        start = clock()
        call()
        seconds.append(clock() - start)
    first, *rest = seconds
    median, slow = statistics.median(rest), statistics.quantiles(rest, n=20)[-1]
    return f"{median * 1000:.1f} ms (95th percentile {slow * 1000:.1f} ms; first {first:.1f} s)"


def _with_random_vectors(runtime):
    """Embedding so many would take minutes, and a search costs the same whatever the vectors are."""
    chance = random.Random(3)
    model = model_named("local", None, None).name
    with runtime.engine.store.search_index(UserKey("default", "default")).open() as index:
        while waiting := index.unembedded(model, 10_000):
            made = [Embedded(id, text, chance.randbytes(48), chance.randbytes(384)) for id, text in waiting.items()]
            index.embed(model, made)


def latency_row(sessions, clock):
    queries = ["The first search builds the index.", *_queries(random.Random(2))]
    with tempfile.TemporaryDirectory() as data:
        with Runtime(data) as runtime:
            fill(runtime, sessions)
            by_words = _timed([partial(runtime.search, query, TOP) for query in queries], clock)
            _with_random_vectors(runtime)
        with Runtime(data, embedding_model="local") as runtime:
            by_both = _timed([partial(runtime.search, query, TOP) for query in queries], clock)
    return f"Search over {MESSAGES:,} messages in {sessions:,} session{'s' * (sessions > 1)}", by_words, by_both, ""


def first_contexts(session, clock):
    """The seconds that each query's first context took."""
    for query in _queries(random.Random(2)):
        session.append({"role": "user", "content": query})
        session.wait()
        start = clock()
        session.context()
        yield clock() - start
        session.append({"role": "assistant", "content": "I have noted that."})


def recall_latency_row(clock):
    """The same queries are put to one session, first without recall and then with it."""
    with tempfile.TemporaryDirectory() as data, Runtime(data) as runtime:
        fill(runtime, 1)
        session = runtime.session("session-0", token_budget=16_000, recall=None)
        session.commit(keep_recent_count=20).wait(3600)
        session.search("The first search builds the index.")
        without = statistics.median(first_contexts(session, clock))
        session.configure(recall="session")
        seconds = list(first_contexts(session, clock))
    added, slow = statistics.median(seconds) - without, statistics.quantiles(seconds, n=20)[-1] - without
    title = f"What recall adds to a query's first context, at {MESSAGES:,} messages"
    return title, f"{added * 1000:.1f} ms (95th percentile {slow * 1000:.1f} ms)", "", ""


def run(clock=time.perf_counter) -> list[tuple[str, ...]]:
    """The first row names the columns. Nothing without the public data."""
    if not corpus.CORPUS.is_dir():
        return []
    timings = [*(latency_row(sessions, clock) for sessions in (1, 1000)), recall_latency_row(clock)]
    return [(f"Evidence in the first {TOP} hits, or the median time", *FINDERS), *recall_rows(), *timings]


if __name__ == "__main__":
    for row in run():
        print(*row, sep=" | ")
