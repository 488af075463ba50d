"""Removing the sessions that nobody has written to for a long time."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta

from turnkeep.core.errors import InvalidArgument, SessionNotFound
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.messages.message import iso_time
from turnkeep.core.operations.delete import DeleteIfIdle
from turnkeep.core.results import Reply
from turnkeep.core.store.interface import Store
from turnkeep.maintenance.access import engine_of
from turnkeep.runtime import Sessions

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([smhdw])")


class IdleSession(Reply):
    account: str
    user: str
    session_id: str
    updated_at: str
    total_message_count: int


class Collected(Reply):
    """`sessions` were removed, or in a dry run would be."""

    dry_run: bool
    idle_since: str
    sessions: list[IdleSession]
    kept: int


def gc(
    runtime: Sessions,
    older_than: timedelta | str,
    *,
    confirm: bool = False,
    user: str | None = None,
    account: str | None = None,
) -> Collected:
    """Finds the sessions that have not changed for `older_than`, such as "30d". `confirm` removes them.

    They are everybody's, unless a `user` or an `account` is named.
    """
    engine = engine_of(runtime)
    horizon = max(0.0, engine.store.clock.now() - _seconds(older_than))
    result = Collected(dry_run=not confirm, idle_since=iso_time(horizon), sessions=[], kept=0)
    for key in _keys(engine.store, runtime.account, user, account):
        meta = engine.store.reader(key).meta()
        if meta and max(meta.created_at, meta.updated_at) > horizon:  # it need not be opened
            result.kept += 1
            continue
        with suppress(SessionNotFound):
            info = engine.ask(key, DeleteIfIdle(horizon, confirm))
            if info is None:
                result.kept += 1
                continue
            result.sessions.append(
                IdleSession(
                    account=key.account,
                    user=key.user,
                    session_id=key.id,
                    updated_at=info.updated_at,
                    total_message_count=info.total_message_count,
                )
            )
    return result


def _keys(store: Store, own_account: str, user: str | None, account: str | None) -> Iterable[SessionKey]:
    if user is None:
        return (key for key in store.keys() if account in (None, key.account))  # noqa: SIM118
    owner = UserKey(own_account if account is None else account, user).checked()
    return [owner.session(id) for id, _ in store.sessions(owner)]


def _seconds(duration: timedelta | str) -> float:
    if isinstance(duration, timedelta) and duration >= timedelta():
        return duration.total_seconds()
    if isinstance(duration, str):
        match = _DURATION.fullmatch(duration.strip())
        if match:
            return float(match[1]) * _UNIT_SECONDS[match[2]]
    raise InvalidArgument(
        f"older_than: expected a number and one of s, m (minutes), h, d and w, such as 30d; got {duration!r:.60}"
    )
