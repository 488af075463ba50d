"""Codex's rollout logs: Responses items, among events that repeat them for the screen.

The log only grows. `thread_rolled_back` takes back the last Turns, which become a branch. `compacted` says what the
model was sent from then on, but the user still sees all that came before, so it counts only where the file lacks that.

Codex gives the model its environment and the project's rules in the user's role. Before the first query, they are kept
as developer messages. Later ones are left out, with its other notices.
"""

import re
from collections import Counter
from typing import Any

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.values import Json
from turnkeep.transcripts.entries import (
    Abandoned,
    Entry,
    Found,
    object_or_empty,
    skipped,
    summary_message,
    text_or_none,
    usage_or_none,
)
from turnkeep.transcripts.lines import Value, records_of

_RECORDS = ("session_meta", "response_item", "event_msg", "turn_context")
_NOT_FOR_THE_MODEL = ("ghost_snapshot", "other")
_RULES = re.compile(r"\s*(?:# AGENTS\.md instructions\b|<(?:environment_context|user_instructions)>)", re.IGNORECASE)
_NOTICE = re.compile(
    r"\s*(?:<(?:skill|turn_aborted|user_shell_command|user_action|subagents|hook_prompt|goal_context|codex_\w+"
    r"|external_\w+|\w*plugins|\w+_notification)[\s>]"
    r"|Warning: (?:apply_patch was requested via|The maximum number of unified exec))",
    re.IGNORECASE,
)
_IMAGE_TAG = re.compile(r"</?image(?: [^>]*)?>")
_DEVELOPER_NOTICE = re.compile(r"\s*<[\w ]+>")
_SUMMARY = "Another language model started to solve this problem"
_IDE_CONTEXT, _IDE_REQUEST = "# Context from my IDE setup:", "## My request for Codex:"


def read(values: list[Value]) -> Found | None:
    records = [record for _, record in records_of(values) if isinstance(record, dict)]
    # Early versions wrote a header, and then the items bare.
    bare = bool(records) and records[0].keys() >= {"id", "timestamp"} and not records[0].keys() & {"type", "role"}
    bare = bare and not records[0].keys() & {"messages", "input"}
    if not bare and not any(record.get("type") in _RECORDS and "payload" in record for record in records):
        return None
    thread = _Thread()
    origin = text_or_none(records[0]["id"]) if bare else None
    for place, record in records_of(values):
        if not isinstance(record, dict) or ("role" in record and not bare):
            raise InvalidArgument(f"{place}: expected a Codex record, as on the other lines")
        kind, payload = record.get("type", "state"), record.get("payload", record if bare else None)
        entry = Entry(place, payload, text_or_none(record.get("timestamp")))
        if kind == "response_item" or (bare and record.keys() & {"type", "role"}):
            thread.add(entry)
            continue
        thread.others[str(kind)] += 1
        if kind == "session_meta":
            origin = origin or text_or_none(object_or_empty(payload).get("id"))
        elif kind == "compacted":
            thread.compact(entry)
        elif kind == "event_msg":
            thread.take_event(place, object_or_empty(payload))
    notes = skipped(thread.others)
    if thread.notices:
        notes.append(f"Skipped {thread.notices} messages that Codex wrote itself.")
    return Found(
        thread.entries, ["responses"], "Codex transcript", notes, origin or "codex", thread.title, thread.abandoned
    )


class _Thread:
    """The conversation, as far as the log has been read."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.abandoned: list[Abandoned] = []
        self.title: str | None = None
        self.others = Counter[str]()
        self.notices = 0
        self._queries: list[int] = []  # where each Turn starts in `entries`
        self._reply: int | None = None  # the item that the next usage is for
        self._total: Any = None

    def add(self, entry: Entry) -> None:
        item = object_or_empty(entry.body)
        role, kind = item.get("role"), item.get("type")
        if kind in _NOT_FOR_THE_MODEL:
            self.others[kind] += 1
        elif role == "user" and isinstance(item.get("content"), str | list):
            self._add_from_user(entry)
        elif role == "developer" and self._queries and _DEVELOPER_NOTICE.match(_text_of(item)):
            self.notices += 1
        else:
            if role == "assistant" or (role is None and "call_id" in item and str(kind).endswith("_call")):
                self._reply = len(self.entries)
            self.entries.append(entry)

    def _add_from_user(self, entry: Entry) -> None:
        blocks = _blocks_of(entry.body)
        if _text_of(entry.body).startswith(_SUMMARY):
            self._add_summary(entry, _text_of(entry.body))
            return
        rules = [block for block in blocks if _RULES.match(_text_in(block))]
        said = [_as_typed(block) for block in blocks if not _is_codexs(_text_in(block))]
        is_opening = bool(rules) and not self._queries
        if is_opening:
            self.entries.append(entry._replace(body=entry.body | {"role": "developer", "content": rules}))
        if said:
            self._queries.append(len(self.entries))
            self.entries.append(entry if said == blocks else entry._replace(body=entry.body | {"content": said}))
        elif not is_opening:
            self.notices += 1

    def _add_summary(self, entry: Entry, summary: str) -> None:
        if self._reply is None and not any(object_or_empty(e.body).get("role") == "assistant" for e in self.entries):
            self.entries.append(entry._replace(body=summary_message(summary)))
        else:
            self.notices += 1

    def compact(self, entry: Entry) -> None:
        payload = object_or_empty(entry.body)
        summary = text_or_none(payload.get("message")) or ""
        if self._queries:
            # The summary is logged first as a reply, which the user never saw.
            last = object_or_empty(self.entries[-1].body)
            words = _text_of(last).strip()
            if last.get("role") == "assistant" and words and f"\n{summary.rstrip()}".endswith(f"\n{words}"):
                self.entries.pop()
                self.notices += 1
                self._reply = None
        elif isinstance(payload.get("replacement_history"), list):
            for item in payload["replacement_history"]:
                self.add(entry._replace(body=item))
        elif summary:
            self._add_summary(entry, summary)

    def take_event(self, place: str, event: Json) -> None:
        kind = event.get("type")
        if kind == "thread_name_updated":
            self.title = text_or_none(event.get("thread_name"))
        elif kind == "token_count":
            self._count(object_or_empty(event.get("info")))
        elif kind == "thread_rolled_back":
            turns = event.get("num_turns")
            if type(turns) is not int or turns < 0:
                raise InvalidArgument(f"{place}: num_turns: expected a count of Turns, got {turns!r:.40}")
            self._roll_back(min(turns, len(self._queries)))

    def _count(self, info: Json) -> None:
        """The event is repeated whenever rate limits change. It tells of a new request only if the total has moved."""
        usage, total = usage_or_none(info.get("last_token_usage")), info.get("total_token_usage")
        if usage is None or (total is not None and total == self._total):
            return
        self._total = total
        if self._reply is not None:
            self.entries[self._reply] = self.entries[self._reply]._replace(usage=usage)
            self._reply = None

    def _roll_back(self, turns: int) -> None:
        if not turns:
            return
        fork = self._queries[-turns]
        # An earlier branch that departs within these Turns now departs where they start.
        for index, earlier in enumerate(self.abandoned):
            if earlier.fork > fork:
                self.abandoned[index] = Abandoned(fork, self.entries[fork : earlier.fork] + earlier.entries)
        self.abandoned.append(Abandoned(fork, self.entries[fork:]))
        del self.entries[fork:], self._queries[-turns:]
        self._reply = None


def _is_codexs(text: str) -> bool:
    return bool(_RULES.match(text) or _NOTICE.match(text) or _IMAGE_TAG.fullmatch(text))


def _as_typed(block: Any) -> Any:
    """Without the list of open files that the editor extension puts before a request."""
    text = _text_in(block)
    if text.lstrip().startswith(_IDE_CONTEXT) and _IDE_REQUEST in text:
        return block | {"text": text.rpartition(_IDE_REQUEST)[2].strip()}
    return block


def _blocks_of(item: Json) -> list[Any]:
    content = item.get("content")
    if isinstance(content, str):
        return [{"type": "input_text", "text": content}]
    return content if isinstance(content, list) else []


def _text_in(block: Any) -> str:
    return text_or_none(object_or_empty(block).get("text")) or ""


def _text_of(item: Json) -> str:
    return "".join(map(_text_in, _blocks_of(item)))
