"""What holds for each host, in its real framework's real loop."""

import asyncio
import re
from functools import partial

import httpx
import pytest

from support import hosts
from support.fake_provider import THOUGHT, FakeProvider, Reply
from support.hosts import DONE, QUERY, Audit, audit_of, in_turn, said_in
from turnkeep import AsyncRuntime, Runtime

ADAPTERS = [hosts.openai_agents, hosts.langchain, hosts.pydantic_ai, hosts.litellm_loop]
HOSTS = [*ADAPTERS, hosts.anthropic_loop]


def test_the_provider_refuses_a_changed_prefix_and_a_full_window():
    def post(query, *rest):
        body = {"messages": [{"role": "user", "content": query}, *rest], **hosts.THINKING}
        return httpx.post(f"{provider.url}/messages", json=body, trust_env=False)

    with FakeProvider(window=100) as provider:
        rest = [{"role": "assistant", "content": post("Hi.").json()["content"]}, {"role": "user", "content": "More."}]
        assert post("Hi.", *rest).is_success
        assert "invalid signature" in post("Hello.", *rest).text
        assert "maximum context length" in post("word " * 200).text


def audit_with_a_restart(host, data, steps, budget):
    with FakeProvider(window=budget, script=Audit(steps, stop=steps // 2)) as provider:
        with Runtime(data) as runtime, pytest.raises(Exception, match="try again"):
            host(runtime.session("audit", token_budget=budget), provider, QUERY)
        with Runtime(data) as runtime:
            session = runtime.session("audit")
            assert host(session, provider, None) == DONE
            assert not provider.rejected
            assert said_in(session) == audit_of(steps)
            assert session.wait().commit_count > 1
    assert len(provider.requests) == steps + 2
    assert all(QUERY in request.text and hosts.SYSTEM.strip() in request.text for request in provider.requests)
    return provider.requests


@pytest.mark.parametrize("host", HOSTS)
def test_300_steps_fit_16000_tokens_across_a_restart(host, data):
    requests = audit_with_a_restart(host, data, 300, 16_000)
    if host in (hosts.openai_agents, hosts.anthropic_loop):
        assert sum(THOUGHT in request.text for request in requests) > 200


@pytest.mark.parametrize(
    ("host", "api"),
    [
        (hosts.openai_agents, "openai"),
        (hosts.openai_agents, "anthropic"),
        (hosts.langchain, "responses"),
        (hosts.langchain, "anthropic"),
        (hosts.pydantic_ai, "responses"),
        (hosts.pydantic_ai, "anthropic"),
        (hosts.litellm_loop, "anthropic"),
    ],
)
def test_another_provider_gets_its_reasoning_back_while_it_is_valid(host, api, data):
    requests = audit_with_a_restart(partial(host, api=api), data, 24, 4000)
    assert api == "openai" or sum(THOUGHT in request.text for request in requests) > 6
    with Runtime(data) as runtime:
        for format in ("native", "openai", "responses"):
            assert THOUGHT not in str(list(runtime.session("audit").history(format=format, reasoning=False)))


@pytest.mark.parametrize("host", HOSTS)
def test_a_streamed_run_is_stored_once_and_fits(host, runtime):
    session = runtime.session("audit", token_budget=3000)
    with FakeProvider(window=3000, script=Audit(12)) as provider:
        assert host(session, provider, QUERY, stream=True) == DONE
    assert said_in(session) == audit_of(12)


@pytest.mark.parametrize("host", HOSTS)
def test_the_same_words_twice_are_stored_twice(host, runtime):
    session = runtime.session("chat")
    with FakeProvider(script=lambda _: Reply("OK")) as provider:
        for _ in range(3):
            host(session, provider, "yes")
    assert said_in(session) == ["yes", "OK"] * 3
    assert provider.requests[-1].text.count('"yes"') == 3


@pytest.mark.parametrize("host", ADAPTERS[1:])
def test_a_query_sent_again_after_a_failure_is_stored_once(host, runtime):
    session = runtime.session("chat")
    with FakeProvider(script=in_turn(Reply(status=401), Reply("OK"))) as provider:
        with pytest.raises(Exception, match="try again"):
            host(session, provider, "yes")
        host(session, provider, "yes")
    assert said_in(session) == ["yes", "OK"]


@pytest.mark.parametrize("host", HOSTS)
def test_a_call_that_the_client_retries_is_stored_once(host, runtime):
    session = runtime.session("chat")
    with FakeProvider(script=in_turn(Reply(status=503), Reply("OK"))) as provider:
        host(session, provider, "yes")
    assert said_in(session) == ["yes", "OK"]


def recalls(host, session):
    def search(request):
        stored = re.search(r"tr_\w+", request.results[-1])[0]
        return Reply(calls=[("search_tool_result", {"tool_result_id": stored, "q": "crate 7-456"})])

    bad = Reply(calls=[("read_history", {"id": 3})])
    script = in_turn(Reply(calls=[("inspect_shelf", {"number": 7})]), search, bad, Reply(DONE))
    with FakeProvider(window=8000, script=script) as provider:
        assert host(session, provider, QUERY) == DONE
    preview, found, refused = provider.requests[-1].results
    assert "crate 7-456" not in preview
    assert "crate 7-456: 42 bolts" in found
    assert "message_id" in refused


@pytest.mark.parametrize("host", HOSTS)
def test_the_agent_has_the_recall_tools(host, runtime):
    recalls(host, runtime.session("audit", token_budget=8000))


@pytest.mark.parametrize("host", ADAPTERS)
def test_an_async_session_serves_as_well(host, data):
    runtime = AsyncRuntime(data)
    try:
        recalls(host, runtime.session("audit", token_budget=8000))
    finally:
        asyncio.run(runtime.close())


@pytest.mark.parametrize("host", ADAPTERS)
def test_auto_commit_is_on_unless_it_was_turned_off(host, runtime):
    usual, off = runtime.session("usual"), runtime.session("off", auto_commit_policy=None)
    with FakeProvider() as provider:
        for session in (usual, off):
            host(session, provider, "Hello.")
    assert usual.info().auto_commit_policy
    assert off.info().auto_commit_policy is None
