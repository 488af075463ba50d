"""Ranks passages. FTS5 picks a few by BM25 on the rarer terms, and these are then scored in their conversation.

A reply often leaves out the words of what it answers, so a message gets part of the credit for its neighbours' terms.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from turnkeep.core.search.index import MAX_PIECES, Index, Span, unpack
from turnkeep.core.search.passages import ASKS, REPLY, SPEAKER
from turnkeep.core.search.query import Query, Term

_MAX_TERMS = 24
_RARE = 200  # when choosing among a long query's terms, counting stops here
_RANKED_PASSAGES = 3000  # bounds the work of a query, whatever the size of the history
_CANDIDATES = 20  # beyond the hits asked for
_MAX_LEFT_OUT = 50
_UNSEEN_PASSAGES = 30  # a short history says little about which words are rare

_NEIGHBOURS = {-1: 0.3, -2: 0.25, 1: 0.2, 2: 0.15}  # what a term counts for, this many messages away
_ANSWER = 0.5  # in place of that, if it is in a question just before
_QUESTION = 0.85  # a question seldom holds the answer
_SPEAKER = 1.4  # the query names the message's author
_MEMORY = 1.25  # a memory comes before the message that it was drawn from
_VAGUE = 0.3  # the best score for a query like "thanks, that is all"
_DEMAND = 0.7  # how the evidence needed grows with the length of the query
_MAX_DEMAND = 8
_PHRASE = 0.25  # two terms stand together as in the query
_SATURATION = 0.8  # BM25's k1
_LENGTH = 0.1  # far gentler than BM25's, so that one identifier in a page of output is still a good match
_REPLY_LENGTH = 0.75  # BM25's own, for the assistant's prose: a long reply touches on many things
_USUAL_TERMS = 30


class Scope(NamedTuple):
    """Where to look: among messages or among memories, of one session or of all."""

    span: Span
    passages: int  # how many the span has
    left_out: tuple[Span, ...] = ()  # in order, and apart

    def has(self, id: int) -> bool:
        before = bisect_right(self.left_out, id, key=lambda span: span.first)
        return not before or self.left_out[before - 1].last < id

    def without(self, spans: Iterable[Span]) -> "Scope":
        joined: list[Span] = []
        for span in sorted([*self.left_out, *spans]):
            if joined and span.first <= joined[-1].last + 1:
                joined[-1] = Span(joined[-1].first, max(joined[-1].last, span.last))
            elif span.first <= span.last:
                joined.append(span)
        return self._replace(left_out=tuple(joined))

    @property
    def widest_left_out(self) -> list[Span]:
        """As many as a store is asked to leave out. `has` is the last word."""
        return sorted(self.left_out, key=lambda span: span.first - span.last)[:_MAX_LEFT_OUT]


class Ranked(NamedTuple):
    score: float
    id: int
    weights: dict[str, float]


class _Reading(NamedTuple):
    """What one passage has of the query."""

    counts: dict[str, float]
    terms: str
    length: int


def rank(index: Index, query: Query, scope: Scope, limit: int) -> list[Ranked]:
    """Best first, and one passage for each message."""
    counts = _counts(index, query.terms, scope.span)
    if not counts:
        return []
    weights = {
        term.text: term.weight * _rarity(counts[term.text], scope) for term in query.terms if term.text in counts
    }
    missed = sum(term.missed for term in query.terms if term.text not in counts)
    asked = missed + sum(weight for term, weight in weights.items() if term[0] != "_") or 1
    candidates = _candidates(index, counts, scope, _CANDIDATES + limit)
    is_memory = unpack(scope.span.first)[0]
    neighbours = {} if is_memory else _NEIGHBOURS
    near = {beside(id, step) for id in candidates for step in neighbours}.union(candidates)
    readings = {id: _read(terms, weights) for id, terms in index.terms(filter(scope.has, near)).items()}
    best: dict[int, tuple[float, int]] = {}
    for id, reading in readings.items():
        if reading.counts:
            around = {}
            for step in neighbours:
                other = readings.get(beside(id, step))
                if other:
                    around[step] = other
            scored = (_evidence(reading, around, weights), id)
            whole = id if is_memory else beside(id, 0)
            best[whole] = max(scored, best.get(whole, scored))
    enough = min(asked, asked**_DEMAND, _MAX_DEMAND)  # no message has all of a long prompt's words
    enough /= _MEMORY if is_memory else 1
    ranked = sorted(best.values(), reverse=True)[:limit]
    ceiling = _VAGUE if query.is_vague else 1
    return [Ranked(ceiling * (1 - math.exp(-evidence / enough)), id, weights) for evidence, id in ranked]


def _counts(index: Index, query: list[Term], span: Span) -> dict[str, int]:
    """How many passages have each term, for the most telling of those that any has."""
    texts = [term.text for term in query]
    if len(query) <= _MAX_TERMS:
        return {text: count for text, count in zip(texts, index.counts(texts, span), strict=True) if count}
    counts = {term: count for term, count in zip(query, index.counts(texts, span, _RARE), strict=True) if count}
    chosen = sorted(counts, key=lambda term: -term.weight * math.log(4 * _RARE / counts[term]))[:_MAX_TERMS]
    return {term.text: counts[term] if counts[term] < _RARE else index.count(term.text, span) for term in chosen}


def _rarity(count: int, scope: Scope) -> float:
    """Inverse document frequency, as a share of that of a term which occurs once."""
    total = max(count, scope.passages) + _UNSEEN_PASSAGES
    return math.log((total + 1) / (count + 0.5)) / math.log((total + 1) / 1.5)


def _candidates(index: Index, counts: dict[str, int], scope: Scope, limit: int) -> list[int]:
    terms = sorted(counts, key=counts.__getitem__)
    rare, total = 0, 0
    while rare < len(terms) and total + counts[terms[rare]] <= _RANKED_PASSAGES:
        total += counts[terms[rare]]
        rare += 1
    if rare == len(terms):
        return index.best([terms], scope.span, scope.widest_left_out, _RANKED_PASSAGES, limit)
    common = terms[rare : rare + 3]
    rarest = terms[: max(1, rare)]
    found = index.best([rarest, rarest + common], scope.span, scope.widest_left_out, _RANKED_PASSAGES, limit)
    if len(common) > 1 or (rare and len(found) < limit):
        groups = [common[:1], common[1:]] if len(common) > 1 else [common]
        found += index.best(groups, scope.span, scope.widest_left_out, _RANKED_PASSAGES // 4, limit // 2)
    return found


def beside(id: int, step: int) -> int:
    """The first passage of the message that is `step` further on."""
    return (id // MAX_PIECES + step) * MAX_PIECES


def _read(terms: str, weights: dict[str, float]) -> _Reading:
    words = terms.split(" ")
    counts: dict[str, float] = {}
    for term in filter(weights.__contains__, words):
        counts[term] = counts.get(term, 0) + 1
    return _Reading(counts, f" {terms} ", len(words) + 1)


def _evidence(reading: _Reading, around: dict[int, _Reading], weights: dict[str, float]) -> float:
    counts, terms, length = reading
    dilution = 1 + _LENGTH * math.log(1 + length / _USUAL_TERMS)
    if REPLY in terms:
        dilution += _REPLY_LENGTH * max(0, length / _USUAL_TERMS - 1)
    heard = dict(counts)
    for step, other in around.items():
        share = _ANSWER if step == -1 and ASKS in other.terms else _NEIGHBOURS[step]
        for term in other.counts:
            if term[0] != "_":
                heard[term] = heard.get(term, 0) + share
    evidence = sum(
        weights[term] * (1 if term[0] == "_" else count * (1 + _SATURATION) / (count + _SATURATION * dilution))
        for term, count in heard.items()
    )
    for first, second in pairwise(weights):
        if first in counts and second in counts and first[0] != "_" and f" {first} {second} " in terms:
            evidence += _PHRASE * min(weights[first], weights[second])
    if SPEAKER in terms and any(f" {SPEAKER}{term} " in terms for term in weights):
        evidence *= _SPEAKER
    return evidence * (_QUESTION if ASKS in terms else 1)
