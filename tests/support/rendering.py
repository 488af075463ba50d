"""Renders whole conversations with the formats alone, without a store or a budget."""

from turnkeep.core.formats import FORMATS, repair
from turnkeep.core.formats.earlier import Earlier
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import message_tokens
from turnkeep.core.messages.turns import Timeline


def parsed(format, bodies):
    return [
        Message(seq, f"m{seq}", role, format, body, message_tokens(parts), at=0.0)
        for seq, body in enumerate(bodies, 1)
        for role, parts in [FORMATS[format].parse(body)]
    ]


def by_unit(messages, format, pristine=True):
    earlier, units = Earlier(pristine=pristine), Timeline(messages).units
    for unit in units:
        yield unit, repair.render_unit(unit, FORMATS[format], earlier, unit is units[-1])
        earlier.ids.update(repair.call_ids(unit))


def request(messages, format, pristine=True):
    """The system text and the messages."""
    target, joined = FORMATS[format], []
    for _, rendered in by_unit(messages, format, pristine):
        for message in rendered:
            while joined and (both := target.join(joined[-1], message)):
                joined.pop()
                message = both
            joined.append(message)
    return target.finish(joined)


def rendered(source, bodies, target=None):
    return request(parsed(source, bodies), target or source)[1]
