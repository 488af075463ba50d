"""Writes the overview and the checkpoint for one context: cut to size, and with the messages that it leaves out.

The room goes first to the user's words, up to a quarter of the budget. The ledger and the notes share the rest, and
what they do not need goes back to the words.
"""

from collections.abc import Sequence

from msgspec import Struct

from turnkeep.core.messages import tokens
from turnkeep.core.messages.message import Message
from turnkeep.core.summary.choosing import size_of, write_quotes
from turnkeep.core.summary.ledger import HEADING, Ledger, cost
from turnkeep.core.summary.mentions import in_text, mentions_of
from turnkeep.core.summary.notes import Notes
from turnkeep.core.summary.overview import LEDGER_TOKENS, NOTES_TOKENS, WORDS_SHARE, Overview, parse
from turnkeep.core.summary.quotes import Quote, quotes_in, speaker_of, words_of
from turnkeep.core.summary.rows import rows_of
from turnkeep.core.summary.sections import GAP, items_in, render, shorten_items

LEDGER_SHARE = 1 / 3  # of the budget

_LEAST_LEDGER_TOKENS = 330  # which come before the words: a missing id stops the very next call
_LEAST_WORDS_TOKENS = 60
_NOTES_SHARE = 0.3  # of what the words leave, once the ledger has its least
_HEADING_TOKENS = 20


class LeftOut(Struct, frozen=True):
    """The messages that neither the stored overview nor the context holds, oldest first, and none of them pinned."""

    recent: Sequence[Message] = ()  # the newest of them, which give notes and values
    spoken: Sequence[Message] = ()  # those that are quoted, each after the reply that it answers
    unread: bool = False  # there were too many, so `spoken` lacks the oldest


def ledger_tokens(budget: int) -> int:
    """The most that the ledger may take in a context of this budget."""
    return min(int(budget * LEDGER_SHARE), LEDGER_TOKENS)


def words_tokens(overview: str) -> int:
    """What the user's words take of a stored overview."""
    quotes = parse(overview).quotes
    return size_of(quotes) + _HEADING_TOKENS if quotes else 0


def ledger_fits(overview: str, budget: int) -> bool:
    """Whether the overview's ledger, if it has one, is within its share of `budget`."""
    start = f"\n{overview}".find(f"\n{HEADING}")
    return start < 0 or not tokens.exceeds(overview[start:], ledger_tokens(budget))


def shorten_overview(
    overview: str, left_out: LeftOut, shown: Sequence[Message], checkpoint: str, max_tokens: int, budget: int
) -> str:
    """The overview within `max_tokens`. What the `shown` messages and the `checkpoint` say is not repeated."""
    nothing_new = not left_out.recent and not left_out.spoken
    if nothing_new and not tokens.exceeds(overview, max_tokens) and ledger_fits(overview, budget):
        return overview
    earlier = parse(overview)
    room = max_tokens - 2  # the line ends between the parts
    quotes = _quotes(earlier, left_out, shown)
    words_want = min(int(budget * WORDS_SHARE), size_of(quotes) + _HEADING_TOKENS)
    for_words = min(words_want, max(room - _LEAST_LEDGER_TOKENS, room // 4, min(room, _LEAST_WORDS_TOKENS)))
    rest = room - for_words

    values = Ledger()
    for message in reversed(shown):
        values.add_previewed(message)
    for message in reversed(left_out.recent):
        values.add_message(message)
    earlier.add_to(values)
    visible = {mention.value for message in shown for mention in mentions_of(message)}
    visible_rows = {row.id for message in shown if not message.stored for row in rows_of(message)}
    for_notes = int(max(0, rest - _LEAST_LEDGER_TOKENS) * _NOTES_SHARE)
    for_ledger = cost(values.render(min(ledger_tokens(budget), rest - for_notes), visible, visible_rows))

    sections = Notes(left_out.recent).after(earlier.sections) if left_out.recent else earlier.sections
    told = {item.removeprefix("Assistant: ") for item in items_in(checkpoint)}
    sections = {key: [item for item in items if item not in told] for key, items in sections.items()}
    # What the ledger did not need of its least is the words' before it is the notes'.
    for_notes = max(0, room - for_ledger - words_want)
    notes = render(sections, min(for_notes, NOTES_TOKENS))
    room -= tokens.count(notes)
    words = write_quotes(quotes, room - for_ledger, earlier.incomplete or left_out.unread)
    room -= cost(words)

    visible.update(mention.value for mention in in_text(f"{words}\n{notes}", "Seen"))
    ledger = values.render(min(ledger_tokens(budget), room), visible, visible_rows)
    return "\n\n".join(filter(None, (words, notes, ledger))) or _gap(max_tokens)


def shorten_checkpoint(text: str, max_tokens: int) -> str:
    """The checkpoint within `max_tokens`: its first items and its last."""
    if not tokens.exceeds(text, max_tokens):
        return text
    return shorten_items(list(items_in(text)), max_tokens) or _gap(max_tokens)


def _gap(max_tokens: int) -> str:
    return GAP if max_tokens >= cost(GAP) else ""


def _quotes(earlier: Overview, left_out: LeftOut, shown: Sequence[Message]) -> list[Quote]:
    """All that could be quoted, in order."""
    if left_out.unread:  # any of the stored words may have been taken back in what was not read
        return list(quotes_in(left_out.spoken))
    quotes = [*earlier.quotes, *quotes_in(left_out.spoken, earlier.asked)]
    # The anchor of a Turn that a commit cut is both covered and shown.
    said = {(speaker_of(message), words_of(message)) for message in shown if message.role == "user"}
    if quotes and not quotes[-1].asked and (quotes[-1].speaker, quotes[-1].text) in said:
        quotes.pop()
    return quotes
