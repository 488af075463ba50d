"""Finds the lines that match a user's pattern. RE2 never backtracks, and a deadline bounds the rest."""

import time
from collections.abc import Iterator

import re2

from turnkeep.core.errors import InvalidArgument, Timeout

GREP_SECONDS = 10

_MAX_PROGRAM = 20_000
_WINDOW_BYTES = 1 << 14  # of a long line, searched at a time
_SHOWN_BYTES = 1 << 13


class Grep:
    def __init__(self, pattern: str, case_insensitive: bool) -> None:
        options = re2.Options()
        options.case_sensitive, options.log_errors, options.never_capture = not case_insensitive, False, True
        try:
            self._pattern = re2.compile(pattern.encode(), options)
        except re2.error as error:
            cause = error.args[0].decode(errors="replace")
            raise InvalidArgument(f"pattern: {cause:.200}; it is a regular expression in RE2's syntax") from None
        if self._pattern.programsize > _MAX_PROGRAM:
            raise InvalidArgument("pattern: it is too complex; use fewer or shorter repeats")
        self._deadline = time.monotonic() + GREP_SECONDS

    def matches(self, text: str) -> Iterator[tuple[int, str]]:
        """Each line's number, and the line, or of a very long one the part around the match."""
        for number, line in enumerate(text.encode().removesuffix(b"\n").split(b"\n") if text else (), 1):
            for start in range(0, max(1, len(line)), _WINDOW_BYTES):
                if time.monotonic() > self._deadline:
                    raise Timeout(f"grep stopped after {GREP_SECONDS} s; narrow the uri or simplify the pattern")
                match = self._pattern.search(line, start, start + 2 * _WINDOW_BYTES)
                if match:
                    first = max(0, min(match.start() - _SHOWN_BYTES // 2, len(line) - _SHOWN_BYTES))
                    yield number, line[first : first + _SHOWN_BYTES].decode(errors="ignore")
                    break
