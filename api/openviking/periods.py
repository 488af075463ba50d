"""The `since` and `until` of a search, and whether a hit lies between them."""

import re
from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple, Self

from turnkeep.core.errors import InvalidArgument

_AGO = re.compile(r"(\d{1,9})([smhdw])")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_DATE_CHARS = len("2025-01-31")


class Period(NamedTuple):
    """A stretch of time, with both its ends."""

    first: datetime = datetime.min.replace(tzinfo=UTC)
    last: datetime = datetime.max.replace(tzinfo=UTC)

    @classmethod
    def between(cls, since: str | None, until: str | None) -> Self:
        period = cls()
        if since:
            period = period._replace(first=_parse("since", since).first)
        if until:
            period = period._replace(last=_parse("until", until).last)
        if period.first > period.last:
            raise InvalidArgument("since: it is later than until")
        return period

    def holds(self, created_at: str) -> bool:
        """A memory has only a date, and counts if any of that day does. One without a date is in no bounded period."""
        if self == Period():
            return True
        try:
            created = _written(created_at)
        except ValueError:
            return False
        return created.first <= self.last and self.first <= created.last


def _parse(name: str, text: str) -> Period:
    ago = _AGO.fullmatch(text.strip())
    try:
        if ago is None:
            return _written(text.strip())
        moment = datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: int(ago[1])})
    except (ValueError, OverflowError):
        raise InvalidArgument(
            f"{name}: expected an ISO 8601 date or time, or an age such as 30m, 2h, 7d or 1w; got {text!r:.60}"
        ) from None
    return Period(moment, moment)


def _written(text: str) -> Period:
    """A date is the whole day. Without a zone, it is in UTC."""
    if len(text) <= _DATE_CHARS:
        day = date.fromisoformat(text)
        return Period(datetime.combine(day, time.min, UTC), datetime.combine(day, time.max, UTC))
    moment = datetime.fromisoformat(text)
    moment = moment.replace(tzinfo=moment.tzinfo or UTC)
    return Period(moment, moment)
