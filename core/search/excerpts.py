"""What to recall for a query, and how it reads.

Every token that is recalled is paid for in full, and brings the next jump of the cut nearer. So a question gets all
that may bear on it, and any other message only the few passages that match it well. Such a message gets a tool's
output only if it names something in it: old output is long, and often out of date.

What takes back a rule seldom repeats its words, so no search finds it. A user's message is therefore recalled together
with any of theirs that follows at once and sounds like a correction.
"""

from collections.abc import Callable, Iterable, Sequence

from turnkeep.core.context.recall import Line, Lines, Room, Scope
from turnkeep.core.messages import tokens
from turnkeep.core.search import finding, ranking
from turnkeep.core.search.finding import Found, Sought
from turnkeep.core.search.hidden import hidden_spans
from turnkeep.core.search.index import Cursor, Index, Source, Span, passage_id, unpack
from turnkeep.core.search.passages import OUTPUT
from turnkeep.core.search.snippets import SNIPPET_CHARS, span_of_snippet
from turnkeep.core.search.terms import split, words_in
from turnkeep.core.search.vocabulary import ASKING
from turnkeep.core.store.records import Excerpt
from turnkeep.core.summary.cues import REVERSING

Texts = Callable[[list[int]], dict[int, tuple[Source, str]]]  # gives at least these passages, if they exist

_MOST = 48  # excerpts, for a question
_FEW = 5
_SHORT_EXCERPT_TOKENS = 15
_FOLLOWING_MESSAGES = 4  # in which a correction is looked for
_LEAST_BEST = 0.15  # the score that a question's best match needs, for anything to be recalled
_LEAST = 0.08  # and that each other then needs
_GOOD = 0.4
_QUESTION_TERMS = 14  # a longer message does more than ask
_WHOLE_CHARS = 3 * SNIPPET_CHARS // 2  # a longer passage is cut to the part that matches,
_BEST_WHOLE = 2  # but for so many of the best for a question, where there is room
_LONG_EXCERPTS = 4
_LEAST_NAME_CHARS = 4
_NAMED_CHARS = 4000  # of a query, in which identifiers are looked for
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
    left = room.tokens
    by_number = {cursor.number: cursor for cursor in cursors.values()}
    chosen: dict[Excerpt, Line] = {}
    said = set()
    names = _identifiers(query)
    long_ones = 0
    for one in _with_corrections(index, scopes[0], [one for one in found if one.score >= least]):
        if left <= 0 or len(chosen) == most:
            break
        if not is_question and _is_output(one) and not any(name in one.text for name in names):
            continue
        if len(one.text) > _WHOLE_CHARS:
            long_ones += 1
            if long_ones > _LONG_EXCERPTS and one.score < _GOOD:
                continue
        is_memory, number, place, piece = unpack(one.id)
        cursor = by_number[number]
        start, end = _span(one, may_be_long=is_question and len(chosen) < _BEST_WHOLE and len(one.text) <= left)
        if cursor.session_id == own_id:
            excerpt = Excerpt(place, piece, start, end, is_memory)
        else:
            excerpt = Excerpt(place, piece, start, end, is_memory, cursor.session_id, cursor.incarnation)
        line = _line(excerpt, cursor, one.source, one.text)
        if (line.day, line.text) not in said:
            said.add((line.day, line.text))
            chosen[excerpt] = line
            left -= line.tokens
    return chosen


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


def _with_corrections(index: Index, scope: ranking.Scope, found: list[Found]) -> list[Found]:
    """Each correction comes before what it follows, so that it is the last of the two to lose its room."""
    following = {
        one.id: [ranking.beside(one.id, step) for step in range(_FOLLOWING_MESSAGES, 0, -1)]
        for one in found
        if _is_users(one.source)
    }
    texts = index.texts({id for ids in following.values() for id in ids if scope.has(id)})
    ordered: dict[int, Found] = {}
    for one in found:
        for id in filter(texts.__contains__, following.get(one.id, ())):
            source, text = texts[id]
            if _is_users(source) and len(text) <= _WHOLE_CHARS and REVERSING.search(text.lower()):
                ordered.setdefault(id, Found(one.score, id, one.weights, source, text))
        ordered.setdefault(one.id, one)
    return list(ordered.values())


def _is_users(source: Source) -> bool:
    return source.role == "user" and not source.pinned and not (source.speaker or "").endswith(OUTPUT)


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
    )
