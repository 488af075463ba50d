"""The rows of a user's search index. It needs no extension, and none of PostgreSQL's own parsing of text.

A passage has its terms as a sorted array of numbers, each the term's checksum under 31 bits of the owner's hash. GIN
indexes those arrays, so one user's terms lie together, and a search never reads what others have said with the same
word. Two words may share a number, which at worst offers a passage that ranking then finds nothing in.

Passages have serials in the order in which they came, and are embedded in that order.

GIN gives every match or none, and a common word matches much of a history. Three things keep a query from reading that:

- Each array also has two *labels*, which are made like terms: one for the passage's kind, and one for its session. A
  query names the label of its span, so GIN passes over the rest of what the user has said.
- Small indexes hold *samples* of the passages, taken by serial. A term is counted in the smallest sample that has it
  often enough to go by, so only a rare term is counted in full.
- Where matches are dense, the newest are found by walking back through the passages, and not by their words.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any
from uuid import UUID
from zlib import crc32

import msgspec

from turnkeep.core.errors import Damaged, TooLarge
from turnkeep.core.search.index import (
    FORMAT,
    MAX_SESSIONS,
    Cursor,
    Embedded,
    Passage,
    Peek,
    Source,
    Span,
    in_session,
    passage_id,
    unpack,
)
from turnkeep.core.store.postgres.database import Database, Row
from turnkeep.core.store.postgres.rows import session_hash
from turnkeep.core.store.postgres.schema import SAMPLED_ONE_IN

_PASSAGES_PER_INSERT = 2000
_LEAST_RARITY = 1e-6  # of a term that most passages have
_ENOUGH_SAMPLED = 16  # an estimate is then good to about a quarter, and ranking takes only its logarithm

_MINE = "owner = %(owner)s"
_IN_SPAN = "id BETWEEN %(first)s AND %(last)s"
_NOT_LEFT_OUT = "NOT id <@ %(left_out)s::int8multirange"
# No index can serve these forms of the same conditions, so the planner has to go by the words.
_MATCHING = "owner IS NOT DISTINCT FROM %(owner)s AND id + 0 BETWEEN %(first)s AND %(last)s"

_ADD = f"""
WITH counted AS (
    UPDATE turnkeep.indexes SET passages = passages + %(count)s, words = words + %(length)s,
        last_serial = last_serial + %(count)s
    WHERE {_MINE} RETURNING last_serial - %(count)s AS before
)
INSERT INTO turnkeep.passages
SELECT %(owner)s, id, before + n, words::bigint[], terms, source, text FROM counted,
    unnest(%(ids)b::bigint[], %(words)b::text[], %(terms)b::bytea[], %(sources)b::bytea[], %(texts)b::bytea[])
    WITH ORDINALITY AS given (id, words, terms, source, text, n)
"""
_REMOVE = f"""
WITH gone AS (DELETE FROM turnkeep.passages WHERE {_MINE} AND {_IN_SPAN} RETURNING cardinality(words) AS length),
    vectors AS (DELETE FROM turnkeep.vectors WHERE {_MINE} AND {_IN_SPAN})
UPDATE turnkeep.indexes
SET passages = passages - (SELECT count(*) FROM gone), words = words - (SELECT coalesce(sum(length), 0) FROM gone)
WHERE {_MINE} RETURNING (SELECT count(*) FROM gone)
"""
_HAVING_WORD = f"FROM turnkeep.passages WHERE words @> ARRAY[word, %(label)s::bigint] AND {_MATCHING}"
_ESTIMATES = ", ".join(
    f"(SELECT {one_in} * count(*) {_HAVING_WORD} AND mod(serial, {one_in}) = 0 HAVING count(*) >= {_ENOUGH_SAMPLED})"
    for one_in in SAMPLED_ONE_IN
)
_COUNTS = f"""
SELECT coalesce({_ESTIMATES}, (SELECT count(*) {_HAVING_WORD}))
FROM unnest(%(words)s::bigint[]) WITH ORDINALITY AS wanted (word, n) ORDER BY n
"""
_BY_WORDS = f"{{groups}} AND words @> ARRAY[%(label)s::bigint] AND {_MATCHING} ORDER BY id + 0 DESC"
_BY_WALKING = f"({{groups}}) IS TRUE AND {_MINE} AND {_IN_SPAN} ORDER BY id DESC"  # GIN cannot serve IS TRUE
# BM25, with k1 = 1.2 and b = 0.75. `width_bucket` is a binary search: it gives how many of `words` are not greater.
_BEST = f"""
WITH matches AS MATERIALIZED (
    SELECT id, words FROM turnkeep.passages WHERE {_NOT_LEFT_OUT} AND {{newest_first}} LIMIT %(among)s
), scored AS (
    SELECT id, (
        SELECT sum(rarity * 2.2 * times / (times + 0.3 + 0.9 * cardinality(words) / %(usual_length)s))
        FROM unnest(%(words)s::bigint[], %(rarities)s::float8[]) AS wanted (word, rarity),
            LATERAL (SELECT (width_bucket(word, words) - width_bucket(word - 1, words))::float8 AS times) AS counted
        WHERE words[width_bucket(word, words)] = word
    ) AS score FROM matches
)
SELECT id FROM (
    SELECT DISTINCT ON (id >> %(shift)s) id, score FROM scored ORDER BY id >> %(shift)s, score DESC, id DESC
) AS best ORDER BY score DESC, id DESC LIMIT %(limit)s
"""
_PEEK = """
SELECT c.data, p.id, p.source, p.text FROM unnest(%(sessions)s::uuid[], %(ids)s::bigint[]) AS wanted (session, id)
JOIN turnkeep.cursors c ON c.owner = %(owner)s AND c.session = wanted.session
JOIN turnkeep.indexes i ON i.owner = c.owner AND i.format = %(format)s
LEFT JOIN turnkeep.passages p ON p.owner = c.owner AND p.id = wanted.id + c.number * %(first_session)s
"""
_WAITING = f"""
SELECT serial, id, text FROM turnkeep.passages WHERE {_MINE}
AND serial > coalesce((SELECT embedded_through FROM turnkeep.indexes WHERE {_MINE} AND model = %(model)s), 0)
ORDER BY serial LIMIT %(limit)s
"""
_NEAREST = f"""
SELECT id, vector FROM turnkeep.vectors WHERE {_MINE} AND {_IN_SPAN} AND {_NOT_LEFT_OUT}
AND EXISTS (SELECT FROM turnkeep.indexes WHERE {_MINE} AND model = %(model)s)
ORDER BY bit_count(sketch # %(sketch)s::bit varying), id LIMIT %(limit)s
"""

_encode = msgspec.msgpack.encode
_cursor = msgspec.json.Decoder(Cursor).decode
_source = msgspec.msgpack.Decoder(Source).decode


class PostgresIndex:
    """One transaction."""

    def __init__(self, database: Database, owner: UUID, identity: int) -> None:
        self._database = database
        self._owner = owner
        self._prefix = owner.int >> 97 << 32
        self._counts: dict[tuple[str, Span], int] = {}
        self._session_ids: dict[int, str] = {}  # by number
        self.identity = identity

    def cursors(self, only: str | None = None) -> dict[str, Cursor]:
        statement = f"SELECT data FROM turnkeep.cursors WHERE {_MINE}"
        if only is None:
            found = self._run(statement)
        else:
            found = self._run(f"{statement} AND session = %(session)s", session=session_hash(only))
        cursors = [_cursor(data) for (data,) in found]
        return {cursor.session_id: cursor for cursor in cursors}

    def cursor(self, session_id: str) -> Cursor | None:
        return self.cursors(session_id).get(session_id)

    def session_id(self, id: int) -> str:
        number = unpack(id)[1]
        if number not in self._session_ids:
            found = self._run(f"SELECT data FROM turnkeep.cursors WHERE {_MINE} AND number = %(n)s", n=number)
            if not found:
                raise Damaged("the search index has a passage of no session; try again")
            self._session_ids[number] = _cursor(found[0][0]).session_id
        return self._session_ids[number]

    def new_number(self) -> int:
        [(number,)] = self._run(f"SELECT coalesce(max(number), 0) + 1 FROM turnkeep.cursors WHERE {_MINE}")
        if number >= MAX_SESSIONS:
            raise TooLarge(f"one user's search covers {MAX_SESSIONS - 1:,} sessions; delete some")
        return int(number)

    def save(self, cursor: Cursor) -> None:
        self._run(
            """
            INSERT INTO turnkeep.cursors VALUES (%(owner)s, %(session)s, %(number)s, %(data)b)
            ON CONFLICT (owner, session) DO UPDATE SET number = excluded.number, data = excluded.data
            """,
            session=session_hash(cursor.session_id),
            number=cursor.number,
            data=msgspec.json.encode(cursor),
        )

    def drop(self, session_id: str) -> bool:
        self._session_ids.clear()
        delete = f"DELETE FROM turnkeep.cursors WHERE {_MINE} AND session = %(session)s RETURNING number"
        for (number,) in self._run(delete, session=session_hash(session_id)):
            for memory in (False, True):
                self.remove(Span.of(memory, number))
        return False

    def purge(self) -> None:
        """A dropped session leaves no row."""

    def add(self, memory: bool, number: int, passages: Sequence[Passage]) -> None:
        self._counts.clear()
        labels = [_label(Span.of(memory)), _label(Span.of(memory, number))]
        for start in range(0, len(passages), _PASSAGES_PER_INSERT):
            some = passages[start : start + _PASSAGES_PER_INSERT]
            words = [sorted(self._words(passage.terms.split() + labels)) for passage in some]
            self._run(
                _ADD,
                count=len(some),
                length=sum(map(len, words)),
                ids=[passage_id(memory, number, passage.place, passage.piece) for passage in some],
                words=["{" + ",".join(map(str, numbers)) + "}" for numbers in words],
                terms=[passage.terms.encode() for passage in some],
                sources=[_encode(passage.source) for passage in some],
                texts=[passage.text.encode() for passage in some],
            )

    def remove(self, span: Span) -> int:
        self._counts.clear()
        return int(self._run(_REMOVE, **span._asdict())[0][0])

    def count(self, term: str, span: Span, at_most: int = -1) -> int:
        return self.counts([term], span, at_most)[0]

    def counts(self, terms: Sequence[str], span: Span, at_most: int = -1) -> list[int]:
        """They are remembered, since `best` needs them again."""
        new = list({term for term in (*terms, _label(span)) if (term, span) not in self._counts})
        if new:
            found = self._run(_COUNTS, words=self._words(new), label=self._word(_label(span)), **span._asdict())
            self._counts.update(((term, span), count) for term, (count,) in zip(new, found, strict=True))
        counts = [self._counts[term, span] for term in terms]
        return counts if at_most < 0 else [min(count, at_most) for count in counts]

    def best(
        self, groups: Iterable[Iterable[str]], span: Span, left_out: Sequence[Span], among: int, limit: int
    ) -> list[int]:
        wanted = {f"group_{position}": list(group) for position, group in enumerate(groups)}
        terms = [term for group in wanted.values() for term in group]
        [(passages, words)] = self._run(f"SELECT passages, words FROM turnkeep.indexes WHERE {_MINE}")
        odds = [(passages - count + 0.5) / (count + 0.5) for count in self.counts(terms, span)]
        newest_first = _BY_WALKING if self._are_dense(wanted.values(), span, among) else _BY_WORDS
        conditions = " AND ".join(f"words && %({name})s::bigint[]" for name in wanted)
        found = self._run(
            _BEST.format(newest_first=newest_first.format(groups=conditions)),
            **{name: self._words(group) for name, group in wanted.items()},
            **span._asdict(),
            label=self._word(_label(span)),
            words=self._words(terms),
            rarities=[max(math.log(max(one, 1)), _LEAST_RARITY) for one in odds],
            usual_length=max(words, 1) / max(passages, 1),
            left_out=_ranges(left_out),
            among=among,
            shift=0 if unpack(span.first)[0] else 16,
            limit=limit,
        )
        return [id for (id,) in found]

    def terms(self, ids: Iterable[int]) -> dict[int, str]:
        return {id: terms.decode() for id, terms in self._of_ids("terms", ids)}

    def texts(self, ids: Iterable[int]) -> dict[int, tuple[Source, str]]:
        return {id: (_source(source), text.decode()) for id, source, text in self._of_ids("source, text", ids)}

    def peek(self, wanted: Mapping[str, Collection[int]]) -> Peek:
        """One statement, which needs no transaction."""
        pairs = [(session_hash(session_id), id) for session_id, ids in wanted.items() for id in (None, *ids)]
        values = {"sessions": [pair[0] for pair in pairs], "ids": [pair[1] for pair in pairs], "format": FORMAT}
        peek = Peek({}, {})
        for stored_cursor, id, source, text in self._run(_PEEK, **values, first_session=in_session(0, 1)):
            cursor = _cursor(stored_cursor)
            peek.cursors[cursor.session_id] = cursor
            if id is not None:
                peek.texts[id] = (_source(source), text.decode())
        return peek

    def passages(self, span: Span) -> list[tuple[int, Source, str]]:
        statement = f"SELECT id, source, text FROM turnkeep.passages WHERE {_MINE} AND {_IN_SPAN} ORDER BY id"
        return [(id, _source(source), text.decode()) for id, source, text in self._run(statement, **span._asdict())]

    def last(self, span: Span) -> int | None:
        statement = f"SELECT max(id) FROM turnkeep.passages WHERE {_MINE} AND {_IN_SPAN}"
        id: int | None = self._run(statement, **span._asdict())[0][0]
        return id

    def unembedded(self, model: str, limit: int) -> dict[int, str]:
        return {id: text.decode() for _, id, text in self._run(_WAITING, model=model, limit=limit)}

    def embed(self, model: str, embedded: Sequence[Embedded]) -> None:
        change = f"UPDATE turnkeep.indexes SET model = %(model)s, embedded_through = 0 WHERE {_MINE}"
        if self._run(f"{change} AND model <> %(model)s RETURNING true", model=model):
            self._run(f"DELETE FROM turnkeep.vectors WHERE {_MINE}")
        given = {(one.id, one.text.encode()): one for one in embedded}
        taken = []
        through = 0
        for serial, id, text in self._run(_WAITING, model=model, limit=len(embedded)):
            if (id, text) not in given:
                break
            through = serial
            if given[id, text].sketch:
                taken.append(given[id, text])
        if through:
            self._run(f"UPDATE turnkeep.indexes SET embedded_through = %(through)s WHERE {_MINE}", through=through)
        if taken:
            self._run(
                """
                INSERT INTO turnkeep.vectors SELECT %(owner)s, *
                FROM unnest(%(ids)s::bigint[], %(sketches)s::bit varying[], %(vectors)b::bytea[])
                """,
                ids=[one.id for one in taken],
                sketches=[_bits(one.sketch) for one in taken],
                vectors=[one.vector for one in taken],
            )

    def nearest(self, model: str, sketch: bytes, span: Span, left_out: Sequence[Span], limit: int) -> dict[int, bytes]:
        values = {"model": model, "sketch": _bits(sketch), "left_out": _ranges(left_out), "limit": limit}
        return dict(self._run(_NEAREST, **values, **span._asdict()))

    def _are_dense(self, groups: Iterable[list[str]], span: Span, among: int) -> bool:
        """Whether a walk would meet `among` matches within fewer rows than there are matches in all."""
        passages = max(1, self.count(_label(span), span))
        share = math.prod(min(1, sum(self.counts(group, span)) / passages) for group in groups)
        return among < share * share * passages

    def _of_ids(self, columns: str, ids: Iterable[int]) -> list[Row]:
        wanted = list(ids)
        if not wanted:
            return []
        statement = f"SELECT id, {columns} FROM turnkeep.passages WHERE {_MINE} AND id = ANY(%(ids)b::bigint[])"
        return self._run(statement, ids=wanted)

    def _word(self, term: str) -> int:
        return self._prefix | crc32(term.encode())

    def _words(self, terms: Iterable[str]) -> list[int]:
        return list(map(self._word, terms))

    def _run(self, statement: str, **values: Any) -> list[Row]:
        return self._database.run(statement, values | {"owner": self._owner})


def _label(span: Span) -> str:
    """The narrowest that all its passages have. No term has a space, so none is a label."""
    is_memory, number, _, _ = unpack(span.first)
    kind = "memories" if is_memory else "messages"
    if unpack(span.last)[1] == number:
        return f"{kind} of {number}"
    return f"all {kind}"


def _ranges(spans: Iterable[Span]) -> str:
    """As a multirange. The very last id is left off, since a range's end is kept as the number after it."""
    return "{" + ",".join(f"[{first},{min(last, 2**63 - 2)}]" for first, last in spans) + "}"


def _bits(sketch: bytes) -> str:
    return f"x{sketch.hex()}"
