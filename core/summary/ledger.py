"""The ledger: the values most likely to be needed again, spelled exactly. Code alone writes it.

It has one line for each tier, with values grouped under a word on what they are, the likeliest first:

    - Used: order_id: A1042 A1043; path: src/app.py

That order is all that is remembered of a value's rank, so a ledger can be read back from any overview.
"""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain

from turnkeep.core.messages import tokens
from turnkeep.core.messages.message import Message
from turnkeep.core.summary.masking import is_secret_name
from turnkeep.core.summary.mentions import (
    MAX_VALUE_CHARS,
    SCANNED_CHARS,
    STORED_LABEL,
    STORED_WEIGHT,
    TIER_WEIGHTS,
    Mention,
    Tier,
    best,
    field_weight,
    in_output,
    in_text,
    mentions_of,
    stored_mentions_of,
    window,
)

HEADING = "## Ledger"
MORE = "- …"

_STORED_VALUES = 64
_WINDOWS, _WINDOW_CHARS = 32, 4000
_HALF_LIFE_MESSAGES = 40
_OUTCOMES_SHARE = 0.25
_OUTCOME = "- Outcome: "
_WORD = re.compile(r"`([^`]+)`;?|(\S+)")


def values_in(text: str) -> tuple[str, ...]:
    """The values most worth keeping from a tool's output. Of a huge one it reads the ends and spaced samples."""
    pieces = [text]
    if len(text) > SCANNED_CHARS:
        step = max(_WINDOW_CHARS, len(text) // _WINDOWS)
        starts = [0, len(text) - _WINDOW_CHARS, *range(step, len(text), step)]
        pieces = [window(text, start, start + _WINDOW_CHARS + MAX_VALUE_CHARS) for start in starts]
    return tuple(mention.value for mention in best(chain.from_iterable(map(in_output, pieces)), _STORED_VALUES))


@lru_cache(maxsize=8192)
def cost(text: str) -> int:
    """The tokens of a short text that comes up again and again."""
    return tokens.count(text)


class Ledger:
    """Takes mentions newest first. A value's score is the sum of its mentions, each fading with age."""

    def __init__(self) -> None:
        self.scores: dict[str, float] = {}
        self.sources: dict[str, Mention] = {}
        self.outcomes: list[str] = []  # newest first
        self.age = 0

    def add_message(self, message: Message) -> None:
        self.add(mentions_of(message))
        self.add(stored_mentions_of(message))
        self.age += 1

    def add_earlier(self, lines: Sequence[str]) -> None:
        """The lines of a ledger that was written before all that has been added."""
        for line in lines:
            if line.startswith(_OUTCOME):
                self.outcomes.append(line.removeprefix(_OUTCOME))
            else:
                self.add(_read(line))

    def add(self, mentions: Iterable[Mention]) -> None:
        fade = 1 / (1 + self.age / _HALF_LIFE_MESSAGES)
        scores, sources = self.scores, self.sources
        for mention in mentions:
            value, _, _, weight = mention
            if value in scores:
                scores[value] += weight * fade
                if weight > sources[value].weight:
                    sources[value] = mention
            else:
                scores[value] = weight * fade
                sources[value] = mention

    def render(self, max_tokens: int, shown: Container[str] = ()) -> str:
        """With its heading; empty if nothing fits. It does not repeat what is `shown` elsewhere."""
        likeliest = sorted(self.scores, key=self.scores.__getitem__, reverse=True)
        ranked = [self.sources[value] for value in likeliest if value not in shown]
        room = max_tokens - cost(HEADING) - cost(MORE) - 1
        while room > 0 and (lines := self._lines(ranked, room)):
            text = "\n".join([HEADING, *lines])
            over = tokens.count(text) - max_tokens
            if over <= 0:
                return text
            room -= over
        return ""

    def _lines(self, ranked: list[Mention], room: int) -> list[str]:
        outcomes, allowed = [], int(room * _OUTCOMES_SHARE) if room > 400 else 0
        for outcome in dict.fromkeys(self.outcomes):
            if (allowed := allowed - (needed := cost(_OUTCOME + outcome) + 1)) < 0:
                break
            outcomes.append(_OUTCOME + outcome)
            room -= needed
        tiers: dict[Tier, dict[str, list[str]]] = {tier: {} for tier in TIER_WEIGHTS}
        misses, implied = 0, set[str]()
        for value, label, tier, _ in ranked:
            if value in implied:
                continue
            groups = tiers[tier]
            word = f"`{value}`" if " " in value or value.endswith((":", ";")) else value
            needed = cost(f" {word}") + (0 if label in groups else cost(f"; {label}:") + (0 if groups else 3))
            if needed <= room:
                groups.setdefault(label, []).append(word)
                room -= needed
                if "/" in value:
                    implied.add(value.rpartition("/")[2])
            elif (misses := misses + 1) > 8:
                break
        lines = [
            f"- {tier}: " + "; ".join(f"{label}: {' '.join(words)}" for label, words in groups.items())
            for tier, groups in tiers.items()
            if groups
        ]
        return [*lines, *outcomes, *([MORE] if misses and lines else [])]


@lru_cache(maxsize=64)
def _read(line: str) -> tuple[Mention, ...]:
    for tier in TIER_WEIGHTS:
        if line.startswith(f"- {tier}: "):
            return tuple(_read_tier(line.removeprefix(f"- {tier}: "), tier))
    return best(in_text(line, "Mentioned"), _STORED_VALUES)


def _read_tier(text: str, tier: Tier) -> Iterator[Mention]:
    label, groups, place = "value", 0, 0
    for quoted, word in _WORD.findall(text):
        if word.endswith(":"):
            label, groups, place = word[:-1], groups + 1, 0
            continue
        if is_secret_name(label):
            continue
        value = quoted or word.removesuffix(";")
        weight = TIER_WEIGHTS[tier] * field_weight(value, label) / (1 + groups / 30 + place / 12)
        yield Mention(value, label, tier, STORED_WEIGHT / (1 + place) if label == STORED_LABEL else weight)
        place += 1
