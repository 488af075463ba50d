"""A file as a row of JSON values: one document, or one for each line."""

import codecs
import io
import json
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from turnkeep.core.errors import InvalidArgument, TooLarge
from turnkeep.core.values import MAX_DEPTH

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

KINDS_READ = (
    "It reads JSON or JSONL with the messages of OpenAI chat, OpenAI Responses or Anthropic, Vercel UI messages, "
    "turnkeep's exports, and the logs of Claude Code and Codex."
)

_ZSTD_START = b"\x28\xb5\x2f\xfd"
_ARCHIVE_STARTS = (b"PK\x03\x04", b"\x1f\x8b")
_CHUNK_BYTES = 2**20
_CONTENT = re.compile(r"[^\s\ufeff]")  # files joined with `cat` have byte order marks inside


class Value(NamedTuple):
    line: int
    value: Any


def decompressed(data: bytes, max_bytes: int) -> bytes:
    """What a Zstandard file holds. Any other comes back as it is."""
    if data.startswith(_ARCHIVE_STARTS):
        raise InvalidArgument(f"this is a zip or gzip file, which turnkeep does not read. {KINDS_READ}")
    if not data.startswith(_ZSTD_START):
        return data
    try:
        with zstd.ZstdFile(io.BytesIO(data)) as stream:
            # Measured first, so that refusing a small file that holds a great deal takes no memory.
            while stream.read(_CHUNK_BYTES):
                if stream.tell() > max_bytes:
                    raise TooLarge(f"decompressed, it is over the limit of {max_bytes / 2**30:g} GiB")
            stream.seek(0)
            return stream.read()
    except (zstd.ZstdError, EOFError):
        raise InvalidArgument("it is compressed with Zstandard, and is damaged or cut short") from None


def read_values(data: bytes) -> tuple[list[Value], list[str]]:
    """The values, and a note if the last line was still being written."""
    text, decoder = _text(data), json.JSONDecoder()
    values: list[Value] = []
    start, end, line = 0, 0, 1
    while True:
        content = _CONTENT.search(text, end)
        if content is None:
            return values, []
        line += text.count("\n", start, content.start())
        start = content.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if values and _is_half_written(text[start:].rstrip()):
                return values, [f"Skipped line {line}, the last, which is only half written."]
            # A line that breaks off is noticed only on the next one.
            place = f"line {line}" if values and error.lineno > line else f"line {error.lineno}, column {error.colno}"
            problem = f"{place}: not valid JSON: {error.msg.removesuffix(' at')}"
            if not values and error.pos == start:
                problem += f". turnkeep does not read such a file. {KINDS_READ}"
            raise InvalidArgument(problem) from None
        except RecursionError:
            raise InvalidArgument(f"line {line}: nested deeper than {MAX_DEPTH} levels") from None
        except ValueError:
            raise InvalidArgument(f"line {line}: a number has too many digits") from None
        values.append(Value(line, value))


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
