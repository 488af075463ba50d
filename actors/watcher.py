"""watchdog's events, as reminders for the RecoveryActor. When a watch cannot start, the sweep does its work."""

import os
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import ObservedWatch

from turnkeep.actors import messages as m
from turnkeep.actors.failures import logger
from turnkeep.core.keys import SessionKey
from turnkeep.core.store.records import Watchable

# Each watch costs a thread.
MAX_WATCHED_SESSIONS = 32

_WAIT_SECONDS = 5

_EVENTS: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.FileDeletedEvent,
    events.FileModifiedEvent,
    events.FileMovedEvent,
    events.DirDeletedEvent,
    events.EventsLostEvent,
]


class _Handler(events.FileSystemEventHandler):
    """Calls `changed` with each name that matters, and `lost` when anything at all may have changed."""

    def __init__(self, place: Watchable, changed: Callable[[str], None], lost: Callable[[], None]) -> None:
        self._endings = place.endings
        self._changed = changed
        self._lost = lost

    def dispatch(self, event: events.FileSystemEvent) -> None:
        if isinstance(event, events.EventsLostEvent) or event.is_directory:
            self._lost()
            return
        for path in (event.src_path, event.dest_path):
            name = os.path.basename(os.fsdecode(path))
            if name.endswith(self._endings):
                self._changed(name)


class Watcher:
    """Watches the store's hints, if it is given them, and a few archives of the sessions that were used last."""

    def __init__(self, hints: Watchable | None, tell: Callable[[m.Reminder], None]) -> None:
        self._tell = tell
        self._watches: dict[SessionKey, dict[Watchable, ObservedWatch]] = {}  # least recently asked for first
        self._observer = Observer()
        self._observer.start()
        if hints:
            self._start(hints, _Handler(hints, lambda name: tell(m.HintSeen(name)), lambda: tell(m.Sweep())))

    def watch(self, key: SessionKey, places: tuple[Watchable, ...]) -> bool:
        """Returns whether any watch is new: what happened before it started has raised no event."""

        def changed(name: str = "") -> None:
            self._tell(m.Changed(key))

        unwanted = self._watches.pop(key, {})
        watches = {}
        any_new = False
        for place in places:
            if place in unwanted:
                watches[place] = unwanted.pop(place)
                continue
            watch = self._start(place, _Handler(place, changed, changed))
            if watch:
                watches[place] = watch
                any_new = True
        if watches:
            self._watches[key] = watches
        if len(self._watches) > MAX_WATCHED_SESSIONS:
            unwanted |= self._watches.pop(next(iter(self._watches)))
        for watch in unwanted.values():
            with suppress(KeyError, OSError):
                self._observer.unschedule(watch)
        return any_new

    def close(self) -> None:
        if sys.platform == "linux":
            self._wait_for_reader()
        self._observer.stop()
        self._observer.join(_WAIT_SECONDS)

    def _wait_for_reader(self) -> None:
        """watchdog leaks its descriptors if it is stopped before its first read. Any event shows that it has read."""
        seen = threading.Event()
        # A runtime that was dropped may be closing while the process exits, and cleans up, on another thread.
        with suppress(OSError), tempfile.TemporaryDirectory(prefix="turnkeep-", ignore_cleanup_errors=True) as folder:
            place = Watchable(folder, ("",))
            if self._start(place, _Handler(place, lambda name: seen.set(), seen.set)):
                with open(f"{folder}/event", "x"):
                    seen.wait(_WAIT_SECONDS)

    def _start(self, place: Watchable, handler: _Handler) -> ObservedWatch | None:
        try:
            return self._observer.schedule(handler, place.address, event_filter=_EVENTS)
        except OSError as error:
            logger.info("a folder cannot be watched, so only the sweep covers it: %s", error.strerror)
            return None
