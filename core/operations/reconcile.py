"""Bringing a session to rest. Recovery asks for it whenever anything suggests that something may be due.

It is always safe to ask, and what is done follows from the session alone: a repair after a crash, an idle commit, the
end of a redaction's sieves, and the hints that must be there until Phase 2 and those two have happened.
"""

from typing import NamedTuple

from msgspec.structs import replace

from turnkeep.core.archive.states import Removed
from turnkeep.core.operations.commit import auto_commit_due, commit, seconds_until_allowed
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.redaction.fingerprints import next_expiry, without_expired_sieves
from turnkeep.core.requests import Commit


class _Idle(NamedTuple):
    """`commit` is due now, or else the session should be looked at again in `seconds`, if ever."""

    commit: Commit | None = None
    seconds: float | None = None


def reconcile_archives(session: OpenSession, tidied: int | None) -> bool:
    """Returns whether Phase 2 should look. `tidied` is the archive count at which it last found nothing to do."""
    store, state = session.store, session.state
    store.look_at_archives()
    store.repair()
    remove_unfinished_archive(session)
    hinted = store.has_hint("work")
    if state.coverage.unsettled:
        if not hinted:
            store.leave_hint("work")
        return True
    if hinted and tidied == state.coverage.count:
        store.clear_hint("work")
        return False
    return hinted


def remove_unfinished_archive(session: OpenSession) -> None:
    count = session.state.coverage.count
    if session.store.has_unfinished_archive():
        session.effects.change_archives(count, [Removed(count + 1)])


def drop_expired_sieves(session: OpenSession) -> float | None:
    """Returns the seconds until more expire, or None if none is left.

    A redaction and a fork leave only the hint of work, so this must leave its own before that one is cleared.
    """
    store, state, now = session.store, session.state, session.clock.now()
    redactions = without_expired_sieves(state.meta.redactions, now)
    if redactions != state.meta.redactions:
        store.repair()
        store.note_read(state.version, replace(state.meta, redactions=redactions))  # it is no use of the session
    due = next_expiry(redactions)
    is_hinted = store.has_hint("sieve")
    if due is None:
        if is_hinted:
            store.clear_hint("sieve")
        return None
    if not is_hinted:
        store.leave_hint("sieve", due)
    return due - now


def commit_if_idle(session: OpenSession) -> float | None:
    """Returns the seconds after which to ask again, or None if no idle commit is coming."""
    idle = _idle(session)
    if idle.commit:
        commit(session, idle.commit, "idle")
        idle = _idle(session)
    return idle.seconds


def leave_idle_hint(session: OpenSession) -> None:
    """Comes before the first append that could make an idle commit due, so that a restart cannot forget it."""
    state = session.state
    if state.idle_timeout:
        session.store.leave_hint("idle", session.clock.now() + state.idle_timeout)
        state.changes += 1  # so that the actor sets a timer
    state.idle_hinted = True


def _idle(session: OpenSession) -> _Idle:
    """Also leaves or clears the idle hint, to match."""
    store, state = session.store, session.state
    if not state.commits_when_idle:
        if store.has_hint("idle"):
            store.clear_hint("idle")
        state.idle_hinted = False
        return _Idle()
    idle_seconds = max(0.0, session.clock.now() - state.last_message_at)
    wait = max(state.idle_timeout - idle_seconds, seconds_until_allowed(session))
    if not wait:
        return _Idle(commit=auto_commit_due(session, idle_seconds))
    if not state.idle_hinted:
        leave_idle_hint(session)
    return _Idle(seconds=wait)
