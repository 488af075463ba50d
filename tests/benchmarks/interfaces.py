"""Each interface, format and command on a small session and a large one, and some awkward inputs."""

import asyncio
import itertools
import json
import subprocess
import sys
import time

from library import awaited
from mcp import Client
from timing import chat, command, duration, median, once, scratch, together, tool_chat

from support.daemon import Daemon
from turnkeep import AsyncRuntime, Runtime, connect, connect_async

SIZES = (100, 10_000)
BUDGET = 16_000
CHINESE = "请把我的航班改到周五上午，并且确认订单的退款状态，同时检查构建脚本为什么在部署之后失败。" * 14

WRITER = """if True:
    import sys, time
    from turnkeep import Runtime
    session = Runtime(sys.argv[1]).session(sys.argv[2])
    session.append({"role": "user", "content": "ready"})
    print(flush=True)
    sys.stdin.readline()
    for n in range(1000):
        session.append({"role": "user", "content": "word " * 120})
"""


def through(runtime, names, size, format="openai", messages=None):
    session = runtime.session(next(names), format=format)
    session.append(tool_chat(size - 1), format="openai")
    session.context(BUDGET)
    return median(lambda m: (session.append(m), session.context(BUDGET)), messages or chat(100))


async def through_async(runtime, names, size):
    async with runtime:
        session = runtime.session(next(names))
        await session.append(tool_chat(size - 1))

        async def step(message):
            await session.append(message)
            await session.context(BUDGET)

        return await awaited(step, chat(100))


async def through_mcp(url, names, size):
    with connect(url) as remote:
        remote.session(name := next(names)).append(tool_chat(size - 1))
    async with Client(f"{url}/mcp") as client:

        async def step(message):
            appended = await client.call_tool("append", {"session_id": name, "messages": [message]})
            read = await client.call_tool("context", {"session_id": name, "token_budget": BUDGET})
            assert not appended.is_error and not read.is_error

        return await awaited(step, chat(50))


def commands(folder, size):
    file, data = folder / f"{size}.json", folder / f"cli-{size}"
    file.write_text(json.dumps(tool_chat(size - 1)))
    lines = {
        "import": [file, "--session", "s"],
        "context": ["s"],
        "export": ["s"],
        "search": ["refund status"],
        "commit": ["s"],
        "sessions": [],
        "doctor": [],
        "backup": [folder / f"backup-{size}"],
        "gc": ["--older-than", "30d"],
    }
    return {f"turnkeep {name}": once(command, name, *lines[name], "--data", data) for name in lines}


def two_processes(folder, name):
    words = [sys.executable, "-c", WRITER, folder, name]
    writers = [subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2)]
    for writer in writers:
        writer.stdout.readline()
    started = time.perf_counter()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0]
    return (time.perf_counter() - started) / 2000


def awkward(runtime, folder, names):
    session, output = runtime.session(next(names)), "\n".join(f"{n}: compiled src/mod_{n}.c" for n in range(10**6))
    query, call, result = tool_chat(3)
    session.append([query, call])
    found = {"A 30 MB tool output: append": once(session.append, result | {"content": output[: 30 * 10**6]})}
    id = session.tool_results()[0].tool_result_id
    found["  context"] = once(session.context)
    found["  first page"] = once(session.read_tool_result, id)
    found["  search in it"] = once(session.search_tool_result, id, "mod_900000")
    found["  commit, with Phase 2"] = once(lambda: session.commit().wait())
    shared, messages = runtime.session(next(names)), chat(200)
    found["16 writers on one session, per append"] = together([lambda: median(shared.append, messages)] * 16) / 3200
    found["Two processes on one session, per append"] = two_processes(folder, next(names))
    return found


def run():
    names, columns = map(str, itertools.count()), []
    chinese = [{"role": ("user", "assistant")[n % 2], "content": f"{n} {CHINESE}"} for n in range(100)]
    with scratch() as folder, Runtime(folder / "own") as runtime, Daemon(folder / "served") as daemon:
        for size in SIZES:
            with connect(daemon.url) as remote:
                found = {
                    "Append plus context: Runtime": through(runtime, names, size),
                    **{f"  as {f}": through(runtime, names, size, f) for f in ("native", "anthropic", "responses")},
                    "  in Chinese": through(runtime, names, size, messages=chinese),
                    "  AsyncRuntime": asyncio.run(through_async(AsyncRuntime(folder / "async"), names, size)),
                    "  connect": through(remote, names, size),
                    "  connect_async": asyncio.run(through_async(connect_async(daemon.url), names, size)),
                    "  MCP over HTTP": asyncio.run(through_mcp(daemon.url, names, size)),
                }
            columns.append(found | commands(folder, size))
        rest = awkward(runtime, folder / "own", names)
    return [
        ("Work", *(f"{size:,} messages" for size in SIZES)),
        *((work, *(duration(column[work]) for column in columns)) for work in columns[0]),
        *((work, duration(seconds), "") for work, seconds in rest.items()),
    ]
