"""Shortens text to a number of tokens, visibly, and without cutting an identifier in two."""

import re
from collections.abc import Sequence

from turnkeep.core.messages import tokens

_VALUES_LABEL = "Also in it:"
_VALUES_SHARE = 0.7
_HEAD_SHARE = 0.65
# Half an identifier would pass for a whole one, and half a key would escape masking.
_WORD = re.compile(r"[\w./:@~+=%-]{0,256}", re.ASCII)


def shorten_text(text: str, max_tokens: int, notice: str, values: Sequence[str] = ()) -> str:
    """The head and tail of `text` around `notice`, and those of `values` that they do not show, as far as they fit."""
    if not tokens.exceeds(text, max_tokens):
        return text
    room = max_tokens - tokens.count(notice) - 3
    while room > 0:
        result = _assemble(text, room, notice, values)
        over = tokens.count(result) - max_tokens
        if over <= 0:
            return result
        room -= over
    return notice


def shorten_end(text: str, max_tokens: int) -> str:
    """The start of `text`, ending in an ellipsis if there was more."""
    return f"{start_of(text, max_tokens - 2)} …" if tokens.exceeds(text, max_tokens) else text


def shorten_line(text: str, max_tokens: int) -> str:
    """Both ends of one line, around an ellipsis. The point of what people and tools say is first or last."""
    if not tokens.exceeds(text, max_tokens):
        return text
    return " … ".join(_ends(text, max_tokens - 2)).strip()


def start_of(text: str, max_tokens: int) -> str:
    """As much of the start of `text` as fits, in whole words, with no sign that there was more."""
    return _one_end(text, max_tokens, last=False).rstrip()


def _end_of(text: str, max_tokens: int) -> str:
    return _one_end(text, max_tokens, last=True).lstrip()


def _assemble(text: str, room: int, notice: str, values: Sequence[str]) -> str:
    """One try at `shorten_text`, which may come out a few tokens over `room`."""
    listed: list[str] = []
    if values:
        allowed = int(room * _VALUES_SHARE)
        surely_shown = "\n".join(_ends(text, room - allowed))
        spent = tokens.count(_VALUES_LABEL) + 1
        for value in values:
            if value in surely_shown:
                continue
            cost = tokens.count(f" {value}")
            if spent + cost <= allowed:
                listed.append(value)
                spent += cost
        if listed:
            room -= spent
    first, last = _ends(text, room)
    listed = [value for value in listed if value not in first and value not in last]
    also = " ".join([_VALUES_LABEL, *listed]) if listed else ""
    return "\n".join(filter(None, (first, notice, also, last)))


def _ends(text: str, room: int) -> tuple[str, str]:
    """The start and the end of `text`, which share `room` tokens and do not overlap."""
    share = int(room * _HEAD_SHARE)
    first = start_of(text, share)
    return first, _end_of(text[max(len(first), len(text) - room * 16) :], room - share)


def _one_end(text: str, max_tokens: int, last: bool) -> str:
    """The start of `text`, or with `last` its end, within `max_tokens`.

    It guesses a length, then corrects it by the density found, so the cost does not grow with the text.
    """
    chars = max_tokens * 5
    while chars > 0:
        piece = _whole_words(text, chars, last)
        used = tokens.count(piece)
        if used <= max_tokens:
            return piece
        chars = min(len(piece) - 1, len(piece) * max_tokens // used)
    return ""


def _whole_words(text: str, chars: int, last: bool) -> str:
    """The first or `last` `chars` characters, less any word that this would break."""
    if chars >= len(text):
        return text
    if last:
        piece, beyond = text[-chars:], text[-chars - 1]
        from_the_break = piece
    else:
        piece, beyond = text[:chars], text[chars]
        from_the_break = piece[:-258:-1]
    if not _word_length(beyond):
        return piece
    broken = _word_length(from_the_break)
    if broken == 256:  # no word, but a blob
        return piece
    return piece[broken:] if last else piece[: chars - broken]


def _word_length(text: str) -> int:
    match = _WORD.match(text)
    return match.end() if match else 0
