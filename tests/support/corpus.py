"""Public transcripts. docs/public-data.md has their sources and layout. Tests that need them skip without them."""

import json
import os
from pathlib import Path

import pytest

# Not a TURNKEEP_ variable, since conftest.py clears those.
PUBLIC_DATA = Path(os.environ.get("PUBLIC_DATA") or Path(__file__).resolve().parents[3] / "shared").resolve()
CORPUS = PUBLIC_DATA / "corpus"

needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="the public transcripts are not on this machine")


def files(*folders):
    return [path for folder in folders for path in sorted(CORPUS.glob(f"{folder}/*.json*"))]


def load(path):
    """A JSON file's value, or a JSONL file's values as a list."""
    data = path.read_bytes()
    return [json.loads(line) for line in data.splitlines() if line] if path.suffix == ".jsonl" else json.loads(data)


SUPPORT = files("support")
CODING = files("coding")
CLAUDE_CODE = files("claude-code")
CODEX = files("codex")


def requests(format):
    """Request bodies that a provider accepted."""
    return load(CORPUS / "requests" / f"{format}.jsonl")
