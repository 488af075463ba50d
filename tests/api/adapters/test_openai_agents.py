import asyncio
import copy
import json
import threading

import pytest
from agents import (
    Agent,
    AgentHooks,
    GuardrailFunctionOutput,
    InputGuardrailTripwireTriggered,
    ModelRetrySettings,
    ModelSettings,
    RunConfig,
    Runner,
    RunState,
    SessionSettings,
    SQLiteSession,
    UserError,
    function_tool,
    handoff,
    input_guardrail,
)
from agents.extensions.handoff_filters import remove_all_tools
from agents.testing import ScriptedModel, function_call
from openai.types.responses import ResponseFunctionWebSearch

from support.fake_provider import FakeProvider, Reply
from support.hosts import DONE, QUERY, Audit, agents_agent, audit_of, in_turn, inspect_shelf, said_in
from turnkeep.adapters.openai_agents import TurnkeepSession
from turnkeep.adapters.writer import Writer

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


def test_a_saved_run_that_resumes_behind_a_handoff_still_fits(runtime, kept):
    async def wanted(_, arguments, __):
        return arguments["number"] == 9

    async def main(agent):
        paused = await Runner.run(input=QUERY, max_turns=100, **kept.arguments(agent))
        arguments = TurnkeepSession(runtime.session("s")).arguments(agent)
        state = await RunState.from_json(arguments["starting_agent"], paused.to_state().to_json())
        state.approve(*state.get_interruptions())
        return await Runner.run(input=state, max_turns=100, **arguments)

    def script(request):
        if "transfer_to_auditor" in request.tool_names:
            return Reply(calls=[("transfer_to_auditor", {})])
        return Audit(14)(request)

    with FakeProvider(window=3000, script=script) as provider:
        auditor = agents_agent(provider, tools=[function_tool(inspect_shelf, needs_approval=wanted)])
        desk = agents_agent(provider, name="desk", handoffs=[handoff(auditor)])
        assert asyncio.run(main(desk)).final_output == DONE
    assert said_in(kept.session)[3:] == audit_of(14)[1:]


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


CARD = "4111 1111 1111 1111"


def without_the_card(items):
    return json.loads(json.dumps(items).replace(CARD, "[card]"))


def masking(data):
    for item in (*data.pre_handoff_items, *data.new_items):
        item.raw_item = without_the_card(item.raw_item) if isinstance(item.raw_item, dict) else item.raw_item
    return data.clone(input_history=tuple(without_the_card(data.input_history)))


@pytest.mark.parametrize("filler", [0, 30])
@pytest.mark.parametrize("way", ["handoff", "second handoff", "callback"])
def test_what_a_filter_redacts_has_no_way_round(runtime, kept, way, filler):
    call = {"type": "function_call", "call_id": "a", "name": "card", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "a", "output": f"The card is {CARD}."}
    kept.session.append([{"role": "user", "content": "Find my card."}, call, output], format="responses")
    for number in range(filler):
        turn = [{"role": "user", "content": f"Next {number}."}, {"role": "assistant", "content": "word " * 150}]
        kept.session.append(turn, format="responses")
    kept.session.wait()
    replies = [Reply(calls=[("search_history", {"q": "card"})]), Reply(DONE)]
    replies[:0] = [Reply(calls=[("transfer_to_auditor", {})])] * (way != "callback")
    replies[:0] = [Reply(calls=[("transfer_to_desk", {})])] * (way == "second handoff")
    with FakeProvider(3000, in_turn(*replies)) as provider:
        agent, config = agents_agent(provider), None
        if way == "callback":
            config = RunConfig(session_input_callback=lambda history, new: [*without_the_card(history), *new])
        else:
            agent = agents_agent(provider, name="desk", handoffs=[handoff(agent, input_filter=masking)])
        if way == "second handoff":
            agent = agents_agent(provider, name="door", handoffs=[handoff(agent)])
        run(kept, agent, "Which card?", config)
    assert not any("4111" in request.text for request in provider.requests[-2:])
    assert "[card]" in provider.requests[-1].results[-1]
    assert [entry.session_id for entry in runtime.sessions()] == ["s"]


def test_a_handoff_without_a_filter_keeps_the_overview_though_the_sdk_drops_an_unanswered_call(kept):
    call = {"type": "function_call", "call_id": "a", "name": "card", "arguments": "{}"}
    kept.session.append([{"role": "user", "content": "Find my card."}, call], format="responses")
    for number in range(40):
        turn = [{"role": "user", "content": f"Next {number}."}, {"role": "assistant", "content": "word " * 150}]
        kept.session.append(turn, format="responses")
    kept.session.wait()
    with FakeProvider(3000, in_turn(Reply(calls=[("transfer_to_auditor", {})]), Reply(DONE))) as provider:
        run(kept, agents_agent(provider, name="desk", handoffs=[handoff(agents_agent(provider))]), QUERY)
    assert ["Find my card." in request.text for request in provider.requests] == [True, True]


def test_a_filtered_run_asks_the_store_about_no_other_session(runtime, kept, monkeypatch):
    """A kill could leave any such session behind, with a copy of the conversation."""
    asked, ask = set(), runtime.backend.ask
    monkeypatch.setattr(runtime.backend, "ask", lambda key, request: asked.add(key.id) or ask(key, request))
    kept.session.append(
        [{"role": role, "content": "word " * 150} for role in ("user", "assistant")] * 20, format="responses"
    )
    config = RunConfig(
        session_input_callback=lambda history, new: [item | {"content": "other " * 150} for item in history] + new
    )
    with FakeProvider(3000, in_turn(Reply(calls=[("search_history", {"q": "other"})]), Reply(DONE))) as provider:
        assert run(kept, agents_agent(provider), "Go.", config).final_output == DONE
    assert "other other" in provider.requests[-1].results[-1]
    assert asked == {"s"}


TOOLS = {
    "type": "additional_tools",
    "role": "developer",
    "tools": [{"type": "function", "name": "f", "parameters": {}}],
}


@pytest.mark.parametrize(
    ("said", "config"),
    [
        ("Go.", RunConfig(session_settings=SessionSettings(limit=2))),
        ("Go.", RunConfig(session_settings=SessionSettings(limit=0))),
        ("Go.", RunConfig(reasoning_item_id_policy="omit")),
        ("Go.", RunConfig(session_input_callback=lambda history, new: [*history[-2:], *new])),
        ("Go.", RunConfig(session_input_callback=lambda history, new: [*new, *history])),
        ([TOOLS, {"role": "user", "content": "Go."}], None),
    ],
)
def test_the_sdks_settings_give_what_its_own_session_gives(runtime, said, config):
    async def main(session, agent):
        for given, options in (("First.", None), (said, config), ("Last.", None)):
            alone = {"starting_agent": agent, "session": session, "run_config": options}
            await Runner.run(input=given, **(kept.arguments(agent, options) if session is kept else alone))

    kept, plain, sent = TurnkeepSession(runtime.session("s"), recall_tools=False), SQLiteSession("s"), []
    for session in (kept, plain):
        with FakeProvider(script=in_turn(*[SHELF, Reply("OK")] * 3)) as provider:
            provider._check = lambda request: None  # what the SDK sends of itself need not pass
            asyncio.run(main(session, agents_agent(provider)))
        sent.append([request.messages for request in provider.requests])
    assert sent[0] == sent[1]


def test_a_run_that_is_cancelled_after_one_of_its_tools_ended_keeps_that_result(kept, monkeypatch):
    paid, stored, add_early = [], threading.Event(), Writer.add_early

    def add_and_tell(writer, items, *usage):
        add_early(writer, items, *usage)
        if any(item.get("output") == "paid" for item in items):
            stored.set()

    monkeypatch.setattr(Writer, "add_early", add_and_tell)

    async def cancelled(provider):
        async def pay(who: str) -> str:
            if who == "ada":
                await asyncio.to_thread(stored.wait, 30)
                task.cancel()
                await asyncio.Event().wait()
            paid.append(who)
            return "paid"

        task = asyncio.current_task()
        async with asyncio.timeout(30):
            await Runner.run(input=QUERY, **kept.arguments(agents_agent(provider, tools=[function_tool(pay)])))

    both = Reply(calls=[("pay", {"who": "ada"}), ("pay", {"who": "bob"})])
    with FakeProvider(script=in_turn(both, Reply(DONE))) as provider:
        with pytest.raises(asyncio.CancelledError):
            asyncio.run(cancelled(provider))
        run(kept, agents_agent(provider), [])
    assert paid == ["bob"] and "paid" in provider.requests[-1].results
    assert said_in(kept.session) == [QUERY, {"who": "ada"}, {"who": "bob"}, "paid", DONE]


def run_streamed(kept, agent, said):
    async def main():
        async for _ in Runner.run_streamed(input=said, **kept.arguments(agent)).stream_events():
            pass

    asyncio.run(main())


def test_a_streamed_run_stores_its_first_reply_before_the_tool_runs(kept):
    seen = []

    def pay(who: str) -> str:
        seen.extend(said_in(kept.session))
        return "paid"

    with FakeProvider(script=in_turn(Reply(calls=[("pay", {"who": "ada"})]), Reply(DONE))) as provider:
        run_streamed(kept, agents_agent(provider, tools=[function_tool(pay)]), QUERY)
    assert seen == [QUERY, {"who": "ada"}]
    assert said_in(kept.session) == [*seen, "paid", DONE]


def test_a_streamed_run_whose_first_request_was_too_long_sends_its_query_once(kept):
    for number in range(9):
        turn = [{"role": "user", "content": f"Next {number}."}, {"role": "assistant", "content": "word " * 100}]
        kept.session.append(turn, format="responses")
    with FakeProvider(script=in_turn(Reply(status=400, problem="prompt is too long"), Reply(DONE))) as provider:
        run_streamed(kept, agents_agent(provider), QUERY)
    assert [request.text.count(QUERY) for request in provider.requests] == [1, 1]


@pytest.mark.parametrize("is_written", [False, True])
def test_a_step_whose_write_was_cut_short_in_a_resumed_run_is_stored_once(runtime, is_written):
    class Failing(TurnkeepSession):
        async def add_items(self, items):
            is_that_step = any(item.get("output") == inspect_shelf(2) for item in items)
            if is_written or not is_that_step:
                await super().add_items(items)
            if is_that_step:
                raise OSError("cut short")

    async def wanted(_, arguments, __):
        return arguments["number"] == 1

    async def main(agent):
        arguments = Failing(runtime.session("s")).arguments(agent)
        state = (await Runner.run(input=QUERY, **arguments)).to_state()
        state.approve(*state.get_interruptions())
        with pytest.raises(OSError, match="cut short"):
            await Runner.run(input=state, **arguments)
        arguments = TurnkeepSession(runtime.session("s")).arguments(agent)
        await Runner.run(input=await RunState.from_json(arguments["starting_agent"], state.to_json()), **arguments)

    with FakeProvider(script=in_turn(SHELF, Reply(calls=[("inspect_shelf", {"number": 2})]), Reply(DONE))) as provider:
        asyncio.run(main(agents_agent(provider, tools=[function_tool(inspect_shelf, needs_approval=wanted)])))
    assert said_in(runtime.session("s")) == [
        QUERY,
        {"number": 1},
        inspect_shelf(1),
        {"number": 2},
        inspect_shelf(2),
        DONE,
    ]


def test_what_the_sdk_keeps_of_a_step_that_failed_is_stored_once(kept):
    def pay() -> str:
        raise ValueError("refused")

    search = ResponseFunctionWebSearch(
        id="ws_1", type="web_search_call", status="completed", action={"type": "search", "query": "fees"}
    )
    model = ScriptedModel([[search, function_call("pay", {}, call_id="c")]])
    with pytest.raises(UserError, match="refused"):
        run(
            kept,
            Agent("a", model=model, tools=[function_tool(pay, failure_error_function=None)]),
            QUERY,
            RunConfig(tracing_disabled=True),
        )
    assert [item.get("type") for item in asyncio.run(kept.get_items(9))].count("web_search_call") == 1


def test_a_step_that_an_input_guardrail_blocks_is_not_stored(kept):
    async def main(provider):
        @input_guardrail
        async def refuse(context, agent, said):
            await has_started.wait()
            return GuardrailFunctionOutput(None, tripwire_triggered=True)

        async def pay() -> str:
            has_started.set()
            await asyncio.Event().wait()

        has_started = asyncio.Event()
        agent = agents_agent(provider, tools=[function_tool(pay)], input_guardrails=[refuse])
        await Runner.run(input=QUERY, **kept.arguments(agent))

    script = in_turn(Reply("I will.", [("pay", {})]))
    with FakeProvider(script=script) as provider, pytest.raises(InputGuardrailTripwireTriggered):
        asyncio.run(main(provider))
    assert said_in(kept.session) == [QUERY]


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_forced_tool_choice_ends_after_an_approval(runtime, kept, is_saved):
    async def main(agent):
        state = (await Runner.run(input=QUERY, **kept.arguments(agent))).to_state()
        arguments = TurnkeepSession(runtime.session("s")).arguments(agent)
        if is_saved:
            state = await RunState.from_json(arguments["starting_agent"], state.to_json())
        state.approve(*state.get_interruptions())
        await Runner.run(input=state, **arguments)

    with FakeProvider(script=in_turn(SHELF, Reply(DONE))) as provider:
        agent = agents_agent(provider, tools=[function_tool(inspect_shelf, needs_approval=True)])
        agent.model_settings.tool_choice = "required"
        asyncio.run(main(agent))
    assert [request.body.get("tool_choice") for request in provider.requests] == ["required", None]


def test_the_hosts_own_retry_policy_and_hooks_still_act(kept):
    class Counting(AgentHooks):
        async def on_tool_end(self, context, agent, tool, result):
            ended.append(tool.name)

    ended, retry = [], ModelRetrySettings(max_retries=1, backoff={"initial_delay": 0}, policy=lambda _: True)
    config = RunConfig(model_settings=ModelSettings(retry=retry))
    script = in_turn(Reply(status=401), SHELF, Reply(status=401), Reply(status=401))
    with FakeProvider(script=script) as provider, pytest.raises(Exception, match="try again"):
        run(kept, agents_agent(provider, hooks=Counting()), QUERY, config)
    assert len(provider.requests) == 4 and ended == ["inspect_shelf"]


def test_the_settings_of_a_run_can_be_copied_as_the_sdk_does(kept):
    settings = kept.arguments(Agent("a"))["run_config"].model_settings
    assert copy.deepcopy(settings) == settings


@pytest.mark.parametrize("budget", [4000, 50_000])
def test_a_filtered_run_is_tighter_after_a_refusal_without_figures_and_stays_so(runtime, budget):
    kept = TurnkeepSession(runtime.session("s", token_budget=budget))
    said = [{"role": role, "content": f"{n}: " + "word " * 100} for n in range(30) for role in ("user", "assistant")]
    kept.session.append(said, format="responses")
    config = RunConfig(session_input_callback=lambda history, new: history[2:] + new)
    sizes = []

    def script(request):
        sizes.append(request.tokens)
        if len(sizes) == 1:
            return Reply(status=400, problem="Your input exceeds the context window of this model.")
        return Reply(DONE)

    with FakeProvider(script=script) as provider:
        for _ in range(2):
            assert run(kept, agents_agent(provider), QUERY, config).final_output == DONE
    assert len(sizes) == 3 and max(sizes[1:]) < 0.7 * sizes[0]


def test_a_reply_that_a_redaction_overtook_is_stored_masked(kept):
    def script(request):
        kept.session.redact("hush-4411")
        return Reply("You said hush-4411.")

    with FakeProvider(script=script) as provider:
        run(kept, agents_agent(provider), "The word is hush-4411")
    assert said_in(kept.session) == ["The word is [redacted]", "You said [redacted]."]
