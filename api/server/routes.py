"""The daemon's JSON routes. Most are derived from the table of operations; these are the ones written by hand."""

from turnkeep import recall_tools
from turnkeep.core import requests, results
from turnkeep.core.errors import PermissionDenied, TooLarge
from turnkeep.core.keys import UserKey
from turnkeep.core.messages.drafts import drafts_of
from turnkeep.core.operations.table import OPERATIONS, SESSION
from turnkeep.core.policies import SessionConfig
from turnkeep.openviking import search_routes, session_routes, system_routes, tree_routes
from turnkeep.server import models
from turnkeep.server.endpoints import Call, Endpoint, Endpoints, derived
from turnkeep.session import Session, new_session_id

routes = Endpoints()


@routes.replace(requests.Append, takes=models.NewMessages, gives=results.Appended)
def append_messages(call: Call, request: models.NewMessages) -> results.Appended:
    if len(request.messages) > models.MAX_BATCH_MESSAGES:
        raise TooLarge(f"messages: a request holds at most {models.MAX_BATCH_MESSAGES:,}; send smaller batches")
    drafts = drafts_of(
        request.messages,
        request.format,
        request.ids,
        request.pinned,
        request.created_at,
        usage=request.usage,
        whole_replies=True,
    )
    append = requests.Append(drafts, request.create, request.expect_last, request.receipt)
    return session_routes.append(call, append, request.auto_commit_policy)


@routes.replace(requests.Sync, takes=models.SyncMessages, gives=results.Synced)
def sync(call: Call, request: models.SyncMessages) -> results.Synced:
    session = Session(call.engine, call.key, request.format, SessionConfig(), request.create)
    return session.sync(**{name: value for name, value in request if name != "create"})


@routes.add("GET", SESSION + "/context", takes=models.ReadContext, gives=results.Context)
def read_context(call: Call, request: models.ReadContext) -> results.Context:
    """Read what to send to the model."""
    return read_context_with_tools(call, requests.ReadContext.of(dict(request)))


@routes.replace(requests.ReadContext, takes=requests.ReadContext, gives=results.Context)
def read_context_with_tools(call: Call, request: requests.ReadContext) -> results.Context:
    return call.ask(requests.ReadSharedContext.model_construct(**dict(request)))


@routes.add("GET", SESSION + "/search", takes=models.SearchSession, gives=models.Hits)
def search_session(call: Call, request: models.SearchSession) -> models.Hits:
    """Search one session's whole history."""
    session = Session(call.engine, call.key, "native", SessionConfig(), create=False)
    return models.Hits(hits=session.search(request.q, request.limit))


@routes.add("GET", SESSION + "/tools", takes=models.ListTools, gives=models.Tools)
def tools(call: Call, request: models.ListTools) -> models.Tools:
    """Read the schemas of the tools with which an agent gets back what its context has left out."""
    return models.Tools(tools=recall_tools.schemas(request.format))


@routes.add("POST", SESSION + "/tools/run", takes=models.RunTool, gives=models.ToolAnswer)
def run_tool(call: Call, request: models.RunTool) -> models.ToolAnswer:
    """Answer a model's call to one of those tools. Nothing is stored."""
    session = Session(call.engine, call.key, request.format, SessionConfig(), create=False)
    return models.ToolAnswer(message=session.run_tool(request.call))


@routes.replace(requests.Fork, takes=models.ForkSession, gives=results.SessionInfo)
def fork(call: Call, request: models.ForkSession) -> results.SessionInfo:
    copy = call.caller.key(new_session_id() if request.session_id is None else request.session_id)
    call.ask(requests.Fork(session_id=copy.id, up_to_message_id=request.up_to_message_id))
    return call.engine.ask(copy, requests.Describe())


@routes.replace(requests.Move, takes=requests.Move, gives=None)
def move_session(call: Call, request: requests.Move) -> None:
    if not call.caller.administers(call.caller.account):
        raise PermissionDenied("moving a session takes the root key, or an admin's key for that account")
    call.ask(request)


@routes.replace(requests.EraseUser, gives=results.Erased)
def erase_user(call: Call) -> results.Erased:
    owner = UserKey(call.path["account"], call.path["user"]).checked()
    if not call.caller.administers(owner.account):
        raise PermissionDenied("erasing a user takes the root key, or an admin's key for that account")
    return call.engine.ask_user(owner, requests.EraseUser())


def api_endpoints() -> list[Endpoint]:
    """Every route that OpenAPI describes, but the probes. They are tried in order, so appends come early."""
    by_name = {endpoint.name: endpoint for endpoint in (*session_routes.routes, *routes)}
    for operation in OPERATIONS:
        if operation.name not in by_name:
            by_name[operation.name] = derived(operation)
    return [*by_name.values(), *search_routes.routes, *tree_routes.routes, *system_routes.routes]
