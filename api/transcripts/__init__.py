"""Reads conversations from files: messages and requests, exports, and the logs of Claude Code and Codex."""

import os
from dataclasses import replace
from pathlib import Path

from turnkeep.core.errors import InvalidArgument, NotFound, TooLarge
from turnkeep.core.formats import FORMATS, format_named
from turnkeep.core.labels import MAX_TITLE_CHARS
from turnkeep.transcripts import claude_code, codex, plain, unread, vercel
from turnkeep.transcripts.entries import Entry, Found, Transcript, checked, family_for, identified
from turnkeep.transcripts.importing import Imported, import_transcript
from turnkeep.transcripts.lines import decompressed, read_values

__all__ = ["MAX_FILE_BYTES", "Imported", "Transcript", "import_transcript", "parse_transcript", "read_transcript"]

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
    """The same as `read_transcript`, for a file's bytes."""
    if format is not None:
        format_named(format)
    _check_size(len(data))
    values, notes = read_values(decompressed(data, MAX_FILE_BYTES))
    unread.refuse_known(values)
    found = claude_code.read(values) or codex.read(values) or vercel.read(values) or plain.read(values)
    if not found.entries:
        raise InvalidArgument("there are no messages in it")
    if format and found.kind and format not in found.formats:
        raise InvalidArgument(f'format: this is a {found.kind}, whose format is "{found.formats[0]}", not "{format}"')
    format = checked(found.entries, (format,) if format else found.formats)
    family = family_for(found)
    main = _transcript(found, format, identified(found.entries, format, family))

    branches = []
    for fork, entries in found.abandoned:
        checked(entries, (format,))
        shared = 0
        for ours, theirs in zip(found.entries[fork : fork + len(entries)], entries, strict=False):
            if ours.body != theirs.body:
                break
            shared += 1
        if shared < len(entries):
            fork += shared
            by_id = identified(entries[shared:], format, family, main.ids[fork - 1] if fork else "")
            branches.append((fork, _transcript(found, format, by_id)))
    branches.sort(key=lambda branch: branch[0])
    title = " ".join((found.title or "").split())[:MAX_TITLE_CHARS]
    return replace(main, notes=found.notes + notes, title=title or None, branches=branches)


def _transcript(found: Found, format: str, by_id: dict[str, Entry]) -> Transcript:
    entries = by_id.values()
    return Transcript(
        format,
        messages=[entry.body for entry in entries],
        ids=list(by_id),
        created_at=[entry.created_at for entry in entries],
        kind=found.kind or FORMATS[format].title,
        notes=[],
        usage=[entry.usage for entry in entries],
    )


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise TooLarge(f"it is over the limit of {MAX_FILE_BYTES // 2**30} GiB")
