"""Counts tokens. Every budget in turnkeep is measured here, in OpenAI's o200k_base encoding.

tiktoken would download the vocabulary, so a copy ships beside this file (see o200k_base.LICENSE). Building an encoder
from all of it takes a fifth of a second, which is most of the life of a command or a hook that appends one message.
But encoding a text only ever looks up tokens that occur in it. So the first count of a process builds an encoder from
just those, at a fifth of the cost and with the same result. The next count builds the whole.
"""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from turnkeep.core import forks

# tiktoken panics on very long runs of one character, so it only ever sees slices.
_SLICE_CHARS = 8192

# How o200k_base splits text before it merges bytes. This is part of the encoding's definition.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PATTERN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_loading = forks.guard()
_early_counts = itertools.count()


def vocabulary() -> list[bytes]:
    """The bytes of every token of o200k_base, in order of rank."""
    packed = Path(__file__).with_name("o200k_base.msgpack").read_bytes()
    return msgspec.msgpack.decode(packed, type=list[bytes])


def load() -> None:
    """Builds the whole encoder now, so that no later count waits for it."""
    global _encode
    with _loading:
        if _encode is _encode_before_loading:
            _encode = _encoder(dict(zip(vocabulary(), itertools.count(), strict=False)))


def _encoder(ranks: dict[bytes, int]) -> Callable[[str], list[int]]:
    import tiktoken

    encoding = tiktoken.Encoding("o200k_base", pat_str=_PATTERN, mergeable_ranks=ranks, special_tokens={})
    ranks.clear()  # the encoder has made its own copy, and this one takes 20 MB
    return encoding.encode_ordinary


def _ranks_for(text: str) -> dict[bytes, int]:
    """Every token that occurs in `text`, and a few that only begin like one."""
    data = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()  # as tiktoken mends surrogates
    beginnings = {data[at : at + size] for size in range(1, 5) for at in range(len(data))} | {b" "}  # never none
    return {token: rank for rank, token in enumerate(vocabulary()) if token[:4] in beginnings}


def _encode_before_loading(text: str) -> list[int]:
    """Stands in for `_encode` until `load` puts the whole encoder in its place."""
    if next(_early_counts) == 0 and len(text) < _SLICE_CHARS // 2:
        return _encoder(_ranks_for(text))(text)
    load()
    return _encode(text)


_encode: Callable[[str], list[int]] = _encode_before_loading


def _slices(text: str) -> Iterator[str]:
    """`text` in pieces that tiktoken can take, split at a space where one is near."""
    start = 0
    while start < len(text):
        end = start + _SLICE_CHARS
        if end < len(text):
            space = text.rfind(" ", end - 256, end)
            if space > 0:
                end = space
        yield text[start:end]
        start = end


def count(text: str) -> int:
    """The number of tokens in `text`."""
    if len(text) <= _SLICE_CHARS:
        return len(_encode(text))
    # One more for each seam, so that the sum errs on the high side.
    return sum(len(_encode(piece)) + 1 for piece in _slices(text))


def exceeds(text: str, limit: int) -> bool:
    """Whether `text` has more than `limit` tokens, without counting much further than that."""
    most_bytes = len(text) if text.isascii() else 4 * len(text)
    if most_bytes <= limit:  # a token is at least one byte
        return False
    if len(text) <= _SLICE_CHARS:
        head = 6 * limit + 64  # usually enough to tell, give or take the word that it cuts
        if len(text) > 2 * head and count(text[:head]) > limit + 8:
            return True
        return count(text) > limit
    total = 0
    for piece in _slices(text):
        total += len(_encode(piece)) + 1
        if total > limit:
            return True
    return False
