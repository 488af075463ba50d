"""Turning the lines of one conversation in a Claude Code log into messages."""

from turnkeep.transcripts.claude_code.records import Record
from turnkeep.transcripts.entries import Entry, summary_message, text_or_none, usage_or_none


def entries_of(records: list[Record]) -> list[Entry]:
    """What the user and the model said in them, with each reply's usage once."""
    entries: list[Entry] = []
    command = None  # the last slash command. It is a query only if the model answers it, as `/model` is not.
    queued: list[Entry] = []  # they wait until the reply in hand has its results
    first_lines: dict[str, int] = {}  # of each reply, the last of the lines that it opens with
    for record in records:
        if not record.role:
            continue
        if record.command:
            command = _entry(record, {"role": "user", "content": record.command})
        elif record.is_summary and not entries:
            entries.append(_entry(record, summary_message(record.text)))
        elif record.text.startswith("<local-command-stdout>"):
            command = None
        if record.body is None:
            continue
        entry = _entry(record, record.body)
        if record.is_queued:
            queued.append(entry)
            continue

        if not record.results and record.reply_id not in first_lines:
            entries += queued
            if command and record.role == "assistant":
                entries.append(command)
            queued, command = [], None
        entries.append(entry)
        if record.role == "assistant":
            _give_usage(entries, record, first_lines)
    return entries + queued


def _entry(record: Record, body: object) -> Entry:
    return Entry(record.place, body, text_or_none(record.fields.get("timestamp")), record.uuid)


def _give_usage(entries: list[Entry], record: Record, first_lines: dict[str, int]) -> None:
    """Every line of a reply repeats its usage, with more output. It goes on one: the last before any result."""
    newest = len(entries) - 1
    reply = record.reply_id or f"entry {newest}"
    holder = first_lines.setdefault(reply, newest)
    figures = [usage for usage in (usage_or_none(record.message.get("usage")), entries[holder].usage) if usage]
    if holder == newest - 1:
        entries[holder] = entries[holder]._replace(usage=None)
        holder = first_lines[reply] = newest
    if figures:
        entries[holder] = entries[holder]._replace(usage=max(figures, key=lambda usage: usage.get("output_tokens", 0)))
