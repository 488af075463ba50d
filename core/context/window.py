"""Builds contexts, and remembers the last one so that a read costs only what was appended since.

Theory of operation
===================

A context is made in three stages:

1. cut.py chooses the units: a few early ones (the head), and all from some point on (the tail).
2. fit.py shortens what must be shortened, and writes the overview and the checkpoint to size.
3. This file renders them in the host's format, in this order: the leading system messages, the overview, the rest of
   the head, the tail. The checkpoint follows the anchor whose work it describes.

recall.py may put a block of old messages before a query, and then moves the cut to make room for it.

The same in every process
-------------------------
A context is a pure function of the stored messages, the newest summary, the format, the budget and the tools. No stage
reads a clock, draws a random number or depends on earlier reads: cut.py explains how the cut manages that. A Window is
therefore only a cache. One that has followed every append and one made just now give the same messages and the same
epoch, so a restart or a second worker does not cost the host its provider's prompt cache.

What is kept between reads
--------------------------
Only the last unit can grow, as when a Step gains a result. All before it are *closed*. The Window keeps the cut folded
over the closed units, and those units rendered. A read adds any that have closed since, then applies the last unit to
a copy of each. It starts the rendering again only when the cut has moved. When something earlier does change (a new
summary, or a rise in `Timeline.revisions`), the Window's owner makes a new Window.

Prefix and epoch
----------------
Both are hashes of the inputs above, so they too are the same in every process.

The *prefix* is stored with a reply that has signed reasoning, which a provider takes back only after the very messages
that it was made after: see formats/earlier.py.

The *epoch* is the host's promise: while it stays the same, each context is the one before plus messages at the end.
It changes with the Window's identity or the cut, and in two more cases. Rendering may *rewrite* a message that was
already shown, as when a format joins two in a row. And a call that has no result yet is shown with a stand-in, which
the real one will replace.
"""

import hashlib
from typing import Any
from zlib import crc32

from msgspec import Struct

from turnkeep.core.archive.coverage import Base, Visible
from turnkeep.core.context.cut import Cut, advance, fits
from turnkeep.core.context.fit import Fit, Records, fit
from turnkeep.core.context.media_cap import MediaCap
from turnkeep.core.context.recall import Block, Blocks, Placed, Recalls, Room
from turnkeep.core.context.recipe import Recipe
from turnkeep.core.context.records import Record
from turnkeep.core.context.rendering import OPENING_TOKENS, Rendering
from turnkeep.core.counting.tools import tools_tokens
from turnkeep.core.formats.base import Format
from turnkeep.core.formats.earlier import Earlier
from turnkeep.core.formats.repair import call_ids
from turnkeep.core.keys import archive_id
from turnkeep.core.messages.message import Message, iso_time
from turnkeep.core.messages.parts import Opaque
from turnkeep.core.messages.turns import Timeline, Unit
from turnkeep.core.results import Recalled
from turnkeep.core.values import Json, encode


class Shown(Struct, frozen=True):
    """One context, as a Window hands it over. The module's docstring explains `prefix` and `epoch`."""

    bodies: list[Json]  # shared with the Window, so nobody may change them
    overview: str
    message_tokens: int
    overview_tokens: int
    omitted: int  # how many messages were left out
    shortened: int  # and how many were shortened
    prefix: str
    epoch: str
    recalled: tuple[Recalled, ...] = ()
    checksum: int = 0  # of all that was rendered: see recipe.py


def _hash(*values: Any) -> str:
    return hashlib.blake2b(encode(values), digest_size=8).hexdigest()


class _Tentative(Struct, frozen=True):
    """A copy of the kept rendering, with the last unit added when that had so many messages."""

    rendering: Rendering
    messages: int
    blocks: tuple[Block, ...]


class Window:
    """The contexts of one timeline, for one format, budget and set of tools."""

    _fit: Fit

    def __init__(
        self,
        timeline: Timeline,
        visible: Visible,
        identity: str,
        uri: str,
        format: Format,
        budget: int,
        tools: bytes,
        limit: int | None = None,
        recalls: Recalls | None = None,
        like: Recipe | None = None,
    ) -> None:
        """`budget` is the host's figure, and `limit` what that comes to in turnkeep's tokens.

        `like` is the recipe of an earlier context. It stands in for that one's tools, which are not kept.
        """
        self.format, self.given, self.limit = format, budget, limit or budget
        self.tool_tokens = like.tool_tokens if like else tools_tokens(tools)
        self._limit = None if limit == budget else limit
        self._timeline, self._base, self._uri = timeline, visible.base, uri
        self._reserved = self.tool_tokens
        if format.for_provider:
            self._reserved += OPENING_TOKENS
        self._budget = self.limit - self._reserved
        self._records = Records.of(visible.base, timeline)
        self._whole = not visible.base and not visible.hidden and not timeline.revisions
        self._identity = _hash(
            (identity, format.name, budget, tools.decode(), visible.hidden, visible.base and visible.base.number),
            (self._records.overview.text, self._records.checkpoint.text),
            timeline.revisions,
        )
        self.origin = like.origin if like else _hash(identity, format.name, tools.decode(), timeline.revisions)
        self.revisions = timeline.revisions
        self._cut = Cut(records_tokens=self._records.room(self._budget))
        self._folded = 0  # how many closed units `_cut` has taken in
        self.blocks = Blocks(timeline, recalls, self._budget, budget - self._reserved, self._records.words_tokens)
        self._placed = Placed(self._cut)  # the same fold, with recall
        self._shown_blocks: tuple[Block, ...] = ()
        self._recalled: tuple[Recalled, ...] = ()
        # What `_rendering` was laid out for: a cut, its mark and, if it has no tail, the number of messages.
        self._layout: tuple[Cut, object, int | None] | None = None
        self._fitted_for: tuple[Cut, int] | None = None  # the cut of `_fit`, and what it left free for recall
        self._media = MediaCap()  # of the messages that are shown,
        self._media_size = 0  # when the timeline had this many
        self._next_unit = 0  # the first that `_rendering` does not have
        self._tentative: _Tentative | None = None
        self._shown: Shown | None = None  # the last result,
        self._shown_size = 0  # and how many messages the timeline had then

    def read(self) -> Shown:
        """The context for the timeline as it is now."""
        timeline = self._timeline
        size = len(timeline.messages)
        if self._shown is not None and self._shown_size == size:
            return self._shown
        last = len(timeline.units) - 1
        placed = self._current_placing(last)
        if placed.blocks != self._shown_blocks:
            self._shown_blocks, self._recalled = placed.blocks, self.blocks.recalled(placed)
        overflows = not fits(placed.cut, timeline, last, self._budget)
        if self._layout != (placed.cut, placed.mark, size if overflows else None) or self._more_media_give_way():
            self._lay_out(placed, overflows)
        self._keep_tentative(last)
        rendering = self._rendering
        while self._next_unit < last:
            self._add_for_good(self._next_unit, timeline.units[self._next_unit])
            self._next_unit += 1
        if self._next_unit == last:
            rendering = rendering.copy()
            self._add(rendering, last, timeline.units[last])
            self._tentative = _Tentative(rendering, len(timeline.units[last].messages), self._shown_blocks)
        stand_in_at = 0
        if last >= 0 and (timeline.units[last].waiting or timeline.units[last].hosted) and self.format.for_provider:
            stand_in_at = size  # whatever comes next starts a new epoch
        shown = Shown(
            rendering.bodies,
            self._fit.overview.text,
            rendering.tokens - timeline.lapsed(self._fit.start, last + 1),
            self._fit.overview.tokens,
            omitted=size - rendering.messages,
            shortened=rendering.shortened,
            prefix=rendering.earlier.prefix,
            epoch=_hash(rendering.name, rendering.rewrites, stand_in_at, self.blocks.scope),
            recalled=self._recalled,
            checksum=rendering.checksum,
        )
        self._shown, self._shown_size = shown, size
        return shown

    def _keep_tentative(self, last: int) -> None:
        """If the unit that was last has closed as it was, its rendering stands, which spares making it twice."""
        tentative, self._tentative = self._tentative, None
        if tentative is None or self._next_unit >= last or tentative.blocks != self._shown_blocks:
            return
        unit = self._timeline.units[self._next_unit]
        # What a provider runs itself may be shown as still running, but only in the last unit.
        may_be_hosted = any(type(part) is Opaque for message in unit.messages for part in message.parts)
        if len(unit.messages) == tentative.messages and not may_be_hosted:
            self._rendering = tentative.rendering
            self._rendering.earlier.ids.update(call_ids(unit))
            self._next_unit += 1

    def selection(self) -> tuple[list[Message], Fit, tuple[Block, ...]]:
        """The stored messages that `read` shows, as it shows them, and what it shows beside them."""
        self.read()
        units = (*self._fit.head.values(), *self._timeline.units[self._fit.start :])
        messages = [message for unit in units for message in self._media.applied(unit).messages]
        return messages, self._fit, self._shown_blocks

    def _more_media_give_way(self) -> bool:
        """Takes in the attachments appended since the last read. Returns whether earlier ones must now go."""
        before = self._media.given_way
        if self.format.for_provider:
            self._media = self._media.after(self._timeline.messages[self._media_size :])
            self._media_size = len(self._timeline.messages)
        return self._media.given_way != before

    def room_for_recall(self) -> Room:
        cut = self._cut
        for index in range(self._folded, len(self._timeline.units)):
            cut = advance(cut, self._timeline, index, self._budget, self._records.words_tokens)
        return self.blocks.room_for_newest(cut, self._records.covered)

    def _current_placing(self, last: int) -> Placed:
        """Folds in the units that have closed, and gives the cut once the last unit is in too."""
        timeline, budget, words = self._timeline, self._budget, self._records.words_tokens
        for index in range(self._folded, last):
            self._cut = advance(self._cut, timeline, index, budget, words)
            self._placed = self.blocks.advance(self._placed, self._cut, index)
        self._folded = max(last, 0)
        if last < 0:
            return self._placed
        return self.blocks.advance(self._placed, advance(self._cut, timeline, last, budget, words), last)

    def _lay_out(self, placed: Placed, overflows: bool) -> None:
        """Starts a new rendering for a cut, with its head and the overview. `read` adds the tail."""
        timeline = self._timeline
        self._layout = None  # so that an error on the way leaves nothing half made
        self._tentative = None
        cut = placed.cut
        if overflows or self._fitted_for != (cut, placed.reserved):  # otherwise only recall or media have changed
            self._fit = fit(timeline, cut, self._records, self._budget - placed.reserved, overflows, self._reserved)
        fitted = self._fit
        self._fitted_for = (cut, placed.reserved)
        only_at_size = None
        if 0 < fitted.start == len(timeline.units):  # with no tail to extend, it is good for these messages alone
            only_at_size = len(timeline.messages)
            self._fitted_for = None
        name = _hash(self._identity, cut, only_at_size, placed.mark, placed.reserved)
        shows_all = cut.moved_at < 0 and not fitted.head and fitted.overview == self._records.overview
        if self._limit is not None and not shows_all:  # a new limit starts an epoch only if it may change what is shown
            name = _hash(name, self._limit)
        if self.format.for_provider:
            units = (*fitted.head.values(), *timeline.units[fitted.start :])
            self._media = MediaCap().after(message for unit in units for message in unit.messages)
            self._media_size = len(timeline.messages)
        if self._media.given_way:
            name = _hash(name, self._media.given_way)
        self._rendering = Rendering(self.format, self._uri, name, Earlier(self.origin, pristine=self._whole))
        self._rendering.checksum = crc32(fitted.overview.text.encode())  # the native format gives it apart
        self._next_unit = fitted.start

        # System messages that are older than the overview go before it, even when they are in the tail.
        head = list(fitted.head.items())
        covered = self._base.meta.last_seq if self._base else 0
        while self._next_unit < len(timeline.units) and _is_system(timeline.units[self._next_unit], covered):
            head.append((self._next_unit, timeline.units[self._next_unit]))
            self._next_unit += 1
        leading = next((n for n, (_, unit) in enumerate(head) if not _is_system(unit)), len(head))
        for index, unit in head[:leading]:
            self._add_for_good(index, unit)
        if fitted.overview.text and self.format.for_provider:
            self._rendering.add_words(fitted.overview.framed)
        for index, unit in head[leading:]:
            self._add_for_good(index, unit)
        self._layout = (cut, placed.mark, only_at_size)

    def _add_for_good(self, index: int, unit: Unit) -> None:
        """Adds a unit to the rendering that is kept between reads."""
        self._add(self._rendering, index, unit)
        self._rendering.earlier.ids.update(call_ids(unit))

    def _add(self, rendering: Rendering, index: int, unit: Unit) -> None:
        """Renders a unit, with what was recalled for it before, and the checkpoint after if this is its anchor."""
        rewrites = None
        for block in self._shown_blocks:
            if block.unit == index:
                rendering.add_words(block.text)
                rendering.tokens += block.tokens
                rewrites = rendering.rewrites
        rendering.add_unit(self._media.applied(unit), is_last=index == len(self._timeline.units) - 1)
        if rewrites is not None:  # a block is never shown without its query, so joining the two rewrites nothing
            rendering.rewrites = rewrites
        checkpoint = self._fit.checkpoint
        if index == self._records.anchor and checkpoint.text and self._base:
            rendering.tokens += checkpoint.tokens
            if self.format.for_provider:
                rendering.add_words(checkpoint.framed)
            else:
                rendering.add(_native_checkpoint(checkpoint, unit, self._base, self._uri))


def _is_system(unit: Unit, through_seq: float = float("inf")) -> bool:
    return unit.messages[0].role == "system" and unit.messages[0].seq <= through_seq


def _native_checkpoint(checkpoint: Record, anchor: Unit, base: Base, uri: str) -> Json:
    """The checkpoint as a native message, which says what it is and where it came from."""
    query = anchor.messages[-1]
    part = {"uri": f"{uri}/history/{archive_id(base.number)}", "context_type": "memory", "abstract": checkpoint.text}
    return {
        "id": f"checkpoint_{query.id}",
        "role": "assistant",
        "parts": [{"type": "context", **part}],
        "created_at": iso_time(base.meta.at),
        "message_kind": "checkpoint",
        "turn_id": query.turn_id or query.id,
        "source_message_ids": [query.id, base.meta.last_id or query.id],
    }
