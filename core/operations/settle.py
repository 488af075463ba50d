"""Bringing a session to rest: automatic commits, repairs, and the hints that say what is still due."""

from msgspec import Struct

from turnkeep.core.operations.append import hint_idle
from turnkeep.core.operations.commit import Archiver
from turnkeep.core.operations.describe import last_message_at
from turnkeep.core.requests import Commit
from turnkeep.core.store.files.session import SessionFiles
from turnkeep.core.store.files.store import Hint


class Idle(Struct, frozen=True):
    """`commit` is due now, or else the session should be looked at again in `seconds`, if ever."""

    commit: Commit | None = None
    seconds: float | None = None


def auto_commit_due(files: SessionFiles, idle_seconds: float = 0) -> Commit | None:
    trigger = files.trigger
    if not trigger or not trigger.is_due(files.live, files.head - files.archived, idle_seconds) or _pause(files):
        return None
    return Commit(**dict(trigger.policy.retention()))


def idle_state(files: SessionFiles) -> Idle:
    """Also leaves or clears the idle hint, to match."""
    trigger, store = files.trigger, files.store
    timeout = trigger.policy.idle_timeout_seconds if trigger else 0
    if trigger and timeout and trigger.is_due(files.live, files.head - files.archived, timeout):
        idle = max(0.0, files.clock.now() - last_message_at(files))
        if wait := max(timeout - idle, _pause(files)):
            if not files.idle_hinted:
                hint_idle(files)
            return Idle(seconds=wait)
        return Idle(commit=auto_commit_due(files, idle))
    if store.has_hint(files.key, "idle"):
        files.announce()  # another process may think that the hint is there
        store.clear_hint(files.key, "idle")
    files.idle_hinted = False
    return Idle()


def reconcile(files: SessionFiles, archiver: Archiver, tidied: int | None) -> bool:
    """Returns whether Phase 2 should look. `tidied` is the archive count at which it last found nothing to do."""
    store, key = files.store, files.key
    if files.archives.count(files.coverage.count) != files.coverage.count:
        files.reload()
    files.look_at_archives()
    files.repair()
    if files.archives.has_staging:
        archiver.unseal(files.coverage.count + 1)
    hinted = store.has_hint(key, "work")
    if files.coverage.unsettled:
        if not hinted:
            store.leave_hint(Hint(key, "work"))
        return True
    if hinted and tidied == files.coverage.count:
        store.clear_hint(key, "work")
        return False
    return hinted


def _pause(files: SessionFiles) -> float:
    """What is left of the minimum interval. A clock that was set back does not stretch it."""
    assert files.trigger
    interval = files.trigger.policy.min_commit_interval_seconds
    since = files.clock.now() - files.meta.last_auto_commit_at
    return interval - since if 0 <= since < interval else 0
