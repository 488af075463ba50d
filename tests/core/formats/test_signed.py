"""Signed thinking is sent back exactly where all before it is as it was."""

import hashlib
import json

import pytest

from support.chat import words
from support.provider_rules import blocks_of, check
from turnkeep import Runtime
from turnkeep.transcripts import import_transcript, parse_transcript

RULES = {"role": "system", "content": "Be brief."}
TOOLS = [{"name": "ls", "input_schema": {"type": "object"}}]


def ask(text="Go."):
    return {"role": "user", "content": text}


def signature(system, messages):
    said = [[message["role"], block] for message in messages for block in blocks_of(message["content"])]
    return hashlib.sha256(json.dumps([system, said], sort_keys=True).encode()).hexdigest()


def answer(context, call=None):
    thinking = {"type": "thinking", "thinking": "Hmm.", "signature": signature(context.system, context.messages)}
    said = {"type": "tool_use", "id": call, "name": "ls", "input": {}} if call else {"type": "text", "text": "Yes."}
    return {"role": "assistant", "content": [thinking, said]}


def result(call, size=5):
    return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call, "content": words(size)}]}


def thoughts(context):
    """How many thinking blocks it has. Each must be signed for just what stands before it."""
    check("anthropic", context.messages, context.system)
    found = 0
    for at, message in enumerate(context.messages):
        for block in blocks_of(message["content"]):
            if block["type"] == "thinking":
                assert block["signature"] == signature(context.system, context.messages[:at])
                found += 1
    return found


def summarised(runtime):
    session = runtime.session("s", format="anthropic")
    session.append([RULES, ask("First."), {"role": "assistant", "content": "Done."}])
    session.commit().wait()
    session.append(ask())
    return session


def test_a_reply_appended_by_another_process_keeps_its_thinking(data):
    with Runtime(data) as reader:
        context = summarised(reader).context(tools=TOOLS)
    with Runtime(data) as writer:
        session = writer.session("s", format="anthropic")
        session.append([answer(context, "a"), result("a")])
        assert thoughts(session.context(tools=TOOLS)) == 1
        assert thoughts(session.context(tools=[])) == 0


def test_a_receipt_names_the_context_whatever_was_read_since(runtime):
    context = summarised(runtime).context(tools=TOOLS)
    other = runtime.session("s", format="anthropic")
    other.context()
    other.append(answer(context), receipt=context.receipt)
    assert thoughts(other.context(tools=TOOLS)) == 1


def test_thinking_outlasts_a_change_of_budget_that_changes_nothing_before_it(runtime):
    session = summarised(runtime)
    session.append(answer(session.context(20_000)))
    assert thoughts(session.context(30_000)) == 1


@pytest.mark.parametrize("budget", [900, 2500])
def test_no_cut_or_summary_sends_thinking_after_something_else(runtime, budget):
    session, sent = runtime.session("s", format="anthropic"), 0
    session.append(RULES)
    for turn in range(12):
        session.append(ask(words(40)))
        for step in range(3):
            call = f"c{turn}_{step}"
            session.append([answer(session.context(budget), call), result(call, 60 + 900 * (turn == 7))])
            sent += thoughts(session.context(budget))
        session.append(answer(session.context(budget)))
        if turn % 5 == 4:
            session.commit(3).wait()
    assert sent > 36


def test_imported_thinking_is_sent_only_under_its_own_system_prompt(runtime):
    first = runtime.session("first", format="anthropic")
    first.append([RULES, ask()])
    chat = [ask(), answer(first.context()), ask("And?")]
    request = parse_transcript(json.dumps({"system": RULES["content"], "messages": chat}).encode(), "anthropic")
    same = runtime.session("same", format="anthropic")
    import_transcript(same, request)
    assert thoughts(same.context()) == 1

    for name, add in (("imported", lambda s: import_transcript(s, request)), ("appended", lambda s: s.append(chat))):
        other = runtime.session(name, format="anthropic")
        other.append({"role": "system", "content": "Be kind."})
        add(other)
        assert thoughts(other.context()) == 0


def test_the_thinking_of_a_claude_code_log_is_left_out(runtime):
    reply = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hmm.", "signature": "c2ln"}]}
    reply["content"].append({"type": "text", "text": "Yes."})
    lines = [{"type": m["role"], "uuid": m["role"], "sessionId": "x", "message": m} for m in (ask(), reply)]
    session = runtime.session("s", format="anthropic")
    import_transcript(session, parse_transcript("\n".join(map(json.dumps, lines)).encode()))
    assert thoughts(session.context()) == 0
    assert list(session.history())[1] == reply


def test_a_step_whose_result_is_shortened_keeps_its_thinking(runtime):
    session = runtime.session("s", format="anthropic")
    session.append([RULES, ask()])
    session.append([answer(session.context(800), "a"), result("a", 1500)])
    context = session.context(800)
    assert context.stats.shortened_messages == thoughts(context) == 1


def test_once_the_cut_has_moved_it_moves_between_turns(runtime):
    session, broken_turns, epochs = runtime.session("s", format="anthropic"), 0, set()
    for turn in range(40):
        session.append(ask())
        for step in range(3):
            call = f"c{turn}_{step}"
            session.append([answer(session.context(4000), call), result(call, 70)])
        context = session.context(4000)
        broken_turns += thoughts(context) < 3
        epochs.add(context.epoch)
        session.append(answer(context))
    assert len(epochs) > 4 and broken_turns <= 1


def test_an_automatic_commit_waits_for_the_end_of_a_turn_with_thinking(runtime):
    session = runtime.session("s", format="anthropic", token_budget=4000)
    for turn in range(30):
        session.append(ask())
        for step in range(3):
            session.wait()
            call = f"c{turn}_{step}"
            session.append([answer(session.context(), call), result(call, 40)])
        session.wait()
        context = session.context()
        assert thoughts(context) >= 3
        session.append(answer(context))
    assert len(session.archives()) > 2
