"""The overview as a value: fixed sections of one-line items, oldest first, and a ledger. Code merges and caps it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from turnkeep.core.context.shorten.text import shorten_line, start_of
from turnkeep.core.messages import tokens
from turnkeep.core.messages.message import Message
from turnkeep.core.summary import ledger
from turnkeep.core.summary.ledger import Ledger, cost
from turnkeep.core.summary.masking import mask
from turnkeep.core.summary.mentions import best, in_text
from turnkeep.core.values import clean

OVERVIEW_TOKENS = 4000
LEDGER_TOKENS = 1600
CHECKPOINT_TOKENS = 1000
_LINE_CHARS = 5000
ITEM_TOKENS = 600

BUILT_IN_LABEL = "(Quoted from the conversation by the built-in summariser.)"
SHORTENED_LABEL = "(Shortened to fit. The history has the rest.)"
NOTHING = "(Nothing to note.)"
GAP = "…"

Sections = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Section:
    title: str
    weight: float  # its claim on the tokens, beside the others'
    oldest_share: float  # how much of that goes to its first items; the rest goes to its last


SECTIONS = {
    "earlier": Section("Earlier notes", 4, 0.6),  # what an imported overview said
    "goals": Section("Goals and requests", 5, 0.25),
    "instructions": Section("Standing instructions", 2.5, 0.5),
    "facts": Section("Facts and decisions", 4, 0.25),
    "done": Section("Done", 3.5, 0.0),
    "failed": Section("Failed", 2, 0.0),
    "open": Section("Open", 1.5, 0.0),
}
_CHECKPOINT = Section("", 1, 0.3)
_KEYS = {f"## {section.title}": key for key, section in SECTIONS.items()} | {ledger.HEADING: "ledger"}


@dataclass(frozen=True)
class Overview:
    sections: Sections
    ledger: tuple[str, ...]  # its lines

    def add_to(self, newer: Ledger) -> None:
        newer.add_earlier(self.ledger)
        if earlier := self.sections.get("earlier"):
            newer.add(best(in_text("\n".join(earlier), "Mentioned"), 200))


@lru_cache(maxsize=32)
def parse(text: str) -> Overview:
    """Whatever stands outside the fixed sections is kept, line by line, as earlier notes."""
    sections: dict[str, list[str]] = {}
    key = "earlier"
    for line in mask(clean(text)).lstrip("\ufeff").splitlines():
        line = line.strip()
        if line in _KEYS:
            key = _KEYS[line]
        elif line and line not in (BUILT_IN_LABEL, SHORTENED_LABEL, NOTHING):
            key = "earlier" if line.startswith(("# ", "## ")) else key
            sections.setdefault(key, []).extend([line] if key == "ledger" else items_in(line))
    lines = tuple(sections.pop("ledger", ()))
    return Overview(sections, lines)


def items_in(text: str) -> Iterator[str]:
    """Lines without their bullets. A very long one becomes several, so that its end can be kept too."""
    for line in text.splitlines():
        line = line.strip().removeprefix("- ").removeprefix("* ")
        start = 0
        while len(line) - start > _LINE_CHARS:
            piece = start_of(line[start : start + _LINE_CHARS], 150) or line[start : start + 300]
            yield piece.strip()
            start += len(piece)
        if rest := line[start:].strip():
            yield rest


def joined(earlier: Sections, later: Sections) -> dict[str, list[str]]:
    return {key: _distinct([*earlier.get(key, ()), *later.get(key, ())], SECTIONS[key]) for key in SECTIONS}


def written(
    sections: Sections, earlier: Overview, messages: Sequence[Message], label: str = "", outcomes: Sequence[str] = ()
) -> str:
    """The overview to store: `sections` under the cap, then the ledger of `messages` and of all before them."""
    values = Ledger()
    values.outcomes += reversed(outcomes)
    for message in reversed(messages):
        values.add_message(message)
    earlier.add_to(values)
    last = values.render(LEDGER_TOKENS) or ledger.HEADING
    prose = render(sections, OVERVIEW_TOKENS - tokens.count(last) - cost(label) - 4)
    return "\n\n".join(filter(None, (label, prose or NOTHING, last)))


def extended_checkpoint(checkpoint: str, items: Sequence[str]) -> str:
    return shorten_items([*items_in(mask(clean(checkpoint))), *items], CHECKPOINT_TOKENS) or NOTHING


def shorten_items(items: Sequence[str], max_tokens: int) -> str:
    """A checkpoint's items as text within `max_tokens`: the first ones and the last."""
    return _fitted({_CHECKPOINT: _distinct([item for item in items if item != NOTHING], _CHECKPOINT)}, max_tokens)


def render(sections: Sections, max_tokens: int) -> str:
    return _fitted({section: sections[key] for key, section in SECTIONS.items() if sections.get(key)}, max_tokens)


def _distinct(items: list[str], section: Section) -> list[str]:
    """A repeated item keeps the place where it is safest from the cap."""
    if section.oldest_share:
        return list(dict.fromkeys(items))
    return list(dict.fromkeys(reversed(items)))[::-1]


def _fitted(sections: Mapping[Section, Sequence[str]], max_tokens: int) -> str:
    room = max_tokens
    while room > 0:
        text = "\n\n".join(_block(section, sections[section], kept) for section, kept in _chosen(sections, room))
        over = tokens.count(text) - max_tokens
        if over <= 0:
            return text
        room -= over
    return ""


def _chosen(sections: Mapping[Section, Sequence[str]], room: int) -> list[tuple[Section, dict[int, str]]]:
    """The section that has had least for its weight picks next, from one of its two ends, until nothing fits."""
    weights = sum(section.weight for section in sections)
    queues = {}
    for section, items in sections.items():
        fair = int(room * section.weight / weights) // min(len(items) or 1, 3)
        readable = min(40, room // 2 - 4 if section is _CHECKPOINT else room - 12)  # a checkpoint shows both its ends
        longest = min(ITEM_TOKENS, max(fair, readable, min(80, room // 8), 8))
        queues[section] = _by_worth(items, section, longest)
    spent = dict.fromkeys(sections, 0)
    kept: dict[Section, dict[int, str]] = {section: {} for section in sections}
    while queues:
        section = min(queues, key=lambda section: (spent[section] + 10) / section.weight)
        index, item, needed = next(queues[section], (-1, "", 0))
        needed += 0 if kept[section] else cost(section.title) + (5 if section.title else 3)
        if index < 0 or needed > room:
            del queues[section]
            continue
        kept[section][index] = item
        spent[section] += needed
        room -= needed
    return [(section, items) for section, items in kept.items() if items]


def _by_worth(items: Sequence[str], section: Section, longest: int) -> Iterator[tuple[int, str, int]]:
    first, last = 0, len(items) - 1
    on_oldest = total = 0
    while first <= last:
        from_start = section.oldest_share > 0 and on_oldest <= total * section.oldest_share
        index, first, last = (first, first + 1, last) if from_start else (last, first, last - 1)
        item = _shorten_line(items[index], longest) if cost(items[index]) > longest else items[index]
        needed = cost(item) + 2
        on_oldest += needed * from_start
        total += needed
        if item != GAP:
            yield index, item, needed


_shorten_line = lru_cache(maxsize=1024)(shorten_line)


def _block(section: Section, items: Sequence[str], kept: dict[int, str]) -> str:
    lines = [f"## {section.title}"] if section.title else []
    following = 0
    for index in [*sorted(kept), len(items)]:
        if index > following:
            lines.append(f"- {GAP}")
        if index in kept:
            lines.append(f"- {kept[index]}")
        following = index + 1
    return "\n".join(lines)
