import json
import random

import pytest

from support.conversations import WRITERS, untidy
from turnkeep import transcripts
from turnkeep.core.errors import InvalidArgument, NotFound, TooLarge
from turnkeep.transcripts import import_transcript, parse_transcript, read_transcript
from turnkeep.transcripts.lines import zstd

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
        assert part.messages == whole.messages[:complete], size
        assert part.ids == whole.ids[:complete] or part.messages == CHAT[:1]  # rules alone name no conversation
        assert any("half written" in note for note in part.notes) == (b"\n" not in data[size - 1 : size + 1])


def test_two_codex_sessions_that_say_the_same_share_no_id():
    assert not set(parse_transcript(jsonl(codex("one"))).ids) & set(parse_transcript(jsonl(codex("two"))).ids)


def chat(texts):
    """Capitals are replies."""
    return [{"role": "assistant" if text.isupper() else "user", "content": text} for text in texts]


def added_by(session, texts, format=None):
    return import_transcript(session, parse_transcript(jsonl(chat(texts)), format)).added


def letters(session):
    return "".join(message["content"] for message in session.history(format="openai"))


@pytest.mark.parametrize("format", ["openai", "native"])
@pytest.mark.parametrize(
    ("files", "added", "held", "branches"),
    [
        ("aAbB aAbB aA aAbBcC", [4, 0, 0, 2], "aAbBcC", 0),
        ("aAbBcC aAxBcC aAxBcC", [6, 1, 0], "aAxBcC", 1),
        ("aAbBcC aAcC aAcC", [6, 0, 0], "aAcC", 1),
        ("aAbBcC xAbBcC xAyBcC xAyBcCdD", [6, 1, 1, 2], "xAyBcCdD", 2),
        ("aAbB xXyY aAbB xXyY", [4, 4, 0, 0], "aAbBxXyY", 0),
        ("aA xX aAbB xXyY aAbB xXyY", [2, 2, 2, 2, 0, 0], "aAxXbByY", 0),
        ("aA xXyYzZ xXwYzZ aA", [2, 6, 1, 0], "aAxXwYzZ", 1),
        ("aAbB xX aAcB xX", [4, 2, 1, 0], "aAcBxX", 1),
    ],
)
def test_a_file_that_grew_or_was_edited_is_the_same_conversation(runtime, format, files, added, held, branches):
    session, counts = runtime.session("s"), []
    for number, texts in enumerate(files.split()):
        counts.append(added_by(session, texts, format))
        if number % 2 == 0:
            session.commit()
    assert (counts, letters(session), len(session.branches())) == (added, held, branches)


def test_a_file_that_ends_early_says_how_much_more_the_session_has(runtime):
    session = runtime.session("s")
    files = [parse_transcript(jsonl(chat(texts))) for texts in ("aAbBcC", "xX", "aAbBcC", "aAb")]
    assert [import_transcript(session, file).later_messages for file in files] == [0, 0, 0, 3]


def test_importing_again_leaves_what_the_host_has_appended_since(runtime):
    session = runtime.session("s")
    added_by(session, "aA")
    session.append(chat("hH"))
    assert [added_by(session, texts) for texts in ("aA", "aAbB", "aAbB")] == [0, 2, 0]
    assert letters(session) == "aAhHbB"


def test_messages_that_came_another_way_are_known_by_their_words(runtime):
    session = runtime.session("s")
    session.append(chat("aAbB"))
    assert [added_by(session, texts) for texts in ("aAbBcC", "aAbBcC", "aAxBcC")] == [2, 0, 1]
    assert letters(session) == "aAxBcC"


def test_an_early_edit_of_a_long_file_stores_one_message(runtime):
    texts, session = [f"{side}{number}" for number in range(1100) for side in "qR"], runtime.session("s")
    added_by(session, texts)
    texts[2] = "edited"
    assert (added_by(session, texts), list(session.history())) == (1, chat(texts))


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
        (b'{"type": "FeatureCollection"}', "not a kind of file that turnkeep reads"),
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


def test_a_compressed_log_reads_the_same_within_the_limit(monkeypatch):
    data = jsonl(codex())
    assert parse_transcript(zstd.compress(data[:100]) + zstd.compress(data[100:])) == parse_transcript(data)
    with pytest.raises(InvalidArgument, match="damaged or cut short"):
        parse_transcript(zstd.compress(data)[:-5])
    monkeypatch.setattr(transcripts, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(TooLarge, match="decompressed"):
        parse_transcript(zstd.compress(data + b" " * 2**20))


@pytest.mark.parametrize(
    ("value", "name"),
    [
        ([{"title": "Trip", "mapping": {"a": {"message": None}}}], "ChatGPT"),
        ({"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}, "Gemini"),
        ([{"role": "user", "parts": [{"text": "Hi"}]}, {"role": "model", "parts": [{"text": "Yes"}]}], "Gemini"),
        ({"modelId": "m", "messages": [{"role": "user", "content": [{"text": "Hi"}]}]}, "Bedrock"),
        ([{"role": "assistant", "content": [{"type": "tool-call", "toolCallId": "a"}]}], "model messages"),
        ([{"type": "human", "data": {"content": "Hi"}}], "not a kind"),
        ([1, 2], "not a kind"),
        (b"PK\x03\x04\xff", "zip"),
        (b"# Notes\n", "such a file"),
    ],
)
def test_a_kind_that_is_not_read_is_told_those_that_are(value, name):
    with pytest.raises(InvalidArgument, match=f"{name}.*It reads .*OpenAI chat.*Claude Code and Codex"):
        parse_transcript(value if isinstance(value, bytes) else json.dumps(value).encode())


def test_vercel_ui_messages_become_steps_with_calls_and_results():
    image = "data:image/png;base64,AAAA"
    weather = {"type": "tool-weather", "toolCallId": "a", "input": {"city": "Oslo"}}
    asked = [{"type": "text", "text": "Weather?"}, {"type": "file", "mediaType": "image/png", "url": image}]
    answered = [
        {"type": "step-start"},
        {"type": "reasoning", "text": "Hm.", "state": "done"},
        weather | {"state": "output-available", "output": {"celsius": 3}},
        {"type": "dynamic-tool", "toolName": "map", "toolCallId": "b", "state": "output-error", "errorText": "down"},
        {"type": "step-start"},
        {"type": "data-progress", "data": 1},
        {"type": "text", "text": "Cold.", "state": "done"},
        weather | {"toolCallId": "c", "state": "input-available"},
    ]
    messages = [{"id": "1", "role": "user", "parts": asked}, {"id": "2", "role": "assistant", "parts": answered}]
    transcript = parse_transcript(json.dumps({"title": "Oslo", "messages": messages}).encode())

    def call(id, name="weather", arguments='{"city":"Oslo"}'):
        return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}

    assert transcript.messages == [
        {"role": "user", "content": [asked[0], {"type": "image_url", "image_url": {"url": image}}]},
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "Hm.",
            "tool_calls": [call("a"), call("b", "map", "{}")],
        },
        {"role": "tool", "tool_call_id": "a", "content": '{"celsius":3}'},
        {"role": "tool", "tool_call_id": "b", "content": "Error: down"},
        {"role": "assistant", "content": "Cold.", "tool_calls": [call("c")]},
    ]
    assert (transcript.title, "data-progress" in transcript.notes[0]) == ("Oslo", True)

    old = {"state": "result", "toolCallId": "a", "toolName": "weather", "args": {"city": "Oslo"}, "result": "3"}
    parts = [{"type": "tool-invocation", "toolInvocation": old}, {"type": "text", "text": "Cold."}]
    for fields in ({"parts": parts}, {"toolInvocations": [old]}):
        assert parse_transcript(jsonl([{"role": "assistant", "content": "Cold."} | fields])).messages == [
            {"role": "assistant", "content": None, "tool_calls": [call("a")]},
            {"role": "tool", "tool_call_id": "a", "content": "3"},
            {"role": "assistant", "content": "Cold."},
        ]
