"""What the provider is sent: the client's own body while it fits, and a context after that."""

import json

import pytest

from support.fake_provider import Reply
from support.gateway import Agent, answers_to, file_text, user, working

BUDGET = {"x-turnkeep-token-budget": "4000"}
RULES = "\n".join(f"Rule {n}: keep widget {n} blue." for n in range(60))


def test_a_body_is_unchanged_while_it_fits_and_fitted_after(daemon, provider, format):
    provider.window, provider.script = 4000, working()
    agent = Agent(daemon, format, BUDGET)
    unchanged = []
    for _ in range(40):
        agent.work(1)
        unchanged.append(provider.requests[-1].raw == agent.sent)

    first_fitted = unchanged.index(False)
    assert not any(unchanged[first_fitted:])
    assert provider.requests[first_fitted - 1].tokens > 0.8 * 4000  # well past the first commit
    assert not provider.rejected
    assert agent.history() == agent.messages[:-1]
    assert agent.get()["usage"]["input_tokens"] == sum(request.tokens for request in provider.requests)
    assert len(agent.sessions()) == 1


def test_an_unknown_window_is_learned_from_one_refusal(daemon, provider, format):
    provider.window, provider.script = 4000, working()
    agent = Agent(daemon, format)
    agent.work(50)
    assert len(provider.rejected) == 1
    assert max(request.tokens for request in provider.requests) > 0.95 * 4000
    assert agent.get()["commit_count"] > 0


def test_an_unknown_model_is_given_no_guessed_limit(daemon, provider):
    agent = Agent(daemon)
    agent.say("word " * 150_000)
    assert provider.requests[-1].raw == agent.sent


def test_a_known_model_gives_the_budget(daemon, provider):
    provider.window, provider.script = 8192, working()
    agent = Agent(daemon, model="gpt-4")
    agent.work(20, lines=40)
    assert not provider.rejected
    assert provider.requests[-1].raw != agent.sent


def _blocks(*texts):
    return {"role": "user", "content": [{"type": "text", "text": text} for text in texts]}


@pytest.mark.parametrize(
    ("format", "opening"),
    [
        ("anthropic", [_blocks(f"<system-reminder>\n{RULES}\n</system-reminder>", "Fix it.")]),
        ("anthropic", [_blocks(RULES, "Fix it.")]),
        ("responses", [user(f"# AGENTS.md instructions for /app\n{RULES}"), user("Fix it.")]),
        ("openai", [user(RULES), user("Fix it.")]),
        ("openai", [user(f"Project rules:\n{RULES}"), {"role": "assistant", "content": "Ok."}, user("Fix it.")]),
    ],
)
def test_project_rules_are_in_every_request_once(daemon, provider, format, opening):
    provider.window, provider.script = 4000, working()
    agent = Agent(daemon, format, BUDGET)
    agent.messages += opening
    agent.work(40)
    assert agent.get()["commit_count"] > 1
    assert {request.text.count(json.dumps(RULES)[1:-1]) for request in provider.requests} == {1}
    assert not provider.rejected


def test_a_system_prompt_may_change_for_free(daemon, provider, format):
    provider.window, provider.script = 4000, working()
    agent = Agent(daemon, format, BUDGET)
    for minute in range(30):
        agent.system = f"It is 10:{minute:02}."
        agent.work(1)
        assert provider.requests[-1].text.count("It is 10:") == 1
        assert agent.system in provider.requests[-1].text
    assert (len(agent.sessions()), agent.get("/branches")) == (1, [])


@pytest.mark.parametrize("tool", ["read", "mcp__turnkeep__search_history"])
def test_a_notice_names_only_a_tool_that_the_request_has(daemon, provider, tool):
    provider.script = working()
    agent = Agent(daemon, headers=BUDGET)
    agent.fields["tools"] = [{"type": "function", "function": {"name": tool}}]
    for lines in [8] * 30 + [300, 1000, 8]:
        agent.work(1, lines)
    sent = "".join(request.text for request in provider.requests)
    assert "Overview of earlier messages" in sent
    assert "characters in all" in sent
    assert ("search_history" in sent) == (tool != "read")
    assert "read_history" not in sent
    assert "_tool_result" not in sent
    assert all(request.tool_names == [tool] for request in provider.requests)


@pytest.mark.parametrize("marks", [True, False])
def test_cache_marks_are_moved_and_never_brought_in(daemon, provider, marks):
    provider.window, provider.script = 4000, working()
    agent = Agent(daemon, "anthropic", BUDGET)
    mark = {"cache_control": {"type": "ephemeral", "ttl": "1h"}} if marks else {}
    agent.system = [{"type": "text", "text": "Be careful.", **mark}]
    agent.work(30)
    last = _blocks("And now?")
    last["content"][0] |= mark
    agent.ask([*agent.messages, last])

    fitted = provider.requests[-1]
    assert fitted.raw != agent.sent
    assert fitted.body["system"] == agent.system
    assert ("cache_control" in fitted.text) == marks
    if marks:
        assert fitted.messages[-1]["content"][-1] == last["content"][0]
    assert not provider.rejected


def test_signed_thinking_survives_fitting_and_a_larger_budget(daemon, provider):
    provider.script = working()
    agent = Agent(daemon, "anthropic", BUDGET, thinking={"type": "enabled", "budget_tokens": 1024})
    agent.work(40)
    assert not provider.rejected
    assert any("signature" in request.text for request in provider.requests[-3:])

    agent.headers["x-turnkeep-token-budget"] = "100000"
    agent.work(3)
    assert not provider.rejected


def test_item_references_are_counted_and_resolved(daemon, provider):
    provider.window = 4000
    provider.script = lambda request: Reply(file_text(f"reply {len(provider.requests)}", 20))
    agent = Agent(daemon, "responses", BUDGET, reasoning={"effort": "low"})
    for number in range(25):
        agent.messages.append(user(f"Question {number}"))
        agent.messages += [{"type": "item_reference", "id": item["id"]} for item in agent.ask()]
    assert not provider.rejected
    assert b"item_reference" in provider.requests[1].raw
    assert b"item_reference" not in provider.requests[-1].raw
    assert (len(agent.sessions()), agent.get("/branches")) == (1, [])


@pytest.mark.parametrize("field", ["previous_response_id", "conversation"])
def test_state_that_the_provider_keeps_passes_through(daemon, provider, field):
    agent = Agent(daemon, "responses", {"x-turnkeep-token-budget": "100"}, **{field: "resp_1"})
    agent.say(file_text("long", 100))
    assert provider.requests[-1].raw == agent.sent
    assert agent.sessions() == []


def test_an_old_message_is_recalled_with_no_tool(daemon, provider):
    provider.script = lambda request: Reply("The zeppelin hangar opens with the brass key.")
    agent = Agent(daemon, headers=BUDGET)
    agent.say("Look around.")
    provider.script = working(5)
    agent.messages.append(user("Fix the orders."))
    agent.work(59)
    reply = agent.ask()
    assert not answers_to("openai", reply)
    agent.messages += reply
    agent.say("How does the zeppelin hangar open?")
    assert "brass key" in json.dumps(provider.requests[-1].messages[-1])


def test_a_budget_that_the_system_prompt_fills_is_refused(daemon, provider):
    agent = Agent(daemon, headers={"x-turnkeep-token-budget": "300"}, system=RULES)
    response = agent.post([user("Hello")])
    assert response.status_code == 400
    assert "too small for this request" in response.json()["error"]["message"]
    assert not provider.requests
