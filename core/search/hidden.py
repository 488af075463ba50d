"""Which of a session's archives are hidden. Search covers them, and recall must not bring them back."""

from collections.abc import Iterator

from turnkeep.core.search.index import Cursor, Hidden, Span
from turnkeep.core.store.interface import ArchiveReader


def hidden_archives(
    archives: ArchiveReader, known: Cursor | None, incarnation: str, count: int, kept: int
) -> tuple[Hidden, ...]:
    """Those among the first `count`. It reads only what `known` has not seen, which is right through the seq `kept`."""
    seen = 0
    runs: list[Hidden] = []
    if known and kept:
        seen = min(known.archives, count)
        runs = list(known.hidden)
        if known.incarnation != incarnation:
            seen = min(seen, archives.holding(kept, count) - 1)
        if runs and runs[-1].last_archive > seen:
            seen = 0
            runs = []
    for number in range(seen + 1, count + 1):
        meta = archives.meta(number)
        if meta.reset:  # it hides all that came before it too
            runs = [Hidden(1, number, 1, meta.last_seq)]
        elif meta.hidden and runs and runs[-1].last_archive == number - 1:
            runs[-1] = runs[-1]._replace(last_archive=number, last_seq=meta.last_seq)
        elif meta.hidden:
            runs.append(Hidden(number, number, meta.first_seq, meta.last_seq))
    return tuple(runs)


def hidden_spans(cursor: Cursor) -> Iterator[Span]:
    """Of their messages, and of their memories."""
    for run in cursor.hidden:
        yield Span.of(False, cursor.number, run.first_seq, run.last_seq)
        yield Span.of(True, cursor.number, run.first_archive, run.last_archive)
