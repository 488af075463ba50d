"""The ledger: the values most likely to be needed again, spelled exactly. Code alone writes it.

It opens with the records (see `rows`), one to a line. Bare values follow, on one line for each tier, grouped under a
word on what they are, the likeliest first:

    - order_id | item | status
      A1042 | kettle | shipped
      A1043 | lamp | pending
    - Used: path: src/app.py

That order is all that is remembered of a value's rank, so a ledger can be read back from any overview.

An id that is missing cannot be guessed, while its record can be looked up again. So when room is short, the likeliest
values are listed bare first. Then the likeliest ids become rows, with as many columns as there is room for.
"""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain

from turnkeep.core.messages import tokens
from turnkeep.core.messages.message import Message
from turnkeep.core.summary import rows
from turnkeep.core.summary.mentions import (
    MAX_VALUE_CHARS,
    SCANNED_CHARS,
    STORED_LABEL,
    STORED_WEIGHT,
    TIER_WEIGHTS,
    Mention,
    Tier,
    best,
    field_weight,
    in_output,
    in_text,
    is_private_name,
    mentions_of,
    shape_of,
    stored_mentions_of,
    window,
)
from turnkeep.core.summary.rows import Row
from turnkeep.core.text_cache import remembered

HEADING = "## Ledger"
MORE = "- …"

_STORED_VALUES = 64
_WINDOWS, _WINDOW_CHARS = 32, 4000
_HALF_LIFE_MESSAGES = 40
_BARE_TOKENS, _BARE_SHARE = 150, 0.25  # what bare values get before any row: so many tokens, and this much of the room
_WIDTHS = (16, 10, 7, 5, 4, 3, 2)  # how many columns a table may have, by the room that there is
_PATCH_CELLS = 2
_MOST_ROWS = 300
_USUAL_VALUE_CHARS = 80
_PASSING_SHAPES = ("url", "version", "name", "amount", "time", "folder")
_MOST_PASSING = 5  # of each shape
_WORD = re.compile(r"`([^`]+)`;?|(\S+)")


def values_in(text: str) -> tuple[str, ...]:
    """The values most worth keeping from a tool's output. Of a huge one it reads the ends and spaced samples."""
    pieces = [text]
    if len(text) > SCANNED_CHARS:
        step = max(_WINDOW_CHARS, len(text) // _WINDOWS)
        starts = [0, len(text) - _WINDOW_CHARS, *range(step, len(text), step)]
        pieces = [window(text, start, start + _WINDOW_CHARS + MAX_VALUE_CHARS) for start in starts]
    return tuple(mention.value for mention in best(chain.from_iterable(map(in_output, pieces)), _STORED_VALUES))


@remembered(2_000_000)
def cost(text: str) -> int:
    """The tokens of a text that comes up again and again."""
    return tokens.count(text)


class Ledger:
    """Takes mentions newest first. A value's score is the sum of its mentions, each fading with age."""

    def __init__(self) -> None:
        self.scores: dict[str, float] = {}
        self.sources: dict[str, Mention] = {}
        self.rows: dict[tuple[str, str], Row] = {}  # by label and id
        self.newest_cells: dict[tuple[str, str], dict[str, str]] = {}  # by the id's own key, and the id
        self.age = 0

    def add_message(self, message: Message) -> None:
        self.add(mentions_of(message))
        self.add(stored_mentions_of(message))
        self.add_rows(rows.rows_of(message))
        self.age += 1

    def add_previewed(self, message: Message) -> None:
        """A message that the context shows: only what its previews of stored outputs may lack."""
        self.add(stored_mentions_of(message))
        for stored in message.stored:
            self.add_rows(rows.read_rows(stored.rows))

    def add_earlier(self, lines: Sequence[str]) -> None:
        """The lines of a ledger that was written before all that has been added."""
        earlier = list(rows.read_rows(lines))
        self.add_rows(earlier)
        for line in lines:
            if rows.BAR not in line or line.startswith(_TIER_OPENINGS):
                self.add(_read(line))
        weight = TIER_WEIGHTS["Seen"]
        self.add(Mention(row.id, row.label, "Seen", weight / (1 + place / 20)) for place, row in enumerate(earlier))

    def add(self, mentions: Iterable[Mention]) -> None:
        fade = 1 / (1 + self.age / _HALF_LIFE_MESSAGES)
        scores, sources = self.scores, self.sources
        for mention in mentions:
            value, _, _, weight = mention
            if value in scores:
                scores[value] += weight * fade
                if weight > sources[value].weight:
                    sources[value] = mention
            else:
                scores[value] = weight * fade
                sources[value] = mention

    def add_rows(self, older: Iterable[Row]) -> None:
        """The newest account of a record stands. One that gives only a field or two updates the one before it."""
        for row in map(self._without_overtaken_cells, older):
            newer = self.rows.setdefault((row.label, row.id), row)
            if len(newer.cells) <= _PATCH_CELLS:
                self.rows[row.label, row.id] = row._replace(cells=tuple((dict(row.cells) | dict(newer.cells)).items()))

    def render(self, max_tokens: int, shown: Container[str] = (), shown_rows: Container[str] = ()) -> str:
        """With its heading; empty if nothing fits. It repeats no value and no record that is `shown` elsewhere."""
        likeliest = sorted((value for value in self.scores if value not in shown), key=self._worth, reverse=True)
        ranked = _without_passing_values([self.sources[value] for value in likeliest])
        records = [row for row in self.rows.values() if row.id not in shown_rows]
        records.sort(key=lambda row: -self.scores.get(row.id, 0))
        room = max_tokens - cost(HEADING) - cost(MORE) - 1
        while room > 0:
            lines = _lines(ranked, records[:_MOST_ROWS], room)
            if not lines:
                break
            text = "\n".join([HEADING, *lines])
            over = cost(text) - max_tokens
            if over <= 0:
                return text
            room -= over
        return ""

    def _without_overtaken_cells(self, row: Row) -> Row:
        """One record may be in two tables, as `orders.order_id` and as `order_id`. Nothing shows which is newer."""
        key = row.label.rpartition(".")[2]
        if (row.label, row.id) in self.rows or (key == "id" and row.id.isdigit()):  # every table has an id 1
            return row
        newest = self.newest_cells.setdefault((key, row.id), {})
        return row._replace(cells=tuple(cell for cell in row.cells if newest.setdefault(*cell) == cell[1]))

    def _worth(self, value: str) -> float:
        """A very long value, such as a temporary file's path, takes the room of several others."""
        if len(value) <= _USUAL_VALUE_CHARS:
            return self.scores[value]
        return self.scores[value] * (_USUAL_VALUE_CHARS / len(value)) ** 2


def _without_passing_values(ranked: list[Mention]) -> list[Mention]:
    """Output is full of links, versions and names from code. Of those that nobody took up, the likeliest few stay."""
    counts: Counter[str] = Counter()
    kept = []
    for mention in ranked:
        if mention.label in _PASSING_SHAPES and mention.tier == "Seen" and mention.label == shape_of(mention.value)[0]:
            counts[mention.label] += 1
            if counts[mention.label] > _MOST_PASSING:
                continue
        kept.append(mention)
    return kept


def _lines(ranked: list[Mention], records: list[Row], room: int) -> list[str]:
    tables: list[str] = []
    tabled: set[str] = set()
    if records:
        first, spent = _bare(ranked, min(room, _BARE_TOKENS + int(room * _BARE_SHARE)))
        paid = {mention.value for mention in first if not _is_repeated(mention, room)}
        tables, tabled = _tables(records, paid, room - spent)
        tabled.update(cell for line in tables if not line.startswith("-") for cell in line.strip().split(rows.BAR))
    rest = [mention for mention in ranked if mention.value not in tabled or _is_repeated(mention, room)]
    bare, _ = _bare(rest, room - sum(cost(line) + 1 for line in tables))
    lines = tables
    for tier in TIER_WEIGHTS:
        groups: dict[str, list[str]] = {}
        for mention in bare:
            if mention.tier == tier:
                groups.setdefault(mention.label, []).append(_spelled(mention.value))
        if groups:
            lines.append(f"- {tier}: " + "; ".join(f"{label}: {' '.join(words)}" for label, words in groups.items()))
    listed = {mention.value.rpartition("/")[2] for mention in bare}
    if lines and any(mention.value.rpartition("/")[2] not in listed for mention in rest):
        lines.append(MORE)
    return lines


def _is_repeated(mention: Mention, room: int) -> bool:
    """A row does not say that its id was used. A roomy ledger, as the stored one is, says so again to keep its rank."""
    return mention.tier == "Used" and room > 2000


def _spelled(value: str) -> str:
    return f"`{value}`" if " " in value or value.endswith((":", ";")) else value


def _bare(ranked: list[Mention], room: int) -> tuple[list[Mention], int]:
    """The likeliest values that fit in `room`, and what they take. A path stands for its file's name too."""
    chosen: list[Mention] = []
    labels: dict[Tier, set[str]] = {tier: set() for tier in TIER_WEIGHTS}
    implied: set[str] = set()
    spent = misses = 0
    for mention in ranked:
        value, label, tier, _ = mention
        if value in implied:
            continue
        needed = cost(f" {_spelled(value)}")
        if label not in labels[tier]:
            needed += cost(f"; {label}:")
        if not labels[tier]:
            needed += 3
        if spent + needed > room:
            misses += 1
            if misses > 8:
                break
            continue
        chosen.append(mention)
        labels[tier].add(label)
        implied.add(value.rpartition("/")[2])
        spent += needed
    return chosen, spent


def _tables(records: list[Row], paid: set[str], room: int) -> tuple[list[str], set[str]]:
    """The lines of the widest tables that hold every record, or else of narrow ones with the likeliest; and their ids.

    An id in `paid` has room already as a bare value, which its row takes over.
    """
    tables = rows.tables_of(records)
    table_of = {id(row): number for number, table in enumerate(tables) for row in table}
    for width in _WIDTHS:
        columns = [rows.telling_columns(table, width) for table in tables]
        written: dict[int, list[str]] = {}
        tabled: set[str] = set()
        left = room
        for row in records:
            number = table_of[id(row)]
            lines = [rows.line(row, columns[number])]
            if number not in written:
                lines.insert(0, rows.header(row.label, columns[number]))
            needed = sum(cost(line) + 1 for line in lines)
            if row.id in paid and row.id not in tabled:
                needed -= cost(f" {row.id}")
            if needed <= left:
                written.setdefault(number, []).extend(lines)
                tabled.add(row.id)
                left -= needed
            elif width > _WIDTHS[-1]:
                break
        else:
            break
    return [line for lines in written.values() for line in lines], tabled


_TIER_OPENINGS = tuple(f"- {tier}: " for tier in TIER_WEIGHTS)


@remembered(100_000)
def _read(line: str) -> tuple[Mention, ...]:
    for tier, opening in zip(TIER_WEIGHTS, _TIER_OPENINGS, strict=True):
        if line.startswith(opening):
            return tuple(_read_tier(line.removeprefix(opening), tier))
    return best(in_text(line, "Mentioned"), _STORED_VALUES)


def _read_tier(text: str, tier: Tier) -> Iterator[Mention]:
    label, groups, place = "value", 0, 0
    for quoted, word in _WORD.findall(text):
        if word.endswith(":"):
            label, groups, place = word[:-1], groups + 1, 0
            continue
        if is_private_name(label):
            continue
        value = quoted or word.removesuffix(";")
        weight = TIER_WEIGHTS[tier] * field_weight(value, label) / (1 + groups / 30 + place / 12)
        yield Mention(value, label, tier, STORED_WEIGHT / (1 + place) if label == STORED_LABEL else weight)
        place += 1
