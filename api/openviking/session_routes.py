"""The routes about sessions and tasks that OpenViking's clients call, where those differ from the table's."""

from dataclasses import replace

from turnkeep.core import requests, results
from turnkeep.core.errors import PermissionDenied
from turnkeep.core.messages.drafts import drafts_of
from turnkeep.core.operations.table import API, SESSION
from turnkeep.core.policies import AutoCommitPolicy, SessionConfig
from turnkeep.openviking import session_models as models
from turnkeep.server.endpoints import Call, Endpoints
from turnkeep.session import conflict_if_missing, new_session_id

routes = Endpoints()


@routes.add("POST", SESSION + "/messages", takes=models.NewMessage, gives=results.Appended)
def append_message(call: Call, request: models.NewMessage) -> results.Appended:
    """Store one message, and create the session if need be."""
    drafts = drafts_of([request.message()], "native", usage=request.usage)
    return append(call, requests.Append(drafts, True, request.expect_last, request.receipt), request.auto_commit_policy)


def append(call: Call, request: requests.Append, policy: AutoCommitPolicy | None) -> results.Appended:
    """A policy that comes with the messages is saved first, so that it applies to them."""
    if request.expect_last:
        request = replace(request, create=False)
    with conflict_if_missing(request.expect_last):
        if policy is not None:
            config = SessionConfig(auto_commit_policy=policy)
            call.ask(requests.Open(config=config, create="may" if request.create else "never"))
        return call.ask(request)


@routes.replace(requests.Commit, takes=models.CommitSession, gives=results.Committed)
def commit(call: Call, request: models.CommitSession) -> results.Committed:
    return call.ask(
        requests.Commit.of(request.model_dump(include=set(requests.Commit.model_fields), exclude_unset=True))
    )


@routes.replace(requests.Describe, takes=models.DescribeSession, gives=results.SessionInfo)
def describe_session(call: Call, request: models.DescribeSession) -> results.SessionInfo:
    if request.auto_create:
        return call.ask(requests.Open(create="may"))
    return call.ask(requests.Describe())


@routes.add("POST", API + "/sessions", takes=models.CreateSession, gives=models.Created)
def create_session(call: Call, request: models.CreateSession) -> models.Created:
    """Create a session."""
    if request.session_id in (".", ".."):
        raise PermissionDenied('session_id: HTTP clients drop "." and ".." from a URL; choose another id')
    config = SessionConfig.of(request.model_dump(include=set(SessionConfig.model_fields), exclude_unset=True))
    info = call.engine.ask(
        call.caller.key(request.session_id or new_session_id()), requests.Open(config=config, create="must")
    )
    return models.Created(**dict(info), ignored_fields=list(request.model_extra or ()))


@routes.add("PATCH", SESSION + "/config", takes=models.ChangePolicy, gives=results.SessionInfo)
def change_policy(call: Call, request: models.ChangePolicy) -> results.SessionInfo:
    """Change any of a session's settings but its memory policy."""
    config = SessionConfig.of(request.model_dump(include=set(SessionConfig.model_fields), exclude_unset=True))
    return call.ask(requests.Open(config=config, create="never"))


@routes.replace(requests.ListTasks, takes=models.ListTasks, gives=list[results.Task] | models.TaskPage)
def list_tasks(call: Call, request: models.ListTasks) -> list[results.Task] | models.TaskPage:
    end = request.cursor + request.limit
    wanted = request.model_dump(include=set(requests.ListTasks.model_fields))
    wanted["limit"] = end + 1  # one more shows whether another page follows; it may pass the limit for one page
    tasks = call.ask_user(requests.ListTasks.model_construct(**wanted))
    items, has_more = tasks[request.cursor : end], len(tasks) > end
    if request.pagination != "cursor":
        return items
    return models.TaskPage(items=items, has_more=has_more, next_cursor=str(end) if has_more else None)


@routes.add("POST", API + "/tasks/{task_id}/cancel", gives=None)
def cancel_task(call: Call) -> None:
    """Always refused: an archive is summarised sooner or later."""
    call.ask_user(requests.ReadTask(task_id=call.path["task_id"]))
    raise PermissionDenied("a task cannot be cancelled; to drop its messages, rewind or delete the session")
