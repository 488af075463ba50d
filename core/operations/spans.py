"""A Turn, a Step, an archive or a branch, with its true size and a page of its messages."""

from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

from msgspec.structs import replace

from turnkeep.core.errors import NotFound, not_in_session
from turnkeep.core.keys import archive_id
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.turns import Timeline
from turnkeep.core.operations.archives import number_of
from turnkeep.core.operations.branches import branch_messages
from turnkeep.core.operations.history import messages_after, page_after
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.requests import Ask
from turnkeep.core.store.interface import SessionStore
from turnkeep.core.sync.branches import serials_of

PAGE_MESSAGES = 50

_FIRST_REACH = 64  # how far each way to look for the ends of a Turn or a Step, at first

SpanKind = Literal["turn", "step", "archive", "branch"]


class Span(NamedTuple):
    """`previous` and `next` are the names of its neighbours. A branch's seqs are those that a switch would give."""

    first_seq: int
    last_seq: int
    tokens: int | None
    previous: str | None
    next: str | None
    messages: list[Message]


@dataclass(frozen=True)
class ReadSpan(Ask[Span]):
    """`name` is an archive's or a branch's id, or any seq in a Turn or a Step. The page starts at the seq `start`."""

    kind: SpanKind
    name: str
    start: int = 0


def read_span(session: OpenSession, request: ReadSpan) -> Span:
    store = session.store
    if request.kind == "branch":
        return _branch(store, request.name, request.start)
    if request.kind == "archive":
        span = _archive(store, number_of(session.state, request.name))
    else:
        span = _group(store, request.kind, _seq(store, request.name))
    start = min(max(request.start, span.first_seq), span.last_seq)
    page = page_after(store, start - 1, min(PAGE_MESSAGES, span.last_seq - start + 1), whole=False, reasoning=True)
    return span._replace(messages=[message for message in page if message.seq <= span.last_seq])


def start_of_reply(store: SessionStore, seq: int) -> Message | None:
    """A reply may be stored as several messages. This is the first, or None if the one at `seq` is in no reply."""
    span = _group(store, "step", _seq(store, str(seq)))
    found = None
    for message in reversed(messages_after(store, span.first_seq - 1, seq - span.first_seq + 1)):
        if message.role != "assistant":
            break
        found = message
        if message.answered:
            break
    return found


def _seq(store: SessionStore, name: str) -> int:
    if name.isascii() and name.isdigit() and len(name) < 16 and 1 <= int(name) <= store.state.head:
        return int(name)
    raise NotFound(f"this session has no message {name:.20}: it has {store.state.head:,}", type="message")


def _archive(store: SessionStore, number: int) -> Span:
    meta = store.archives.meta(number)
    previous = archive_id(number - 1) if number > 1 else None
    following = archive_id(number + 1) if number < store.state.coverage.count else None
    return Span(meta.first_seq, meta.last_seq, meta.tokens, previous, following, [])


def _group(store: SessionStore, kind: SpanKind, seq: int) -> Span:
    """The Turn or the unit that holds `seq`. It reads further each way until it has seen both ends."""
    head = store.state.head
    reach = _FIRST_REACH
    while True:
        low, high = max(1, seq - reach), min(head, seq + reach)
        messages = messages_after(store, low - 1, high - low + 1, reasoning=True)
        units = Timeline(messages).units
        starts = [unit.messages[0].seq for unit in units if kind == "step" or unit.is_anchor]
        first = max((start for start in starts if start <= seq), default=low)
        last = min((start - 1 for start in starts if start > seq), default=high)
        # Near `low`, the messages may be the end of a Step whose start has not been read.
        if (low == 1 or first > low + reach // 2) and (last < high or high == head):
            break
        reach *= 4
    tokens = sum(message.tokens for message in messages if first <= message.seq <= last)
    return Span(first, last, tokens, str(first - 1) if first > 1 else None, str(last + 1) if last < head else None, [])


def _branch(store: SessionStore, id: str, start: int) -> Span:
    branches = store.branches()
    ids = [branch.id for branch in branches]
    if id not in ids:
        raise not_in_session("branch", id)
    index = ids.index(id)
    branch = branches[index]
    count = sum(last - first + 1 for first, last in branch.runs)
    skipped = max(0, min(start - branch.seq - 1, count - 1))
    serials = list(islice(serials_of(branch), skipped, skipped + PAGE_MESSAGES))
    on_line = messages_after(store, branch.seq, store.state.head, reasoning=True)
    seqs = {serial: branch.seq + skipped + position for position, serial in enumerate(serials, 1)}
    messages = [replace(one, seq=seqs[one.serial]) for one in branch_messages(store, serials, on_line)]
    previous = ids[index - 1] if index else None
    following = ids[index + 1] if index + 1 < len(ids) else None
    return Span(branch.seq + 1, branch.seq + count, None, previous, following, messages)
