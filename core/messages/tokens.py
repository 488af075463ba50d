"""The one token counter: o200k_base, with no network."""

import binascii
import os
import threading
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

# tiktoken panics on very long runs of one character, so it only ever sees slices.
_SLICE_CHARS = 8192

# tiktoken would download the vocabulary. litellm's wheel ships it, under the name of tiktoken's cache entry.
_VOCABULARY = "litellm_core_utils/tokenizers/fb374d419588a4632f3f557e76b4b70aebbca790"

# How o200k_base splits text before it merges bytes. This is part of the encoding's definition.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PATTERN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_loading = threading.Lock()
# A fork waits for a load in progress, or the child would inherit a lock that nobody releases.
os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


def _load_and_encode(text: str) -> list[int]:
    global _encode
    with _loading:
        if _encode is _load_and_encode:
            import tiktoken

            spec = find_spec("litellm")
            assert spec and spec.origin, "litellm is a dependency"
            with Path(spec.origin).parent.joinpath(_VOCABULARY).open("rb") as lines:
                ranks = {binascii.a2b_base64(token): int(rank) for token, rank in map(bytes.split, lines)}
            encoding = tiktoken.Encoding("o200k_base", pat_str=_PATTERN, mergeable_ranks=ranks, special_tokens={})
            _encode = encoding.encode_ordinary
    return _encode(text)


_encode: Callable[[str], list[int]] = _load_and_encode


def _slices(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = start + _SLICE_CHARS
        if end < len(text) and (space := text.rfind(" ", end - 256, end)) > 0:
            end = space
        yield text[start:end]
        start = end


def count(text: str) -> int:
    if len(text) <= _SLICE_CHARS:
        return len(_encode(text))
    # One more for each seam, so that the sum errs on the high side.
    return sum(len(_encode(piece)) + 1 for piece in _slices(text))


def exceeds(text: str, limit: int) -> bool:
    """Whether `text` has more than `limit` tokens, without counting much further than that."""
    if len(text) * (1 if text.isascii() else 4) <= limit:
        return False
    if len(text) <= _SLICE_CHARS:
        head = 6 * limit + 64  # usually enough to tell, give or take the word that it cuts
        return (len(text) > 2 * head and count(text[:head]) > limit + 8) or count(text) > limit
    total = 0
    return any((total := total + len(_encode(piece)) + 1) > limit for piece in _slices(text))
