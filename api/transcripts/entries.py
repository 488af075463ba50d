"""The messages found in a file: checking them, and giving them ids."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.messages.drafts import drafts_of
from turnkeep.core.values import Json, encode


class Entry(NamedTuple):
    place: str  # where it stands in the file
    body: Any
    created_at: str | None = None
    key: str | None = None  # what its writer calls it, in every file that holds it


class Found(NamedTuple):
    entries: list[Entry]
    formats: Sequence[str]  # those it may be in, the likeliest first
    kind: str  # empty unless the file says what it is
    notes: list[str]
    origin: str = ""  # the conversation's own id


@dataclass(frozen=True)
class Transcript:
    """Checked, and ready for `import_transcript`."""

    format: str
    messages: list[Json]
    ids: list[str]
    created_at: list[str | None]
    kind: str  # what the file is, for people
    notes: list[str]  # what was skipped


def text_or_none(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def skipped(kinds: Counter[str]) -> list[str]:
    listed = ", ".join(f"{count} {kind!r:.40}" for kind, count in kinds.most_common(12))
    return [f"Skipped {kinds.total()} records that are not messages: {listed}."] if kinds else []


def checked(entries: list[Entry], formats: Sequence[str]) -> str:
    """The first format that takes every entry. Failing that, the error of the one that took most."""
    failures: list[tuple[int, InvalidArgument]] = []
    for format in formats:
        for index, entry in enumerate(entries):
            try:
                drafts_of([entry.body], format, created_at=[entry.created_at])
            except InvalidArgument as error:
                failures.append((index, error))
                break
        else:
            return format
    index, worst = max(failures, key=lambda failure: (failure[0], "another format" not in failure[1].message))
    raise type(worst)(f"{entries[index].place}: {worst.message.removeprefix('messages[0]: ')}")


def identified(entries: list[Entry], format: str, origin: str) -> dict[str, Entry]:
    """With no id or key of its own, a message is known by its position, a dot, and a digest of all so far."""
    by_id: dict[str, Entry] = {}
    chain, opening = origin, _digest(origin, entries[0].body)[:8]
    for index, entry in enumerate(entries):
        chain = _digest(chain, entry.body)
        made = _digest(entry.key, entry.body) if entry.key else f"{opening}_{index}.{chain[:12]}"
        id = own_id(entry.body, format) or f"import_{made}"
        first = by_id.setdefault(id, entry)
        if first.body != entry.body:
            raise InvalidArgument(f"{entry.place}: id: {first.place} has the same id, with other content")
    return by_id


def own_id(message: Json, format: str) -> str | None:
    return message.get("id") if format == "native" else None


def position_of(id: str) -> str:
    return id.partition(".")[0]


def in_variant(id: str, variant: int) -> str:
    return id.replace(".", f"_v{variant}.") if variant else id


def _digest(before: str, body: Any) -> str:
    return hashlib.blake2b(encode([before, body], sort_keys=True), digest_size=12).hexdigest()
