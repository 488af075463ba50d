"""What is stored of a gateway's call: a reply that a redaction overtook, and the context that a reply answered."""

import json

import pytest

from support.daemon import result, session_path
from support.fake_provider import Reply
from support.gateway import Agent, working

CARD = "4111222233334444"


def test_a_reply_that_a_redaction_overtook_is_stored_masked(daemon, provider, format):
    agent = Agent(daemon, format)
    agent.say(f"My card is {CARD}.")

    def redact_and_repeat(request):
        path = session_path(agent.session_ids[0]) + "/redact"
        result(daemon.http.post(path, json={"text": CARD}, headers=agent.owner))
        return Reply(f"It was {CARD}, you said.")

    provider.script = redact_and_repeat
    agent.say("What was it?")
    assert "It was [redacted], you said." in str(agent.history())
    provider.script = lambda request: Reply("Goodbye.")
    agent.say("Thanks.")
    assert CARD not in str(agent.history()) and len(agent.history()) == 6
    assert len(agent.sessions()) == 1 and not agent.get("/branches")


@pytest.mark.parametrize("offered", [[], ["mcp_search_history"]])
def test_the_inspector_rebuilds_the_notices_that_were_sent(daemon, provider, offered):
    provider.script = working()
    agent = Agent(daemon, "openai", {"x-turnkeep-token-budget": "4000"})
    extra = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in offered]
    agent.fields["tools"] = agent.fields["tools"] + extra
    agent.work(30)
    agent.work(2, lines=300)

    query = {"session_id": agent.session_ids[-1], "reply": agent.get()["total_message_count"], "as_json": True}
    view = result(daemon.http.get("/inspector/api/timeline", params=query, headers=agent.owner))
    sent = provider.requests[-1]
    assert "Overview of earlier messages" in sent.text and " …]" in sent.text
    assert ("search_history finds them" in sent.text) == bool(offered)
    assert json.loads(view["context"]["payload"])["messages"] == sent.messages[1:]
