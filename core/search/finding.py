"""The best passages for a query, by their words and by their meaning. Both search and recall start here.

The two kinds of score cannot be added up in a way that holds from one history to the next. So places are reserved for
the passages that are closest in meaning, and those that match by words take the rest.
"""

from collections.abc import Sequence
from typing import NamedTuple

from turnkeep.core.search import query, ranking
from turnkeep.core.search.embeddings import Embedder, Meaning
from turnkeep.core.search.index import MAX_PIECES, Index, Source, unpack
from turnkeep.core.search.passages import ASKS, REPLY
from turnkeep.core.search.ranking import Ranked, Scope
from turnkeep.core.summary.masking import mask
from turnkeep.core.values import clean

_RESERVED = 0.8  # of the places, but never those of the sure matches by words
_SURE = 0.45
_MOST_SURE = 0.7  # of the places
_LEAST_COSINE = 0.1
_RERANKED = 30  # beyond twice the hits asked for
_QUESTION = 0.6  # what its cosine counts for
_REPLY = 0.75
_FOLLOWED_MEMORIES = 3
_SAME_SUBJECT = 0.3  # the score of one memory, with another as the query
_RIVAL = 0.5  # of an older memory's score: a newer one that has this much answers the same question


class Sought(NamedTuple):
    """A query, ready to be looked for."""

    words: query.Query
    meaning: Meaning | None = None

    @classmethod
    def of(cls, text: str, embedder: Embedder | None) -> "Sought":
        """It may call a model, so the index should not be open."""
        words = query.parse(text)
        if embedder is None or words.is_vague:
            return cls(words)
        return cls(words, embedder.meaning_of(text))


class Found(NamedTuple):
    score: float
    id: int
    weights: dict[str, float]  # of the query's terms
    source: Source
    text: str


def find(index: Index, sought: Sought, scopes: Sequence[Scope], limit: int) -> list[Found]:
    """Best first, and one passage for each message."""
    ranked = _best([one for scope in scopes for one in ranking.rank(index, sought.words, scope, limit)])[:limit]
    if sought.meaning:
        similar = [one for scope in scopes for one in sought.meaning.similar(index, scope, 2 * limit + _RERANKED)]
        ranked = _with_similar(ranked, _as_answers(index, similar), limit)
    found = _read(index, ranked)
    for scope in scopes:
        if unpack(scope.span.first)[0]:
            found = _with_newer_memories(index, scope, found)
    return found[:limit]


def repeats(text: str, asked: str) -> bool:
    """Whether a passage says just what the query does."""
    return len(asked) <= 2 * len(text) and text.split() == mask(clean(asked)).split()


def _best(ranked: list[Ranked]) -> list[Ranked]:
    return sorted(ranked, key=lambda one: -one.score)


def _read(index: Index, ranked: list[Ranked]) -> list[Found]:
    texts = index.texts(one.id for one in ranked)
    return [Found(*one, *texts[one.id]) for one in ranked if one.id in texts]


def _as_answers(index: Index, similar: list[tuple[float, int]]) -> list[tuple[float, int]]:
    """To a model, a question is most like another question, or like a reply that goes over the whole subject."""
    terms = index.terms(id for _, id in similar)
    answers = []
    for cosine, id in similar:
        marks = terms.get(id, "").split()
        share = 1.0
        if ASKS in marks:
            share *= _QUESTION
        if REPLY in marks:
            share *= _REPLY
        answers.append((share * cosine, id))
    return answers


def _with_similar(by_words: list[Ranked], similar: list[tuple[float, int]], limit: int) -> list[Ranked]:
    weights = by_words[0].weights if by_words else {}
    by_meaning = _best([Ranked(min(cosine, 1), id, weights) for cosine, id in similar if cosine >= _LEAST_COSINE])
    sure = min(sum(one.score >= _SURE for one in by_words), int(limit * _MOST_SURE))
    first = max(1, sure, round(limit * (1 - _RESERVED)))
    chosen: dict[int, Ranked] = {}
    for one in (*by_words[:first], *by_meaning, *by_words[first:]):
        whole = one.id if unpack(one.id)[0] else one.id // MAX_PIECES
        if whole in chosen:
            chosen[whole] = chosen[whole]._replace(score=max(one.score, chosen[whole].score))
        elif len(chosen) < limit:
            chosen[whole] = one
    return _best(list(chosen.values()))


def _with_newer_memories(index: Index, scope: Scope, found: list[Found]) -> list[Found]:
    """A memory never comes without a newer one on its subject, which may contradict it.

    Where both answer the query, the newer takes the first place. Otherwise it follows the older.
    """
    found = found.copy()
    for older in [one for one in found if one.source.memory_type][:_FOLLOWED_MEMORIES]:
        alike = _read(index, ranking.rank(index, query.parse(older.text), scope, 2 * _FOLLOWED_MEMORIES))
        for newer in sorted(alike, key=_age):
            if newer.score < _SAME_SUBJECT or _age(newer) <= _age(older):
                continue
            places = {one.id: place for place, one in enumerate(found)}
            place = places[older.id]
            if newer.id not in places:
                found.insert(place + 1, newer._replace(score=found[place].score))
            elif places[newer.id] > place:
                own = found.pop(places[newer.id])
                is_rival = own.score >= _RIVAL * older.score
                found.insert(place if is_rival else place + 1, own._replace(score=found[place].score))
    return found


def _age(memory: Found) -> tuple[str, float]:
    """Greater for a newer one."""
    return memory.source.created_at, memory.source.at
