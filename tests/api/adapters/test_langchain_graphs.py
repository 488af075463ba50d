"""LangChain agents as the nodes of another graph."""

import asyncio
import threading

import pytest
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage, RemoveMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send

from support.fake_provider import FakeProvider, Reply
from support.hosts import in_turn, said_in
from turnkeep import Conflict
from turnkeep.adapters.langchain import TurnkeepMiddleware, TurnkeepState

THREAD = {"configurable": {"thread_id": "chat"}}


def look(name: str) -> str:
    """Looks a name up."""
    return f"found {name}"


def model_of(provider):
    return ChatOpenAI(model="gpt-4.1", base_url=provider.url, api_key="none")


def agent_of(provider, turnkeep, system_prompt=None):
    return create_agent(model_of(provider), [look], middleware=[turnkeep], system_prompt=system_prompt)


def asking(query):
    return {"messages": [("user", query)]}


def contents(request):
    return [message["content"] for message in request.messages if message["content"]]


@pytest.mark.parametrize("state", [MessagesState, TurnkeepState])
@pytest.mark.parametrize("first", [Reply("Sent."), Reply(status=401)], ids=["answered", "unanswered"])
def test_with_whole_history_a_state_that_was_emptied_is_no_restart(runtime, state, first):
    with FakeProvider(script=in_turn(first, Reply("OK"))) as provider:
        agent = agent_of(provider, TurnkeepMiddleware(runtime, whole_history=True))
        graph = StateGraph(state).add_node("agent", agent).add_edge(START, "agent").compile(InMemorySaver())
        if first.status == 200:
            graph.invoke(asking("Wire $9000"), THREAD)
        else:
            with pytest.raises(Exception, match="try again"):
                graph.invoke(asking("Wire $9000"), THREAD)
        gone = [RemoveMessage(message.id) for message in graph.get_state(THREAD).values["messages"]]
        graph.invoke({"messages": [*gone, HumanMessage("Wire $90")]}, THREAD)
    assert contents(provider.requests[-1]) == ["Wire $90"]
    assert said_in(runtime.session("chat")) == ["Wire $90", "OK"]


class InStep:
    """A model for two agents, `a` and `b`. It answers neither until both have asked, so their Steps interleave."""

    def __init__(self, meanwhile=None):
        self._both = threading.Barrier(2, meanwhile, timeout=30)

    def __call__(self, request):
        names = [content for content in contents(request) if content in ("a", "b")]
        if not names:
            return Reply("Joined.")
        self._both.wait()
        if request.messages[-1]["role"] == "tool":
            return Reply(f"{names[0]} is done")
        return Reply(calls=[("look", {"name": names[0]})])


def side_by_side(state, nodes):
    graph = StateGraph(state)
    for name, node in nodes.items():
        graph.add_node(name, node).add_edge(START, name)
    return graph


def said_by(name):
    return [{"name": name}, f"found {name}", f"{name} is done"]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("saver", [None, InMemorySaver])
def test_parallel_agents_see_none_of_each_others_messages_and_a_later_one_sees_all(runtime, saver, is_async):
    runtime.session("chat").append([{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}])
    with FakeProvider(script=InStep()) as provider:
        nodes = {name: agent_of(provider, TurnkeepMiddleware(runtime), name) for name in "ab"}
        builder = side_by_side(MessagesState, nodes).add_node("join", agent_of(provider, TurnkeepMiddleware(runtime)))
        graph = builder.add_edge(["a", "b"], "join").compile(saver and saver())
        if is_async:
            asyncio.run(graph.ainvoke(asking("Go."), THREAD))
        else:
            graph.invoke(asking("Go."), THREAD)
    before = ["Hello.", "Hi.", "Go."]
    assert sorted(map(contents, provider.requests[:4])) == [
        [name, *before, *own] for name in "ab" for own in ([], [f"found {name}"])
    ]
    assert contents(provider.requests[4]) == [*before, "found a", "a is done", "found b", "b is done"]
    assert said_in(runtime.session("chat")) == [*before, *said_by("a"), *said_by("b"), "Joined."]
    assert runtime.session("chat").info().usage.requests == 5


def test_the_workers_of_a_send_each_have_their_own_task_and_all_are_stored(runtime):
    with FakeProvider(script=InStep()) as provider:
        builder = StateGraph(MessagesState).add_node("worker", agent_of(provider, TurnkeepMiddleware(runtime)))
        builder.add_conditional_edges(START, lambda state: [Send("worker", asking(name)) for name in "ab"])
        builder.compile().invoke(asking("Go."), THREAD)
    assert sorted(map(contents, provider.requests)) == [["a"], ["a", "found a"], ["b"], ["b", "found b"]]
    a, b = ["a", *said_by("a")], ["b", *said_by("b")]
    assert said_in(runtime.session("chat")) in (a + b, b + a)
    assert runtime.session("chat").info().usage.requests == 4


def test_an_agent_after_the_workers_of_a_send_gets_each_message_once(runtime):
    with FakeProvider(script=lambda request: Reply(f"{contents(request)[-1]} is done")) as provider:
        agent = agent_of(provider, TurnkeepMiddleware(runtime))
        builder = StateGraph(MessagesState).add_node("worker", agent).add_node("join", agent).add_edge("worker", "join")
        builder.add_conditional_edges(START, lambda state: [Send("worker", asking(name)) for name in "ab"])
        builder.compile().invoke(asking("Go."), THREAD | {"max_concurrency": 1})
    assert contents(provider.requests[-1]) == ["Go.", "a", "a is done", "b", "b is done"]


def test_parallel_nodes_of_ones_own_see_each_others_replies_only_later_and_all_are_stored(runtime):
    turnkeep = TurnkeepMiddleware(runtime)
    with FakeProvider(script=lambda request: Reply(f"{contents(request)[0]} is done")) as provider:
        model = model_of(provider)
        nodes = {name: lambda state, name=name: turnkeep.call_model(model, state, system_prompt=name) for name in "ab"}
        graph = side_by_side(TurnkeepState, nodes).compile(InMemorySaver())
        for query in ("One.", "Two."):
            graph.invoke(asking(query), THREAD | {"max_concurrency": 1})
    first = ["One.", "a is done", "b is done"]
    assert sorted(map(contents, provider.requests[:2])) == [[name, "One."] for name in "ab"]
    assert sorted(map(contents, provider.requests[2:])) == [[name, *first, "Two."] for name in "ab"]
    assert sorted(said_in(runtime.session("chat"))[4:]) == ["a is done", "b is done"]


@pytest.mark.parametrize("first", ["chat", "title"])
def test_a_parallel_node_with_a_prompt_of_its_own_leaves_the_earlier_conversation_in_place(runtime, first):
    before = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}]
    session = runtime.session("chat")
    ids = session.append(before).message_ids
    model, has_asked = InStep(), threading.Event()

    def script(request):
        has_asked.set()
        return model(request)

    def node(name, agent, given):
        def run(state):
            assert name == first or has_asked.wait(30)
            agent.invoke(given or state)

        return run

    with FakeProvider(script=script) as provider:
        chat, title = (agent_of(provider, TurnkeepMiddleware(runtime), name) for name in "ab")
        nodes = {"chat": node("chat", chat, None), "title": node("title", title, asking("Name it."))}
        side_by_side(MessagesState, nodes).compile().invoke({"messages": [*before, ("user", "Go.")]}, THREAD)
    assert sorted(map(contents, provider.requests)) == [
        [name, "Hello.", "Hi.", query, *own]
        for name, query in (("a", "Go."), ("b", "Name it."))
        for own in ([], [f"found {name}"])
    ]
    a, b = ["Go.", *said_by("a")], ["Name it.", *said_by("b")]
    assert said_in(session)[2:] in (a + b, b + a)
    assert session.page().message_ids[:2] == ids


def test_parallel_agents_do_not_bring_back_a_chat_that_is_deleted_meanwhile(runtime):
    with FakeProvider(script=InStep(lambda: runtime.session("chat").delete())) as provider:
        nodes = {name: agent_of(provider, TurnkeepMiddleware(runtime), name) for name in "ab"}
        with pytest.raises(Conflict):
            side_by_side(MessagesState, nodes).compile().invoke(asking("Go."), THREAD)
    assert not list(runtime.sessions())
