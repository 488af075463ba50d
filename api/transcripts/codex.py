"""Codex's rollout logs: Responses items, among events that repeat them for the screen."""

from collections import Counter

from turnkeep.core.errors import InvalidArgument
from turnkeep.transcripts.entries import Entry, Found, skipped, text_or_none
from turnkeep.transcripts.lines import Value, records_of

_RECORDS = ("session_meta", "response_item", "event_msg", "turn_context")
_NOT_FOR_THE_MODEL = ("ghost_snapshot", "other")


def read(values: list[Value]) -> Found | None:
    records = [record for _, record in records_of(values) if isinstance(record, dict)]
    # Early versions wrote a header, and then the items bare.
    bare = bool(records) and records[0].keys() >= {"id", "timestamp"} and not records[0].keys() & {"type", "role"}
    bare = bare and not records[0].keys() & {"messages", "input"}
    if not bare and not any(record.get("type") in _RECORDS and "payload" in record for record in records):
        return None
    entries, others = [], Counter[str]()
    origin = text_or_none(records[0]["id"]) if bare else None
    for place, record in records_of(values):
        if not isinstance(record, dict) or ("role" in record and not bare):
            raise InvalidArgument(f"{place}: expected a Codex record, as on the other lines")
        kind, item = record.get("type", "state"), record.get("payload", record if bare else None)
        inner = item if isinstance(item, dict) else {}
        if kind == "session_meta":
            origin = origin or text_or_none(inner.get("id"))
        if inner.get("type") in _NOT_FOR_THE_MODEL:
            others[inner["type"]] += 1
        elif kind == "response_item" or (bare and record.keys() & {"type", "role"}):
            entries.append(Entry(place, item, text_or_none(record.get("timestamp"))))
        else:
            others[str(kind)] += 1
    return Found(entries, ["responses"], "Codex transcript", skipped(others), origin or "")
