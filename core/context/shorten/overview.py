"""Shortens the overview and the checkpoint for one context, and adds notes on the messages that it leaves out."""

from collections.abc import Iterable, Sequence
from itertools import islice

from turnkeep.core.context.shorten.text import shorten_end
from turnkeep.core.messages import tokens
from turnkeep.core.messages.message import Message
from turnkeep.core.summary import ledger
from turnkeep.core.summary.ledger import Ledger, cost
from turnkeep.core.summary.mentions import in_text, mentions_of, stored_mentions_of
from turnkeep.core.summary.notes import Notes, request_in
from turnkeep.core.summary.overview import (
    GAP,
    LEDGER_TOKENS,
    OVERVIEW_TOKENS,
    SHORTENED_LABEL,
    Sections,
    items_in,
    parse,
    render,
    shorten_items,
)

_LEAST_PROSE_TOKENS = 40  # the first request; beyond that the ledger comes first, since a value cannot be guessed
_LABELLED_FROM_TOKENS = 400


def shorten_overview(
    overview: str, left_out: Iterable[Message], shown: Sequence[Message], max_tokens: int, ledger_tokens: int
) -> str:
    """The overview within `max_tokens`, of which its ledger takes at most `ledger_tokens`.

    `left_out` are messages that neither the overview nor the context holds, so notes on them are added. They come
    newest first, and are read only as far as the budget can use them. What the `shown` messages say is not repeated.
    """
    newest_first = list(islice(left_out, 50 + min(ledger_tokens, max_tokens, LEDGER_TOKENS) // 2))
    if not newest_first and not tokens.exceeds(overview, max_tokens) and ledger_fits(overview, ledger_tokens):
        return overview
    earlier = parse(overview)
    values = Ledger()
    for message in reversed(shown):
        values.add(stored_mentions_of(message))
    for message in newest_first:
        values.add_message(message)
    earlier.add_to(values)
    sections = earlier.sections
    if newest_first:
        sections = Notes(_quotable(newest_first, max_tokens)[::-1]).after(sections)
    asked = {request_in(message) for message in shown if message.role == "user"}
    sections = {**sections, "goals": [item for item in sections.get("goals", ()) if item not in asked]}

    label = SHORTENED_LABEL if max_tokens >= _LABELLED_FROM_TOKENS else GAP
    room = min(max_tokens, tokens.count(overview) + OVERVIEW_TOKENS) - cost(label) - 2
    if room < 0:
        return label if max_tokens >= cost(label) else ""
    visible = {mention.value for message in shown for mention in mentions_of(message)}
    ledger_room = min(ledger_tokens, 2 * LEDGER_TOKENS, room - min(_LEAST_PROSE_TOKENS, room // 6))
    prose = _prose(sections, room - tokens.count(values.render(ledger_room, visible)))
    visible.update(mention.value for mention in in_text(prose, "Seen"))
    last = values.render(min(ledger_tokens, room - tokens.count(prose)), visible)
    return shorten_end("\n".join(filter(None, (label, prose, last))), max_tokens)


def shorten_checkpoint(text: str, max_tokens: int) -> str:
    """The checkpoint within `max_tokens`: its first items and its last."""
    if not tokens.exceeds(text, max_tokens):
        return text
    return shorten_items(list(items_in(text)), max_tokens) or (GAP if max_tokens >= cost(GAP) else "")


def ledger_fits(overview: str, ledger_tokens: int) -> bool:
    """Whether the overview's ledger, if it has one, is within `ledger_tokens`."""
    start = f"\n{overview}".find(f"\n{ledger.HEADING}")
    return start < 0 or not tokens.exceeds(overview[start:], ledger_tokens)


def _quotable(newest_first: list[Message], max_tokens: int) -> list[Message]:
    """The messages worth taking notes on: as many whole Steps as the prose could hold, and the queries before them."""
    recent = 20 + min(max_tokens, OVERVIEW_TOKENS) // 16
    while recent < len(newest_first) and newest_first[recent - 1].results:
        recent += 1
    queries = (message for message in newest_first[recent:] if message.role == "user" and not message.results)
    return [*newest_first[:recent], *queries]


def _prose(sections: Sections, max_tokens: int) -> str:
    """The sections as text. A rule is not repeated while the request that it came from is shown."""
    text = render(sections, max_tokens)
    rules = sections.get("instructions", ())
    unsaid = [rule for rule in rules if rule == GAP or text.count(rule) < 2]
    return text if len(unsaid) == len(rules) else render({**sections, "instructions": unsaid}, max_tokens)
