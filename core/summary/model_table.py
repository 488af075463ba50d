"""How many tokens each well-known model takes and gives.

litellm knows, but takes seconds to import, which neither a commit nor a budget should wait for. So `model_table.json`
has its figures for chat models. They are from litellm's `model_cost` (Copyright (c) 2023 Berri AI), and
`model_table.LICENSE` has the terms. litellm's own file is no public interface, is 6 MB to parse, and would give
processes with different versions of litellm different contexts. After raising litellm's version, write the copy again:

    python -m turnkeep.core.summary.model_table
"""

import json
from functools import cache
from importlib.metadata import version
from pathlib import Path

import msgspec

from turnkeep.core.summary.guest_litellm import as_guest

_FILE = Path(__file__).resolve().with_name("model_table.json")


class ModelLimits(msgspec.Struct, frozen=True, array_like=True):
    max_input_tokens: int | None = None
    max_output_tokens: int | None = None


class _Table(msgspec.Struct):
    litellm: str  # the version that it was taken from
    models: dict[str, ModelLimits]


def model_limits(model: str) -> ModelLimits:
    """The name may have a `provider/` before it."""
    models = _shipped().models
    return models.get(model) or models.get(model.partition("/")[2]) or ModelLimits()


def installed_limits() -> dict[str, ModelLimits]:
    """Imports litellm."""
    with as_guest() as litellm:
        entries = dict(litellm.model_cost)
    found = {}
    for name, entry in entries.items():
        window = entry.get("max_input_tokens")
        if entry.get("mode") in ("chat", "responses", "completion") and isinstance(window, int | float):
            found[name] = ModelLimits(int(window), int(entry.get("max_output_tokens") or 0) or None)
    return found


@cache
def _shipped() -> _Table:
    return msgspec.json.decode(_FILE.read_bytes(), type=_Table)


if __name__ == "__main__":
    rows = (f'"{name}":{msgspec.json.encode(limits).decode()}' for name, limits in sorted(installed_limits().items()))
    _FILE.write_text(f'{{"litellm":{json.dumps(version("litellm"))},"models":{{\n' + ",\n".join(rows) + "\n}}\n")
