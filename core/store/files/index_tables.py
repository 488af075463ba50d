"""The tables of a user's search index, laid out so that removing a passage costs only that passage.

SQLite does not forget easily. FTS5 only notes a removal, and keeps the words until it next merges them. And a page that
is split keeps copies of its old rows in its unused room, even under `secure_delete`. So:

- `texts` has all that can be read. Rows are only added at its end, which splits no page, so each lies in one place. To
  remove one is to overwrite it with as many zeros, which SQLite does where it lies. The vectors are kept the same way.
- `words`, the full-text index, never sees a word: only its 32-bit checksum. Two words may share one, which at worst
  offers a passage that ranking then finds nothing in.
- `passages` leads from a passage's id to its row.

The zeroed rows, and the checksums that FTS5 has not let go, are *purged* by writing the file anew. That happens once
they are a fifth of it. A session that is dropped should leave not even checksums. So a small index is then purged at
once, and a large one notes in `dropped` that a purge is owed, which many deletions can share.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from zlib import crc32

import msgspec

from turnkeep.core.clock import Clock
from turnkeep.core.search.index import FORMAT, MAX_SESSIONS, Cursor, Embedded, Passage, Source, Span, passage_id, unpack
from turnkeep.core.store.files.index_vectors import Vectors

VERSION = FORMAT

SCHEMA = f"""
BEGIN;
CREATE TABLE cursors (number INTEGER PRIMARY KEY, session_id TEXT NOT NULL UNIQUE, cursor TEXT NOT NULL);
CREATE TABLE passages (id INTEGER PRIMARY KEY, row INTEGER NOT NULL);
CREATE TABLE texts (row INTEGER PRIMARY KEY, id INTEGER, terms TEXT, source BLOB, text TEXT);
CREATE VIRTUAL TABLE words USING fts5(checksums, content='', tokenize=ascii);
CREATE TABLE zeroed (row INTEGER PRIMARY KEY);
CREATE TABLE dropped (number INTEGER NOT NULL);
CREATE TABLE model (name TEXT NOT NULL);
CREATE TABLE vectors (row INTEGER PRIMARY KEY, vector BLOB NOT NULL);
CREATE TABLE sketches (block INTEGER PRIMARY KEY, slots BLOB NOT NULL);
PRAGMA user_version = {VERSION};
PRAGMA application_id = %d;
COMMIT;
"""

_ROWS_PER_INSERT = 200
_FEW_ROWS = 1000  # so many zeroed are not worth a purge, and so many live make one cheap
_COUNTED = 1000  # of the passages that have a term
_LIVE_ROWS_PER_ZEROED = 4
_JOINED = "FROM passages JOIN texts USING (row) WHERE passages.id"
_LISTED = "IN (SELECT value FROM json_each(?))"
_ZERO = """
UPDATE texts SET
    terms = CAST(zeroblob(length(CAST(terms AS BLOB))) AS TEXT),
    source = zeroblob(length(source)),
    text = CAST(zeroblob(length(CAST(text AS BLOB))) AS TEXT)
WHERE row = ?
"""

_encode = msgspec.msgpack.encode
_cursors = msgspec.json.Decoder(list[Cursor]).decode
_terms = msgspec.json.Decoder(dict[int, str]).decode
_source = msgspec.msgpack.Decoder(Source).decode


class SqliteIndex:
    """One transaction. Rows travel many to a statement, since sqlite3 has to win the GIL back after each step."""

    def __init__(self, db: sqlite3.Connection, clock: Clock) -> None:
        self._db = db
        self._clock = clock
        self._vectors = Vectors(db)
        self._lengths: dict[Span, dict[int, int]] = {}  # for estimates, so they need not follow a change
        self.is_purged = False  # once committed, the file has to be replaced with a copy

    @property
    def identity(self) -> int:
        return int(self._one("PRAGMA application_id")[0])

    def cursors(self, only: str | None = None) -> dict[str, Cursor]:
        query = "SELECT group_concat(cursor) FROM cursors"
        row = self._one(query) if only is None else self._one(f"{query} WHERE session_id = ?", only)
        return {cursor.session_id: cursor for cursor in _cursors(f"[{row[0] or ''}]")}

    def cursor(self, session_id: str) -> Cursor | None:
        return self.cursors(session_id).get(session_id)

    def session_id(self, id: int) -> str:
        return str(self._one("SELECT session_id FROM cursors WHERE number = ?", unpack(id)[1])[0])

    def new_number(self) -> int:
        number = int(self._one("SELECT coalesce(max(number), 0) + 1 FROM cursors")[0])
        if number >= MAX_SESSIONS:
            raise sqlite3.DatabaseError(f"an index holds {MAX_SESSIONS - 1:,} sessions")  # a new one starts from 1
        return number

    def save(self, cursor: Cursor) -> None:
        row = (cursor.number, cursor.session_id, msgspec.json.encode(cursor).decode())
        self._db.execute("REPLACE INTO cursors VALUES (?, ?, ?)", row)

    def drop(self, session_id: str) -> bool:
        cursor = self.cursor(session_id)
        if cursor is None:
            return False
        for memory in (False, True):
            self.remove(Span.of(memory, cursor.number))
        self._db.execute("DELETE FROM cursors WHERE number = ?", (cursor.number,))
        self._db.execute("INSERT INTO dropped VALUES (?)", (cursor.number,))
        if self._has_at_most(_FEW_ROWS):
            self.is_purged = True
        return not self.is_purged

    def purge(self) -> None:
        if self._one("SELECT EXISTS (SELECT 1 FROM dropped)")[0]:
            self.is_purged = True

    def add(self, memory: bool, number: int, passages: Sequence[Passage]) -> None:
        if not passages:
            return
        first = self._one("SELECT coalesce(max(row), 0) + 1 FROM texts")[0]
        texts, words = [], []
        for row, passage in enumerate(self._clock.paced(passages), first):
            id = passage_id(memory, number, passage.place, passage.piece)
            texts.append((row, id, passage.terms, _encode(passage.source), passage.text))
            words.append((id, _checksums(passage.terms)))
        self._insert("texts", texts)
        self._db.execute("INSERT INTO passages SELECT id, row FROM texts WHERE row >= ?", (first,))
        self._insert("words (rowid, checksums)", words)

    def remove(self, span: Span) -> int:
        found = self._db.execute(f"SELECT passages.id, row, terms {_JOINED} BETWEEN ? AND ?", span).fetchall()
        if not found:
            return 0
        rows = [(row,) for _, row, _ in found]
        self._insert("words (words, rowid, checksums)", [("delete", id, _checksums(terms)) for id, _, terms in found])
        self._db.executemany(_ZERO, rows)
        self._insert("zeroed", rows)
        self._vectors.zero([row for _, row, _ in found])
        self._db.execute("DELETE FROM passages WHERE id BETWEEN ? AND ?", span)
        zeroed = self._one("SELECT count(*) FROM zeroed")[0]
        if zeroed >= _FEW_ROWS and self._has_at_most(zeroed * _LIVE_ROWS_PER_ZEROED):
            self.is_purged = True
        return len(found)

    def count(self, term: str, span: Span, at_most: int = -1) -> int:
        """A common term is taken to be as dense in the whole span as it is among the span's last messages."""
        matches = "SELECT rowid AS id FROM words WHERE words MATCH ? AND rowid BETWEEN ? AND ? ORDER BY 1 DESC LIMIT ?"
        is_estimate = at_most < 0 and not unpack(span.first)[0]  # memories are few
        limit = _COUNTED if is_estimate else at_most
        found, first = self._one(f"SELECT count(*), min(id) FROM ({matches})", _checksums(term), *span, limit)
        if not is_estimate or found < limit:
            return int(found)
        lengths = self._lengths_in(span)
        _, first_number, first_place, _ = unpack(first)
        covered = sum(length for number, length in lengths.items() if number >= first_number) - (first_place - 1)
        return int(max(found, found * sum(lengths.values()) // max(1, covered)))

    def counts(self, terms: Sequence[str], span: Span, at_most: int = -1) -> list[int]:
        return [self.count(term, span, at_most) for term in terms]

    def best(
        self, groups: Iterable[Iterable[str]], span: Span, left_out: Sequence[Span], among: int, limit: int
    ) -> list[int]:
        query = " AND ".join("(" + " OR ".join(map(_checksums, group)) + ")" for group in groups)
        matches = (
            "SELECT rowid AS id, bm25(words) AS cost FROM words WHERE words MATCH ? AND rowid BETWEEN ? AND ? "
            f"{'AND rowid NOT BETWEEN ? AND ? ' * len(left_out)} ORDER BY rowid DESC LIMIT ?"
        )
        ranked = f"SELECT id, min(cost) FROM ({matches}) GROUP BY id >> ? ORDER BY 2, 1 DESC LIMIT ?"
        shift = 0 if unpack(span.first)[0] else 16
        values = (query, *span, *chain(*left_out), among, shift, limit)
        ids = self._one(f"SELECT json_group_array(id) FROM ({ranked})", *values)
        return msgspec.json.decode(ids[0], type=list[int])

    def terms(self, ids: Iterable[int]) -> dict[int, str]:
        query = f"SELECT json_group_object(CAST(passages.id AS TEXT), terms) {_JOINED} {_LISTED}"
        return _terms(self._one(query, str(list(ids)))[0])

    def texts(self, ids: Iterable[int]) -> dict[int, tuple[Source, str]]:
        rows = self._db.execute(f"SELECT passages.id, source, text {_JOINED} {_LISTED}", (str(list(ids)),))
        return {id: (_source(source), text) for id, source, text in rows}

    def passages(self, span: Span) -> list[tuple[int, Source, str]]:
        rows = self._db.execute(f"SELECT passages.id, source, text {_JOINED} BETWEEN ? AND ? ORDER BY 1", span)
        return [(id, _source(source), text) for id, source, text in rows]

    def last(self, span: Span) -> int | None:
        id: int | None = self._one("SELECT max(id) FROM passages WHERE id BETWEEN ? AND ?", *span)[0]
        return id

    def unembedded(self, model: str, limit: int) -> dict[int, str]:
        return {id: text for _, id, text in self._vectors.waiting(model, limit)}

    def embed(self, model: str, embedded: Sequence[Embedded]) -> None:
        self._vectors.add(model, embedded)

    def nearest(self, model: str, sketch: bytes, span: Span, left_out: Sequence[Span], limit: int) -> dict[int, bytes]:
        return self._vectors.nearest(model, sketch, span, left_out, limit)

    def commit(self) -> None:
        if self.is_purged:
            for table in ("texts", "vectors", "zeroed"):
                self._db.execute(f"DELETE FROM {table} WHERE row IN (SELECT row FROM zeroed)")
            self._db.execute("DELETE FROM dropped")
            self._db.execute("INSERT INTO words (words) VALUES ('optimize')")
        self._db.execute("COMMIT")

    def agrees_with_itself(self) -> bool:
        """Whether `words` has just the terms of the passages. FTS5 cannot tell, since it keeps no copy of them."""
        self._db.execute("CREATE VIRTUAL TABLE temp.indexed USING fts5vocab(main, words, row)")
        stored: Counter[str] = Counter()
        for (terms,) in self._db.execute("SELECT terms FROM passages JOIN texts USING (row)"):
            stored.update(_checksums(terms).split())
        return stored == Counter(dict(self._db.execute("SELECT term, cnt FROM temp.indexed")))

    def copy_to(self, path: str) -> None:
        self._db.execute("VACUUM INTO ?", (path,))

    def _has_at_most(self, passages: int) -> bool:
        """It counts no further than that."""
        return bool(self._one("SELECT count(*) FROM (SELECT 1 FROM passages LIMIT ?)", passages + 1)[0] <= passages)

    def _lengths_in(self, span: Span) -> dict[int, int]:
        """How many messages each of its sessions has, by their numbers."""
        if span not in self._lengths:
            query = "SELECT group_concat(cursor) FROM cursors WHERE number BETWEEN ? AND ?"
            row = self._one(query, unpack(span.first)[1], unpack(span.last)[1])
            self._lengths[span] = {cursor.number: cursor.seq for cursor in _cursors(f"[{row[0] or ''}]")}
        return self._lengths[span]

    def _insert(self, into: str, rows: Sequence[tuple[object, ...]]) -> None:
        marks = f"({','.join('?' * len(rows[0]))})"
        for start in range(0, len(rows), _ROWS_PER_INSERT):
            some = rows[start : start + _ROWS_PER_INSERT]
            self._db.execute(f"INSERT INTO {into} VALUES {','.join([marks] * len(some))}", [*chain(*some)])

    def _one(self, query: str, *values: object) -> sqlite3.Row:
        row: sqlite3.Row | None = self._db.execute(query, values).fetchone()
        if row is None:
            raise sqlite3.DatabaseError("a row is missing")
        return row


def _checksums(terms: str) -> str:
    return " ".join(map(str, map(crc32, terms.encode().split())))
