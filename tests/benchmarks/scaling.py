"""turnkeep against itself: what should not grow with the history, or suffer from the neighbours."""

import itertools
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

from timing import HEADING, alone, chat, each, in_turns, median, once, opened, scratch, within

from turnkeep import Runtime
from turnkeep.core import text_cache

BUDGET = 8000
MESSAGE_TOKENS = 135


def fill(session, count):
    for start in range(0, count, 1000):
        session.append(chat(min(1000, count - start), start))


def append_and_read(runtime, names, committed):
    """Means, since the cost of moving the cut and of committing falls on few of the calls."""
    policy = {} if committed else {"auto_commit_policy": None}

    def filled(count):
        session = runtime.session(next(names), token_budget=BUDGET, **policy)
        fill(session, count)
        session.wait(600)
        session.context()
        return session

    def mean(session, start):
        return statistics.mean(each(lambda message: (session.append(message), session.context()), chat(120, start)))

    large, starts = filled(100_000), itertools.count(200_000, 120)
    return in_turns(7, lambda: mean(large, next(starts)), lambda: mean(filled(100), next(starts)))


def first_read(folder, messages, archives):
    """As in a process that has never seen the session, though its tokenizer is loaded."""
    with Runtime(folder) as runtime:
        session = runtime.session("s", token_budget=BUDGET, auto_commit_policy=None)
        for start in range(0, messages, messages // archives):
            session.append(chat(messages // archives, start))
            session.commit()
        assert session.wait(900).commit_count == archives
        session.append(chat(20))

    def measure():
        text_cache.forget_all()
        with Runtime(folder) as runtime:
            return once(runtime.session("s").context)

    return measure


def append_p99(runtime, names, busy):
    """One append each millisecond. The neighbours append 200 messages, commit, wait for the summary and search."""
    stop, backlog = threading.Event(), [chat(200, n * 200) for n in range(40)]

    def neighbour():
        session = runtime.session(next(names))
        for messages in itertools.cycle(backlog):
            if stop.is_set():
                return
            session.append(messages)
            session.commit().wait()
            session.search("refund status")

    neighbours = [threading.Thread(target=neighbour) for _ in range(2 * busy)]
    for thread in neighbours:
        thread.start()
    session, times = runtime.session(next(names), user="quiet"), []
    for message in chat(1500):
        time.sleep(0.001)
        times.append(once(session.append, message))
    stop.set()
    for thread in neighbours:
        thread.join()
    return statistics.quantiles(times, n=100)[98]


def phase_1(runtime, names, tokens):
    session = runtime.session(next(names))
    fill(session, tokens // MESSAGE_TOKENS)
    return once(session.commit)


def command(*words):
    return median(lambda _: subprocess.run(words, check=True, capture_output=True), range(9))


def run():
    rows, names = [HEADING], map(str, itertools.count())
    for committed in (False, True):
        with opened() as runtime:
            work = f"Append plus context at 100,000 messages against 100, {'committed' if committed else 'all live'}"
            rows.append(within(work, *append_and_read(runtime, names, committed), 1.5))
    with scratch() as folder:
        sizes = {"many": (10_000, 5000), "few": (10_000, 5), "short": (10, 5)}
        many, few, short = in_turns(21, *(first_read(folder / name, *size) for name, size in sizes.items()))
        rows.append(within("First context of 10,000 messages, in 5,000 archives against 5", many, few, 3))
        rows.append(within("  against 10 messages in 5, whose overview is nearly empty", many, short, 3))
    with opened() as runtime:
        times = in_turns(3, lambda: append_p99(runtime, names, True), lambda: append_p99(runtime, names, False))
        rows.append(within("Embedded append p99 while others commit, summarise and index", *times, 3))
    with opened(summarise=False) as runtime:
        times = in_turns(5, lambda: phase_1(runtime, names, 10**6), lambda: phase_1(runtime, names, 10**5))
        rows.append(within("Phase 1 of 1,000,000 tokens against 100,000", *times, 12))
    bare = command(sys.executable, "-c", "import pydantic, pykka")
    for work, words in (
        ("import turnkeep", (sys.executable, "-c", "import turnkeep")),
        ("turnkeep --help", (Path(sys.executable).with_name("turnkeep"), "--help")),
    ):
        rows.append(within(f"{work}, against import pydantic, pykka", command(*words), bare, 4))
    return [*rows, alone("from turnkeep import Runtime", command(sys.executable, "-c", "from turnkeep import Runtime"))]
