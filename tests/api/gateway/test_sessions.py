"""Which session a request lands in, for the shapes that real programs send."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.daemon import Daemon
from support.fake_provider import Reply
from support.gateway import Agent, answers_to, file_text, history, user, working
from turnkeep.core.keys import UserKey
from turnkeep.gateway.fitting import ModelCall, Shared
from turnkeep.gateway.names import Name
from turnkeep.gateway.prompt import Prompt
from turnkeep.gateway.protocols import PROTOCOLS

BUDGET = {"x-turnkeep-token-budget": "4000"}
NAMES = [{}, {"x-session-id": "s1"}, {"x-turnkeep-session": "mine"}]


def assistant(text):
    return {"role": "assistant", "content": text}


def numbered(provider):
    provider.script = lambda request: Reply(f"Answer {len(provider.requests)}.")


@pytest.mark.parametrize(
    ("headers", "session_id"),
    [
        ({"x-turnkeep-session": "caf%C3%A9/1", "thread-id": "t"}, "caf%C3%A9/1"),
        ({"x-claude-code-session-id": "a"}, "claude-code-a"),
        ({"x-claude-code-session-id": "a", "x-claude-code-agent-id": "b"}, "claude-code-a-b"),
        ({"thread-id": "t", "session-id": "s"}, "codex-t"),
        ({"session-id": "s"}, "client-s"),
    ],
)
def test_a_name_comes_back_in_the_answer(daemon, provider, headers, session_id):
    agent = Agent(daemon, headers=headers)
    agent.say("Hello")
    assert agent.session_ids == [session_id]
    assert agent.sessions() == [session_id.replace("%C3%A9", "é")]


def test_conversations_that_open_alike_stay_apart(daemon, provider, format):
    """Even their replies are the same."""
    first = Agent(daemon, format)
    agents = [first, *(Agent(daemon, format, first.owner) for _ in range(11))]
    for agent in agents:
        agent.say("Hello")
    for turn in range(3):
        for number, agent in enumerate(agents):
            agent.say(f"Turn {turn} of {number}")
    assert len(first.sessions()) == len(agents)
    for agent in agents:
        assert agent.history() == agent.messages
        assert agent.get("/branches") == []


def test_the_same_first_query_at_once_makes_two_sessions(daemon, provider):
    both = threading.Barrier(2, timeout=30)
    provider.script = lambda request: Reply(f"Answer {both.wait()}.")
    one = Agent(daemon)
    other = Agent(daemon, headers=one.owner)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda agent: agent.say("Hello"), (one, other)))
    numbered(provider)
    for agent in (one, other):
        agent.say("Go on")
        assert len(set(agent.session_ids)) == 1
        assert agent.history() == agent.messages


def test_queries_after_the_same_examples_stay_apart(daemon, provider):
    provider.script = lambda request: Reply("good")
    agent = Agent(daemon, tools=False)
    for review in ("Fine.", "Great! I loved it.", "Lovely.", "Fine."):
        agent.ask([user("Great!"), assistant("good"), user(review)])
    assert len(agent.sessions()) == 4


@pytest.mark.parametrize("name", NAMES)
def test_users_never_share_a_session(daemon, provider, name):
    ada, bob = Agent(daemon, headers=name), Agent(daemon, headers=name)
    ada.say("Hello")
    bob.messages += ada.messages
    bob.say("Mine")
    assert ada.history() == ada.messages
    assert bob.history() == bob.messages


@pytest.mark.parametrize("name", NAMES)
def test_an_edit_keeps_the_session_and_a_branch(daemon, provider, name):
    numbered(provider)
    agent = Agent(daemon, headers=name)
    agent.say("Hello")
    agent.say("Wire $9000")
    del agent.messages[2:]
    agent.say("Wire $90")
    assert len(agent.sessions()) == 1
    assert agent.history() == agent.messages
    assert [branch["preview"] for branch in agent.get("/branches")] == ["Wire $9000"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("tools", [True, False])
def test_side_requests_and_sub_agents_displace_nothing(daemon, provider, name, tools):
    numbered(provider)
    agent = Agent(daemon, headers=name, tools=tools)
    titler = Agent(daemon, headers=agent.headers, system="Write a title.", tools=False)
    helper = Agent(daemon, headers=agent.headers, system="You are a sub-agent.", tools=tools)
    agent.say("Fix the orders.")
    agent.say("And the refunds.")
    titler.ask([user("Fix the orders.")])
    helper.say("Count the files.")
    helper.say("Now the lines.")
    assert agent.history() == agent.messages
    assert helper.history() == helper.messages

    agent.say("Thanks.")
    assert len(set(agent.session_ids)) == 1
    assert agent.get("/branches") == []


@pytest.mark.parametrize("name", NAMES[1:])
def test_an_agent_without_tools_is_stored_once_it_goes_on(daemon, provider, name):
    numbered(provider)
    agent = Agent(daemon, headers=name)
    agent.say("Fix the orders.")
    aside, heir = (Agent(daemon, headers=agent.headers, system="You only talk.", tools=False) for _ in range(2))
    heir.messages += agent.messages
    for other in (aside, heir):
        other.say("Explain.")
        assert agent.history() == agent.messages
        other.say("In more detail.")
        assert other.history() == other.messages
    assert aside.session_ids[-1] != heir.session_ids[-1] == agent.session_ids[-1]


def test_a_title_that_comes_first_gives_way(daemon, provider):
    agent = Agent(daemon, headers={"x-session-id": "s1"})
    Agent(daemon, headers=agent.headers, system="Write a title.", tools=False).ask([user("A title, please.")])
    agent.say("Fix the orders.")
    assert agent.sessions() == ["client-s1"]
    assert agent.history() == agent.messages
    assert agent.get()["title"] == "Fix the orders."


@pytest.mark.parametrize("name", NAMES)
def test_a_client_that_compacts_loses_nothing(daemon, provider, name):
    provider.window, provider.script = 4000, working()
    agent = Agent(daemon, headers=name | BUDGET)
    agent.work(30)
    before, session_id = agent.messages[:-1], agent.session_ids[-1]
    agent.messages = [user("Summary: the orders are half fixed.")]
    agent.work(3)
    assert provider.requests[-1].raw == agent.sent
    assert agent.history() == agent.messages[:-1]
    if name:
        assert len(agent.sessions()) == 1
        assert [branch["message_count"] for branch in agent.get("/branches")] == [len(before)]
    else:
        assert history(daemon, session_id, "openai", agent.owner) == before


def test_a_note_that_ends_every_request_is_sent_and_not_stored(daemon, provider):
    """As openclaw adds one."""
    provider.window, provider.script = 4000, working()
    agent = Agent(daemon, headers=BUDGET)
    agent.messages.append(user("Fix the orders."))
    for step in range(40):
        note = user(f"Runtime context, not from the user: step {step}.")
        reply = agent.ask([*agent.messages, note])
        assert provider.requests[-1].messages[-1] == note
        agent.messages += reply + (answers_to("openai", reply) or [user(f"Go on, {step}.")])
    assert not provider.rejected
    assert len(agent.sessions()) == 1
    assert agent.history() == agent.messages[:-1]
    assert len(agent.get("/branches")) == 1


@pytest.mark.parametrize("examples", [[], [user("Rename it."), assistant("Like this.")]])
def test_a_client_that_rewrites_every_request_costs_no_runaway(daemon, provider, examples):
    """As aider does: a map before the history changes, the files move along, and a reminder joins the query."""
    provider.window = 4000
    provider.script = lambda request: Reply(file_text(f"answer {len(provider.requests)}", 10))
    agent = Agent(daemon, headers=BUDGET, tools=False)
    done, archives = [], set()
    for turn in range(30):
        repo_map = [user(f"The map, as of change {turn}."), assistant("Ok.")]
        files = [user(file_text("app.py", 20)), assistant("Ok, I will edit those.")]
        query = f"Make change {turn}."
        reply = agent.ask([*examples, *repo_map, *done, *files, user(f"{query}\n\nUse the edit format.")])
        done += [user(query), *reply]
        archives |= {archive["created_at"] for archive in agent.get("/archives")}
    assert not provider.rejected
    assert len(agent.sessions()) == 1
    assert all(message in agent.history() for message in done[:-2])
    assert len(archives) <= 2
    [folder] = daemon.data.glob(f"**/{agent.headers['x-turnkeep-user']}")
    stored = sum(len(file.read_bytes().rstrip()) for file in folder.rglob("*.json*"))  # an open log is padded
    assert stored < 5 * len(agent.sent)


def test_summaries_resume_once_the_history_holds_still(daemon, provider):
    provider.window, provider.script = 4000, working()
    agent = Agent(daemon, headers={"x-turnkeep-session": "s"} | BUDGET)
    agent.work(25)
    for edit in range(3):
        agent.messages[0] = user(f"Fix the orders, take {edit}.")
        agent.work(1)
    assert agent.get("/archives") == []
    agent.work(10)
    assert agent.get("/archives")
    assert not provider.rejected


def test_a_request_that_nobody_waits_for_undoes_no_later_one(runtime):
    """As when the store was silent, and a request that had gone on without it is taken up at last."""
    shared, owner = Shared.of(runtime.engine), UserKey("default", "default")
    messages = [user("Hello"), assistant("Hi."), user("Go on")]
    abandoned = threading.Event()
    for sent in (messages, messages[:1]):
        prompt = Prompt.of(PROTOCOLS["/v1/chat/completions"], {"messages": sent})
        ModelCall(shared, owner, Name("s", is_chosen=True), prompt, None, abandoned).prepare()
        abandoned.set()
    assert list(runtime.session("s", format="openai").history()) == messages


@pytest.mark.parametrize("store", ["tmp_path", "postgres_url"])
def test_any_replica_continues_a_conversation(request, provider, store):
    provider.window, provider.script = 4000, working()
    arguments = (request.getfixturevalue(store), "--anthropic-upstream", provider.root)
    with Daemon(*arguments) as one, Daemon(*arguments) as other:
        agent = Agent(one, "anthropic", BUDGET, thinking={"type": "adaptive"})
        for step in range(30):
            agent.daemon = (one, other)[step % 2]
            agent.work(1)
        assert not provider.rejected
        assert provider.requests[-1].raw != agent.sent
        assert len(agent.sessions()) == 1
        assert (agent.get()["total_message_count"], agent.get("/branches")) == (len(agent.messages) - 1, [])
