"""The same small agent in each real framework, and a job for it to do.

Each host is `run(session, provider, said, **options)`, and returns the agent's last words. It builds all anew, as a
process that has just started would. `said` is the user's text, or None to go on with the session as it stands.
"""

import asyncio
import json
import re

from support.fake_provider import Reply
from support.offline import stay_offline

stay_offline()  # the benchmarks use these hosts without pytest

SYSTEM = "You audit shelves. " + "Count with care, and report what you saw. " * 30
MODELS = {"openai": "gpt-4.1", "responses": "gpt-6.1-sol"}
THINKING = {"thinking": {"type": "adaptive"}, "max_tokens": 2048}
QUERY = "Audit every shelf in warehouse W-77."
DONE = "Every shelf is audited."


def inspect_shelf(number: int) -> str:
    """Lists what is on one shelf."""
    rows = 900 if number % 50 == 7 else 30  # now and then, too much to show
    return f"shelf {number} holds\n" + "\n".join(f"crate {number}-{row}: {row * 7 % 90} bolts" for row in range(rows))


PARAMETERS = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}


class Audit:
    """A model that takes `steps` tool Steps. It knows where it is only from the request, and refuses once at `stop`."""

    def __init__(self, steps, stop=None):
        self.steps, self.stop = steps, stop

    def __call__(self, request):
        seen = [int(match[1]) for text in request.results if (match := re.match(r"shelf (\d+) holds", text))]
        step = max((number for number in seen if number < 1000), default=0) + 1
        if step == self.stop:
            self.stop = None
            return Reply(status=401)
        if step > self.steps:
            return Reply(DONE)
        return Reply(
            f"On to shelf {step}." if step % 3 == 0 else "", [("inspect_shelf", {"number": n}) for n in shelves(step)]
        )


def shelves(step):
    return [step, step + 1000] if step % 10 == 2 else [step]


def in_turn(*replies):
    """A script of these replies. A function among them is given the request."""
    waiting = list(replies)
    return lambda request: reply(request) if callable(reply := waiting.pop(0)) else reply


def agents_model(provider, api="responses"):
    from agents import OpenAIChatCompletionsModel, OpenAIResponsesModel
    from openai import AsyncOpenAI

    if api == "anthropic":
        from agents.extensions.models.litellm_model import LitellmModel

        return LitellmModel("anthropic/claude-sonnet-4-6", base_url=provider.root, api_key="none")
    kind = OpenAIResponsesModel if api == "responses" else OpenAIChatCompletionsModel
    return kind(MODELS[api], AsyncOpenAI(base_url=provider.url, api_key="none"))


def agents_agent(provider, api="responses", **fields):
    from agents import Agent, ModelSettings, function_tool, set_tracing_disabled

    set_tracing_disabled(True)
    settings = ModelSettings(reasoning={"responses": {"summary": "auto"}, "anthropic": {"effort": "low"}}.get(api))
    usual = {"name": "auditor", "instructions": SYSTEM, "tools": [function_tool(inspect_shelf)]}
    return Agent(model=agents_model(provider, api), model_settings=settings, **usual | fields)


def openai_agents(session, provider, said, *, api="responses", stream=False):
    from agents import Runner

    from turnkeep.adapters.openai_agents import TurnkeepSession

    async def run():
        arguments = TurnkeepSession(session).arguments(agents_agent(provider, api))
        if not stream:
            return await Runner.run(input=said or [], max_turns=1000, **arguments)
        result = Runner.run_streamed(input=said or [], max_turns=1000, **arguments)
        async for _ in result.stream_events():
            pass
        return result

    return asyncio.run(run()).final_output


def langchain_agent(session, provider, api="openai", before=(), after=(), **options):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    from turnkeep.adapters.langchain import TurnkeepMiddleware

    reasoning = {"use_responses_api": True, "reasoning": {"summary": "auto"}} if api == "responses" else {}
    if api == "anthropic":
        from langchain_anthropic import ChatAnthropic

        model = ChatAnthropic(model="claude-sonnet-4-6", base_url=provider.root, api_key="none", **THINKING)
    else:
        model = ChatOpenAI(model=MODELS[api], base_url=provider.url, api_key="none", **reasoning)
    middleware = [*before, TurnkeepMiddleware(session), *after]
    return create_agent(model, [inspect_shelf], system_prompt=SYSTEM, middleware=middleware, **options)


def langchain(session, provider, said, *, api="openai", stream=False):
    agent, given = langchain_agent(session, provider, api), {"messages": [("user", said)] if said else []}

    async def streamed():
        return [
            item async for mode, item in agent.astream(given, stream_mode=["messages", "values"]) if mode == "values"
        ]

    return (asyncio.run(streamed())[-1] if stream else agent.invoke(given))["messages"][-1].text


def pydantic_agent(session, provider, api="openai", others=(), **options):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    from turnkeep.adapters.pydantic_ai import Turnkeep

    if api == "anthropic":
        model = AnthropicModel("claude-sonnet-4-6", provider=AnthropicProvider(base_url=provider.root, api_key="none"))
        settings = {"anthropic_thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 2048}
    else:
        kind = OpenAIResponsesModel if api == "responses" else OpenAIChatModel
        model = kind(MODELS[api], provider=OpenAIProvider(base_url=provider.url, api_key="none"))
        settings = {"openai_reasoning_summary": "auto"} if api == "responses" else {}
    usual = {"instructions": SYSTEM, "tools": [inspect_shelf], "model_settings": settings}
    return Agent(model, capabilities=[*others, Turnkeep(session)], **usual | options)


def pydantic_ai(session, provider, said, *, api="openai", stream=False):
    from pydantic_ai import UsageLimits

    agent, limits = pydantic_agent(session, provider, api), UsageLimits(request_limit=None)

    async def run():
        if not stream:
            return (await agent.run(said, usage_limits=limits)).output
        async with agent.run_stream_events(said, usage_limits=limits) as events:
            return [event async for event in events][-1].result.output

    return asyncio.run(run())


def litellm_loop(session, provider, said, *, api="openai", stream=False):
    import litellm

    from turnkeep.adapters.litellm import Recorder

    recorder = Recorder(session)
    tools = [{"type": "function", "function": {"name": "inspect_shelf", "parameters": PARAMETERS}}]
    messages = [{"role": "system", "content": SYSTEM}, *([{"role": "user", "content": said}] if said else [])]
    where = {"model": f"openai/{MODELS['openai']}", "api_base": provider.url, "api_key": "none"}
    if api == "anthropic":
        where |= {"model": "anthropic/claude-sonnet-4-6", "api_base": provider.root}
        where |= {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    while True:
        answer = recorder.complete(litellm.completion, messages, tools, **where, stream=stream)
        messages.append(reply := (litellm.stream_chunk_builder(list(answer)) if stream else answer).choices[0].message)
        if not reply.tool_calls:
            recorder.record(messages)
            return reply.content
        for call in reply.tool_calls:
            result = recorder.run_tool(call)
            output = result or inspect_shelf(**json.loads(call.function.arguments))
            messages.append(result or {"role": "tool", "tool_call_id": call.id, "content": output})


def anthropic_loop(session, provider, said, *, stream=False):
    """No adapter: the session's own methods are enough."""
    from anthropic import Anthropic

    client = Anthropic(base_url=provider.root, api_key="none")
    tools = [{"name": "inspect_shelf", "input_schema": PARAMETERS}, *session.tools("anthropic")]
    session.append({"role": "system", "content": SYSTEM}, ids=["system"], format="anthropic")
    if said:
        session.append({"role": "user", "content": said}, format="anthropic")
    while True:
        context = session.context(tools=tools, format="anthropic", cache_breakpoints=True)
        request = {"system": context.system, "messages": context.messages, "tools": tools, "max_tokens": 2048}
        request |= {"model": "claude-sonnet-4-6", "thinking": {"type": "adaptive"}}
        if stream:
            with client.messages.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**request)
        session.append(reply, format="anthropic")
        if reply.stop_reason != "tool_use":
            return reply.content[-1].text
        for call in (block for block in reply.content if block.type == "tool_use"):
            if not (result := session.run_tool(call, format="anthropic")):
                block = {"type": "tool_result", "tool_use_id": call.id, "content": inspect_shelf(**call.input)}
                result = {"role": "user", "content": [block]}
            session.append(result, format="anthropic")


def said_in(session):
    """The history in brief: each text, call and result. No host's system prompt is among them."""
    found = []
    for message in session.history(format="native", reasoning=False):
        for part in message["parts"] if message["role"] != "system" else ():
            if part["type"] == "text" and part["text"]:
                found.append(part["text"])
            elif part["type"] == "tool":
                found.append(part["tool_input"] if message["role"] == "assistant" else part["tool_output"])
    return found


def audit_of(steps):
    """What `said_in` gives after an Audit."""
    found = [QUERY]
    for step in range(1, steps + 1):
        found += [f"On to shelf {step}."] * (step % 3 == 0)
        found += [{"number": number} for number in shelves(step)] + [inspect_shelf(n) for n in shelves(step)]
    return [*found, DONE]
