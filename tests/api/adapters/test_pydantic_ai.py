import asyncio
import threading

import pytest
from pydantic_ai import (
    BinaryContent,
    DeferredToolRequests,
    DeferredToolResults,
    ImageUrl,
    ModelRetry,
    Tool,
    UsageLimits,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import UsageLimitExceeded
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelRequest, ModelResponse, TextPart

from support.fake_provider import FakeProvider, Reply
from support.hosts import DONE, QUERY, Audit, audit_of, in_turn, inspect_shelf, pydantic_agent, said_in
from turnkeep.adapters.calls import Calls

SHELF = Reply(calls=[("inspect_shelf", {"number": 1})])


@pytest.fixture
def session(runtime):
    return runtime.session("s", token_budget=3000)


def run(agent, *said, **options):
    return asyncio.run(agent.run(*said, **options))


@pytest.mark.parametrize("way", ["objects", "json", "words", "nothing"])
def test_a_host_that_resends_its_history_stores_nothing_twice(session, way):
    history = []
    with FakeProvider(3000, in_turn(*[SHELF, Reply("OK")] * 8)) as provider:
        for turn in range(1, 9):
            result = run(pydantic_agent(session, provider, system_prompt="PROMPT"), "yes", message_history=history)
            assert len(result.new_messages()) == 4
            words = [
                m for _ in range(turn) for m in (ModelRequest.user_text_prompt("yes"), ModelResponse([TextPart("OK")]))
            ]
            saved = ModelMessagesTypeAdapter.validate_json(result.all_messages_json())
            history = {"objects": result.all_messages(), "json": saved, "words": words}.get(way, [])
    assert said_in(session) == ["yes", {"number": 1}, inspect_shelf(1), "OK"] * 8
    assert way == "words" or all(request.text.count("PROMPT") == 1 for request in provider.requests)


def test_each_conversation_is_a_session_of_a_runtime(runtime):
    with FakeProvider() as provider:
        agent = pydantic_agent(runtime, provider)
        for name in ("ada", "bob", "ada"):
            run(agent, f"I am {name}.", conversation_id=name)
    assert said_in(runtime.session("ada")) == ["I am ada.", "Understood."] * 2
    assert "bob" not in provider.requests[-1].text


def test_run_stream_stores_the_final_reply(session):
    async def main(agent):
        async with agent.run_stream("Hello.") as result:
            await result.get_output()

    with FakeProvider() as provider:
        asyncio.run(main(pydantic_agent(session, provider)))
    assert said_in(session) == ["Hello.", "Understood."]


@pytest.mark.parametrize("resends", [False, True])
def test_run_stream_stores_the_results_of_its_final_reply(session, resends):
    async def main(agent):
        history = None
        for query in ("Count.", "Again."):
            async with agent.run_stream(query, output_type=int, message_history=history) as result:
                await result.get_output()
            history = result.all_messages() if resends else None
        return [part.content for part in result.all_messages()[-1].parts]

    reply = Reply(calls=[("final_result", {"response": 30}), *SHELF.calls])
    with FakeProvider(script=in_turn(reply, reply)) as provider:
        results = asyncio.run(main(pydantic_agent(session, provider)))
    assert provider.requests[-1].results == results and inspect_shelf(1) in results
    assert not session.branches()


def test_a_run_that_hits_its_limit_keeps_its_last_results(session):
    with FakeProvider(script=Audit(9)) as provider:
        agent = pydantic_agent(session, provider)
        with pytest.raises(UsageLimitExceeded):
            run(agent, QUERY, usage_limits=UsageLimits(request_limit=3))
    assert said_in(session) == audit_of(3)[:-1]


def test_retries_and_media_reach_the_model_as_they_would_without_turnkeep(runtime):
    from pydantic_ai import Agent

    def photo():
        return ["Taken.", BinaryContent(b"\x89PNG\xff", media_type="image/png")]

    def check(text: str) -> str:
        if text == "Bad.":
            raise ModelRetry("Be good.")
        return text

    sent = []
    for kept in (True, False):
        bad_call = Reply(calls=[("inspect_shelf", {"number": "x"})])
        with FakeProvider(
            script=in_turn(bad_call, Reply(calls=[("photo", {})]), Reply("Bad."), Reply("Good."))
        ) as provider:
            options = {"tools": [inspect_shelf, photo], "instructions": "Look."}
            agent = pydantic_agent(runtime.session("s"), provider, **options)
            agent = agent if kept else Agent(agent.model, **options)
            agent.output_validator(check)
            pdf = BinaryContent(b"%PDF\xff", media_type="application/pdf")
            run(agent, ["Look.", ImageUrl("https://example.com/a.png"), pdf])
        sent.append([request.messages for request in provider.requests])
    assert sent[0] == sent[1]
    assert [m.get("message_kind") for m in runtime.session("s").history(format="native")].count("user_query") == 1


def test_a_run_that_waited_for_approval_resumes(session):
    options = {"tools": [Tool(inspect_shelf, requires_approval=True)], "output_type": [str, DeferredToolRequests]}
    with FakeProvider(script=Audit(1)) as provider:
        paused = run(pydantic_agent(session, provider, **options), QUERY)
        approved = DeferredToolResults(approvals={paused.output.approvals[0].tool_call_id: True})
        history = ModelMessagesTypeAdapter.validate_json(paused.all_messages_json())
        agent = pydantic_agent(session, provider, **options)
        assert run(agent, message_history=history, deferred_tool_results=approved).output == DONE
    assert said_in(session) == audit_of(1)


def test_a_result_is_stored_though_the_run_is_cancelled_during_another_call(session, monkeypatch):
    held, wait_for = threading.Event(), Calls._wait_for  # bob's result is held, to keep the calls' order
    monkeypatch.setattr(Calls, "_wait_for", lambda *arguments: (held.set(), wait_for(*arguments)))

    async def cancelled(provider):
        run = asyncio.current_task()

        async def pay(who: str) -> str:
            if who == "ada":
                await asyncio.to_thread(held.wait, 30)
                run.cancel()
                await asyncio.Event().wait()
            return "paid"

        await pydantic_agent(session, provider, tools=[pay]).run(QUERY)

    both = Reply(calls=[("pay", {"who": "ada"}), ("pay", {"who": "bob"})])
    with FakeProvider(script=in_turn(both, Reply(DONE))) as provider:
        with pytest.raises(asyncio.CancelledError):
            asyncio.run(cancelled(provider))
        asyncio.run(pydantic_agent(session, provider).run(None))
    assert said_in(session) == [QUERY, {"who": "ada"}, {"who": "bob"}, "paid", DONE]


def test_a_result_is_stored_though_the_caller_leaves_the_run(session):
    async def leave(agent):
        async with agent.iter(QUERY) as run:
            async for node in run:
                if agent.is_call_tools_node(node):
                    await run.next(node)
                    return

    with FakeProvider(script=Audit(1)) as provider:
        asyncio.run(leave(pydantic_agent(session, provider)))
    assert said_in(session) == audit_of(1)[:-1]


def test_a_denied_call_reaches_the_model_as_it_would_without_turnkeep(session):
    options = {"tools": [Tool(inspect_shelf, requires_approval=True)], "output_type": [str, DeferredToolRequests]}
    outcomes = []

    class Watching(AbstractCapability):
        async def prepare_model_request(self, ctx, request_context):
            outcomes.append(getattr(request_context.messages[-1].parts[-1], "outcome", None))
            return request_context

    with FakeProvider(script=in_turn(SHELF, Reply(DONE))) as provider:
        agent = pydantic_agent(session, provider, others=[Watching()], **options)
        paused = run(agent, QUERY)
        denied = DeferredToolResults(approvals={paused.output.approvals[0].tool_call_id: False})
        run(agent, message_history=paused.all_messages(), deferred_tool_results=denied)
    assert outcomes == [None, "denied"]
