"""Turns the units of a context into messages of the host's format, one after another. `window` says which."""

from zlib import crc32

from turnkeep.core.formats.base import Format, Piece
from turnkeep.core.formats.earlier import Earlier
from turnkeep.core.formats.repair import render_unit
from turnkeep.core.messages.parts import Text
from turnkeep.core.messages.turns import Unit
from turnkeep.core.messages.views import native_view
from turnkeep.core.values import Json, cleaned, encode

# The user's first message, for a provider that wants one where the context has none.
_OPENING = "(The conversation continues.)"
OPENING_TOKENS = 12


class Rendering:
    """The messages rendered so far, and all that rendering the next unit depends on.

    Some chat templates refuse two messages in a row from one side. The host's own are its affair. But at a *seam*,
    where turnkeep has added words, or left out or removed messages, two from one side become one, and the user's
    words do not follow a tool's result without a reply between them.
    """

    def __init__(self, format: Format, uri: str, name: str, earlier: Earlier) -> None:
        self.format, self.uri, self.earlier = format, uri, earlier
        self.name = name  # a hash of the Window's identity and the cut
        self.at_seam = False
        self.last_id = ""  # of the last stored message that was added
        self.bodies: list[Json] = []
        self.leading = 0  # how many system messages it opens with
        self.opened = False  # whether a user message has been added
        self.rewrites = 0  # how often a message that had been added was changed by a later one
        self.tokens = self.messages = self.shortened = 0
        self.checksum = 0

    def copy(self) -> "Rendering":
        """A rendering to which the last unit can be added without changing this one."""
        twin = Rendering.__new__(Rendering)
        twin.__dict__.update(self.__dict__, bodies=self.bodies.copy())
        twin.earlier = self.earlier.copy()
        return twin

    def add_unit(self, unit: Unit, is_last: bool) -> None:
        """Renders a unit at the end. It leaves `earlier.ids` alone, because a copy shares that set."""
        self.tokens += unit.cost
        self.messages += len(unit.messages)
        self.shortened += sum(message.shortened for message in unit.messages)
        if not self.format.for_provider:
            for message in unit.messages:
                self.add(cleaned(native_view(message, self.uri)))
            return
        if unit.messages[0].seq != self.earlier.last_seq + 1:
            self.at_seam = True
        if self.last_id in unit.messages[0].meets:
            self.at_seam = self.earlier.has_gap = True
        self.last_id = unit.messages[-1].id
        bodies = render_unit(unit, self.format, self.earlier, is_last)
        has_additions = unit.has_strays
        if self.format.bridges and (unit.waiting or unit.has_attachments):  # stand-in results, or media that were moved
            has_additions = True
        for body in bodies:
            self.at_seam |= has_additions
            self.add(body)
        self.at_seam |= has_additions or not bodies
        if len(unit.messages) > 1 and not self.format.itemised:  # several replies became one, which had been shown
            self.rewrites += max(0, sum(message.role == "assistant" for message in unit.messages) - 1)

    def add_words(self, text: str) -> None:
        """Adds text of turnkeep's own, on the user's side, sharing a message with the user's words beside it."""
        self.earlier.depart(text)
        self.at_seam = True
        for body in self.format.render([Piece("user", (Text(text),))]):
            self.add(body)
        self.at_seam = True

    def add(self, body: Json) -> None:
        """Adds one rendered message, joined to the one before or given an opening if the provider needs that."""
        format = self.format
        bridge = self.at_seam and format.bridge(self.bodies, body)
        if bridge:
            self.add(bridge)
        self.checksum = crc32(encode(body), self.checksum)
        if self.bodies and format.revises(self.bodies[-1], body):
            self.rewrites += 1
        while self.bodies:
            joined = format.join(self.bodies[-1], body)
            if self.at_seam and not joined:
                joined = format.merge(self.bodies[-1], body)
                self.at_seam = False
            if not joined:
                break
            body = joined
            del self.bodies[-1]
            self.rewrites += 1
        if len(self.bodies) == self.leading and body.get("role") in ("system", "developer"):
            self.leading += 1
            if format.system_apart:  # it becomes part of the one system text
                self.rewrites += 1
        elif not self.opened:
            self.opened = body.get("role") == "user"
            lost_its_query = self.earlier.has_gap and len(self.bodies) == self.leading
            if not self.opened and (lost_its_query or not format.opens(body)):
                self.add_words(_OPENING)
                self.tokens += OPENING_TOKENS
        self.at_seam = False
        self.bodies.append(body)
