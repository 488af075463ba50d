"""Fuzzes a reader with atheris: `python tests/chaos/fuzz.py log|transcripts -max_total_time=180`."""

import json
import random
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from zlib import crc32

import atheris

with atheris.instrument_imports(include=["turnkeep"]):
    from turnkeep import TurnkeepError
    from turnkeep.core.messages.drafts import drafts_of
    from turnkeep.core.messages.message import Message
    from turnkeep.core.store.files import lines, recovery
    from turnkeep.transcripts import parse_transcript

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
WHEN = {"timestamp": "2026-01-01T00:00:00Z"}
CLAUDE_CODE = [
    {"type": body["role"], "uuid": f"u{n}", "parentUuid": f"u{n - 1}", "sessionId": "s", "message": body, **WHEN}
    for n, body in enumerate(ANTHROPIC)
]
CODEX = [{"type": "session_meta", "payload": {"id": "s"}, **WHEN}]
CODEX += [{"type": "response_item", "payload": item, **WHEN} for item in RESPONSES]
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
            drafts_of(transcript.messages, transcript.format, transcript.ids, False, transcript.created_at)
        except TurnkeepError as error:
            raise AssertionError("a transcript that was read cannot be appended") from error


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


def transcripts():
    for values in (OPENAI, ANTHROPIC, RESPONSES, NATIVE, CLAUDE_CODE, CODEX):
        yield "\n".join(map(json.dumps, values)).encode()
        yield json.dumps(values).encode()
    yield json.dumps({"model": "m", "system": "Be brief.", "messages": ANTHROPIC}).encode()
    yield json.dumps({"model": "m", "instructions": "Be brief.", "input": RESPONSES}).encode()


TARGETS = {
    "log": (read_log, [lines.documents(LOG), lines.documents(LOG)[:-40] + b"\t" * 30 + b"\0" * 9 + b"\n"]),
    "transcripts": (read_transcript, list(transcripts())),
}

if __name__ == "__main__":
    target, seeds = TARGETS[sys.argv[1]]
    corpus = Path(tempfile.mkdtemp(prefix="turnkeep-fuzz-"))
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    arguments = [sys.argv[0], str(corpus), f"-artifact_prefix={corpus}/", *sys.argv[2:]]
    atheris.Setup(arguments, target, custom_mutator=with_odd_value)
    atheris.Fuzz()
