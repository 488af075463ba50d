"""Hosted tools: those that the provider runs itself, such as a web search or a program that calls the host's tools.

A hosted call's result may come in a later reply, and the calls that a program makes name it as their `caller`. A
provider refuses any of these blocks without the others. So a Timeline keeps them in one Step. If that Step is still
not whole, because it was shortened or broken off, none is sent as a block: they become text, and ordinary calls.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from turnkeep.core.formats.base import Format, Piece, is_shown
from turnkeep.core.messages.parts import Call, Opaque, Part, Result, Text


def follow(running: set[str], parts: Sequence[Part], format: Format) -> bool:
    """Updates `running`, the hosted calls with no result yet. Returns whether each call that `parts` name was there."""
    whole = True
    for part in parts:
        if part.source and type(part) in (Opaque, Call):
            link = format.link(part.source)
            if any(id and id not in running for id in (link.ends, link.caller)):
                whole = False
            running.discard(link.ends)
            if link.starts:
                running.add(link.starts)
    return whole


def continues(running: set[str], parts: Sequence[Part], format: Format) -> bool:
    """Whether a reply holds the result of a running hosted call, or a call made by one."""
    links = (format.link(part.source) for part in parts if part.source)
    return any(link.ends in running or link.caller in running for link in links)


def are_whole(pieces: Sequence[Piece], format: Format, may_run_on: bool) -> bool:
    """Whether the hosted blocks of one unit may be sent. Only at the end of a request may a call lack its result."""
    running: set[str] = set()
    for piece in pieces:
        if not follow(running, piece.parts, format):
            return False
    return may_run_on or not running


def unhosted(piece: Piece, format: Format) -> Piece:
    """The piece with its hosted blocks as text, and with no call or result that names a caller."""
    parts: list[Part] = []
    for part in filter(is_shown, piece.parts):
        if type(part) is Opaque and part.source and any(format.link(part.source)):
            part = Text(part.text)
        elif isinstance(part, Call | Result) and part.source and format.link(part.source).caller:
            part = replace(part, source={key: value for key, value in part.source.items() if key != "caller"})
        elif type(part) is Text and part.source and "citations" in part.source:  # they point into hosted results
            part = replace(part, source={key: value for key, value in part.source.items() if key != "citations"})
        parts.append(part)
    if tuple(parts) == piece.parts:
        return piece
    return replace(piece, parts=tuple(parts), intact=False)
