"""The part of a passage that shows why it was found."""

import re

from turnkeep.core.search.terms import terms_of

SNIPPET_CHARS = 400

_TOKEN = re.compile(r"\S+")
_LEAD_CHARS = 80
_SLACK_CHARS = 40


def snippet(text: str, weights: dict[str, float]) -> str:
    text = text.strip()
    if len(text) <= SNIPPET_CHARS:
        return text
    start, end = span_of_snippet(text, weights)
    return ("…" if start else "") + text[start:end].strip() + ("…" if end < len(text) else "")


def span_of_snippet(text: str, weights: dict[str, float]) -> tuple[int, int]:
    """Where it starts and ends, in a text that is longer than a snippet."""
    found: list[tuple[int, str]] = []
    for token in _TOKEN.finditer(text):
        for term in weights.keys() & terms_of(token[0]).split():
            found.append((token.start() + max(0, token[0].lower().find(term)), term))

    def worth(start: int) -> float:
        return sum(map(weights.__getitem__, {term for at, term in found if 0 <= at - start < SNIPPET_CHARS * 0.6}))

    at = max(sorted(at for at, _ in found)[:30], key=worth, default=0)
    start = max(0, min(at - _LEAD_CHARS, len(text) - SNIPPET_CHARS))
    end = start + SNIPPET_CHARS
    if start:
        start = max(start, *(text.find(space, start, start + _SLACK_CHARS) for space in " \n"))
    if end < len(text):
        end = max(text.rfind(space, end - _SLACK_CHARS, end) for space in " \n") + 1 or end
    return start, end
