"""Sync, switch, redact, recall, listing and copy: through each interface, small and large, on both stores.

The words are Python's own reference manual, which nothing in turnkeep was tuned to. As a script it takes the large
size: `python tests/benchmarks/features.py 1000`.
"""

import asyncio
import inspect
import itertools
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics

sys.path.append(str(Path(__file__).resolve().parents[1]))

from timing import command, duration, median, once, scratch

from support.daemon import Daemon
from support.postgres import Cluster
from turnkeep import AsyncRuntime, Runtime, connect, connect_async, maintenance

SMALL = 100
BUDGET = 4000
ROUNDS = 5
PAGE = 50

_PARAGRAPHS = [text for name in sorted(topics) for text in topics[name].split("\n\n") if len(text) > 80]
_tickets = (f"TKT-{number}" for number in itertools.count(100_000))


def said(role, chance):
    return {"role": role, "content": f"{chance.choice(_PARAGRAPHS)} See {next(_tickets)}."}


def conversation(size):
    chance = random.Random(size)
    return [said(("user", "assistant")[number % 2], chance) for number in range(size)]


def ticket_in(message):
    return message["content"].split()[-1].rstrip(".")


def edits(runtime, wait, name, size):
    """`wait` gives the result of a call, whether or not the runtime is async."""
    session, messages, chance = runtime.session(name), conversation(size), random.Random(0)
    wait(session.sync(messages))
    branches = []

    def add_a_turn(_):
        messages.extend([said("user", chance), said("assistant", chance)])
        assert wait(session.sync(messages)).added == 2

    def regenerate(_):
        messages[-1] = said("assistant", chance)
        branches.append(wait(session.sync(messages)).branch_id)

    def redact(message):
        assert wait(session.redact(ticket_in(message))).messages == 1

    return {
        "Sync, with a new Turn": median(add_a_turn, range(ROUNDS)),
        "Sync, with the last reply regenerated": median(regenerate, range(ROUNDS)),
        "Switch to an earlier reply": median(lambda id: wait(session.switch(id)), branches),
        "Redact a word": once(redact, messages[1]),
    }


def recall(runtime, wait, name, size):
    session, messages = runtime.session(name, token_budget=BUDGET, auto_commit_policy=None), conversation(size)
    wait(session.append(messages))
    recalled = []

    def ask(message):
        wait(session.append({"role": "user", "content": f"What did we say about {ticket_in(message)}?"}))
        recalled.extend(wait(session.context()).recalled)
        wait(session.append({"role": "assistant", "content": "That is all that I know of it."}))

    ask(messages[1])  # which builds the index
    seconds = median(ask, messages[3 : 3 + 2 * ROUNDS : 2])
    assert recalled
    return {"A Turn with recall": seconds}


def listing(runtime, wait, user):
    def page(_):
        assert len(wait(runtime.sessions(user=user, order="recent", limit=PAGE))) == PAGE

    page(0)
    times = []
    for number in range(ROUNDS):
        wait(runtime.session(f"s{number}", user=user).append({"role": "user", "content": "Hello again"}))
        times.append(once(page, number))
    return {f"List the {PAGE} most recent sessions": sorted(times)[ROUNDS // 2]}


def add_sessions(data, user, count):
    with Runtime(data) as runtime, ThreadPoolExecutor(4) as pool:

        def add(number):
            runtime.session(f"s{number}", user=user, title=f"Chat {number}").append(conversation(1))

        list(pool.map(add, range(count)))


def commands(data, copies, size):
    """Each starts a process of its own."""
    messages = conversation(size)
    with Runtime(data) as runtime:
        runtime.session("s").sync(messages)
        branch = runtime.session("s").sync(messages[:-1]).branch_id
    return {
        ("Switch to an earlier reply", "CLI"): once(command, "switch", "s", branch, "--data", data),
        ("Redact a word", "CLI"): once(command, "redact", ticket_in(messages[1]), "--yes", "--data", data),
        ("Copy a session to a folder", "Python"): once(maintenance.copy, data, copies / "python"),
        ("Copy a session to a folder", "CLI"): once(command, "copy", data, copies / "cli"),
    }


def column(new_store, size):
    """Seconds, by work and interface. There are `size` messages, and to be listed, as many sessions."""
    data, found = new_store(), {}
    add_sessions(data, "many", size)
    with Daemon(data) as daemon, asyncio.Runner() as loop:

        def wait(result):
            return loop.run(result) if inspect.iscoroutine(result) else result

        ways = {Runtime: data, AsyncRuntime: data, connect: daemon.url, connect_async: daemon.url}
        for way, where in ways.items():
            runtime, name = way(where), way.__name__
            times = edits(runtime, wait, f"edits-{name}", size) | recall(runtime, wait, f"recall-{name}", size)
            times |= listing(runtime, wait, "many")
            found |= {(work, name): seconds for work, seconds in times.items()}
            wait(runtime.close())
    arguments = ("sessions", "--user", "many", "--order", "recent", "--limit", PAGE, "--data", data)
    found[f"List the {PAGE} most recent sessions", "CLI"] = once(command, *arguments)
    with scratch() as copies:
        return found | commands(new_store(), copies, size)


def run(large=10_000):
    with ExitStack() as stack:
        stores = {"Folder": lambda: stack.enter_context(scratch())}
        if shutil.which("postgres") or any(Path("/usr/lib/postgresql").glob("*/bin")):
            stores["PostgreSQL"] = stack.enter_context(Cluster(fsync="on")).new_url
        columns = {f"{name}, {size:,}": column(stores[name], size) for name in stores for size in (SMALL, large)}
    cases = list(columns[f"Folder, {SMALL}"])
    works = [work for work, _ in cases]
    cases.sort(key=lambda case: works.index(case[0]))
    rows = [(*case, *(duration(found[case]) for found in columns.values())) for case in cases]
    return [("Work", "Through", *columns), *rows]


if __name__ == "__main__":
    for row in run(*map(int, sys.argv[1:])):
        print(*row, sep=" | ")
