"""From a request to the function that answers it."""

from collections.abc import Callable
from typing import Any, TypeVar

from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.operations import (
    delete,
    given_hits,
    inspection,
    outside,
    placement,
    recall,
    repairs,
    snapshots,
    spans,
    stored_messages,
    tasks,
    timeline,
    unindexed,
)
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.operations.table import OPERATIONS
from turnkeep.core.operations.users import Sessions
from turnkeep.core.requests import Ask, UserAsk
from turnkeep.core.search.indexer import ReadUnindexed
from turnkeep.core.search.recaller import Look, ReadWithRecall
from turnkeep.core.store import troubles

R = TypeVar("R")

# The messages that only turnkeep's own tools send. They have no route, so they have no row in the table.
_INTERNAL: dict[type[Any], Callable[[OpenSession, Any], Any]] = {
    ReadWithRecall: recall.read_with_recall,
    ReadUnindexed: unindexed.read_unindexed,
    delete.DeleteIfIdle: delete.delete_if_idle,
    given_hits.NoteGivenHits: given_hits.note_given_hits,
    given_hits.ReadGivenHits: given_hits.read_given_hits,
    inspection.Inspect: inspection.inspect,
    inspection.ReadBranchUsage: inspection.read_branch_usage,
    inspection.ReadStamp: inspection.read_stamp,
    placement.ReadPlacement: placement.read_placement,
    snapshots.TakeSnapshot: snapshots.take_snapshot,
    spans.ReadSpan: spans.read_span,
    stored_messages.FindMessage: stored_messages.find_message,
    stored_messages.LocateMessage: stored_messages.locate_message,
    stored_messages.ReadMessages: stored_messages.read_messages,
    stored_messages.ReadOutline: stored_messages.read_outline,
    stored_messages.ReadStoredArchive: stored_messages.read_stored_archive,
    tasks.ListSessionTasks: tasks.list_session_tasks,
    tasks.ReadSessionTask: tasks.read_session_task,
    timeline.ReadTimeline: timeline.read_timeline,
    troubles.DropDerived: repairs.drop_derived,
    troubles.LeaveHint: repairs.leave_hint,
    troubles.RemoveOrphan: repairs.remove_orphan,
    troubles.RemoveUnfinishedArchive: repairs.remove_unfinished_archive,
    troubles.RepairLog: repairs.repair_log,
    troubles.RestoreCarried: repairs.restore_carried,
    troubles.RewriteOverview: repairs.rewrite_overview,
    troubles.TidyArchive: repairs.tidy_archive,
}

_FUNCTIONS: dict[type[Any], Callable[..., Any]] = {row.request: row.run for row in OPERATIONS} | _INTERNAL
_AROUND: dict[type[Any], Callable[..., Any]] = {row.request: row.around for row in OPERATIONS if row.around}
_AROUND |= {kind: outside.look for kind in _INTERNAL if issubclass(kind, Look)}


def ask_session(sessions: Sessions, key: SessionKey, request: Ask[R]) -> R:
    """On the caller's thread. Most requests go straight to the session's actor, which calls `run_on_session`."""
    around = _AROUND.get(_listed_class(type(request)))
    if around is None:
        return sessions.ask_actor(key, request)
    answer: R = around(sessions, key, request)
    return answer


def run_on_session(session: OpenSession, request: Ask[R]) -> R:
    answer: R = _FUNCTIONS[_listed_class(type(request))](session, request)
    return answer


def run_for_user(sessions: Sessions, owner: UserKey, request: UserAsk[R]) -> R:
    answer: R = _FUNCTIONS[_listed_class(type(request))](sessions, owner, request)
    return answer


def _listed_class(kind: type[Any]) -> type[Any]:
    """A route may parse into a subclass of a request, with fields of its own."""
    for base in kind.__mro__:
        if base in _FUNCTIONS:
            return base
    raise TypeError(f"no operation takes a {kind.__name__}")
