"""The MCP tools. A class's fields are its arguments, and its docstring is what the model reads."""

from abc import abstractmethod
from typing import ClassVar, Literal

from pydantic import Field

from turnkeep.core import policies, requests
from turnkeep.core.formats import FormatName
from turnkeep.core.keys import UserKey
from turnkeep.core.policies import Request
from turnkeep.core.results import Reply
from turnkeep.core.values import Json
from turnkeep.runtime import Sessions
from turnkeep.session import Session


class Tool(Request):
    name: ClassVar[str]
    read_only: ClassVar[bool] = True

    @abstractmethod
    def run(self, store: Sessions) -> Reply | Json:
        """`store` is the caller's own view of the store. No argument can name another user."""


class SessionTool(Tool):
    session_id: str

    def session(self, store: Sessions) -> Session:
        return store.session(self.session_id, create=False)


class Append(SessionTool):
    """Store messages, whole or not at all, and create the session if need be.

    A plain message is {"role": "user", "content": "text"}.
    """

    name = "append"
    read_only = False
    messages: list[Json]
    format: FormatName = "native"
    ids: list[str | None] | None = Field(default=None, description="One for each. They make it safe to repeat.")
    created_at: list[str | None] | None = Field(default=None, description="One for each, in ISO 8601.")
    pinned: bool = Field(default=False, description="Keep these in context across commits.")
    token_budget: policies.Positive | None = Field(
        default=None, description="Save this budget with the session, which then commits on its own."
    )

    def run(self, store: Sessions) -> Reply:
        session = store.session(self.session_id, format=self.format, token_budget=self.token_budget)
        return session.append(self.messages, ids=self.ids, pinned=self.pinned, created_at=self.created_at)


class Commit(requests.Commit, SessionTool):
    """Archive old messages. They are summarised in the background, and stay in context until then.

    Choose what is archived in one way only: keep_recent_count, retention_mode, up_to_message_id, commit_message_count
    or reset_context. With none, everything is.
    """

    name = "commit"
    read_only = False

    def run(self, store: Sessions) -> Reply:
        return self.session(store).commit(**self.model_dump(exclude={"session_id"}))


class Context(requests.ReadContext, SessionTool):
    """Read a session as a model should see it: the overview of what is archived, and the newest messages that fit."""

    name = "context"

    def run(self, store: Sessions) -> Reply:
        return self.session(store).context(**self.model_dump(exclude={"session_id"}))


class History(requests.ReadHistory, SessionTool):
    """Read a page of a session's messages, archived or not. For the next, pass the last of message_ids as after."""

    name = "history"

    def run(self, store: Sessions) -> Reply:
        return self.session(store).page(**self.model_dump(exclude={"session_id"}))


class ListSessions(Tool):
    """List your sessions, in the order of their ids."""

    name = "sessions"
    after: str | None = Field(default=None, description="Start after this session id.")
    limit: policies.Positive = 100

    def run(self, store: Sessions) -> Json:
        return {"sessions": [entry.wire() for entry in store.sessions(after=self.after, limit=self.limit)]}


class ListArchives(SessionTool):
    """List a session's archives, oldest first, with the state of each."""

    name = "archives"

    def run(self, store: Sessions) -> Json:
        return {"archives": [archive.wire() for archive in self.session(store).archives()]}


class ReadArchive(SessionTool):
    """Read an archive's messages and its overview."""

    name = "read_archive"
    archive_id: str = Field(description="Such as archive_001.")
    format: FormatName = "native"

    def run(self, store: Sessions) -> Reply:
        return self.session(store).archive(self.archive_id, format=self.format)


class ListToolResults(requests.ListToolResults, SessionTool):
    """List the tool outputs that were too large for the context and were stored aside, newest first."""

    name = "tool_results"

    def run(self, store: Sessions) -> Json:
        found = self.session(store).tool_results(self.tool_name, self.limit)
        return {"tool_results": [result.wire() for result in found]}


class ReadToolResult(requests.ReadToolResult, SessionTool):
    """Read a page of a tool output that was stored aside."""

    name = "read_tool_result"
    tool_result_id: str

    def run(self, store: Sessions) -> Reply:
        return self.session(store).read_tool_result(self.tool_result_id, self.offset, self.limit)


class SearchToolResult(requests.SearchToolResult, SessionTool):
    """Find exact text in a tool output that was stored aside."""

    name = "search_tool_result"
    tool_result_id: str

    def run(self, store: Sessions) -> Json:
        found = self.session(store).search_tool_result(self.tool_result_id, self.q, self.limit, self.context_chars)
        return {"tool_result_id": self.tool_result_id, "matches": [match.wire() for match in found]}


class Search(requests.Search, Tool):
    """Find messages and memories by keywords, in one session or all of yours, archived or not. Best first."""

    name = "search"
    kinds: tuple[Literal["message", "memory"], ...] = ("message", "memory")

    def run(self, store: Sessions) -> Json:
        if self.session_id is not None:
            store.session(self.session_id, create=False).info()
        return {"hits": [hit.wire() for hit in store.backend.ask_user(UserKey(store.account, store.user), self)]}


_ALL: list[type[Tool]] = [
    Append,
    Commit,
    Context,
    History,
    Search,
    ListSessions,
    ListArchives,
    ReadArchive,
    ListToolResults,
    ReadToolResult,
    SearchToolResult,
]
TOOLS = {tool.name: tool for tool in _ALL}
