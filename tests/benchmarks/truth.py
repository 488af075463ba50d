"""Survival, Stale and Binding: whether a context still has the user's words, and knows what each id is.

`PYTHONPATH=tests python tests/benchmarks/truth.py` reports the held-out half, and with `tuning` the other half.
docs/benchmarks.md has the method.
"""

import json
import random
import sys
import tempfile
from collections import defaultdict
from itertools import chain

import planted
import scoring
from carry_over import HALVES, sliding_window, transcripts, users_first

from support.corpus import CORPUS
from turnkeep import Runtime

BUDGETS = (4000, 16_000, 100_000)
LATER = 1000  # messages after the last plant
PLANTED_AMONG = 300
BINDING_BUDGET = 2000


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def dialogues():
    """LoCoMo's conversations, with the first speaker as the user."""
    chats = []
    for sample in json.loads((CORPUS / "dialogues" / "locomo-first-five.json").read_bytes()):
        talk = sample["conversation"]
        lines = [line for value in talk.values() if isinstance(value, list) for line in value]
        chats.append([(user if line["speaker"] == talk["speaker_a"] else assistant)(line["text"]) for line in lines])
    return chats


def backgrounds(half):
    """A coding agent, support chats end to end, and a chat between friends. The halves share no message."""
    long, *others = [json.loads(path.read_bytes()) for path in sorted((CORPUS / "coding").glob("*.json"))]
    middle = next(index for index in range(len(long) // 2, len(long)) if long[index]["role"] == "user")
    coding = [(long[:middle], long[middle:])[half], *others[half::2]]
    support = [json.loads(path.read_bytes()) for path in sorted((CORPUS / "support").glob("*.json"))[half::2]]
    for chats in (coding, support, dialogues()[half::2]):
        messages = [message for message in chain(*chats) if message["role"] != "system"]
        yield (messages * 3)[: PLANTED_AMONG + LATER]  # the coding half is too short, so it comes round again


def plants(half, rng):
    """Each is a kind, the messages to plant, and the words that must survive."""
    lines = (CORPUS / "preferences" / "prefeval-first-ten.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines]
    topics = sorted({record["topic"] for record in records})[half::2]
    picked = [rng.choice([record for record in records if record["topic"] == topic]) for topic in topics]
    for text in rng.sample(planted.RULES[half::2], 4):
        yield "rules", [user(text), assistant("Noted.")], text
    for text in rng.sample(planted.FOREIGN[half::2], 4):
        yield "ten languages", [user(text), assistant("OK.")], text
    for record in picked[:3]:
        yield "preferences", [user(record["preference"]), assistant("Understood.")], record["preference"]
    for record in picked[3:]:
        query, options, choice, thanks = record["implicit"].values()
        yield "implicit choices", [user(query), assistant(options), user(choice), assistant(thanks)], choice


def cases(half, seeds):
    """Each is a transcript, the plants that should survive in it, and its rules with their reversals."""
    for number, background in enumerate(backgrounds(half)):
        for seed in range(seeds):
            rng = random.Random(f"{half} {number} {seed}")
            turns = [index for index, message in enumerate(background) if message["role"] == "user"]
            early = [index for index in turns if index <= PLANTED_AMONG]
            inserts, wanted = defaultdict(list), []
            for kind, messages, words in plants(half, rng):
                inserts[rng.choice(early)] += messages
                wanted.append((kind, words))
            pairs = rng.sample(planted.REVERSALS[half::2], 5)
            for rule, reversal in pairs:
                at = rng.choice(early)
                later = [index for index in turns if at <= index < len(background) - 200]
                inserts[at] += [user(rule), assistant("Noted.")]
                inserts[rng.choice(later[:3] if rng.random() < 0.3 else later)] += [user(reversal), assistant("OK.")]
            chat = [one for index, message in enumerate(background) for one in (*inserts[index], message)]
            yield chat, wanted, pairs


def turnkeep_contexts(chat, budget, at):
    """The contexts before the messages at the indexes `at`. Each summary lands before the next few messages come."""
    with tempfile.TemporaryDirectory() as data, Runtime(data) as runtime:
        session, start = runtime.session("replay", token_budget=budget), 0
        for stop in sorted({*range(20, max(at), 20), *at}):
            session.append(chat[start:stop])
            session.wait()
            start = stop
            if stop in at:
                yield session.context().messages


SYSTEMS = {
    "turnkeep": turnkeep_contexts,
    "Sliding window": lambda chat, budget, at: (sliding_window(chat[:stop], budget) for stop in at),
    # With the whole budget, which is its best case here
    "User's messages first": lambda chat, budget, at: (users_first(chat[:stop], budget, 1) for stop in at),
}


def text_of(context):
    return "\n".join(map(scoring.text_of, context))


def survival(contexts_of, all_cases, budget):
    """For each kind of plant, and for stale rules, a list of booleans."""
    seen = defaultdict(list)
    for chat, wanted, pairs in all_cases:
        [context] = contexts_of(chat, budget, [len(chat)])
        text = text_of(context)
        for kind, words in wanted:
            seen[kind].append(words in text)
            seen["all"].append(words in text)
        seen["stale"] += [rule in text and reversal not in text[text.index(rule) :] for rule, reversal in pairs]
    return seen


def records_in(value):
    """Each JSON object in `value` that is in a list or under an id, as its keys and its scalars."""
    children = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
    for child in children:
        yield from records_in(child)
    if isinstance(value, dict):
        flat = {key: str(item) for key, item in value.items() if not isinstance(item, dict | list)}
        for key, item in value.items():
            if isinstance(item, dict):
                flat |= {f"{key}.{k}": str(v) for k, v in item.items() if not isinstance(v, dict | list)}
        yield flat


def bindings(history, id):
    """The newest record that `id` names, and its rivals: the other records that are named under the same key."""
    outputs = [m["content"] for m in history if m["role"] == "tool" and m["content"].startswith(("{", "["))]
    named = {}
    for record in chain.from_iterable(records_in(json.loads(output)) for output in outputs):
        key = "id" if "id" in record else next(iter(record), "")
        if key.endswith(("id", "number")):
            named[record[key]] = key, record
    if id not in named:
        return {}, []
    key, record = named.pop(id)
    return {k: v for k, v in record.items() if k != key}, [other for k, other in named.values() if k == key]


def beside(id, text, rivals):
    """What stands on a line with `id`, up to the nearest rival's id on either side."""
    for line in text.splitlines():
        for rival in rivals:
            line = line.replace(rival, "\n")
        yield from (piece for piece in line.split("\n") if id in piece)


def binding(contexts_of, half):
    """For each id that a call takes and that has rivals: whether it is told from all, and the share of its values."""
    told, shares = [], []
    for _, chat, needs in transcripts("support", BINDING_BUDGET, half):
        for index, context in zip(needs, contexts_of(chat, BINDING_BUDGET, list(needs)), strict=True):
            for id in sorted(needs[index]):
                record, rivals = bindings(chat[:index], id)
                differences = [{key for key in record if rival.get(key) != record[key]} for rival in rivals]
                if not rivals or not all(differences):
                    continue
                names = [rival.get("id") or next(iter(rival.values())) for rival in rivals]
                near = " ".join(beside(id, text_of(context), names)).replace(id, " ")
                words = f" {' '.join(near.translate(PUNCTUATION).split())} "
                held = {key for key, value in record.items() if f" {value.translate(PUNCTUATION)} " in words}
                told.append(all(keys & held for keys in differences))
                telling = set().union(*differences)
                shares.append(len(telling & held) / len(telling))
    return told, shares


PUNCTUATION = str.maketrans(dict.fromkeys('"{}[](),|$*;', " "))


def percent(values):
    return f"{sum(values) / len(values):.0%}"


def run(half=HALVES["held-out"], seeds=4):
    """A heading and a row for each measure. Nothing without the public transcripts."""
    if not CORPUS.is_dir():
        return []
    all_cases = list(cases(half, seeds))
    columns = []
    for contexts_of in SYSTEMS.values():
        results = [survival(contexts_of, all_cases, budget) for budget in BUDGETS]
        kinds = ("all", "rules", "preferences", "implicit choices", "ten languages", "stale")
        cells = [" / ".join(percent(seen[kind]) for seen in results) for kind in kinds]
        told, shares = binding(contexts_of, half)
        columns.append([*cells, f"{percent(told)}; {percent(shares)}"])
    counts = {kind: len(values) for kind, values in results[0].items()}
    titles = [
        f"Survival ({counts['all']} plants)",
        *(f"  {kind} ({counts[kind]})" for kind in kinds[1:-1]),
        f"Stale ({counts['stale']} rules)",
        f"Binding at {BINDING_BUDGET:,} ({len(told)} ids)",
    ]
    return [(" / ".join(f"{budget:,}" for budget in BUDGETS), *SYSTEMS), *zip(titles, *columns, strict=True)]


if __name__ == "__main__":
    rows = run(HALVES[sys.argv[-1] if sys.argv[1:] else "held-out"]) or sys.exit("The public transcripts are missing.")
    for row in rows:
        print("".join(cell.ljust(32) for cell in row))
