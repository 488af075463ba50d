"""What to recall for a query, and how it reads.

Every token that is recalled is paid for in full, and brings the next jump of the cut nearer. So a question gets all
that may bear on it, and any other message only the few passages that match it well. Such a message gets a tool's
output only if it names something in it: old output is long, and often out of date.

A query about order A1707 is worded like every earlier one about another order. So only a couple of passages are taken
that have such a *rival* of its identifiers, and none of its own.

A message is chosen only together with what may correct it: see `corrections`.
"""

import re
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from turnkeep.core.context.recall import Line, Lines, Room, Scope
from turnkeep.core.messages import tokens
from turnkeep.core.search import finding, ranking
from turnkeep.core.search.corrections import corrections_of
from turnkeep.core.search.finding import Found, Sought
from turnkeep.core.search.hidden import hidden_spans
from turnkeep.core.search.index import Cursor, Index, Source, Span, passage_id, unpack
from turnkeep.core.search.passages import OUTPUT
from turnkeep.core.search.snippets import SNIPPET_CHARS, span_of_snippet
from turnkeep.core.search.terms import split, words_in
from turnkeep.core.search.vocabulary import ASKING
from turnkeep.core.store.records import Excerpt

Texts = Callable[[list[int]], dict[int, tuple[Source, str]]]  # gives at least these passages, if they exist

_MOST = 48  # excerpts, for a question
_FEW = 5
_SHORT_EXCERPT_TOKENS = 15
_LEAST_BEST = 0.15  # the score that a question's best match needs, for anything to be recalled
_LEAST = 0.08  # and that each other then needs
_GOOD = 0.4
_QUESTION_TERMS = 14  # a longer message does more than ask
_WHOLE_CHARS = 3 * SNIPPET_CHARS // 2  # a longer passage is cut to the part that matches,
_BEST_WHOLE = 2  # but for so many of the best for a question, where there is room
_LONG_EXCERPTS = 4
_LEAST_NAME_CHARS = 4
_NAMED_CHARS = 4000  # of a query, in which identifiers are looked for
_NUMBERED = re.compile(r"[A-Za-z][_-]?\d{3}|\d{5}")  # as a record's id is, and a year or a day is not
_MOST_IDS = 20
_MOST_RIVALS = 2
_LEAST_RARITY = 0.3  # of the rarest word of a query, as `ranking` measures it


def choose(
    index: Index,
    own_id: str,
    cursors: dict[str, Cursor],
    sought: Sought,
    query: str,
    room: Room,
    scope: Scope,
) -> dict[Excerpt, Line]:
    """The best first, until the room is taken."""
    is_question = _is_question(query, sought)
    most = _FEW
    if is_question:  # ranking more than the room can hold would only cost time
        most = max(_FEW, min(_MOST, room.tokens // _SHORT_EXCERPT_TOKENS))
    scopes = _scopes(own_id, cursors, room.before, scope)
    found = finding.find(index, sought, scopes, most + _FEW)
    found = [one for one in found if not one.source.pinned and not finding.repeats(one.text, query)]
    least = _LEAST if is_question else _GOOD
    if not found or found[0].score < _LEAST_BEST or not _is_telling(found[0].weights, sought):
        return {}
    names = _identifiers(query)
    found = _without_most_rivals([one for one in found if one.score >= least], names)
    corrections = corrections_of(index, scopes[0], found)
    choice = _Choice(own_id, cursors, room.tokens)
    long_ones = 0
    for one in found:
        if choice.left <= 0 or len(choice.chosen) >= most:
            break
        if not is_question and _is_output(one) and not any(name in one.text for name in names):
            continue
        if len(one.text) > _WHOLE_CHARS:
            long_ones += 1
            if long_ones > _LONG_EXCERPTS and one.score < _GOOD:
                continue
        may_be_long = is_question and len(choice.chosen) < _BEST_WHOLE and len(one.text) <= choice.left
        later: list[int] = []
        for correction in corrections.get(one.id, ()):
            later.append(choice.add(correction, later))
        choice.add(one, later, may_be_long=may_be_long)
    return dict(choice.chosen)


class _Choice:
    """The excerpts that have been chosen so far, in order."""

    def __init__(self, own_id: str, cursors: dict[str, Cursor], room_tokens: int) -> None:
        self.chosen: list[tuple[Excerpt, Line]] = []
        self.left = room_tokens
        self._own_id = own_id
        self._by_number = {cursor.number: cursor for cursor in cursors.values()}
        self._positions: dict[int | tuple[str, str], int] = {}  # by a passage's id, and by its day and its words

    def add(self, found: Found, corrections: Sequence[int], *, may_be_long: bool = False) -> int:
        """Returns its position. `corrections` are positions too. What has been chosen already is not chosen again."""
        if found.id in self._positions:
            return self._positions[found.id]
        is_memory, number, place, piece = unpack(found.id)
        cursor = self._by_number[number]
        start, end = _span(found, may_be_long=may_be_long)
        excerpt = Excerpt(place, piece, start, end, is_memory, corrections=tuple(corrections))
        if cursor.session_id != self._own_id:
            excerpt = replace(excerpt, session_id=cursor.session_id, incarnation=cursor.incarnation)
        line = _line(excerpt, cursor, found.source, found.text)
        position = self._positions.setdefault((line.day, line.text), len(self.chosen))
        self._positions[found.id] = position
        if position == len(self.chosen):
            self.chosen.append((excerpt, line))
            self.left -= line.tokens
        elif line.order > self.chosen[position][1].order:  # after "on", "off", "on", it is the last that holds
            kept = self.chosen[position][0].corrections
            self.chosen[position] = replace(excerpt, corrections=kept), replace(line, corrections=kept)
        return position


def passages_of(own_id: str, excerpts: Iterable[Excerpt]) -> dict[str, set[int]]:
    """What to `peek` at for them."""
    wanted: dict[str, set[int]] = {own_id: set()}
    for excerpt in excerpts:
        id = passage_id(excerpt.is_memory, 0, excerpt.place, excerpt.piece)
        wanted.setdefault(excerpt.session_id or own_id, set()).add(id)
    return wanted


def read(texts_of: Texts, own_id: str, cursors: dict[str, Cursor], excerpts: Sequence[Excerpt]) -> Lines:
    """One whose session is not among `cursors`, or has taken something back since, has None."""
    places: dict[Excerpt, tuple[Cursor, int]] = {}
    for excerpt in excerpts:
        cursor = cursors.get(excerpt.session_id or own_id)
        if cursor and excerpt.incarnation in ("", cursor.incarnation):
            places[excerpt] = cursor, passage_id(excerpt.is_memory, cursor.number, excerpt.place, excerpt.piece)
    texts = texts_of([id for _, id in places.values()])
    lines = {excerpt: _line(excerpt, cursor, *texts[id]) for excerpt, (cursor, id) in places.items() if id in texts}
    return tuple(map(lines.get, excerpts))


def _is_question(query: str, sought: Sought) -> bool:
    """Whether asking is all that it does."""
    if sum(term.missed for term in sought.words.terms) > _QUESTION_TERMS:
        return False
    return ASKING.search(query.strip().lower()) is not None


def _is_output(found: Found) -> bool:
    return found.source.role == "tool" or (found.source.speaker or "").endswith(OUTPUT)


def _identifiers(query: str) -> list[str]:
    """Its paths, codes and names from a program. A page of output has some of any plain words, by chance."""
    words = dict.fromkeys(word for word, _ in words_in(query[:_NAMED_CHARS]) if len(word) >= _LEAST_NAME_CHARS)
    return [word for word in words if split(word)[1] or any(map(str.isdigit, word))]


def _without_most_rivals(found: list[Found], names: list[str]) -> list[Found]:
    ids = [name for name in names if _NUMBERED.search(name)]
    if not ids:
        return found
    shapes = "|".join({re.sub(r"\d", r"\\d", re.escape(id)) for id in ids[:_MOST_IDS]})
    alike = re.compile(rf"(?<![A-Za-z\d])(?:{shapes})(?![A-Za-z\d])", re.IGNORECASE)
    own = {id.lower() for id in ids}
    kept = []
    rivals = 0
    for one in found:
        mentioned = {id.lower() for id in alike.findall(one.text)}
        is_rival = bool(mentioned) and mentioned.isdisjoint(own)
        if is_rival:
            rivals += 1
        if not is_rival or rivals <= _MOST_RIVALS:
            kept.append(one)
    return kept


def _is_telling(weights: dict[str, float], sought: Sought) -> bool:
    """A query that has only what this conversation says all the time matches any message as well as another."""
    own = {term.text: term.weight for term in sought.words.terms}
    has_new_words = any(term.missed and term.text not in weights for term in sought.words.terms)
    if sought.meaning and has_new_words:
        return True
    return any(weight >= _LEAST_RARITY * own.get(term, 1) for term, weight in weights.items())


def _scopes(own_id: str, cursors: dict[str, Cursor], before: int, scope: Scope) -> list[ranking.Scope]:
    own = cursors[own_id]
    shown = Span.of(False, own.number, first=before)
    if scope == "session":
        return [ranking.Scope(Span.of(False, own.number), own.messages).without([shown, *hidden_spans(own)])]
    hidden = [span for cursor in cursors.values() for span in hidden_spans(cursor)]
    messages = ranking.Scope(Span.of(False), sum(cursor.messages for cursor in cursors.values()))
    memories = ranking.Scope(Span.of(True), sum(cursor.memories for cursor in cursors.values()))
    return [one.without([shown, *hidden]) for one in (messages, memories) if one.passages]


def _span(found: Found, *, may_be_long: bool) -> tuple[int, int]:
    if may_be_long or len(found.text) <= _WHOLE_CHARS:
        return 0, 0
    return span_of_snippet(found.text, found.weights)


def _line(excerpt: Excerpt, cursor: Cursor, source: Source, text: str) -> Line:
    """Its later lines are indented, so that no text can pass for another speaker's."""
    end = excerpt.end or len(text)
    opens = "…" if excerpt.start or (excerpt.piece and not excerpt.is_memory) else ""
    closes = "…" if end < len(text) else ""
    speaker = "memory" if excerpt.is_memory else source.speaker or source.role
    if excerpt.session_id and not excerpt.is_memory:
        speaker = f"{speaker}, in another conversation"
    words = "\n ".join(filter(str.strip, text[excerpt.start : end].strip().splitlines()))
    said = f"{speaker}: {opens}{words}{closes}"
    day = source.created_at[:10]
    return Line(
        session_id=cursor.session_id,
        message_id=source.message_id,
        kind="memory" if excerpt.is_memory else "message",
        seq=0 if excerpt.session_id or excerpt.is_memory else excerpt.place,
        day=day,
        order=(day, source.at, excerpt.place, excerpt.piece),
        text=said,
        tokens=tokens.count(said) + 1,
        corrections=excerpt.corrections,
    )
