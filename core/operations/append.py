"""Appending. Requests that arrive together are written as one batch, and share one fsync."""

import logging
from collections.abc import Collection, Sequence
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from turnkeep.core import requests
from turnkeep.core.commit.tool_outputs import Aside, recounted, set_aside
from turnkeep.core.counting.receipt import Receipt
from turnkeep.core.counting.scale import Scale
from turnkeep.core.errors import Conflict, unexpected_last
from turnkeep.core.formats.earlier import ELSEWHERE
from turnkeep.core.messages.drafts import Draft, digest_of
from turnkeep.core.messages.message import Message, infer_kind
from turnkeep.core.messages.parts import Reasoning, Result, message_tokens
from turnkeep.core.operations.answered import fields_of_reply, without_checksums
from turnkeep.core.operations.commit import auto_commit_due, commit
from turnkeep.core.operations.counting import save_scale, take_usage
from turnkeep.core.operations.describe import pending_tokens
from turnkeep.core.operations.history import last_message_id, restore
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.operations.reconcile import leave_idle_hint
from turnkeep.core.redaction.fingerprints import REDACTED
from turnkeep.core.results import Appended
from turnkeep.core.store.records import Redaction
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
    batch = Batch(session)
    outcomes = [batch.take(request) for request in appends]
    if batch.messages:
        before_writing(session)
        if batch.redactions != state.meta.redactions:  # first, so that no crash leaves a mask that a resend would undo
            store.save_meta(state.version, replace(state.meta, redactions=batch.redactions))
        store.append(state.version, batch.messages, batch.outputs)
    else:
        store.confirm()

    live_count, pending = len(state.live.messages), pending_tokens(state)
    is_sound = batch.scale is None or _keep_scale(session, batch.scale)
    if is_sound and state.trigger and after_writing(session):
        live_count, pending = len(state.live.messages), pending_tokens(state)
    answers: list[Appended | Conflict] = []
    for taken in outcomes:
        if isinstance(taken, Conflict):
            answers.append(taken)
        else:
            answers.append(
                Appended(
                    session_id=session.key.id,
                    message_ids=taken.ids,
                    added=taken.added,
                    message_count=live_count,
                    pending_tokens=pending,
                )
            )
    return answers


def _keep_scale(session: OpenSession, scale: Scale) -> bool:
    """Returns whether it could. A failure must not fail the append, and the next usage teaches the same again."""
    try:
        save_scale(session, scale)
    except Exception as error:
        session.effects.recover_from(error)
        return False
    return True


def before_writing(session: OpenSession) -> None:
    """Comes before any write of new messages."""
    if session.state.trigger and not session.state.idle_hinted:
        leave_idle_hint(session)


def after_writing(session: OpenSession) -> bool:
    """Commits if that is due, and returns whether it archived anything. The caller must then leave the store alone.

    The write is already durable, so a commit that fails must not fail it.
    """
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


def _has_the_usage(draft: Draft, drafts: Sequence[Draft]) -> bool:
    """Whether it ends the batch, or no other reply in that has usage."""
    return draft is drafts[-1] or not any(other.usage for other in drafts if other is not draft)


class _Taken(NamedTuple):
    """What a batch has taken of one request."""

    ids: list[str]
    added: int  # how many of them were new


class Batch:
    """Turns drafts into the messages of one write: it gives each its place, and stores large outputs aside."""

    def __init__(self, session: OpenSession) -> None:
        self.session = session
        self.scale: Scale | None = None  # a new one, if usage has called for that
        self.store = session.store
        self.state = session.state
        self.receipt: str | None = None  # that came with the drafts being added
        self.follows_other_rules = False  # they open the conversation, but its system messages did not come with them
        self.recogniser = session.recogniser() if session.state.meta.redactions else None
        self.now = session.clock.now()
        self.had_query = session.state.had_query
        self.head = session.state.head  # the seq that these messages follow
        self.earlier = session.state.live.messages  # the live ones through that seq
        self.id_prefix = session.state.id_prefix
        self.taken_outputs: Collection[str] = ()  # ids of outputs that must outlast this write, should it fail
        self.messages: list[Message] = []
        self.outputs: list[Output] = []
        self.digests: dict[str, str | None] = {}  # of the ids that this write adds

    @property
    def redactions(self) -> tuple[Redaction, ...]:
        """The session's, with what these messages have added to them. They must be saved with the messages."""
        return tuple(self.recogniser.redactions) if self.recogniser else ()

    def take(self, request: requests.Append) -> _Taken | Conflict:
        """Takes all of one request or, if an id in it belongs to other content, none."""
        drafts, expect_last, receipt = request.drafts, request.expect_last, request.receipt
        new: dict[str, str | None] = {}
        for index, draft in enumerate(drafts):
            if draft.id is None:
                continue
            known = new.get(draft.id) or self.digests.get(draft.id) or self._stored_digest(draft.id)
            if known is None:
                new[draft.id] = draft.digest
            elif known not in (draft.digest, REDACTED):
                problem = f"messages[{index}]: id {draft.id!r} is taken by a message with other content"
                return Conflict(problem, index=index, id=draft.id)
        if expect_last is not None:
            is_retry = bool(drafts) and not new and all(draft.id for draft in drafts)
            last_id = self.messages[-1].id if self.messages else last_message_id(self.store)
            if expect_last != (last_id or "") and not is_retry:
                return unexpected_last(expect_last, last_id)
        self.digests.update(new)

        before = len(self.messages)
        self.receipt = receipt
        self.follows_other_rules = not self.had_query and self.head + before > 0
        if receipt == ELSEWHERE:
            receipt = None
        ids = []
        for draft in self.store.clock.paced(drafts):
            if draft.id is None or new.pop(draft.id, None):
                ids.append(self.add(draft))
                if draft.usage:
                    learns = request.learns and _has_the_usage(draft, drafts)
                    scale = take_usage(self.session, self.earlier, self.messages, draft.usage, receipt, learns)
                    self.scale = scale or self.scale
            else:
                ids.append(draft.id)
        return _Taken(ids, len(self.messages) - before)

    def _stored_digest(self, id: str) -> str | None:
        message = self.store.find(id)
        if message is None:
            return None
        return message.digest or digest_of(message.format, restore(self.store, message).body)

    def add(self, draft: Draft) -> str:
        """Returns the new message's id."""
        if self.recogniser:
            if draft.role == "assistant" or self._answers_a_masked_call(draft):
                self.recogniser = self.recogniser.after_sifting(draft, self.now)
            draft = self.recogniser.draft(draft)
        state, parts, fields = self.state, draft.parts, draft.fields
        seq = self.head + len(self.messages) + 1
        id = draft.id or f"{self.id_prefix}{seq:x}"
        if fields and type(fields.get("pinned")) is str:
            fields = fields | {"pinned": True, "pin_name": fields["pinned"]}
        removal = state.meta.last_removal
        if removal and removal[0] == seq - 1:
            fields = fields | {"meets": (removal[1],)}
        if not self.had_query:
            if draft.role == "system":
                fields = {"pinned": True} | fields
            self.had_query = (fields.get("message_kind") or infer_kind(draft.role, parts)) == "user_query"

        if self.receipt and draft.role == "assistant":
            fields = fields | fields_of_reply(state, self.messages, self.receipt)
            if draft.digest == REDACTED and "answered" in fields:
                fields = fields | {"answered": without_checksums(fields["answered"])}

        large = []  # which of its results
        results = 0
        for part in parts:
            if type(part) is Result:
                if state.limits.exceeded_by(part.text):
                    large.append(results)
                results += 1
            elif type(part) is Reasoning and part.signed:
                fields = fields | {"prefix": self._prefix(draft.format)}

        tokens = 0 if large else message_tokens(parts)  # a large output is not counted, only its preview
        message = Message(
            seq, id, draft.role, draft.format, draft.body, tokens, self.now, digest=draft.digest, **fields
        )
        message.with_parts(parts)
        if large:
            message = recounted(self.with_previews(message, large))
        self.messages.append(message)
        return id

    def _answers_a_masked_call(self, draft: Draft) -> bool:
        """Whether it is the result of a tool that may have been given a redacted text."""
        ids = {part.id for part in draft.parts if type(part) is Result}
        if ids:
            for message in chain(reversed(self.messages), reversed(self.earlier)):
                if any(call.id in ids for call in message.calls):
                    return message.digest == REDACTED
        return False

    def _prefix(self, format: str) -> str | None:
        """That of the context in which a reply that is added now was made, as far as it is known."""
        if self.receipt == ELSEWHERE:
            return ELSEWHERE
        if self.head != self.state.head:  # it takes the place of stored messages, so it answers no context of theirs
            return None
        if self.receipt:
            receipt = Receipt.parse(self.receipt)
            if receipt.head == self.head:
                return receipt.prefix
        prefix = self.session.contexts.served.prefix(format)
        if prefix is None and self.follows_other_rules and self.had_query:
            return ELSEWHERE
        return prefix

    def with_previews(self, message: Message, results: list[int]) -> Message:
        for index in results:
            moved = self._set_aside(message, index)
            if moved and moved[1].id in self.taken_outputs:
                moved = self._set_aside(message, index, other_name=f"{self.id_prefix}.{index}")
            if moved:
                message, aside = moved
                self.outputs.append(Output.of(aside))
        return message

    def _set_aside(self, message: Message, index: int, other_name: str | None = None) -> tuple[Message, Aside] | None:
        earlier = chain(reversed(self.messages), reversed(self.earlier))
        return set_aside(message, index, earlier, self.state.limits, former_id=other_name)
