"""Named pins: messages that stand for something that changes, such as a todo list or a system prompt.

A name is held by the messages of the last append that gave it. Those that held it before, and those that were unpinned,
are *retired*. They stay in the history, and are in no context.

Nothing marks a message as retired, so a rewind or a fork has nothing to undo: take the later version away, and the
earlier one holds the name again. For that to work across commits, an archive carries the pins that were in force at its
own end. An unpin is no message, so the session's meta notes it, with the head at the time.

A named pin is in the context itself for as long as it is in force, and must be nowhere after that. So nothing is ever
derived from one: whatever makes an overview, a memory or a recall skips each message that has a `pin_name`.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec.structs import replace

from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import message_tokens
from turnkeep.core.messages.turns import Timeline, Unit
from turnkeep.core.values import replaced

Unpins = Sequence[tuple[str, int]]  # the id of each message that was unpinned, and the session's head at the time

_OUTDATED = "[Out of date, and left out.]"


def in_force(live: Timeline, unpins: Unpins, head: int) -> frozenset[int]:
    """The seqs of the messages that hold a name."""
    unpinned = {id for id, at in unpins if at <= head}
    return frozenset(one.seq for holders in live.named.values() for one in holders if one.id not in unpinned)


def pinned_after(live: Timeline, unpins: Unpins, stop: int) -> set[int]:
    """The units before `stop` that are pinned in a session that ends there."""
    if not live.named:
        return {index for index in live.pins if index < stop}
    last_seq = live.units[stop - 1].messages[-1].seq
    unpinned = {id for id, at in unpins if at <= last_seq}

    def holds(message: Message) -> bool:
        is_replaced = live.replaced_at.get(message.seq, last_seq + 1) <= last_seq
        return message.pinned and not is_replaced and message.id not in unpinned

    return {index for index in range(stop) if any(map(holds, live.units[index].messages))}


def without_named_pins(messages: Sequence[Message]) -> Sequence[Message]:
    """What an overview may be made of."""
    if not any(message.pin_name for message in messages):
        return messages
    return list(without_retired(Timeline(messages).units, ()))


def without_retired(units: Iterable[Unit], kept: Collection[int]) -> Iterator[Message]:
    """The messages of `units`, less the named pins whose seqs are not `kept`, and with no call or result left alone.

    A retired pin takes its Step with it. But where the Step has other results, a retired result leaves a notice.
    """
    for unit in units:
        retired = [message for message in unit.messages if message.pin_name and message.seq not in kept]
        if not retired:
            yield from unit.messages
            continue
        others = [message for message in unit.messages if message not in retired]
        only_results = all(message.role != "assistant" and not message.text for message in retired)
        if only_results and any(message.results or message.pinned for message in others):
            yield from (_outdated(message) if message in retired else message for message in unit.messages)
        else:
            yield from (message for message in others if message.pinned or message.kind == "user_query")


def _outdated(message: Message) -> Message:
    body = message.body
    for result in message.results:
        for position, slot in enumerate(result.slots):
            body = replaced(body, slot, "" if position else _OUTDATED)
    notice = replace(message, body=body, pinned=False, pin_name=None, stored=())
    return replace(notice, tokens=message_tokens(notice.parts))
