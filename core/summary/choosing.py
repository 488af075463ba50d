"""Chooses which of the user's words stay, when they do not all fit.

The unit is the sentence, though a short message counts as one. There are two questions.

What is a sentence worth?
-------------------------
What was said once cannot be guessed from the rest, and what is said all the time can. So a sentence is worth more the
rarer its words are among all that this user said. Form adjusts that: a question has had its answer, a remark of two
words says little, and a line that is mostly symbols or stands in a very long message was probably pasted. None of this
knows a language. The words of `cues` add a fifth. Three things go first whatever their worth: the newest
messages, system messages, and the opening of the first request.

What must stay with it?
-----------------------
A rule shown without its reversal is worse than no rule. Code cannot know what reverses what, so it keeps whatever
*may*. A sentence stays only together with:

- the later sentences that have the last word on its subject: they repeat half of it, or share a rare word with it;
- what comes right after it, if that sounds like a correction which names no subject ("you can edit that folder now");
- the sentence that introduces it, such as "Is this e-mail genuine?", without which it could pass for the user's own.

Those have companions in turn, and if the whole group does not fit, the sentence is left out. A rare word or a
place nearby is often chance, so such loose ties are followed for one step only. A reversal that shares no word and
comes much later cannot be tied to its rule. It usually stays by its own worth, since it is as unusual as the rule. This
is why cues count for so little: a rule that outranks its reversal by a cue is the one that goes stale.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from turnkeep.core.clock import Clock
from turnkeep.core.messages import tokens
from turnkeep.core.summary import cues
from turnkeep.core.summary.ledger import cost
from turnkeep.core.summary.quotes import (
    HEADING,
    INCOMPLETE,
    OMITTED,
    PASTED,
    Quote,
    is_question,
    needs_question,
    sentences_of,
)
from turnkeep.core.text_cache import remembered

_NEWEST_SHARE = 0.12
_SYSTEM_SHARE = 0.4
_FIRST_SHARE = 0.08
_OPENING_MESSAGES = 4
_REQUEST_TERMS = 3
_MISSES = 30  # groups in a row that do not fit, before the room counts as full
_SHORT_MESSAGE_TOKENS = 35
_PLAIN_SENTENCE_TOKENS = 14
_MOST_BREVITY = 1.75
_CUE_FACTOR = 1.2
_CHOICE_FACTOR = 1.4  # for picking one of the options that the assistant offered

# Of the rarity of a sentence's words, the share that a later sentence has in common with it
_CLOSE_TIE = 0.5
_LOOSE_TIE = 0.14  # if that includes a rare word
_RARE_HOLDERS = 4  # the most sentences that a rare word is in
_LAST_WORDS = 3  # how many of the newest sentences with a word are looked at

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af"
# The first five letters of a word stand for all its forms. Scripts without spaces are read in overlapping pairs.
_TERM = re.compile(rf"(?=([{_UNSPACED}]{{2}}))|([^\W_{_UNSPACED}]{{2,5}})[^\W_{_UNSPACED}]*")
_ASCII_TERM = re.compile(r"([a-z0-9]{2,5})[a-z0-9]*")  # the same, in a third of the time
_ASCII_RUN = re.compile(r"[!-~]+")
_SYMBOL = re.compile(r"[_/\\=<>{}\[\]|#@~^]|\w\(|\d.*\d.*\d.*\d")


class _Sentence(NamedTuple):
    """What can be told of a sentence without looking at any other."""

    text: str
    tokens: int
    terms: tuple[str, ...]
    form: float  # the factor on its worth
    reverses: bool


def write_quotes(quotes: Sequence[Quote], max_tokens: int, incomplete: bool = False, clock: Clock | None = None) -> str:
    """The section of quotes within `max_tokens`, or nothing. `incomplete` says that some have been left out before."""
    if not quotes:
        return ""
    heading = [HEADING, INCOMPLETE] if incomplete else [HEADING]
    if size_of(quotes) <= max_tokens:
        text = "\n".join([*heading, *(quote.lines for quote in quotes)])
        if cost(text) <= max_tokens:
            return text
    said = _Said(quotes, clock or Clock())
    room = max_tokens - tokens.count(f"{HEADING}\n{INCOMPLETE}\n")
    while room > 0:
        chosen = said.choose(room)
        if not chosen:
            break
        text = "\n".join([HEADING, INCOMPLETE, *(quote.lines for quote in chosen)])
        over = cost(text) - max_tokens
        if over <= 0:
            return text
        room -= over + room // 100
    return ""


def size_of(quotes: Iterable[Quote]) -> int:
    """About how many tokens the quotes take in full."""
    return sum(cost(quote.lines + "\n") for quote in quotes)


@remembered(1_500_000)  # a full overview, and the messages that a long backlog adds to it
def _sentences(text: str) -> tuple[_Sentence, ...]:
    sentences = tuple(map(_read, sentences_of(text)))
    size = sum(sentence.tokens for sentence in sentences)
    if len(sentences) < 2 or size > _SHORT_MESSAGE_TOKENS or "\n" in text:
        return sentences
    terms = tuple(dict.fromkeys(term for sentence in sentences for term in sentence.terms))
    form = max(sentence.form for sentence in sentences)
    return (_Sentence(text, size, terms, form, any(sentence.reverses for sentence in sentences)),)


def _read(text: str) -> _Sentence:
    words = text.strip()
    lowered = words.lower()
    size = tokens.count(f" {words}")
    if words == OMITTED or words.startswith(PASTED):
        return _Sentence(text, size, (), 0, False)
    terms = tuple(map(_shared, dict.fromkeys(_terms(lowered))))
    reverses = bool(cues.REVERSING.search(lowered))
    form = min(1, len(terms) / 4) * min(1, 40 / size) ** 0.5
    code = sum(len(run) for run in _ASCII_RUN.findall(words) if not run.isalpha() and _SYMBOL.search(run[:100]))
    form *= (1 - code / (len(words) + 1)) ** 2
    if is_question(words):
        form /= 2
    if words.endswith(("!", "！")):
        form *= 0.7
    if reverses or cues.LASTING.search(lowered):
        form *= _CUE_FACTOR
    return _Sentence(text, size, terms, form, reverses)


@remembered(1_000_000)
def _shared(term: str) -> str:
    """One copy for all the sentences that have it. `sys.intern` would keep a redacted word for ever."""
    return term


def _terms(lowered: str) -> list[str]:
    if lowered.isascii():
        return _ASCII_TERM.findall(lowered)
    return [pair or stem for pair, stem in _TERM.findall(lowered)]


def _without_needless_question(quote: Quote) -> Quote:
    if quote.asked and not needs_question(quote.text):
        return quote._replace(asked="")
    return quote


class _Said:
    """All the sentences of some quotes, numbered in order."""

    def __init__(self, quotes: Sequence[Quote], clock: Clock) -> None:
        self._paced = clock.paced
        self.quotes = list(map(_without_needless_question, quotes))
        self.sentences: list[_Sentence] = []
        self.quote_of: list[int] = []  # for each sentence
        self.spans: list[range] = []  # for each quote, its sentences
        self.holders: defaultdict[str, list[int]] = defaultdict(list)  # for each term, the sentences that have it
        for place, quote in enumerate(self._paced(quotes)):
            first = len(self.sentences)
            for sentence in _sentences(quote.text):
                for term in sentence.terms:
                    self.holders[term].append(len(self.sentences))
                self.sentences.append(sentence)
                self.quote_of.append(place)
            self.spans.append(range(first, len(self.sentences)))
        total = len(self.sentences) + 1
        self.rarity = {term: math.log(total / len(holders)) for term, holders in self.holders.items()}
        numbers = range(len(self.sentences))
        worths = list(map(self._worth, self._paced(numbers)))
        self.by_worth = sorted(numbers, key=worths.__getitem__)[::-1]
        self._ties: dict[int, tuple[list[int], list[int]]] = {}

    def choose(self, room: int) -> list[Quote]:
        """The quotes, cut down to about `room` tokens."""
        system = [span for span, quote in zip(self.spans, self.quotes, strict=True) if quote.speaker == "System"]
        rounds: list[tuple[Sequence[int], float, int]] = [
            ([number for span in reversed(system) for number in span], _SYSTEM_SHARE, _MISSES),
            ([number for span in reversed(self.spans) for number in span], _NEWEST_SHARE, 1),
            (self._first_request(), max(_FIRST_SHARE, min(0.5, 40 / room)), 1),
            (self.by_worth, 1, _MISSES),
        ]
        kept: set[int] = set()
        opened: set[int] = set()  # the quotes that have a sentence in `kept`
        left = room
        for candidates, share, patience in rounds:
            allowed = min(left, int(room * share))
            misses = 0
            for number in self._paced(candidates):
                group, needed = self._group(number, kept, opened, allowed)
                if needed > allowed:
                    misses += 1
                    if misses >= patience:
                        break
                    continue
                if group:
                    misses = 0
                kept |= group
                opened.update(self.quote_of[member] for member in group)
                allowed -= needed
                left -= needed
        return [self._cut_down(place, kept) for place in self._paced(sorted(opened))]

    def _first_request(self) -> range:
        """A greeting or a command such as `/model` may come before it."""
        for span in self.spans[:_OPENING_MESSAGES]:
            if sum(len(self.sentences[number].terms) for number in span) >= _REQUEST_TERMS:
                return span
        return self.spans[0]

    def _worth(self, number: int) -> float:
        sentence, place = self.sentences[number], self.quote_of[number]
        rarity = sum(map(self.rarity.__getitem__, sentence.terms)) / (len(sentence.terms) + 0.5)
        worth = rarity * sentence.form / (1 + len(self.spans[place]) / 4)
        brevity = min(_MOST_BREVITY, _PLAIN_SENTENCE_TOKENS / sentence.tokens)
        worth *= math.pow(brevity, 0.2)  # a long one takes the room of two short ones
        if self.quotes[place].asked.startswith("("):
            worth *= _CHOICE_FACTOR
        return worth

    def _group(self, number: int, kept: set[int], opened: set[int], allowed: int) -> tuple[set[int], int]:
        """The sentence and all that must stay with it, less what is `kept`, and their cost. It stops past `allowed`."""
        group: set[int] = set()
        places: set[int] = set()
        needed = 0
        close, loose = self._companions(number)
        waiting = [*loose, *close, number]
        while waiting and needed <= allowed:
            member = waiting.pop()
            if member in kept or member in group:
                continue
            group.add(member)
            needed += self.sentences[member].tokens
            place = self.quote_of[member]
            if place not in opened and place not in places:
                places.add(place)
                needed += cost(self.quotes[place].opening) + min(3, len(self.spans[place]))
            waiting += self._companions(member)[0]
        return group, needed

    def _companions(self, number: int) -> tuple[list[int], list[int]]:
        """The sentences that are closely tied to this one, and those that are loosely."""
        if number not in self._ties:
            close, loose = self._last_words(number)
            self._ties[number] = [*close, *self._frame(number)], [*loose, *self._next(number)]
        return self._ties[number]

    def _last_words(self, number: int) -> tuple[list[int], list[int]]:
        """The later sentences on the same subject: those that are closely tied to it, and those loosely."""
        terms = self.sentences[number].terms
        later = {other for term in terms for other in self.holders[term][-_LAST_WORDS:] if other > number}
        # A long sentence can be taken back by naming one part of it, so no more than eight rare words count.
        whole = min(sum(map(self.rarity.__getitem__, terms)), 8 * math.log(len(self.sentences) + 1))
        own = set(terms)
        rare = {term for term in terms if len(self.holders[term]) <= _RARE_HOLDERS}
        close: list[int] = []
        loose: list[int] = []
        for other in sorted(later):
            sentence = self.sentences[other]
            shared = list(filter(own.__contains__, sentence.terms))
            rarity = sum(map(self.rarity.__getitem__, shared))
            has_rare_word = not rare.isdisjoint(shared)
            if rarity >= whole * _CLOSE_TIE:
                close.append(other)
            elif has_rare_word and (sentence.reverses or rarity >= whole * _LOOSE_TIE):
                loose.append(other)
        return close, loose

    def _next(self, number: int) -> Iterator[int]:
        """What sounds like a reversal in the rest of its message, or in the next two."""
        last = self.spans[min(self.quote_of[number] + 2, len(self.spans) - 1)].stop
        for other in range(number + 1, min(last, number + 12)):
            if self.sentences[other].reverses:
                yield other

    def _frame(self, number: int) -> Iterator[int]:
        """What says whose words these are: the line that leads into them, or a question about them on its own line."""
        span = self.spans[self.quote_of[number]]
        for other in range(number - 1, max(span.start, number - 40) - 1, -1):
            if self.sentences[other].text.endswith((":\n", "：\n")):
                yield other
                break
        for other in (span[0], span[-1]):
            between = self.sentences[min(number, other) : max(number, other)]
            if is_question(self.sentences[other].text) and any("\n" in sentence.text for sentence in between):
                yield other
        if self.sentences[number].text.startswith(PASTED):
            yield span[0]

    def _cut_down(self, place: int, kept: set[int]) -> Quote:
        pieces: list[str] = []
        for number in self.spans[place]:
            text = self.sentences[number].text
            if number in kept and text.strip() != OMITTED:
                pieces.append(text)
            elif pieces[-1:] != [f"{OMITTED} "]:
                pieces.append(f"{OMITTED} ")
        return self.quotes[place]._replace(text="".join(pieces).strip())
