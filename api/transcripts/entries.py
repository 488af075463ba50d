"""The messages found in a file: checking them, and giving them ids."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from turnkeep.core.counting.usage import Figures, is_usage, usage_of
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.messages.drafts import drafts_of
from turnkeep.core.values import Json, encode

LOG_IDS = "log_"  # how the ids made for an agent's log begin
_OTHER_IDS = "import_"


class Entry(NamedTuple):
    """One message of a file."""

    place: str  # where it stands in the file
    body: Any
    created_at: str | None = None
    key: str | None = None  # what its writer calls it, in every file that holds it
    usage: Figures | None = None


class Abandoned(NamedTuple):
    """How the conversation once went on after its first `fork` entries. It may open as the conversation goes on."""

    fork: int
    entries: list[Entry]


class Found(NamedTuple):
    """What a reader made of a file."""

    entries: list[Entry]  # the conversation as the user last saw it
    formats: Sequence[str]  # those it may be in, the likeliest first
    kind: str  # empty unless the file says what it is
    notes: list[str]
    origin: str = ""  # of an agent's log: what tells its conversation from all others
    title: str | None = None
    abandoned: Sequence[Abandoned] = ()


@dataclass(frozen=True)
class Transcript:
    """Checked, and ready for `import_transcript`. `ids`, `created_at` and `usage` have an entry for each message."""

    format: str
    messages: list[Json]
    ids: list[str]
    created_at: list[str | None]
    kind: str  # what the file is, for people
    notes: list[str]  # what was skipped
    usage: list[Figures | None] = field(default_factory=list)
    title: str | None = None
    branches: list[tuple[int, "Transcript"]] = field(default_factory=list)  # each follows that many of `messages`


def text_or_none(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def object_or_empty(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def usage_or_none(value: Any) -> Figures | None:
    if isinstance(value, dict) and value and is_usage(value):
        return usage_of(value)
    return None


def skipped(kinds: Counter[str]) -> list[str]:
    listed = ", ".join(f"{count} {kind!r:.40}" for kind, count in kinds.most_common(12))
    return [f"Skipped {kinds.total()} records that are not messages: {listed}."] if kinds else []


def summary_message(summary: str) -> Json:
    """A program's own summary of messages that the file lacks. It is neither the user's nor the model's.

    The overview knows it by its opening, and keeps it as a note. It is not pinned, so that this can happen.
    """
    return {"role": "system", "content": f"Summary of the earlier conversation:\n{summary}", "pinned": False}


def checked(entries: list[Entry], formats: Sequence[str]) -> str:
    """The first format that takes every entry. Failing that, the error of the one that took most."""
    failures: list[tuple[int, InvalidArgument]] = []
    for format in formats:
        for index, entry in enumerate(entries):
            try:
                drafts_of([entry.body], format, created_at=[entry.created_at], usage=[entry.usage])
            except InvalidArgument as error:
                failures.append((index, error))
                break
        else:
            return format
    index, worst = max(failures, key=lambda failure: (failure[0], "another format" not in failure[1].message))
    raise type(worst)(f"{entries[index].place}: {worst.message.removeprefix('messages[0]: ')}")


def family_for(found: Found) -> str:
    """How the ids of this conversation begin. A file that does not name itself is known by how it opens."""
    if found.origin:
        return LOG_IDS + _digest(found.origin, None)[:8]
    opening = ""
    for entry in found.entries:
        opening = _digest(opening, entry.body)
        if entry.body.get("role") not in ("system", "developer"):
            break
    return _OTHER_IDS + opening[:8]


def family_of(id: str) -> str:
    """What `family_for` gave the file that a stored message came from. Empty for a message with any other id."""
    return id.rpartition("_")[0] if id.startswith((LOG_IDS, _OTHER_IDS)) else ""


def identified(entries: list[Entry], format: str, family: str, after: str = "") -> dict[str, Entry]:
    """With no id or key of its own, a message is known by a digest of all so far, from the id `after` on."""
    by_id: dict[str, Entry] = {}
    for entry in entries:
        own = entry.body.get("id") if format == "native" else None
        after = own or f"{family}_{_digest(entry.key or after, entry.body)}"
        first = by_id.setdefault(after, entry)
        if first.body != entry.body:
            raise InvalidArgument(f"{entry.place}: id: {first.place} has the same id, with other content")
    return by_id


def _digest(before: str, body: Any) -> str:
    return hashlib.blake2b(encode([before, body], sort_keys=True), digest_size=8).hexdigest()
