"""The routes of sessions, tasks and users. Each runs on a worker, and its docstring is its OpenAPI summary."""

from turnkeep.core import requests, results
from turnkeep.core.errors import PermissionDenied, TooLarge
from turnkeep.core.keys import SessionKey
from turnkeep.core.messages.drafts import drafts_of
from turnkeep.core.policies import SessionConfig
from turnkeep.server import shapes
from turnkeep.server.routing import Call, Routes
from turnkeep.session import new_session_id

API = "/api/v1"
SESSION = API + "/sessions/{session_id}"
RESULT = SESSION + "/tool-results/{tool_result_id}"

routes = Routes()


@routes.add("POST", SESSION + "/messages", takes=shapes.NewMessage, gives=results.Appended)
def append_message(call: Call, request: shapes.NewMessage) -> results.Appended:
    """Store one message, and create the session if need be."""
    return call.ask(requests.Append(drafts_of([request.message()], "native"), create=True))


@routes.add("POST", SESSION + "/messages/batch", takes=shapes.NewMessages, gives=results.Appended)
def append_messages(call: Call, request: shapes.NewMessages) -> results.Appended:
    """Store a batch of messages, whole or not at all."""
    if len(request.messages) > shapes.MAX_BATCH_MESSAGES:
        raise TooLarge(f"messages: a request holds at most {shapes.MAX_BATCH_MESSAGES:,}; send smaller batches")
    drafts = drafts_of(request.messages, request.format, request.ids, request.pinned, request.created_at)
    return call.ask(requests.Append(drafts, request.create))


@routes.add("GET", SESSION + "/context", takes=shapes.ReadContext, gives=results.Context)
def read_context(call: Call, request: shapes.ReadContext) -> results.Context:
    """Read what to send to the model."""
    return read_context_with_tools(call, requests.ReadContext.of(dict(request)))


@routes.add("POST", SESSION + "/context", takes=requests.ReadContext, gives=results.Context)
def read_context_with_tools(call: Call, request: requests.ReadContext) -> results.Context:
    """Read what to send to the model, leaving room for tool schemas."""
    return call.ask(requests.ReadSharedContext.model_construct(**dict(request)))


@routes.add("GET", SESSION + "/messages", takes=requests.ReadHistory, gives=results.Page)
def read_history(call: Call, request: requests.ReadHistory) -> results.Page:
    """Read a page of the whole history, archived or not."""
    return call.ask(request)


@routes.add("POST", SESSION + "/commit", takes=shapes.CommitSession, gives=results.Committed)
def commit(call: Call, request: shapes.CommitSession) -> results.Committed:
    """Archive old messages now, and summarise them in the background."""
    return call.ask(request)


@routes.add("POST", API + "/sessions", takes=shapes.CreateSession, gives=shapes.Created)
def create_session(call: Call, request: shapes.CreateSession) -> shapes.Created:
    """Create a session."""
    if request.session_id in (".", ".."):
        raise PermissionDenied('session_id: HTTP clients drop "." and ".." from a URL; choose another id')
    config = SessionConfig.of(request.model_dump(include=set(SessionConfig.model_fields), exclude_unset=True))
    info = call.engine.ask(
        call.caller.key(request.session_id or new_session_id()), requests.Open(config=config, create="must")
    )
    return shapes.Created(**dict(info), ignored_fields=list(request.model_extra or ()))


@routes.add("GET", API + "/sessions", takes=requests.ListSessions, gives=list[results.SessionEntry])
def list_sessions(call: Call, request: requests.ListSessions) -> list[results.SessionEntry]:
    """List the caller's sessions, in the order of their ids."""
    return call.engine.sessions(call.caller.account, call.caller.user, request.after, request.limit)


@routes.add("GET", SESSION, takes=shapes.DescribeSession, gives=results.SessionInfo)
def describe_session(call: Call, request: shapes.DescribeSession) -> results.SessionInfo:
    """Read a session's counts, policies and times."""
    return call.ask(requests.Open(config=SessionConfig(), create="may") if request.auto_create else requests.Describe())


@routes.add("POST", SESSION + "/open", takes=shapes.OpenSession, gives=results.SessionInfo)
def open_session(call: Call, request: shapes.OpenSession) -> results.SessionInfo:
    """Create a session or change any of its settings, in one step."""
    return call.ask(requests.Open(config=request.config, create=request.create))


@routes.add("PATCH", SESSION + "/config", takes=shapes.ChangePolicy, gives=results.SessionInfo)
def change_policy(call: Call, request: shapes.ChangePolicy) -> results.SessionInfo:
    """Change when a session commits on its own."""
    config = SessionConfig.of(request.model_dump(include=set(SessionConfig.model_fields), exclude_unset=True))
    return call.ask(requests.Open(config=config, create="never"))


@routes.add("DELETE", SESSION, gives=shapes.Deleted)
def delete_session(call: Call) -> shapes.Deleted:
    """Remove a session and all that is derived from it."""
    call.ask(requests.Delete())
    return shapes.Deleted(session_id=call.key.id)


@routes.add("GET", SESSION + "/archives", gives=list[results.ArchiveInfo])
def list_archives(call: Call) -> list[results.ArchiveInfo]:
    """List a session's archives, oldest first."""
    return call.ask(requests.ListArchives())


@routes.add("GET", SESSION + "/archives/{archive_id}", takes=shapes.ReadArchive, gives=results.Archive)
def read_archive(call: Call, request: shapes.ReadArchive) -> results.Archive:
    """Read an archive, in any state."""
    return call.ask(requests.ReadArchive(archive_id=call.path["archive_id"], format=request.format))


@routes.add("POST", SESSION + "/archives/retry", takes=shapes.RetryArchives, gives=shapes.Retried)
def retry_archives(call: Call, request: shapes.RetryArchives) -> shapes.Retried:
    """Try failed archives now, or summarise again."""
    return shapes.Retried(archive_ids=call.ask(requests.Retry(from_archive=request.from_archive)))


@routes.add("GET", SESSION + "/tool-results", takes=requests.ListToolResults, gives=shapes.ToolResults)
def list_tool_results(call: Call, request: requests.ListToolResults) -> shapes.ToolResults:
    """List the outputs that were stored aside, newest first."""
    return shapes.ToolResults(tool_results=call.ask(request))


@routes.add("GET", RESULT, takes=requests.ReadToolResult, gives=results.ToolResultPage)
def read_tool_result(call: Call, request: requests.ReadToolResult) -> results.ToolResultPage:
    """Read a page of a stored output."""
    return call.ask(request)


@routes.add("GET", RESULT + "/search", takes=requests.SearchToolResult, gives=shapes.Matches)
def search_tool_result(call: Call, request: requests.SearchToolResult) -> shapes.Matches:
    """Find text in a stored output."""
    id = call.path["tool_result_id"]
    return shapes.Matches(tool_result_id=id, matches=call.ask(request))


@routes.add("GET", SESSION + "/search", takes=shapes.SearchSession, gives=shapes.Hits)
def search_session(call: Call, request: shapes.SearchSession) -> shapes.Hits:
    """Search one session's whole history."""
    call.ask(requests.Describe())
    return search(call, requests.Search.of(dict(request, session_id=call.key.id)))


@routes.add("POST", API + "/search", takes=requests.Search, gives=shapes.Hits)
def search(call: Call, request: requests.Search) -> shapes.Hits:
    """Search the caller's messages and memories."""
    return shapes.Hits(hits=call.engine.search(call.caller.account, call.caller.user, request))


@routes.add("POST", SESSION + "/rewind", takes=shapes.RewindSession, gives=results.SessionInfo)
def rewind(call: Call, request: shapes.RewindSession) -> results.SessionInfo:
    """Remove every message after one, for good."""
    return call.ask(requests.Rewind(up_to_message_id=request.up_to_message_id))


@routes.add("POST", SESSION + "/fork", takes=shapes.ForkSession, gives=results.SessionInfo)
def fork(call: Call, request: shapes.ForkSession) -> results.SessionInfo:
    """Copy a session into a new one, and describe the copy."""
    copy = call.caller.key(new_session_id() if request.session_id is None else request.session_id)
    call.ask(requests.Fork(session_id=copy.id, up_to_message_id=request.up_to_message_id))
    return call.engine.ask(copy, requests.Describe())


@routes.add("GET", API + "/tasks", takes=shapes.ListTasks, gives=list[results.Task] | shapes.TaskPage)
def list_tasks(call: Call, request: shapes.ListTasks) -> list[results.Task] | shapes.TaskPage:
    """List the caller's tasks, newest first."""
    end = request.cursor + request.limit
    tasks = call.engine.tasks(call.caller.account, call.caller.user, request.model_copy(update={"limit": end + 1}))
    items, has_more = tasks[request.cursor : end], len(tasks) > end
    if request.pagination != "cursor":
        return items
    return shapes.TaskPage(items=items, has_more=has_more, next_cursor=str(end) if has_more else None)


@routes.add("GET", API + "/tasks/{task_id}", gives=results.Task)
def read_task(call: Call) -> results.Task:
    """See how far the summarising of one commit has come."""
    return call.engine.task(call.caller.account, call.caller.user, call.path["task_id"])


@routes.add("POST", API + "/tasks/{task_id}/cancel", gives=None)
def cancel_task(call: Call) -> None:
    """Always refused: an archive is summarised sooner or later."""
    read_task(call)
    raise PermissionDenied("a task cannot be cancelled; to drop its messages, rewind or delete the session")


@routes.add("GET", API + "/system/status", gives=shapes.SystemStatus)
def system_status(call: Call) -> shapes.SystemStatus:
    """Name the caller."""
    return shapes.SystemStatus(initialized=True, user=call.caller.user)


@routes.add("DELETE", API + "/admin/accounts/{account}/users/{user}", gives=results.Owner)
def erase_user(call: Call) -> results.Owner:
    """Remove every byte that belongs to a user. For root, or an admin of that account."""
    account, user, _ = SessionKey(call.path["account"], call.path["user"], "-").checked()
    if not call.caller.administers(account):
        raise PermissionDenied("erasing a user takes the root key, or an admin's key for that account")
    call.engine.erase_user(account, user)
    return results.Owner(account_id=account, user_id=user)
