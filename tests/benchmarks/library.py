"""The library against the OpenAI Agents SDK's SQLiteSession, which also syncs every write."""

import asyncio
import itertools
import os
import statistics
import subprocess
import sys
import time

from agents import SQLiteSession
from timing import HEADING, alone, chat, faster, in_turns, median, prose, scratch, together, tool_chat, under

from turnkeep import AsyncRuntime, Runtime

SESSIONS = 16

STARTER = """if True:
    import sys, time
    started = time.perf_counter()
    from turnkeep import Runtime
    Runtime(sys.argv[1]).session().append({"role": "user", "content": sys.argv[2]})
    print(time.perf_counter() - started)
"""


async def awaited(work, inputs):
    times = []
    for item in inputs:
        started = time.perf_counter()
        await work(item)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


async def gathered(sessions, write, messages):
    started = time.perf_counter()
    await asyncio.gather(*(awaited(write(session), messages) for session in sessions))
    return time.perf_counter() - started


def floor(path, *, overwrite):
    line, fd = b"x" * 750 + b"\n", os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC)
    os.write(fd, line * 500 * overwrite)
    os.fsync(fd)
    sync = getattr(os, "fdatasync", os.fsync)
    seconds = median(lambda n: (os.pwrite(fd, line, n * len(line)), sync(fd)), range(500))
    os.close(fd)
    return seconds


def starting(folder):
    """With compiled modules, as an installed package has. The first round makes them."""
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "compiled")}
    words = [sys.executable, "-c", STARTER, folder / "data", prose(0)]
    return statistics.median([float(subprocess.check_output(words, env=env)) for _ in range(6)][1:])


def run():
    names, messages = map(str, itertools.count()), chat(500)
    with scratch() as folder, Runtime(folder / "sync") as runtime, asyncio.Runner() as loop:
        twin = AsyncRuntime(folder / "async")

        def peer():
            return SQLiteSession(next(names), folder / "peer.db")

        def add(session):
            return lambda message: session.add_items([message])

        ours, ours_async, theirs, appending, overwriting = in_turns(
            7,
            lambda: median(runtime.session(next(names)).append, messages),
            lambda: loop.run(awaited(twin.session(next(names)).append, messages)),
            lambda: loop.run(awaited(add(peer()), messages)),
            lambda: floor(folder / "floor", overwrite=False),
            lambda: floor(folder / "floor", overwrite=True),
        )
        rows = [
            HEADING,
            faster("One 600-character append", ours, theirs, 2),
            faster("  through AsyncRuntime", ours_async, theirs, 2),
            alone("  floor: write and fdatasync, growing the file", appending),
            alone("  floor: write and fdatasync, in place", overwriting),
        ]

        def threads():
            sessions = [runtime.session(next(names)) for _ in range(SESSIONS)]
            return together([lambda s=session: median(s.append, messages[:200]) for session in sessions])

        def tasks(make, write):
            return lambda: loop.run(gathered([make() for _ in range(SESSIONS)], write, messages[:200]))

        times = in_turns(5, threads, tasks(lambda: twin.session(next(names)), lambda s: s.append), tasks(peer, add))
        ours, ours_async, theirs = (seconds / SESSIONS / 200 for seconds in times)
        rows += [faster("16 sessions at once, per append", ours, theirs, 2)]
        rows += [faster("  through AsyncRuntime", ours_async, theirs)]

        for work, history, target in (("Read 800 messages", chat(800), 5), ("  half of them calls", tool_chat(800), 5)):
            session, other = runtime.session(next(names)), peer()
            session.append(history)
            loop.run(other.add_items(history))
            assert list(session.history()) == loop.run(other.get_items()) == history
            ours, theirs = in_turns(
                5,
                lambda session=session: median(lambda _: list(session.history()), range(30)),
                lambda other=other: loop.run(awaited(lambda _: other.get_items(), range(30))),
            )
            rows.append(faster(work, ours, theirs, target))

        def cold(_):
            with Runtime(folder / "sync", summarise=False) as fresh:
                list(fresh.session(session.id).history())

        rows.append(faster("  in a runtime that has just opened", median(cold, range(15)), theirs, 0.5))
        loop.run(twin.close())
        rows.append(under("Import, open a store and append, in a new process", starting(folder / "new"), 0.3))
    return rows
