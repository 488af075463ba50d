"""A stretch of one session as Turns, Steps and archives, with the size that its context had at each message."""

from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Literal

from turnkeep.core.archive.coverage import Base, survey
from turnkeep.core.context.recipe import Recipe
from turnkeep.core.context.records import CHECKPOINT_LABEL, OVERVIEW_LABEL, record
from turnkeep.core.counting.receipt import Receipt
from turnkeep.core.keys import archive_id
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Call, Result, Text
from turnkeep.core.messages.turns import Timeline, Unit
from turnkeep.core.operations import describe
from turnkeep.core.operations.history import messages_after
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.requests import Ask
from turnkeep.core.results import ArchiveState, Reply, SessionInfo
from turnkeep.core.store.interface import SessionStore
from turnkeep.core.values import clean

STRETCH_MESSAGES = 400

_LABEL_CHARS = 120

UnitKind = Literal["anchor", "step", "other"]


class Span(Reply):
    first_seq: int
    last_seq: int


class Band(Span):
    state: ArchiveState | Literal["live"]


class ArchiveSpan(Band):
    archive_id: str
    tokens: int


class UnitSpan(Span):
    kind: UnitKind
    label: str
    tokens: int
    created_at: str


class Stretch(Span):
    """`bands` span the whole session. `sizes` are pairs of a seq and the tokens of the context at an ample budget."""

    info: SessionInfo
    bands: list[Band]
    archives: list[ArchiveSpan]
    units: list[UnitSpan]
    sizes: list[tuple[int, int]]
    tokens_now: int
    archive_count: int


@dataclass(frozen=True)
class ReadTimeline(Ask[Stretch]):
    """The messages around a seq, or else the newest. It opens only the archives that hold them."""

    around: int | None = None
    size: int = STRETCH_MESSAGES


def read_timeline(session: OpenSession, request: ReadTimeline) -> Stretch:
    store, size = session.store, request.size
    store.look_at_archives()
    last = store.state.head
    if request.around is not None:
        last = min(last, max(size, request.around + size // 2))
    first = max(1, last - size + 1)
    messages = [message for message in messages_after(store, first - 1, size) if message.seq <= last]
    visible = store.state.coverage.visible()
    raw_tokens = sum(archive.meta.tokens for archive in visible.raw) + store.state.live.costs[-1]
    return Stretch(
        first_seq=first,
        last_seq=last,
        info=describe.info(store.state),
        bands=_bands(store),
        archives=_archives_holding(store, first, last),
        units=[_unit(unit) for unit in Timeline(messages).units],
        sizes=_sizes(store, messages),
        tokens_now=_records_tokens(visible.base) + raw_tokens,
        archive_count=store.state.coverage.count,
    )


def _archives_holding(store: SessionStore, first_seq: int, last_seq: int) -> list[ArchiveSpan]:
    coverage = store.state.coverage
    states = {archive.number: archive.state for archive in coverage.unsettled}
    first = store.archives.holding(first_seq, coverage.count)
    last = min(coverage.count, store.archives.holding(last_seq, coverage.count))
    spans = []
    for number in range(first, last + 1):
        meta = store.archives.meta(number)
        spans.append(
            ArchiveSpan(
                archive_id=archive_id(number),
                first_seq=meta.first_seq,
                last_seq=meta.last_seq,
                tokens=meta.tokens,
                state=states.get(number, "completed"),
            )
        )
    return spans


def _bands(store: SessionStore) -> list[Band]:
    """Later ones lie over earlier ones."""
    bands = [Band(first_seq=1, last_seq=store.state.archived, state="completed")]
    for state, group in groupby(store.state.coverage.unsettled, lambda archive: archive.state):
        metas = [archive.meta for archive in group]
        bands.append(Band(first_seq=metas[0].first_seq, last_seq=metas[-1].last_seq, state=state))
    return [*bands, Band(first_seq=store.state.archived + 1, last_seq=store.state.head, state="live")]


def _unit(unit: Unit) -> UnitSpan:
    first, last = unit.messages[0], unit.messages[-1]
    parts = last.parts if unit.is_anchor else [part for message in unit.messages for part in message.parts]
    words = next((part.text for part in parts if isinstance(part, Text) and part.text.strip()), "")
    words = words or ", ".join(part.name for part in parts if isinstance(part, Call))
    words = words or next((part.text for part in parts if isinstance(part, Result)), "")
    return UnitSpan(
        first_seq=first.seq,
        last_seq=last.seq,
        kind=_kind_of(unit),
        label=clean(" ".join(words[:_LABEL_CHARS].split())),
        tokens=unit.tokens,
        created_at=first.timestamp,
    )


def _kind_of(unit: Unit) -> UnitKind:
    if unit.is_anchor:
        return "anchor"
    return "step" if unit.is_step else "other"


def _records_tokens(base: Base | None) -> int:
    if base is None:
        return 0
    return record(OVERVIEW_LABEL, base.overview).tokens + record(CHECKPOINT_LABEL, base.done.checkpoint).tokens


def _sizes(store: SessionStore, messages: list[Message]) -> list[tuple[int, int]]:
    """The seq of each message, with the tokens that a context at an ample budget had just after it was appended.

    Those are the tokens of the messages that were still raw, and of what stood in for the archives that had left. An
    archive left the context when it was covered, or if it is hidden, when it was made. A summary that was made again,
    as after a redaction, has lost its first time. Then the receipts of the replies tell when its archive had left.
    """
    if not messages:
        return []
    archives, count = store.archives, store.state.coverage.count

    @cache
    def left_at(number: int) -> float | None:
        if archives.meta(number).hidden:
            return archives.meta(number).at
        done = archives.done(number)
        return done.at if done else None

    @cache
    def tokens_of(seq: int) -> int:
        return sum(message.tokens for message in messages_after(store, seq - 1, 1))

    def standing(number: int) -> int:
        """What stands in for the archives through this one."""
        records = _records_tokens(survey(archives, number).visible().base)
        return records + sum(map(tokens_of, archives.meta(number).carry))

    def newest_gone(among: range, now: float) -> int | None:
        for number in reversed(among):
            at = left_at(number)
            if at is not None and at <= now:
                return number
        return None

    holder = archives.holding(messages[0].seq, count)
    own = store.contents(holder).messages if holder <= count else store.state.live.messages
    start = archives.meta(holder - 1).last_seq
    gone = newest_gone(range(1, holder), messages[0].at) or 0
    raw = sum(archives.meta(number).tokens for number in range(gone + 1, holder))
    raw += sum(message.tokens for message in own if start < message.seq < messages[0].seq)
    fixed, sizes = standing(gone), []
    settled = _settled_at(messages)
    for message in messages:
        while holder <= count and archives.meta(holder).last_seq < message.seq:
            holder += 1
        newest = newest_gone(range(gone + 1, holder), message.at) or 0
        newest = max(newest, min(settled.get(message.seq, 0), holder - 1))
        if newest > gone:
            raw -= sum(archives.meta(number).tokens for number in range(gone + 1, newest + 1))
            gone, fixed = newest, standing(newest)
        raw += message.tokens
        sizes.append((message.seq, fixed + max(0, raw)))
    return sizes


def _settled_at(messages: list[Message]) -> dict[int, int]:
    """For each seq at which a reply's context was read, how many archives Phase 2 had finished with by then."""
    settled = {}
    for receipt in (Receipt.parse(message.answered) for message in messages if message.answered):
        recipe = Recipe.parse(receipt.recipe)
        if recipe:
            settled[max(receipt.head, messages[0].seq)] = recipe.settled
    return settled
