"""All that the inspector shows of a session at once. It is one request, so that its parts cannot disagree."""

import hashlib
from dataclasses import dataclass

from turnkeep.core.counting.usage import total
from turnkeep.core.errors import BudgetTooSmall
from turnkeep.core.formats import FORMATS, FormatName
from turnkeep.core.operations import archives, branches
from turnkeep.core.operations.history import message_at
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.operations.placement import Placement, placement_answered, placement_now, was_passed_on
from turnkeep.core.operations.spans import start_of_reply
from turnkeep.core.operations.timeline import ReadTimeline, Stretch, read_timeline
from turnkeep.core.requests import Ask, ListArchives, ListBranches, ReadContext
from turnkeep.core.results import ArchiveInfo, BranchInfo, Usage
from turnkeep.core.search.recaller import Look, Needs
from turnkeep.core.sync.branches import serials_of
from turnkeep.core.values import encode


@dataclass(frozen=True)
class Inspection:
    stamp: str
    stretch: Stretch
    placement: Placement | str  # or why there is none
    format: str  # that was asked for, or else the session's own
    archives: list[ArchiveInfo]
    branches: list[tuple[int, BranchInfo]]  # each with the seq that it departs after
    redactions: int
    is_unfitted: bool  # the model has yet to get such a context, since the gateway passes the requests on


@dataclass(frozen=True)
class Inspect(Look[Inspection]):
    """With `reply`, the context is the one that the message with that seq answered."""

    timeline: ReadTimeline
    token_budget: int | None = None
    format: FormatName | None = None
    reply: int | None = None


class ReadStamp(Ask[str]):
    """A text that changes whenever an Inspection would. It is cheap enough to ask for every second."""


class ReadBranchUsage(Ask[Usage]):
    """What providers counted for the replies that only branches have. It changes only with the incarnation."""


def inspect(session: OpenSession, request: Inspect) -> Inspection | Needs:
    store = session.store
    stretch = read_timeline(session, request.timeline)
    format = request.format or _own_format(session)
    placement = _placement(session, request, format)
    if isinstance(placement, Needs):
        return placement
    departures = {branch.id: branch.seq for branch in store.branches()}
    return Inspection(
        stamp=_stamp(session),
        stretch=stretch,
        placement=placement,
        format=format,
        archives=archives.list_archives(session, ListArchives()),
        branches=[(departures.get(one.branch_id, 0), one) for one in branches.list_branches(session, ListBranches())],
        redactions=len(session.state.meta.redactions),
        is_unfitted=request.reply is None and was_passed_on(session.state),
    )


def read_stamp(session: OpenSession, request: ReadStamp) -> str:
    session.store.look_at_archives()
    return _stamp(session)


def read_branch_usage(session: OpenSession, request: ReadBranchUsage) -> Usage:
    store = session.store
    serials = {serial for branch in store.branches() for serial in serials_of(branch)}
    return Usage.model_validate(total(message.usage for message in store.shelved(serials)))


def _stamp(session: OpenSession) -> str:
    state = session.state
    return hashlib.blake2b(encode([state.meta, state.head, state.coverage]), digest_size=8).hexdigest()


def _placement(session: OpenSession, request: Inspect, format: str) -> Placement | Needs | str:
    if request.reply is not None:
        reply = start_of_reply(session.store, request.reply)
        if reply is None:
            return f"Message {request.reply:,} is not a reply."
        return placement_answered(session.store, reply, request)
    read = ReadContext.of({"token_budget": request.token_budget, "format": format})
    try:
        return placement_now(session.store, read, request)
    except BudgetTooSmall as error:
        return f"The shortest context takes {error.minimum:,} tokens."


def _own_format(session: OpenSession) -> FormatName:
    """That of the newest message, if a provider takes it."""
    newest = message_at(session.store, session.state.head) if session.state.head else None
    if newest and FORMATS[newest.format].for_provider:
        return newest.format
    return "openai"
