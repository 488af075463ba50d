"""Replacing the end of a session while keeping what it was, and going back to that. See `core.sync.branches`."""

import math
from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from turnkeep.core import requests
from turnkeep.core.commit.tool_outputs import recounted
from turnkeep.core.errors import not_in_session
from turnkeep.core.messages.drafts import Draft
from turnkeep.core.messages.message import Message, iso_time
from turnkeep.core.operations.append import Batch, after_writing, before_writing
from turnkeep.core.operations.counting import take_usage
from turnkeep.core.operations.history import last_message_id, message_at, messages_after, restore
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.operations.rewind import archives_through, for_the_shelf, live_after, take_back
from turnkeep.core.results import BranchInfo, Synced
from turnkeep.core.store.interface import SessionStore
from turnkeep.core.store.records import Branch, Departure
from turnkeep.core.store.snapshot import Branching
from turnkeep.core.sync.branches import preview_of, rebased, runs_of, serials_of, shared_openings, with_serials

_PREVIEW_MESSAGES = 8  # how far into a branch to look for words


def list_branches(session: OpenSession, request: requests.ListBranches) -> list[BranchInfo]:
    store = session.store
    branches = store.branches()
    shared = shared_openings(branches)
    openings = [_previewed(branch, shared[branch.id]) for branch in branches]
    shelf = {message.serial: message for message in store.shelved({s for serials in openings for s in serials})}
    described = []
    for branch, serials in zip(branches, openings, strict=True):
        texts = (shelf[serial].text for serial in serials if serial in shelf)
        before = message_at(store, branch.seq) if branch.seq else None
        described.append(
            BranchInfo(
                branch_id=branch.id,
                after=before.id if before else None,
                message_count=sum(last - first + 1 for first, last in branch.runs),
                created_at=iso_time(branch.at),
                preview=preview_of(next(filter(None, texts), "")),
            )
        )
    return described


def _previewed(branch: Branch, shared: int) -> list[int]:
    """The serials in which to look for its preview: first those after what it shares with another branch."""
    own = islice(serials_of(branch), shared, shared + _PREVIEW_MESSAGES)
    return [*own, *islice(serials_of(branch), min(shared, _PREVIEW_MESSAGES))]


def switch(session: OpenSession, request: requests.Switch) -> Synced:
    store, id = session.store, request.branch_id
    branch = next((branch for branch in store.branches() if branch.id == id), None)
    if branch is None:
        raise not_in_session("branch", id)
    change = Replacement(session, min(branch.seq, session.state.head))
    serials = list(serials_of(branch))
    ids = [change.keep(message) for message in branch_messages(store, serials, change.old)]
    branch_id = change.store(instead_of=branch)
    if len(ids) < len(serials):
        store.report((id, "some of this branch's messages were missing or unreadable", None, None))
    last_id = last_message_id(store)
    after_writing(session)
    return Synced(session_id=session.key.id, message_ids=ids, last_message_id=last_id, added=0, branch_id=branch_id)


def branch_messages(store: SessionStore, serials: Sequence[int], on_line: Sequence[Message]) -> list[Message]:
    """Those of these serials that are on the shelf or in `on_line`, in order."""
    found = {message.serial: message for message in (*store.shelved(serials), *on_line)}
    return [found[serial] for serial in serials if serial in found]


class Replacement:
    """New messages in place of all after `seq`. Give it each in order, with `keep` or `add`, then call `store`."""

    def __init__(self, session: OpenSession, seq: int) -> None:
        store, state = session.store, session.state
        store.repair()
        self._session = session
        self._seq = seq
        self._branches = store.branches()
        given = max([state.meta.last_serial, *(last for branch in self._branches for _, last in branch.runs)])
        leaving = messages_after(store, seq, state.head, reasoning=True)
        self.old, self._last_serial = with_serials(leaving, given)
        self._on_line = {message.serial for message in self.old}

        self._archives = _archives_that_stand(store, seq)
        before = live_after(store, self._archives, seq)
        self._batch = batch = Batch(session)
        batch.head = seq
        batch.earlier = before
        batch.had_query = store.archives.meta(self._archives).had_query or any(m.kind == "user_query" for m in before)
        batch.id_prefix = f"msg_{session.clock.nonce()[:10]}"  # the seqs come again, and the ids must not
        batch.taken_outputs = {stored.id for message in self.old for stored in message.stored}

    def add(self, draft: Draft, receipt: str | None = None) -> str:
        """Returns its id. `receipt` is as for an append."""
        batch = self._batch
        batch.receipt = receipt
        id = batch.add(draft)
        if draft.usage:
            take_usage(self._session, batch.earlier, batch.messages, draft.usage, None, learns=False)
        return id

    def keep(self, message: Message) -> str:
        """Takes one of `old`, or one from the shelf. Returns its id."""
        batch = self._batch
        seq = batch.head + len(batch.messages) + 1
        # The search index takes a message with the same id, seq and time as proof that all before it is the same too.
        at = max(batch.now, math.nextafter(message.at, math.inf))
        moved = replace(message, seq=seq, at=at, created_at=message.timestamp, batch=None).with_parts(message.parts)
        if message.stored and (seq != message.seq or message.serial not in self._on_line):  # their ids hold the seq
            moved = restore(self._session.store, moved)
        if not moved.stored:
            large = [index for index, result in enumerate(moved.results) if batch.state.limits.exceeded_by(result.text)]
            if large or message.stored:
                moved = recounted(batch.with_previews(moved, large))
        batch.had_query = batch.had_query or moved.kind == "user_query"
        batch.messages.append(moved)
        return moved.id

    @property
    def messages(self) -> Sequence[Message]:
        return self._batch.messages

    def store(self, instead_of: Branch | None = None, removal: tuple[int, str] | None = None) -> str | None:
        """Returns the id of the branch that has what was there, or None if nothing was."""
        session, seq, old, new = self._session, self._seq, self.old, self._batch.messages
        meta = session.state.meta
        branches = [branch for branch in self._branches if branch != instead_of]
        branch_id = None
        if old:
            branch_id = f"br_{session.clock.nonce()[:12]}"
            branches.append(Branch(branch_id, seq, runs_of(message.serial for message in old), session.clock.now()))
        branches = [rebased(branch, seq, old, new) for branch in branches]
        branches = [branch for branch in branches if branch.runs]  # the others are back in the conversation, whole
        if not any(branch.id == branch_id for branch in branches):
            branch_id = None
        staying = {message.serial for message in new if message.serial}
        incarnation = session.clock.nonce()
        departure = Departure(old=meta.incarnation, new=incarnation, seq=seq)
        # What was unpinned stays so, even if the conversation is now shorter than it was then.
        meta = replace(meta, unpins=tuple((id, min(at, seq)) for id, at in meta.unpins))
        meta = replace(meta, redactions=self._batch.redactions, last_removal=removal or meta.last_removal)
        branching = Branching(
            meta=replace(meta, incarnation=incarnation, last_serial=self._last_serial, departure=departure),
            messages=new,
            outputs=self._batch.outputs,
            branches=branches,
            shelve=for_the_shelf(session.store, [message for message in old if message.serial not in staying]),
            unshelve=staying - self._on_line,
        )
        before_writing(session)
        take_back(session, self._archives, seq, branching)
        return branch_id


def _archives_that_stand(store: SessionStore, seq: int) -> int:
    """Those that end at or before `seq`. Unlike a rewind, this keeps a reset that ends there."""
    kept = archives_through(store, seq)
    for number in range(kept + 1, store.state.coverage.count + 1):
        meta = store.archives.meta(number)
        if meta.last_seq > seq:
            break
        if meta.reset:
            kept = number
    return kept
