"""Making a session's conversation a host's list of messages, and asking how far it is that already."""

from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from turnkeep.core import requests
from turnkeep.core.errors import Conflict, unexpected_last
from turnkeep.core.formats.earlier import ELSEWHERE
from turnkeep.core.messages.drafts import Draft
from turnkeep.core.messages.message import Message
from turnkeep.core.operations.append import after_writing, append
from turnkeep.core.operations.branches import Replacement, branch_messages
from turnkeep.core.operations.history import last_message_id, message_at, message_named, messages_after, restore
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.results import Compared, Synced
from turnkeep.core.store.records import LOST, Branch
from turnkeep.core.sync.align import Match, extend, reuse, staying_pins
from turnkeep.core.sync.aligner import StoredLine
from turnkeep.core.sync.branches import serials_of
from turnkeep.core.sync.normal_form import Form, stored_form
from turnkeep.core.sync.opening import Opening, find_opening

_PAGE_MESSAGES = 2000
_MAX_BRANCHES_TRIED = 8  # the newest of those that depart where a list does
_BRANCH_OPENING_MESSAGES = 256


class _Aligned(NamedTuple):
    ids: list[str]  # of the list's messages before the point of departure
    seq: int  # of the last stored message before it
    leaving: int  # how many stored messages come after it
    opening: Opening


def compare(session: OpenSession, request: requests.Compare) -> Compared:
    aligned = _align(session, request)
    return Compared(
        matched=len(aligned.ids),
        message_ids=aligned.ids,
        leaving=aligned.leaving,
        last_message_id=last_message_id(session.store),
    )


def sync(session: OpenSession, request: requests.Sync) -> Synced:
    store = session.store
    ids, seq, leaving, opening = _align(session, request)
    matched = len(ids)
    drafts = request.drafts(matched)
    last_id = last_message_id(store)
    expected = request.expect_last
    # A sync that finds its work done may be the retry of the one that did it.
    if expected is not None and expected != (last_id or "") and (drafts or leaving):
        raise unexpected_last(expected, last_id)

    added = 0
    branch_id = None
    returning = _returning_branch(session, request, matched, seq)
    if leaving or returning:
        change = Replacement(session, seq)
        if returning:
            _resume(session, change, request, returning, ids)
        added = _refill(session, change, request, drafts, ids)
        _check_ids(session, seq, change.messages, drafts, matched)
        branch_id = change.store()
        last_id = last_message_id(store)
        after_writing(session)
    elif drafts:
        head = session.state.head
        _check_ids(session, head, (), drafts, matched)
        redactions = session.state.meta.redactions
        appended = append(session, requests.Append(drafts, receipt=_receipt(request), learns=False))
        if session.state.meta.redactions == redactions:  # else a reply was masked after the aligner took it
            _learn_appended(session, request, opening, head, appended.message_ids)
        ids += appended.message_ids
        added = appended.added
        last_id = ids[-1]
    else:
        store.repair()
        store.confirm()
    return Synced(session_id=session.key.id, message_ids=ids, last_message_id=last_id, added=added, branch_id=branch_id)


def _receipt(request: requests.Sync) -> str | None:
    return ELSEWHERE if request.made_elsewhere else None


def _align(session: OpenSession, request: requests.Compare | requests.Sync) -> _Aligned:
    aligner = session.aligner
    aligner.take(request.messages, request.format, session.recogniser())
    after = 0 if request.after is None else message_named(session.store, request.after).seq
    line = _line_after(session, after)
    start = line.position_after(after)
    opening = Opening(0, start)
    if request.mode == "auto":
        opening = find_opening(aligner, start, keep_steps=request.keep_steps)
    match, ids = aligner.match(*opening, keep_steps=request.keep_steps)
    system_ids = [line.ids[line.places[form.marks[0]][-1]] for form in aligner.sent.forms[: opening.sent]]
    seq = line.seqs[match.stored - 1] if match.stored > start else after
    return _Aligned(system_ids + ids, seq, len(line.forms) - match.stored, opening)


def _line_after(session: OpenSession, seq: int) -> StoredLine:
    """Brings the aligner's knowledge of the session up to date, from `seq` on at least."""
    store, state, aligner = session.store, session.state, session.aligner
    line, meta = aligner.line, state.meta
    departure = meta.departure
    if departure and (departure.old, departure.new) == (line.incarnation, meta.incarnation):
        line.cut(departure.seq)
        line.incarnation = meta.incarnation
        aligner.forget_matches()
    if meta.incarnation == LOST or line.incarnation != meta.incarnation or not _still_ends(session, line, seq):
        line = aligner.line = StoredLine(meta.incarnation, seq)
        aligner.forget_matches()
    while line.end < state.head:
        page = messages_after(store, line.end, _PAGE_MESSAGES)
        if not page:
            break
        for message, form in zip(page, _forms(session, page), strict=True):
            line.add(message.seq, message.id, form)
    return line


def _still_ends(session: OpenSession, line: StoredLine, seq: int) -> bool:
    """Whether it reaches back to `seq`, and damage has not taken its last message from the live log."""
    if not line.start <= min(seq, line.end) or line.end > session.state.head:
        return False
    if not line.ids or line.seqs[-1] <= session.state.archived:
        return True
    last = message_at(session.store, line.seqs[-1], reasoning=True)
    return last is not None and last.id == line.ids[-1]


def _learn_appended(session: OpenSession, request: requests.Sync, opening: Opening, head: int, ids: list[str]) -> None:
    """Tells the aligner what was just appended after `head`, which spares the next call reading it back."""
    aligner = session.aligner
    if aligner.line.end != head:
        return
    for seq, (id, form) in enumerate(zip(ids, aligner.sent.forms[-len(ids) :], strict=True), head + 1):
        aligner.line.add(seq, id, form)
    aligner.match(*opening, keep_steps=request.keep_steps)


def _returning_branch(session: OpenSession, request: requests.Sync, start: int, seq: int) -> Branch | None:
    """A branch from `seq` that the list goes on with from `start`, as when a user flips back to an earlier reply."""
    store, sent = session.store, session.aligner.sent.forms
    if len(sent) - start < 2 or seq not in _branch_seqs(session):
        return None
    candidates = [branch for branch in store.branches() if branch.seq == seq]
    best, most = None, 0
    for branch in candidates[::-1][:_MAX_BRANCHES_TRIED]:
        serials = list(islice(serials_of(branch), _BRANCH_OPENING_MESSAGES))
        match = Match(start, 0)
        extend(match, sent, _forms(session, branch_messages(store, serials, ())), keep_steps=request.keep_steps)
        if len(match.holders) > most:
            best, most = branch, len(match.holders)
    return best


def _branch_seqs(session: OpenSession) -> frozenset[int]:
    """Where branches depart. They change only with the incarnation."""
    aligner, meta = session.aligner, session.state.meta
    if aligner.branch_seqs[0] != meta.incarnation:
        aligner.branch_seqs = (meta.incarnation, frozenset(branch.seq for branch in session.store.branches()))
    return aligner.branch_seqs[1]


def _forms(session: OpenSession, messages: Sequence[Message]) -> list[Form]:
    return [stored_form(restore(session.store, message)) for message in session.clock.paced(messages)]


def _resume(session: OpenSession, change: Replacement, request: requests.Sync, branch: Branch, ids: list[str]) -> None:
    """Gives `change` as much of the branch as the list goes on with, and adds their ids to `ids`."""
    messages = branch_messages(session.store, list(serials_of(branch)), change.old)
    match = Match(len(ids), 0)
    extend(match, session.aligner.sent.forms, _forms(session, messages), keep_steps=request.keep_steps)
    for message in messages[: match.stored]:
        change.keep(message)
    ids.extend(messages[position].id for position in match.holders)


def _refill(
    session: OpenSession, change: Replacement, request: requests.Sync, drafts: Sequence[Draft], ids: list[str]
) -> int:
    """Gives `change` the rest of the list, and adds their ids to `ids`. Returns how many were not stored before."""
    sent = session.aligner.sent.forms
    first = len(sent) - len(drafts)
    taken = {message.id for message in change.messages}
    left = [message for message in change.old if message.id not in taken]
    forms = _forms(session, left)
    blocks = list(reuse(sent, len(ids), forms, keep_steps=request.keep_steps))
    reused = {position for block in blocks for position in block.stored}
    pins = deque(staying_pins(forms, reused))
    reused_pins = deque(position for position in sorted(reused) if forms[position].is_apart)  # still to come
    starts = {block.sent.start: block for block in blocks}

    added = 0
    while len(ids) < len(sent):
        at = len(ids)
        while pins and not (sent[at].uses_tools and sent[at].role != "assistant"):  # never before a call's result
            if reused_pins and reused_pins[0] < pins[0]:  # the last version of a name holds it, so order matters
                break
            change.keep(left[pins.popleft()])
        if at in starts:
            for position in starts[at].stored:
                change.keep(left[position])
                if forms[position].is_apart:
                    reused_pins.remove(position)
            ids.extend(left[position].id for position in starts[at].holders())
        else:
            ids.append(change.add(drafts[at - first], _receipt(request)))
            added += 1
    for position in pins:
        change.keep(left[position])
    return added


def _check_ids(session: OpenSession, seq: int, tail: Sequence[Message], drafts: Sequence[Draft], first: int) -> None:
    """Refuses an id that the host gave, if the conversation would then have it twice."""
    given = {draft.id: index for index, draft in enumerate(drafts, first) if draft.id}
    seen = set()
    ids = [message.id for message in tail] or [draft.id for draft in drafts if draft.id]
    for id in ids:
        if id in given:
            holder = session.store.find(id)
            if id in seen or (holder and holder.seq <= seq):
                raise Conflict(f"messages[{given[id]}]: id {id!r} is taken by another message", index=given[id], id=id)
            seen.add(id)
