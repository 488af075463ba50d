"""Reads conversations from files: provider messages and requests, exports, and the logs of Claude Code and Codex."""

import os
from pathlib import Path

from turnkeep.core.errors import InvalidArgument, NotFound, TooLarge
from turnkeep.core.formats import FORMATS, format_named
from turnkeep.transcripts import claude_code, codex, plain
from turnkeep.transcripts.entries import Transcript, checked, identified
from turnkeep.transcripts.importing import import_transcript
from turnkeep.transcripts.lines import read_values

__all__ = ["MAX_FILE_BYTES", "Transcript", "import_transcript", "parse_transcript", "read_transcript"]

MAX_FILE_BYTES = 2**30


def read_transcript(path: str | os.PathLike[str], format: str | None = None) -> Transcript:
    """Reading the file again gives the same ids, even if it has moved or grown."""
    file = Path(os.path.expanduser(path))
    try:
        with file.open("rb") as stream:
            _check_size(os.fstat(stream.fileno()).st_size)
            data = stream.read(MAX_FILE_BYTES + 1) if not file.is_file() else stream.read()
        return parse_transcript(data, format)
    except FileNotFoundError:
        raise NotFound(f"{file}: no such file") from None
    except OSError as error:
        raise InvalidArgument(f"{file}: cannot be read: {error.strerror}") from None
    except InvalidArgument as error:
        raise type(error)(f"{file}: {error.message}", **error.details) from None


def parse_transcript(data: bytes, format: str | None = None) -> Transcript:
    if format is not None:
        format_named(format)
    _check_size(len(data))
    values, notes = read_values(data)
    found = claude_code.read(values) or codex.read(values) or plain.read(values)
    if not found.entries:
        raise InvalidArgument("there are no messages in it")
    if format and found.kind and format not in found.formats:
        raise InvalidArgument(f'format: this is a {found.kind}, whose format is "{found.formats[0]}", not "{format}"')
    format = checked(found.entries, (format,) if format else found.formats)
    entries = identified(found.entries, format, found.origin)
    return Transcript(
        format,
        [entry.body for entry in entries.values()],
        list(entries),
        [entry.created_at for entry in entries.values()],
        found.kind or FORMATS[format].title,
        found.notes + notes,
    )


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise TooLarge(f"it is over the limit of {MAX_FILE_BYTES // 2**30} GiB; split it between lines")
