"""When a message was written is among its terms, so a date in a query finds what was said then."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, timedelta

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    r"(?P<month>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\b"
)
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th)?\b", r"(?P<year>(?:19|20)\d\d)"
_SHAPES = [
    re.compile(shape, re.IGNORECASE | re.ASCII)
    for shape in (
        rf"\b{_YEAR}[-/](?P<month>\d\d?)(?:[-/](?P<day>\d\d?))?(?!\d)",
        rf"(?:{_YEAR} ?[年년] ?)?(?P<month>\d\d?) ?[月월](?: ?(?P<day>\d\d?) ?[日号일])?",
        rf"\b{_DAY} (?:of )?{_MONTH}(?:,? ?{_YEAR})?",
        rf"\b{_MONTH}\.? {_DAY}(?:,? ?{_YEAR})?",
        rf"\b{_MONTH},? (?:of )?{_YEAR}",
        rf"\b(?:in|of|during|since|last|this|early|late|mid)[ -]{_MONTH}",
        rf"\b(?:in|of|during) {_YEAR}\b",
    )
]
# People mostly tell of a thing on its day or soon after.
_NEARBY_DAYS = {0: 1.0, 1: 0.8, 2: 0.6, 3: 0.6, 4: 0.4, 5: 0.4, 6: 0.4, 7: 0.4, -1: 0.4}
_MAX_DATES = 4


def written(timestamp: str) -> str:
    """The terms for an ISO time. Its day is the writer's own, in whatever zone."""
    year, month, day = timestamp[:4], timestamp[5:7], timestamp[8:10]
    return f"_y{year} _m{month} _d{month}{day}" if (year + month + day).isdigit() else ""


def asked(text: str) -> Iterator[tuple[str, float]]:
    """The terms, with their weights, for the dates that a query names."""
    for shape in _SHAPES:
        for _, match in zip(range(_MAX_DATES), shape.finditer(text), strict=False):
            with suppress(ValueError):
                yield from _terms(**match.groupdict())
        text = shape.sub(" ", text)


def _terms(year: str | None = None, month: str | None = None, day: str | None = None) -> list[tuple[str, float]]:
    terms = [(f"_y{year}", 1.0)] if year else []
    if month:
        number = int(month) if month.isdigit() else _MONTHS.index(month[:3].lower()) + 1
        when = date(int(year or 2000), number, int(day or 1))
        terms.append((f"_m{number:02}", 1.0))
        if day:
            terms += [(f"_d{when + timedelta(days):%m%d}", weight) for days, weight in _NEARBY_DAYS.items()]
    return terms
