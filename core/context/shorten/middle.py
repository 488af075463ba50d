"""Shortens a unit that has too many parts to show even a notice for each, by leaving out those in the middle."""

from msgspec.structs import replace

from turnkeep.core.formats.pairing import Waiting, paired
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Call, Part, Reasoning, Result, Text, message_tokens
from turnkeep.core.messages.turns import Unit
from turnkeep.core.values import Json

Place = tuple[int, int]  # a message of the unit, and a part of that

NOTICE: Json = {"type": "text"}  # the source of the notice, by which shortening knows to leave it whole


def items_of(unit: Unit) -> list[list[Place]]:
    """What may be left out, in order: a call with its result, or a lone part. Never the user's words in a Step."""
    items: list[list[Place]] = []
    waiting: Waiting = {}
    of_call: dict[int, list[Place]] = {}
    for number, message in enumerate(unit.messages):
        for index, part, call in paired(waiting, message.role, message.parts):
            if call is not None:
                of_call[id(call)].append((number, index))
                if type(part) is Result and part.inline:
                    of_call[id(call)].append((number, index - 1))
            elif type(part) in (Call, Result) or message.role == "assistant" or not unit.is_step:
                items.append([(number, index)])
                of_call[id(part)] = items[-1]
    return items


def without_middle(unit: Unit, items: list[list[Place]], keep: int) -> Unit:
    """The unit with only `keep` of its `items`, half from each end, and one notice where the others began."""
    middle = items[keep // 2 : len(items) - (keep - keep // 2)]
    gone = {place for item in middle for place in item}
    first, last = unit.messages[min(gone)[0]].id, unit.messages[max(gone)[0]].id
    where = f"message {first}" if first == last else f"messages {first} to {last}"
    notice = Text(f"[… {len(middle)} calls or other parts left out; read_history has all of {where} …]", NOTICE)
    # An item that was reasoning stays, emptied, to show that the items after it have lost theirs.
    thought = max((n for n, index in gone if type(unit.messages[n].parts[index]) is Reasoning), default=None)
    spoken = (place for item in middle for place in item if type(_part(unit, place)) is not Reasoning)
    notice_at = next(spoken, middle[0][0])
    shorter = Unit(unit.is_step)
    for number, message in enumerate(unit.messages):
        kept = [index for index in range(len(message.parts)) if (number, index) not in gone]
        if len(kept) < len(message.parts):
            parts = [message.parts[index] for index in kept]
            if number == notice_at[0]:
                parts.insert(sum(index < notice_at[1] for index in kept), notice)
            if not parts and number != thought:
                continue
            message = _with_only(message, kept, tuple(parts))
        shorter.add(message, is_query=False)
    return shorter


def _part(unit: Unit, place: Place) -> Part:
    return unit.messages[place[0]].parts[place[1]]


def _with_only(message: Message, kept: list[int], parts: tuple[Part, ...]) -> Message:
    """The message with `parts` in place of its own. Its stored outputs are renumbered to match those `kept`."""
    before = [index for index, part in enumerate(message.parts) if type(part) is Result]
    now = {index: n for n, index in enumerate(i for i in kept if type(message.parts[i]) is Result)}
    stored = tuple(replace(s, result=now[before[s.result]]) for s in message.stored if before[s.result] in now)
    return replace(message, tokens=message_tokens(parts), stored=stored, shortened=True).with_parts(parts)
