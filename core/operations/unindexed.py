"""Reading what a session has that the search index lacks. This is the indexer's only step that keeps it waiting."""

from msgspec.structs import replace

from turnkeep.core.messages.message import Message
from turnkeep.core.operations.history import message_at, messages_after
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.search.index import Cursor, SearchIndex, Span, unpack
from turnkeep.core.search.indexer import ReadUnindexed, Unindexed
from turnkeep.core.store.interface import SessionStore

_CHARS_PER_MESSAGE = 500  # a page of longer ones has fewer
_BACKGROUND_CHARS = 1 << 18  # a longer message waits for a search


def read_unindexed(session: OpenSession, request: ReadUnindexed) -> Unindexed:
    store, state = session.store, session.state
    index = store.search_index()
    cursor = request.cursor or index.new_cursor(session.key.id)
    kept = _still_right_through(store, index, cursor)
    size = request.size
    messages = _page(store, kept, size) if size else []
    if request.in_background and messages and _chars(messages[0]) > _BACKGROUND_CHARS:
        messages = []
        size = 0

    reached = messages[-1].seq if messages else kept
    only_gaps_are_left = size > 0 and not messages
    is_at_head = reached >= state.head or only_gaps_are_left
    settled = state.coverage.settled
    after = replace(
        cursor,
        stamp=0,
        incarnation=state.meta.incarnation,
        seq=state.head if is_at_head else reached,
        archived=state.archived,
        archives=state.coverage.count,
        carried=state.newest_archive.carry,
        settled=settled,
        settled_at=_done_at(store, settled),
    )
    if is_at_head and not state.coverage.unsettled:
        live = state.live.messages
        after = replace(after, stamp=index.stamp(after, live[-1].at if live else 0))
    return Unindexed(after, kept, messages, has_more=not is_at_head and size > 0)


def _still_right_through(store: SessionStore, search_index: SearchIndex, cursor: Cursor) -> int:
    """The seq through which the index agrees with the session.

    A sync says how much it has kept. Otherwise an indexed message that is still in its place vouches for all before it.
    """
    state = store.state
    if cursor.seq == 0 or (cursor.incarnation == state.meta.incarnation and cursor.seq <= state.head):
        return cursor.seq
    departure = state.meta.departure
    if departure and (departure.old, departure.new) == (cursor.incarnation, state.meta.incarnation):
        return min(cursor.seq, departure.seq)
    with search_index.open() as index:
        last = index.last(Span.of(False, cursor.number, last=min(cursor.seq, state.head)))
        if last is None:
            return 0
        source, _ = index.texts([last])[last]
    _, _, seq, _ = unpack(last)
    message = message_at(store, seq)
    return seq if message and (message.id, message.at) == (source.message_id, source.at) else 0


def _page(store: SessionStore, after: int, size: int) -> list[Message]:
    """It opens one archive at most, which keeps the session's wait short."""
    state = store.state
    room = size * _CHARS_PER_MESSAGE
    if after < state.archived:
        holder = store.archives.meta(store.archives.holding(after + 1, state.coverage.count))
        size = max(1, min(size, holder.last_seq - after))
    messages = messages_after(store, after, size)
    for count, message in enumerate(messages):
        room -= _chars(message)
        if count and room < 0:
            return messages[:count]
    return messages


def _chars(message: Message) -> int:
    return 4 * message.tokens + sum(stored.chars for stored in message.stored)


def _done_at(store: SessionStore, number: int) -> float:
    base = store.state.coverage.base
    if base and base.number == number:
        return base.done.at
    done = store.archives.done(number) if number else None
    return done.at if done else 0
