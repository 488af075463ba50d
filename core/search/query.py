"""What a query asks for: its terms, and how much each of them says."""

from collections.abc import Iterator
from typing import NamedTuple

from turnkeep.core.search import dates
from turnkeep.core.search.terms import pairs, split, stem, words_in
from turnkeep.core.search.vocabulary import COURTESIES, EVERYDAY, FILLER_CHARACTERS, FILLERS
from turnkeep.core.summary.masking import MASK, mask
from turnkeep.core.text_cache import remembered
from turnkeep.core.values import clean

_MAX_TERMS = 2000
_EVERYDAY = frozenset(map(stem, EVERYDAY))
_EVERYDAY_WEIGHT = 0.4


class Term(NamedTuple):
    text: str
    weight: float
    missed: float  # how much it counts against a match when no passage has it


class Query(NamedTuple):
    terms: list[Term]  # in the order of the text
    is_vague: bool  # it has nothing but fillers


@remembered(100_000)  # a session asks whether a query needs anything, and the recaller then parses it again
def parse(text: str) -> Query:
    """Fillers count only in a query that has nothing else."""
    text = mask(clean(text)).replace(MASK, " ")
    words = list(dict.fromkeys(words_in(text)))
    telling = _terms(words, FILLERS, FILLER_CHARACTERS)
    found = telling or _terms(words, frozenset(), frozenset())
    if len(found) > _MAX_TERMS:  # a long prompt says what it wants at one end or the other
        del found[_MAX_TERMS // 2 : -_MAX_TERMS // 2]
    days = [Term(term, weight, 0) for term, weight in dict(dates.asked(text)).items()]
    return Query(found + days, is_vague=not (telling or days))


def needs_nothing(text: str) -> bool:
    """Whether it only assents, thanks, greets or says to go on."""
    words = (word.lower() for word, _ in words_in(text))
    return all(word in COURTESIES or word in FILLERS for word in words) or parse(text).is_vague


def _terms(words: list[tuple[str, bool]], fillers: frozenset[str], characters: frozenset[str]) -> list[Term]:
    terms: dict[str, Term] = {}
    for word, unspaced in words:
        for term in _of_run(word, characters) if unspaced else _of_word(word, fillers):
            terms[term.text] = max(term, terms.get(term.text, term))
    return list(terms.values())


def _of_word(word: str, fillers: frozenset[str]) -> Iterator[Term]:
    parts, wholes = split(word)
    parts = [part for part in parts if part.lower() not in fillers or (len(part) > 1 and part.isupper())]
    weight = 1 / max(1, len(parts)) ** 0.5 if wholes else 1
    for term in map(stem, parts):
        share = weight * (_EVERYDAY_WEIGHT if term in _EVERYDAY else 1)
        yield Term(term, share, share)
    yield from (Term(stem(whole), 1, 0.5) for whole in wholes)


def _of_run(run: str, fillers: frozenset[str]) -> Iterator[Term]:
    """Half of a sentence's pairs straddle two words, so it means little that one is missing."""
    is_sentence = len(run) > 4 or (len(run) > 2 and not fillers.isdisjoint(run))
    for pair in pairs(run):
        if fillers.isdisjoint(pair):
            yield Term(pair, 0.8, 0.25 if is_sentence else 0.8)
        elif not fillers.issuperset(pair):
            yield Term(pair, 0.2, 0) if is_sentence else Term(pair, 0.8, 0.8)
    if is_sentence or len(run) == 1:
        weight, missed = (0.3, 0.2) if is_sentence else (1, 1)
        yield from (Term(character, weight, missed) for character in run if character not in fillers)
