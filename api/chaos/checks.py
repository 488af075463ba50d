"""Holds what a read returned against one state of the reference model. Each returns what is wrong, if anything."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise, takewhile

from turnkeep.chaos.model import REFUSED, THOUGHT, ids_given, is_by_model_alone
from turnkeep.chaos.reference import State
from turnkeep.chaos.report import Broken
from turnkeep.chaos.secrets import secret_of
from turnkeep.core.messages import tokens
from turnkeep.core.results import Context, Page
from turnkeep.core.values import Json

Sent = Mapping[str, Json]  # by id, which is also the first word of each one's content

PINNED, QUERY, REPLY, CALL, RESULT = "pqact"  # the first letter of an id

_QUOTED = re.compile(r'^- User(?: \(asked "[^"]*"\))?: (\w\S*)', re.MULTILINE)
_SHORTEST_TOKENS = 100  # more than any of the workload's messages needs, once shortened


def faithful(state: State, ids: Iterable[str]) -> Broken | None:
    """Nothing that has been set aside is among `ids`."""
    left = {id for aside in state.branches for id in aside.ids}.difference(state.ids).intersection(ids)
    return Broken("Faithful", f"[{' '.join(sorted(left))}] left the conversation, and came back") if left else None


def history(state: State, page: Page, sent: Sent, *, lost_power: bool) -> Broken | None:
    if tuple(page.message_ids) != state.ids:
        lost = lost_power and not set(state.ids) <= set(page.message_ids)
        detail = f"the history is [{' '.join(page.message_ids)}], and should be [{' '.join(state.ids)}]"
        return faithful(state, page.message_ids) or Broken("Durable" if lost else "Lossless", detail)
    for id, message in zip(page.message_ids, page.messages, strict=True):
        if message != {key: value for key, value in sent[id].items() if key != "reasoning_content"}:
            return Broken("Lossless", f"{id} came back changed")
    return None


def ample_context(state: State, context: Context) -> Broken | None:
    """For the native format, with room for everything."""
    shown = [message["id"] for message in context.messages if message.get("message_kind") != "checkpoint"]
    visible = state.visible
    unfaithful = faithful(state, [*shown, *ids_given(context.latest_archive_overview)])
    if unfaithful:
        return unfaithful
    if shown != [id for id in visible if id in shown]:
        return Broken("Visible", f"the context [{' '.join(shown)}] is no part of [{' '.join(visible)}]")
    if context.covered_through and context.covered_through not in visible:
        return Broken("Visible", f"the overview goes through {context.covered_through}, which is gone")
    overview, covered = context.latest_archive_overview, _covered(visible, context)
    given = ids_given(overview)
    if REFUSED in overview or not given <= set(covered):
        return Broken("Visible", f"the overview holds what it should not: {overview!r}")
    if THOUGHT in overview:
        return Broken("Private", "the overview holds reasoning")
    untrue = _untrue(overview, visible)
    if untrue:
        return untrue
    accounted = {*shown, *state.may_hide, *(given if is_by_model_alone(overview) else covered)}
    missing = [id for id in visible if id not in accounted]
    if missing:
        return Broken("Visible", f"[{' '.join(missing)}] are neither in the context nor behind its overview")
    unquoted = [
        id for id in covered if id[0] == QUERY and id not in {*state.may_hide, *shown, *_QUOTED.findall(overview)}
    ]
    if unquoted:
        return Broken("True", f"with room for everything, the overview lacks the user's [{' '.join(unquoted)}]")
    missing = [id for id in _essential(state, context) if id not in shown]
    if missing:
        return Broken("Whole", f"the context lacks [{' '.join(missing)}]")
    for before, id in pairwise(visible):
        if id[0] == RESULT and id.partition("-")[2] == before and (id in shown) != (before in shown):
            return Broken("Whole", f"only one of {before} and {id} is in the context")
    return None


def fitted_context(state: State, context: Context, budget: int) -> Broken | None:
    """For OpenAI's format, at any budget."""
    texts = [_text(message) for message in context.messages]
    size = max(context.estimated_tokens, sum(map(tokens.count, texts)))
    if size > budget:
        return Broken("Bounded", f"a context of {size} tokens was given for a budget of {budget}")
    waiting: list[str] = []
    for message in context.messages:
        if message["role"] == "tool" and message["tool_call_id"] in waiting:
            waiting.remove(message["tool_call_id"])
        elif waiting or message["role"] == "tool":
            return Broken("Whole", "a call and its result are apart")
        else:
            waiting = [call["id"] for call in message.get("tool_calls", ())]
    if waiting:
        return Broken("Whole", "a call has no result")
    visible = state.visible
    untrue = _untrue(context.latest_archive_overview, visible)
    if untrue:
        return untrue
    gone = [one.message_id for one in context.recalled if one.message_id not in visible]
    if gone:
        return Broken("Faithful", f"[{' '.join(gone)}] were recalled, and are no part of [{' '.join(visible)}]")
    unmasked = [id for id in sorted(state.masked) if any(secret_of(id) in text for text in texts)]
    if unmasked:
        return Broken("Private", f"the secrets of [{' '.join(unmasked)}] were redacted, and are in a context")
    words = {word for text in texts for word in text.split()}
    # A result that stays may name a call that has left.
    unfaithful = faithful(state, words.difference(id.partition("-")[2] for id in state.ids))
    if unfaithful:
        return unfaithful
    lacks = [id for id in _essential(state, context) if id not in words]
    if len(lacks) > min(context.stats.shortened_messages, len(context.messages)):  # shortening may take a first word
        return Broken("Whole", f"at a budget of {budget}, the context lacks [{' '.join(lacks)}]")
    return None


def refusal(state: State, minimum: int) -> Broken | None:
    """A budget may be too small only for what must be shown: pinned messages, a query, and a Step."""
    if minimum > _SHORTEST_TOKENS * (3 + sum(id[0] == PINNED for id in state.ids)):
        return Broken("Bounded", f"a budget was refused, for a minimum of {minimum}")
    return None


def extends(earlier: Sequence[Json], later: Sequence[Json]) -> bool:
    return list(later[: len(earlier)]) == list(earlier)


def _untrue(overview: str, visible: Sequence[str]) -> Broken | None:
    """What an overview quotes as the user's must be queries of this conversation, each once and in their order."""
    quoted = _QUOTED.findall(overview)
    queries = [id for id in visible if id[0] == QUERY and id in quoted]
    if quoted != queries:
        return Broken("True", f"the overview quotes [{' '.join(quoted)}] as the user's, for [{' '.join(queries)}]")
    return None


def _covered(visible: Sequence[str], context: Context) -> Sequence[str]:
    return visible[: visible.index(context.covered_through) + 1] if context.covered_through in visible else ()


def _essential(state: State, context: Context) -> list[str]:
    """Pinned messages, the newest query and the newest Step."""
    visible = state.visible
    gone = {*_covered(visible, context), *state.may_hide}
    query = [id for id in visible if id[0] == QUERY][-1:]
    step = [id for id in takewhile(lambda id: id[0] != QUERY, reversed(visible)) if id[0] in (REPLY, CALL)][:1]
    kept = [id for id in query if state.anchored or id not in gone] + [id for id in step if id not in gone]
    return [id for id in visible if id[0] == PINNED] + kept


def _text(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)
