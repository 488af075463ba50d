"""Working out what a list is, for a caller that cannot say. The answer is where in the session the list opens.

    The list                                                                   Is
    holds a reply, and opens as the session does or differs only by edits      the whole conversation
    opens with a later stored Turn                                             the conversation from that Turn on
    is anything else, such as a lone query                                     new messages

People repeat themselves, so equal words prove little. A later Turn counts only if its reply is the same too, or if
the session ends inside the list. Hence a query is a retry until it has an answer, and after that is said again. Of
several readings, one that sets nothing aside wins.

Hosts put their system messages before whatever they send. So these say nothing of where a list opens, and a list that
has none leaves the session's alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

from turnkeep.core.sync.align import MAX_CANDIDATES, Match, extend
from turnkeep.core.sync.aligner import Aligner
from turnkeep.core.sync.normal_form import Form


class Opening(NamedTuple):
    """The list from position `sent` on is the conversation from position `stored` on."""

    sent: int
    stored: int


def find_opening(aligner: Aligner, start: int, *, keep_steps: bool) -> Opening:
    """`start` is the first stored position that the list may speak of."""
    sent, stored = aligner.sent.forms, aligner.line.forms
    first = _after_system(sent, 0)
    stored_first = _after_system(stored, start)
    whole = Opening(0, start if first else stored_first)
    if stored_first == len(stored):
        return whole
    has_reply = any(form.role == "assistant" for form in sent)
    if has_reply and aligner.match(*whole, keep_steps=keep_steps)[0].stored == len(stored):
        return whole

    position = _best_place(aligner, first, stored_first, has_reply, keep_steps)
    if position is None and has_reply:
        position = _place_despite_edits(aligner, first, stored_first, keep_steps)
    if position == stored_first:
        return whole
    known_system = 0
    while known_system < first and aligner.line.places.get(sent[known_system].marks[0]):
        known_system += 1
    return Opening(known_system, len(stored) if position is None else position)


def _after_system(forms: Sequence[Form], position: int) -> int:
    while position < len(forms) and _stands_before(forms[position]):
        position += 1
    return position


def _stands_before(form: Form) -> bool:
    return form.is_apart or (form.role == "system" and bool(form.marks))


def _places(aligner: Aligner, at: int, stored_first: int) -> list[int]:
    """Where the list's message at this position may be stored, newest first."""
    marked = next((form for form in aligner.sent.forms[at : at + MAX_CANDIDATES] if form.marks), None)
    places = aligner.line.places.get(marked.marks[0], []) if marked else []
    return [position for position in reversed(places[-MAX_CANDIDATES:]) if position >= stored_first]


def _tried(aligner: Aligner, at: int, position: int, keep_steps: bool) -> Match:
    match = Match(at, position)
    extend(match, aligner.sent.forms, aligner.line.forms, keep_steps=keep_steps)
    return match


def _holds_a_turn(forms: Sequence[Form]) -> bool:
    query = next((at for at, form in enumerate(forms) if form.is_query), len(forms))
    return any(form.role == "assistant" for form in forms[query:])


def _best_place(aligner: Aligner, first: int, stored_first: int, has_reply: bool, keep_steps: bool) -> int | None:
    """Where the list's first message is stored, if there is reason enough to think that it is the same one."""
    sent, stored = aligner.sent.forms, aligner.line.forms
    best = None
    best_rank = (False, 0)
    for position in [stored_first, *_places(aligner, first, stored_first)]:
        match = _tried(aligner, first, position, keep_steps)
        reaches_end = match.stored == len(stored)
        rank = (reaches_end, match.sent - first)
        opens_alike = has_reply and position == stored_first and (sent[first].is_query or rank[1] > 1)
        if rank > best_rank and (reaches_end or opens_alike or _holds_a_turn(sent[first : match.sent])):
            best, best_rank = position, rank
    return best


def _place_despite_edits(aligner: Aligner, first: int, stored_first: int, keep_steps: bool) -> int | None:
    """Where a list opens whose first Turn is not stored as it is, going by what follows its first query."""
    sent, stored = aligner.sent.forms, aligner.line.forms
    queries = [at for at in range(first, len(sent)) if sent[at].is_query]
    if len(queries) < 2:
        return None
    stored_queries = [position for position in range(stored_first, len(stored)) if stored[position].is_query]
    if not stored_queries:
        return None
    answer = _tried(aligner, queries[0] + 1, stored_queries[0] + 1, keep_steps)
    if answer.sent > queries[1] or (answer.holders and answer.stored == len(stored)):
        return stored_first
    for turn, at in enumerate(queries[1:], 1):
        for position in _places(aligner, at, stored_first):
            match = _tried(aligner, at, position, keep_steps)
            if match.stored == len(stored) or _holds_a_turn(sent[at : match.sent]):
                earlier = stored_queries.index(position) - turn if position in stored_queries else 0
                return stored_queries[earlier] if earlier > 0 else stored_first
    return None
