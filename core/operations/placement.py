"""Where each message of a session stands in a context: that for one budget, or the one that a reply answered.

Looking changes nothing in the session. It works on a copy of the state, with a reader of its own, so it is not taken
for the host's read, and what it recalls for a waiting query is not saved.
"""

from bisect import bisect_right
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from turnkeep.core.context.notices import without_tools
from turnkeep.core.context.reader import ContextReader
from turnkeep.core.context.recipe import Recipe
from turnkeep.core.context.window import Window
from turnkeep.core.counting.receipt import Receipt
from turnkeep.core.errors import BudgetTooSmall
from turnkeep.core.formats import FORMATS
from turnkeep.core.formats.earlier import ELSEWHERE
from turnkeep.core.messages.message import Message
from turnkeep.core.operations.answered import states_at
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.operations.recall import needs_of
from turnkeep.core.redaction.fingerprints import REDACTED
from turnkeep.core.requests import ReadContext
from turnkeep.core.search.recaller import Look, Needs
from turnkeep.core.store.interface import SessionStore
from turnkeep.core.store.state import SessionState

State = Literal["raw", "shortened", "left_out", "summarised", "hidden", "reset", "retired"]

_UNRECORDED = (
    "Nothing was stored about the context that this reply answered. A reply has that only if it is appended through "
    "the handle that read the context, or with the context's receipt."
)
_CHANGED = (
    "The context that this reply answered can no longer be rebuilt: something in it has changed since. That follows "
    "an edit, a summary that was made again, and reasoning that was dropped once it was covered."
)
_PASSED_ON = (
    "The gateway passed the client's request on unchanged, since it fitted: {tokens:,} tokens by turnkeep's count. "
    "So the model saw the conversation before this reply as the client sent it, with nothing summarised, shortened or "
    "recalled. {whereabouts} The client's system prompt and tools are not kept."
)
_ON_THE_TIMELINE = "The timeline has those messages."
_EDITED_SINCE = "That conversation has been edited since, so the timeline may differ. Branches has what was set aside."
_MASKED = "The context that this reply answered can no longer be rebuilt: a text has been redacted since."


class Run(NamedTuple):
    """Messages in a row that share a state."""

    first_seq: int
    last_seq: int
    state: State


class Placement:
    """What one Window shows of the session in `state`, and why it does not show the rest."""

    def __init__(self, store: SessionStore, state: SessionState, reader: ContextReader, window: Window) -> None:
        rendered = window.read()
        self.format = window.format.name
        self.token_budget = window.given
        self.tokens = rendered.message_tokens + rendered.overview_tokens
        self.tool_tokens = window.tool_tokens
        self.head = state.head
        self.system, self.messages = window.format.finish(rendered.bodies.copy())
        self.base = state.coverage.visible().base

        shown, fit, blocks = window.selection()
        self.overview, self.checkpoint = fit.overview.text, fit.checkpoint.text
        self.blocks = blocks
        self.recalled = rendered.recalled
        # A named system message is shown under the seq of the place that it has moved up to.
        self.pins = [message for message in reader.timeline.messages if message.pinned]
        true_seqs = {message.id: message.seq for message in self.pins}
        self.shown = {true_seqs.get(message.id, message.seq): message for message in shown}

        states: dict[int, State] = {message.seq: "retired" for message in self.pins if message.pin_name}
        for seq, message in self.shown.items():
            states[seq] = "shortened" if message.shortened else "raw"
        seqs = sorted(states)
        self.runs: list[Run] = []
        for first, last, others in _stretches(store, state):
            for seq in seqs[bisect_right(seqs, first - 1) : bisect_right(seqs, last)]:
                self._extend(first, seq - 1, others)
                self._extend(seq, seq, states[seq])
                first = seq + 1
            self._extend(first, last, others)

    def state(self, message: Message) -> State:
        state = self.runs[bisect_right(self.runs, message.seq, key=lambda run: run.first_seq) - 1].state
        if message.pin_name and state == "summarised":  # no overview is made of a named pin
            return "retired"
        return state

    def leave_out_tools(self, missing: int) -> None:
        """Makes its notices what the gateway sent."""
        self.messages = without_tools(self.messages, missing)
        self.overview = without_tools(self.overview, missing)
        self.checkpoint = without_tools(self.checkpoint, missing)

    def _extend(self, first: int, last: int, state: State) -> None:
        if first <= last:
            if self.runs and self.runs[-1].state == state:
                first = self.runs.pop().first_seq
            self.runs.append(Run(first, last, state))


@dataclass(frozen=True)
class ReadPlacement(Look[Placement]):
    context: ReadContext


def read_placement(session: OpenSession, request: ReadPlacement) -> Placement | Needs:
    return placement_now(session.store, request.context, request)


def placement_now(store: SessionStore, read: ReadContext, look: Look[Any]) -> Placement | Needs:
    """That of the context which a host would get now."""
    read = read.model_copy(update={"token_budget": read.token_budget or None})
    state = copy(store.state)
    reader = ContextReader(store, state)
    needs = needs_of(reader, state, read, look.supplied, look.is_last_try, save=state.adopt)
    if needs:
        return needs
    placement = Placement(store, state, reader, reader.window(read))
    placement.tokens = reader.budget(read).estimate(placement.tokens)
    return placement


def placement_answered(store: SessionStore, reply: Message, look: Look[Any]) -> Placement | Needs | str:
    """That of the context which `reply` answered, or else why it cannot be had."""
    receipt = Receipt.parse(reply.answered) if reply.answered else None
    if receipt and receipt.prefix == REDACTED:
        return _MASKED
    if receipt and receipt.prefix == ELSEWHERE:
        is_edited = any(branch.seq < reply.seq - 1 and branch.at > reply.at for branch in store.branches())
        return _PASSED_ON.format(tokens=receipt.ours, whereabouts=_EDITED_SINCE if is_edited else _ON_THE_TIMELINE)
    recipe = Recipe.parse(receipt.recipe) if receipt else None
    if receipt is None or recipe is None or recipe.format not in FORMATS:
        return _UNRECORDED
    for state in states_at(store, reply, receipt.head, recipe):
        reader = ContextReader(store, state)
        recalls = reader.recalls()
        if look.supplied:
            recalls.take(look.supplied.lines)
        elif recalls.unread:
            now = store.state
            return Needs(now.meta.incarnation, now.head, now.coverage.count, None, tuple(recalls.unread))
        window = reader.window_like(recipe)
        try:
            if window.read().checksum == recipe.checksum:
                placement = Placement(store, state, reader, window)
                placement.tokens = receipt.ours
                placement.leave_out_tools(recipe.missing_tools)
                return placement
        except BudgetTooSmall:
            continue
    return _CHANGED


def was_passed_on(state: SessionState) -> bool:
    """Whether the newest reply answered a client's own request, which the gateway had no need to fit."""
    for message in reversed(state.live.messages):
        if message.answered:
            return Receipt.parse(message.answered).prefix == ELSEWHERE
    return False


def _stretches(store: SessionStore, session: SessionState) -> Iterator[Run]:
    """Each archive, then the live log, with the state of those of its messages that are not shown."""
    metas = [store.archives.meta(number) for number in range(1, session.coverage.count + 1)]
    reset = max((number for number, meta in enumerate(metas, 1) if meta.reset), default=0)
    unsettled = {archive.number for archive in session.coverage.unsettled}
    for number, meta in enumerate(metas, 1):
        state: State = "summarised"
        if number <= reset:
            state = "reset"
        elif meta.hidden:
            state = "hidden"
        elif number in unsettled:
            state = "left_out"
        yield Run(meta.first_seq, meta.last_seq, state)
    yield Run(session.archived + 1, session.head, "left_out")
