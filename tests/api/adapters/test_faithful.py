"""With turnkeep, the provider gets the conversation that it would get without."""

import asyncio
import copy
import json
import random
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from agents import Agent as SdkAgent
from agents import Runner, SQLiteSession, function_tool, set_tracing_disabled
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from openai import OpenAI
from openai.types.chat import ChatCompletionMessage
from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelRequest, ModelResponse, TextPart
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from support import hosts
from support.fake_provider import FakeProvider, Reply
from turnkeep import Conflict, Runtime
from turnkeep.adapters.langchain import TurnkeepMiddleware, TurnkeepState
from turnkeep.adapters.litellm import Recorder
from turnkeep.adapters.openai_agents import TurnkeepSession
from turnkeep.adapters.pydantic_ai import Turnkeep
from turnkeep.gateway.label import Label

THREAD = {"configurable": {"thread_id": "chat"}}


def look(name: str) -> str:
    """Looks a name up."""
    return f"found {name}"


class Chat:
    """A user's list of Turns, and a host to run it. Without a session it is the host alone."""

    def __init__(self, provider, whole=True):
        self.provider, self.whole = provider, whole
        self.turns = []

    def start(self, session):
        """Two adapters, which take turns as writers."""
        self.agents = [self.agent(session) for _ in range(2)]

    def ask(self, writer, query, kept):
        """Asks `query` after the Turns at the positions `kept`."""
        self.turns = [self.turns[at] for at in kept]
        history = [message for turn in self.turns for message in turn]
        self.turns.append(self.run(self.agents[writer], history, query)[len(history) :])


class Loop(Chat):
    def agent(self, session):
        self.client = OpenAI(base_url=self.provider.url, api_key="none")
        return session and Recorder(session, whole_history=self.whole, recall_tools=False)

    def run(self, recorder, history, query):
        messages = [*copy.deepcopy(history), {"role": "user", "content": query}]
        while True:
            request = recorder.request(messages) if recorder else {"messages": messages}
            reply = self.client.chat.completions.create(model="gpt-4.1", **request).choices[0].message
            messages.append(reply.model_dump(exclude_none=True) | {"content": reply.content})
            for call in reply.tool_calls or ():
                output = look(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": output})
            if not reply.tool_calls:
                if recorder:
                    recorder.record(messages)
                return messages


class PydanticAi(Chat):
    def agent(self, session):
        model = OpenAIChatModel("gpt-4.1", provider=OpenAIProvider(base_url=self.provider.url, api_key="none"))
        kept = [Turnkeep(session, whole_history=self.whole, recall_tools=False)] if session else []
        return Agent(model, tools=[look], capabilities=kept)

    def run(self, agent, history, query):
        saved = ModelMessagesTypeAdapter.validate_json(ModelMessagesTypeAdapter.dump_json(history))
        return self.loop.run(agent.run(query, message_history=saved)).all_messages()


class LangChain(Chat):
    def model(self):
        return ChatOpenAI(model="gpt-4.1", base_url=self.provider.url, api_key="none")

    def agent(self, session, **options):
        kept = [TurnkeepMiddleware(session, whole_history=self.whole, recall_tools=False)] if session else []
        return create_agent(self.model(), [look], middleware=kept, **options)

    def run(self, agent, history, query):
        return agent.invoke({"messages": [*history, ("user", query)]})["messages"]


class Checkpointed(LangChain):
    """It goes back by time travel, and takes a Turn out by RemoveMessage. The adapter is told nothing."""

    node = "model"

    def __init__(self, provider, whole):
        super().__init__(provider, whole=False)
        self.saver = InMemorySaver()

    def agent(self, session):
        return super().agent(session, checkpointer=self.saver)

    def ask(self, writer, query, kept):
        agent, size = self.agents[writer], len(kept)
        ids = [message.id for turn in self.turns[: size + 1] for message in turn]
        ids = ids[: len(ids) - len(self.turns[size]) + 1] if size < len(self.turns) else None
        states = agent.get_state_history(THREAD)
        asked = next(
            (s for s in states if s.next == (self.node,) and [m.id for m in s.values["messages"]] == ids), None
        )
        if asked and kept == list(range(size)):
            config = asked.config
            if query != asked.values["messages"][-1].content:
                config = agent.update_state(config, {"messages": [HumanMessage(query, id=ids[-1])]}, START)
            messages = agent.invoke(None, config)["messages"]
        else:
            gone = [RemoveMessage(m.id) for at, turn in enumerate(self.turns) if at not in kept for m in turn]
            messages = agent.invoke({"messages": [*gone, ("user", query)]}, THREAD)["messages"]
        self.turns = [self.turns[at] for at in kept]
        self.turns.append(messages[sum(map(len, self.turns)) :])


class OwnGraph(Checkpointed):
    def agent(self, session):
        model, kept = self.model(), session and TurnkeepMiddleware(session)

        def call(state):
            if kept:
                return kept.call_model(model, state, tools=[look])
            return {"messages": [model.bind_tools([look]).invoke(state["messages"])]}

        graph = StateGraph(TurnkeepState).add_node("model", call).add_node("tools", ToolNode([look]))
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
        return graph.compile(self.saver)


class AgentsSdk(Chat):
    """Its sessions have no edit: the host pops items, and adds again those that stay."""

    def start(self, session):
        set_tracing_disabled(True)
        self.plain = getattr(self, "plain", None) or SQLiteSession("chat")
        self.agents = [TurnkeepSession(session, recall_tools=False) if session else self.plain for _ in range(2)]
        self.sdk_agent = SdkAgent("a", model=hosts.agents_model(self.provider), tools=[function_tool(look)])

    def ask(self, writer, query, kept):
        self.loop.run(self._ask(self.agents[writer], query, kept))

    async def _ask(self, session, query, kept):
        same = next((at for at, turn in enumerate(kept) if at != turn), len(kept))
        for _ in range(sum(map(len, self.turns[same:]))):
            await session.pop_item()
        self.turns = [self.turns[at] for at in kept]
        await session.add_items([item for turn in self.turns[same:] for item in turn])
        plain = {"starting_agent": self.sdk_agent, "session": session}
        result = await Runner.run(
            input=query, **(plain if session is self.plain else session.arguments(self.sdk_agent))
        )
        self.turns.append([{"role": "user", "content": query}, *(item.to_input_item() for item in result.new_items)])


CHATS = [Loop, PydanticAi, LangChain, Checkpointed, OwnGraph, AgentsSdk]


def play(kind, data, moves, *, budget=100_000, whole=True, padding="", after_each=None):
    """The requests that `moves` make, each of which is (writer, query, kept), or None for a restart."""

    def script(request):
        number = len(provider.requests)
        asked = request.messages[-1].get("role") == "user"
        if asked and number % 3:
            return Reply(calls=[("look", {"name": f"name{number}x{at}"}) for at in range(number % 3)])
        return Reply(f"answer{number}x{padding}")

    with FakeProvider(script=script) as provider, asyncio.Runner() as loop:
        chat, runtime, session = kind(provider, whole), None, None
        chat.loop = loop
        try:
            for move in [None, *moves]:
                if move:
                    before = len(provider.requests)
                    chat.ask(*move)
                    if after_each:
                        after_each(session, chat, provider.requests[before:])
                    continue
                if runtime:
                    runtime.close()
                runtime = data and Runtime(data)
                session = runtime and runtime.session("chat", token_budget=budget)
                chat.start(session)
        finally:
            if runtime:
                runtime.close()
    assert not provider.rejected
    return [request.messages for request in provider.requests]


def random_moves(seed, count, words):
    """Send, regenerate, edit, remove and restart, by either of two writers."""
    choose, queries, moves = random.Random(seed), [], []
    for number in range(count):
        kind = choose.choice(["send"] * 4 + ["regenerate", "edit", "remove", "restart"]) if queries else "send"
        kept, query = list(range(len(queries))), words(choose, number)
        if kind == "restart":
            moves.append(None)
            continue
        if kind == "regenerate":
            query = queries[kept.pop()]
        elif kind == "edit":
            kept = kept[: choose.randrange(len(kept))]
        elif kind == "remove":
            kept.remove(choose.choice(kept))
        queries = [*(queries[at] for at in kept), query]
        moves.append((choose.randrange(2), query, kept))
    return moves


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", CHATS)
def test_random_chats_give_the_provider_the_same_requests(kind, seed, data):
    moves = random_moves(seed, 14, lambda choose, number: choose.choice(["yes", "go on", f"query{number}"]))
    assert play(kind, data, moves) == play(kind, None, moves)


@pytest.mark.parametrize("kind", CHATS)
def test_at_a_small_budget_nothing_that_left_shows_anywhere(kind, data, seed=5):
    ever, commits = set(), []

    def words_in(value):
        return set(re.findall(r"(?:query|answer|name)\d+x\d?", str(value)))

    def check(session, chat, requests):
        ever.update(words_in(chat.turns))
        left = ever - words_in(chat.turns)
        commits.append(session.wait().commit_count)
        hits = [hit.snippet for word in left for hit in session.search(word)]
        shown = [[request.messages for request in requests], session.context(), hits, list(session.history())]
        assert not left & words_in(shown)

    moves = random_moves(seed, 20, lambda _, number: f"query{number}x")
    play(kind, data, moves, budget=900, padding=" and so on" * 70, after_each=check)
    assert max(commits)


THREE = [(0, "q1", []), (0, "q2", [0]), (0, "q3", [0, 1])]


@pytest.mark.parametrize("kind", [Loop, PydanticAi, LangChain])
@pytest.mark.parametrize(
    "move",
    [(0, "q3", [0, 1]), (1, "q3", [0, 1]), (0, "other", [0]), (1, "q4", [0, 2])],
    ids=["regenerate", "regenerate elsewhere", "edit", "drop a Turn"],
)
def test_a_list_with_a_reply_needs_no_whole_history(kind, move, data):
    assert play(kind, data, [*THREE, move], whole=False) == play(kind, None, [*THREE, move])


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize("in_place", [False, True])
def test_a_changed_first_query_is_what_the_model_gets(runtime, in_place):
    recorder, messages = Recorder(runtime.session("s")), [user("q1"), reply("a1"), user("q2"), reply("a2"), user("q3")]
    recorder.request(messages)
    messages = messages if in_place else copy.deepcopy(messages)
    messages[0]["content"] = "changed"
    assert recorder.request(messages)["messages"] == messages


@pytest.mark.parametrize("kind", [Loop, PydanticAi, LangChain])
def test_an_old_message_that_a_tool_changes_in_place_is_what_the_model_gets(runtime, kind):
    def forget(name: str) -> str:
        """Changes the first query."""
        if kind is Loop:
            history[0]["content"] = "changed"
        else:
            (history[0] if kind is LangChain else history[0].parts[0]).content = "changed"
        return "done"

    turn = {
        Loop: lambda n: [user(f"q{n}"), reply("a")],
        LangChain: lambda n: [HumanMessage(f"q{n}", id=f"q{n}"), AIMessage("a", id=f"a{n}")],
        PydanticAi: lambda n: [ModelRequest.user_text_prompt(f"q{n}"), ModelResponse([TextPart("a")])],
    }[kind]
    history, session = [message for n in range(150) for message in turn(n)], runtime.session("s", token_budget=100_000)
    with FakeProvider(script=hosts.in_turn(Reply(calls=[("forget", {"name": "x"})]), Reply("OK"))) as provider:
        if kind is LangChain:
            agent = create_agent(LangChain(provider).model(), [forget], middleware=[TurnkeepMiddleware(session)])
            agent.invoke({"messages": [*history, ("user", "Go.")]})
        elif kind is PydanticAi:
            agent = Agent(PydanticAi(provider).agent(None).model, tools=[forget], capabilities=[Turnkeep(session)])
            asyncio.run(agent.run("Go.", message_history=history))
        else:
            recorder, client = Recorder(session), OpenAI(base_url=provider.url, api_key="none")
            history.append(user("Go."))
            history.append(recorder.complete(client.chat.completions.create, history, model="m").choices[0].message)
            history.append({"role": "tool", "tool_call_id": history[-1].tool_calls[0].id, "content": forget("x")})
            recorder.complete(client.chat.completions.create, history, model="m")
    assert [request.messages[0]["content"] for request in provider.requests] == ["q0", "changed"]


def test_a_call_that_is_changed_inside_the_clients_own_object_is_sent_as_changed(runtime):
    call = {"id": "c", "type": "function", "function": {"name": "wire", "arguments": '{"sum": 9000}'}}
    recorder, messages = (
        Recorder(runtime.session("s")),
        [user("Go."), ChatCompletionMessage(**reply(None), tool_calls=[call])],
    )
    recorder.record(messages)
    messages[1].tool_calls[0].function.arguments = '{"sum": 90}'
    messages.append({"role": "tool", "tool_call_id": "c", "content": "sent"})
    assert recorder.request(messages)["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"sum": 90}'


@pytest.mark.parametrize("both_record", [False, True])
def test_two_recorders_that_take_turns_on_one_list_store_each_message_once(runtime, both_record):
    recorders, messages = [Recorder(runtime.session("s")) for _ in range(2)], []
    for turn, words in enumerate(["hello", "refund $50", "thanks"]):
        for message in (user(words), reply("OK")):
            messages.append(message)
            for recorder in recorders if both_record else [recorders[turn % 2]]:
                recorder.record(messages)
    assert list(runtime.session("s").history()) == messages
    assert not runtime.session("s").branches()


def test_the_same_turn_three_times_is_three_turns_if_the_host_says_so(runtime):
    recorder, turn = Recorder(runtime.session("s")), [user("yes"), reply("OK")]
    for _ in range(3):
        recorder.record(turn, new=True)
    assert list(recorder.session.history()) == turn * 3


def test_a_whole_history_leaves_the_sessions_own_system_message(runtime):
    session, rule = runtime.session("s"), {"role": "system", "content": "Be brief."}
    session.append(rule)
    for words in ("Wire $9000", "Wire $90"):
        assert Recorder(session, whole_history=True).request([user(words)])["messages"] == [rule, user(words)]


@pytest.mark.parametrize("whole", [None, False])
@pytest.mark.parametrize("protocol", ["vercel", "ag-ui"])
def test_a_lone_query_from_a_front_end_is_an_edit_unless_the_host_says_otherwise(runtime, protocol, whole):
    async def send(agent, text):
        if protocol == "vercel":
            from pydantic_ai.ui.vercel_ai import VercelAIAdapter as Adapter

            message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": text}]}
            body = {"trigger": "submit-message", "id": "chat", "messages": [message]}
        else:
            from pydantic_ai.ui.ag_ui import AGUIAdapter as Adapter

            body = {"threadId": "chat", "runId": text, "messages": [{"id": "m", "role": "user", "content": text}]}
            body |= {"state": {}, "tools": [], "context": [], "forwardedProps": {}}
        async for _ in Adapter(agent, Adapter.build_run_input(json.dumps(body).encode())).run_stream():
            pass

    with FakeProvider() as provider:
        for text in ("Wire $9000", "Wire $90"):
            asyncio.run(send(PydanticAi(provider, whole).agent(runtime), text))
    kept = [] if whole is None else ["Wire $9000", "Understood."]
    assert [message["content"] for message in provider.requests[-1].messages] == [*kept, "Wire $90"]
    assert hosts.said_in(runtime.session("chat")) == [*kept, "Wire $90", "Understood."]


def test_a_state_that_began_after_a_restart_removes_only_its_own_messages(runtime):
    with FakeProvider() as provider:
        for query in ("before", "after"):
            chat = Checkpointed(provider, False)
            chat.start(runtime)
            chat.ask(0, query, [])
        chat.ask(1, "instead", [])
    assert hosts.said_in(runtime.session("chat")) == ["before", "Understood.", "instead", "Understood."]


def as_a_node(provider, session, state):
    agent = LangChain(provider, False).agent(session)
    return StateGraph(state).add_node("agent", agent).add_edge(START, "agent").compile(InMemorySaver())


EDITS = {
    "first turn": lambda held: [RemoveMessage(message.id) for message in held[:2]],
    "tool step": lambda held: [RemoveMessage(message.id) for message in held[3:5]],
    "all but the first": lambda held: [HumanMessage("New.", id=held[0].id), *(RemoveMessage(m.id) for m in held[1:])],
    "all": lambda held: [RemoveMessage(message.id) for message in held],
}


@pytest.mark.parametrize(
    ("state", "edit"), [(TurnkeepState, "all"), *((MessagesState, edit) for edit in EDITS if edit != "all")]
)
def test_an_agent_that_is_a_node_follows_the_state_of_its_graph(runtime, state, edit):
    sent = []
    for session in (runtime, None):
        script = hosts.in_turn(Reply("One."), Reply(calls=[("look", {"name": "x"})]), Reply("Two."), Reply("Three."))
        with FakeProvider(script=script) as provider:
            graph = as_a_node(provider, session, state)
            for query in ("First.", "Second."):
                held = graph.invoke({"messages": [("user", query)]}, THREAD)["messages"]
            graph.invoke({"messages": [*EDITS[edit](held), ("user", "Third.")]}, THREAD)
        sent.append(provider.requests[-1].messages)
    assert sent[0] == sent[1]


def test_an_agent_that_is_a_node_removes_nothing_after_a_restart(runtime):
    with FakeProvider() as provider:
        for query in ("before", "after"):
            graph = as_a_node(provider, runtime, MessagesState)
            graph.invoke({"messages": [("user", query)]}, THREAD)
        graph.invoke({"messages": [("user", "later")]}, THREAD)
    assert hosts.said_in(runtime.session("chat"))[::2] == ["before", "after", "later"]


@pytest.mark.parametrize("kind", [Checkpointed, OwnGraph])
@pytest.mark.parametrize("then", ["edit", "remove", "restart"])
def test_a_first_query_whose_call_failed_leaves_when_the_host_takes_it_out(runtime, kind, then):
    with FakeProvider(script=hosts.in_turn(Reply(status=401), Reply("OK"))) as provider:
        graph = kind(provider, False).agent(runtime)
        with pytest.raises(Exception, match="try again"):
            graph.invoke({"messages": [HumanMessage("Wire $9000", id="first")]}, THREAD)
        messages = [HumanMessage("Wire $90", id="first" if then == "edit" else "second")]
        if then == "remove":
            messages.insert(0, RemoveMessage("first"))
        if then == "restart":
            graph = kind(provider, False).agent(runtime)
        graph.invoke({"messages": messages}, THREAD)
    assert provider.requests[-1].messages == [user("Wire $9000")] * (then == "restart") + [user("Wire $90")]


def test_a_message_that_an_outer_middleware_makes_anew_keeps_its_place(runtime):
    @wrap_model_call
    def masking(request, handler):
        masked = [HumanMessage("Pay ***") if "4111" in message.text else message for message in request.messages]
        return handler(request.override(messages=masked))

    script = hosts.in_turn(Reply("Hi."), Reply(calls=[("look", {"name": "x"})]), Reply("Paid."), Reply("Bye."))
    with FakeProvider(script=script) as provider:
        middleware = [masking, TurnkeepMiddleware(runtime)]
        agent = create_agent(LangChain(provider).model(), [look], middleware=middleware, checkpointer=InMemorySaver())
        for query in ("Hello.", "Pay 4111", "Thanks."):
            agent.invoke({"messages": [("user", query)]}, THREAD)
    said = ["Hello.", "Hi.", "Pay ***", None, "found x", "Paid.", "Thanks."]
    assert [message["content"] for message in provider.requests[-1].messages] == said
    assert not runtime.session("chat").branches()


def test_a_call_that_is_edited_at_an_interrupt_is_sent_as_edited(runtime):
    sent = []
    for session in (runtime, None):
        with FakeProvider(script=hosts.in_turn(Reply(calls=[("look", {"name": "old"})]), Reply("OK"))) as provider:
            graph = OwnGraph(provider, False).agent(session)
            asked = graph.invoke({"messages": [("user", "Go.")]}, THREAD, interrupt_before=["tools"])["messages"][-1]
            calls = [asked.tool_calls[0] | {"args": {"name": "new"}}]
            graph.update_state(THREAD, {"messages": [AIMessage("", tool_calls=calls, id=asked.id)]})
            graph.invoke(None, THREAD)
        sent.append(provider.requests[-1].messages)
    assert sent[0] == sent[1] and "old" not in str(sent[0])


ADAPTERS = [hosts.openai_agents, hosts.langchain, hosts.pydantic_ai, hosts.litellm_loop]


@pytest.mark.parametrize("host", ADAPTERS)
@pytest.mark.parametrize("meanwhile", ["deleted", "rewound"])
def test_a_late_reply_is_a_conflict_and_stores_nothing(host, meanwhile, runtime):
    def script(request):
        other = runtime.session("chat")
        if meanwhile == "deleted":
            other.delete()
        else:
            other.rewind(None)
            other.append(user("Another question."))
        return Reply("Too late.")

    with FakeProvider(script=script) as provider, pytest.raises(Conflict):
        host(runtime.session("chat"), provider, "A question.")
    stored = [hosts.said_in(runtime.session(entry.session_id)) for entry in runtime.sessions()]
    assert stored == {"deleted": [], "rewound": [["Another question."]]}[meanwhile]


@pytest.mark.parametrize("host", ADAPTERS)
def test_a_pin_that_is_added_during_a_run_is_no_conflict(host, runtime):
    def script(request):
        runtime.session("chat").append({"role": "system", "content": "TODO: count"}, pinned="todo")
        return hosts.Audit(2)(request)

    with FakeProvider(script=script) as provider:
        host(runtime.session("chat"), provider, hosts.QUERY)
    assert hosts.said_in(runtime.session("chat")) == hosts.audit_of(2)
    assert provider.requests[-1].text.count("TODO") == 1


def say(host, runtime, provider, name, words):
    """Runs a host on the conversation "chat", for a caller of this name."""
    caller = SimpleNamespace(name=name)
    if host == "langchain":
        kept = TurnkeepMiddleware(runtime, user=(lambda run: run.context.name) if name else None)
        agent = create_agent(LangChain(provider).model(), middleware=[kept])
        agent.invoke({"messages": [("user", words)]}, THREAD, context=caller)
    else:
        kept = Turnkeep(runtime, user=(lambda ctx: ctx.deps.name) if name else None)
        agent = Agent(PydanticAi(provider).agent(None).model, capabilities=[kept])
        asyncio.run(agent.run(words, conversation_id="chat", deps=caller))
    return [message["content"] for message in provider.requests[-1].messages if message["role"] == "user"]


@pytest.mark.parametrize("host", ["langchain", "pydantic_ai"])
def test_the_user_comes_from_the_run(host, runtime):
    with FakeProvider() as provider:
        assert say(host, runtime, provider, "ada", "I am Ada.") == ["I am Ada."]
        assert say(host, runtime, provider, "bob", "I am Bob.") == ["I am Bob."]
    erased = runtime.erase_user("ada")
    assert (erased.sessions, erased.messages) == (1, 2) and not runtime.sessions()


@pytest.mark.parametrize("host", ["langchain", "pydantic_ai"])
@pytest.mark.parametrize("is_cut_short", [False, True])
def test_a_session_from_before_there_were_users_goes_to_one_of_them(host, is_cut_short, runtime, data, monkeypatch):
    with FakeProvider() as provider:
        say(host, runtime, provider, None, "First.")
        if is_cut_short:
            with monkeypatch.context() as patch:
                patch.setattr("turnkeep.core.operations.move.delete", lambda *_: None)
                runtime.session("chat").move("ada")
        for words in ("Second.", "Third."):
            assert say(host, runtime, provider, "ada", words)[0] == "First."
        assert say(host, runtime, provider, "bob", "Mine.") == ["Mine."]
    assert runtime.erase_user("ada").messages == 6
    assert not runtime.sessions()
    assert not [path for path in Path(data).rglob("*") if path.is_file() and b"First." in path.read_bytes()]


def test_a_user_does_not_get_a_session_of_the_gateways_by_its_id(runtime):
    runtime.session("chat", metadata=Label().written_into({})).append(user("Through the gateway."))
    with FakeProvider() as provider:
        assert say("langchain", runtime, provider, "ada", "Mine.") == ["Mine."]
    assert list(runtime.session("chat").history()) == [user("Through the gateway.")]


def test_a_user_who_has_a_session_of_that_id_leaves_the_default_users_alone(runtime):
    runtime.session("chat").append(user("Nobody's."))
    runtime.session("chat", user="ada").append([user("Mine."), reply("OK")])
    with FakeProvider() as provider:
        assert say("langchain", runtime, provider, "ada", "More.") == ["Mine.", "More."]
    assert list(runtime.session("chat").history()) == [user("Nobody's.")]


@pytest.mark.parametrize("host", ["langchain", "pydantic_ai"])
def test_a_sub_agent_that_is_given_the_runtime_has_a_session_of_its_own(host, runtime):
    def look(name: str) -> str:
        """Asks a sub-agent."""
        if host == "langchain":
            return LangChain(provider, False).agent(runtime).invoke({"messages": [("user", name)]})["messages"][-1].text
        return asyncio.run(PydanticAi(provider, False).agent(runtime).run(name)).output

    script = hosts.in_turn(Reply(calls=[("look", {"name": "The task."})]), Reply("Inner."), Reply("Outer."))
    with FakeProvider(script=script) as provider:
        if host == "langchain":
            agent = create_agent(LangChain(provider).model(), [look], middleware=[TurnkeepMiddleware(runtime)])
            agent.invoke({"messages": [("user", "Go.")]}, THREAD)
        else:
            agent = Agent(PydanticAi(provider).agent(None).model, tools=[look], capabilities=[Turnkeep(runtime)])
            asyncio.run(agent.run("Go.", conversation_id="chat"))
    assert provider.requests[1].messages == [user("The task.")]
    stored = {entry.session_id: hosts.said_in(runtime.session(entry.session_id)) for entry in runtime.sessions()}
    assert stored.pop("chat") == ["Go.", {"name": "The task."}, "Inner.", "Outer."]
    assert list(stored.values()) == [["The task.", "Inner."]]


@pytest.mark.parametrize("given", ["id", "messages"])
def test_a_sub_agent_that_has_its_callers_conversation_id_has_a_session_of_its_own(runtime, given):
    async def delegate(ctx: RunContext) -> str:
        options = {"conversation_id": ctx.conversation_id} if given == "id" else {"message_history": ctx.messages[:-1]}
        return (await Agent(model, capabilities=[Turnkeep(runtime)]).run("The task.", **options)).output

    inner = [Reply(calls=[("read_history", {})]), Reply("Inner.")]
    with FakeProvider(script=hosts.in_turn(Reply(calls=[("delegate", {})]), *inner, Reply("Outer."))) as provider:
        model = PydanticAi(provider).agent(None).model
        asyncio.run(Agent(model, tools=[delegate], capabilities=[Turnkeep(runtime)]).run("Go.", conversation_id="chat"))
    assert provider.requests[1].messages == [user("Go.")] * (given == "messages") + [user("The task.")]
    assert "The task." in provider.requests[2].results[0]
    assert hosts.said_in(runtime.session("chat")) == ["Go.", {}, "Inner.", "Outer."]
    assert not runtime.session("chat").branches()
