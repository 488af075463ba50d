import asyncio
import threading

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, PIIMiddleware, wrap_model_call
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, convert_to_openai_messages
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.types import Command
from pydantic import BaseModel, Field

from support.fake_provider import FakeProvider, Reply
from support.hosts import DONE, QUERY, Audit, audit_of, in_turn, inspect_shelf, langchain_agent, said_in
from turnkeep import InvalidArgument
from turnkeep.adapters.langchain import TurnkeepMiddleware

THREAD = {"configurable": {"thread_id": "t"}}
SHELF = Reply(calls=[("inspect_shelf", {"number": 1})])


@pytest.fixture
def session(runtime):
    return runtime.session("t", token_budget=3000)


@pytest.mark.parametrize("way", ["checkpointer", "objects", "dicts", "words"])
def test_a_host_that_resends_its_history_stores_nothing_twice(session, way):
    saver, history = InMemorySaver() if way == "checkpointer" else None, []
    with FakeProvider(3000, in_turn(*[SHELF, Reply("OK")] * 8)) as provider:
        for _ in range(8):
            agent = langchain_agent(session, provider, checkpointer=saver)
            said = agent.invoke({"messages": [*history, ("user", "yes")]}, THREAD)["messages"]
            words = [(message.type, message.text) for message in said if message.type != "tool" and message.text]
            history = {"objects": said, "dicts": convert_to_openai_messages(said), "words": words}.get(way, [])
    assert said_in(session) == ["yes", {"number": 1}, inspect_shelf(1), "OK"] * 8


def test_each_thread_is_a_session_of_a_runtime(runtime):
    with FakeProvider(script=in_turn(Reply("OK"), Reply(calls=[("read_history", {})]), Reply("OK"))) as provider:
        agent = langchain_agent(runtime, provider)
        for name in ("ada", "bob"):
            agent.invoke({"messages": [("user", f"I am {name}.")]}, {"configurable": {"thread_id": name}})
        with pytest.raises(InvalidArgument, match="thread_id"):
            agent.invoke({"messages": [("user", "Who am I?")]})
    assert "I am bob." in provider.requests[-1].results[0] and "I am ada." not in provider.requests[-1].text
    assert said_in(runtime.session("ada")) == ["I am ada.", "OK"]


def test_a_reply_that_another_middleware_retries_is_not_kept_nor_is_its_reminder(session):
    @wrap_model_call
    def second_thoughts(request, handler):
        handler(request)
        return handler(request.override(messages=[HumanMessage("NOTES"), *request.messages, HumanMessage("REMINDER")]))

    with FakeProvider(script=in_turn(Reply("Bad."), Reply("Good."))) as provider:
        langchain_agent(session, provider, before=[second_thoughts]).invoke({"messages": [("user", "Go.")]})
    assert [message["content"] for message in provider.requests[1].messages[1:]] == ["NOTES", "Go.", "REMINDER"]
    assert said_in(session) == ["Go.", "Good."]


def test_a_call_that_a_person_edited_is_stored_once_with_its_real_result(session):
    options = {"after": [HumanInTheLoopMiddleware({"inspect_shelf": True})], "checkpointer": InMemorySaver()}
    edit = {"type": "edit", "edited_action": {"name": "inspect_shelf", "args": {"number": 2}}}
    with FakeProvider(script=in_turn(SHELF, Reply(DONE))) as provider:
        langchain_agent(session, provider, **options).invoke({"messages": [("user", QUERY)]}, THREAD)
        langchain_agent(session, provider, **options).invoke(Command(resume={"decisions": [edit]}), THREAD)
    query, _, result, done = said_in(session)
    assert (query, done) == (QUERY, DONE) and inspect_shelf(2) in result


def test_what_another_middleware_redacts_is_neither_sent_nor_stored(session):
    with FakeProvider() as provider:
        agent = langchain_agent(session, provider, after=[PIIMiddleware("email")])
        agent.invoke({"messages": [("user", "Write to ada@example.com")]})
    assert "example.com" not in provider.requests[0].text + str(list(session.history()))


def test_a_run_goes_on_from_its_checkpoint_after_a_failure(session):
    saver = InMemorySaver()
    with FakeProvider(3000, Audit(14, stop=9)) as provider:
        with pytest.raises(Exception, match="try again"):
            langchain_agent(session, provider, checkpointer=saver).invoke({"messages": [("user", QUERY)]}, THREAD)
        langchain_agent(session, provider, checkpointer=saver).invoke(None, THREAD)
    assert said_in(session) == audit_of(14)


def test_a_system_message_and_an_answers_schema_come_out_of_the_budget(runtime):
    class Report(BaseModel):
        total: int = Field(description="The bolts in all. " * 150)

    def script(request):
        return reply if (reply := Audit(12)(request)).calls else Reply(calls=[("Report", {"total": 5})])

    with FakeProvider(4000, script) as provider:
        agent = langchain_agent(runtime.session(token_budget=4000), provider, response_format=ToolStrategy(Report))
        result = agent.invoke({"messages": [("system", "Be brief. " * 300), ("user", QUERY)]})
    assert result["structured_response"].total == 5
    assert all(request.text.count("Be brief.") == 300 for request in provider.requests)


def test_images_and_files_reach_the_model_as_they_would_without_turnkeep(session):
    image = {"type": "image", "base64": "aGk=", "mime_type": "image/png"}
    file = {"type": "file", "base64": "aGk=", "mime_type": "application/pdf", "filename": "a.pdf"}
    message = HumanMessage([{"type": "text", "text": "Look."}, image, file])
    with FakeProvider() as provider:
        langchain_agent(session, provider).invoke({"messages": [message]})
    assert provider.requests[0].messages[-1] == convert_to_openai_messages(message)


def paying(session, provider, pay, *others):
    model = ChatOpenAI(model="gpt-4.1", base_url=provider.url, api_key="none")
    return create_agent(model, [pay], middleware=[TurnkeepMiddleware(session), *others])


PAY_BOTH = Reply(calls=[("pay", {"who": "ada"}), ("pay", {"who": "bob"})])
CALLED = [QUERY, {"who": "ada"}, {"who": "bob"}]
ASKED = {"messages": [("user", QUERY)]}


def test_a_result_is_stored_though_the_run_hits_its_limit_before_the_next_model_call(session):
    with FakeProvider(script=in_turn(SHELF, Reply(DONE))) as provider:
        with pytest.raises(GraphRecursionError):
            langchain_agent(session, provider).invoke(ASKED, {"recursion_limit": 2})
        langchain_agent(session, provider).invoke({"messages": []})
    assert said_in(session) == [QUERY, {"number": 1}, inspect_shelf(1), DONE]


@pytest.fixture
def result_stored(session, monkeypatch):
    stored, append = threading.Event(), session.append

    def watched(messages, **options):
        appended = append(messages, **options)
        if messages[-1]["role"] == "tool":
            stored.set()
        return appended

    monkeypatch.setattr(session, "append", watched)
    return stored


@pytest.mark.parametrize("run", [lambda agent: agent.invoke(ASKED), lambda agent: asyncio.run(agent.ainvoke(ASKED))])
def test_a_result_is_stored_while_an_earlier_call_hangs_and_then_raises(session, result_stored, run):
    def pay(who: str) -> str:
        """Pays."""
        if who == "ada":
            raise RuntimeError("declined" if result_stored.wait(30) else "never stored")
        return "paid"

    with FakeProvider(script=in_turn(PAY_BOTH)) as provider, pytest.raises(RuntimeError, match="declined"):
        run(paying(session, provider, pay))
    assert said_in(session) == [*CALLED, "paid"]


def test_a_result_that_is_redacted_before_the_next_model_call_never_reaches_the_store(session, monkeypatch):
    def pay(who: str) -> str:
        """Pays."""
        return "paid ada@example.com" if who == "ada" else "paid"

    asked, ask = [], session.backend.ask
    monkeypatch.setattr(session.backend, "ask", lambda key, request: asked.append(request) or ask(key, request))
    with FakeProvider(script=in_turn(PAY_BOTH, Reply(DONE))) as provider:
        paying(session, provider, pay, PIIMiddleware("email", apply_to_tool_results=True)).invoke(ASKED)
    assert said_in(session) == [*CALLED, "paid [REDACTED_EMAIL]", "paid", DONE]
    assert "example.com" not in provider.requests[-1].text
    assert "REDACTED_EMAIL" in str(asked) and "example.com" not in str(asked)


def test_a_new_process_adds_the_results_that_a_step_still_lacks(session):
    calls = [{"id": who, "name": "pay", "args": {"who": who}} for who in ("ada", "bob")]
    step = [HumanMessage(QUERY, id="q"), AIMessage("", tool_calls=calls, id="a")]
    ada, bob = (ToolMessage(f"paid {who}", tool_call_id=who) for who in ("ada", "bob"))
    for messages in ([*step, bob], [*step, ada, bob]):
        TurnkeepMiddleware(session).after_agent({"messages": messages}, None)
    assert said_in(session) == [*CALLED, "paid ada", "paid bob"]


def test_a_failed_result_is_still_an_error_for_the_model(session):
    with FakeProvider(script=in_turn(Reply(calls=[("inspect_shelf", {"number": "x"})]), Reply(DONE))) as provider:
        langchain_agent(session, provider, api="anthropic").invoke(ASKED)
    assert provider.requests[-1].messages[-1]["content"][0]["is_error"]
