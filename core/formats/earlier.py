"""What rendering a unit needs to know about all that stands before it in a context.

The prefix
----------
A provider takes signed reasoning back only after the very tools and messages that it was made after. So a reply is
stored with the *prefix* of the context that it answers, and its reasoning is sent only where the prefix is that again.

A prefix is a hash of the tools and of every *departure* from the stored conversation so far: a message left out or
shortened, reasoning dropped, words of turnkeep's own. A message shown as it is stored leaves the prefix as it was. So
it seldom changes, and does not depend on the budget: a cut that moves costs only the reasoning after the first change.

A reply that answers no known context has no prefix. It is taken to follow the stored conversation, so its reasoning is
sent only before the first departure.
"""

import hashlib
from typing import Any

from turnkeep.core.messages.parts import Call
from turnkeep.core.values import encode

ELSEWHERE = "elsewhere"  # the prefix of a reply that was made after something that the session does not hold


class Earlier:
    """The start of a context, as far as it has been rendered. `origin` names the session's state and the tools."""

    def __init__(self, origin: str = "", pristine: bool = True) -> None:
        self.prefix = origin
        self.pristine = pristine  # there has been no departure
        self.last_seq = 0
        self.has_gap = False  # a message has been left out
        self.ids: set[str] = set()  # of calls and items, which a provider refuses to see twice
        self.running: dict[str, Call] = {}  # calls that may get a result in a later unit, as sent, by their own id

    def copy(self) -> "Earlier":
        """One to which a last unit can be added without changing this one. Rendering leaves `ids` alone."""
        twin = Earlier.__new__(Earlier)
        twin.__dict__.update(self.__dict__, running=self.running.copy())
        return twin

    def depart(self, *how: Any) -> None:
        """Notes that the context differs here from the stored conversation."""
        self.prefix = hashlib.blake2b(encode([self.prefix, how]), digest_size=8).hexdigest()
        self.pristine = False

    def reach(self, seq: int) -> None:
        """Notes that the message with this seq comes next."""
        if seq != self.last_seq + 1:
            self.has_gap = True
            self.depart("resumes at", seq)
        self.last_seq = seq

    def is_as_in(self, prefix: str | None) -> bool:
        """Whether a reply with this prefix was made after just what has been rendered."""
        if prefix is None:
            return self.pristine
        return prefix == self.prefix
