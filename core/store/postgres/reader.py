"""Reading a session's archives and outputs, with no lock."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from turnkeep.core.archive.coverage import DAMAGED_DONE, ArchiveMeta, Done, Failure, holding
from turnkeep.core.errors import Stale
from turnkeep.core.keys import archive_id
from turnkeep.core.messages.message import PAGE_BYTES, Message
from turnkeep.core.store.gaps import missing_messages
from turnkeep.core.store.outputs import StoredOutputs
from turnkeep.core.store.postgres.database import Row
from turnkeep.core.store.postgres.rows import HERE, SessionRows, record, records
from turnkeep.core.store.records import Contents, OutputMeta, SessionMeta, lost_meta
from turnkeep.core.summary.contract import Memory

_METAS_PER_READ = 128
_MAX_CACHED_METAS = 4096
_READ_AHEAD_TOKENS = PAGE_BYTES // 8

_CONTENTS = """
SELECT a.number, a.has_reasoning, a.meta, m.data FROM turnkeep.archives a LEFT JOIN LATERAL (
    SELECT seq, data FROM turnkeep.messages
    WHERE owner = a.owner AND session = a.session AND seq BETWEEN a.first_seq AND a.last_seq
    UNION ALL
    SELECT seq, data FROM turnkeep.messages WHERE owner = a.owner AND session = a.session AND seq = ANY(a.carried)
) m ON true
WHERE a.owner = %(owner)s AND a.session = %(session)s AND a.number BETWEEN %(first)s AND %(last)s {unchanged}
ORDER BY a.number, m.seq
"""
# The nearest archive before a number, and the last seq before the nearest after it.
_AROUND = f"""
SELECT
    coalesce((SELECT max(number) FROM turnkeep.archives WHERE {HERE} AND number < %(number)s), 0),
    coalesce((SELECT max(last_seq) FROM turnkeep.archives WHERE {HERE} AND number < %(number)s), 0),
    coalesce((SELECT min(first_seq) - 1 FROM turnkeep.archives WHERE {HERE} AND number > %(number)s), archived)
FROM turnkeep.sessions WHERE {HERE} AND archives >= %(number)s
"""
_UNCHANGED = f"AND EXISTS (SELECT FROM turnkeep.sessions WHERE {HERE} AND incarnation = %(incarnation)s)"


class ArchiveRow(NamedTuple):
    """What a survey needs of one archive."""

    meta: bytes | None = None
    failure: bytes | None = None
    done: bytes | None = None
    overview: bytes | None = None


class Archives:
    """An ArchiveReader.

    An operation holds no lock, so another process may rewind the session under it. Given the `incarnation` that the
    operation knows, this raises Stale rather than show it the archives of another.
    """

    def __init__(self, rows: SessionRows, incarnation: str | None = None) -> None:
        self._rows = rows
        self._incarnation = incarnation
        self._metas: dict[int, ArchiveMeta] = {}
        self._read_ahead: dict[int, Contents] = {}
        self.uncovered = range(0)  # a context reads these one after another, so they are fetched together

    def count(self, at_least: int) -> int:
        return max(at_least, self._rows.value(f"SELECT archives FROM turnkeep.sessions WHERE {HERE}") or 0)

    def holding(self, seq: int, count: int) -> int:
        return holding(self, seq, count)

    def meta(self, number: int) -> ArchiveMeta:
        if number == 0:
            return ArchiveMeta(first_seq=1, last_seq=0)
        if number not in self._metas:
            if len(self._metas) >= _MAX_CACHED_METAS:
                self._metas.clear()
            first = number - number % _METAS_PER_READ
            page = self.select("number, meta, first_seq, last_seq", first, first + _METAS_PER_READ)
            for found, data, first_seq, last_seq in page:
                rebuilt = ArchiveMeta(first_seq, last_seq, had_query=True, rebuilt=True)
                self._metas[found] = record(data, ArchiveMeta) or rebuilt
        return self._metas.get(number) or self._meta_of_missing(number)

    def remember(self, number: int, meta: ArchiveMeta | None) -> None:
        if meta:
            self._metas[number] = meta

    def row(self, number: int) -> ArchiveRow:
        found = self.select("meta, failure, done, overview", number, number)
        return ArchiveRow(*found[0]) if found else ArchiveRow()

    def done(self, number: int) -> Done | None:
        return _done(self._column("done", number))

    def failure(self, number: int) -> Failure | None:
        return _failure(self._column("failure", number))

    def overview(self, number: int, done: Done) -> str | None:
        return _overview(self._column("overview", number), done)

    def memories(self, number: int) -> list[Memory]:
        return records((self._column("memories", number) or b"").splitlines(), Memory)

    def was_started(self, number: int, incarnation: str) -> bool:
        return bool(self._column("started", number) == incarnation)

    def contents(self, number: int, *, reasoning: bool) -> Contents:
        if reasoning and number in self._read_ahead:
            return self._read_ahead.pop(number)
        last = self._last_to_read_with(number) if reasoning else number
        found = dict(self._fetch(number, last, reasoning))
        wanted = found.pop(number, None)
        self._read_ahead = found
        if wanted is not None:
            return wanted
        meta, name = self.meta(number), archive_id(number)
        gaps = missing_messages([], name, meta.first_seq, meta.last_seq)
        return Contents([], [], [*gaps, (name, "the archive is missing", None, None)], [])

    def forget_read_ahead(self) -> None:
        self._read_ahead = {}

    def select(self, columns: str, first: int, last: int) -> list[Row]:
        """Of the archives with these numbers."""
        statement = f"SELECT {columns} FROM turnkeep.archives WHERE {HERE} AND number BETWEEN %(first)s AND %(last)s"
        return self._run(statement + " {unchanged}", first, last)

    def check_unchanged(self) -> None:
        """For when something is missing: that is no damage if it has been taken back."""
        if self._incarnation is not None:
            incarnation = self._rows.value(f"SELECT incarnation FROM turnkeep.sessions WHERE {HERE}")
            if incarnation is None:
                raise self._rows.not_found()
            if incarnation != self._incarnation:
                raise Stale("the session was rewound while it was being read; try again")

    def _meta_of_missing(self, number: int) -> ArchiveMeta:
        """For an archive whose row is lost. Of several in a row, the first is given all the messages between."""
        found = self._rows.run(_AROUND, number=number)
        if not found:
            return ArchiveMeta(first_seq=1, last_seq=0, rebuilt=True)
        earlier, earlier_last_seq, last_seq = found[0]
        first_seq = earlier_last_seq + 1 if earlier == number - 1 else last_seq + 1
        return ArchiveMeta(first_seq, last_seq, had_query=True, rebuilt=True)

    def _run(self, statement: str, first: int, last: int) -> list[Row]:
        statement = statement.format(unchanged="" if self._incarnation is None else _UNCHANGED)
        found = self._rows.run(statement, first=first, last=last, incarnation=self._incarnation)
        if not found:
            self.check_unchanged()
        return found

    def _column(self, name: str, number: int) -> Any:
        found = self.select(name, number, number)
        return found[0][0] if found else None

    def _last_to_read_with(self, number: int) -> int:
        last = number
        tokens = 0
        while last in self.uncovered and last + 1 in self.uncovered and tokens < _READ_AHEAD_TOKENS:
            last += 1
            tokens += self.meta(last).tokens
        return last

    def _fetch(self, first: int, last: int, reasoning: bool) -> Iterator[tuple[int, Contents]]:
        found = self._run(_CONTENTS, first, last)
        for (number, has_reasoning, stored_meta), group in groupby(found, key=lambda row: row[:3]):
            meta = record(stored_meta, ArchiveMeta) or self.meta(number)
            messages, unreadable = read_messages(self._rows.clock.paced([row[3] for row in group if row[3]]))
            if not (reasoning and has_reasoning):
                messages = [message.without_reasoning() for message in messages]
            own = bisect_left(messages, meta.first_seq, key=lambda message: message.seq)
            gaps = missing_messages(messages, archive_id(number), meta.first_seq, meta.last_seq)
            yield number, Contents(messages[own:], messages[:own], gaps, unreadable)


class FetchedArchives:
    """ArchiveRecords for one survey. They hold the rows that came with a session's own, and read any other once."""

    def __init__(self, archives: Archives, rows: dict[int, ArchiveRow]) -> None:
        self._archives = archives
        self._rows = rows
        for number, row in rows.items():
            archives.remember(number, record(row.meta, ArchiveMeta))

    def meta(self, number: int) -> ArchiveMeta:
        return self._archives.meta(number)

    def done(self, number: int) -> Done | None:
        return _done(self._row(number).done)

    def failure(self, number: int) -> Failure | None:
        return _failure(self._row(number).failure)

    def overview(self, number: int, done: Done) -> str | None:
        return _overview(self._row(number).overview, done)

    def _row(self, number: int) -> ArchiveRow:
        if number not in self._rows:
            self._rows[number] = self._archives.row(number)
            self._archives.remember(number, record(self._rows[number].meta, ArchiveMeta))
        return self._rows[number]


class Outputs(StoredOutputs):
    def __init__(self, rows: SessionRows) -> None:
        self._rows = rows

    def _names(self) -> list[str]:
        return [id for (id,) in self._rows.run(f"SELECT id FROM turnkeep.outputs WHERE {HERE}")]

    def _has(self, id: str) -> bool:
        return bool(self._column("true", id))

    def _meta(self, id: str) -> OutputMeta | None:
        return record(self._column("meta", id), OutputMeta)

    def _data(self, id: str) -> bytes | None:
        data: bytes | None = self._column("data", id)
        return data

    def _column(self, name: str, id: str) -> Any:
        return self._rows.value(f"SELECT {name} FROM turnkeep.outputs WHERE {HERE} AND id = %(id)s", id=id)


class PostgresReader:
    """A SessionReader."""

    def __init__(self, rows: SessionRows) -> None:
        self._rows = rows
        self.archives = Archives(rows)
        self.outputs = Outputs(rows)

    def meta(self) -> SessionMeta | None:
        data = self._rows.value(f"SELECT meta FROM turnkeep.sessions WHERE {HERE}")
        if data is None:
            return None
        return record(data, SessionMeta) or lost_meta(self._rows.key)

    def archive_count(self, meta: SessionMeta) -> int:
        return meta.archives or self.archives.count(0)

    def set_aside(self) -> Iterator[bytes]:
        for (data,) in self._rows.run(f"SELECT data FROM turnkeep.set_aside WHERE {HERE} ORDER BY number"):
            yield data


def read_messages(rows: Iterable[bytes]) -> tuple[list[Message], list[bytes]]:
    """Those that can be read, and the bytes of those that cannot."""
    messages = []
    unreadable = []
    for data in rows:
        message = record(data, Message)
        if message:
            messages.append(message)
        else:
            unreadable.append(data)
    return messages, unreadable


def _done(data: bytes | None) -> Done | None:
    return None if data is None else record(data, Done) or DAMAGED_DONE


def _failure(data: bytes | None) -> Failure | None:
    return None if data is None else record(data, Failure) or Failure()


def _overview(data: bytes | None, done: Done) -> str | None:
    return data.decode(errors="replace") if data and done.vouches_for(data) else None
