"""Turns a budget in the provider's tokens into a limit in turnkeep's own, and learns how from the provider's usage.

Theory of operation
===================

turnkeep counts in o200k_base, and every cut and commit is planned in that count. A provider counts more, in two ways.
Its tokenizer and its framing make every message longer, by some *rate*. And its request holds an *overhead* that
turnkeep never sees, such as a system prompt or tools that the host adds afterwards:

    provider's tokens = overhead + rate * turnkeep's tokens

A Scale is that line, for one model. A context's *limit* is where the line meets the budget, less some headroom, since
the rate differs from one text to the next. Until there is any usage, the rate is the margin of the model's family.

Learning
--------
A reply with usage gives a Sample: what turnkeep counted for the request, and what the provider did. A new line always
goes through the newest Sample, so it is the more exact the nearer a context is to its limit, which is when it matters.
Its slope comes from the recent Sample that lies farthest away. While the evidence is thin the slope leans to the safe
side: steep if the context has room to grow, and shallow if it has to shrink.

Why the cut stays put
---------------------
A new limit moves the cut, and costs the host its prompt cache. So the Scale in force is kept for as long as the newest
line says that a full context would take between `_EMPTIEST` and `_FULLEST` of the budget. A new one aims between the
two. It is stored in the session's meta, so every process has the same limit, and a rewind does not forget it.

Figures that are not believed
-----------------------------
Some figures are not the size of one request: a running total, the sum over a provider's own tool loop, a proxy's zero.
`is_plausible` keeps those out. One that gets in does no lasting harm, as the next Sample takes the line back.
"""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from msgspec.structs import replace

from turnkeep.core.persistent import Persistent

_EMPTIEST, _AIM, _FULLEST = 0.85, 0.91, 0.96  # shares of the budget
_LEAST_SHARE = 0.05  # of the budget: the least that any overhead leaves
_MOST_RATE = 3.0
_STEEP, _SHALLOW = 2.0, 1.0  # the slopes that thin evidence leans to,
_LEANING_TOKENS = 100  # with the weight of this much evidence
_SLACK_TOKENS = 100  # what framing alone may add to a request, or to a step in it


class Sample(NamedTuple):
    """One request's size, by both counts."""

    ours: int
    theirs: int


class Scale(Persistent, frozen=True):
    """What a session has learned of one model's counting."""

    model: str = ""  # empty if the host has named none
    rate: float = 1.0
    overhead: int = 0
    sample: tuple[int, int] | None = None  # the one that the line goes through; None if the rate is only a margin
    window: int | None = None  # the most that a request may have, as a refusal said, in the provider's tokens
    ceiling: int | None = None  # the same in turnkeep's tokens, after a refusal that gave no figures

    def theirs(self, ours: int) -> int:
        """What the provider is expected to count for a request."""
        return self.overhead + ceil(ours * self.rate)

    def room(self, budget: int) -> int:
        """The provider's tokens that a request may have."""
        return min(budget, self.window or budget)

    def limit(self, budget: int) -> int:
        """The most that a context may have, in turnkeep's tokens."""
        return self.ours(budget, _AIM if self.sample else 1.0)

    def ours(self, budget: int, share: float = 1.0) -> int:
        """turnkeep's tokens that make a request of `share` of the budget."""
        room = self.room(budget)
        free = room * share
        if self.overhead < room:  # else no context could keep the budget, which must be meant for the messages alone
            free = max(free - self.overhead, room * _LEAST_SHARE)
        ours = max(1, int(free / self.rate))
        return min(ours, self.ceiling or ours)


def is_plausible(sample: Sample, previous: Sample | None, budget: int) -> bool:
    """Whether `sample` can be the size of one request. `previous` is the one before, believed or not."""
    if sample.theirs < sample.ours / 2:
        return False
    if sample.theirs > sample.ours * _MOST_RATE + budget:  # an overhead beyond the budget needs a second witness
        return previous is not None and _longest_stretch(sample, [previous])[0] > 0
    if previous is None or previous.theirs < previous.ours / 2:
        return True
    # A running total grows by a whole request each time. So may a real overhead, but only once: the next is believed.
    growth = sample.theirs - previous.theirs
    explained = max(0, sample.ours - previous.ours) * 2.2 + _SLACK_TOKENS
    return growth <= explained or growth < sample.ours * 0.9


def learned(scale: Scale, sample: Sample, recent: Sequence[Sample], budget: int) -> Scale:
    """The Scale to use after `sample`. It is `scale` itself while that still serves."""
    line = line_through(scale, sample, recent, budget)
    if scale.sample is None:
        return line
    limit = replace(scale, ceiling=None).limit(budget)
    if line.ours(budget, _FULLEST) >= min(limit, scale.ceiling or limit) and line.ours(budget, _EMPTIEST) <= limit:
        return scale
    return line


def line_through(scale: Scale, sample: Sample, recent: Sequence[Sample], budget: int) -> Scale:
    """`scale` with the line that the evidence now gives."""
    room = scale.room(budget)
    others = [*recent, Sample(*scale.sample)] if scale.sample else recent
    run, rise = _longest_stretch(sample, others)
    if sample.theirs <= room:
        rate = _leaning(run, rise, _STEEP)
    else:
        rate = _leaning(run, rise, _SHALLOW)
        if not run:  # but not so shallow that a guess leaves the messages no room
            rate = max(rate, (sample.theirs - room / 2) / max(sample.ours, 1))
    with_no_overhead = _leaning(sample.ours, sample.theirs, _STEEP)
    rate = round(max(1.0, min(rate, with_no_overhead, _MOST_RATE)), 3)
    overhead = max(0, ceil(sample.theirs - sample.ours * rate))
    return replace(scale, rate=rate, overhead=overhead, sample=(sample.ours, sample.theirs))


def _longest_stretch(sample: Sample, others: Sequence[Sample]) -> tuple[int, int]:
    """How far `sample` is, by each count, from the farthest other that could lie on one line with it."""
    longest = (0, 0)
    for other in others:
        smaller, larger = sorted((sample, other))
        run, rise = larger.ours - smaller.ours, larger.theirs - smaller.theirs
        if run / 2 <= rise <= run * _MOST_RATE:
            longest = max(longest, (run, rise))
    return longest


def _leaning(run: int, rise: int, towards: float) -> float:
    return (rise + towards * _LEANING_TOKENS) / (run + _LEANING_TOKENS)
