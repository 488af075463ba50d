"""Claude Code's session logs. Each line becomes a message, so a reply that is still being written can be read.

`queue` finds what the user typed while the model worked, `tree` which lines the user last saw, and `speech` which of
their words are the user's or the model's.
"""

from collections import Counter
from typing import Any

from turnkeep.core.errors import InvalidArgument
from turnkeep.transcripts.claude_code.queue import with_queued_prompts
from turnkeep.transcripts.claude_code.records import Record
from turnkeep.transcripts.claude_code.speech import entries_of
from turnkeep.transcripts.claude_code.tree import Tree
from turnkeep.transcripts.entries import Abandoned, Found, skipped, text_or_none
from turnkeep.transcripts.lines import Value, records_of

_SIGNS = {"sessionId", "leafUuid", "parentUuid", "snapshot"}


def read(values: list[Value]) -> Found | None:
    if not any(_is_claude_codes(fields) for _, fields in records_of(values)):
        return None
    records = []
    for place, fields in records_of(values):
        if not isinstance(fields, dict) or "role" in fields:
            raise InvalidArgument(f"{place}: expected a Claude Code record, as on the other lines")
        records.append(Record(place, fields))
    notes = skipped(Counter(str(record.fields.get("type")) for record in records if not record.role))

    # A subagent's lines are another conversation, unless the file is that subagent's own.
    if any(record.role and not record.fields.get("isSidechain") for record in records):
        side = sum(1 for record in records if record.role and record.fields.get("isSidechain"))
        records = [record for record in records if not record.fields.get("isSidechain")]
        if side:
            notes.append(f"Skipped {side} messages of subagents' own conversations.")

    tree = Tree(with_queued_prompts(records))
    seen = tree.conversation()
    entries = entries_of(seen)
    places = {(entry.place, entry.key): position for position, entry in enumerate(entries)}
    own = sum(1 for record in seen if record.role and (record.place, record.uuid) not in places)
    if own:
        notes.append(f"Skipped {own} messages that Claude Code wrote itself.")

    abandoned = []
    for other in tree.others(seen):
        theirs = entries_of(other)
        if theirs:
            abandoned.append(Abandoned(places.get((theirs[0].place, theirs[0].key), 0), theirs))
    origin = next((record.uuid for record in records if record.role and record.uuid), "claude-code")
    return Found(entries, ["anthropic"], "Claude Code transcript", notes, origin, _title(records), abandoned)


def _is_claude_codes(fields: Any) -> bool:
    if not isinstance(fields, dict) or "role" in fields or "type" not in fields:
        return False
    return bool(_SIGNS & fields.keys()) or (fields["type"] in ("user", "assistant") and "message" in fields)


def _title(records: list[Record]) -> str | None:
    """The user's own name for it, or else the program's. A `summary` line is often about another file."""
    uuids = {record.uuid for record in records} | {None}
    for kind, name in (("custom-title", "customTitle"), ("ai-title", "aiTitle"), ("summary", "summary")):
        for record in reversed(records):
            title = text_or_none(record.fields.get(name))
            if record.fields.get("type") == kind and title and text_or_none(record.fields.get("leafUuid")) in uuids:
                return title
    return None
