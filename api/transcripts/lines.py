"""A file as a row of JSON values: one document, or one for each line."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.values import MAX_DEPTH

_CONTENT = re.compile(r"[^\s\ufeff]")  # files joined with `cat` have byte order marks inside


class Value(NamedTuple):
    line: int
    value: Any


def read_values(data: bytes) -> tuple[list[Value], list[str]]:
    """The values, and a note if the last line was still being written."""
    text, decoder = _text(data), json.JSONDecoder()
    values: list[Value] = []
    start, end, line = 0, 0, 1
    while content := _CONTENT.search(text, end):
        line += text.count("\n", start, content.start())
        start = content.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if values and _is_half_written(text[start:].rstrip()):
                return values, [f"Skipped line {line}, the last, which is only half written."]
            # A line that breaks off is noticed only on the next one.
            place = f"line {line}" if values and error.lineno > line else f"line {error.lineno}, column {error.colno}"
            raise InvalidArgument(f"{place}: not valid JSON: {error.msg.removesuffix(' at')}") from None
        except RecursionError:
            raise InvalidArgument(f"line {line}: nested deeper than {MAX_DEPTH} levels") from None
        except ValueError:
            raise InvalidArgument(f"line {line}: a number has too many digits") from None
        values.append(Value(line, value))
    return values, []


def records_of(values: list[Value]) -> Iterator[tuple[str, Any]]:
    """Each record with its place, whether they stand on lines or in one list."""
    if len(values) == 1 and isinstance(values[0].value, list):
        return ((f"messages[{index}]", record) for index, record in enumerate(values[0].value))
    return ((f"line {line}", record) for line, record in values)


def _text(data: bytes) -> str:
    try:  # incrementally, since the file may end inside a character
        return codecs.getincrementaldecoder(json.detect_encoding(data))().decode(data)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidArgument(f"line {line}: not valid {error.encoding.upper()}; save the file as UTF-8") from None


def _is_half_written(rest: str) -> bool:
    if "\n" in rest or not rest.startswith("{"):
        return False
    try:
        msgspec.json.decode(rest, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        return "truncated" in str(error)
    return False
