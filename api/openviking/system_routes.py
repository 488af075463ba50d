"""The routes through which OpenViking's SDKs ask how the server is, and wait for its background work."""

from contextlib import suppress
from typing import Annotated

from pydantic import Field

from turnkeep.core import requests
from turnkeep.core.errors import NotFound, SessionNotFound, Unavailable
from turnkeep.core.operations.table import API
from turnkeep.core.results import Reply, SessionInfo
from turnkeep.openviking.search_models import Options
from turnkeep.server.endpoints import Call, Endpoints
from turnkeep.waiting import pauses, timed_out

routes = Endpoints()

MAX_WAIT_SECONDS = 600


class SystemStatus(Reply):
    initialized: bool
    user: str


class Component(Reply):
    name: str
    is_healthy: bool
    has_errors: bool
    status: str


class Observed(Reply):
    """A failing model is among the `errors`, but leaves the daemon healthy, since appends and reads go on."""

    is_healthy: bool
    healthy: bool = Field(description="The same, under the name that the LangChain integration looks for.")
    errors: list[str]
    components: dict[str, Component]


class Queue(Reply):
    processed: int = Field(description="The archives that were waited for.")
    requeue_count: int = 0
    error_count: int = 0
    errors: list[str] = Field(default=[])


class WaitRequest(Options):
    timeout: Annotated[float, Field(ge=0, allow_inf_nan=False)] = Field(
        default=MAX_WAIT_SECONDS, description="In seconds. A longer one is cut to the default."
    )


@routes.add("GET", API + "/system/status", gives=SystemStatus)
def system_status(call: Call) -> SystemStatus:
    """Name the caller."""
    return SystemStatus(initialized=True, user=call.caller.user)


@routes.add("GET", API + "/observer/system", gives=Observed)
def observe_system(call: Call) -> Observed:
    """Say how the store, the summariser and the caller's background work are."""
    supervisor = call.engine.supervisor
    is_usable = call.engine.store.is_usable()
    error = call.engine.last_error()
    due = len(_with_work(call)) if is_usable else 0
    store = "The store can be used." if is_usable else "The store cannot be used."
    summariser = f"The summariser is {supervisor.summariser.name}."
    if error:
        summariser += f" Its last call failed: {error}"
    components = [
        Component(name="filesystem", is_healthy=is_usable, has_errors=not is_usable, status=store),
        Component(name="models", is_healthy=not error, has_errors=bool(error), status=summariser),
        Component(name="queue", is_healthy=True, has_errors=False, status=f"Sessions with summaries due: {due}."),
    ]
    return Observed(
        is_healthy=is_usable,
        healthy=is_usable,
        errors=[component.status for component in components if component.has_errors],
        components={component.name: component for component in components},
    )


@routes.add("GET", API + "/observer/{component}", gives=Component)
def observe_component(call: Call) -> Component:
    """One of the system's components."""
    name, components = call.path["component"], observe_system(call).components
    if name not in components:
        raise NotFound(f"turnkeep has only the components {', '.join(components)}", resource=name, type="component")
    return components[name]


@routes.add("POST", API + "/system/wait", takes=WaitRequest, gives=dict[str, Queue])
def wait_processed(call: Call, request: WaitRequest) -> dict[str, object]:
    """Wait until the caller's archives are summarised, and all that they have stored can be found."""
    ids = _with_work(call)
    call.engine.searcher.memories(call.caller.owner)  # indexes all their sessions, and so shows what is to be embedded
    ids += [entry.session_id for entry in call.ask_user(requests.ListSessions(order="recent", limit=1))]
    ids = list(dict.fromkeys(ids))
    unfinished = _unfinished(call, ids)
    archives = sum(info.uncovered_archives for info in unfinished)
    seconds = min(request.timeout, MAX_WAIT_SECONDS)
    for pause in pauses(seconds):
        if call.stopping.wait(pause):
            raise Unavailable("the daemon is stopping")
        unfinished = _unfinished(call, [info.session_id for info in unfinished])
        if not unfinished:
            return {"SessionCommit": Queue(processed=archives).wire()}
    raise timed_out(seconds, unfinished[0].last_error)


def _with_work(call: Call) -> list[str]:
    hints = call.engine.store.hints("work")
    return [hint.key.id for hint in hints if hint.key.owner == call.caller.owner]


def _unfinished(call: Call, session_ids: list[str]) -> list[SessionInfo]:
    infos = []
    for id in session_ids:
        with suppress(SessionNotFound):
            infos.append(call.engine.ask(call.caller.key(id), requests.Describe()))
    return [info for info in infos if info.uncovered_archives or info.embedding]
