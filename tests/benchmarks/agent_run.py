"""One long LangChain agent run, kept by turnkeep or by LangGraph's SQLite checkpointer with SummarizationMiddleware.

Both have the same loop, tool and scripted model, start summarising at the same size, and have each Step on the disk
before the next begins. The time is all but the model's, and for turnkeep it includes finishing its background work.
"""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.sqlite import SqliteSaver
from timing import HEADING, alone, faster, scratch

from support import hosts
from turnkeep import Runtime
from turnkeep.adapters.langchain import TurnkeepMiddleware
from turnkeep.core.commit.auto_commit import FIRE_SHARE, KEEP_SHARE

BUDGET = 16_000


class Scripted(BaseChatModel):
    """Calls the tool `steps` times, and then answers. With no Steps, it serves as the peer's summariser."""

    steps: int = 0
    calls: int = 0
    seconds: float = 0

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **_):
        started = time.perf_counter()
        self.calls += 1
        call = {"id": f"call_{self.calls}", "name": "inspect_shelf", "args": {"number": self.calls}}
        reply = AIMessage("", tool_calls=[call]) if self.calls <= self.steps else AIMessage(hosts.DONE)
        self.seconds += time.perf_counter() - started
        return ChatResult(generations=[ChatGeneration(message=reply)])


def outside_the_model(steps, middleware, checkpointer=None, finish=lambda: None):
    model = Scripted(steps=steps)
    agent = create_agent(
        model, [hosts.inspect_shelf], system_prompt=hosts.SYSTEM, middleware=middleware, checkpointer=checkpointer
    )
    config = {"configurable": {"thread_id": "run"}, "recursion_limit": 10 * steps + 10}
    started = time.perf_counter()
    result = agent.invoke({"messages": [("user", hosts.QUERY)]}, config, durability="sync" if checkpointer else None)
    finish()
    seconds = time.perf_counter() - started - model.seconds
    assert result["messages"][-1].text == hosts.DONE and model.calls == steps + 1
    return seconds


def with_turnkeep(folder, steps):
    with Runtime(folder) as runtime:
        session = runtime.session("run", token_budget=BUDGET)
        seconds = outside_the_model(steps, [TurnkeepMiddleware(session)], finish=session.wait)
        assert session.info().total_message_count == 2 * steps + 2
    return seconds


def summarising(model):
    sizes = {"trigger": ("tokens", int(BUDGET * FIRE_SHARE)), "keep": ("tokens", int(BUDGET * KEEP_SHARE))}
    return SummarizationMiddleware(model, **sizes)


def with_the_checkpointer(folder, steps):
    summariser = Scripted()
    with closing(sqlite3.connect(f"{folder}/checkpoints.sqlite", check_same_thread=False)) as database:
        database.execute("PRAGMA synchronous=FULL")
        seconds = outside_the_model(steps, [summarising(summariser)], SqliteSaver(database))
    return seconds - summariser.seconds


def measure(keeper, steps):
    """Seconds and bytes, after a short run that loads whatever is loaded once."""
    for size in (2, steps):
        with scratch() as folder:
            seconds = keeper(folder, size)
            stored = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    return seconds, stored


def run(steps=300):
    keepers = (with_turnkeep, with_the_checkpointer, lambda _, size: outside_the_model(size, []))
    rounds = [[measure(keeper, steps) for keeper in keepers] for _ in range(3)]
    (ours, our_bytes), (theirs, their_bytes), (bare, _) = (sorted(column)[1] for column in zip(*rounds, strict=True))
    return [
        HEADING,
        faster("Time outside the model", ours, theirs),
        alone("  floor: the same loop, keeping nothing", bare),
        faster("  above that floor", ours - bare, theirs - bare, 2),
        faster("Bytes on disk", our_bytes / 1e6, their_bytes / 1e6, 3, "{:.2f} MB".format),
    ]


if __name__ == "__main__":
    for row in run():
        print(*row, sep=" | ")
