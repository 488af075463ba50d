"""Reading the whole history, archived or not, with stored outputs put back."""

from collections.abc import Iterator
from itertools import chain, islice

from turnkeep.core.commit.tool_outputs import restored
from turnkeep.core.errors import Damaged, NotFound, not_in_session
from turnkeep.core.formats import FORMATS
from turnkeep.core.messages.message import PAGE_BYTES, Message
from turnkeep.core.messages.views import copies_in_format, unlinked
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.requests import ReadHistory
from turnkeep.core.results import Page
from turnkeep.core.store.interface import SessionStore


def read_history(session: OpenSession, request: ReadHistory) -> Page:
    store = session.store
    end = session.state.last_stored if request.through is None else message_named(store, request.through).seq
    after = 0
    if request.after is not None:
        after = message_named(store, request.after).seq
    elif request.last is not None:
        after = max(0, end - request.last)
    count = max(0, min(request.limit, end - after))
    messages = page_after(store, after, count, whole=True, reasoning=request.reasoning)
    while messages and messages[-1].seq > end:  # a gap has let later ones in
        messages.pop()
    if not request.reasoning and FORMATS[request.format].itemised:
        messages = list(unlinked(messages, _newest_first(store, after)))
    return Page(
        messages=copies_in_format(messages, request.format, session.key.uri),
        message_ids=[message.id for message in messages],
        has_more=bool(messages) and messages[-1].seq < end,
        formats=sorted({message.format for message in messages}),
        gaps=session.state.gaps,
    )


def message_named(store: SessionStore, id: str) -> Message:
    """Raises NotFound."""
    message = store.find(id)
    if message is None:
        raise not_in_session("message", id)
    return message


def message_at(store: SessionStore, seq: int, *, reasoning: bool = False) -> Message | None:
    """None if it is lost, or there never was one."""
    found = messages_after(store, seq - 1, 1, reasoning=reasoning)
    return found[0] if found and found[0].seq == seq else None


def last_message_id(store: SessionStore) -> str | None:
    """That of the newest message, live or archived. None if there is none."""
    head = store.state.last_stored
    newest = message_at(store, head, reasoning=head > store.state.archived) if head else None
    return newest.id if newest else None


def messages_after(store: SessionStore, seq: int, limit: int, *, reasoning: bool = False) -> list[Message]:
    """As they are stored: with a preview for each output that was stored aside."""
    return list(islice(_oldest_first(store, seq, reasoning), limit))


def page_after(store: SessionStore, seq: int, limit: int, *, whole: bool, reasoning: bool = False) -> list[Message]:
    """As many as fit in PAGE_BYTES, and at least one. `whole` gives them as they were appended, outputs and all."""
    page: list[Message] = []
    size = 0
    for message in islice(_oldest_first(store, seq, reasoning), limit):
        if whole and message.stored:
            message = restore(store, message)
        size += message.size
        if page and size > PAGE_BYTES:
            break
        page.append(message)
    return page


def _oldest_first(store: SessionStore, seq: int, reasoning: bool) -> Iterator[Message]:
    """Those after `seq`. Each archive is opened only when it is reached."""
    state = store.state
    count = state.coverage.count
    first = store.archives.holding(seq + 1, count) if seq < state.archived else count + 1
    archives = (store.contents(number, reasoning=reasoning).messages for number in range(first, count + 1))
    live = state.live.messages
    positions = range(state.live.position_after(max(seq, state.archived)), len(live))
    archived = (message for message in chain.from_iterable(archives) if message.seq > seq)
    messages = chain(archived, map(live.__getitem__, positions))
    return messages if reasoning else map(Message.without_reasoning, messages)


def restore(store: SessionStore, message: Message) -> Message:
    """The message as it was appended. An output that cannot be read keeps its preview, and is reported."""
    if not message.stored:
        return message
    outputs = {}
    for stored in message.stored:
        try:
            outputs[stored.id] = store.outputs.read(store.outputs.meta(stored.id))
        except (Damaged, NotFound):
            store.report((f"tool-results/{stored.id}", "only the preview of this output is left", None, None))
    return restored(message, outputs)


def _newest_first(store: SessionStore, seq: int) -> Iterator[Message]:
    for before in range(seq - 1, -1, -1):
        yield from messages_after(store, before, 1)
