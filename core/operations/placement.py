"""Where each message of a session stands in the context for one budget."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Literal, NamedTuple

from turnkeep.core.context.reader import ContextReader
from turnkeep.core.policies import DEFAULT_TOKEN_BUDGET
from turnkeep.core.requests import ReadContext
from turnkeep.core.store.files.session import SessionFiles

State = Literal["raw", "shortened", "left_out", "summarised", "hidden", "reset"]


class Run(NamedTuple):
    first_seq: int
    last_seq: int
    state: State


class Placement:
    """Make it under the session's lock. It reads on its own, so the session does not take it for the host's read."""

    def __init__(self, files: SessionFiles, request: ReadContext) -> None:
        self.token_budget = request.token_budget or files.config.token_budget or DEFAULT_TOKEN_BUDGET
        reader = ContextReader(files)
        self.context = reader.read(request.model_copy(update={"token_budget": self.token_budget}), shared=True)
        shown, fit = reader.selection(request.format, self.token_budget)
        self.shown = {message.seq: message for message in shown}
        self.overview, self.checkpoint = fit.overview.text, fit.checkpoint.text
        self.base = files.coverage.visible().base
        self.runs: list[Run] = []
        seqs = sorted(self.shown)
        for first, last, state in _stretches(files):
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


def _stretches(files: SessionFiles) -> Iterator[Run]:
    """Each archive, then the live log, with the state of those of its messages that are not shown."""
    metas = [files.archives.meta(number) for number in range(1, files.coverage.count + 1)]
    reset = max((number for number, meta in enumerate(metas, 1) if meta.reset), default=0)
    unsettled = {archive.number for archive in files.coverage.unsettled}
    for number, meta in enumerate(metas, 1):
        visible: State = "left_out" if number in unsettled else "summarised"
        yield Run(meta.first_seq, meta.last_seq, "reset" if number <= reset else "hidden" if meta.hidden else visible)
    yield Run(files.archived + 1, files.head, "left_out")
