"""The aligner: which of a host's messages are stored already.

It walks the host's list and the stored messages together, a *block* at a time. A block is the fewest messages on each
side that say the same:

- Usually one and one, with the same marks (see `normal_form`).
- Several, where two formats divide the same marks differently, or one side has reasoning that the other lacks.
- A reply without tool Steps, as chat front ends keep it, and the rest of the stored Turn that led to it.

`extend` follows blocks until there is none, passing over named pins that the list lacks. That is the *point of
departure*: all that is stored after it leaves the conversation. `reuse` then finds which of those come back later in
the list, so that they need not be stored twice.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from turnkeep.core.sync.normal_form import Form

MAX_CANDIDATES = 64  # places that are tried for a message which the conversation has many times


class Block(NamedTuple):
    """Positions in the host's list, and those of the stored messages that say the same."""

    sent: range
    stored: range

    def holders(self) -> list[int]:
        """For each of the host's messages, the position of the stored one that stands for it."""
        last = self.stored[-1]
        return [min(self.stored.start + offset, last) for offset in range(len(self.sent) - 1)] + [last]


class Match:
    """How far the list, from one position on, agrees with the stored messages from another."""

    def __init__(self, sent: int, stored: int) -> None:
        self.sent = sent  # the first position on each side that is not matched
        self.stored = stored
        self.holders: list[int] = []


def extend(match: Match, sent: Sequence[Form], stored: Sequence[Form], *, keep_steps: bool) -> None:
    """Moves `match` on to the point of departure."""
    while match.stored < len(stored):
        block = None
        if match.sent < len(sent):
            block = _same_marks(sent, match.sent, stored, match.stored)
            if block is None and keep_steps and not stored[match.stored].is_apart:
                block = _without_steps(sent, match.sent, stored, match.stored)
        if block:
            match.holders += block.holders()
            match.sent = block.sent.stop
            match.stored = block.stored.stop
        elif stored[match.stored].is_apart:
            match.stored += 1
        else:
            return


def reuse(sent: Sequence[Form], start: int, left: Sequence[Form], *, keep_steps: bool) -> Iterator[Block]:
    """The blocks in which the list, from `start` on, repeats messages that have `left`. Each is used once at most."""
    places: dict[bytes, deque[int]] = defaultdict(deque)  # where a block that opens with this mark may begin
    turns: dict[tuple[bytes, ...], deque[int]] = defaultdict(deque)  # where the answer to this query begins
    opening = 0
    for position, form in enumerate(left):
        if form.marks:
            places[form.marks[0]].append(opening)
            opening = position + 1
        if form.is_query:
            turns[form.marks].append(position + 1)
    used: set[int] = set()

    def unused(positions: deque[int]) -> Iterator[int]:
        while positions and positions[0] in used:
            positions.popleft()
        return islice(positions, MAX_CANDIDATES)

    def candidates(at: int, following: int) -> Iterator[Block | None]:
        if keep_steps and at and sent[at - 1].is_query:
            answers = turns[sent[at - 1].marks]
            if following and left[following - 1].marks == sent[at - 1].marks:
                yield _same_marks(sent, at, left, following) or _without_steps(sent, at, left, following)
            yield from (_without_steps(sent, at, left, position) for position in unused(answers))
        yield _same_marks(sent, at, left, following)
        first = next((form.marks[0] for form in sent[at : at + MAX_CANDIDATES] if form.marks), b"")
        yield from (_same_marks(sent, at, left, position) for position in unused(places[first]))

    at = start
    following = 0
    while at < len(sent):
        block = next((block for block in candidates(at, following) if block and used.isdisjoint(block.stored)), None)
        if block is None:
            at += 1
            continue
        yield block
        used.update(block.stored)
        at = block.sent.stop
        following = block.stored.stop


def staying_pins(left: Sequence[Form], reused: Collection[int]) -> Iterator[int]:
    """The positions of the named pins that stay although the list lacks them.

    A pin that follows a call or a result was written by that Step, as an agent's todo list is. If the conversation is
    cut off before that Step, the pin leaves too, since it tells of work that the conversation no longer has.
    """
    last_reused = max(reused, default=-1)
    follows_lost_step = False
    for position, form in enumerate(left):
        if not form.is_apart:
            follows_lost_step = form.uses_tools and position > last_reused
        elif position not in reused and not follows_lost_step:
            yield position


def _same_marks(sent: Sequence[Form], at: int, stored: Sequence[Form], position: int) -> Block | None:
    """The block that begins here, if the two sides have the same marks up to a message's end on both."""
    if position >= len(stored):
        return None
    if sent[at].marks and sent[at].marks == stored[position].marks:
        return Block(range(at, at + 1), range(position, position + 1))
    sent_end, stored_end = at, position
    theirs: tuple[bytes, ...] = ()  # read, and not yet compared
    ours: tuple[bytes, ...] = ()
    while True:
        while not theirs and sent_end < len(sent):
            theirs = sent[sent_end].marks
            sent_end += 1
        while not ours and stored_end < len(stored):
            ours = stored[stored_end].marks
            stored_end += 1
        if not theirs or not ours:
            return _last_reasoning(sent, at, stored, position)
        if sent[sent_end - 1].is_reference and sent[sent_end - 1].item_id == stored[stored_end - 1].item_id:
            theirs = ours
        shared = min(len(theirs), len(ours))
        if theirs[:shared] != ours[:shared]:
            return None
        theirs, ours = theirs[shared:], ours[shared:]
        if not theirs and not ours:
            return Block(range(at, sent_end), range(position, stored_end))


def _last_reasoning(sent: Sequence[Form], at: int, stored: Sequence[Form], position: int) -> Block | None:
    """Reasoning is known by the reply that follows it. Where none does yet, it has only its id."""
    theirs, ours = sent[at], stored[position]
    if theirs.marks or ours.marks or ours.item_id not in (None, theirs.item_id):
        return None
    return Block(range(at, at + 1), range(position, position + 1))


def _without_steps(sent: Sequence[Form], at: int, stored: Sequence[Form], position: int) -> Block | None:
    """The block that begins here, if the list has only the words of a stored Turn that used tools.

    Front ends keep either the last reply, or the words of all the Steps.
    """
    end = position
    last_tool = None
    while end < len(stored) and not stored[end].is_query:
        if stored[end].uses_tools:
            last_tool = end
        end += 1
    if last_tool is None or _turn_has_tools(sent, at):
        return None
    while not stored[end - 1].uses_tools and stored[end - 1].role != "assistant":
        end -= 1  # a system message before the next query is no part of the answer
    every_word = _squeezed(stored[position:end])
    last_words = _squeezed(stored[last_tool + 1 : end])

    if not every_word and sent[at].is_query:  # a Turn that was cut short before the model said anything
        query = _same_marks(sent, at, stored, end)
        return query and Block(query.sent, range(position, query.stored.stop))
    words = ""
    for stop in range(at, len(sent)):
        if sent[stop].role != "assistant" or sent[stop].uses_tools or len(words) > len(every_word):
            break
        words += _squeezed([sent[stop]])
        if words and words in (every_word, last_words):
            return Block(range(at, stop + 1), range(position, end))
    return None


def _turn_has_tools(sent: Sequence[Form], at: int) -> bool:
    """Whether the list has a tool Step between this position and the query before it."""
    for position in range(at - 1, -1, -1):
        if sent[position].is_query:
            return False
        if sent[position].uses_tools:
            return True
    return False


def _squeezed(forms: Sequence[Form]) -> str:
    """Their words without white space, since front ends join Steps with any or none."""
    return "".join(word for form in forms for word in form.words.split())
