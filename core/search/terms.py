"""Turns text into the terms that the index holds. A term has only letters, digits and marks, so it is never syntax.

Changing what this yields calls for a new FORMAT in `index.py`.
"""

import unicodedata
from collections.abc import Iterator
from itertools import pairwise

import regex
from Stemmer import Stemmer

from turnkeep.core.search.vocabulary import BASE_FORMS
from turnkeep.core.text_cache import remembered

_MAX_TERM_CHARS = 80
_CACHED_CHARS = 48

_UNSPACED = r"[[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]&&[\p{L}\p{N}\p{M}]]"
_LETTERS = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}][[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED}]*+"
_WORD = regex.compile(rf"(?V1)(?P<unspaced>{_UNSPACED}+)|{_LETTERS}(?:[_./\\:@'’\-]{{1,3}}{_LETTERS})*+")

_CLITIC = regex.compile(r"(?i)(?:n['’]t|['’](?:s|re|ve|ll|d|m))$")
_BETWEEN_NAMES = regex.compile(r"[./\\:@'’]+")
_BETWEEN_PARTS = regex.compile(r"[_-]+|(?<=\p{Ll})(?=\p{Lu})|(?<=[\p{Lu}\d])(?=\p{Lu}\p{Ll}{2})")
_NUMBERED = regex.compile(r"(\p{L}*+)(\d++)(\p{L}*+)")
# Hebrew and Arabic are mostly written without their vowel marks.
_ACCENT = regex.compile(r"(?V1)[\p{Mn}&&[\u0300-\u036f\u0591-\u05c7\u064b-\u0670\ufe00-\ufe0f]]")
_SOFT_HYPHEN = "\u00ad"


def terms_of(text: str) -> str:
    """In order, with a space between them."""
    tokens = (_cached(token) if len(token) <= _CACHED_CHARS else _token_terms(token) for token in text.split())
    return " ".join(filter(None, tokens))


def words_in(text: str) -> Iterator[tuple[str, bool]]:
    """Each word or identifier, or run of a script that leaves no spaces, and whether it is the latter."""
    for match in _WORD.finditer(unicodedata.normalize("NFKC", text.replace(_SOFT_HYPHEN, ""))):
        yield match[0], match["unspaced"] is not None


def split(word: str) -> tuple[list[str], list[str]]:
    """The parts of an identifier, and its wholes: each name of several parts, then the entire path."""
    names = [list(filter(None, _BETWEEN_PARTS.split(name))) for name in _BETWEEN_NAMES.split(_CLITIC.sub("", word))]
    parts = [part for name in names for part in name]
    wholes = ["".join(name) for name in names if len(name) > 1]
    return parts, [*wholes, "".join(parts)] if len(names) > 1 else wholes


def stem(word: str) -> str:
    word = word.casefold()
    if not word.isascii():
        word = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFD", word)))
    word = word[:_MAX_TERM_CHARS]
    return str(Stemmer("english", 0).stemWord(BASE_FORMS.get(word, word)))  # one cannot be shared between threads


def pairs(run: str) -> list[str]:
    return [first + second for first, second in pairwise(run)]


def _token_terms(token: str) -> str:
    return " ".join(
        _cached_word(word, unspaced) if len(word) <= _CACHED_CHARS else _word_terms(word, unspaced)
        for word, unspaced in words_in(token)
    )


def _word_terms(word: str, unspaced: bool) -> str:
    if unspaced:
        return " ".join([*pairs(word), *word])
    parts, wholes = split(word)
    return " ".join(map(stem, [*parts, *wholes, *(piece for part in parts for piece in _around_number(part))]))


def _around_number(part: str) -> list[str]:
    """`sha256sum` has `sha`, `256`, `sum` and `sha256`. A query is not cut so, or an id would match by its digits."""
    match = _NUMBERED.fullmatch(part)
    if not match:
        return []
    head, number, tail = match.groups()
    return [piece for piece in dict.fromkeys((head, number, tail, head + number)) if 2 < len(piece) < len(part)]


_cached = remembered(3_000_000)(_token_terms)
_cached_word = remembered(3_000_000)(_word_terms)
