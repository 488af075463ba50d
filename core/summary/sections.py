"""The notes of an overview: fixed sections of one-line items, oldest first, and how they share a number of tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from turnkeep.core.context.shorten.text import shorten_line, start_of
from turnkeep.core.messages import tokens
from turnkeep.core.summary.ledger import cost
from turnkeep.core.text_cache import remembered

ITEM_TOKENS = 600
NOTHING = "(Nothing to note.)"
GAP = "…"

_LINE_CHARS = 5000

Sections = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Section:
    title: str
    weight: float  # its claim on the tokens, beside the others'
    oldest_share: float  # how much of that goes to its first items; the rest goes to its last


# A section whose items may be overtaken by later ones keeps only its last, so that none outlives its correction.
SECTIONS = {
    "earlier": Section("Earlier notes", 4, 0.6),  # from an imported overview, or a summary that others made
    "goals": Section("Goals and requests", 3, 0.25),  # this and the next four are a model's
    "instructions": Section("Standing instructions", 2.5, 0.5),
    "facts": Section("Facts and decisions", 4, 0.25),
    "done": Section("Done", 3, 0.0),
    "failed": Section("Failed", 2, 0.0),
    "reports": Section("The assistant said, oldest first", 4, 0.0),
    "calls": Section("Calls, and what they returned", 3, 0.0),
    "plan": Section("To-do list, as last written", 8, 0.3),
    "open": Section("Open", 5, 0.0),
}
_CHECKPOINT = Section("", 1, 0.3)


def items_in(text: str) -> Iterator[str]:
    """Lines without their bullets. A very long one becomes several, so that its end can be kept too."""
    for line in text.splitlines():
        line = line.strip().removeprefix("- ").removeprefix("* ")
        start = 0
        while len(line) - start > _LINE_CHARS:
            piece = start_of(line[start : start + _LINE_CHARS], 150) or line[start : start + 300]
            yield piece.strip()
            start += len(piece)
        rest = line[start:].strip()
        if rest:
            yield rest


def joined(earlier: Sections, later: Sections) -> dict[str, list[str]]:
    return {key: _distinct([*earlier.get(key, ()), *later.get(key, ())]) for key in SECTIONS}


def shorten_items(items: Sequence[str], max_tokens: int) -> str:
    """A checkpoint's items as text within `max_tokens`: the first ones and the last."""
    return _fitted({_CHECKPOINT: _distinct([item for item in items if item != NOTHING])}, max_tokens)


def render(sections: Sections, max_tokens: int) -> str:
    return _fitted({section: sections[key] for key, section in SECTIONS.items() if sections.get(key)}, max_tokens)


def _distinct(items: list[str]) -> list[str]:
    """A repeated item takes its newest place, so that on, off and on again ends with on."""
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
        if from_start:
            index = first
            first += 1
        else:
            index = last
            last -= 1
        item = _shorten_line(items[index], longest) if cost(items[index]) > longest else items[index]
        needed = cost(item) + 2
        if from_start:
            on_oldest += needed
        total += needed
        if item != GAP:
            yield index, item, needed


_shorten_line = remembered(500_000)(shorten_line)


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
