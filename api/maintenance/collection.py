"""Removing the sessions that nobody has written to for a long time."""

import re
from contextlib import suppress
from datetime import timedelta

from turnkeep.actors import messages as m
from turnkeep.core.errors import InvalidArgument, SessionNotFound
from turnkeep.core.messages.message import iso_time
from turnkeep.core.operations import describe, reshape
from turnkeep.core.results import Reply
from turnkeep.core.store.files.meta import read_meta
from turnkeep.core.store.files.session import SessionFiles
from turnkeep.engine import disk_errors
from turnkeep.maintenance.walk import engine_of, places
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


def gc(runtime: Sessions, older_than: timedelta | str, *, confirm: bool = False) -> Collected:
    """Finds every user's sessions that have not changed for `older_than`, such as "30d". `confirm` removes them."""
    engine = engine_of(runtime)
    horizon = max(0.0, engine.store.clock.now() - _seconds(older_than))

    def collect(files: SessionFiles) -> IdleSession | None:
        changed_at = max(files.meta.created_at, files.meta.updated_at, describe.last_message_at(files))
        if not 0 < changed_at <= horizon:  # 0: damage has taken every date
            return None
        account, user, id = files.key
        idle = IdleSession(
            account=account, user=user, session_id=id, updated_at=iso_time(changed_at), total_message_count=files.head
        )
        if confirm:
            reshape.delete(files)
            engine.supervisor.removed(files.key)
        return idle

    result = Collected(dry_run=not confirm, idle_since=iso_time(horizon), sessions=[], kept=0)
    with disk_errors():
        for folder, key in places(engine.store):
            meta = read_meta(engine.store.disk, folder)
            recent = meta and max(meta.created_at, meta.updated_at) > horizon
            with suppress(SessionNotFound):
                if key and not recent and (idle := engine.ask(key, m.Inspect(collect))):
                    result.sessions.append(idle)
                else:
                    result.kept += 1
    return result


def _seconds(duration: timedelta | str) -> float:
    if isinstance(duration, timedelta) and duration >= timedelta():
        return duration.total_seconds()
    if isinstance(duration, str) and (match := _DURATION.fullmatch(duration.strip())):
        return float(match[1]) * _UNIT_SECONDS[match[2]]
    raise InvalidArgument(
        f"older_than: expected a number and one of s, m (minutes), h, d and w, such as 30d; got {duration!r:.60}"
    )
