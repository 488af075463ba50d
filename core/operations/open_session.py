"""What an operation on a session is given."""

from collections.abc import Sequence
from typing import Protocol

from turnkeep.core.archive.states import Event
from turnkeep.core.context.reader import ContextReader
from turnkeep.core.keys import SessionKey
from turnkeep.core.redaction.fingerprints import Recogniser
from turnkeep.core.store.interface import SessionStore
from turnkeep.core.sync.aligner import Aligner


class Effects(Protocol):
    """What an operation can have done outside its own session's store. The SessionActor provides it."""

    def change_archives(self, known: int, events: Sequence[Event]) -> None:
        """Sends one message to the ArchiveActor, and returns once its events are durable. `known` archives exist."""

    def chunk_tokens(self) -> int:
        """The most that one archive should hold, so that the summariser can take it."""

    def committed(self, archive_ids: Sequence[str]) -> None:
        """Tells the host."""

    def messages_removed(self, *, all_of_them: bool) -> None:
        """Has what was derived from them, outside the session, removed too. `all_of_them`: the session is gone."""

    def look_at(self, key: SessionKey) -> None:
        """Has recovery see soon what that session needs."""

    def recover_from(self, error: Exception) -> None:
        """For a failure that the caller is not to hear of. The operation must not use the store after it."""


class OpenSession:
    """One session, as its actor holds it."""

    def __init__(self, store: SessionStore, effects: Effects) -> None:
        self.store = store
        self.state = store.state
        self.key = store.state.key
        self.clock = store.clock
        self.effects = effects
        self.contexts = ContextReader(store)
        self.aligner = Aligner()
        self._recogniser = Recogniser()
        self.is_new = False  # the request in hand has made it
        self.warned_of_size = False  # that what must stay live is over the auto commit threshold

    def recogniser(self) -> Recogniser:
        """Masks what has been redacted, by any process, in what a host sends."""
        if self._recogniser.redactions != self.state.meta.redactions:
            self._recogniser = Recogniser(self.state.meta.redactions)
        return self._recogniser

    def forget_texts(self) -> None:
        """Drops all that is remembered here of the messages."""
        self.contexts = ContextReader(self.store)
        self.aligner = Aligner()
