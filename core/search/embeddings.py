"""Search by meaning. Passages are embedded in the background, and a query when it is asked.

Comparing a query with every vector would be too slow, so each also has a *sketch*: the signs of its first numbers, one
bit each. The store finds the passages whose sketches are closest, and only their vectors are compared.

Words are always searched too. So a model that fails costs only what it would have added, and is left alone for a while.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from turnkeep.core.clock import Clock
from turnkeep.core.search.embedding_models import EmbeddingModel
from turnkeep.core.search.index import Embedded, Index, SearchIndex, unpack
from turnkeep.core.search.ranking import Scope
from turnkeep.core.summary.masking import mask
from turnkeep.core.values import clean

_logger = logging.getLogger("turnkeep")

_BATCH = 32
_MAX_PIECES = 8  # of one message: the rest of a long output is found by its words
_MAX_CHARS = 2000
_SKETCH_BITS = 512
_COMPARED = 300  # vectors, beyond the hits asked for
_REST_SECONDS = 30  # after a failure
_REFUSALS = (400, 413, 422)


class Meaning(NamedTuple):
    """A text as a model sees it."""

    model: str
    sketch: bytes
    vector: bytes  # one signed byte for each number

    def similar(self, index: Index, scope: Scope, limit: int) -> list[tuple[float, int]]:
        """The cosine and the id of the closest passages, best first."""
        import numpy

        near = index.nearest(self.model, self.sketch, scope.span, scope.widest_left_out, limit + _COMPARED)
        ids = [id for id in near if scope.has(id)]
        if not ids:
            return []
        own = numpy.frombuffer(self.vector, numpy.int8).astype(numpy.float32)
        others = numpy.frombuffer(b"".join(map(near.__getitem__, ids)), numpy.int8).reshape(len(ids), -1)
        lengths = numpy.linalg.norm(others, axis=1) * numpy.linalg.norm(own)
        cosines = (others * own).sum(axis=1) / numpy.maximum(lengths, 1)
        return sorted(zip(cosines.tolist(), ids, strict=True), reverse=True)[:limit]


class Embedder:
    """One model, for all users. Threads may share it."""

    def __init__(self, model: EmbeddingModel, clock: Clock) -> None:
        self._model = model
        self._clock = clock
        self._rests_until = 0.0

    @property
    def is_down(self) -> bool:
        return self._clock.monotonic() < self._rests_until

    def meaning_of(self, query: str) -> Meaning | None:
        """None while the model is down."""
        if len(query) > _MAX_CHARS:  # a long prompt says what it wants at one end or the other
            query = mask(query)
            query = f"{query[: _MAX_CHARS // 4]} {query[-_MAX_CHARS // 4 :]}"
        meanings = self._meanings([mask(clean(query))], is_query=True)
        return meanings[0] if meanings else None

    def is_behind(self, index: Index) -> bool:
        """Whether there are passages that it could embed now."""
        return not self.is_down and bool(index.unembedded(self._model.name, 1))

    def embed_some(self, search_index: SearchIndex) -> bool:
        """Returns whether it got on. The index is not held while the model works."""
        if self.is_down:
            return False
        with search_index.open() as index:
            waiting = index.unembedded(self._model.name, _BATCH)
        if not waiting:
            return False
        texts = list(dict.fromkeys(text for id, text in waiting.items() if _is_worth_embedding(id, text)))
        meanings = self._meanings(texts, is_query=False) if texts else []
        if meanings is None:
            return False
        by_text = dict(zip(texts, meanings, strict=True))
        embedded = []
        for id, text in waiting.items():
            _, sketch, vector = by_text.get(text) or ("", b"", b"")
            embedded.append(Embedded(id, text, sketch, vector))
        with search_index.open() as index:
            index.embed(self._model.name, embedded)
        return True

    def _meanings(self, texts: Sequence[str], *, is_query: bool) -> list[Meaning | None] | None:
        """None if the model is down. A text that it refuses, while it takes others, has None in its place."""
        if self.is_down:
            return None
        try:
            vectors = self._model.embed([text[:_MAX_CHARS] for text in texts], is_query=is_query)
            return [_meaning(self._model.name, vector) for vector, _ in zip(vectors, texts, strict=True)]
        except Exception as error:
            status = getattr(error, "status_code", None)
            if status not in _REFUSALS or texts == ["test"]:
                self._rests_until = self._clock.monotonic() + _REST_SECONDS
                # The error's own words can hold the key or the text.
                _logger.warning("the embedding model failed (%s); searching by words alone", type(error).__name__)
                return None
        if len(texts) == 1:
            return [None] if self._meanings(["test"], is_query=is_query) else None
        each = [self._meanings([text], is_query=is_query) for text in texts]
        return [one[0] for one in each if one] if all(each) else None


def _is_worth_embedding(id: int, text: str) -> bool:
    is_memory, _, _, piece = unpack(id)
    return bool(text.strip()) and (is_memory or piece < _MAX_PIECES)


def _meaning(model: str, numbers: list[float]) -> Meaning:
    import numpy

    vector = numpy.array(numbers, numpy.float32)
    signs = numpy.packbits(vector[:_SKETCH_BITS] > 0).tobytes()
    scaled = vector * (127 / (numpy.abs(vector).max() or 1))
    return Meaning(model, signs + bytes(-len(signs) % 8), scaled.round().astype(numpy.int8).tobytes())
