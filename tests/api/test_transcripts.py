import json
import random

import pytest

from support.conversations import WRITERS, untidy
from turnkeep import transcripts
from turnkeep.core.errors import InvalidArgument, NotFound, TooLarge
from turnkeep.transcripts import import_transcript, parse_transcript, read_transcript

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Grüße \u2028 😀"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "a", "type": "function", "function": {"name": "ls", "arguments": "{}"}}],
    },
    {"role": "tool", "tool_call_id": "a", "content": "naïve.txt"},
    {"role": "user", "content": "again"},
    {"role": "user", "content": "again"},
]


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def claude(uuid, role, content, reply=None, **fields):
    message = {"role": role, "content": content} | ({"id": reply, "usage": {"output_tokens": 3}} if reply else {})
    return {
        "type": role,
        "uuid": uuid,
        "sessionId": "s",
        "timestamp": "2026-01-02T03:04:05Z",
        "message": message,
    } | fields


CLAUDE = [
    {"type": "summary", "summary": "Listing", "leafUuid": "u0"},
    claude("u1", "user", "List the files, s'il vous plaît."),
    claude("u2", "assistant", [{"type": "thinking", "thinking": "Hmm.", "signature": "c2ln"}], "msg_1"),
    claude("u3", "assistant", [{"type": "text", "text": "Looking 😀"}], "msg_1"),
    claude("u4", "assistant", [{"type": "tool_use", "id": "toolu_1", "name": "ls", "input": {"all": True}}], "msg_1"),
    claude("u5", "user", [{"type": "tool_result", "tool_use_id": "toolu_1", "content": "a.txt"}]),
]
ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "List the files."}]},
    {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "Z0FB"},
    {"type": "function_call", "name": "ls", "arguments": "{}", "call_id": "call_1"},
    {"type": "function_call_output", "call_id": "call_1", "output": "a.txt"},
]


def codex(session="one"):
    return [
        {"type": "session_meta", "payload": {"id": session}},
        {"type": "event_msg", "payload": {"type": "user_message", "message": "List the files."}},
        {"type": "response_item", "payload": {"type": "ghost_snapshot", "ghost_commit": {}}},
        *({"timestamp": "2026-01-02T03:04:05Z", "type": "response_item", "payload": item} for item in ITEMS),
    ]


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(CHAT, indent=2).encode(),
        json.dumps({"model": "m", "messages": CHAT}).encode(),
        jsonl(CHAT).rstrip(),
        b"\xef\xbb\xbf" + jsonl(CHAT).replace(b"\n", b"\r\n\r\n"),
        jsonl(CHAT).decode().encode("utf-16"),
        jsonl({key: message[key] for key in reversed(message)} for message in CHAT),
    ],
    ids=["list", "request", "lines", "windows", "utf-16", "other key order"],
)
def test_the_same_chat_reads_the_same_however_it_was_saved(data):
    transcript = parse_transcript(data)
    assert (transcript.format, transcript.messages, transcript.notes) == ("openai", CHAT, [])
    assert transcript.ids == parse_transcript(jsonl(CHAT)).ids
    assert len(set(transcript.ids)) == len(CHAT)


@pytest.mark.parametrize("format", WRITERS)
def test_the_format_is_recognised(format):
    for seed in range(10):
        messages = untidy(format, random.Random(seed), steps=30)
        transcript = parse_transcript(json.dumps(messages).encode())
        assert (transcript.format, transcript.messages) == (format, messages)


def test_a_request_keeps_its_system_text():
    hello = {"role": "user", "content": "Hello"}
    for format, request in [
        ("anthropic", {"system": "Be brief.", "messages": [hello]}),
        ("responses", {"instructions": "Be brief.", "input": "Hello"}),
    ]:
        transcript = parse_transcript(json.dumps(request).encode())
        assert (transcript.format, transcript.messages) == (format, [CHAT[0], hello])


def test_claude_code_gives_its_messages_and_their_times():
    transcript = parse_transcript(jsonl(CLAUDE))
    assert (transcript.format, transcript.kind) == ("anthropic", "Claude Code transcript")
    assert [message["content"] for message in transcript.messages] == [r["message"]["content"] for r in CLAUDE[1:]]
    assert transcript.created_at == ["2026-01-02T03:04:05Z"] * 5
    assert transcript.notes == ["Skipped 1 records that are not messages: 1 'summary'."]


def test_a_subagent_is_read_only_from_its_own_file():
    side = claude("s1", "user", "Search.", isSidechain=True)
    mixed = parse_transcript(jsonl([*CLAUDE, side]))
    assert len(mixed.messages) == 5
    assert "subagents" in mixed.notes[-1]
    assert parse_transcript(jsonl([side])).messages == [side["message"]]


def test_lines_that_a_resumed_session_repeats_are_read_once():
    assert parse_transcript(jsonl(CLAUDE + CLAUDE[1:3])).ids == parse_transcript(jsonl(CLAUDE)).ids


def test_codex_gives_its_items_in_both_layouts():
    early = [{"id": "one", "timestamp": "2025-06-01T00:00:00Z", "instructions": None}, {"record_type": "state"}, *ITEMS]
    for records in (codex(), early):
        transcript = parse_transcript(jsonl(records))
        assert (transcript.format, transcript.kind, transcript.messages) == ("responses", "Codex transcript", ITEMS)


@pytest.mark.parametrize("records", [CHAT, CLAUDE, codex()], ids=["chat", "claude code", "codex"])
def test_a_file_cut_at_any_byte_gives_a_prefix_of_the_whole(records):
    data = jsonl(records)
    whole = parse_transcript(data)
    messages_from = len(jsonl(records[: len(records) - len(whole.ids) + 1]))
    for size in range(messages_from, len(data)):
        part = parse_transcript(data[:size])
        complete = (data[: size + 1].count(b"\n")) - (len(records) - len(whole.ids))
        assert (part.ids, part.messages) == (whole.ids[:complete], whole.messages[:complete]), size
        assert any("half written" in note for note in part.notes) == (b"\n" not in data[size - 1 : size + 1])


def test_two_codex_sessions_that_say_the_same_share_no_id():
    assert not set(parse_transcript(jsonl(codex("one"))).ids) & set(parse_transcript(jsonl(codex("two"))).ids)


@pytest.mark.parametrize("format", ["openai", "native"])
def test_conversations_that_begin_alike_arrive_whole_and_once(runtime, format):
    def imported(texts):
        messages = [{"role": "user", "content": text} for text in texts]
        return import_transcript(session, parse_transcript(jsonl(messages), format)).added

    session = runtime.session("s")
    assert [imported(texts) for texts in ("abc", "axc", "aby", "abc", "axc", "aby", "ax")] == [3, 3, 3, 0, 0, 0, 0]
    session.commit()
    assert [imported(texts) for texts in ("axcd", "abce", "axcd")] == [1, 1, 0]
    assert "".join(message["content"] for message in session.history()) == "abcaxcabyde"


def test_a_file_whose_format_shows_only_once_it_has_grown_adds_its_new_part(runtime):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "ls", "input": {}}]}
    early, grown = parse_transcript(HELLO), parse_transcript(HELLO + jsonl([call]))
    assert (early.format, grown.format) == ("openai", "anthropic")
    assert [import_transcript(runtime.session("s"), transcript).added for transcript in (early, grown)] == [1, 1]


@pytest.mark.parametrize("records", [CLAUDE, codex()], ids=["claude code", "codex"])
def test_a_log_saved_as_one_list_reads_the_same(records):
    assert parse_transcript(json.dumps(records).encode()) == parse_transcript(jsonl(records))


def test_a_message_under_an_unknown_record_type_is_not_skipped():
    assert len(parse_transcript(jsonl([*CLAUDE, claude("u6", "user", "Thanks.", type="USER")])).messages) == 6


HELLO = b'{"role": "user", "content": "Hello"}\n'


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "no messages"),
        (b"[]", "no messages"),
        (jsonl(CLAUDE[:1]), "no messages"),
        (b"role,content\n", "line 1, column 1: not valid JSON"),
        (HELLO + b'{"role": "user", \n' + HELLO, "line 2: not valid JSON"),
        (HELLO + b"{role: user}", "line 2, column 2: not valid JSON"),
        (b"[" + HELLO + b"," + HELLO, "not valid JSON"),
        (HELLO + b'{"role": "user", "content": "caf\xe9"}\n', "line 2: not valid UTF-8"),
        (HELLO + b'\n{"role": "robot", "content": "Hi"}\n', "line 3: role: expected one of"),
        (HELLO + b"7\n", "line 2: message: expected an object"),
        (b'[{"role": "user", "content": 7}]', r"messages\[0\]: content: expected a string"),
        (b'{"messages": "Hello"}', "messages: expected a list"),
        (b'{"type": "FeatureCollection"}', "line 1: role: missing"),
        (b'{"role": "user", "content": "", "n": NaN}', "line 1: n: JSON cannot hold"),
        (b'{"n": ' + b"9" * 5000 + b"}", "line 1: a number"),
        (HELLO + b"[" * 100_000, "line 2: nested deeper"),
        (b'{"role": "user", "content": "", "n": ' + b"[" * 200 + b"]" * 200 + b"}", "line 1: .*nested deeper"),
        (jsonl([{"messages": CHAT}] * 2), "line 1: a whole conversation"),
        (jsonl([*CLAUDE, claude("u6", "user", 7)]), "line 7: content"),
        (jsonl([*CLAUDE, CHAT[0]]), "line 7: expected a Claude Code record"),
        (jsonl({"id": "m", "role": "user", "parts": [{"text": t}]} for t in "ab"), "line 2: id: line 1 has the same"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_place(data, complaint):
    with pytest.raises(InvalidArgument, match=complaint):
        parse_transcript(data)


def test_a_wrong_format_is_refused_with_the_right_one():
    with pytest.raises(InvalidArgument, match='whose format is "anthropic"'):
        parse_transcript(jsonl(CLAUDE), "openai")
    with pytest.raises(InvalidArgument, match=r'line 3: tool_calls: .* format="openai"'):
        parse_transcript(jsonl(CHAT), "anthropic")


def test_a_path_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(NotFound, match=r"gone\.json: no such file"):
        read_transcript(tmp_path / "gone.json")
    with pytest.raises(InvalidArgument, match="Is a directory"):
        read_transcript(tmp_path)
    with (tmp_path / "huge.json").open("wb") as sparse:
        sparse.truncate(transcripts.MAX_FILE_BYTES + 1)
    with pytest.raises(TooLarge, match=r"huge\.json: it is over the limit of 1 GiB"):
        read_transcript(tmp_path / "huge.json")


def test_damaged_bytes_give_a_transcript_or_a_typed_error():
    rng, refused = random.Random(0), 0
    scraps = [b"[]", b"{}", b"null", b"7", b'"', b"\n", b"\xff", b"\x00", b'"\\ud83d"', b""]
    for _ in range(2000):
        pieces = jsonl(rng.choice([CHAT, CLAUDE, codex()])).split(b'"')
        at = rng.randrange(1, len(pieces) - 1, 2)
        data = b'"'.join(pieces[:at]) + rng.choice(scraps) + b'"'.join(pieces[at + 1 :])
        try:
            transcript = parse_transcript(data)
        except InvalidArgument:
            refused += 1
        else:
            assert len(transcript.ids) == len(transcript.messages) > 0
    assert 0 < refused < 2000
