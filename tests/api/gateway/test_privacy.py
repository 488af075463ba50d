"""What the gateway keeps from the provider: redacted text, other conversations, and the daemon's key."""

import json

import anthropic
import openai
import pytest

from support import provider_rules
from support.daemon import result, session_path
from support.fake_provider import THOUGHT, Reply, plausible
from support.gateway import PROVIDER_KEY, Agent, answers_to, file_text, gateway, user, working
from turnkeep.gateway.prompt import Prompt
from turnkeep.gateway.protocols import PROTOCOLS
from turnkeep.gateway.twins import with_own_reasoning

CARD = "4111222233334444"
THINKING = {
    "openai": {},
    "responses": {"reasoning": {"effort": "low"}},
    "anthropic": {"thinking": {"type": "enabled", "budget_tokens": 1024}},
}


def redact(agent, text):
    path = session_path(agent.session_ids[0]) + "/redact"
    result(agent.daemon.http.post(path, json={"text": text}, headers=agent.owner))


@pytest.mark.parametrize("headers", [{}, {"x-turnkeep-session": "named"}])
def test_the_model_does_not_get_a_redacted_text_again(daemon, provider, format, headers):
    provider.script = working(2)
    agent = Agent(daemon, format, headers, **THINKING[format])
    agent.messages.append(user(f"My card is {CARD}."))
    agent.work(4)
    assert provider.requests[-1].raw == agent.sent

    redact(agent, CARD)
    agent.work(4)
    for request in provider.requests[4:]:
        assert CARD not in request.text
        assert "My card is [redacted]." in request.text and "src/file_1.py line 7" in request.text
    assert not provider.rejected
    assert (len(agent.sessions()), agent.get("/branches")) == (1, [])


def test_the_title_keeps_no_part_of_a_redacted_text(daemon, provider):
    provider.script = lambda request: Reply("Noted.")
    agent = Agent(daemon, headers={"x-turnkeep-session": "named"})
    opening = "Hello, I tried to pay for my order twice today, and both times my card"
    agent.say(f"{opening} 4111 2222 3333 4444 was declined.")
    assert agent.get("")["title"] == f"{opening} 4111 2222"

    redact(agent, "4111 2222 3333 4444")
    assert agent.get("")["title"] == opening

    result(daemon.http.patch(session_path("named") + "/config", json={"title": None}, headers=agent.owner))
    agent.headers = agent.headers | {"x-turnkeep-token-budget": "5000"}  # a new setting has it make a title again
    agent.say("Why?")
    assert agent.get("")["title"] == opening


def test_nor_in_a_side_request_that_brings_the_history_along(daemon, provider, format):
    agent = Agent(daemon, format, {"x-session-id": "one"}, **THINKING[format])
    provider.script = lambda request: Reply("Noted.")
    agent.say(f"My card is {CARD}.")
    agent.say("Thanks.")
    redact(agent, CARD)

    side = Agent(daemon, format, agent.headers, system="Write a title.", tools=False, **THINKING[format])
    side.ask([*agent.messages, user("What is the title?")])
    assert "My card is [redacted]." in provider.requests[-1].text and CARD not in provider.requests[-1].text
    assert CARD not in str(side.history()) and not provider.rejected

    side.ask([user("Give a title for a chat about cards.")])
    assert provider.requests[-1].raw == side.sent


def test_nor_beside_a_message_that_turnkeep_cannot_read(daemon, provider, format):
    agent = Agent(daemon, format, {"x-turnkeep-session": "named"})
    agent.say(f"My card is {CARD}.")
    redact(agent, CARD)
    response = agent.post([*agent.messages, {"role": "narrator", "content": "Later."}, user("Go on.")])
    assert response.status_code == 400 and len(provider.requests) == 1 and not provider.rejected


@pytest.mark.parametrize("with_steps", [True, False])
def test_conversations_that_trade_sessions_get_nothing_of_each_other(daemon, provider, format, with_steps):
    first = Agent(daemon, format, **THINKING[format])
    second = Agent(daemon, format, first.headers, **THINKING[format])
    for agent, name in ((first, "heron"), (second, "egret")):
        provider.script = lambda request, name=name: Reply("", [("read", {"path": name})])
        agent.messages.append(user("Check my account."))
        call = agent.ask()
        step = call + answers_to(format, call)
        provider.script = lambda request: Reply("Done.")
        answer = agent.ask(agent.messages + step)
        agent.messages += step + answer if with_steps else [{"role": "assistant", "content": "Done."}]

    for agent, other in ((second, "heron"), (first, "egret")):
        provider.forget()
        agent.headers = agent.headers | {"x-turnkeep-token-budget": "3000"}
        agent.say(file_text("long", 300))
        agent.say("And now?")
        assert provider.requests[-1].raw != agent.sent
        assert not [request for request in provider.requests if other in request.text]


@pytest.mark.parametrize("format", ["responses", "anthropic"])
def test_nor_of_each_others_reasoning(daemon, provider, format):
    provider.script = lambda request: Reply("Done.")
    first = Agent(daemon, format, **THINKING[format])
    second = Agent(daemon, format, first.headers, **THINKING[format])
    first.say(f"Check {CARD}.")
    second.say(f"Check {CARD}.")
    for agent in (first, second):
        redact(agent, CARD)  # so that its requests are fitted, with nothing left out
    second.messages = [first.messages[0], {"role": "assistant", "content": "Done."}]

    first.say("Go on.")
    first.say("And on.")
    assert has_reasoning(provider.requests[-1].messages)

    second.messages += [user("Go on."), second.messages[1], user("And on."), second.messages[1]]
    second.say("Mine.")
    assert second.session_ids[-1] == first.session_ids[-1]
    assert provider.requests[-1].raw != second.sent and not has_reasoning(provider.requests[-1].messages)
    assert not provider.rejected


def thinking(seal):
    return {"type": "thinking", "thinking": "", "signature": seal}


DONE = {"role": "assistant", "content": [{"type": "text", "text": "Done."}]}


@pytest.mark.parametrize(
    ("path", "reply"),
    [
        ("/v1/messages", lambda seal: [{"role": "assistant", "content": [thinking(seal), *DONE["content"]]}]),
        ("/v1/messages", lambda seal: [{"role": "assistant", "content": [thinking(seal)]}]),
        ("/v1/chat/completions", lambda seal: [DONE | {"thinking_blocks": [thinking(seal)]}]),
        ("/v1/responses", lambda seal: [{"type": "reasoning", "summary": [], "encrypted_content": seal}, DONE]),
    ],
)
def test_reasoning_that_shows_no_words_and_has_no_id_is_told_apart_by_what_is_sealed(path, reply):
    protocol = PROTOCOLS[path]
    own = [user("Go on."), *reply("egret"), user("And on.")]
    prompt = Prompt.of(protocol, {protocol.messages_field: own})
    kept = with_own_reasoning([user("Check."), *reply("heron"), *own], prompt)
    assert kept[-len(own) :] == own and "heron" not in str(kept) and all(kept)


def has_reasoning(messages):
    return "'type': 'thinking'" in str(messages) or "'type': 'reasoning'" in str(messages)


def test_a_user_never_continues_the_default_users_session(daemon):
    nobody = Agent(daemon, headers={"x-turnkeep-user": "default", "x-turnkeep-session": "alike"})
    nobody.say("The heron is mine.")
    somebody = Agent(daemon, headers={"x-turnkeep-session": "alike"})
    somebody.say("Hello")
    assert (nobody.history(), somebody.history()) == (nobody.messages, somebody.messages)


def test_a_program_that_can_only_set_its_api_key_uses_a_daemon_with_keys(tmp_path):
    keys = tmp_path / "keys.json"
    keys.write_text(json.dumps({"keys": [{"key": "adas:own", "user": "ada"}]}))
    with gateway(tmp_path / "data", "--keys-file", str(keys), "--log-level", "debug") as (daemon, provider):
        provider.script = plausible

        def chat(key):
            with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key=key) as client:
                client.chat.completions.create(model="m", messages=[user("Hello")])
            return provider.requests[-1].headers.get("authorization")

        assert chat(f"turnkeep:adas%3Aown:{PROVIDER_KEY}") == f"Bearer {PROVIDER_KEY}"
        assert chat("turnkeep:adas%3Aown:id:secret") == "Bearer id:secret"
        assert chat("turnkeep:adas%3Aown") is None
        with anthropic.Anthropic(base_url=daemon.url, api_key=f"turnkeep:adas%3Aown:{PROVIDER_KEY}") as client:
            client.messages.create(model="m", max_tokens=50, messages=[user("Hello")])
        assert PROVIDER_KEY in str(provider.requests[-1].headers)
        plain = {"x-api-key": f"turnkeep:adas%3Aown:{PROVIDER_KEY}"}
        daemon.http.post("/v1/messages", json=Agent(daemon, "anthropic").body([user("Hello")]), headers=plain)
        assert provider.requests[-1].headers["x-api-key"] == PROVIDER_KEY

        for key in (f"turnkeep:wrong:{PROVIDER_KEY}", f"turnkeep::{PROVIDER_KEY}", PROVIDER_KEY):
            with pytest.raises(openai.AuthenticationError):
                chat(key)
        assert len(provider.requests) == 5 and "adas" not in str([request.headers for request in provider.requests])
        assert len(result(daemon.http.get("/api/v1/sessions", headers={"x-api-key": "adas:own"}))) == 5


def test_a_daemon_without_keys_keeps_its_part_of_a_joined_key_too(daemon, provider):
    Agent(daemon, headers={"authorization": f"Bearer turnkeep:unneeded:{PROVIDER_KEY}"}).say("Hello")
    assert provider.requests[-1].headers["authorization"] == f"Bearer {PROVIDER_KEY}"


def test_nor_when_an_unnamed_conversation_starts_again(daemon, provider, format):
    provider.script = lambda request: Reply("Noted.")
    agent = Agent(daemon, format)
    agent.say(f"My card is {CARD}.")
    agent.say("Thanks.")
    redact(agent, CARD)

    provider.script = lambda request: Reply("I have it.")
    again = Agent(daemon, format, agent.headers)
    for words in (f"My card is {CARD}.", "Pay with it.", "Goodbye."):
        again.say(words)
        assert "My card is [redacted]." in provider.requests[-1].text and CARD not in provider.requests[-1].text
    assert len(set(again.session_ids)) == 1 and len(again.history()) == 6
    assert CARD not in str(again.history()) and not provider.rejected


NAMES = [{}, {"x-claude-code-session-id": "one"}]


def with_a_redacted_card(daemon, provider, format, headers):
    provider.script = lambda request: Reply("Noted.")
    agent = Agent(daemon, format, headers, **THINKING[format])
    for words in ("Hello.", f"My card is {CARD}.", "Thanks."):
        agent.say(words)
    redact(agent, CARD)
    return agent


def passed_on(agent, provider, path, body):
    """What the provider gets."""
    agent.sent = json.dumps(body, indent=1).encode()
    agent.daemon.http.post(path, content=agent.sent, headers=agent.headers)
    return provider.others[-1][2]


@pytest.mark.parametrize("headers", NAMES)
@pytest.mark.parametrize(
    ("format", "path"),
    [
        ("anthropic", "/v1/messages/count_tokens"),
        ("responses", "/v1/responses/input_tokens"),
        ("responses", "/v1/responses/compact"),
    ],
)
def test_nor_in_a_request_that_is_only_passed_on(daemon, provider, format, path, headers):
    agent = with_a_redacted_card(daemon, provider, format, headers)
    before = agent.history()

    got = passed_on(agent, provider, path, agent.body()).decode()
    assert "My card is [redacted]." in got and CARD not in got and got.count("Noted.") == 3
    assert [number for number in (1, 2, 3) if f"{THOUGHT} {number}" in got] == [1]
    assert (len(agent.sessions()), agent.history()) == (1, before)

    assert passed_on(agent, provider, path, agent.body(agent.messages[:1])) == agent.sent
    assert (
        passed_on(Agent(daemon, format, headers), provider, path, agent.body())
        == json.dumps(agent.body(), indent=1).encode()
    )


def test_nor_in_a_batch_or_in_what_the_provider_is_to_keep(daemon, provider):
    agent = with_a_redacted_card(daemon, provider, "responses", {"x-turnkeep-session": "named"})
    card = user(f"My card is {CARD}.")
    for path, body in (
        ("/v1/messages/batches", {"requests": [{"custom_id": "a", "params": {"messages": [card]}}]}),
        ("/v1/conversations", {"items": [card]}),
    ):
        assert json.loads(passed_on(agent, provider, path, body)) == json.loads(
            json.dumps(body).replace(CARD, "[redacted]")
        )
    for given in ([card], card["content"]):
        body = agent.body(given) | {"previous_response_id": "resp_1"}
        daemon.http.post("/v1/responses", json=body, headers=agent.headers).raise_for_status()
        assert provider.requests[-1].messages == [user("My card is [redacted].")]


def test_nor_in_an_unnamed_request_that_turnkeep_cannot_read(daemon, provider, format, monkeypatch):
    agent = with_a_redacted_card(daemon, provider, format, {})
    monkeypatch.setattr(provider_rules, "check", lambda *_: None)  # a provider that knows more roles
    strange = {"role": "narrator", "content": "Later."}
    assert agent.post([*agent.messages, strange, user("Go on.")]).status_code == 200
    got = provider.requests[-1]
    assert "My card is [redacted]." in got.text and CARD not in got.text and strange in got.messages


def test_nor_when_the_client_forks_the_conversation(daemon, provider, format):
    agent = with_a_redacted_card(daemon, provider, format, {"x-claude-code-session-id": "one"})
    before = agent.history()
    fork = Agent(daemon, format, agent.headers | {"x-claude-code-session-id": "two"}, **THINKING[format])
    fork.messages = agent.messages.copy()
    if format == "anthropic":
        assert CARD.encode() not in passed_on(fork, provider, "/v1/messages/count_tokens", fork.body())
    for words in ("Pay with it.", "Goodbye."):
        fork.say(words)
        assert "My card is [redacted]." in provider.requests[-1].text and CARD not in provider.requests[-1].text
    assert fork.session_ids == ["claude-code-two"] * 2 and not provider.rejected
    assert CARD not in str(fork.history()) and str(fork.history()).count("Noted.") == 5
    assert (agent.history(), fork.get("/branches")) == (before, [])


def test_nor_while_the_store_is_down(tmp_path):
    with gateway(tmp_path / "data") as (daemon, provider):
        ada = {"x-turnkeep-user": "ada"}
        agents = [with_a_redacted_card(daemon, provider, "anthropic", ada | name) for name in NAMES]
        for agent in agents:
            agent.say("Go on.")
        [folder] = daemon.data.glob("**/ada")
        folder.rename(tmp_path / "aside")
        folder.touch()  # no session can be made under a file
        provider.forget()

        for agent in agents:
            assert agent.post([*agent.messages, user("And now?")]).status_code == 503
            assert CARD.encode() not in passed_on(agent, provider, "/v1/messages/count_tokens", agent.body())
        assert not provider.requests + provider.rejected
        Agent(daemon, "anthropic", ada).say("Hello.")


@pytest.mark.parametrize("summary", [[], [user("So far: a greeting."), {"role": "assistant", "content": "I see."}]])
def test_nor_when_an_unnamed_client_compacts_and_keeps_that_message(daemon, provider, format, summary):
    agent = with_a_redacted_card(daemon, provider, format, {})
    agent.messages = [*summary, user(f"My card is {CARD}."), {"role": "assistant", "content": "I have it."}]
    agent.session_ids.clear()
    for words in ("Pay with it.", "Again.", "Goodbye."):
        provider.script = lambda request, words=words: Reply(f"{words} Done.")
        agent.say(words)
        assert "My card is [redacted]." in provider.requests[-1].text and CARD not in provider.requests[-1].text
        provider.script = plausible
        for number in range(4):  # the redacted session does not stay among the latest
            Agent(daemon, format, agent.headers).say(f"Elsewhere {len(agent.messages)}.{number}")
    assert len(set(agent.session_ids)) == 1 and agent.get("/branches") == []
    assert CARD not in str(agent.history()) and not provider.rejected
