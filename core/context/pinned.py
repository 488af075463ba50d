"""The timeline that contexts are cut from, in a session that has named pins. `messages/pins.py` explains those."""

from itertools import takewhile

from msgspec.structs import replace

from turnkeep.core.messages.message import Message
from turnkeep.core.messages.pins import in_force, without_retired
from turnkeep.core.messages.turns import Timeline
from turnkeep.core.store.state import SessionState


class PinnedView:
    """A timeline without its retired pins, and with its named system messages at the top.

    It is a pure function of the stored timeline and the pins in force. Most appends only extend it.
    """

    def __init__(self) -> None:
        self._view = Timeline()
        self._source: Timeline | None = None
        self._seen = 0  # how many of the source's messages
        self._made_for: object = None
        self._can_extend = False  # the source's last unit is in the view as it is, so a message may join it

    def of(self, source: Timeline, state: SessionState) -> Timeline:
        if not source.named:
            return source
        made_for = (state.meta.unpins, source.revisions)
        is_current = source is self._source and made_for == self._made_for
        new = source.messages[self._seen :]
        if not is_current or (new and not self._can_extend) or any(message.pin_name for message in new):
            self._source = None  # so that an error on the way leaves nothing half trusted
            self._view = _view_of(source, in_force(state.live, state.meta.unpins, state.head))
        else:
            for message in new:
                self._view.add(message)
        self._source, self._seen, self._made_for = source, len(source.messages), made_for
        self._can_extend = not any(message.pin_name for message in source.units[-1].messages)
        return self._view


def _view_of(source: Timeline, kept: frozenset[int]) -> Timeline:
    messages = list(without_retired(source.units, kept))
    top = list(takewhile(lambda message: message.role == "system", messages))
    later = messages[len(top) :]
    # A timeline is in the order of its seqs, so those that move up take the seq of their new place.
    top_seq = top[-1].seq if top else 0
    raised = [replace(message, seq=top_seq) for message in later if _is_prompt(message)]
    view = Timeline([*top, *raised, *(message for message in later if not _is_prompt(message))])

    # Each of these has changed what earlier contexts showed, so each starts an epoch.
    retired = [message for message in source.messages if message.pin_name and message.seq not in kept]
    view.revisions = source.revisions + 2 * len(retired) + len(raised)
    return view


def _is_prompt(message: Message) -> bool:
    return message.role == "system" and message.pin_name is not None
