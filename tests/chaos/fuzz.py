"""Fuzzes a reader with atheris: `python tests/chaos/fuzz.py TARGET -max_total_time=180`. `TARGETS` names them."""

import base64
import io
import json
import logging
import random
import struct
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from zlib import crc32

import atheris
import pypdf

with atheris.instrument_imports(include=["turnkeep"]):
    from turnkeep import TurnkeepError
    from turnkeep.core.counting.overflow import overflow_of
    from turnkeep.core.counting.usage import usage_of
    from turnkeep.core.formats import FORMATS
    from turnkeep.core.messages import media
    from turnkeep.core.messages.drafts import drafts_of
    from turnkeep.core.messages.message import Message
    from turnkeep.core.redaction.masker import Masker
    from turnkeep.core.store.files import lines, recovery
    from turnkeep.core.summary import overview, quotes
    from turnkeep.core.sync.align import Match, extend
    from turnkeep.core.sync.normal_form import form_of
    from turnkeep.transcripts import parse_transcript
    from turnkeep.transcripts.lines import zstd

CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": '{"q":1}'}}
OPENAI = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": "x"}}]},
    {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "Found"},
]
USE = {"type": "tool_use", "id": "t1", "name": "look", "input": {"q": 1}}
ANTHROPIC = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": "s"}, USE]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": "Found"}]},
]
RESPONSES = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "reasoning", "id": "rs_1", "summary": []},
    {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c1", "output": "Found"},
]
NATIVE = [{"id": "m1", "role": "user", "parts": [{"type": "text", "text": "Hi"}], "created_at": "2026-01-01"}]
USAGES = [
    {"input_tokens": 9, "cache_read_input_tokens": 5, "output_tokens": 3, "iterations": [{}, {}]},
    {"prompt_tokens": 9, "completion_tokens": 3, "completion_tokens_details": {"reasoning_tokens": 2}},
    {"promptTokenCount": 9, "candidatesTokenCount": 3, "thoughtsTokenCount": 2},
]
WHEN = {"timestamp": "2026-01-01T00:00:00Z"}
CLAUDE_CODE = [
    {"type": body["role"], "uuid": f"u{n}", "parentUuid": f"u{n - 1}", "sessionId": "s", "message": body, **WHEN}
    for n, body in enumerate(ANTHROPIC)
]
CLAUDE_CODE += [
    {"type": "queue-operation", "operation": "enqueue", "content": "Also", "sessionId": "s"},
    {"type": "queue-operation", "operation": "remove", "content": "Also", "sessionId": "s"},
    {"type": "attachment", "uuid": "a", "parentUuid": "u2", "attachment": {"type": "queued_command", "prompt": "Also"}},
    {"type": "system", "subtype": "compact_boundary", "uuid": "b", "parentUuid": None, "logicalParentUuid": "a"},
    {"type": "user", "uuid": "s", "parentUuid": "b", "isCompactSummary": True, "message": ANTHROPIC[0]},
    {"type": "user", "uuid": "c", "parentUuid": "s", "message": {"content": "<command-name>/init</command-name>"}},
    {"type": "assistant", "uuid": "r", "parentUuid": "u0", "message": ANTHROPIC[1] | {"id": "m", "usage": USAGES[0]}},
    {"type": "summary", "summary": "Looking", "leafUuid": "r"},
]
TOOL_PART = {"type": "tool-look", "toolCallId": "c1", "state": "output-available", "input": {}, "output": [1]}
VERCEL = [
    {"id": "1", "role": "user", "parts": [{"type": "file", "mediaType": "image/png", "url": "x"}]},
    {"id": "2", "role": "assistant", "parts": [{"type": "step-start"}, TOOL_PART, {"type": "text", "text": "Found"}]},
    {"role": "assistant", "content": "", "toolInvocations": [{"toolCallId": "c2", "toolName": "look", "args": {}}]},
]
CODEX = [{"type": "session_meta", "payload": {"id": "s"}, **WHEN}]
CODEX += [{"type": "response_item", "payload": item, **WHEN} for item in RESPONSES]
CODEX += [
    {"type": "event_msg", "payload": {"type": "token_count", "info": {"last_token_usage": USAGES[0]}}},
    {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}},
    {"type": "compacted", "payload": {"message": "So far", "replacement_history": RESPONSES[:1]}},
]
ODD = [None, True, 0, -1, 1.5, "", "x", "\ud800", [], [None], [[]], {}, {"type": None}, {"type": []}, [{}]]

LOG = [
    Message(n + 1, f"m{n}", body["role"], "openai", body, 5, 1.0, batch=(n - 1, 3) if n else None)
    for n, body in enumerate(OPENAI)
]


def read_log(data):
    """A checksum would stop nearly every mutation at the door, so each input is also read with them put right."""
    resealed = [
        line[:-18] + b',"crc":"%08x"}' % crc32(line[:-18]) if line.endswith(b'"}') else line
        for line in data.split(b"\n")
    ]
    for log in (data, b"\n".join(resealed)):
        for may_be_torn in (True, False):
            found = recovery.scan(log, may_be_torn=may_be_torn)
            seqs = [message.seq for message in found.messages]
            assert seqs == sorted(set(seqs)) and 0 <= found.last_batch <= found.end <= len(log)
            assert not seqs or log[found.end - 1 : found.end] == b"}"
            recovery.gaps_in(found, "log", 1)


def read_transcript(data):
    with suppress(TurnkeepError):
        transcript = parse_transcript(data)
        try:
            for part in (transcript, *(branch for _, branch in transcript.branches)):
                drafts_of(part.messages, part.format, part.ids, False, part.created_at, usage=part.usage)
        except TurnkeepError as error:
            raise AssertionError("a transcript that was read cannot be appended") from error


def values_in(data):
    for row in data.split(b"\n"):
        with suppress(ValueError, RecursionError):
            yield json.loads(row)


def drafts_in(data, format):
    for value in values_in(data):
        with suppress(TurnkeepError):
            yield from drafts_of([value], format)


def align(data):
    """Any list that can be stored is the same as itself, or a sync of it would never settle."""
    for format in FORMATS:
        forms = [form_of(draft.role, draft.parts, draft.body) for draft in drafts_in(data, format)]
        match = Match(0, 0)
        extend(match, forms, forms, keep_steps=True)
        assert match.sent == match.stored == len(match.holders) == len(forms)


def read_usage(data):
    for value in values_in(data):
        with suppress(TurnkeepError):
            figures = usage_of(value)
            assert all(type(count) is int and count > 0 for count in figures.values())


def read_overflow(data):
    for error, status in ((data, 400), (data, 429), (ValueError(data.decode(errors="replace")), None)):
        assert all(figure is None or figure > 0 for figure in overflow_of(error, status) or ())


def measure_media(data):
    url = "data:application/octet-stream;base64," + base64.b64encode(data).decode()
    for text in (url, data.decode(errors="replace")):
        assert 0 < media.image_tokens(text) <= 3000
        assert media.file_tokens(text) > 0


def read_overview(data):
    """The quotes that are read, written again, read the same."""
    said = overview.parse(data.decode(errors="surrogateescape")).quotes
    written = "\n".join(quote.lines for quote in said)
    assert len(quotes.read_quotes(written.splitlines())) == len(said)
    for quote in said:
        quotes.sentences_of(quote.text)


def mask(data):
    """The first line is the text to redact. A message that holds it stays a message."""
    first, _, rest = data.partition(b"\n")
    secret = first.decode(errors="replace")
    if not secret.strip():
        return
    masker = Masker(secret)
    assert secret not in masker.text(f"{secret}{rest.decode(errors='replace')}{secret}")
    masker.raw(rest)
    for format in FORMATS:
        for draft in drafts_in(rest, format):
            assert FORMATS[format].parse(masker.body(draft.body))[0] == draft.role


def with_odd_value(data, max_size, seed):
    """Mutating bytes seldom changes the type of a value and leaves the JSON whole, so half the mutations do that."""
    rng, rows = random.Random(seed), data.split(b"\n")
    with suppress(ValueError, RecursionError):
        row = rng.randrange(len(rows))
        holder, key = (root := [json.loads(rows[row])]), 0
        while isinstance(inner := holder[key], dict | list) and inner and rng.random() < 0.8:
            holder, key = inner, rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
        if seed % 2:
            holder[key] = rng.choice([*ODD, *OPENAI, *ANTHROPIC, *RESPONSES])
            rows[row] = json.dumps(root[0], separators=(",", ":")).encode()
            return b"\n".join(rows)[:max_size]
    return atheris.Mutate(data, max_size)


def jsonl(values):
    return "\n".join(map(json.dumps, values)).encode()


def media_files():
    yield b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 640, 480) + b"\x08\x02\0\0\0"
    yield b"GIF89a" + struct.pack("<HH", 640, 480) + bytes(30)
    yield b"\xff\xd8\xff\xe0\0\x10JFIF" + bytes(10) + b"\xff\xc0\0\x11\x08" + struct.pack(">HH", 480, 640) + bytes(20)
    yield b"RIFF\0\0\0\0WEBPVP8X" + bytes(8) + b"\x7f\x02\0\xdf\x01\0" + bytes(10)
    writer, pdf = pypdf.PdfWriter(), io.BytesIO()
    writer.add_blank_page(10, 10)
    writer.write(pdf)
    yield pdf.getvalue()


def transcripts():
    yield zstd.compress(jsonl(CODEX))
    for values in (OPENAI, ANTHROPIC, RESPONSES, NATIVE, CLAUDE_CODE, CODEX, VERCEL):
        yield jsonl(values)
        yield json.dumps(values).encode()
    yield json.dumps({"model": "m", "system": "Be brief.", "messages": ANTHROPIC}).encode()
    yield json.dumps({"model": "m", "instructions": "Be brief.", "input": RESPONSES}).encode()


CHATS = [jsonl(values) for values in (OPENAI, ANTHROPIC, RESPONSES, NATIVE)]
OVERFLOWS = [
    b"prompt is too long: 210,000 tokens > 200000 maximum",
    b"This model's maximum context length is 8192 tokens. However, you requested 9000 tokens (8000 in the messages, "
    b"1000 in the completion).",
    b"Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 31538.",
]
OVERVIEWS = [
    f'{quotes.HEADING}\n- User Ada (asked "Go?"): No.\n  Not yet.\n- System: Hush\n## Notes\n- x'.encode(),
    f"{overview.BUILT_IN_LABEL}\n## Open\n- Ask\n{quotes.INCOMPLETE}".encode(),
]

TARGETS = {
    "log": (read_log, [lines.documents(LOG), lines.documents(LOG)[:-40] + b"\t" * 30 + b"\0" * 9 + b"\n"]),
    "transcripts": (read_transcript, list(transcripts())),
    "sync": (align, CHATS),
    "usage": (read_usage, [jsonl(USAGES)]),
    "overflow": (read_overflow, OVERFLOWS),
    "media": (measure_media, list(media_files())),
    "overview": (read_overview, OVERVIEWS),
    "masker": (mask, [secret + b"\n" + chat for secret in (b"Found", b'"q":1') for chat in CHATS]),
}

if __name__ == "__main__":
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    target, seeds = TARGETS[sys.argv[1]]
    corpus = Path(tempfile.mkdtemp(prefix="turnkeep-fuzz-"))
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    arguments = [sys.argv[0], str(corpus), f"-artifact_prefix={corpus}/", *sys.argv[2:]]
    atheris.Setup(arguments, target, custom_mutator=with_odd_value)
    atheris.Fuzz()
