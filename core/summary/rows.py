"""Records in a tool's output, as rows: an id, and the values that stood with it.

An id alone does not say which card ends in 7447, or which flight leaves at seven. So the ledger keeps each record as
one line, in a table with the others of its kind:

    - payment_methods | brand | last_four
      card_4421486 | visa | 7447
      card_1955700 | visa | 1907

A record is a JSON object that has an id or stands under one, or one of several lines of text with ids of one pattern.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from turnkeep.core.messages.message import Message
from turnkeep.core.summary.masking import MASK
from turnkeep.core.summary.mentions import (
    REMEMBERED_CHARS,
    as_json,
    fields,
    is_private_name,
    one_line,
    sample,
    shape_of,
)
from turnkeep.core.text_cache import remembered

BAR = " | "
MISSING = "-"

_PER_OUTPUT = 60
_MOST_COLUMNS = 16
_CELL_CHARS = 60
_LINE_CHARS = 160
_DEEPEST = 8

_ID_KEY = re.compile(r"(?:^|[_-])(?:id|uuid|code|number|no|ref|key|sku)$|[a-z](?:Id|ID|Code|Number)$|^ID$|[号码]$")
_WORD = re.compile(r"[A-Za-z0-9#][\w#-]{3,63}", re.ASCII)
_NOT_IN_A_KEY = re.compile(r"[^\w.-]+")


class Row(NamedTuple):
    """One record. `label` says what kind of id it has, and `cells` are pairs of a column and a value."""

    label: str
    id: str
    cells: tuple[tuple[str, str], ...]


def rows_of(message: Message) -> tuple[Row, ...]:
    """The records in a message's results. Those of an output that was stored aside were noted at that time."""
    rows: tuple[Row, ...] | None = message.__dict__.get("rows")
    if rows is None:
        aside = {stored.result: stored for stored in message.stored}
        found: list[Row] = []
        for index, result in enumerate(message.results):
            if index in aside:
                found += read_rows(aside[index].rows)
            else:
                found += rows_in(result.text)
        rows = message.__dict__["rows"] = tuple(found)
    return rows


@remembered(REMEMBERED_CHARS)
def rows_in(text: str) -> tuple[Row, ...]:
    """The first records in a tool's output."""
    data = as_json(text)
    rows = _in_lines(text) if data is None else _in_json(data, "", "", 0)
    return tuple(islice((row for row in rows if row.cells), _PER_OUTPUT))


def lines_of(rows: Iterable[Row]) -> tuple[str, ...]:
    """The rows in full, as `read_rows` takes them."""
    lines: list[str] = []
    for table in tables_of(rows):
        columns = columns_of(table)
        lines += [header(table[0].label, columns), *(line(row, columns) for row in table)]
    return tuple(lines)


def read_rows(lines: Iterable[str]) -> Iterator[Row]:
    """The rows of the tables among `lines`."""
    names: list[str] = []
    for text in lines:
        if BAR not in text:
            continue
        if text.startswith("- "):
            names = text[2:].split(BAR)
        elif names:
            id, *values = text.strip().split(BAR)
            cells = tuple(cell for cell in zip(names[1:], values, strict=False) if cell[1] != MISSING)
            yield Row(names[0], id, cells)


def header(label: str, columns: Sequence[str]) -> str:
    return "- " + BAR.join([label, *columns])


def line(row: Row, columns: Sequence[str]) -> str:
    cells = dict(row.cells)
    return "  " + BAR.join([row.id, *(cells.get(column, MISSING) for column in columns)])


def tables_of(rows: Iterable[Row]) -> list[list[Row]]:
    """Rows are of one kind, and so *rivals*, if they have the same label and half of their columns in common."""
    tables: list[tuple[set[str], list[Row]]] = []
    for row in rows:
        own = {column for column, _ in row.cells}
        for columns, table in tables:
            if table[0].label == row.label and 2 * len(own & columns) >= max(len(own), len(columns)):
                table.append(row)
                break
        else:
            tables.append((own, [row]))
    return [table for _, table in tables]


def columns_of(table: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in table for column, _ in row.cells))


def telling_columns(table: Sequence[Row], most: int) -> list[str]:
    """At most `most` columns: first those that tell the rows apart, then others in which they differ, then the rest."""
    columns = columns_of(table)
    if len(columns) <= most:
        return columns
    cells = [dict(row.cells) for row in table]
    # Tools put what people know a record by near its start, so the earlier column wins a tie.
    ranked = sorted(columns, key=lambda column: len({one.get(column) for one in cells}) == 1)
    chosen = ranked[: most - 1]

    def told_apart(column: str) -> int:
        return len({tuple(one.get(name) for name in (*chosen, column)) for one in cells})

    chosen.append(max(ranked[most - 1 :], key=told_apart))
    return [column for column in columns if column in chosen]


def _in_json(data: Any, key: str, under: str, depth: int) -> Iterator[Row]:
    """`key` is the field that holds `data`, and `under` the id that it stands under, if any."""
    if depth > _DEEPEST:
        return
    if isinstance(data, list):
        for item in data:
            yield from _in_json(item, key, "", depth + 1)
    elif isinstance(data, dict):
        id_key = _id_key(data)
        if under:
            yield Row(_key(key or "id"), under, _cells(data, under))
        elif id_key:
            label = f"{key}.{id_key}".lstrip(".")
            yield Row(_key(label), str(data[id_key]), _cells(data, str(data[id_key])))
        for name, value in data.items():
            if isinstance(value, dict) and _is_id(name) and shape_of(name)[0] == "id":
                yield from _in_json(value, key, name, depth + 1)
            elif isinstance(value, dict | list):
                yield from _in_json(value, name, "", depth + 1)


def _id_key(record: dict[str, Any]) -> str:
    """The field that names the record: `id`, or else the first that is named like an id, or else shaped like one."""
    names = [name for name in islice(record, 40) if _is_id(record[name]) and not is_private_name(name[-64:])]
    if "id" in names:
        return "id"
    for name in names:
        value = str(record[name])
        is_word = value.isalpha() and not value.isupper()
        if _ID_KEY.search(name) and (not is_word or name.lower().endswith("id")):
            return name
    shaped = [name for name in names if shape_of(str(record[name]))[0] in ("id", "path", "file")]
    if shaped and shaped[0] in names[:2] and 2 * len(shaped) <= len(record):
        return shaped[0]
    return ""


def _is_id(value: Any) -> bool:
    if type(value) not in (str, int):
        return False
    text = str(value)
    return 0 < len(text) <= 80 and text.isprintable() and " " not in text and "|" not in text and sample(text) == text


def _cells(record: dict[str, Any], id: str) -> tuple[tuple[str, str], ...]:
    """Its own values first, then those of the objects in it. A list gives the first value of each item."""
    own = {name: value for name, value in islice(record.items(), 60) if not isinstance(value, dict | list)}
    pairs = list(fields(own))
    for name, value in islice(record.items(), 60):
        if isinstance(value, dict) and all(type(inner) is int for inner in value.values()):  # such as prices by class
            pairs += [(f"{name}.{inner}", str(number)) for inner, number in islice(value.items(), 6)]
        elif isinstance(value, dict) and not any(isinstance(inner, dict) for inner in value.values()):
            pairs += [(f"{name}.{inner}", text) for inner, text in islice(fields({name: value}), 6)]
        elif isinstance(value, list):
            firsts = [text for item in value[:6] for _, text in islice(fields({name: item}), 1)]
            pairs.append((name, " ".join(firsts)))
    cells = {
        _key(name): _cell(text, _CELL_CHARS)
        for name, text in pairs
        if text.strip() and text != id and MASK not in text and not _is_private(name)
    }
    return tuple(islice(cells.items(), _MOST_COLUMNS))


def _is_private(column: str) -> bool:
    return any(map(is_private_name, (column[-64:], *column[-64:].split("."))))


def _in_lines(text: str) -> Iterator[Row]:
    found = []
    for words in sample(text).split("\n", 200)[:200]:
        if len(words) <= _LINE_CHARS:
            ids = (word for word in _WORD.findall(words[:48]) if not word.isalpha() and shape_of(word)[0] == "id")
            id = next(ids, "")
            before, _, after = f" {words} ".partition(id or " ")
            if (
                id
                and len(before.split()) < 3
                and len(before) < 20
                and before[-1] in " \t|,*(["
                and after[0] in " \t|,:*)]"
            ):
                found.append((id, f"{before} {after}".strip(" \t|,:*-")))
    patterns = Counter(_pattern(id) for id in {id for id, _ in found})
    for id, rest in found:
        if patterns[_pattern(id)] > 1 and rest:
            yield Row("id", id, (("listed_with", _cell(rest, _LINE_CHARS)),))


def _pattern(id: str) -> tuple[int, str]:
    return len(id), "".join(sign for sign in id if not sign.isalnum())


@remembered(100_000)
def _key(name: str) -> str:
    return _NOT_IN_A_KEY.sub("_", sample(name, 200))[:48] or "value"


def _cell(text: str, most_chars: int) -> str:
    text = one_line(text.replace("|", "/"))
    if len(text) <= most_chars:
        return text
    return text[:most_chars].rpartition(" ")[0] + "…"
