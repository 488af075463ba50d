"""What is sent, counted and derived, through a session."""

import json

import pytest

from support.provider_rules import check, count_text
from turnkeep import Runtime

ASK = {"role": "user", "content": "Go."}
BULK = [{"title": "lorem ipsum " * 3000}]


@pytest.mark.parametrize(
    ("format", "fields"),
    [
        ("openai", {"content": "Yes.", "extra_content": {"google": BULK}}),
        ("openai", {"content": "Yes.", "provider_specific_fields": {"citations": BULK}}),
        ("anthropic", {"content": [{"type": "text", "text": "Yes.", "citations": BULK}]}),
        ("responses", {"content": [{"type": "output_text", "text": "Yes.", "annotations": BULK}]}),
        ("native", {"parts": [{"type": "text", "text": "Yes.", "sources": BULK}]}),
    ],
)
def test_unknown_fields_are_counted_and_shortening_drops_them(runtime, format, fields):
    session = runtime.session(format=format)
    session.append([ASK, {"role": "assistant", **fields}])
    assert "lorem" in json.dumps(session.context().messages)
    assert session.context().estimated_tokens >= count_text(BULK[0]["title"])
    small = json.dumps(session.context(500).messages)
    assert "Yes." in small and "lorem" not in small


def test_nothing_is_derived_from_a_leading_think_block(data):
    reply = {"role": "assistant", "content": "<think>I found ORD-99881, because zebra.</think>Found ORD-11223."}
    prompts = []
    for summariser in (None, lambda request: prompts.append(request.prompt) or {"facts": ["x"]}):
        with Runtime(data, summariser=summariser) as runtime:
            session = runtime.session()
            session.append([ASK, reply])
            assert session.context().messages[1] == reply
            session.commit().wait()
            derived = session.context().latest_archive_overview + "".join(prompts)
            assert "ORD-11223" in derived and "ORD-99881" not in derived
            assert session.search("ORD-11223") and not session.search("zebra")
            assert list(session.history())[1] == reply
    assert prompts


def test_anthropics_epoch_changes_with_its_system_text(runtime):
    session = runtime.session(format="anthropic")
    epochs = {session.context().epoch}
    for words in ("One.", "Two."):
        session.append({"role": "system", "content": words})
        epochs.add(session.context().epoch)
    assert len(epochs) == 3


def test_a_user_message_comes_before_the_first_call(runtime):
    system = {"role": "system", "content": "Look it up."}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    session = runtime.session()
    session.append([system, {"role": "assistant", "content": "Hello."}, system])
    session.append([{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": "r"}])
    check("openai", session.context().messages)


def test_an_export_drops_only_the_ids_whose_reasoning_it_withholds(runtime):
    def step(n):
        call = {"type": "function_call", "id": f"fc_{n}", "call_id": f"c{n}", "name": "ls", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": f"c{n}", "output": "a.txt"}]

    session = runtime.session(format="responses")
    session.append([ASK, {"type": "reasoning", "id": "rs_1", "summary": []}, *step(1), *step(2)])
    for reasoning, ids in ((False, ["fc_2"]), (True, ["rs_1", "fc_1", "fc_2"])):
        assert [item["id"] for item in session.history(reasoning=reasoning) if "id" in item] == ids
