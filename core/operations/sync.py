"""Making a session's conversation a host's list of messages, and asking how far it is that already."""

from collections.abc import Sequence
from typing import NamedTuple

from turnkeep.core import requests
from turnkeep.core.errors import Conflict, unexpected_last
from turnkeep.core.messages.drafts import Draft
from turnkeep.core.messages.message import Message
from turnkeep.core.operations.append import after_writing, append
from turnkeep.core.operations.branches import Replacement
from turnkeep.core.operations.history import last_message_id, message_at, message_named, messages_after, restore
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.results import Compared, Synced
from turnkeep.core.store.records import LOST
from turnkeep.core.sync.align import reuse
from turnkeep.core.sync.aligner import StoredLine
from turnkeep.core.sync.normal_form import form_of
from turnkeep.core.sync.opening import Opening, find_opening

_PAGE_MESSAGES = 2000


class _Aligned(NamedTuple):
    ids: list[str]  # of the list's messages before the point of departure
    seq: int  # of the last stored message before it
    leaving: int  # how many stored messages come after it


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
    ids, seq, leaving = _align(session, request)
    matched = len(ids)
    drafts = request.drafts(matched)
    last_id = last_message_id(store)
    expected = request.expect_last
    # A sync that finds its work done may be the retry of the one that did it.
    if expected is not None and expected != (last_id or "") and (drafts or leaving):
        raise unexpected_last(expected, last_id)

    added = 0
    branch_id = None
    if leaving:
        change = Replacement(session, seq)
        added = _refill(session, change, request, drafts, ids)
        _check_ids(session, seq, change.messages, drafts, matched)
        branch_id = change.store()
        last_id = last_message_id(store)
        after_writing(session)
    elif drafts:
        _check_ids(session, session.state.head, (), drafts, matched)
        appended = append(session, requests.Append(drafts))
        ids += appended.message_ids
        added = appended.added
        last_id = ids[-1]
    else:
        store.repair()
        store.confirm()
    return Synced(session_id=session.key.id, message_ids=ids, last_message_id=last_id, added=added, branch_id=branch_id)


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
    return _Aligned(system_ids + ids, seq, len(line.forms) - match.stored)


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
        line.add(restore(store, message) for message in session.clock.paced(page))
    return line


def _still_ends(session: OpenSession, line: StoredLine, seq: int) -> bool:
    """Whether it reaches back to `seq`, and damage has not taken its last message from the live log."""
    if not line.start <= min(seq, line.end) or line.end > session.state.head:
        return False
    if not line.ids or line.seqs[-1] <= session.state.archived:
        return True
    last = message_at(session.store, line.seqs[-1], reasoning=True)
    return last is not None and last.id == line.ids[-1]


def _refill(
    session: OpenSession, change: Replacement, request: requests.Sync, drafts: Sequence[Draft], ids: list[str]
) -> int:
    """Gives `change` the rest of the list, and adds their ids to `ids`. Returns how many were not stored before."""
    first = len(ids)
    whole = (restore(session.store, message) for message in change.old)
    left = [form_of(message.role, message.parts, message.body) for message in whole]
    added = 0

    def add_until(stop: int) -> int:
        new = drafts[len(ids) - first : stop - first]
        ids.extend(change.add(draft) for draft in new)
        return len(new)

    for block in reuse(session.aligner.sent.forms, first, left, keep_steps=request.keep_steps):
        added += add_until(block.sent.start)
        for position in block.stored:
            change.keep(change.old[position])
        ids.extend(change.old[position].id for position in block.holders())
    return added + add_until(len(request.messages))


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
