"""Learning how the provider counts, from a reply's usage or from a refusal. `core.counting.scale` has the theory.

A message's `usage` holds the provider's figures. Two more join them if the request that it answers is known:
`estimated_tokens`, which is turnkeep's count of that request, or `doubted_tokens`, which is the same where the
provider's figure was not believed.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

from msgspec.structs import replace

from turnkeep.core import requests
from turnkeep.core.counting.budget import budget_for
from turnkeep.core.counting.models import discards_reasoning, family_margin
from turnkeep.core.counting.receipt import Receipt
from turnkeep.core.counting.scale import Sample, Scale, is_plausible, learned, line_through
from turnkeep.core.counting.usage import Figures
from turnkeep.core.errors import BudgetTooSmall
from turnkeep.core.formats import FORMATS
from turnkeep.core.formats.earlier import ELSEWHERE
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Opaque, Reasoning, part_tokens
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.results import Tightened

_RECENT_MESSAGES = 100  # that are looked through for earlier samples
_MOST_SCALES = 8
_DOUBTS_TO_FORGET = 3  # in a row: the figures that were believed before them were probably no better
_LEAST_CEILING = 1000
_UNSTATED_REPLY_TOKENS = 4096
# What is left of a refused context, at most: if the refusal had figures, if only earlier usage had, and if nothing had.
_KEPT_WITH_FIGURES, _KEPT_WITH_USAGE, _KEPT_BLIND = 0.95, 0.75, 0.55


def take_usage(
    session: OpenSession,
    stored: Sequence[Message],
    new: list[Message],
    usage: Figures,
    receipt: str | None,
    learns: bool,
) -> Scale | None:
    """Puts `usage` on the last of `new`, which will follow the live ones, `stored`. Returns any new Scale to save.

    `learns` is false for an earlier reply in a batch, which is history that was made from none of these contexts.
    """
    state = session.state
    messages = [*stored[-_RECENT_MESSAGES:], *new[-_RECENT_MESSAGES:]]
    earlier = messages[:-1]
    if earlier and _is_same_reply(earlier[-1], messages[-1]):
        counted = [message.usage for message in earlier if message.usage and _is_same_reply(message, messages[-1])]
        if counted:  # each block of a streamed reply repeats the figures, with more output
            more = usage.get("output_tokens", 0) - sum(figures.get("output_tokens", 0) for figures in counted)
            new[-1] = _with_usage(new[-1], {"output_tokens": max(more, 0)})
            return None

    reply = [messages[-1], *takewhile(lambda m: m.role == "assistant" and not m.usage, reversed(earlier))]
    answered = _answered(session, messages[: -len(reply)], receipt, messages[-1].format) if learns else None
    if answered:
        budget, model = answered.budget, answered.model
    else:
        budget, model = budget_for(state.config, state.meta.scales).tokens, ""
    scale = after = budget_for(state.config, state.meta.scales, model=model).scale

    if answered and usage.get("input_tokens") and not _is_summed(usage, reply):
        sample = Sample(answered.ours, usage["input_tokens"])
        believed, judged = _samples(earlier)
        if is_plausible(sample, judged[-1] if judged else None, budget):
            usage = usage | {"estimated_tokens": sample.ours}
            after = learned(scale, sample, judged, budget)
        else:
            usage = usage | {"doubted_tokens": sample.ours}
            last = judged[1 - _DOUBTS_TO_FORGET :]
            is_inflated = sample.theirs > sample.ours
            if scale.sample and is_inflated and len(last) == _DOUBTS_TO_FORGET - 1 and not set(last) & set(believed):
                after = replace(scale, rate=max(scale.rate, family_margin(scale.model)), overhead=0)
    new[-1] = _with_usage(new[-1], usage)
    if "doubted_tokens" not in usage and usage.get("requests", 1) == 1:
        _charge_hidden_reasoning(new, reply, usage, after.rate, budget)
    if discards_reasoning(model or state.config.model):
        _let_reasoning_lapse(new, len(reply))
    return None if after == scale else after


def save_scale(session: OpenSession, scale: Scale) -> None:
    state = session.state
    others = [other for other in state.meta.scales if other.model not in (scale.model, "")]
    session.store.save_meta(state.version, replace(state.meta, scales=(*others, scale)[-_MOST_SCALES:]))


def tighten(session: OpenSession, request: requests.Tighten) -> Tightened:
    """Makes later contexts for the model shorter than the one that was refused."""
    state = session.state
    if request.receipt:
        refused: Receipt | None = Receipt.parse(request.receipt)
    else:
        refused = session.contexts.receipt or _receipt_now(session, "openai")
    if refused is None:
        return Tightened(tightened=False)
    scale = budget_for(state.config, state.meta.scales, model=refused.model).scale
    kept = _KEPT_WITH_USAGE if scale.sample else _KEPT_BLIND

    if request.window:
        room = request.window - (request.reply_tokens or min(_UNSTATED_REPLY_TOKENS, request.window // 8))
        if room < request.window // 20:  # the reply that was asked for is what does not fit
            return Tightened(tightened=False)
        scale = replace(scale, window=room)
    if request.input_tokens:
        sample = Sample(refused.ours, request.input_tokens)
        if is_plausible(sample, None, max(refused.budget, request.window or 0)):
            scale = line_through(scale, sample, _samples(state.live.messages[-_RECENT_MESSAGES:])[1], refused.budget)
            if request.window:
                kept = _KEPT_WITH_FIGURES
    elif request.window and refused.ours * kept > request.window:
        kept = 1.0  # the window alone explains the refusal
        scale = replace(scale, rate=max(scale.rate, 1.0 if scale.sample else 1 / _KEPT_BLIND))
    if scale.limit(refused.budget) > refused.ours * kept:
        scale = replace(scale, ceiling=max(int(refused.ours * kept), _LEAST_CEILING))
    if scale.limit(refused.budget) >= refused.ours:
        return Tightened(tightened=False)
    session.store.repair()
    save_scale(session, scale)
    return Tightened(tightened=True)


def _answered(session: OpenSession, before: Sequence[Message], given: str | None, format: str) -> Receipt | None:
    """The request that a reply answers: a context, and what the host put after it. `before` precede the reply."""
    head = session.state.head
    last_reply = max((message.seq for message in before if message.role == "assistant"), default=0)
    if last_reply > head:  # a batch with several replies was not made from this session's contexts
        return None
    receipt = Receipt.parse(given) if given else None
    if receipt is None or not last_reply <= receipt.head <= head:
        receipt = session.contexts.receipt
    if receipt is None or not last_reply <= receipt.head <= head:
        receipt = _receipt_now(session, format)
    if receipt is None:
        return None
    since = sum(message.tokens for message in before if message.seq > receipt.head)
    return receipt._replace(ours=receipt.ours + since)


def _receipt_now(session: OpenSession, format: str) -> Receipt | None:
    """That of the context which a plain read gives, for a host that has not said which it sent."""
    with suppress(BudgetTooSmall):
        return Receipt.parse(session.contexts.read(requests.ReadContext.of({"format": format}), shared=True).receipt)
    return None


def _samples(messages: Sequence[Message]) -> tuple[list[Sample], list[Sample]]:
    """Those that were believed, and all that were judged, in order."""
    believed, judged = [], []
    for message in messages:
        usage = message.usage
        if not usage:
            continue
        if "estimated_tokens" in usage:
            believed.append(Sample(usage["estimated_tokens"], usage["input_tokens"]))
            judged.append(believed[-1])
        elif "doubted_tokens" in usage:
            judged.append(Sample(usage["doubted_tokens"], usage["input_tokens"]))
    return believed, judged


def _is_summed(usage: Figures, reply: Sequence[Message]) -> bool:
    """Whether the figures cover several runs of the model, as they do when the provider ran tools of its own."""
    if usage.get("requests", 1) > 1 or usage.get("server_tool_calls"):
        return True
    blocks = [part.source for message in reply for part in message.parts if type(part) is Opaque and part.source]
    return any(str(block.get("type")).endswith(("_call", "_tool_use")) for block in blocks)


def _charge_hidden_reasoning(
    new: list[Message], reply: Sequence[Message], usage: Figures, rate: float, budget: int
) -> None:
    """A provider shows a summary of its reasoning, or nothing, but counts all of it when that is sent back.

    The charge is turned into turnkeep's tokens, like the rest of a message. Otherwise a stretch with much reasoning
    would teach too low a rate for the text that follows it.
    """
    seqs = {message.seq for message in reply}
    holders = [
        index
        for index in range(max(0, len(new) - len(reply)), len(new))
        if new[index].seq in seqs
        and new[index].prefix != ELSEWHERE  # never sent back
        and any(type(part) is Reasoning for part in new[index].parts)
    ]
    if not holders:
        return
    if "reasoning_tokens" in usage:
        shown = sum(part_tokens(part) for message in reply for part in message.parts if type(part) is Reasoning)
        hidden = int(usage["reasoning_tokens"] / rate) - shown
    else:
        hidden = int(usage.get("output_tokens", 0) / rate) - sum(message.tokens for message in reply)
    share = min(hidden, budget) // len(holders)
    if share > 0:
        for index in holders:
            new[index] = replace(new[index], hidden_tokens=share, tokens=new[index].tokens + share)


def _let_reasoning_lapse(new: list[Message], reply_length: int) -> None:
    for index in range(max(0, len(new) - reply_length), len(new)):
        message = new[index]
        lapsing = sum(part_tokens(part) for part in message.parts if type(part) is Reasoning)
        if lapsing:
            new[index] = replace(message, lapsing_tokens=lapsing).with_parts(message.parts)


def _is_same_reply(earlier: Message, later: Message) -> bool:
    if earlier.role != "assistant" or earlier.format != later.format:
        return False
    return FORMATS[later.format].same_reply(earlier.body, later.body)


def _with_usage(message: Message, usage: Figures) -> Message:
    return replace(message, usage=usage).with_parts(message.parts)
