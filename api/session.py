"""A handle on one session. It holds no messages, so it is cheap to make, and threads may share it."""

import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from itertools import chain
from typing import Any, Literal, TypeVar

from pydantic import PrivateAttr

from turnkeep import recall_tools
from turnkeep.backend import Backend
from turnkeep.core import policies, requests, results
from turnkeep.core.commit.auto_commit import merged
from turnkeep.core.counting.overflow import overflow_of
from turnkeep.core.errors import InvalidArgument, SessionNotFound, unexpected_last
from turnkeep.core.formats import FormatName, format_named
from turnkeep.core.keys import SessionKey
from turnkeep.core.messages.drafts import drafts_of
from turnkeep.core.values import Json
from turnkeep.waiting import pauses, timed_out

R = TypeVar("R")

_PAGE_MESSAGES = 1000


class Commit(results.Committed):
    """What Phase 1 did. It is durable by the time you have this."""

    _session: "Session" = PrivateAttr()

    def task(self) -> results.Task | None:
        """Where Phase 2 stands. None if nothing was archived."""
        if self.task_id is None:
            return None
        return self._session.backend.ask_user(self._session.key.owner, requests.ReadTask(task_id=self.task_id))

    def wait(self, timeout: float | None = 60) -> results.Task | None:
        """Returns once this commit's last archive is covered, or raises Timeout."""
        task = None
        for pause in pauses(timeout):
            time.sleep(pause)
            task = self.task()
            if task is None or task.status == "completed":
                return task
        raise timed_out(timeout, task.error if task else None)


class Session:
    """Each method builds one request and hands it to the backend, which may be in this process or a daemon."""

    def __init__(
        self, backend: Backend, key: SessionKey, format: FormatName, config: policies.SessionConfig, create: bool
    ) -> None:
        format_named(format)
        self.backend, self.key, self.format = backend, key.checked(), format
        self._config, self._create = config, create
        self._configured = not config.model_fields_set
        self._plain_read: requests.ReadContext | None = None
        self._receipt: str | None = None  # of the last context that was read through this handle

    @property
    def id(self) -> str:
        return self.key.id

    @property
    def token_budget(self) -> int | None:
        return self._config.token_budget

    def __repr__(self) -> str:
        return f"Session({self.id!r}, user={self.key.user!r}, format={self.format!r})"

    def append(
        self,
        messages: Any,
        *,
        ids: Sequence[str | None] | None = None,
        pinned: bool | str = False,
        created_at: Sequence[str | date | None] | str | date | None = None,
        format: FormatName | None = None,
        expect_last: str | None = None,
        usage: Any = None,
        receipt: str | None = None,
    ) -> results.Appended:
        """Stores a message, or a list of them, whole or not at all. They are on the disk when this returns.

        A message with one of `ids` is stored once, however often it is sent. With `expect_last`, it raises Conflict
        unless that is the id of the newest message, or is "" and there is none.

        `usage` is the provider's own, for the reply among them, and a whole reply object brings its own. From then on
        the budget holds in the provider's tokens. `receipt` is that of the context which the reply answers, if another
        handle read it.
        With a name as `pinned`, these take the place of what was pinned under that name.
        """
        batch = messages if isinstance(messages, list | tuple) else (messages,)
        times = [created_at] * len(batch) if isinstance(created_at, str | date) else created_at
        drafts = drafts_of(batch, format or self.format, ids, pinned, times, usage=usage, whole_replies=True)
        receipt = receipt or self._receipt
        if expect_string("expect_last", expect_last, optional=True):
            with conflict_if_missing(expect_last):
                return self._ask(requests.Append(drafts, False, expect_last, receipt), may_create=False)
        # With settings to save, `_ask` must be the one to create the session.
        may_create = self._create and not self._config.model_fields_set
        return self._ask(requests.Append(drafts, may_create, expect_last, receipt))

    def sync(
        self,
        messages: Sequence[Any],
        after: str | None = None,
        *,
        mode: requests.SyncMode = "whole",
        keep_steps: bool = True,
        ids: Sequence[str | None] | None = None,
        created_at: Sequence[str | date | None] | None = None,
        usage: Sequence[Any] | None = None,
        made_elsewhere: bool = False,
        expect_last: str | None = None,
        format: FormatName | None = None,
    ) -> results.Synced:
        """Makes the conversation, or all of it after the message `after`, this list. What leaves is kept on a branch.

        `mode="auto"` works out whether the list is the whole conversation, its later Turns, or new messages. A Turn
        that comes back without its tool Steps keeps them, unless `keep_steps` is false. `ids`, `created_at` and
        `usage` apply to the messages that turn out to be new. With `made_elsewhere`, no thinking of theirs is sent.
        """
        fields = self._list_fields(messages, after, mode, keep_steps, format)
        if isinstance(created_at, list | tuple):
            created_at = [time.isoformat() if isinstance(time, date) else time for time in created_at]
        fields |= {"usage": usage, "made_elsewhere": made_elsewhere}
        request = requests.Sync.of(fields | {"ids": ids, "created_at": created_at, "expect_last": expect_last})
        try:
            with conflict_if_missing(expect_last):
                return self._ask(request, may_create=False)
        except SessionNotFound:
            if after is not None or not self._create:
                raise
        request.drafts()  # a bad list must make no session
        return self._ask(request)

    def compare(
        self,
        messages: Sequence[Any],
        after: str | None = None,
        *,
        mode: requests.SyncMode = "whole",
        keep_steps: bool = True,
        format: FormatName | None = None,
    ) -> results.Compared:
        """How far `sync` would find the list to agree with the session. It stores nothing, and makes no session."""
        request = requests.Compare.of(self._list_fields(messages, after, mode, keep_steps, format))
        try:
            return self.backend.ask(self.key, request)
        except SessionNotFound:
            if after is not None or not self._create:
                raise
        return results.Compared(matched=0, message_ids=[], leaving=0, last_message_id=None)

    def branches(self) -> list[results.BranchInfo]:
        """What `sync` and `switch` have set aside, oldest first."""
        return self._ask(requests.ListBranches())

    def switch(self, branch_id: str) -> results.Synced:
        """Makes the conversation what it was when this branch was set aside. What that replaces becomes a branch."""
        return self._ask(requests.Switch(branch_id=expect_string("branch_id", branch_id)), may_create=False)

    def context(
        self,
        token_budget: int | None = None,
        *,
        tools: Sequence[Any] | None = None,
        format: FormatName | None = None,
        cache_breakpoints: bool = False,
        model: str | None = None,
    ) -> results.Context:
        """What to send to the model. With `tools`, it takes at most `token_budget` tokens."""
        plain = token_budget is None and tools is None and format is None and model is None and not cache_breakpoints
        if plain and self._plain_read:
            return self._read(self._plain_read)
        budget = self.token_budget if token_budget is None else token_budget
        fields: Json = {"token_budget": budget, "tools": tools, "cache_breakpoints": cache_breakpoints}
        if token_budget is None:
            fields["budget_margin"] = self._config.budget_margin
        read = requests.ReadContext.of(fields | {"format": format or self.format, "model": model})
        if plain:
            self._plain_read = read
        return self._read(read)

    def tighten(self, error: Any, *, status: int | None = None, receipt: str | None = None) -> bool:
        """Makes later contexts shorter, if `error` says that the last was too long. Returns whether to try again.

        `error` is what the provider's SDK raised, or the body of its reply with the `status`.
        """
        overflow = overflow_of(error, status)
        if overflow is None:
            return False
        return self._ask(requests.Tighten.of(overflow._asdict() | {"receipt": receipt or self._receipt})).tightened

    def commit(
        self,
        keep_recent_count: int = 0,
        *,
        retention_mode: Literal["turn_budget"] | None = None,
        keep_recent_turn_count: int | None = None,
        retained_message_token_budget: int | None = None,
        min_raw_tail_steps: int | None = None,
        up_to_message_id: str | None = None,
        commit_message_count: int | None = None,
        enable_working_memory: bool | None = None,
        reset_context: bool = False,
    ) -> Commit:
        """Archives old messages now. They are summarised in the background, and stay in context until then."""
        fields = {name: value for name, value in locals().items() if name != "self"}
        commit = Commit(**dict(self._ask(requests.Commit.of(fields))))
        commit._session = self
        return commit

    def history(
        self,
        last: int | None = None,
        *,
        after: str | None = None,
        format: FormatName | None = None,
        reasoning: bool = True,
    ) -> Iterator[Json]:
        """Every message as it was appended, archived or not, with stored outputs put back."""
        pages = self.pages(last, after=after, format=format, reasoning=reasoning)
        return chain.from_iterable(page.messages for page in pages)

    def pages(
        self,
        last: int | None = None,
        *,
        after: str | None = None,
        format: FormatName | None = None,
        reasoning: bool = True,
    ) -> Iterator[results.Page]:
        """The same as `history`, a page at a time."""
        while True:
            page = self.page(last, after=after, format=format, reasoning=reasoning)
            yield page
            if not page.has_more:
                return
            last, after = None, page.message_ids[-1]

    def page(
        self,
        last: int | None = None,
        *,
        after: str | None = None,
        through: str | None = None,
        limit: int = _PAGE_MESSAGES,
        format: FormatName | None = None,
        reasoning: bool = True,
    ) -> results.Page:
        """A stretch of the history, with its message ids and any gaps. `through` names a message to end at."""
        fields = {"last": last, "after": after, "through": through, "limit": limit, "reasoning": reasoning}
        fields["format"] = format or self.format
        return self._ask(requests.ReadHistory.of(fields))

    def info(self) -> results.SessionInfo:
        return self._ask(requests.Describe())

    def configure(self, /, **config: Any) -> results.SessionInfo:
        """Changes any of the settings that `Runtime.session` takes. None turns one off."""
        change = policies.SessionConfig.of(config)
        info = self._ask(requests.Open(config=change, create="never"))
        self._config, self._plain_read = merged(self._config, change), None
        return info

    def wait(self, timeout: float | None = 60) -> results.SessionInfo:
        """Returns once every archive is covered and, with an embedding model, all text embedded. Or raises Timeout."""
        for pause in pauses(timeout):
            time.sleep(pause)
            info = self.info()
            if not info.uncovered_archives and not info.embedding:
                return info
        raise timed_out(timeout, info.last_error)

    def archives(self) -> list[results.ArchiveInfo]:
        return self._ask(requests.ListArchives())

    def archive(self, archive_id: str, *, format: FormatName | None = None) -> results.Archive:
        return self._ask(
            requests.ReadArchive.of(
                {"archive_id": expect_string("archive_id", archive_id), "format": format or self.format}
            )
        )

    def retry(self, from_archive: str | None = None) -> list[str]:
        """Tries failed archives now, or summarises again from `from_archive` on. Returns their ids."""
        return self._ask(requests.Retry(from_archive=expect_string("from_archive", from_archive, optional=True)))

    def tool_results(self, tool_name: str | None = None, limit: int = 50) -> list[results.ToolResult]:
        """The outputs that were stored aside, newest first."""
        return self._ask(requests.ListToolResults.of({"tool_name": tool_name, "limit": limit}))

    def read_tool_result(self, tool_result_id: str, offset: int = 0, limit: int = 20_000) -> results.ToolResultPage:
        return self._ask(
            requests.ReadToolResult.of(
                {"tool_result_id": expect_string("tool_result_id", tool_result_id), "offset": offset, "limit": limit}
            )
        )

    def search_tool_result(
        self, tool_result_id: str, q: str, limit: int = 20, context_chars: int = 300
    ) -> list[results.Match]:
        request = requests.SearchToolResult.of(
            {
                "tool_result_id": expect_string("tool_result_id", tool_result_id),
                "q": q,
                "limit": limit,
                "context_chars": context_chars,
            }
        )
        return self._ask(request)

    def search(self, q: str, limit: int = 10) -> list[results.Hit]:
        """The messages of the whole history that best match the words of `q`, stored outputs included."""
        request = requests.Search.of({"q": q, "limit": limit, "session_id": self.id, "kinds": ("message",)})
        self.info()  # creates the session, or says that there is none
        return self.backend.ask_user(self.key.owner, request)

    def tools(self, format: FormatName | None = None) -> list[Json]:
        """Schemas of the tools with which an agent gets back what its context has left out."""
        return recall_tools.schemas(format or self.format)

    def run_tool(self, call: Any, *, format: FormatName | None = None) -> Json | None:
        """Answers a call to one of `tools()` with a message to append. None if it is a call to another tool."""
        return recall_tools.run(self, call, format or self.format)

    def rewind(self, up_to_message_id: str | None) -> results.SessionInfo:
        """Removes every message after this one, for good. None removes them all."""
        return self._ask(
            requests.Rewind(up_to_message_id=expect_string("up_to_message_id", up_to_message_id, optional=True))
        )

    def remove(self, message_id: str) -> results.Removal:
        """Takes a message out of the conversation, with the results of its calls. They are kept on a branch."""
        return self._ask(requests.Remove.of({"message_id": message_id}), may_create=False)

    def redact(self, text: str) -> results.Redacted:
        """Replaces `text` by a mask in all that this session has stored, for good. Forks are sessions of their own."""
        return self._ask(requests.Redact.of({"text": text}), may_create=False)

    def unpin(self, name: str) -> results.Unpinned:
        """Takes what is pinned under `name` out of the context. It stays in the history."""
        return self._ask(requests.Unpin.of({"name": name}))

    def fork(self, session_id: str | None = None, *, up_to_message_id: str | None = None) -> "Session":
        """A new session with a copy of this one, through `up_to_message_id` if that is given."""
        key = self.key._replace(id=new_session_id() if session_id is None else session_id).checked()
        self._ask(
            requests.Fork(
                session_id=key.id, up_to_message_id=expect_string("up_to_message_id", up_to_message_id, optional=True)
            )
        )
        return Session(self.backend, key, self.format, self._config, self._create)

    def move(self, user: str) -> None:
        """Gives the session to another user, whole. Raises AlreadyExists if they have another of this id.

        A crash may leave it with both users. Calling this again then finishes the move.
        """
        self._ask(requests.Move.of({"user": user}), may_create=False)

    def delete(self) -> None:
        """Removes the session and all that is derived from it."""
        try:
            self.backend.ask(self.key, requests.Delete())
        except SessionNotFound:
            if not self._create:
                raise

    def _list_fields(
        self, messages: Sequence[Any], after: str | None, mode: str, keep_steps: bool, format: FormatName | None
    ) -> Json:
        if isinstance(messages, tuple):
            messages = list(messages)
        return {
            "messages": messages,
            "after": after,
            "mode": mode,
            "keep_steps": keep_steps,
            "format": format or self.format,
        }

    def _read(self, read: requests.ReadContext) -> results.Context:
        context = self._ask(read)
        self._receipt = context.receipt or self._receipt
        return context

    def _ask(self, message: requests.Ask[R], *, may_create: bool = True) -> R:
        """Sends a request. The session is opened first if this handle's settings are unsaved, or if it is missing."""
        create = self._create and may_create
        if self._configured:
            try:
                return self.backend.ask(self.key, message)
            except SessionNotFound:
                if not create:
                    raise
        self.backend.ask(self.key, requests.Open(config=self._config, create="may" if create else "never"))
        self._configured = True
        return self.backend.ask(self.key, message)


@contextmanager
def conflict_if_missing(expect_last: str | None) -> Iterator[None]:
    """To a write that expects a message, a session that is gone is a conflict like any other."""
    try:
        yield
    except SessionNotFound:
        if expect_last:
            raise unexpected_last(expect_last, None) from None
        raise


def expect_string(name: str, value: R, *, optional: bool = False) -> R:
    if not isinstance(value, str) and not (optional and value is None):
        raise InvalidArgument(f"{name}: expected a string, got {type(value).__name__}")
    return value


def new_session_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:16]}"
