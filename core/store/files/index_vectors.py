"""The vectors in a user's search index. `index_tables` says why they are only ever added at the end, and zeroed.

Passages are embedded in the order of their rows, so the last row of `vectors` says how far the model has come.

A search compares every sketch, and one row for each would be too slow to read. So they lie in blocks of a fixed size,
in which a passage's row gives its slot. A slot is the passage's id and its sketch, or else zeros.
"""

import sqlite3
from collections.abc import Sequence

from turnkeep.core.search.index import Embedded, Span

_SLOTS = 512  # in a block
_ID_BYTES = 8


class Vectors:
    """Part of one transaction."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def waiting(self, model: str, limit: int) -> list[tuple[int, int, str]]:
        """The row, id and text of the next passages to embed."""
        reached = 0
        if self._is_by(model):
            reached = self._db.execute("SELECT coalesce(max(row), 0) FROM vectors").fetchone()[0]
        query = "SELECT row, id, text FROM texts WHERE row > ? AND row NOT IN zeroed ORDER BY row LIMIT ?"
        return self._db.execute(query, (reached, limit)).fetchall()

    def add(self, model: str, embedded: Sequence[Embedded]) -> None:
        if not self._is_by(model):
            for table in ("model", "vectors", "sketches"):
                self._db.execute(f"DELETE FROM {table}")
            self._db.execute("INSERT INTO model VALUES (?)", (model,))
        given = {(one.id, one.text): one for one in embedded}
        for row, id, text in self.waiting(model, len(embedded)):
            one = given.get((id, text))
            if one is None:
                return
            self._db.execute("INSERT INTO vectors VALUES (?, ?)", (row, one.vector))
            if one.sketch:
                slot = id.to_bytes(_ID_BYTES, "little") + one.sketch
                new_block = "INSERT OR IGNORE INTO sketches VALUES (?, zeroblob(?))"
                self._db.execute(new_block, (row // _SLOTS, _SLOTS * len(slot)))
                self._write_slot(row, slot)

    def zero(self, rows: Sequence[int]) -> None:
        for row in rows:
            overwrite = "UPDATE vectors SET vector = zeroblob(length(vector)) WHERE row = ? AND length(vector) > 0"
            if self._db.execute(overwrite, (row,)).rowcount:
                self._write_slot(row, b"")

    def nearest(self, model: str, sketch: bytes, span: Span, left_out: Sequence[Span], limit: int) -> dict[int, bytes]:
        import numpy  # whoever has a sketch has the extra that brings it

        if not self._is_by(model):
            return {}
        blocks = b"".join(slots for (slots,) in self._db.execute("SELECT slots FROM sketches"))
        wanted = numpy.frombuffer(sketch, "<u8")
        slots = numpy.frombuffer(blocks, "<u8").reshape(-1, 1 + len(wanted))
        ids = slots[:, 0].copy()
        is_in = (ids >= max(1, span.first)) & (ids <= span.last)
        for first, last in left_out:
            is_in &= (ids < first) | (ids > last)
        distances = numpy.zeros(len(ids), numpy.uint16)
        for column, word in enumerate(wanted, 1):
            distances += numpy.bitwise_count(slots[:, column] ^ word)
        closest = ids[is_in][numpy.argsort(distances[is_in], kind="stable")[:limit]]
        query = "SELECT id, vector FROM passages JOIN vectors USING (row) WHERE id IN (SELECT value FROM json_each(?))"
        return dict(self._db.execute(query, (str(closest.tolist()),)))

    def _is_by(self, model: str) -> bool:
        return self._db.execute("SELECT 1 FROM model WHERE name = ?", (model,)).fetchone() is not None

    def _write_slot(self, row: int, slot: bytes) -> None:
        with self._db.blobopen("sketches", "slots", row // _SLOTS) as block:
            size = len(block) // _SLOTS
            block.seek(row % _SLOTS * size)
            block.write(slot.ljust(size, b"\0"))
