"""The overview: what stands in for old messages. It has three parts, in order of worth.

1. The user's own words (`quotes`). They are a small part of an agent's history, and the only part that no tool can
   fetch again. They are quoted, whichever summariser is in use, so no model can bend them.
2. The ledger (`ledger`): identifiers, each with the values that tell it from others like it.
3. Notes (`sections`), taken by code (`notes`) or proposed by a model (`proposal`).

Each overview is the one before it plus one archive's messages, so only the newest is ever read. It is stored as the
Markdown that a model can be shown, and `parse` reads that back. What is stored is much more than a small budget can
show: each context cuts it down for itself (`context.shorten.overview`), by the same rules that cap it here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from turnkeep.core.messages.message import Message
from turnkeep.core.messages.turns import Timeline
from turnkeep.core.summary import ledger, quotes
from turnkeep.core.summary.choosing import write_quotes
from turnkeep.core.summary.contract import Job
from turnkeep.core.summary.ledger import Ledger
from turnkeep.core.summary.masking import mask
from turnkeep.core.summary.mentions import best, in_text
from turnkeep.core.summary.notes import ASKED
from turnkeep.core.summary.quotes import Quote, quotes_in, read_quotes
from turnkeep.core.summary.sections import GAP, NOTHING, SECTIONS, Sections, items_in, render, shorten_items
from turnkeep.core.text_cache import remembered
from turnkeep.core.values import clean

WORDS_SHARE = 0.25  # of a budget: the user's words are all kept while they fit in this
LEAST_WORDS_TOKENS = 12_000  # stored however small the session's budget is, for reads that give a larger one
MOST_WORDS_TOKENS = 64_000
LEDGER_TOKENS = 3000
NOTES_TOKENS = 3000
CHECKPOINT_TOKENS = 1000

BUILT_IN_LABEL = "(Written by the built-in summariser, which only quotes.)"

_FORMAT_1_LABEL = "(Quoted from the conversation by the built-in summariser.)"
_KEYS = {f"## {section.title}": key for key, section in SECTIONS.items()}
_KEYS |= {ledger.HEADING: "ledger", quotes.HEADING: "quotes"}


@dataclass(frozen=True)
class Overview:
    """An overview as a value."""

    quotes: tuple[Quote, ...]
    incomplete: bool  # some of the user's words have been left out
    sections: Sections
    ledger: tuple[str, ...]  # its lines

    @property
    def asked(self) -> str:
        """The question that the covered messages ended with, which the next message may answer."""
        questions = [item for item in self.sections.get("open", ()) if item.startswith(ASKED)]
        return "".join(questions[-1:]).removeprefix(ASKED).replace('"', "'")

    def add_to(self, newer: Ledger) -> None:
        newer.add_earlier(self.ledger)
        newer.add(best(in_text("\n".join(self.sections.get("earlier", ())), "Mentioned"), 200))


@remembered(1_000_000)
def parse(text: str) -> Overview:
    """Whatever stands outside the fixed sections is kept, line by line, as earlier notes."""
    sections: dict[str, list[str]] = {}
    key = "earlier"
    lines = [line.rstrip() for line in mask(clean(text)).lstrip("\ufeff").splitlines()]
    for line in lines:
        if line in _KEYS:
            key = _KEYS[line]
        elif line and line not in (BUILT_IN_LABEL, _FORMAT_1_LABEL, NOTHING):
            if line.startswith(("# ", "## ")):
                key = "earlier"
            sections.setdefault(key, []).extend([line] if key in ("ledger", "quotes") else items_in(line))
    if lines[:1] == [_FORMAT_1_LABEL]:
        _upgrade(sections)
    said = sections.pop("quotes", [])
    values = tuple(sections.pop("ledger", ()))
    # A model's notes from 0.1.0 come without the words that they were made from.
    incomplete = quotes.INCOMPLETE in said or (not said and bool(sections.get("goals") or sections.get("instructions")))
    return Overview(tuple(read_quotes(said)), incomplete, sections, values)


def _upgrade(sections: dict[str, list[str]]) -> None:
    """Moves what the built-in summariser of 0.1.0 quoted to where it belongs, without the claims of its headings."""

    def take(key: str, mark: str) -> list[str]:
        items = sections.get(key, [])
        sections[key] = [item for item in items if mark not in item and item != GAP]
        return [item for item in items if mark in item]

    gaps = [quotes.INCOMPLETE] if GAP in sections.get("goals", ()) else []
    requests = take("goals", "User: ")
    sections["quotes"] = gaps + [f"- {item}" for item in requests]
    sections["reports"] = [item.removeprefix("Assistant: ") for item in take("facts", "Assistant: ")]
    sections["calls"] = take("failed", " failed: ") + take("done", " → ")
    rules = [rule for rule in sections.pop("instructions", ()) if not any(rule in request for request in requests)]
    sections.setdefault("earlier", []).extend(f"Said earlier, and maybe taken back: {r}" for r in rules if r != GAP)


def unpinned(messages: Sequence[Message]) -> Sequence[Message]:
    """A pinned message speaks for itself, and one that has been unpinned or replaced must not come back as a note."""
    if not any(message.pinned for message in messages):
        return messages
    return [message for unit in Timeline(messages).units if not unit.pinned for message in unit.messages]


def written(job: Job, sections: Sections, label: str = "") -> str:
    """The overview to store once `job` is done, with `sections` as its notes."""
    earlier = parse(job.overview)
    messages = unpinned(job.messages)
    values = Ledger()
    for message in reversed(messages):
        values.add_message(message)
    earlier.add_to(values)
    words_tokens = min(max(int(job.token_budget * WORDS_SHARE), LEAST_WORDS_TOKENS), MOST_WORDS_TOKENS)
    said = [*earlier.quotes, *quotes_in(messages, earlier.asked)]
    words = write_quotes(said, words_tokens, earlier.incomplete, job.clock)
    parts = [part for part in (words, render(sections, NOTES_TOKENS), values.render(LEDGER_TOKENS)) if part]
    return "\n\n".join([label, *(parts or [NOTHING])]).lstrip()


def extended_checkpoint(checkpoint: str, items: Sequence[str]) -> str:
    return shorten_items([*items_in(mask(clean(checkpoint))), *items], CHECKPOINT_TOKENS) or NOTHING
