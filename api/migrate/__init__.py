"""Importing an OpenViking data directory: `viking/<account>/user/<user>/sessions/<id>`."""

import os
from collections.abc import Callable, Iterator

from turnkeep.actors import messages as m
from turnkeep.core.errors import AlreadyExists, InvalidArgument, NotFound
from turnkeep.core.keys import SessionKey
from turnkeep.core.operations.stored_messages import FindMessage
from turnkeep.core.results import Reply
from turnkeep.core.store.opening import is_folder
from turnkeep.engine import Engine
from turnkeep.maintenance.access import engine_of
from turnkeep.openviking import session_files as openviking
from turnkeep.openviking.folders import Folder, LeftBehind
from turnkeep.openviking.importer import SnapshotBuilder
from turnkeep.runtime import Sessions

__all__ = ["Import", "check_source", "import_openviking"]

_NO_SESSION = "turnkeep imports only sessions"


class ImportedSession(Reply):
    account: str
    user: str
    session_id: str
    messages: int
    archives: int
    tool_results: int
    uncovered_archives: int


class Import(Reply):
    """`refused` counts the sessions of which nothing was imported; `left_behind` says why."""

    sessions: list[ImportedSession]
    already_imported: int = 0
    refused: int = 0
    left_behind: list[LeftBehind]

    def lines(self) -> list[str]:
        counts = {
            "Sessions imported": len(self.sessions),
            "Messages": sum(session.messages for session in self.sessions),
            "Archives": sum(session.archives for session in self.sessions),
            "Archives to summarise again": sum(session.uncovered_archives for session in self.sessions),
            "Stored tool results": sum(session.tool_results for session in self.sessions),
            "Sessions that were here already": self.already_imported,
            "Sessions not imported": self.refused,
        }
        lines = [f"{label}: {count:,}" for index, (label, count) in enumerate(counts.items()) if count or not index]
        return lines + [f"Left behind: {left.path}: {left.reason}" for left in self.left_behind]


def import_openviking(
    runtime: Sessions, path: str | os.PathLike[str], progress: Callable[[int, int], object] | None = None
) -> Import:
    """Adds each session that the store lacks, whole or not at all. `progress` is told how many are done, of how many.

    What OpenViking left unsummarised stays in context, until a runtime that does background work covers it.
    """
    engine = engine_of(runtime)
    check_source(path, engine.store.location)
    report = Import(sessions=[], left_behind=[])
    found = list(_sessions(os.path.expanduser(path), report.left_behind))
    for done, (parent, key) in enumerate(found, 1):
        left: list[LeftBehind] = []
        try:
            _import(engine, parent, key, left, report)
        except InvalidArgument as error:
            report.refused += 1
            left = [LeftBehind(path=parent.path(key.id), reason=f"the whole session: {error.message}")]
        report.left_behind += left
        if progress:
            progress(done, len(found))
    return report


def check_source(source: str | os.PathLike[str], data: str | os.PathLike[str]) -> None:
    """Needs no store, so that none is made for an import that cannot start."""
    outer, inner = (os.path.realpath(os.path.expanduser(path)) for path in (source, data))
    if is_folder(data) and os.path.commonpath([outer, inner]) == outer:
        raise InvalidArgument(f"data: {inner} is inside the directory to import; name a folder outside it")
    if not any(_sessions(outer, [])):
        raise InvalidArgument(f"{source}: expected OpenViking's data directory, with viking/ACCOUNT/user/USER/sessions")


def _sessions(path: str, left: list[LeftBehind]) -> Iterator[tuple[Folder, SessionKey]]:
    top = Folder(path, "", left)
    viking = top.folder("viking") or top
    for account_name, account in _children(viking):
        for user_name, user in _children(account.folder("user")):
            sessions = user.folder("sessions")
            if sessions:
                ids = sessions.folder_names()
                yield from ((sessions, SessionKey(account_name, user_name, id)) for id in ids)
                sessions.leave_rest(_NO_SESSION, (*openviking.DERIVED, *ids))
    top.leave_rest(_NO_SESSION)


def _children(parent: Folder | None) -> Iterator[tuple[str, Folder]]:
    """Each folder in `parent`. Whatever the caller does not take from one is left behind."""
    if parent:
        for name in parent.folder_names():
            child = parent.folder(name)
            if child:
                yield name, child
                child.leave_rest(_NO_SESSION, openviking.DERIVED)
        parent.leave_rest(_NO_SESSION, openviking.DERIVED)


def _import(engine: Engine, parent: Folder, key: SessionKey, left: list[LeftBehind], report: Import) -> None:
    source = parent.folder(key.checked().id, left)
    assert source
    if engine.store.reader(key).meta():
        _check_same(engine, key, source)
        report.already_imported += 1
        left.clear()
        return
    built = SnapshotBuilder(engine.store.clock, source, engine.supervisor.chunk_tokens())
    snapshot = built.build(key)
    try:
        engine.store.load(key, snapshot)
    except AlreadyExists:
        raise _taken() from None
    if snapshot.hints:
        engine.supervisor.tell_recovery(m.Changed(key))
    report.sessions.append(
        ImportedSession(
            account=key.account,
            user=key.user,
            session_id=key.id,
            messages=built.head,
            archives=built.count,
            tool_results=len(built.outputs),
            uncovered_archives=len(built.unsettled),
        )
    )


def _check_same(engine: Engine, key: SessionKey, source: Folder) -> None:
    """The session in the store is an import of this one if it has its newest message."""
    folders = [source, *(archive.folder for archive in reversed(openviking.archives_of(source)))]
    ids = ([draft.id for draft in openviking.drafts_in(folder) if draft.id] for folder in folders)
    newest = next(filter(None, ids), [""])[-1]
    try:
        if newest:
            engine.ask(key, FindMessage(newest))
    except NotFound:
        raise _taken() from None


def _taken() -> InvalidArgument:
    return InvalidArgument("the store has a session of this id with other messages; delete it to import this one")
