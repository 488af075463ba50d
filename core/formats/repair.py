"""Makes a unit acceptable to a provider, the same way every time. What is stored never changes.

Hosts store histories that providers refuse. So a call with no result is given one that says so, and a result with no
call becomes fenced text. A call id that is repeated or unusable is replaced by one hashed from its place. Blank text is
dropped, and so is signed reasoning that was made after other messages than those now shown. A call that the provider
lets run on is left without a result, and takes one in a later unit.

This file does that on parts, for every format. The format then renders the repaired Pieces.
"""

import hashlib
import re
import string
from collections.abc import Iterable, Iterator
from itertools import chain

from msgspec.structs import replace

from turnkeep.core.context.fences import fenced
from turnkeep.core.formats import FORMATS, hosted
from turnkeep.core.formats.base import BLANK, Format, Piece, is_shown, result_text
from turnkeep.core.formats.earlier import Earlier
from turnkeep.core.formats.pairing import Waiting, paired
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Call, Extra, Opaque, Part, Reasoning, Result, Role, Text
from turnkeep.core.messages.speakers import labelled_parts
from turnkeep.core.messages.turns import Unit
from turnkeep.core.values import Json, cleaned, encode

MISSING_RESULT = "[No result was recorded for this call. Its outcome is unknown.]"

_SIGNED_ID = "__thought__"  # litellm appends Gemini's signature to a call's id, after this
_UNUSABLE_IN_NAME = re.compile(r"[^a-zA-Z0-9_-]+")
_ID_CHARACTERS = string.ascii_letters + string.digits


def localised(message: Message, format: Format, labelled: bool = False) -> Piece:
    """The message as one piece, with nothing in it that only another format could use.

    With `labelled`, a user's message from another format opens with its author's name, if it has one.
    """
    whole = message.parts
    if labelled and message.format != format.name:
        whole = labelled_parts(message)
    said = tuple(_with_thought(part) for part in whole if type(part) is not Extra)
    if message.format != format.name:
        parts = (part for part in said if type(part) is not Reasoning and is_shown(part))
        return Piece(message.role, tuple(map(_without_source, parts)))
    body = message.body
    if message.shortened:  # a block cannot be cut inside, and those that belong together must go together
        parts = (Text(part.text) if type(part) is Opaque else part for part in said if is_shown(part))
        return Piece(message.role, tuple(parts), body)
    return Piece(message.role, said, body, intact=bool(body))


def _with_thought(part: Part) -> Part:
    return Text(part.thought + part.text, part.source) if type(part) is Text and part.thought else part


def converted_all(messages: Iterable[Message], format: Format) -> Iterator[Json]:
    """The messages in `format`, without repairs. Parallel calls, or results, share a message if it wants that."""
    run: list[Piece] = []
    for piece in _all_sides(messages, format):
        together = piece.role == "tool" or any(type(part) is Call for part in piece.parts)
        if run and (piece.intact or not together or piece.role != run[-1].role):
            yield from format.convert(run)
            run = []
        if piece.intact and piece.body:
            yield piece.body
        else:
            run.append(piece)
    yield from format.convert(run)


def _all_sides(messages: Iterable[Message], format: Format) -> Iterator[Piece]:
    """The messages as pieces in which one side speaks: the assistant, a tool or the user."""
    waiting: Waiting = {}
    begun = False  # until then, a result's call may stand before these messages
    for message in messages:
        piece = localised(message, format)
        begun = begun or message.kind != "tool_transport"
        parts = [part for _, part, _ in paired(waiting, piece.role, piece.parts) if begun or type(part) is not Call]
        if message.kind == "user_query":
            waiting.clear()
        if piece.intact:
            yield piece
            continue
        start = 0
        for index, part in enumerate(parts if piece.role == "assistant" and not waiting else ()):
            if index and type(parts[index - 1]) is Result and type(part) not in (Call, Result):
                yield from _sides(piece, parts[start:index])
                start = index
        yield from _sides(piece, parts[start:])


def _sides(piece: Piece, parts: list[Part]) -> list[Piece]:
    """`parts` sorted into a piece for each side that has any, in the order in which providers take them."""
    results = Piece("tool", tuple(part for part in parts if type(part) is Result))
    rest = tuple(part for part in parts if type(part) is not Result)
    if piece.role == "assistant":
        sides = [Piece("assistant", rest), results]
    else:
        calls = Piece("assistant", tuple(part for part in rest if type(part) is Call))
        sides = [calls, results, Piece(_speaker(piece), tuple(part for part in rest if type(part) is not Call))]
    return [side for side in sides if side.parts]


def render_unit(unit: Unit, format: Format, earlier: Earlier, is_last: bool = False) -> list[Json]:
    """The unit, repaired, as messages of `format`. It brings `earlier` up to date, but for its `ids`."""
    pieces = _Repair(format, earlier).pieces(unit, is_last)
    return [cleaned(format.sendable(body)) for body in format.render(pieces)]


def call_ids(unit: Unit) -> list[str]:
    """The ids that later units must not use again. A replaced id is unique by its seq."""
    ids = [part.id for message in unit.messages for part in message.parts if type(part) is Call]
    for message in unit.messages:
        item = FORMATS[message.format].item_id(message.body)
        if item:
            ids.append(item)
    return ids


def _without_source(part: Part) -> Part:
    if type(part) is Result:
        attachments = tuple(replace(attachment, source=None) for attachment in filter(is_shown, part.attachments))
        return replace(part, source=None, slots=(), attachments=attachments)
    return replace(part, source=None) if part.source else part


def _speaker(piece: Piece) -> Role:
    return "user" if piece.role == "tool" else piece.role


class _Repair:
    """The repair of one unit. It sorts the parts into replies, their results, and then the user's words."""

    def __init__(self, format: Format, earlier: Earlier) -> None:
        self.format, self.earlier = format, earlier
        self.waiting: Waiting = {}
        self.sent: dict[int, Call] = {}  # each call as it is sent, by the identity of its part
        self.ids: set[str] = set()
        self.last_reply: Json = {}
        self.done: list[Piece] = []  # replies and results that the assistant has spoken after
        self.items: set[str] = set()
        self.replies: list[Piece] = []
        self.results: list[Piece] = []
        self.words: list[Piece] = []

    def pieces(self, unit: Unit, is_last: bool) -> list[Piece]:
        wholes = [localised(message, self.format, labelled=True) for message in unit.messages]
        # A hosted call whose result was shortened into text only seems to be running still.
        has_whole_replies = not any(message.shortened and message.role == "assistant" for message in unit.messages)
        if not hosted.are_whole(wholes, self.format, may_run_on=is_last and has_whole_replies and not unit.is_anchor):
            wholes = [hosted.unhosted(whole, self.format) for whole in wholes]
        for message, whole in zip(unit.messages, wholes, strict=True):
            self._add(message, self._with_valid_reasoning(message, whole))
        missing = []
        for call in chain.from_iterable(self.waiting.values()):
            sent = self.sent[id(call)]
            if self.format.runs_on(call):
                self.earlier.running[call.id] = sent
            else:
                missing.append(Result(sent.id, MISSING_RESULT, name=sent.name, is_error=True))
        if missing:
            self.results.append(Piece("tool", tuple(missing)))
            self.earlier.pristine = False
        return self.done + self.replies + self.results + self.words

    def _with_valid_reasoning(self, message: Message, whole: Piece) -> Piece:
        """The piece less any signed reasoning that was made after something else than now stands before it."""
        earlier = self.earlier
        earlier.reach(message.seq)
        is_changed = message.shortened or (bool(whole.body) and not whole.intact)
        is_valid = earlier.is_as_in(message.prefix)
        parts = []
        for part in whole.parts:
            if is_valid or type(part) is not Reasoning or not part.signed:
                parts.append(part)
            if is_changed and type(part) is not Reasoning:
                is_valid = False
        if len(parts) < len(whole.parts):
            whole = replace(whole, parts=tuple(parts), intact=False)
            is_changed = True
        if is_changed:
            earlier.depart(message.seq, whole.parts)
        if message.stored:  # the host's own conversation had the whole output
            earlier.pristine = False
        return whole

    def _starts_another_reply(self, message: Message) -> bool:
        """Whether the assistant speaks again after its results, as it does while a hosted call runs."""
        if message.role != "assistant" or not self.results or self.waiting:
            return False
        format = FORMATS[message.format]
        return format.itemised or not format.same_reply(self.last_reply, message.body)

    def _add(self, message: Message, whole: Piece) -> None:
        if self._starts_another_reply(message):
            self.done += self.replies + self.results
            self.replies, self.results = [], []
        if whole.role == "assistant":
            self.last_reply = message.body
        item = self.format.item_id(whole.body) if whole.body else None
        if item:
            whole = replace(whole, repeated=item in self.earlier.ids or item in self.items)
            self.items.add(item)
        said: list[Part] = []
        results: list[Part] = []
        strays: list[Part] = []
        calls = said if whole.role == "assistant" else []  # an assistant's calls keep their place among its words
        for index, part, call in paired(self.waiting, whole.role, whole.parts):
            if type(part) is Call:
                self.sent[id(part)] = self._call(part, message, index)
                calls.append(self.sent[id(part)])
            elif type(part) is Result:
                answered = self._answered(part, call)
                if answered is None:
                    strays.append(_stray(part))
                    self.earlier.pristine = False
                else:
                    results.append(_result(part, answered, message))
            elif not _is_blank(part):
                if results and calls is said and not self.waiting:
                    self.done += [*self.replies, Piece("assistant", tuple(said)), *self.results]
                    self.done.append(Piece("tool", tuple(results)))
                    for done in (self.replies, self.results, said, results):
                        done.clear()
                said.append(part)
        if calls and calls is not said:
            self.replies.append(Piece("assistant", tuple(calls)))
        if results:
            self.results.append(_piece(whole, "tool", results))
        if whole.role == "assistant":
            self.replies.append(_piece(whole, "assistant", said))
        elif strays or (whole.role == "tool" and said):
            self.words.append(Piece("user", (*strays, *said)))
        elif said:
            self.words.append(_piece(whole, whole.role, said))
        elif whole.role == "user" and not results:
            self.words.append(Piece("user", (Text(BLANK),), whole.body))
        elif whole.body and self.format.is_setting(whole.body):
            self.words.append(whole)

    def _answered(self, result: Result, call: Call | None) -> Call | None:
        """The call that a result answers, as it was sent: `call`, or else one that has been left running."""
        running = self.earlier.running
        sent = None
        if call is not None:
            sent = self.sent[id(call)]
        elif result.source:
            sent = running.pop(result.id, None)
        if sent and self.format.runs_on(result):
            running[result.id] = sent
        return sent

    def _call(self, call: Call, message: Message, index: int) -> Call:
        """The call as it is sent: with a new id or name, if its id is used already or the provider would refuse it."""
        id = call.id
        if id in self.earlier.ids or id in self.ids or not self.format.usable_id.fullmatch(id):
            call = replace(call, id=_new_id(message.seq, index, id), source=self._with_signature(call))
        self.ids.add(id)
        name = _UNUSABLE_IN_NAME.sub("_", call.name)[: self.format.longest_name]
        if name != call.name:
            call = replace(call, name=name)
        return call

    def _with_signature(self, call: Call) -> Json | None:
        """The call's source, with the signature that its id is about to lose."""
        signature = call.id.partition(_SIGNED_ID)[2]
        if not signature or not call.source:
            return call.source
        known = call.source.get("provider_specific_fields")
        fields = {**(known if isinstance(known, dict) else {}), self.format.signature_field: signature}
        return {**call.source, "provider_specific_fields": fields}


def _is_blank(part: Part) -> bool:
    return isinstance(part, Text | Opaque) and (not part.text or part.text.isspace())


def _new_id(*place: int | str) -> str:
    """Nine letters or digits, which is all that Mistral takes, hashed from where a call stands."""
    digest = hashlib.blake2b(encode(place), digest_size=9).digest()
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest)


def _result(result: Result, call: Call, message: Message) -> Result:
    """The result as it is sent: under the id that its call was sent with."""
    if message.stored and len(result.slots) > 1:  # a preview leaves the other slots blank
        result = replace(result, slots=())
    return result if call.id == result.id else replace(result, id=call.id)


def _piece(whole: Piece, role: Role, parts: list[Part]) -> Piece:
    kept = tuple(parts)
    return Piece(role, kept, whole.body, whole.intact and bool(kept) and kept == whole.parts, whole.repeated)


def _stray(result: Result) -> Text:
    """A result that answers no call, as fenced text."""
    label = "".join(c for c in result.name or result.id if c.isascii() and (c.isalnum() or c in "_-."))[:32]
    return Text(fenced("tool-output", f"Late output of tool call {label}; not from the user.", result_text(result)))
