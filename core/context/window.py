"""Builds contexts. A Window remembers its last one, so a read costs only what was appended since."""

import hashlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from msgspec import Struct

from turnkeep.core.archive.coverage import Base, Visible
from turnkeep.core.context.cut import Cut, advance, fits
from turnkeep.core.context.fit import Fit, Records, fit
from turnkeep.core.context.records import Record
from turnkeep.core.formats.base import Format, Piece
from turnkeep.core.formats.repair import call_ids, render_unit
from turnkeep.core.messages import tokens
from turnkeep.core.messages.message import Message, iso_time
from turnkeep.core.messages.parts import Text
from turnkeep.core.messages.turns import Timeline, Unit
from turnkeep.core.messages.views import native_view
from turnkeep.core.values import Json, cleaned, copier, encode

_OPENING = "(The conversation continues.)"
_OPENING_TOKENS = 12


class Shown(Struct, frozen=True):
    """`bodies` are shared with the Window. Each of `copiers` makes the host a copy of one."""

    bodies: list[Json]
    copiers: list[Callable[[], Json]]
    overview: str
    message_tokens: int
    overview_tokens: int
    omitted: int
    shortened: int
    prefix: str
    epoch: str


@lru_cache(maxsize=16)
def tools_tokens(schemas: bytes) -> int:
    return tokens.count(schemas.decode()) if schemas else 0


def _hash(*values: Any) -> str:
    return hashlib.blake2b(encode(values), digest_size=8).hexdigest()


class _Sheet:
    """Rendered messages, and all that rendering the next unit depends on."""

    def __init__(self, format: Format, uri: str, prefix: str, pristine: bool) -> None:
        self.format, self.uri, self.prefix = format, uri, prefix
        self.pristine = pristine  # so far, this is the conversation just as the host had it
        self.bodies: list[Json] = []
        self.copiers: list[Callable[[], Json]] = []
        self.taken: set[str] = set()
        self.leading = 0  # system messages
        self.opened = False  # by a user message
        self.tokens = self.messages = self.shortened = self.rewrites = 0

    def fork(self) -> "_Sheet":
        twin = _Sheet.__new__(_Sheet)
        twin.__dict__.update(self.__dict__, bodies=self.bodies.copy(), copiers=self.copiers.copy())
        return twin

    def add_unit(self, unit: Unit) -> None:
        """Leaves `taken` alone, which a fork shares."""
        self.tokens += unit.cost
        self.messages += len(unit.messages)
        self.shortened += sum(message.shortened for message in unit.messages)
        if self.format.name == "native":
            for message in unit.messages:
                self.add(cleaned(native_view(message, self.uri)))
            return
        signed_in = (self.prefix, None) if self.pristine else (self.prefix,)
        for body in render_unit(unit, self.format, self.taken, signed_in):
            self.add(body)
        if unit.repair_tokens or any(message.stored for message in unit.messages):
            self.pristine = False
        if len(unit.messages) > 1 and not self.format.itemised:  # several replies became one, which had been shown
            self.rewrites += max(0, sum(message.role == "assistant" for message in unit.messages) - 1)

    def add_words(self, text: str) -> None:
        for body in self.format.render([Piece("user", (Text(text),))]):
            self.add(body)

    def add(self, body: Json) -> None:
        format = self.format
        self.rewrites += bool(self.bodies and format.revises(self.bodies[-1], body))
        while self.bodies and (joined := format.join(self.bodies[-1], body)):
            body = joined
            del self.bodies[-1], self.copiers[-1]
            self.rewrites += 1
        if len(self.bodies) == self.leading and body.get("role") in ("system", "developer"):
            self.leading += 1
            self.rewrites += format.system_apart
        elif not self.opened:
            self.opened = body.get("role") == "user"
            if not self.opened and not format.opens(body):
                self.add_words(_OPENING)
                self.tokens += _OPENING_TOKENS
        self.bodies.append(body)
        self.copiers.append(copier(body))


class Window:
    """The contexts of one timeline, for one format, budget and set of tools."""

    def __init__(
        self, timeline: Timeline, visible: Visible, identity: str, uri: str, format: Format, budget: int, tools: bytes
    ) -> None:
        self._timeline, self._base, self._uri, self._format = timeline, visible.base, uri, format
        self._reserved = tools_tokens(tools) + (0 if format.name == "native" else _OPENING_TOKENS)
        self._budget = budget - self._reserved
        self._records = Records.of(visible.base, timeline)
        self._whole = not visible.base and not visible.hidden and not timeline.revisions
        self._identity = _hash(
            (identity, format.name, budget, tools.decode(), visible.hidden, visible.base and visible.base.number),
            (self._records.overview.text, self._records.checkpoint.text),
            timeline.revisions,
        )
        self.revisions = timeline.revisions
        self._cut = Cut(records_tokens=self._records.tokens)
        self._folded = 0  # the last unit may still grow, so it is never folded in for good
        self._layout: tuple[Cut, int | None] | None = None
        self._shown: tuple[int, Shown] | None = None

    def read(self) -> Shown:
        timeline = self._timeline
        size = len(timeline.messages)
        if self._shown and self._shown[0] == size:
            return self._shown[1]
        last = len(timeline.units) - 1
        cut = self._current_cut(last)
        tight = not fits(cut, timeline, last, self._budget)
        if self._layout != (cut, size if tight else None):
            self._lay_out(cut, tight)
        sheet = self._sheet
        while self._next < last:
            self._add(sheet, self._next, timeline.units[self._next])
            sheet.taken.update(call_ids(timeline.units[self._next]))
            self._next += 1
        if self._next == last:
            sheet = sheet.fork()
            self._add(sheet, last, timeline.units[last])
        # A result supplied for an open Step will give way to the real one.
        provisional = size if last >= 0 and timeline.units[last].waiting and self._format.name != "native" else 0
        shown = Shown(
            sheet.bodies,
            sheet.copiers,
            self._fit.overview.text,
            sheet.tokens,
            self._fit.overview.tokens,
            size - sheet.messages,
            sheet.shortened,
            sheet.prefix,
            _hash(sheet.prefix, sheet.rewrites, provisional),
        )
        self._shown = (size, shown)
        return shown

    def selection(self) -> tuple[list[Message], Fit]:
        """The stored messages that `read` shows, as it shows them."""
        self.read()
        units = (*self._fit.head.values(), *self._timeline.units[self._fit.start :])
        return [message for unit in units for message in unit.messages], self._fit

    def _current_cut(self, last: int) -> Cut:
        timeline, budget, records = self._timeline, self._budget, self._records.tokens
        for index in range(self._folded, last):
            self._cut = advance(self._cut, timeline, index, budget, records)
        self._folded = max(last, 0)
        return advance(self._cut, timeline, last, budget, records) if last >= 0 else self._cut

    def _lay_out(self, cut: Cut, tight: bool) -> None:
        timeline = self._timeline
        self._layout = None
        fitted: Fit = fit(timeline, cut, self._records, self._budget, tight, self._reserved)
        transient = len(timeline.messages) if fitted.start == len(timeline.units) and fitted.start else None
        prefix = _hash(self._identity, cut, transient)
        sheet = _Sheet(self._format, self._uri, prefix, self._whole and cut.moved_at < 0)
        self._fit, self._sheet, self._next = fitted, sheet, fitted.start
        head = list(fitted.head.items())
        covered = self._base.meta.last_seq if self._base else 0
        while self._next < len(timeline.units) and _is_system(unit := timeline.units[self._next], covered):
            head.append((self._next, unit))
            self._next += 1
        leading = next((n for n, (_, unit) in enumerate(head) if not _is_system(unit)), len(head))
        for position in range(len(head) + 1):
            if position == leading and fitted.overview.text and self._format.name != "native":
                sheet.add_words(fitted.overview.framed)
            if position < len(head):
                self._add(sheet, *head[position])
                sheet.taken.update(call_ids(head[position][1]))
        self._layout = (cut, transient)

    def _add(self, sheet: _Sheet, index: int, unit: Unit) -> None:
        sheet.add_unit(unit)
        checkpoint = self._fit.checkpoint
        if index == self._records.anchor and checkpoint.text and self._base:
            sheet.tokens += checkpoint.tokens
            if self._format.name == "native":
                sheet.add(_native_checkpoint(checkpoint, unit, self._base, self._uri))
            else:
                sheet.add_words(checkpoint.framed)


def _is_system(unit: Unit, through_seq: float = float("inf")) -> bool:
    return unit.messages[0].role == "system" and unit.messages[0].seq <= through_seq


def _native_checkpoint(checkpoint: Record, anchor: Unit, base: Base, uri: str) -> Json:
    query = anchor.messages[-1]
    part = {"uri": f"{uri}/history/archive_{base.number:03}", "context_type": "memory", "abstract": checkpoint.text}
    return {
        "id": f"checkpoint_{query.id}",
        "role": "assistant",
        "parts": [{"type": "context", **part}],
        "created_at": iso_time(base.meta.at),
        "message_kind": "checkpoint",
        "turn_id": query.turn_id or query.id,
        "source_message_ids": [query.id, base.meta.last_id or query.id],
    }
