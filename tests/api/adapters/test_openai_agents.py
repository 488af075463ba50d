import asyncio

import pytest
from agents import RunConfig, Runner, RunState, function_tool, handoff
from agents.extensions.handoff_filters import remove_all_tools

from support.fake_provider import FakeProvider, Reply
from support.hosts import DONE, QUERY, Audit, agents_agent, audit_of, in_turn, inspect_shelf, said_in
from turnkeep.adapters.openai_agents import TurnkeepSession

ITEMS = [
    {"role": "user", "content": "Go."},
    {"type": "function_call", "id": "__fake_id__", "call_id": "a", "name": "f", "arguments": "{ }"},
    {"type": "function_call_output", "call_id": "a", "output": inspect_shelf(7)},
    {"type": "function_call", "id": "__fake_id__", "call_id": "a", "name": "f", "arguments": "{ }"},
]
SHELF = Reply(calls=[("inspect_shelf", {"number": 1})])


@pytest.fixture
def kept(runtime):
    return TurnkeepSession(runtime.session("s", token_budget=3000))


def run(kept, agent, said, config=None):
    return asyncio.run(Runner.run(input=said, max_turns=100, **kept.arguments(agent, config)))


def test_the_tail_is_exact_and_pops_across_a_commit(kept):
    async def main():
        await kept.add_items(ITEMS)
        kept.session.commit().wait()
        assert [await kept.get_items(n) for n in (0, 2, 9)] == [[], ITEMS[-2:], ITEMS]
        assert (await kept.get_items())[-1]["type"] == "function_call"
        assert [await kept.pop_item() for _ in range(5)] == [*ITEMS[::-1], None]

    asyncio.run(main())


def test_covered_reasoning_is_passed_over(kept):
    async def main():
        thought = {"type": "reasoning", "id": "rs_1", "summary": []}
        await kept.add_items([ITEMS[0], thought, answer := {"role": "assistant", "content": "Gone."}])
        kept.session.commit().wait()
        assert await kept.get_items(2) == [ITEMS[0], answer]
        assert [await kept.pop_item() for _ in range(3)] == [answer, ITEMS[0], None]

    asyncio.run(main())


def test_a_cleared_session_is_empty_and_keeps_its_budget(kept):
    asyncio.run(kept.add_items(ITEMS))
    kept.session.commit().wait()
    asyncio.run(kept.clear_session())
    assert asyncio.run(kept.get_items()) == list(kept.session.history()) == []
    assert kept.session.info().token_budget == 3000


@pytest.mark.parametrize("wrap", [lambda agent: agent, handoff])
def test_an_agent_that_is_handed_the_work_fits_too_and_has_the_tools(kept, wrap):
    audit = Audit(12)

    def script(request):
        return (
            Reply(calls=[("transfer_to_auditor", {})])
            if "transfer_to_auditor" in request.tool_names
            else audit(request)
        )

    with FakeProvider(window=3000, script=script) as provider:
        auditor = agents_agent(provider)
        desk = agents_agent(provider, name="desk", instructions="Route.", handoffs=[wrap(auditor)])
        assert run(kept, desk, QUERY).final_output == DONE
    assert all("read_history" in request.tool_names and QUERY in request.text for request in provider.requests)
    assert said_in(kept.session)[3:] == audit_of(12)[1:]
    assert len(auditor.tools) == len(desk.tools) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_what_a_handoffs_filter_takes_out_stays_out_and_the_rest_still_fits(kept, stream):
    secret = Reply(calls=[("inspect_shelf", {"number": 2001})])
    opening, audit = in_turn(secret, Reply(calls=[("transfer_to_auditor", {})])), Audit(12)

    async def main(desk):
        if stream:
            async for _ in Runner.run_streamed(input=QUERY, max_turns=100, **kept.arguments(desk)).stream_events():
                pass
        else:
            await Runner.run(input=QUERY, max_turns=100, **kept.arguments(desk))

    with FakeProvider(3000, lambda r: (opening if "transfer_to_auditor" in r.tool_names else audit)(r)) as provider:
        target = handoff(agents_agent(provider), input_filter=remove_all_tools)
        asyncio.run(main(agents_agent(provider, name="desk", handoffs=[target])))
    assert [any("shelf 2001" in text for text in request.results) for request in provider.requests[1:]] == [True] + [
        False
    ] * 13
    assert inspect_shelf(2001) in said_in(kept.session)


def test_an_agent_that_runs_as_a_tool_keeps_its_own_input(kept):
    script = in_turn(Reply(calls=[("ask", {"input": "Count shelf 1."})]), SHELF, Reply("Thirty."), Reply(DONE))
    with FakeProvider(script=script) as provider:
        run(kept, agents_agent(provider, tools=[agents_agent(provider).as_tool("ask", "Asks.")]), QUERY)
    assert [QUERY in request.text for request in provider.requests] == [True, False, False, True]
    assert said_in(kept.session) == [QUERY, {"input": "Count shelf 1."}, "Thirty.", DONE]


def test_a_run_that_waited_for_approval_resumes_from_its_saved_state(runtime, kept):
    async def wanted(_, arguments, __):
        return arguments["number"] == 9

    async def main(agent):
        paused = await Runner.run(input=QUERY, max_turns=100, **kept.arguments(agent))
        arguments = TurnkeepSession(runtime.session("s")).arguments(agent)
        state = await RunState.from_json(arguments["starting_agent"], paused.to_state().to_json())
        state.approve(*state.get_interruptions())
        return await Runner.run(input=state, max_turns=100, **arguments)

    with FakeProvider(window=3000, script=Audit(14)) as provider:
        agent = agents_agent(provider, tools=[function_tool(inspect_shelf, needs_approval=wanted)])
        assert asyncio.run(main(agent)).final_output == DONE
    assert said_in(kept.session) == audit_of(14)


def test_the_hosts_own_callback_and_filter_still_act(kept):
    def last_word(data):
        data.model_data.instructions = "FILTERED"
        return data.model_data

    note = {"role": "developer", "content": "NOTE"}
    config = RunConfig(call_model_input_filter=last_word, session_input_callback=lambda _, new: [note, *new])
    with FakeProvider(script=in_turn(Reply("Hello."), SHELF, Reply(DONE))) as provider:
        run(kept, agents_agent(provider), "FORGOTTEN")
        run(kept, agents_agent(provider), QUERY, config)
    for request in provider.requests[1:]:
        assert "FILTERED" in request.text and request.text.count("NOTE") == 1 and "FORGOTTEN" not in request.text


def test_runs_on_many_sessions_at_once_stay_apart(runtime):
    async def main(agent):
        kept = [TurnkeepSession(runtime.session(name, token_budget=3000)) for name in "abc"]
        await asyncio.gather(*(Runner.run(input=QUERY, **session.arguments(agent)) for session in kept))

    with FakeProvider(window=3000, script=Audit(8)) as provider:
        asyncio.run(main(agents_agent(provider)))
    assert [said_in(runtime.session(name)) for name in "abc"] == [audit_of(8)] * 3
