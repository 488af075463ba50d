"""Appending. Requests that arrive together are written as one batch, and share one fsync."""

import logging
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from turnkeep.core import requests
from turnkeep.core.commit.tool_outputs import recounted, set_aside
from turnkeep.core.errors import Conflict
from turnkeep.core.messages.drafts import Draft, digest_of
from turnkeep.core.messages.message import Message, infer_kind
from turnkeep.core.messages.parts import Reasoning, Result, message_tokens
from turnkeep.core.operations.commit import auto_commit_due, commit
from turnkeep.core.operations.describe import pending_tokens
from turnkeep.core.operations.history import restore
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.operations.reconcile import leave_idle_hint
from turnkeep.core.results import Appended
from turnkeep.core.store.snapshot import Output

_logger = logging.getLogger("turnkeep")


def append(session: OpenSession, request: requests.Append) -> Appended:
    [answer] = append_together(session, [request])
    if isinstance(answer, Conflict):
        raise answer
    return answer


def append_together(session: OpenSession, appends: Sequence[requests.Append]) -> list[Appended | Conflict]:
    """An answer for each. One that is refused does not stop the others."""
    store, state = session.store, session.state
    if state.needs_repair:
        store.repair()
    batch = _Batch(session)
    receipts = [batch.take(request.drafts) for request in appends]
    if batch.messages:
        if state.trigger and not state.idle_hinted:
            leave_idle_hint(session)
        store.append(state.version, batch.messages, batch.outputs)
    else:
        store.confirm()

    live_count, pending = len(state.live.messages), pending_tokens(state)
    if state.trigger and _commit_if_due(session):
        live_count, pending = len(state.live.messages), pending_tokens(state)
    answers: list[Appended | Conflict] = []
    for receipt in receipts:
        if isinstance(receipt, Conflict):
            answers.append(receipt)
        else:
            answers.append(
                Appended(
                    session_id=session.key.id,
                    message_ids=receipt.ids,
                    added=receipt.added,
                    message_count=live_count,
                    pending_tokens=pending,
                )
            )
    return answers


def _commit_if_due(session: OpenSession) -> bool:
    """Returns whether it archived anything. The append is already durable, so a commit that fails must not fail it."""
    state = session.state
    request = auto_commit_due(session)
    if request:
        try:
            return commit(session, request, "size").archived
        except Exception as error:
            session.effects.recover_from(error)
    elif not session.warned_of_size and state.trigger and state.trigger.is_outgrown(state.live):
        session.warned_of_size = True
        _logger.warning("session %r: what must stay live is over the auto commit threshold", session.key.id)
    return False


class _Receipt(NamedTuple):
    ids: list[str]
    added: int  # how many of them were new


class _Batch:
    """Turns drafts into the messages of one write: it gives each its place, and stores large outputs aside."""

    __slots__ = ("digests", "had_query", "messages", "now", "outputs", "prefix", "state", "store")

    def __init__(self, session: OpenSession) -> None:
        self.store = session.store
        self.state = session.state
        self.prefix = session.contexts.prefix  # the context just read, in which any signed reasoning here was made
        self.now = session.clock.now()
        self.had_query = session.state.had_query
        self.messages: list[Message] = []
        self.outputs: list[Output] = []
        self.digests: dict[str, str | None] = {}  # of the ids that this write adds

    def take(self, drafts: Sequence[Draft]) -> _Receipt | Conflict:
        """Takes all of one request or, if an id in it belongs to other content, none."""
        new: dict[str, str | None] = {}
        for index, draft in enumerate(drafts):
            if draft.id is None:
                continue
            known = new.get(draft.id) or self.digests.get(draft.id) or self._stored_digest(draft.id)
            if known is None:
                new[draft.id] = draft.digest
            elif known != draft.digest:
                problem = f"messages[{index}]: id {draft.id!r} is taken by a message with other content"
                return Conflict(problem, index=index, id=draft.id)
        self.digests.update(new)

        before = len(self.messages)
        ids = []
        for draft in self.store.clock.paced(drafts):
            if draft.id is None or new.pop(draft.id, None):
                ids.append(self._add(draft))
            else:
                ids.append(draft.id)
        return _Receipt(ids, len(self.messages) - before)

    def _stored_digest(self, id: str) -> str | None:
        message = self.store.find(id)
        if message is None:
            return None
        return message.digest or digest_of(message.format, restore(self.store, message).body)

    def _add(self, draft: Draft) -> str:
        state, parts, fields = self.state, draft.parts, draft.fields
        seq = state.head + len(self.messages) + 1
        id = draft.id or f"{state.id_prefix}{seq:x}"
        if not self.had_query:
            if draft.role == "system":
                fields = {"pinned": True} | fields
            self.had_query = (fields.get("message_kind") or infer_kind(draft.role, parts)) == "user_query"

        large = []  # which of its results
        results = 0
        for part in parts:
            if type(part) is Result:
                if state.limits.exceeded_by(part.text):
                    large.append(results)
                results += 1
            elif type(part) is Reasoning and part.signed:
                fields = fields | {"prefix": self.prefix}

        tokens = 0 if large else message_tokens(parts)  # a large output is not counted, only its preview
        message = Message(
            seq, id, draft.role, draft.format, draft.body, tokens, self.now, digest=draft.digest, **fields
        )
        message.with_parts(parts)
        if large:
            message = recounted(self._with_previews(message, large))
        self.messages.append(message)
        return id

    def _with_previews(self, message: Message, results: list[int]) -> Message:
        for index in results:
            earlier = chain(reversed(self.messages), reversed(self.state.live.messages))
            moved = set_aside(message, index, earlier, self.state.limits)
            if moved:
                message, aside = moved
                self.outputs.append(Output.of(aside))
        return message
