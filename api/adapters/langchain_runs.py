"""The runs of a LangGraph graph: which session each has, and what its state says of the conversation.

A graph's state is the conversation from the place where that state began. That place is noted in the state, under
`turnkeep`, so a checkpointer keeps it. Whatever happens to such a state then happens to the session: time travel,
`RemoveMessage`, an edit. An empty state after a restart has no note, and so removes nothing.

An agent that is a node of another graph starts each run with no state but what that graph hands it. So it gives the
note to that graph, which keeps it if it has the key, and also puts it on each reply, which any graph keeps. Without a
checkpointer only agents that run side by side note their replies, for the node that gets them all in another order.

LangGraph gives its hooks no name for a run. But within one, the messages of the state stay the same objects, while a
run that resumes has new ones. So a run is known by the last message that it saw.
"""

import threading
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from itertools import compress, pairwise, takewhile
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.config import get_config

from turnkeep.adapters.fitter import Fitter
from turnkeep.adapters.langchain_messages import Messages, messages_of, text_of
from turnkeep.adapters.langchain_siblings import Group, Place, Task, are_siblings, group_of
from turnkeep.adapters.session_access import SessionAccess
from turnkeep.adapters.sources import SessionFinder, short_hash, sub_agent_session_id
from turnkeep.adapters.transcript import Transcript
from turnkeep.core.errors import InvalidArgument, NotFound
from turnkeep.core.values import Json

NOTE = "turnkeep"
OWN_NOTE = "turnkeep_own"  # that of an agent which is no node, and so has nobody to show it to

# The thread whose tool is running now, if the middleware has started it.
calling_thread: ContextVar[str | None] = ContextVar("turnkeep_calling_thread", default=None)

_MAX_SESSIONS = 256
_MAX_RUNS = 32  # of one session at once
_DIALECT = Messages()
_STATE_ID = "state_"  # how the stored id of a state's first message begins
_SECOND_RUN_STEP = 3  # the earliest step of a graph at which a thread's second run can call a model


class Run:
    """One state's messages on their way to a session."""

    def __init__(self, access: SessionAccess, whole_history: bool) -> None:
        self.access = access
        self.transcript = Transcript(access, _DIALECT)
        self.fitter = Fitter(self.transcript, messages_of, lambda message: _DIALECT.bodies(message, None))
        self.stores_early = False
        self.tool_step: int | None = None  # the graph's step in which a tool last ran
        self.is_over = False
        self.place: Place = ()
        self.group = Group()
        self._whole_history = whole_history
        self._seen = 0  # how many messages the state had
        self._last: AnyMessage | None = None
        self._rewritten: list[AnyMessage] | None = None  # what an outer middleware made of those

    def is_continued_by(self, messages: Sequence[AnyMessage], place: Place) -> bool:
        if are_siblings(place, self.place) or (place != self.place and self.group.has_siblings(self.place)):
            return False
        return 0 < self._seen <= len(messages) and messages[self._seen - 1] is self._last

    def leading(self, messages: list[AnyMessage] | None = None) -> AbstractContextManager[None]:
        """Meanwhile no sibling writes, and the session holds this run's list. A new run gives its `messages`."""
        return self.group.led_by(self.place, self.transcript, _after_system(messages or []))

    def note(self) -> Json:
        return {"session": self.access.session.id, "start": self.transcript.start}

    def record(self, state: Mapping[str, Any], *, is_last: bool = False) -> None:
        """Stores what the state has gained since the last model call. `is_last` says that its node ends with this."""
        held = state["messages"]
        with self.leading(held):
            if self._rewritten is None:
                self._store(state, held)
            else:
                self._rewritten += held[self._seen :]
                self._store(state, self._rewritten)
            if is_last:
                self.group.end(self.place)

    def fit(
        self, state: Mapping[str, Any], messages: list[AnyMessage], beside: Sequence[Any]
    ) -> tuple[list[AnyMessage], list[AnyMessage]]:
        """Stores the conversation that a request has. Returns its context, and the request's messages with that."""
        held = state.get("messages") or []
        opening, conversation, closing = _apart(messages, held)
        opening = [*opening, *_leading_system(conversation)]
        with self.leading(conversation):
            self._rewritten = None if conversation == held else list(conversation)
            self._store(state, conversation, is_request=True)
            shown = self.fitter.context([*beside, *map(text_of, (*opening, *closing))])
        return shown, [*opening, *shown, *closing]

    def _store(self, state: Mapping[str, Any], messages: list[AnyMessage], is_request: bool = False) -> None:
        held = state.get("messages") or []
        said = _after_system(messages)
        gained = held[self._seen :]
        is_resent = is_request and not gained and len(said) > 1 and isinstance(said[-1], HumanMessage)
        if self.transcript.start is None or is_resent or any(isinstance(message, HumanMessage) for message in gained):
            self._open(state, said)
        else:
            self.transcript.extend(said, is_request=is_request)
        self._seen = len(held)
        self._last = held[-1] if held else None
        self.is_over = isinstance(self._last, AIMessage) and not self._last.tool_calls

    def _open(self, state: Mapping[str, Any], said: list[AnyMessage]) -> None:
        note = self._note_in(state)
        first_id = _STATE_ID + short_hash(said[0].id) if said and said[0].id else None
        start = self.transcript.start
        if self._whole_history and said:
            start = ""
        elif note:
            start = note["start"]
        elif start is None and first_id and _has_checkpointer():
            start = self._start_without_note(first_id)
        self.transcript.open(said, start, keep_steps=note is None, first_id=first_id)

    def _note_in(self, state: Mapping[str, Any]) -> Json | None:
        notes = [state.get(OWN_NOTE), state.get(NOTE)]
        if _callers():
            notes += [message.response_metadata.get(NOTE) for message in reversed(state.get("messages") or [])]
        return next((note for note in notes if note and note.get("session") == self.access.session.id), None)

    def _start_without_note(self, first_id: str) -> str | None:
        """A note comes with the first reply. A state may have gone back to before that, or may never have had one."""
        with suppress(NotFound):
            return self.transcript.id_before(first_id)
        if _metadata().get("checkpoint_id"):  # time travel
            return ""
        if (graph_step() or 0) >= _SECOND_RUN_STEP:
            newest = "".join(self.access.session.page(1).message_ids)
            if newest.startswith(_STATE_ID):  # the first call failed, and its query has left the state since
                return self.transcript.id_before(newest)
        return None


class Runs:
    """The runs that may yet go on, for each session."""

    def __init__(self, finder: SessionFinder, whole_history: bool) -> None:
        self._finder = finder
        self._whole_history = whole_history
        self._runs: dict[Hashable, list[Run]] = {}
        self._lock = threading.Lock()

    def named(self, runtime: Any) -> SessionAccess:
        return self._finder.named(runtime, _session_id)

    def of(self, named: SessionAccess, state: Mapping[str, Any], place: Place) -> Run:
        key = (id(named.session.backend), named.session.key)
        messages = state.get("messages") or []
        group = group_of(key, place)
        with self._lock:
            for run in reversed(self._runs.get(key, ())):
                if run.is_continued_by(messages, place):
                    if run.place != place:
                        run.place, run.group = place, group
                    return run
        self._finder.bring_over(named)
        run = Run(named, self._whole_history)
        run.place, run.group = place, group
        with self._lock:
            going = [other for other in self._runs.pop(key, ()) if not other.is_over]
            self._runs[key] = [*going, run][-_MAX_RUNS:]
            if len(self._runs) > _MAX_SESSIONS:
                del self._runs[next(iter(self._runs))]
        return run


def graph_step() -> int | None:
    return _metadata().get("langgraph_step")


def node_place() -> Place:
    """The place of the node that is running."""
    configurable = _config().get("configurable", {})
    names = configurable.get("checkpoint_ns", "").split("|")
    checkpoint_ids = configurable.get("checkpoint_map", {})  # by the namespace of each graph
    tasks = [Task(checkpoint_ids.get("|".join(names[:depth]), ""), name) for depth, name in enumerate(names)]
    return tuple(task for task in tasks if task.checkpoint_id)


def agent_place() -> Place:
    """The place of the agent whose node is running."""
    return node_place()[:-1]


def thread_id() -> str | None:
    id = _config().get("configurable", {}).get("thread_id")
    return None if id is None else str(id)


def is_kept_by_another_graph() -> bool:
    """Whether this graph runs inside another, which has a checkpointer."""
    return bool(_callers()) and _has_checkpointer()


def _has_checkpointer() -> bool:
    return any(isinstance(value, BaseCheckpointSaver) for value in _config().get("configurable", {}).values())


def _callers() -> list[str]:
    """The nodes of other graphs that this one runs inside."""
    namespace: str = _config().get("configurable", {}).get("checkpoint_ns", "")
    return namespace.split("|")[:-1]


def _config() -> Mapping[str, Any]:
    try:
        return get_config()
    except RuntimeError:  # called from outside a graph
        return {}


def _metadata() -> Json:
    return _config().get("metadata") or {}


def _session_id() -> str:
    """The thread's id. A sub-agent that a tool runs inherits that, so it gets the place of its call as well."""
    id = thread_id()
    if id is None:
        raise InvalidArgument('thread_id: pass config={"configurable": {"thread_id": ...}}, or give one session')
    callers = _callers()
    if callers and (calling_thread.get() == id or any(caller.startswith("tools:") for caller in callers)):
        return sub_agent_session_id(id, "|".join(callers))
    return id


def _leading_system(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """They are sent with each run, so they are not stored."""
    return list(takewhile(lambda message: isinstance(message, SystemMessage), messages))


def _after_system(messages: list[AnyMessage]) -> list[AnyMessage]:
    """Most often the list itself, since a copy at each Step takes time in a long run."""
    system = len(_leading_system(messages))
    return messages[system:] if system else messages


def _apart(
    messages: list[AnyMessage], state: list[AnyMessage]
) -> tuple[list[AnyMessage], list[AnyMessage], list[AnyMessage]]:
    """The conversation, between the messages that an outer middleware has added for this call alone."""
    if messages == state:
        return [], messages, []
    ids = {message.id for message in state}
    if not any(message.id in ids for message in messages):
        return [], messages, []
    rewritten = _rewritten(messages, state)
    lasting = [
        message.id in ids or at in rewritten or isinstance(message, ToolMessage) for at, message in enumerate(messages)
    ]
    first = lasting.index(True)
    closing = [message for message, lasts in zip(messages[first:], lasting[first:], strict=True) if not lasts]
    return messages[:first], list(compress(messages, lasting)), closing


def _rewritten(messages: list[AnyMessage], state: list[AnyMessage]) -> set[int]:
    """The positions of new messages that stand, one for one, where messages of the state are missing."""
    places = {message.id: place for place, message in enumerate(state)}
    known = [(at, places[message.id]) for at, message in enumerate(messages) if message.id in places]
    found: set[int] = set()
    for (at, place), (next_at, next_place) in pairwise([(-1, -1), *known, (len(messages), len(state))]):
        new = [message.type for message in messages[at + 1 : next_at]]
        missing = [message.type for message in state[place + 1 : next_place]]
        if new == missing:
            found.update(range(at + 1, next_at))
    return found
