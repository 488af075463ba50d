"""Claude Code's session logs. Each line becomes a message, so a reply that is still being written can be read."""

from collections import Counter
from typing import Any

from turnkeep.core.errors import InvalidArgument
from turnkeep.transcripts.entries import Entry, Found, skipped, text_or_none
from turnkeep.transcripts.lines import Value, records_of

_SPEAKERS = ("user", "assistant")
_SIGNS = {"sessionId", "leafUuid", "parentUuid", "snapshot"}

KIND = "Claude Code transcript"


def read(values: list[Value]) -> Found | None:
    records = [record for _, record in records_of(values) if isinstance(record, dict) and "role" not in record]
    if not any(r.get("type") in _SPEAKERS or ("type" in r and _SIGNS & r.keys()) for r in records):
        return None
    # A subagent's lines are another conversation, unless the file is that subagent's own.
    has_main = any(_is_message(record) and not record.get("isSidechain") for record in records)
    entries, others, side = [], Counter[str](), 0
    for place, record in records_of(values):
        if not isinstance(record, dict) or "role" in record:
            raise InvalidArgument(f"{place}: expected a Claude Code record, as on the other lines")
        if not _is_message(record):
            others[str(record.get("type"))] += 1
        elif has_main and record.get("isSidechain"):
            side += 1
        else:
            time, uuid = text_or_none(record.get("timestamp")), text_or_none(record.get("uuid"))
            entries.append(Entry(place, _body(record.get("message")), time, uuid))
    notes = skipped(others) + ([f"Skipped {side} messages of subagents' own conversations."] if side else [])
    return Found(entries, ["anthropic"], KIND, notes)


def _is_message(record: dict[str, Any]) -> bool:
    message = record.get("message")
    return record.get("type") in _SPEAKERS or (isinstance(message, dict) and "role" in message)


def _body(message: Any) -> Any:
    """The lines of one reply share `id`. The other fields are billing, and may be rewritten."""
    if not isinstance(message, dict):
        return message
    return {key: message[key] for key in ("role", "content", "id") if key in message}
