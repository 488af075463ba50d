"""What a model, or a user's own summariser, answers; how the answer is checked; and how code merges it."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from typing import Any

import msgspec
from msgspec import Struct

from turnkeep.core.context.shorten.text import shorten_end
from turnkeep.core.messages import tokens
from turnkeep.core.messages.message import Message, iso_time
from turnkeep.core.summary import overview
from turnkeep.core.summary.contract import Job, Memory, Outcome, SummaryFailed
from turnkeep.core.summary.hollow import says_nothing_of
from turnkeep.core.summary.masking import mask
from turnkeep.core.summary.mentions import one_line
from turnkeep.core.summary.notes import Notes
from turnkeep.core.summary.sections import ITEM_TOKENS, Sections, items_in, joined
from turnkeep.core.values import Json, cleaned, to_text

ADDITIONS = ("goals", "instructions", "facts", "done", "failed", "open")
MAX_MEMORIES = 50

MAX_WITHDRAWN = 5

_LISTS = len(ADDITIONS) + 4
_CHARS_PER_TOKEN = 2.5  # of an answer, with its JSON syntax

_LEAST_TRUSTED_FIRST = ("instructions", "open", "failed", "done", "goals", "facts")

_WRAPPING = re.compile(r"\A\s*(?:<think>.*?</think>\s*)?(?:```(?:json)?)?", re.DOTALL)
_SAYS_SOMETHING = re.compile(r"\w")

# What a model writes when it has nothing to say, or will not say it.
_PLACEHOLDER = re.compile(
    r"\W*(?:none|null|n/a|nothing(?: (?:new|to \w+))?|unknown|无|暂无(?:摘要)?|なし"
    r"|(?:there is )?no (?:\w+ )?(?:summary|content|information|conversation|messages|notes)"
    r"(?: (?:is |was |were )?(?:available|provided|found|given|needed|to \w+))?"
    r"|summary (?:is )?(?:unavailable|not available)|error generating summary.*"
    r"|(?:(?:i['’]m )?sorry,? (?:but )?)?(?:i (?:cannot|can['’]t|am unable to)|unable to)"
    r" (?:summari[sz]e|help|assist).*)\W*",
    re.IGNORECASE,
)
_USERS_OWN = ("goals", "instructions")  # only the user, or a system message, can overtake these


class Withdrawal(Struct, frozen=True):
    """Takes back a note that a message has overtaken."""

    note: str  # copied from the notes so far
    source: int | str  # that message: 3 or "m3" for the one under [m3]
    replacement: str = ""


class ProposedMemory(Struct, frozen=True):
    type: str
    text: str
    sources: Sequence[int | str] = ()  # messages of the transcript: 3 or "m3" for the one under [m3]
    date: str = ""  # YYYY-MM-DD; by default, the day of its last source


class Proposal(Struct, frozen=True):
    """Changes to the overview. The first six lists add to their sections. No answer can erase much."""

    goals: Sequence[str] = ()
    instructions: Sequence[str] = ()
    facts: Sequence[str] = ()
    done: Sequence[str] = ()
    failed: Sequence[str] = ()
    open: Sequence[str] = ()
    resolved: Sequence[str] = ()  # items of the Open section that no longer are
    checkpoint: str = ""  # the progress that these messages made on the unfinished Turn
    memories: Sequence[ProposedMemory] = ()
    withdrawn: Sequence[Withdrawal] = ()


def schema(job: Job, reply_tokens: int) -> Json:
    """Every list and string is bounded, so that a small model stops before its output limit."""
    item_chars, checkpoint_chars = max(60, min(240, reply_tokens // 8)), min(1200, reply_tokens // 3)
    items = max(1, min(12, int(reply_tokens * _CHARS_PER_TOKEN - checkpoint_chars) // (_LISTS * item_chars)))
    text = {"type": "string", "maxLength": item_chars}

    def listed(item: Json, most: int = items) -> Json:
        return {"type": "array", "items": item, "maxItems": most}

    def record(properties: Json) -> Json:
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}

    properties: Json = {key: listed(text) for key in (*ADDITIONS, "resolved")} if job.wants_overview else {}
    source = {"type": "integer", "minimum": 1, "maximum": max(1, len(job.messages))}
    if job.wants_overview:
        withdrawal = record({"note": text, "source": source, "replacement": text})
        properties["withdrawn"] = listed(withdrawal, min(items, MAX_WITHDRAWN))
    if job.wants_overview and job.anchor:
        properties["checkpoint"] = {"type": "string", "maxLength": checkpoint_chars}
    if job.memory_types:
        day = {"type": "string", "maxLength": 10}
        sources = listed(source, 3) | {"minItems": 1}
        kind = {"type": "string", "enum": list(job.memory_types)}
        properties["memories"] = listed(record({"type": kind, "text": text, "sources": sources, "date": day}))
    return record(properties)


def parsed(answer: Any, max_tokens: int) -> Proposal:
    """Raises SummaryFailed for an answer that is blank, oversized or malformed. The cause never quotes it."""
    try:
        text = answer if isinstance(answer, str) else to_text(answer)
        if not text.strip():
            raise SummaryFailed("bad_answer", "the summariser's answer was blank")
        if tokens.exceeds(text, max_tokens):
            raise SummaryFailed("bad_answer", f"the summariser's answer was over {max_tokens} tokens")
        data = json.loads(_WRAPPING.sub("", text).strip().removesuffix("```"), strict=False)
        if not isinstance(data, dict) or data.keys().isdisjoint(Proposal.__struct_fields__):
            raise ValueError
        return msgspec.convert(cleaned({key: value for key, value in data.items() if value is not None}), Proposal)
    except (ValueError, TypeError, RecursionError, msgspec.MsgspecError):
        raise SummaryFailed("bad_answer", "the summariser's answer did not follow the schema") from None


def merged(job: Job, proposal: Proposal, summariser: str) -> Outcome:
    memories = tuple(dict.fromkeys(_memories(job, proposal.memories)))[:MAX_MEMORIES]
    if not job.wants_overview:
        return Outcome("", "", memories, summariser)
    # A looping model says one thing under every heading. It is kept once, and not as the user's instruction.
    homes = {item: key for key in _LEAST_TRUSTED_FIRST for item in _items(getattr(proposal, key))}
    additions = {key: [item for item, home in homes.items() if home == key] for key in ADDITIONS}
    progress = _items(items_in(mask(proposal.checkpoint)))
    earlier = overview.parse(job.overview).sections
    kept = _without_withdrawn(job, earlier, proposal.withdrawn)
    if not any(additions.values()) and not (job.anchor and progress) and kept == earlier:
        raise SummaryFailed("bad_answer", "the summariser's answer said nothing about the messages")
    if job.anchor and not progress:
        raise SummaryFailed("bad_answer", "the summariser's answer had no checkpoint")
    if not any(additions.values()):
        additions["done"] = progress  # a checkpoint ends with its Turn
    resolved = {_plain(item) for item in _items(proposal.resolved)}
    was_open = kept.get("open", [])
    additions["done"] += [f"Resolved: {item}" for item in was_open if _plain(item) in resolved]
    kept["open"] = [item for item in was_open if _plain(item) not in resolved]
    is_hollow = says_nothing_of([item for items in additions.values() for item in items], job.messages)
    sections = Notes(overview.unpinned(job.messages)).after(joined(kept, additions), reports=is_hollow)
    checkpoint = overview.extended_checkpoint(job.checkpoint, progress) if job.anchor else ""
    return Outcome(overview.written(job, sections), checkpoint, memories, summariser)


def _without_withdrawn(job: Job, earlier: Sections, withdrawals: Sequence[Withdrawal]) -> dict[str, list[str]]:
    """A withdrawal counts if its note exists and it cites a message of this call whose author could overtake that note.

    So a tool's output cannot lift a rule, and a model that runs wild costs only a few notes. Quotes are no notes.
    """
    sections = {key: list(items) for key, items in earlier.items()}
    left = MAX_WITHDRAWN
    for withdrawal in withdrawals:
        source = _cited(job, withdrawal.source)
        note = _plain(one_line(withdrawal.note).removeprefix("- "))
        if source is None or not left:
            continue
        for key, items in sections.items():
            others = [item for item in items if _plain(item) != note]
            if others != items and (key not in _USERS_OWN or source.kind == "user_query" or source.role == "system"):
                items[:] = others + _items([withdrawal.replacement])
                left -= 1
                break
    return sections


def _cited(job: Job, citation: int | str) -> Message | None:
    number = str(citation).strip("[m] ")
    if number.isdecimal() and len(number) < 10 and 1 <= int(number) <= len(job.messages):
        return job.messages[int(number) - 1]
    return None


def _items(texts: Iterable[str]) -> list[str]:
    lines = (one_line(mask(text)).removeprefix("- ") for text in texts)
    said = (line for line in lines if _SAYS_SOMETHING.search(line) and not _PLACEHOLDER.fullmatch(line))
    return [shorten_end(line, ITEM_TOKENS) for line in said]


def _plain(item: str) -> str:
    return item.casefold().rstrip(".。 ")


def _memories(job: Job, proposed: Sequence[ProposedMemory]) -> Iterator[Memory]:
    """One that cites no message of this call is dropped: it was made up, or an earlier call has it already."""
    for memory in proposed:
        cited = (_cited(job, citation) for citation in memory.sources)
        sources = {message.id: message for message in cited if message}
        if sources and memory.type in job.memory_types:
            for text in _items([memory.text]):
                day = _day(memory.date) or day_of(max(sources.values(), key=lambda message: message.seq))
                yield Memory(memory.type, text, day, tuple(sources))


def day_of(message: Message) -> str:
    """A host may put any text in `created_at`."""
    return _day(message.timestamp) or iso_time(message.at)[:10]


def _day(text: str) -> str:
    try:
        return date.fromisoformat(text[:10]).isoformat()
    except ValueError:
        return ""
