"""Adding a transcript to a session: what the session has of it already, and the rest in batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import cast

from turnkeep.core.errors import Conflict
from turnkeep.core.formats import FormatName
from turnkeep.core.formats.earlier import ELSEWHERE
from turnkeep.core.results import Appended
from turnkeep.core.values import Json, encode
from turnkeep.session import Session
from turnkeep.transcripts import claude_code
from turnkeep.transcripts.entries import Transcript, in_variant, own_id, position_of

_BATCH_MESSAGES = 1000
_BATCH_BYTES = 8 * 2**20


def import_transcript(
    session: Session, transcript: Transcript, progress: Callable[[int, int], object] | None = None
) -> Appended:
    """Adds what the session lacks. `progress` is told how many messages are done, of how many."""
    messages = transcript.messages
    taken = {id for page in session.pages(format="native", reasoning=False) for id in page.message_ids}
    named = {index for index, message in enumerate(messages) if own_id(message, transcript.format)}
    ids = _ids_among(taken, transcript.ids, named)
    # Only the file's own ids can be taken by other content. They go first, so that a clash stores nothing.
    order = [index for index in sorted(named) if ids[index] in taken]
    order += [index for index, id in enumerate(ids) if id not in taken]
    # Signed thinking holds only under the system prompt and after the messages that it was made with. Claude Code does
    # not log its prompt, and a session that has other messages puts those first.
    is_out_of_place = transcript.kind == claude_code.KIND or not taken <= set(ids)
    added = done = 0
    for batch in _batches(order, messages):
        try:
            result = session.append(
                [messages[index] for index in batch],
                ids=[ids[index] for index in batch],
                created_at=[transcript.created_at[index] for index in batch],
                format=cast(FormatName, transcript.format),
                receipt=ELSEWHERE if is_out_of_place else None,
            )
        except Conflict as error:
            problem = error.message.partition(": ")[2]
            raise Conflict(f"in the session {session.id!r}, {problem}; import into another session") from None
        added, done = added + result.added, done + len(batch)
        if progress:
            progress(done, len(order))
    return result.model_copy(update={"added": added, "message_ids": ids})


def _ids_among(taken: set[str], ids: list[str], named: set[int]) -> list[str]:
    """Conversations that begin alike are variants. This is the first one from which the transcript nowhere departs."""
    holders = {position_of(id): id for id in taken}
    made = [id for index, id in enumerate(ids) if index not in named]

    def agrees(variant: int) -> bool:
        return all(holders.get(position_of(id), id) == id for id in (in_variant(id, variant) for id in made))

    variant = next(filter(agrees, count()))
    return [id if index in named else in_variant(id, variant) for index, id in enumerate(ids)]


def _batches(order: Iterable[int], messages: Sequence[Json]) -> Iterator[list[int]]:
    batch: list[int] = []
    size = 0
    for index in order:
        more = len(encode(messages[index]))
        if batch and (len(batch) == _BATCH_MESSAGES or size + more > _BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(index)
        size += more
    yield batch
