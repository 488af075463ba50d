"""Real SDKs work 300 Steps through a window of 8,000, with nothing changed but their base URL."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import anthropic
import openai
import pytest

from support.daemon import eventually
from support.gateway import PROVIDER_KEY, TOOLS, Agent, answers_to, file_text, repeated_share, user, working

WINDOW = 8000
TURNS, STEPS_IN_A_TURN = 10, 30
MOST_STEPS_FOR_A_SUMMARY = 4
VERCEL = Path(__file__).with_name("vercel")


@pytest.fixture
def agent(daemon, provider, format):
    agent = Agent(daemon, format, {"x-turnkeep-token-budget": str(WINDOW)})
    work = working(STEPS_IN_A_TURN)

    def script(request):
        """A model takes far longer than the summariser. Without that, the machine's load would decide the contexts."""
        if len(provider.requests) % MOST_STEPS_FOR_A_SUMMARY == 0:
            agent.session_ids = agent.session_ids or agent.sessions()
            eventually(lambda: not agent.get()["uncovered_archives"])
        return work(request)

    provider.window, provider.script = WINDOW, script
    return agent


def assert_all_went_well(agent, provider):
    assert not provider.rejected
    assert len(provider.requests) == TURNS * (STEPS_IN_A_TURN + 1)
    assert repeated_share(provider.requests) >= 0.88
    [_] = agent.session_ids = agent.sessions()
    assert agent.get("/branches") == []
    assert agent.get()["usage"]["input_tokens"] == sum(request.tokens for request in provider.requests)

    said = []
    for message in agent.get("/messages?format=openai&limit=10000")["messages"]:
        content = message["content"]
        said += [content] if isinstance(content, str) else [block["text"] for block in content or ()]
    expected = []
    for number, request in enumerate(provider.requests):
        if number % (STEPS_IN_A_TURN + 1) == 0:
            expected.append(f"Task {number // (STEPS_IN_A_TURN + 1)}.")
        expected += [request.reply.text, *(file_text(arguments["path"]) for _, arguments in request.reply.calls)]
    assert said == expected


def request_with(field, messages, format):
    """The SDKs send `extra_body` as it is. Otherwise they check every message against their types, for minutes."""
    return {"model": "house-model", "tools": TOOLS[format], field: messages[:1], "extra_body": {field: messages}}


def chat_reply(client, messages, streams):
    request = request_with("messages", messages, "openai")
    if not streams:
        return [client.chat.completions.create(**request).choices[0].message.to_dict()]
    with client.chat.completions.stream(**request) as stream:
        message = stream.get_final_completion().choices[0].message
    fields = {"role": True, "content": True, "tool_calls": {"__all__": {"id": True, "type": True}}}
    fields["tool_calls"]["__all__"]["function"] = {"name", "arguments"}
    return [message.model_dump(include=fields, exclude_none=True)]


def responses_reply(client, messages, streams):
    request = request_with("input", messages, "responses") | {"reasoning": {"effort": "low"}}
    if not streams:
        return [item.to_dict() for item in client.responses.create(**request).output]
    events = client.responses.create(**request, stream=True)
    return [event.item.to_dict() for event in events if event.type == "response.output_item.done"]


def anthropic_reply(client, messages, streams):
    request = request_with("messages", messages, "anthropic") | {"max_tokens": 2000}
    request["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    if streams:
        with client.messages.stream(**request) as stream:
            reply = stream.get_final_message()
    else:
        reply = client.messages.create(**request)
    return [{"role": "assistant", "content": [block.model_dump(exclude_none=True) for block in reply.content]}]


def test_the_vendors_sdks(daemon, provider, agent, format):
    settings = {"api_key": PROVIDER_KEY, "default_headers": agent.headers, "max_retries": 0}
    if format == "anthropic":
        client = anthropic.Anthropic(base_url=daemon.url, **settings)
    else:
        client = openai.OpenAI(base_url=f"{daemon.url}/v1", **settings)
    ask = {"openai": chat_reply, "responses": responses_reply, "anthropic": anthropic_reply}[format]
    messages = []
    with client:
        for turn in range(TURNS):
            answers = [user(f"Task {turn}.")]
            while answers:
                messages += answers
                reply = ask(client, messages, streams=turn % 2 == 0)
                messages += reply
                answers = answers_to(format, reply)
    assert_all_went_well(agent, provider)


def test_vercels_sdk(daemon, provider, agent, format):
    if not (shutil.which("node") and (VERCEL / "node_modules").exists()):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            "it needs node, and what `make typescript` installs"
        )
    command = ["node", "agent.js", daemon.url, format, json.dumps(agent.headers), str(TURNS)]
    ran = subprocess.run(command, cwd=VERCEL, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert_all_went_well(agent, provider)
