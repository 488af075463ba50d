"""One session's aligner, and what it remembers so that a list which only grows costs only its new messages.

It remembers three things, and checks each before every use:

    The last list      A private copy, compared with the new one by value, so a message changed in place is seen.
    The stored forms   Good while the session's incarnation stays, since until then messages are only added.
    The last matches   Good while the parts of both sides that they cover are.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from turnkeep.core.messages.drafts import drafts_of
from turnkeep.core.redaction.fingerprints import Recogniser
from turnkeep.core.sync.align import Match, extend
from turnkeep.core.sync.normal_form import Form, form_of
from turnkeep.core.values import own

_COMPARED_AT_ONCE = 512
_MAX_MATCHES = 4


class SentList:
    """The host's list, in normal form."""

    def __init__(self) -> None:
        self.forms: list[Form] = []
        self._format = ""
        self._recogniser: Recogniser | None = None
        self._copies: list[Any] = []

    def update(self, messages: Sequence[Any], format: str, recogniser: Recogniser) -> int:
        """Returns how many messages at its start are as they were. Raises InvalidArgument for a bad one."""
        same = self._unchanged(messages) if (format, recogniser) == (self._format, self._recogniser) else 0
        changed = messages[same:]
        drafts = drafts_of(changed, format, first_index=same)
        if recogniser.redactions:
            drafts = [recogniser.draft(draft) for draft in drafts]
        self.forms[same:] = [form_of(draft.role, draft.parts, draft.body) for draft in drafts]
        self._copies[same:] = map(_private_copy, changed)
        self._format = format
        self._recogniser = recogniser
        return same

    def _unchanged(self, messages: Sequence[Any]) -> int:
        """Whole slices are compared where they can be, which is many times quicker than a loop."""
        count = min(len(messages), len(self._copies))
        if count == len(self._copies) and self._is_continued_by(messages):
            return count
        for start in range(0, count, _COMPARED_AT_ONCE):
            stop = min(count, start + _COMPARED_AT_ONCE)
            if messages[start:stop] != self._copies[start:stop]:
                return next((at for at in range(start, stop) if messages[at] != self._copies[at]), start)
        return count

    def _is_continued_by(self, messages: Sequence[Any]) -> bool:
        """The usual case, as one comparison. It spares slicing the host's list, which would touch every message."""
        count = len(self._copies)
        try:
            self._copies += messages[count:]
            return self._copies == messages
        finally:
            del self._copies[count:]


def _private_copy(message: Any) -> Any:
    """One that equals the message for as long as nobody changes that."""
    plain = own(message)
    return plain if plain == message else deepcopy(message)


class StoredLine:
    """The session's messages after the seq `start` and through `end`, in normal form."""

    def __init__(self, incarnation: str = "", start: int = 0) -> None:
        self.incarnation = incarnation
        self.start = start
        self.end = start
        self.forms: list[Form] = []
        self.seqs: list[int] = []
        self.ids: list[str] = []
        self.places: dict[bytes, list[int]] = defaultdict(list)  # the positions of those that open with each mark

    def add(self, seq: int, id: str, form: Form) -> None:
        if form.marks:
            self.places[form.marks[0]].append(len(self.forms))
        self.forms.append(form)
        self.seqs.append(seq)
        self.ids.append(id)
        self.end = seq

    def cut(self, seq: int) -> None:
        """Forgets those after `seq`."""
        kept = self.position_after(seq)
        for form in self.forms[kept:]:
            if form.marks:
                self.places[form.marks[0]].pop()
        del self.forms[kept:], self.seqs[kept:], self.ids[kept:]
        self.end = min(self.end, seq)

    def position_after(self, seq: int) -> int:
        return bisect_right(self.seqs, seq)


class Aligner:
    """Lines lists up with one session. Its user keeps `line` current, and calls `forget_matches` if that shrinks."""

    def __init__(self) -> None:
        self.sent = SentList()
        self.line = StoredLine()
        self.branch_seqs: tuple[str, frozenset[int]] = ("", frozenset())  # where branches depart, in one incarnation
        self._matches: dict[tuple[int, int, bool], tuple[Match, list[str]]] = {}

    def take(self, messages: Sequence[Any], format: str, recogniser: Recogniser) -> None:
        same = self.sent.update(messages, format, recogniser)
        self._matches = {start: known for start, known in self._matches.items() if known[0].sent <= same}

    def forget_matches(self) -> None:
        self._matches = {}

    def match(self, sent: int, stored: int, *, keep_steps: bool) -> tuple[Match, list[str]]:
        """The match that begins at these positions, and the id of each message in it. Neither is the caller's own."""
        start = (sent, stored, keep_steps)
        match, ids = self._matches.pop(start, (Match(sent, stored), []))
        extend(match, self.sent.forms, self.line.forms, keep_steps=keep_steps)
        ids += [self.line.ids[position] for position in match.holders[len(ids) :]]
        self._matches[start] = (match, ids)
        if len(self._matches) > _MAX_MATCHES:
            del self._matches[next(iter(self._matches))]
        return match, ids
