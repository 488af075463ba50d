"""The later messages that may take back one that is about to be recalled.

An old fact without its correction is worse than no fact. A correction seldom repeats the words that the query has, so
the search for the fact does not find it. Code cannot know what corrects what, so it takes whatever *may*:

    A later message that                                 As
    follows at once, and sounds like a correction        "No, the red one."
    sounds like one, and shares a rare word              "I moved it from the blue pot to the shed."
    shares a rare word, and half of all their words      "The launch is on Monday", after "The launch is on Friday"

The assistant apologises for many things, so its message needs a word in common even where it follows at once. Tools'
outputs play no part. The work is bounded: only the best few matches have their rare words looked up.
"""

import re
from collections.abc import Sequence

from turnkeep.core.search import ranking
from turnkeep.core.search.finding import Found
from turnkeep.core.search.index import MAX_PIECES, Index, Source, unpack
from turnkeep.core.search.passages import OUTPUT
from turnkeep.core.search.terms import stem, terms_of
from turnkeep.core.search.vocabulary import EVERYDAY, FILLERS
from turnkeep.core.summary.cues import REVERSING
from turnkeep.core.summary.quotes import is_question

_FOLLOWING_MESSAGES = 4
_OPENING_CHARS = 120  # of a message, in which it must sound like a correction,
_SHORT_CHARS = 600  # unless it is the user's, and no longer than this
_LOOKED_UP = 5  # matches,
_LOOKED_UP_SHARE = 0.6  # if they have this much of the best one's score
_MOST_TERMS = 16  # of each
_RARE_HOLDERS = 6  # the most passages that a rare word is in
_RESTATED_SHARE = 0.5
_MOST_FAR = 2  # corrections of one message that do not follow it at once: the newest
_PLAIN_TERMS = frozenset(map(stem, (*FILLERS, *EVERYDAY)))

# REVERSING has the many words with which a user lifts a rule. These, which anybody may use, put a fact right.
_PUTTING_RIGHT = re.compile(
    r"^\W*(?:no|nope|wait|oops|non|nein|não|нет)[,.]|(?:^|[.!?:,] )actually\b|\b(?:(?:was|is|that['’]s|got \w+) wrong"
    r"|my mistake|mistaken|incorrect|correction|misspoke|i meant|my bad|typo|no longer|(?:is|are) now|update:"
    r"|(?:moved|changed|renamed|switched)(?: \w+){0,6} to\b|postponed|rescheduled|cancell?ed"
    r"|equivoqué|enganei|trompée?|falsch|verschoben|ошиб\w+|перенес\w+)(?!\w)"
    r"|不对|错了|更正|改成|改为|間違|訂正|変更|아니라|잘못"
)
_REMINDING = re.compile(r"(?:n['’]?t|not|never) (?:ever )?forget")


def corrections_of(index: Index, scope: ranking.Scope, found: Sequence[Found]) -> dict[int, list[Found]]:
    """For the id of each message in `found`, which has the best first, what may correct it, the newest first."""
    facts = [one for one in found if _is_speech(one.source)]
    best = [one for one in facts[:_LOOKED_UP] if one.score >= _LOOKED_UP_SHARE * found[0].score]
    far = _on_the_same_subject(index, scope, best)
    # A correction may have been put right in its turn.
    near = _following(index, scope, [*facts, *(later for ones in far.values() for later in ones)])
    corrections: dict[int, list[Found]] = {}
    for fact in sorted(facts, key=_age, reverse=True):
        later = {one.id: one for one in far.get(fact.id, ())}
        later |= {one.id: one for id in (fact.id, *later) for one in near[id]}
        later |= {one.id: one for id in later for one in corrections.get(id, ())}  # of those that match the query too
        corrections[fact.id] = sorted(later.values(), key=_age, reverse=True)
    return corrections


def _following(index: Index, scope: ranking.Scope, facts: Sequence[Found]) -> dict[int, list[Found]]:
    steps = range(1, _FOLLOWING_MESSAGES + 1)
    following = {fact.id: [ranking.beside(fact.id, step) for step in steps] for fact in facts}
    texts = index.texts({id for ids in following.values() for id in ids if scope.has(id)})
    corrections: dict[int, list[Found]] = {}
    for fact in facts:
        corrections[fact.id] = []
        for id in filter(texts.__contains__, following[fact.id]):
            source, text = texts[id]
            if not _is_speech(source) or not _sounds_like_a_correction(fact, source, text):
                continue
            if source.role != "assistant" or not set(_terms(fact.text)).isdisjoint(_terms(text[:_OPENING_CHARS])):
                corrections[fact.id].append(Found(fact.score, id, {}, source, text))
    return corrections


def _on_the_same_subject(index: Index, scope: ranking.Scope, facts: Sequence[Found]) -> dict[int, list[Found]]:
    subjects = {fact.id: _subject(fact) for fact in facts}
    # Two messages often have one number by chance.
    terms = list(dict.fromkeys(term for subject in subjects.values() for term in subject if not term.isdigit()))
    if not terms:
        return {}
    counts = index.counts(terms, scope.span, _RARE_HOLDERS + 1)
    rare = {term: count for term, count in zip(terms, counts, strict=True) if 1 < count <= _RARE_HOLDERS}
    if not rare:
        return {}
    most = sum(rare.values())
    ids = index.best([rare], scope.span, scope.widest_left_out, most, most)
    held = {id: set(words.split()) for id, words in index.terms(filter(scope.has, ids)).items()}
    texts = index.texts(held)

    corrections: dict[int, list[Found]] = {}
    for fact in facts:
        subject = subjects[fact.id]
        tied = []
        for id, (source, text) in texts.items():
            shared = held[id].intersection(subject)
            if shared.isdisjoint(rare) or id // MAX_PIECES == fact.id // MAX_PIECES or not _is_speech(source):
                continue
            other = Found(fact.score, id, dict.fromkeys(shared, 1.0), source, text)
            if _is_later(other, fact) and (_restates(other, fact) or _sounds_like_a_correction(fact, source, text)):
                tied.append(other)
        corrections[fact.id] = sorted(tied, key=_age)[-_MOST_FAR:]
    return corrections


def _restates(later: Found, fact: Found) -> bool:
    old, new = set(_terms(fact.text)), set(_terms(later.text))
    shared = old & new
    if is_question(later.text) or (len(shared) < 2 and shared.isdisjoint(fact.weights)):  # one word may be chance
        return False
    return len(shared) >= _RESTATED_SHARE * max(len(old), len(new))


def _subject(fact: Found) -> list[str]:
    """Its telling terms. Of a long one, those around the first that the query has."""
    terms = _terms(fact.text)
    match = next((at for at, term in enumerate(terms) if term in fact.weights), 0)
    start = max(0, min(match - _MOST_TERMS // 4, len(terms) - _MOST_TERMS))
    return terms[start : start + _MOST_TERMS]


def _terms(text: str) -> list[str]:
    terms = dict.fromkeys(terms_of(text).split())
    return [term for term in terms if term not in _PLAIN_TERMS and (len(term) > 1 or term.isdigit())]


def _sounds_like_a_correction(fact: Found, source: Source, text: str) -> bool:
    """Of `fact`."""
    if source.role == "assistant" or len(text) > _SHORT_CHARS:
        text = text[:_OPENING_CHARS]
    text = text.lower()
    if source.role != "assistant" and fact.source.role != "assistant" and REVERSING.search(_REMINDING.sub("", text)):
        return True
    return _PUTTING_RIGHT.search(text) is not None


def _is_speech(source: Source) -> bool:
    is_output = source.role == "tool" or (source.speaker or "").endswith(OUTPUT)
    return not (is_output or source.pinned or source.memory_type)


def _is_later(one: Found, other: Found) -> bool:
    if unpack(one.id)[1] == unpack(other.id)[1]:  # of one session
        return one.id > other.id
    return _age(one) > _age(other)


def _age(one: Found) -> tuple[str, float, int]:
    """Greater for a newer one."""
    return one.source.created_at, one.source.at, one.id
