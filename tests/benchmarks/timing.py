"""What the benchmarks share: made-up messages, clocks, and rows of the table."""

import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from turnkeep import Runtime

HEADING = ("Work", "turnkeep", "Against", "Ratio", "Target")

_WORDS = (  # noqa: SIM905
    "the a of to and in that it is was for on with as at by this from or we you not be are have had please check "
    "order flight refund account booking payment delay status error build test deploy branch commit config file line "
    "function module request response server client retry timeout window budget summary review change update because "
    "however should could already another between tomorrow morning address customer reservation available"
).split()


def prose(seed, chars=600):
    """Words, with the paths and identifiers that give a ledger work to do."""
    chance = random.Random(seed)
    words = chance.choices(_WORDS, k=chars // 4)
    for position in range(7, len(words), 30):
        number = chance.randrange(10**5)
        words[position] = chance.choice((f"src/pkg_{number % 90}/mod_{number}.py", f"ORD-{number}"))
    return " ".join(words)[:chars]


def chat(count, start=0):
    return [{"role": ("user", "assistant")[n % 2], "content": prose(n)} for n in range(start, start + count)]


def tool_chat(count):
    """One query, then calls and their results."""
    messages = chat(1)
    for n in range(count // 2):
        function = {"name": "read", "arguments": f'{{"path": "src/mod_{n}.py"}}'}
        messages += [
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": f"c{n}", "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": f"c{n}", "content": prose(n)},
        ]
    return messages[:count]


@contextmanager
def scratch():
    """Beside the checkout rather than in /tmp, which may be memory and make every fsync free."""
    parent = Path(__file__).resolve().parents[2] / "build"
    parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Path(folder)


@contextmanager
def opened(**options):
    with scratch() as folder, Runtime(folder, **options) as runtime:
        yield runtime


def command(*words):
    program = Path(sys.executable).with_name("turnkeep")
    subprocess.run([program, *map(str, words)], check=True, capture_output=True)


def once(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def each(work, inputs):
    return [once(work, item) for item in inputs]


def median(work, inputs):
    return statistics.median(each(work, inputs))


def together(workers):
    """Seconds until all of them, started at once, have finished."""
    threads = [threading.Thread(target=worker) for worker in workers]
    return once(lambda: ([thread.start() for thread in threads], [thread.join() for thread in threads]))


def in_turns(rounds, *measures):
    """The median of each over several rounds, taken in turns so that a drifting machine treats all alike."""
    return [statistics.median(column) for column in zip(*([m() for m in measures] for _ in range(rounds)), strict=True)]


def duration(seconds):
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.2f} s"


def faster(work, ours, theirs, target=None, show=duration):
    verdict = "" if target is None else f"{target:g}x" + ("" if theirs / ours >= target else ", missed")
    return work, show(ours), show(theirs), f"{theirs / ours:.1f}x", verdict


def within(work, large, small, target=None):
    verdict = "" if target is None else f"within {target:g}x" + ("" if large / small <= target else ", missed")
    return work, duration(large), duration(small), f"{large / small:.2f}x", verdict


def under(work, seconds, target):
    return work, duration(seconds), "", "", f"under {duration(target)}" + ("" if seconds < target else ", missed")


def alone(work, seconds):
    return work, duration(seconds), "", "", ""
