"""Roles still alternate in a context where a message has been removed."""

import pytest

from support.provider_rules import check, check_alternation
from support.summaries import reply, step, user
from turnkeep import Runtime

CHAT = [*user("Q1"), *reply("A1"), *user("Q2"), *step("f", {}, "R2"), *reply("A2"), *user("Q3"), *reply("A3")]


def assert_alternates(session, words):
    messages = session.context().messages
    check_alternation(messages)
    assert [word for word in ("Q1", "A1", "Q2", "A2", "Q3", "A3", "Q4") if word in str(messages)] == words
    for format in ("openai", "anthropic", "responses"):
        context = session.context(format=format)
        check(format, context.messages, context.system)


@pytest.mark.parametrize("gone", [["Q1"], ["A1"], ["Q2"], ["A2"], ["Q3"], ["A3"], ["Q3", "A2"], ["A3", "Q3", "A2"]])
def test_roles_alternate_after_a_removal_and_as_the_chat_goes_on(data, gone):
    left = [word for word in ("Q1", "A1", "Q2", "A2", "Q3", "A3", "Q4") if word not in gone]
    with Runtime(data) as runtime:
        session = runtime.session("s")
        session.append(CHAT, ids=[message["content"] or "call" for message in CHAT])
        for id in gone:
            session.remove(id)
        assert_alternates(session, left[:-1])
        fork = session.fork("fork")
        for one in (session, fork):
            one.append(user("Q4"))
            assert_alternates(one, left)
    with Runtime(data) as runtime:
        assert_alternates(runtime.session("s"), left)


def test_undoing_a_removal_parts_the_hosts_own_messages_again(runtime):
    session = runtime.session("s")
    messages = [*user("One"), *user("Two"), *user("Three")]
    ids = session.append(messages).message_ids
    removal = session.remove(ids[1])
    assert len(session.context().messages) == 1
    undone = session.switch(removal.branch_id)
    assert session.context().messages == messages
    session.switch(undone.branch_id)
    assert len(session.context().messages) == 1
