"""Each adapter keeps its requests within what the provider takes, by the provider's own count."""

import asyncio
import base64

import pytest
from agents import FunctionTool, RunConfig, Runner, ToolSearchTool
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from pydantic_ai import Tool
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelRequest

from support import hosts
from support.fake_provider import FakeProvider, Reply
from support.hosts import DONE, QUERY, Audit, in_turn, said_in
from turnkeep.adapters.langchain import TurnkeepMiddleware
from turnkeep.adapters.litellm import Recorder
from turnkeep.adapters.openai_agents import TurnkeepSession

ADAPTERS = [hosts.openai_agents, hosts.langchain, hosts.pydantic_ai, hosts.litellm_loop]


class CountsMore(FakeProvider):
    """It reports 1.6 times turnkeep's count as its usage."""

    def respond(self, request):
        status, answer = super().respond(request)
        if status == 200:
            name = "prompt_tokens" if request.format == "openai" else "input_tokens"
            answer["usage"][name] = int(request.tokens * 1.6)
        return status, answer


def filled(session, turns=40):
    for number in range(turns):
        answer = {"role": "assistant", "content": f"Answer {number}. " + "word " * 200}
        session.append([{"role": "user", "content": f"Query {number}."}, answer])
    return session


@pytest.mark.parametrize("host", ADAPTERS)
def test_usage_is_passed_on_and_the_budget_holds_in_the_providers_tokens(host, runtime):
    session = runtime.session("s", token_budget=5000, auto_commit_policy=None)
    with CountsMore(script=Audit(14)) as provider:
        host(session, provider, QUERY)
    counted = [int(request.tokens * 1.6) for request in provider.requests]
    assert (session.info().usage.requests, session.info().usage.input_tokens) == (15, sum(counted))
    assert 4000 <= max(counted) <= 5000


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("host", ADAPTERS)
def test_a_request_that_is_too_long_is_fitted_tighter_once_and_for_all(host, stream, runtime):
    filled(runtime.session("s", token_budget=6000, auto_commit_policy=None))
    with FakeProvider(window=4500) as provider:
        for _ in range(2):
            host(runtime.session("s"), provider, QUERY, stream=stream)
    assert len(provider.rejected) == 1
    assert said_in(runtime.session("s"))[80:] == [QUERY, "Understood."] * 2


@pytest.mark.parametrize("host", ADAPTERS)
def test_a_second_refusal_is_raised(host, runtime):
    session = filled(runtime.session("s", token_budget=6000, auto_commit_policy=None))
    with FakeProvider() as provider:
        provider.respond = lambda request: provider.rejected.append(request) or (400, TOO_LONG)
        with pytest.raises(Exception, match="too long"):
            host(session, provider, QUERY)
    assert len(provider.rejected) == 2


TOO_LONG = {"error": {"message": "prompt is too long"}}


@pytest.mark.parametrize("host", ADAPTERS)
def test_the_budget_follows_the_model(host, runtime, monkeypatch):
    filled(runtime.session("s"), 60)
    with FakeProvider() as provider:
        host(runtime.session("s"), provider, QUERY)
        monkeypatch.setattr(hosts, "MODELS", dict.fromkeys(hosts.MODELS, "gpt-4"))
        host(runtime.session("s"), provider, QUERY)
    large, small = provider.requests
    assert large.tokens > 12_000 and small.tokens < 8192 - 4096
    assert runtime.session("s").info().token_budget is None


def test_a_recorder_commits_by_its_models_budget_and_by_three_turns_without_one(runtime):
    session, messages = runtime.session("s"), [{"role": "user", "content": "Hi."}]
    kept = []
    for model in (None, "gpt-4.1", None, "gpt-4", "nobody-knows"):
        Recorder(session).request(messages, model=model)
        kept.append(session.info().auto_commit_policy.retained_message_token_budget)
    assert kept[0] == 6000 and kept[1] == kept[2] > 100_000 and kept[3] < 2000 and 5000 < kept[4] <= 7200


NOTES = "Mind the step. " * 400


def with_notes_in_langchain(session, provider):
    @wrap_model_call
    def notes(request, handler):
        request = request.override(system_message=SystemMessage(request.system_message.text + NOTES))
        return handler(request.override(messages=[*request.messages, HumanMessage(NOTES)]))

    hosts.langchain_agent(session, provider, after=[notes]).invoke({"messages": [("user", QUERY)]})


def with_notes_in_pydantic_ai(session, provider):
    class Notes(AbstractCapability):
        async def before_model_request(self, ctx, request_context):
            request_context.messages = [*request_context.messages, ModelRequest.user_text_prompt(NOTES * 2)]
            return request_context

    asyncio.run(hosts.pydantic_agent(session, provider, others=[Notes()]).run(QUERY))


def with_notes_in_the_agents_sdk(session, provider):
    def notes(data):
        data.model_data.instructions += NOTES
        data.model_data.input.append({"role": "user", "content": NOTES})
        return data.model_data

    arguments = TurnkeepSession(session).arguments(
        hosts.agents_agent(provider), RunConfig(call_model_input_filter=notes)
    )
    asyncio.run(Runner.run(input=QUERY, **arguments))


@pytest.mark.parametrize("host", [with_notes_in_langchain, with_notes_in_pydantic_ai, with_notes_in_the_agents_sdk])
def test_what_later_middleware_adds_is_counted_from_the_first_request(host, runtime):
    session = filled(runtime.session("s", token_budget=7000, auto_commit_policy=None))
    with FakeProvider(script=Audit(2)) as provider:
        host(session, provider)
    for request in provider.requests:
        assert request.tokens <= 7000 and request.text.count("Mind the step.") == 800 and QUERY in request.text
    assert said_in(session)[80:] == hosts.audit_of(2)


def test_deferred_tools_cost_nothing_until_they_are_loaded(runtime):
    about, names = "Does one of many things. " * 20, [f"tool_{number}" for number in range(200)]
    sessions = [runtime.session(name, token_budget=3000) for name in "abcd"]
    with FakeProvider() as provider:
        tools = [FunctionTool(name, about, {}, None, strict_json_schema=False, defer_loading=True) for name in names]
        agent = hosts.agents_agent(provider, tools=[*tools, ToolSearchTool()])
        asyncio.run(Runner.run(input=QUERY, **TurnkeepSession(sessions[0]).arguments(agent)))

        extras = {"defer_loading": True}
        tools = [StructuredTool.from_function(hosts.shelves, name=n, description=about, extras=extras) for n in names]
        model = ChatOpenAI(model="gpt-4.1", base_url=provider.url, api_key="none")
        create_agent(model, tools, middleware=[TurnkeepMiddleware(sessions[1])]).invoke({"messages": [("user", QUERY)]})

        tools = [Tool(hosts.inspect_shelf, name=name, description=about, defer_loading=True) for name in names]
        asyncio.run(hosts.pydantic_agent(sessions[2], provider, tools=tools).run(QUERY))
    assert [said_in(session) for session in sessions[:3]] == [[QUERY, "Understood."]] * 3
    tools = [{"type": "function", "function": {"name": n, "description": about}, "defer_loading": True} for n in names]
    assert Recorder(sessions[3]).request([{"role": "user", "content": QUERY}], tools)["tools"][:200] == tools


@pytest.mark.parametrize("kind", ["image", "file"])
@pytest.mark.parametrize("host", ADAPTERS)
def test_an_archived_attachment_comes_back_through_the_recall_tool(host, kind, runtime):
    data = base64.b64encode(b"The bytes of an attachment.").decode()
    block = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    if kind == "file":
        block = {"type": "file", "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{data}"}}
    session = runtime.session("s", token_budget=8000)
    session.append([{"role": "user", "content": [block]}, {"role": "assistant", "content": "Seen."}], ids=["m", None])
    session.commit().wait()
    script = in_turn(Reply(calls=[("read_history", {"message_id": "m", "attachment": 1})]), Reply(DONE))
    with FakeProvider(script=script) as provider:
        host(session, provider, QUERY)
    assert [request.text.count(data) for request in provider.requests] == [0, 1]
    assert not any(data in text for text in provider.requests[-1].results)
