"""Saying where a piece of text is now, and how to get it back."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Literal

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.keys import SessionKey
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Call, Media, Reasoning
from turnkeep.core.operations.placement import Placement, ReadPlacement, State
from turnkeep.core.operations.stored_messages import Located, LocateMessage, ReadMessages
from turnkeep.core.requests import Describe, ReadContext
from turnkeep.core.results import Gap, Reply
from turnkeep.core.summary.ledger import HEADING
from turnkeep.core.values import clean
from turnkeep.engine import Engine
from turnkeep.maintenance.access import engine_of
from turnkeep.runtime import Sessions
from turnkeep.session import Session

MAX_TEXT_CHARS = 2000
MAX_PLACES = 10

_PAGE_MESSAGES = 500
_AROUND_CHARS = 50

RecordName = Literal["overview", "ledger", "checkpoint", "recall"]

MEANINGS = {
    "raw": "raw: the model sees it",
    "recalled": "recalled: it is quoted before a query that it bears on",
    "shortened": "shortened: the message is shown, but this part was cut to fit the budget",
    "preview": "behind a preview: the output was stored aside, and its preview lacks this part",
    "left_out": "left out: it does not fit this budget, and is not summarised yet, though the overview may quote it",
    "summarised": "summarised: the overview stands in for this message",
    "hidden": "hidden: it was committed with working memory off",
    "reset": "reset: the context was emptied after it",
    "retired": "retired: it was pinned under a name, and has been replaced or unpinned",
}


class Place(Reply):
    """A message that holds the text. `offset` is where in a stored result."""

    message_id: str
    seq: int
    role: str
    state: State | Literal["preview", "recalled"]
    snippet: str
    archive_id: str | None = None
    tool_result_id: str | None = None
    offset: int | None = None
    to_get_it_back: str | None = None


class Explanation(Reply):
    """`places` are the newest of `occurrences` messages. `cut_from` are records that hold it at a larger budget."""

    text: str
    token_budget: int
    in_context: bool
    occurrences: int
    places: list[Place]
    shown_in: list[RecordName]
    cut_from: list[RecordName]
    gaps: list[Gap]

    def verdict(self) -> list[str]:
        """Whether the model sees the text, and in which records."""
        sees = "sees" if self.in_context else "does not see"
        lines = [f"At a budget of {self.token_budget:,} tokens, the model {sees} {self.text!r:.100}."]
        for name in self.shown_in:
            lines.append("It was recalled for a query." if name == "recall" else f"The {name} has it.")
        lines += [f"The stored {name} has it, but was cut to fit this budget." for name in self.cut_from]
        if not self.occurrences:
            lines.append("No message of this session holds it. To look for similar words, use `turnkeep search`.")
        elif not (self.in_context or self.cut_from):
            lines.append("Neither the overview nor its ledger has it. The history does.")
        if self.gaps:
            lines.append("Part of this session cannot be read, and may have held it: run `turnkeep doctor`.")
        return lines

    def lines(self) -> list[str]:
        lines = self.verdict()
        if self.occurrences > len(self.places):
            lines.append(f"{self.occurrences:,} messages hold it. These are the newest:")
        for place in self.places:
            where = place.archive_id or "the live log"
            lines += ["", f"Message {place.seq} ({place.role}, in {where}) is {MEANINGS[place.state]}."]
            lines.append(f"  {place.snippet}")
            lines += [f"  To get it back: {place.to_get_it_back}"] if place.to_get_it_back else []
        return lines


def explain(runtime: Sessions, session: Session, text: str, token_budget: int | None = None) -> Explanation:
    """Finds `text` whatever its case and spacing, in the whole history and its stored outputs, but not in reasoning."""
    engine, pattern = engine_of(runtime), pattern_of(text)
    if token_budget == 0:
        raise InvalidArgument("token_budget: 0 gives no context to explain")
    request = ReadContext.of({"token_budget": token_budget or session.token_budget, "format": session.format})
    placement = engine.ask(session.key, ReadPlacement(request))
    head = placement.head
    found: deque[int] = deque(maxlen=MAX_PLACES)
    occurrences = after = 0
    while after < head:
        page = engine.ask(session.key, ReadMessages(after, _PAGE_MESSAGES, whole=True))
        if not page:
            break
        for message in page:
            if message.seq <= head and match_in(message, pattern):
                found.append(message.seq)
                occurrences += 1
        after = page[-1].seq
    return explanation(engine, session.key, text, placement, found, occurrences)


def explanation(
    engine: Engine, key: SessionKey, text: str, placement: Placement, seqs: Iterable[int], occurrences: int
) -> Explanation:
    """Where `text` stands in one context, given the `seqs` of messages that hold it."""
    pattern = pattern_of(text)
    located = [engine.ask(key, LocateMessage(seq)) for seq in seqs if seq <= placement.head]
    places = [_place(message, placement, pattern) for message in located if message]
    base = placement.base
    shown_in = _records_with(pattern, placement.overview, placement.checkpoint)
    if _search(pattern, (line.text for block in placement.blocks for line in block.lines)):
        shown_in.append("recall")
    stored_in = _records_with(pattern, base.overview, base.done.checkpoint) if base else []
    return Explanation(
        text=clean(text),
        token_budget=placement.token_budget,
        in_context=bool(shown_in) or any(match_in(message, pattern) for message in placement.shown.values()),
        occurrences=occurrences,
        places=[place for place in places if place],
        shown_in=shown_in,
        cut_from=[name for name in stored_in if name not in shown_in],
        gaps=engine.ask(key, Describe()).gaps,
    )


def pattern_of(text: str) -> re.Pattern[str]:
    if not isinstance(text, str) or not text.strip() or len(text) > MAX_TEXT_CHARS:
        raise InvalidArgument(f"text: expected 1 to {MAX_TEXT_CHARS:,} characters to look for")
    # Arguments and many outputs are JSON, where the same text is spelled with escapes.
    spellings = dict.fromkeys((text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]))
    return re.compile("|".join(r"\s++".join(map(re.escape, one.split())) for one in spellings), re.IGNORECASE)


def match_in(message: Message, pattern: re.Pattern[str]) -> re.Match[str] | None:
    return _search(pattern, _texts(message))


def _texts(message: Message) -> Iterator[str]:
    for part in message.parts:
        if not isinstance(part, Reasoning | Media):
            yield f"{part.name} {part.arguments}" if isinstance(part, Call) else part.text


def _search(pattern: re.Pattern[str], texts: Iterable[str]) -> re.Match[str] | None:
    return next(filter(None, map(pattern.search, texts)), None)


def _records_with(pattern: re.Pattern[str], overview: str, checkpoint: str) -> list[RecordName]:
    prose, _, ledger = f"\n{overview}".partition(f"\n{HEADING}")
    records: dict[RecordName, str] = {"overview": prose, "ledger": ledger, "checkpoint": checkpoint}
    return [name for name, record in records.items() if pattern.search(record)]


def _place(located: Located, placement: Placement, pattern: re.Pattern[str]) -> Place | None:
    """None if a rewind has put another message in its place since it was found."""
    message, whole = located.stored, located.whole
    match = match_in(whole, pattern)
    if match is None:
        return None
    snippet = match.string[max(0, match.start() - _AROUND_CHARS) : match.end() + _AROUND_CHARS]
    place = Place(
        message_id=message.id,
        seq=message.seq,
        role="tool" if message.kind == "tool_transport" else message.role,
        state=placement.state(message),
        snippet=clean(" ".join(snippet.split()))[: 6 * _AROUND_CHARS],
        archive_id=located.archive_id,
    )
    for stored in message.stored:
        inside = pattern.search(whole.results[stored.result].text)
        if inside:
            place.tool_result_id = stored.id
            place.offset = inside.start()
            break
    shown = placement.shown.get(message.seq)
    quoted = (line.text for block in placement.blocks for line in block.lines if line.seq == message.seq)
    if shown and match_in(shown, pattern):
        place.state = "raw"
    elif _search(pattern, quoted):
        place.state = "recalled"
    elif shown:
        place.state = "shortened" if match_in(message, pattern) else "preview"
    place.to_get_it_back = _way_back(place)
    return place


def _way_back(place: Place) -> str | None:
    if place.state in ("raw", "recalled"):
        return None
    if place.tool_result_id:
        call = f"read_tool_result({place.tool_result_id!r}, offset={place.offset})"
        return f"session.{call}, or the agent's own tool of that name."
    budget = "a larger token budget, " if place.state in ("left_out", "shortened") else ""
    read = f"session.archive({place.archive_id!r})" if place.archive_id else "session.history()"
    return f"{budget}{read}, or the agent's own read_history(message_id={place.message_id!r})."
