"""Listing one user's sessions, by id or by recent activity. It asks no session, so it opens none."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import islice

from turnkeep.core import requests
from turnkeep.core.errors import SessionNotFound
from turnkeep.core.keys import UserKey
from turnkeep.core.labels import matches
from turnkeep.core.messages.message import iso_time
from turnkeep.core.operations.users import Sessions
from turnkeep.core.results import SessionEntry
from turnkeep.core.store.interface import Store
from turnkeep.core.store.records import Listed


def list_sessions(sessions: Sessions, owner: UserKey, request: requests.ListSessions) -> list[SessionEntry]:
    if request.order == "recent":
        found = _by_activity(sessions.store, owner, request.after)
    else:
        found = _by_id(sessions.store, owner, request)
    wanted = request.metadata
    if wanted:
        found = (listed for listed in found if matches(listed.metadata, wanted))
    return [_entry(owner, listed) for listed in islice(found, request.limit)]


def _by_activity(store: Store, owner: UserKey, after: str | None) -> Iterator[Listed]:
    found = iter(store.recent(owner))
    if after is None:
        return found
    for listed in found:
        if listed.id == after:
            return found
    problem = f"after: there is no session {after!r:.200}; pass the one before it, or start again"
    raise SessionNotFound(problem, resource=after[:200], type="session")


def _by_id(store: Store, owner: UserKey, request: requests.ListSessions) -> Iterator[Listed]:
    after = request.after or ""
    if request.metadata:  # any of them may match
        later = [listed for listed in store.recent(owner) if listed.id > after]
        return iter(sorted(later, key=lambda listed: listed.id))
    page = [store.listed(owner.session(id)) for id, _ in store.sessions(owner, after, request.limit)]
    return (listed for listed in page if listed)


def _entry(owner: UserKey, listed: Listed) -> SessionEntry:
    return SessionEntry(
        session_id=listed.id,
        uri=owner.session(listed.id).uri,
        mod_time=iso_time(listed.changed_at),
        active_at=iso_time(listed.active_at),
        title=listed.title,
        metadata=deepcopy(listed.metadata),
    )
