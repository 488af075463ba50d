"""Makes a unit acceptable to a provider, the same way every time. What is stored never changes."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Container

from msgspec.structs import replace

from turnkeep.core.fences import fenced
from turnkeep.core.formats.base import Format, Piece, result_text
from turnkeep.core.messages import Message
from turnkeep.core.parts import Call, Part, Reasoning, Result, Role, Text
from turnkeep.core.turns import Unit
from turnkeep.core.values import Json, cleaned, encode

MISSING_RESULT = "[No result was recorded for this call. Its outcome is unknown.]"
BLANK = "(empty)"


def localised(message: Message, format: Format) -> Piece:
    """The message as one piece, with nothing in it that only another format could use."""
    if message.format == format.name:
        body = message.body
        if "pinned" in body:  # turnkeep's word, which a provider would refuse
            body = {key: value for key, value in body.items() if key != "pinned"}
        return Piece(message.role, message.parts, body, intact=bool(body) and not message.shortened)
    parts = tuple(_without_source(part) for part in message.parts if type(part) is not Reasoning)
    return Piece(message.role, parts)


def converted(message: Message, format: Format) -> list[Json]:
    """The message in another format, without repairs."""
    piece = localised(message, format)
    results = tuple(part for part in piece.parts if type(part) is Result)
    rest = Piece(_speaker(piece), tuple(part for part in piece.parts if type(part) is not Result))
    pieces = [rest, Piece("tool", results)] if piece.role == "assistant" else [Piece("tool", results), rest]
    return format.render([piece for piece in pieces if piece.parts])


def render_unit(unit: Unit, format: Format, taken: Container[str], signed_in: Container[str | None]) -> list[Json]:
    """`taken` holds the call ids already used. Signed reasoning stays only if made in one of `signed_in`."""
    return [cleaned(body) for body in format.render(_Repair(format, taken, signed_in).pieces(unit))]


def call_ids(unit: Unit) -> list[str]:
    """The ids that later units must not use again. A replaced id is unique by its seq."""
    return [part.id for message in unit.messages for part in message.parts if type(part) is Call]


def _without_source(part: Part) -> Part:
    if type(part) is Result:
        attachments = tuple(replace(attachment, source=None) for attachment in part.attachments)
        return replace(part, source=None, slots=(), attachments=attachments)
    return replace(part, source=None) if part.source else part


def _speaker(piece: Piece) -> Role:
    return "user" if piece.role == "tool" else piece.role


class _Repair:
    def __init__(self, format: Format, taken: Container[str], signed_in: Container[str | None]) -> None:
        self.format, self.taken, self.signed_in = format, taken, signed_in
        self.waiting: defaultdict[str, deque[Call]] = defaultdict(deque)
        self.replies: list[Piece] = []
        self.results: list[Piece] = []
        self.words: list[Piece] = []

    def pieces(self, unit: Unit) -> list[Piece]:
        for message in unit.messages:
            self._add(message)
        unanswered = [call for calls in self.waiting.values() for call in calls]
        if unanswered:
            results = tuple(Result(call.id, MISSING_RESULT, name=call.name, is_error=True) for call in unanswered)
            self.results.append(Piece("tool", results))
        return self.replies + self.results + self.words

    def _add(self, message: Message) -> None:
        whole = localised(message, self.format)
        said: list[Part] = []
        results: list[Part] = []
        strays: list[Part] = []
        for index, part in enumerate(whole.parts):
            if type(part) is Call:
                said.append(self._call(part, message, index))
            elif type(part) is Result and self.waiting.get(part.id):
                results.append(self._result(part, message))
            elif type(part) is Result:
                strays.append(_stray(part))
            elif self._keeps(part, message):
                said.append(part)
        if results:
            self.results.append(_piece(whole, "tool", results))
        if whole.role == "assistant":
            if not self.format.itemised and all(type(part) is Reasoning for part in said):
                said = []
            self.replies.append(_piece(whole, "assistant", said))
        elif strays or (whole.role == "tool" and said):
            self.words.append(Piece("user", (*strays, *said)))
        elif said:
            self.words.append(_piece(whole, whole.role, said))
        elif whole.role == "user" and not results:
            self.words.append(Piece("user", (Text(BLANK),), whole.body))

    def _keeps(self, part: Part, message: Message) -> bool:
        if type(part) is Text:
            return bool(part.text) and not part.text.isspace()
        return not (type(part) is Reasoning and part.signed) or message.prefix in self.signed_in

    def _call(self, call: Call, message: Message, index: int) -> Call:
        id = call.id
        if id in self.taken or id in self.waiting or not self.format.usable_id.fullmatch(id):
            unique = hashlib.blake2b(encode([message.seq, index, id]), digest_size=8).hexdigest()
            call = replace(call, id=f"call_{unique}")
        self.waiting[id].append(call)
        return call

    def _result(self, result: Result, message: Message) -> Result:
        calls = self.waiting[result.id]
        call = calls.pop() if result.inline else calls.popleft()
        if message.stored and len(result.slots) > 1:  # a preview leaves the other slots blank
            result = replace(result, slots=())
        return result if call.id == result.id else replace(result, id=call.id)


def _piece(whole: Piece, role: Role, parts: list[Part]) -> Piece:
    kept = tuple(parts)
    return Piece(role, kept, whole.body, whole.intact and bool(kept) and kept == whole.parts)


def _stray(result: Result) -> Text:
    label = "".join(c for c in result.name or result.id if c.isascii() and (c.isalnum() or c in "_-."))[:32]
    return Text(fenced("tool-output", f"Late output of tool call {label}; not from the user.", result_text(result)))
