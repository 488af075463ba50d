"""Appending. Batches that arrive together are written as one, and share one fsync."""

from collections.abc import Sequence
from itertools import chain

from msgspec.structs import replace

from turnkeep.core.commit.tool_outputs import Aside, recounted, set_aside
from turnkeep.core.errors import Conflict
from turnkeep.core.messages.drafts import Draft, digest_of
from turnkeep.core.messages.message import Message, infer_kind
from turnkeep.core.messages.parts import Reasoning, Result, message_tokens
from turnkeep.core.operations.history import restore
from turnkeep.core.store.files.session import SessionFiles
from turnkeep.core.store.files.store import Hint

Receipt = tuple[list[str], int]  # each message's id, and how many of them were new


def append(files: SessionFiles, batches: Sequence[Sequence[Draft]], prefix: str | None) -> list[Receipt | Conflict]:
    """`prefix` names the context that was read just before, in which any signed reasoning here was made."""
    if files.needs_repair:
        files.repair()
    writer = _Writer(files, prefix)
    receipts = [writer.take(batch) for batch in batches]
    messages = writer.messages
    if messages:
        if writer.asides:
            files.touch()
            files.results.store(writer.asides)
        if files.trigger and not files.idle_hinted:
            hint_idle(files)
        if (size := len(messages)) > 1:
            messages = [replace(m, batch=(index, size)).with_parts(m.parts) for index, m in enumerate(messages)]
        files.append(messages)
    else:
        files.confirm()
    return receipts


def hint_idle(files: SessionFiles) -> None:
    if files.trigger and (timeout := files.trigger.policy.idle_timeout_seconds):
        files.store.leave_hint(Hint(files.key, "idle", files.clock.now() + timeout))
        files.changes += 1
    files.idle_hinted = True


class _Writer:
    __slots__ = ("asides", "digests", "files", "had_query", "messages", "now", "prefix")

    def __init__(self, files: SessionFiles, prefix: str | None) -> None:
        self.files, self.prefix = files, prefix
        self.now, self.had_query = files.clock.now(), files.had_query
        self.messages: list[Message] = []
        self.asides: list[Aside] = []
        self.digests: dict[str, str | None] = {}  # of the ids that this write adds

    def take(self, batch: Sequence[Draft]) -> Receipt | Conflict:
        fresh: dict[str, str | None] = {}
        for index, draft in enumerate(batch):
            if draft.id is not None:
                known = fresh.get(draft.id) or self.digests.get(draft.id) or self._stored_digest(draft.id)
                if known is None:
                    fresh[draft.id] = draft.digest
                elif known != draft.digest:
                    problem = f"messages[{index}]: id {draft.id!r} is taken by a message with other content"
                    return Conflict(problem, index=index, id=draft.id)
        self.digests.update(fresh)
        before = len(self.messages)
        ids = [self._add(draft) if draft.id is None or fresh.pop(draft.id, None) else draft.id for draft in batch]
        return ids, len(self.messages) - before

    def _stored_digest(self, id: str) -> str | None:
        message = self.files.find(id)
        if message is None:
            return None
        return message.digest or digest_of(message.format, restore(self.files, message).body)

    def _add(self, draft: Draft) -> str:
        files, parts, fields = self.files, draft.parts, draft.fields
        seq = files.head + len(self.messages) + 1
        id = draft.id or f"{files.id_prefix}{seq:x}"
        if not self.had_query:
            if draft.role == "system":
                fields = {"pinned": True} | fields
            self.had_query = (fields.get("message_kind") or infer_kind(draft.role, parts)) == "user_query"
        large, results = [], 0
        for part in parts:
            if type(part) is Result:
                if files.limits.exceeded_by(part.text):
                    large.append(results)
                results += 1
            elif type(part) is Reasoning and part.signed:
                fields = fields | {"prefix": self.prefix}
        tokens = 0 if large else message_tokens(parts)
        message = Message(
            seq, id, draft.role, draft.format, draft.body, tokens, self.now, digest=draft.digest, **fields
        )
        message.with_parts(parts)
        for index in large:
            earlier = chain(reversed(self.messages), reversed(files.live.messages))
            if moved := set_aside(message, index, earlier, files.limits):
                message = moved[0]
                self.asides.append(moved[1])
        self.messages.append(recounted(message) if large else message)
        return id
