"""Where each message of a session stands in the context for one budget."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from turnkeep.core.context.reader import ContextReader
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.requests import Ask, ReadContext
from turnkeep.core.store.interface import SessionStore

State = Literal["raw", "shortened", "left_out", "summarised", "hidden", "reset"]


class Run(NamedTuple):
    """Messages in a row that share a state."""

    first_seq: int
    last_seq: int
    state: State


class Placement:
    """It has a reader of its own, so the session does not take it for the host's read."""

    def __init__(self, store: SessionStore, request: ReadContext) -> None:
        request = request.model_copy(update={"token_budget": request.token_budget or None})
        reader = ContextReader(store)
        self.token_budget = reader.budget(request).given
        self.context = reader.read(request, shared=True)
        shown, fit = reader.selection(request)
        self.shown = {message.seq: message for message in shown}
        self.overview, self.checkpoint = fit.overview.text, fit.checkpoint.text
        self.base = store.state.coverage.visible().base
        self.runs: list[Run] = []
        seqs = sorted(self.shown)
        for first, last, state in _stretches(store):
            for seq in seqs[bisect_right(seqs, first - 1) : bisect_right(seqs, last)]:
                self._extend(first, seq - 1, state)
                self._extend(seq, seq, "shortened" if self.shown[seq].shortened else "raw")
                first = seq + 1
            self._extend(first, last, state)

    def state(self, seq: int) -> State:
        return self.runs[bisect_right(self.runs, seq, key=lambda run: run.first_seq) - 1].state

    def _extend(self, first: int, last: int, state: State) -> None:
        if first <= last:
            if self.runs and self.runs[-1].state == state:
                first = self.runs.pop().first_seq
            self.runs.append(Run(first, last, state))


@dataclass(frozen=True)
class ReadPlacement(Ask[Placement]):
    context: ReadContext


def read_placement(session: OpenSession, request: ReadPlacement) -> Placement:
    return Placement(session.store, request.context)


def _stretches(store: SessionStore) -> Iterator[Run]:
    """Each archive, then the live log, with the state of those of its messages that are not shown."""
    metas = [store.archives.meta(number) for number in range(1, store.state.coverage.count + 1)]
    reset = max((number for number, meta in enumerate(metas, 1) if meta.reset), default=0)
    unsettled = {archive.number for archive in store.state.coverage.unsettled}
    for number, meta in enumerate(metas, 1):
        state: State = "summarised"
        if number <= reset:
            state = "reset"
        elif meta.hidden:
            state = "hidden"
        elif number in unsettled:
            state = "left_out"
        yield Run(meta.first_seq, meta.last_seq, state)
    yield Run(store.state.archived + 1, store.state.head, "left_out")
