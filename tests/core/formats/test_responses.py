from support import provider_rules
from support.rendering import parsed, rendered, request
from turnkeep.core.formats.repair import MISSING_RESULT

ASK = {"role": "user", "content": "Go."}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "Z0FB"}
WORDS = {
    "type": "message",
    "id": "msg_1",
    "role": "assistant",
    "status": "completed",
    "phase": "commentary",
    "content": [{"type": "output_text", "text": "Looking.", "annotations": []}],
}
BARE_CALL = {"type": "function_call", "call_id": "a", "name": "ls", "arguments": "{}"}
CALL = BARE_CALL | {"id": "fc_1"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "a.txt"}
HISTORY = [ASK, REASONING, WORDS, CALL, OUTPUT]


def test_items_keep_their_ids_while_their_reasoning_is_sent():
    assert rendered("responses", HISTORY) == HISTORY
    assert rendered("responses", [ASK, CALL, OUTPUT]) == [ASK, CALL, OUTPUT]


def test_an_empty_message_stays_between_reasoning_and_its_call():
    history = [ASK, REASONING, {"role": "assistant", "content": ""}, CALL, OUTPUT]
    assert rendered("responses", history) == history


def test_items_lose_their_ids_with_their_reasoning():
    _, sent = request([message.without_reasoning() for message in parsed("responses", HISTORY)], "responses")
    assert sent == [ASK, {"role": "assistant", "content": "Looking.", "phase": "commentary"}, BARE_CALL, OUTPUT]
    provider_rules.check_reasoning_links(sent, HISTORY)


def test_reasoning_that_nothing_follows_is_left_out():
    assert rendered("responses", [ASK, REASONING, ASK, REASONING]) == [ASK, ASK]


def test_an_item_id_is_sent_once_but_a_stand_in_id_stays():
    again = [CALL | {"call_id": "b"}, OUTPUT | {"call_id": "b"}]
    assert rendered("responses", [*HISTORY, REASONING, *again]) == [*HISTORY, BARE_CALL | {"call_id": "b"}, again[1]]
    faked = [item | {"id": "__fake_id__"} if "id" in item else item for item in [*HISTORY, REASONING, *again]]
    assert rendered("responses", faked) == faked


def test_other_kinds_of_call_are_paired_with_their_outputs():
    history = [
        ASK,
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "*** Begin\n"},
        {"type": "local_shell_call", "id": "lsh_1", "call_id": "b", "action": {"command": ["ls"]}},
        {"type": "mcp_approval_request", "id": "mcpr_1", "name": "pay", "arguments": "{}", "server_label": "bank"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Done."},
        {"type": "local_shell_call_output", "id": "b", "output": "a.txt"},
        {"type": "mcp_approval_response", "approval_request_id": "mcpr_1", "approve": True},
    ]
    assert rendered("responses", history) == history
    _, reply, *results = rendered("responses", history, "openai")
    assert [call["id"] for call in reply["tool_calls"]] == ["a", "b", "mcpr_1"]
    assert [result["content"] for result in results] == ["Done.", "a.txt", '{"approve":true}']


def test_a_computer_call_without_its_screenshot_becomes_a_function_call():
    click = {"type": "computer_call", "id": "cu_1", "call_id": "a", "action": {"type": "click"}}
    assert rendered("responses", [ASK, REASONING, click]) == [
        ASK,
        BARE_CALL | {"name": "computer", "arguments": '{"action":{"type":"click"}}'},
        OUTPUT | {"output": MISSING_RESULT},
    ]
