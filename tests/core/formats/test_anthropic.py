import copy

from anthropic.types import Message

from support import provider_rules
from support.rendering import parsed, rendered, request
from turnkeep.core.formats.cache_marks import with_cache_breakpoints
from turnkeep.core.messages.parts import MEDIA_TOKENS
from turnkeep.core.values import own

ASK = {"role": "user", "content": "Go."}
THINKING = {"type": "thinking", "thinking": "Hmm.", "signature": "c2ln"}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "ls", "input": {"all": True}}
RESULT = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "a.txt"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "Qk9P" * 50_000}}


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def test_results_beside_words_come_back_equal_and_first():
    history = [ASK, assistant(THINKING, CALL), user(RESULT, text("And then?"))]
    assert rendered("anthropic", history) == history
    assert rendered("anthropic", [*history[:2], user(text("And then?"), RESULT)]) == history


def test_signed_thinking_is_dropped_unless_its_prefix_stands():
    messages = parsed("anthropic", [ASK, assistant(THINKING, CALL), user(RESULT)])
    assert request(messages, "anthropic", pristine=False)[1] == [ASK, assistant(CALL), user(RESULT)]


def test_a_reply_cut_off_while_thinking_is_left_out():
    assert rendered("anthropic", [ASK, assistant(THINKING, text(" ")), ASK]) == [ASK, ASK]


def test_leading_system_messages_become_system():
    one, two = ({"role": "system", "content": words} for words in ("One.", "Two."))
    assert request(parsed("openai", [one, ASK]), "anthropic") == ("One.", [ASK])
    assert request(parsed("anthropic", [one, two, ASK]), "anthropic") == ([text("One."), text("Two.")], [ASK])


def test_a_later_system_message_stays_one_only_if_it_was_written_for_anthropic():
    history = [ASK, {"role": "system", "content": "Be brief."}]
    assert rendered("anthropic", history) == history
    assert rendered("openai", history, "anthropic") == [ASK, {"role": "user", "content": "Be brief."}]


def test_a_system_message_out_of_its_place_goes_to_the_users_side():
    rule = {"role": "system", "content": "Be brief."}
    for history in ([ASK, rule, ASK], [ASK, assistant(text("Hi")), rule]):
        assert rendered("anthropic", history) == [rule | {"role": "user"} if m is rule else m for m in history]


def test_the_sdks_reply_object_is_sent_without_its_billing_fields():
    usage = {"input_tokens": 1, "output_tokens": 1}
    reply = Message(id="msg_1", type="message", model="m", usage=usage, stop_reason="end_turn", **assistant(text("Hi")))
    assert rendered("anthropic", [ASK, own(reply)]) == [ASK, assistant(text("Hi"))]


def test_an_image_costs_the_flat_charge_and_survives_conversion():
    assert MEDIA_TOKENS < parsed("anthropic", [user(IMAGE)])[0].tokens < MEDIA_TOKENS + 10
    for other in ("openai", "responses"):
        assert rendered(other, rendered("anthropic", [user(IMAGE)], other), "anthropic") == [user(IMAGE)]


def test_cache_breakpoints_mark_the_system_text_and_the_last_two_requests_ends():
    mark = {"cache_control": {"type": "ephemeral"}}
    messages = [user(text("Old.") | mark), assistant(text("Yes.")), ASK, assistant(THINKING, CALL), user(RESULT)]
    before = copy.deepcopy(messages)
    system, marked = with_cache_breakpoints("Be brief.", messages)
    assert system == [text("Be brief.") | mark]
    assert marked == [user(text("Old.")), messages[1], user(text("Go.") | mark), messages[3], user(RESULT | mark)]
    assert messages == before
    provider_rules.check("anthropic", marked, system)
    assert with_cache_breakpoints(None, []) == (None, [])
