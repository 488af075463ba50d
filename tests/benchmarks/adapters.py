"""The time that each adapter adds to a model call: all its hooks for one Step, the durable writes included.

The hooks are called as each framework calls them, but with no framework around them: a framework's own cost grows
with its history, and would drown the figure.
"""

import asyncio
import statistics
import tempfile
import time
from types import SimpleNamespace

from support import hosts
from turnkeep import Runtime

BUDGET = 16_000
STEPS = 31
TARGET_MS = 1
OUTPUT = "The shelf holds nine crates of bolts, two of washers and one that is empty. " * 2


async def openai_agents(session):
    from agents import Agent, function_tool
    from agents.run import CallModelData, ModelInputData

    from turnkeep.adapters.openai_agents import TurnkeepSession

    kept = TurnkeepSession(session)
    agent = kept.arguments(Agent("auditor", tools=[function_tool(hosts.inspect_shelf)]))["starting_agent"]
    items = [*await kept.get_items(), {"role": "user", "content": hosts.QUERY}]
    await kept.add_items(items[-1:])

    async def step(numbers):
        new = []
        for n in numbers:
            new.append({"type": "function_call", "call_id": f"c{n}", "name": "inspect_shelf", "arguments": "{}"})
            new.append({"type": "function_call_output", "call_id": f"c{n}", "output": OUTPUT})
        items.extend(new)
        data = CallModelData(ModelInputData(items.copy(), hosts.SYSTEM), agent, None)
        started = time.perf_counter()
        await kept.add_items(new)
        fitted = await kept.filter(data)
        assert fitted is not data.model_data
        return time.perf_counter() - started

    return step


async def langchain(session):
    from langchain.agents.middleware import ModelRequest
    from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
    from langchain_core.tools import tool

    from turnkeep.adapters.langchain import TurnkeepMiddleware

    middleware, state = TurnkeepMiddleware(session), {"messages": [HumanMessage(hosts.QUERY)]}
    fields = {"tools": [tool(hosts.inspect_shelf), *middleware.tools], "system_message": SystemMessage(hosts.SYSTEM)}

    async def step(numbers):
        for n in numbers:
            state["messages"].append(AIMessage("", tool_calls=[{"id": f"c{n}", "name": "inspect_shelf", "args": {}}]))
            state["messages"].append(ToolMessage(OUTPUT, tool_call_id=f"c{n}"))
        *before, answer = state["messages"]
        call = SimpleNamespace(runtime=None, state={"messages": before}, tool_call=before[-1].tool_calls[0])
        request = ModelRequest(model=None, messages=state["messages"], state=state, **fields)
        started = time.perf_counter()
        middleware.wrap_tool_call(call, lambda _: answer)
        middleware.wrap_model_call(request, lambda _: None)
        return time.perf_counter() - started

    return step


async def pydantic_ai(session):
    from pydantic_ai import Tool
    from pydantic_ai import messages as p
    from pydantic_ai.models import ModelRequestContext, ModelRequestParameters
    from pydantic_ai.models.test import TestModel

    from turnkeep.adapters.pydantic_ai import Turnkeep

    capability, messages, model = Turnkeep(session), [p.ModelRequest.user_text_prompt(hosts.QUERY)], TestModel()
    tools = [tool.tool_def for tool in (Tool(hosts.inspect_shelf), *capability.get_toolset().tools.values())]
    parameters = ModelRequestParameters(function_tools=tools, instruction_parts=[p.InstructionPart(hosts.SYSTEM)])

    async def step(numbers):
        for n in numbers:
            messages.append(p.ModelResponse([p.ToolCallPart("inspect_shelf", "{}", f"c{n}")]))
            messages.append(p.ModelRequest([p.ToolReturnPart("inspect_shelf", OUTPUT, f"c{n}")]))
        run = SimpleNamespace(messages=messages[:-1], capabilities={})
        request = ModelRequestContext(
            model=model, messages=messages, model_settings=None, model_request_parameters=parameters
        )
        started = time.perf_counter()
        await capability.before_tool_execute(run, call=None, tool_def=None, args={})
        await capability.before_model_request(run, request)
        return time.perf_counter() - started

    return step


async def litellm(session):
    from turnkeep.adapters.litellm import Recorder

    recorder = Recorder(session)
    messages = [{"role": "system", "content": hosts.SYSTEM}, {"role": "user", "content": hosts.QUERY}]
    tools = [{"type": "function", "function": {"name": "inspect_shelf", "parameters": hosts.PARAMETERS}}]

    async def step(numbers):
        for n in numbers:
            call = {"id": f"c{n}", "type": "function", "function": {"name": "inspect_shelf", "arguments": "{}"}}
            messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": f"c{n}", "content": OUTPUT})
        started = time.perf_counter()
        recorder.request(messages, tools)
        return time.perf_counter() - started

    return step


HOSTS = {"Agents SDK": openai_agents, "LangChain": langchain, "pydantic-ai": pydantic_ai, "litellm loop": litellm}


async def median_ms(host, messages):
    """Over the Steps that take the history from just under `messages` to just over."""
    with tempfile.TemporaryDirectory() as data, Runtime(data) as runtime:
        session = runtime.session(token_budget=BUDGET)
        step, first = await host(session), messages // 2 - STEPS // 2
        for start in range(0, first, 25):
            await step(range(start, min(start + 25, first)))
        session.wait(600)
        seconds = [await step([n]) for n in range(first, first + STEPS)]
        assert session.info().total_message_count == 1 + 2 * (first + STEPS)
    return statistics.median(seconds) * 1000


def run(sizes=(100, 10_000)):
    rows = [("Added to each Step: its appends and its context", *(f"{size:,} messages" for size in sizes))]
    for name, host in HOSTS.items():
        times = [asyncio.run(median_ms(host, size)) for size in sizes]
        rows.append((name, *(f"{ms:.2f} ms" + (f", over {TARGET_MS}" if ms >= TARGET_MS else "") for ms in times)))
    return rows


if __name__ == "__main__":
    for row in run():
        print(*row, sep=" | ")
