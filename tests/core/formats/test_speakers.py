"""A context tells the people in a group chat apart, in every format."""

import json

import pytest

from support.provider_rules import check, count_tokens

PROVIDERS = ("openai", "responses", "anthropic")
FIELDS = {"openai": "name", "native": "peer_id"}
CONVERSIONS = [(source, target) for source in FIELDS for target in PROVIDERS if source != target]


def said(source, name, text):
    return {"role": "user", FIELDS[source]: name, "content": text}


@pytest.mark.parametrize(("source", "target"), CONVERSIONS)
def test_a_converted_message_opens_with_its_author(runtime, source, target):
    session = runtime.session(format=source)
    reply = {"role": "assistant", "content": "Noted."}
    session.append([said(source, "Ada", "Tea."), reply, said(source, "Bo:\n", "Milk."), said(source, "Cy", "Cy: No.")])
    contents = [message["content"] for message in session.context(format=target).messages]
    assert contents == ["Ada: Tea.", "Noted.", "Bo: Milk.", "Cy: No."]
    assert next(iter(session.history(format=target)))["content"] == "Tea."


def test_a_chat_that_is_read_as_it_was_stored_has_no_labels_and_a_reply_never_has_one(runtime):
    chat = [said("openai", "Ada", "Tea."), {"role": "assistant", "name": "waiter", "content": "Noted."}]
    session = runtime.session()
    session.append(chat)
    assert session.context().messages == chat
    assert session.context(format="anthropic").messages[1]["content"] == "Noted."


def test_an_attachment_is_labelled_and_tool_traffic_is_not(runtime):
    image = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    session = runtime.session()
    session.append([said("openai", "Ada", [image]), {"role": "assistant", "name": "waiter", "tool_calls": [call]}])
    session.append({"role": "tool", "tool_call_id": "c", "name": "look", "content": "A cup."})
    messages = session.context(format="anthropic").messages
    assert messages[0]["content"][0] == {"type": "text", "text": "Ada:"}
    assert "waiter" not in json.dumps(messages) and messages[2]["content"][0]["content"] == "A cup."


@pytest.mark.parametrize(("source", "target"), CONVERSIONS)
def test_labels_are_within_the_budget(runtime, source, target):
    session = runtime.session(format=source, auto_commit_policy=None)
    session.append([said(source, f"7f3a-{number}-9c1e-44b0-a8d2", "Yes.") for number in range(60)])
    for last in ("Yes.", "On and on. " * 500):
        session.append(said(source, "0b1c-77-9c1e-44b0-a8d2", last))
        for budget in (150, 700):
            context = session.context(budget, format=target)
            check(target, context.messages, context.system)
            assert count_tokens(target, context.messages, context.system) <= context.estimated_tokens <= budget
            assert f"0b1c-77-9c1e-44b0-a8d2: {last[:2]}" in json.dumps(context.messages[-1])
