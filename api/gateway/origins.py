"""Following a redacted history into another session than the one that it was redacted in, which is its *origin*.

A client still has the text, and sends its history in ways that `matching` takes for another conversation:

- It forks the conversation, by sending the history under a new name. Then the origin is forked too, masks and all.
- It compacts a conversation that has no name, and keeps some messages. The new session's label names the origin.
- It starts such a conversation again. The origin is then among the sessions that open alike.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from msgspec.structs import replace

from turnkeep.core.errors import AlreadyExists, InvalidArgument
from turnkeep.core.keys import UserKey
from turnkeep.core.store.interface import Store
from turnkeep.core.store.records import Redaction
from turnkeep.gateway.matching import Match, Matcher, opening_of
from turnkeep.gateway.names import Name
from turnkeep.gateway.prompt import Prompt

# How many of the newest sessions an origin is looked for in: by a search that any request may need, and by a rare one.
_FEW = 8
_MANY = 64


class Origins:
    """Finds a request's session as its Matcher does, and the redactions that it needs. Threads may share it."""

    def __init__(self, store: Store, matcher: Matcher) -> None:
        self._store = store
        self._matcher = matcher

    def named(self, owner: UserKey, name: Name, prompt: Prompt) -> Match:
        """How the request stands to the session that it names. A new one is forked from its origin, if it has one."""
        match = self._matcher.look(owner, name.session_id, prompt)
        origin = None if match.meta else self._redacted_origin(owner, prompt)
        if origin is None:
            return match
        with suppress(AlreadyExists):  # another request has just made it
            origin.session.fork(name.session_id, up_to_message_id=origin.compared.message_ids[-1])
        return self._matcher.look(owner, name.session_id, prompt)

    def redactions_for(self, owner: UserKey, name: Name | None, prompt: Prompt | None) -> list[Redaction]:
        """Those of the session that a request would go to. It stores nothing."""
        meta = self._store.reader(owner.session(name.session_id)).meta() if name else None
        if meta:
            return list(meta.redactions)
        if prompt is None:
            return []
        with suppress(InvalidArgument):
            if name:
                origin = self._redacted_origin(owner, prompt)
                return list(origin.redactions) if origin else []
            match = self.unnamed(owner, prompt)
            return [*match.redactions, *self.inherited_redactions(owner, match)]
        with suppress(InvalidArgument):  # it has a message that cannot be read, so only its opening can tell
            return self._redactions_of_alike(owner, opening_of(prompt), _MANY)
        return []

    def inherited_redactions(self, owner: UserKey, match: Match) -> list[Redaction]:
        """Those that an unnamed request needs from other sessions than its own.

        They are those of the session that its label names. If it has gone to none of the sessions that open as it does,
        they are the newest of those too. It may be a new start of one, as when the first reply is regenerated.
        """
        found = self._redactions_of(owner, match.label.masks_from) if match.label.masks_from else []
        opening = opening_of(match.prompt)
        if match.redactions or (match.session.id.startswith(opening) and not match.has_alike):
            return found
        return found + self._redactions_of_alike(owner, opening, _FEW)

    def unnamed(self, owner: UserKey, prompt: Prompt) -> Match:
        """The session that the request continues, or a new one. Its label names its origin, if it has one."""
        match = self._matcher.unnamed(owner, prompt)
        if not match.brings_other_history or match.redactions or match.label.masks_from:
            return match
        origin = next(self._redacted_in(owner, match.prompt, _FEW), "")
        return match._replace(label=replace(match.label, masks_from=origin))

    def _redactions_of_alike(self, owner: UserKey, opening: str, most: int) -> list[Redaction]:
        return [one for id in self._matcher.alike(owner, opening, most) for one in self._redactions_of(owner, id)]

    def _redactions_of(self, owner: UserKey, id: str) -> list[Redaction]:
        meta = self._store.reader(owner.session(id)).meta()
        return list(meta.redactions) if meta else []

    def _redacted_in(self, owner: UserKey, prompt: Prompt, most: int) -> Iterator[str]:
        """Of the `most` latest sessions, those whose redactions cover some of the history that the request brings."""
        if prompt.first_reply is None:
            return
        for listed in list(islice(self._store.recent(owner), most)):
            redactions = self._redactions_of(owner, listed.id)
            if redactions and prompt.masked(redactions).messages != prompt.messages:
                yield listed.id

    def _redacted_origin(self, owner: UserKey, prompt: Prompt) -> Match | None:
        """The session whose history the request brings along, if the request holds a text that was redacted there."""
        matches = (self._matcher.look(owner, id, prompt) for id in self._redacted_in(owner, prompt, _MANY))
        return next((match for match in matches if match.compared.matched > (prompt.first_reply or 0)), None)
