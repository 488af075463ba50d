"""Which tool outputs are stored aside, and the previews that stand in for them.

One long output could fill a context. So it is kept whole beside the log, and its message holds a preview with an id by
which the agent can read the rest. That happens at append to an output that is too long by itself, and at commit to the
largest outputs of a Turn that has too much of them in all.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise

from msgspec import Struct
from msgspec.structs import replace

from turnkeep.core.context.shorten.text import shorten_text
from turnkeep.core.messages import tokens
from turnkeep.core.messages.message import Message, StoredOutput
from turnkeep.core.messages.parts import Call, Result, message_tokens
from turnkeep.core.messages.turns import Timeline
from turnkeep.core.policies import SessionConfig
from turnkeep.core.summary.ledger import values_in
from turnkeep.core.summary.rows import lines_of, rows_in
from turnkeep.core.values import encode, replaced, value_at

OUTPUT_LIMIT_CHARS = 20_000
TURN_LIMIT_CHARS = 100_000
PREVIEW_TOKENS = 500
MIN_LIMIT_TOKENS = 120  # below this, a preview is no shorter than the output

RESULT_ID = re.compile(r"tr_(\d{1,15})_[0-9a-f]{8}")

_CALL_SEARCH_MESSAGES = 512


class Aside(Struct, frozen=True):
    """A whole tool output that is about to be stored aside, with the message that it came in."""

    id: str
    message: Message
    tool_id: str
    tool_name: str
    text: str


class Limits(Struct, frozen=True):
    """How long outputs may be and stay inline: one, in `chars` or else `tokens`, and a Turn's together."""

    chars: int | None
    tokens: int | None
    turn_chars: int

    @classmethod
    def of(cls, config: SessionConfig) -> "Limits":
        turn_chars = config.turn_output_limit_chars or TURN_LIMIT_CHARS
        if config.tool_output_limit_chars or not config.token_budget:
            return cls(config.tool_output_limit_chars or OUTPUT_LIMIT_CHARS, None, turn_chars)
        return cls(None, max(MIN_LIMIT_TOKENS, config.token_budget // 4), turn_chars)

    @property
    def preview_tokens(self) -> int:
        limit = self.tokens * 3 // 4 if self.tokens else (self.chars or 0) // 5
        return min(PREVIEW_TOKENS, limit)

    def exceeded_by(self, text: str) -> bool:
        return tokens.exceeds(text, self.tokens) if self.tokens else len(text) > (self.chars or 0)


def result_tag(name: object) -> str:
    """The end of a result's id. That of an imported one comes from its former id, so that it answers to both."""
    return hashlib.blake2b(encode(name), digest_size=4).hexdigest()


def set_aside(
    message: Message,
    index: int,
    earlier: Iterable[Message],
    limits: Limits,
    at_commit: bool = False,
    former_id: str | None = None,
) -> tuple[Message, Aside] | None:
    """The message with a preview in place of its result number `index`, and the output to store.

    None if a preview would be no shorter, or if the result is itself a page of a stored output. `earlier` are the
    messages before this one, newest first.
    """
    result = message.results[index]
    call = _call_of(result, message, earlier)
    if call and RESULT_ID.search(call.arguments[:2000]):
        return None
    id = f"tr_{message.seq}_{result_tag(former_id or [message.id, index])}"
    values = values_in(result.text)
    notice = f"[… {len(result.text):,} characters in all. Use read_tool_result or search_tool_result on {id} …]"
    preview = shorten_text(result.text, limits.preview_tokens, notice, values)
    if len(preview) >= len(result.text):
        return None
    body = message.body
    lengths = tuple(len(value_at(body, slot)) for slot in result.slots)
    stored = StoredOutput(id, index, lengths, values, at_commit, lines_of(rows_in(result.text)))
    for position, slot in enumerate(result.slots):
        body = replaced(body, slot, "" if position else preview)
    short = replace(message, body=body, stored=(*message.stored, stored))
    return short, Aside(id, message, result.id, call.name if call else result.name, result.text)


def recounted(message: Message) -> Message:
    """The message with its `tokens` counted again, after its body has changed."""
    return replace(message, tokens=message_tokens(message.parts)).with_parts(message.parts)


def restored(message: Message, outputs: dict[str, str]) -> Message:
    """The message as it was appended. An output that `outputs` lacks keeps its preview."""
    body, results = message.body, message.results
    for stored in message.stored:
        text = outputs.get(stored.id)
        if text is not None:
            start = 0
            for slot, length in zip(results[stored.result].slots, stored.lengths, strict=True):
                body = replaced(body, slot, text[start : start + length])
                start += length + 1
    return replace(message, body=body, stored=tuple(stored for stored in message.stored if stored.id not in outputs))


def thin_turns(live: Timeline, archived: int, limits: Limits) -> tuple[list[Message], list[Aside]]:
    """The live messages, after storing aside the largest outputs of each Turn that has too many."""
    messages, asides = list(live.messages), list[Aside]()
    newest_step = live.units[live.steps[-1]].messages if live.steps else []
    spared = {message.seq for message in newest_step}
    for start, stop in pairwise([0, *(live.starts[anchor] for anchor in live.anchors), len(messages)]):
        outputs = list(_inline_outputs(messages, start, stop))
        excess = sum(chars for chars, _, _ in outputs) - limits.turn_chars
        for chars, position, index in sorted(outputs, key=lambda output: -output[0]):
            if excess <= 0:
                break
            message = messages[position]
            if message.seq <= archived or message.seq in spared or message.pinned:
                continue
            earlier = (messages[before] for before in range(position - 1, -1, -1))
            moved = set_aside(message, index, earlier, limits, at_commit=True)
            if moved is not None:
                with_preview, aside = moved
                messages[position] = recounted(with_preview)
                asides.append(aside)
                excess -= chars - len(with_preview.results[index].text)
    return messages, asides


def _inline_outputs(messages: Sequence[Message], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """For each output that is not stored aside: its length, its message's position, and its index in that."""
    for position in range(start, stop):
        message = messages[position]
        for index, result in enumerate(message.results):
            if all(stored.result != index for stored in message.stored):
                yield len(result.text), position, index


def _call_of(result: Result, message: Message, earlier: Iterable[Message]) -> Call | None:
    """The call that `result` answers, if it is in the same message or a recent one."""
    if result.inline:
        position = next(index for index, part in enumerate(message.parts) if part is result)
        call = message.parts[position - 1]
        return call if isinstance(call, Call) else None
    calls = (call for before in islice(earlier, _CALL_SEARCH_MESSAGES) for call in before.calls)
    return next((call for call in calls if call.id == result.id), None)
