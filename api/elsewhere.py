"""An engine can leave its slow work to another process on the same store, as the daemon's request processes do.

It then calls no model, and indexes only what a search or a context needs at once. The store's hints would lead the
other process to the work in the end. Telling it makes the work start at once.
"""

from typing import Protocol

from turnkeep.actors import messages as m
from turnkeep.core.clock import Clock
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.search.embedding_models import EmbeddingModel
from turnkeep.core.search.embeddings import Embedder, Meaning


class Elsewhere(Protocol):
    """The other process. The first three never wait, and none raises if that process is down."""

    def tell_archiver(self, key: SessionKey, message: m.Work | m.ArchivesChanged) -> None: ...
    def index_used(self, owner: UserKey, is_behind: bool) -> None: ...
    def take_up_indexes(self, owners: list[UserKey], may_make_index: bool) -> None: ...
    def meaning_of(self, query: str) -> Meaning | None: ...
    def is_embedder_down(self) -> bool: ...
    def last_error(self) -> str | None: ...


class EmbedderElsewhere(Embedder):
    """It uses only the model's name, so the model is never loaded here."""

    def __init__(self, model: EmbeddingModel, clock: Clock, elsewhere: Elsewhere) -> None:
        super().__init__(model, clock)
        self._elsewhere = elsewhere

    @property
    def is_down(self) -> bool:
        return self._elsewhere.is_embedder_down()

    def meaning_of(self, query: str) -> Meaning | None:
        return self._elsewhere.meaning_of(query)
