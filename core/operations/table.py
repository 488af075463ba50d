"""The table of operations: one row for each class of request, saying what answers it and how it is reached.

Dispatch, the daemon's routes, its OpenAPI document, the HTTP client's calls and the MCP tools all come from here.
To add an operation, write its request in `requests.py`, its result in `results.py`, its work in a file beside this
one, a row here, and a method on `Session` with its twin in `aio.py`.

How a row travels over HTTP:

- `{session_id}` in a path names the session that is asked. Any other `{name}` carries the request's field of that name.
- The other fields go in the query of a GET, and in the JSON body of any other method.
- The reply's `result` is the result itself, unless the row has a `result_field` or `echoes`.

A route that must take or give more than its row says is written by hand under the row's `name`, and is served instead.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from turnkeep.core import requests, results
from turnkeep.core.operations import (
    append,
    archives,
    branches,
    commit,
    configure,
    context,
    counting,
    delete,
    describe,
    history,
    listing,
    move,
    outside,
    redact,
    remove,
    rewind,
    snapshots,
    sync,
    tool_results,
    unpin,
    users,
)

API = "/api/v1"
SESSION = API + "/sessions/{session_id}"
_TOOL_RESULT = SESSION + "/tool-results/{tool_result_id}"


@dataclass(frozen=True, kw_only=True)
class Tool:
    """An operation as an MCP tool. Its arguments are the request's fields, with `session_id` if it asks a session."""

    name: str
    description: str  # what the model reads
    read_only: bool = True
    defaults: Mapping[str, Any] = field(default_factory=dict)  # where a model needs others than a program does


@dataclass(frozen=True, kw_only=True)
class Operation:
    """One row of the table."""

    name: str  # in OpenAPI, the metrics and the log
    request: type[Any]
    run: Callable[..., Any]  # takes an OpenSession and the request, or for a user, Sessions, their key and the request
    result: Any  # the type of the answer
    description: str
    method: Literal["GET", "POST", "PATCH", "DELETE"]
    path: str
    # Whether a client that got no reply may send the request again. It may not if that could archive, cut or remove
    # what somebody has appended in between, or pay for a model twice. A function decides for each request.
    repeatable: bool | Callable[[Any], bool]
    # If there is one, it gets the request in place of the session's actor, and asks that in its turn. It runs on the
    # caller's thread, and takes Sessions, the session's key and the request.
    around: Callable[..., Any] | None = None
    result_field: str | None = None  # in JSON, the result stands in an object under this name
    echoes: tuple[str, ...] = ()  # parameters of the path that this object repeats
    tool: Tool | None = None

    @property
    def asks_user(self) -> bool:
        """Whether the request goes to `ask_user`, and not to one session."""
        return issubclass(self.request, requests.UserAsk)

    def is_repeatable(self, request: object) -> bool:
        if callable(self.repeatable):
            return self.repeatable(request)
        return self.repeatable

    def wrap(self, result: Any, parameters: Mapping[str, Any]) -> Any:
        """The result as JSON replies hold it."""
        if self.result_field is None and not self.echoes:
            return result
        wrapped = {name: parameters[name] for name in self.echoes}
        if self.result_field is not None:
            wrapped[self.result_field] = result
        return wrapped


_READ_CONTEXT = Operation(
    name="read_context_with_tools",
    request=requests.ReadContext,
    run=context.read_context,
    around=outside.read_context,
    result=results.Context,
    description="Read what to send to the model, leaving room for tool schemas.",
    method="POST",
    path=SESSION + "/context",
    repeatable=True,
    tool=Tool(
        name="context",
        description="Read a session as a model should see it: the overview of what is archived, and the newest "
        "messages that fit.",
    ),
)

OPERATIONS: tuple[Operation, ...] = (
    Operation(
        name="append_messages",
        request=requests.Append,
        run=append.append,
        result=results.Appended,
        description="Store a batch of messages, whole or not at all.",
        method="POST",
        path=SESSION + "/messages/batch",
        repeatable=True,  # the client gives every message an id
        tool=Tool(
            name="append",
            description="Store messages, whole or not at all, and create the session if need be. "
            'A plain message is {"role": "user", "content": "text"}.',
            read_only=False,
        ),
    ),
    Operation(
        name="commit",
        request=requests.Commit,
        run=commit.commit,
        result=results.Committed,
        description="Archive old messages now, and summarise them in the background.",
        method="POST",
        path=SESSION + "/commit",
        repeatable=lambda request: request.up_to_message_id is not None,
        tool=Tool(
            name="commit",
            description="Archive old messages. They are summarised in the background, and stay in context until then. "
            "Choose what is archived in one way only: keep_recent_count, retention_mode, up_to_message_id, "
            "commit_message_count or reset_context. With none, everything is.",
            read_only=False,
        ),
    ),
    _READ_CONTEXT,
    replace(_READ_CONTEXT, request=requests.ReadSharedContext, tool=None),  # the two differ only within one process
    Operation(
        name="tighten",
        request=requests.Tighten,
        run=counting.tighten,
        result=results.Tightened,
        description="Make later contexts shorter than one that the provider refused as too long.",
        method="POST",
        path=SESSION + "/tighten",
        repeatable=lambda request: request.receipt is not None,
    ),
    Operation(
        name="read_history",
        request=requests.ReadHistory,
        run=history.read_history,
        result=results.Page,
        description="Read a page of the whole history, archived or not.",
        method="GET",
        path=SESSION + "/messages",
        repeatable=True,
        tool=Tool(
            name="history",
            description="Read a page of a session's messages, archived or not. For the next, pass the last of "
            "message_ids as after.",
        ),
    ),
    Operation(
        name="search",
        request=requests.Search,
        run=users.search,
        result=list[results.Hit],
        description="Search the caller's messages and memories.",
        method="POST",
        path=API + "/search",
        repeatable=True,
        result_field="hits",
        tool=Tool(
            name="search",
            description="Find messages and memories by keywords, in one session or all of yours, archived or not. "
            "Best first.",
        ),
    ),
    Operation(
        name="list_sessions",
        request=requests.ListSessions,
        run=listing.list_sessions,
        result=list[results.SessionEntry],
        description="List the caller's sessions, by id or by recent activity.",
        method="GET",
        path=API + "/sessions",
        repeatable=True,
        tool=Tool(
            name="sessions", description="List your sessions, with their titles and metadata.", defaults={"limit": 100}
        ),
    ),
    Operation(
        name="open_session",
        request=requests.Open,
        run=configure.open_session,
        around=outside.open_session,
        result=results.SessionInfo,
        description="Create a session or change any of its settings, in one step.",
        method="POST",
        path=SESSION + "/open",
        repeatable=lambda request: request.create != "must",
    ),
    Operation(
        name="describe_session",
        request=requests.Describe,
        run=describe.describe,
        around=outside.describe,
        result=results.SessionInfo,
        description="Read a session's counts, policies and times.",
        method="GET",
        path=SESSION,
        repeatable=True,
        tool=Tool(name="info", description="Read a session's title, metadata, settings, counts and usage."),
    ),
    Operation(
        name="list_archives",
        request=requests.ListArchives,
        run=archives.list_archives,
        result=list[results.ArchiveInfo],
        description="List a session's archives, oldest first.",
        method="GET",
        path=SESSION + "/archives",
        repeatable=True,
        tool=Tool(name="archives", description="List a session's archives, oldest first, with the state of each."),
    ),
    Operation(
        name="read_archive",
        request=requests.ReadArchive,
        run=archives.read_archive,
        result=results.Archive,
        description="Read an archive, in any state.",
        method="GET",
        path=SESSION + "/archives/{archive_id}",
        repeatable=True,
        tool=Tool(name="read_archive", description="Read an archive's messages and its overview."),
    ),
    Operation(
        name="retry_archives",
        request=requests.Retry,
        run=archives.retry,
        result=list[str],
        description="Try failed archives now, or summarise again.",
        method="POST",
        path=SESSION + "/archives/retry",
        repeatable=False,
        result_field="archive_ids",
    ),
    Operation(
        name="list_tool_results",
        request=requests.ListToolResults,
        run=tool_results.list_tool_results,
        result=list[results.ToolResult],
        description="List the outputs that were stored aside, newest first.",
        method="GET",
        path=SESSION + "/tool-results",
        repeatable=True,
        result_field="tool_results",
        tool=Tool(
            name="tool_results",
            description="List the tool outputs that were too large for the context and were stored aside, "
            "newest first.",
        ),
    ),
    Operation(
        name="read_tool_result",
        request=requests.ReadToolResult,
        run=tool_results.read_tool_result,
        result=results.ToolResultPage,
        description="Read a page of a stored output.",
        method="GET",
        path=_TOOL_RESULT,
        repeatable=True,
        tool=Tool(name="read_tool_result", description="Read a page of a tool output that was stored aside."),
    ),
    Operation(
        name="search_tool_result",
        request=requests.SearchToolResult,
        run=tool_results.search_tool_result,
        result=list[results.Match],
        description="Find text in a stored output.",
        method="GET",
        path=_TOOL_RESULT + "/search",
        repeatable=True,
        result_field="matches",
        echoes=("tool_result_id",),
        tool=Tool(name="search_tool_result", description="Find exact text in a tool output that was stored aside."),
    ),
    Operation(
        name="sync",
        request=requests.Sync,
        run=sync.sync,
        result=results.Synced,
        description="Make the conversation this list. What leaves it is kept on a branch.",
        method="POST",
        path=SESSION + "/sync",
        repeatable=lambda request: request.expect_last is not None,
    ),
    Operation(
        name="compare",
        request=requests.Compare,
        run=sync.compare,
        result=results.Compared,
        description="See how far a list agrees with the conversation, and change nothing.",
        method="POST",
        path=SESSION + "/compare",
        repeatable=True,
    ),
    Operation(
        name="list_branches",
        request=requests.ListBranches,
        run=branches.list_branches,
        result=list[results.BranchInfo],
        description="List what has been set aside, oldest first.",
        method="GET",
        path=SESSION + "/branches",
        repeatable=True,
        tool=Tool(name="branches", description="List what edits have set aside from a session, oldest first."),
    ),
    Operation(
        name="switch",
        request=requests.Switch,
        run=branches.switch,
        result=results.Synced,
        description="Bring a branch back, and set aside what it replaces.",
        method="POST",
        path=SESSION + "/branches/{branch_id}/switch",
        repeatable=False,
    ),
    Operation(
        name="rewind",
        request=requests.Rewind,
        run=rewind.rewind,
        result=results.SessionInfo,
        description="Remove every message after one, for good.",
        method="POST",
        path=SESSION + "/rewind",
        repeatable=False,
    ),
    Operation(
        name="remove",
        request=requests.Remove,
        run=remove.remove,
        result=results.Removal,
        description="Take one message out of the conversation. It is kept on a branch.",
        method="POST",
        path=SESSION + "/remove",
        repeatable=False,
    ),
    Operation(
        name="redact",
        request=requests.Redact,
        run=redact.redact,
        result=results.Redacted,
        description="Replace a text by a mask in all that a session has stored, for good.",
        method="POST",
        path=SESSION + "/redact",
        repeatable=True,
    ),
    Operation(
        name="redact_for_user",
        request=requests.RedactForUser,
        run=redact.redact_for_user,
        result=results.Redacted,
        description="Replace a text by a mask in all the caller's sessions, for good.",
        method="POST",
        path=API + "/redact",
        repeatable=True,
    ),
    Operation(
        name="unpin",
        request=requests.Unpin,
        run=unpin.unpin,
        result=results.Unpinned,
        description="Take what is pinned under a name out of the context. It stays in the history.",
        method="POST",
        path=SESSION + "/unpin",
        repeatable=False,
        tool=Tool(
            name="unpin",
            description="Take what is pinned under a name out of the context. It stays in the history.",
            read_only=False,
        ),
    ),
    Operation(
        name="fork",
        request=requests.Fork,
        run=snapshots.fork,
        result=None,
        description="Copy a session into a new one, and describe the copy.",
        method="POST",
        path=SESSION + "/fork",
        repeatable=False,
    ),
    Operation(
        name="move_session",
        request=requests.Move,
        run=move.move,
        result=None,
        description="Give a session to another user of the account, whole and under the same id.",
        method="POST",
        path=SESSION + "/move",
        repeatable=False,
    ),
    Operation(
        name="delete_session",
        request=requests.Delete,
        run=delete.delete,
        result=None,
        description="Remove a session and all that is derived from it.",
        method="DELETE",
        path=SESSION,
        repeatable=False,
        echoes=("session_id",),
    ),
    Operation(
        name="list_tasks",
        request=requests.ListTasks,
        run=users.list_tasks,
        result=list[results.Task],
        description="List the caller's tasks, newest first.",
        method="GET",
        path=API + "/tasks",
        repeatable=True,
    ),
    Operation(
        name="read_task",
        request=requests.ReadTask,
        run=users.read_task,
        result=results.Task,
        description="See how far the summarising of one commit has come.",
        method="GET",
        path=API + "/tasks/{task_id}",
        repeatable=True,
    ),
    Operation(
        name="erase_user",
        request=requests.EraseUser,
        run=users.erase_user,
        result=results.Erased,
        description="Remove every byte that belongs to a user. For root, or an admin of that account.",
        method="DELETE",
        path=API + "/admin/accounts/{account}/users/{user}",
        repeatable=False,
    ),
)

BY_REQUEST: dict[type[Any], Operation] = {operation.request: operation for operation in OPERATIONS}
