"""File events, as hints for the RecoveryActor. When a watch cannot start, the sweep does its work."""

import os
from collections.abc import Callable
from contextlib import suppress

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import ObservedWatch

from turnkeep.actors import messages as m
from turnkeep.actors.failures import logger
from turnkeep.core.keys import SessionKey
from turnkeep.core.store.files.layout import DONE, FAILED, OVERVIEW

# Each watch costs a thread.
MAX_WATCHED_SESSIONS = 32

_EVENTS: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.FileDeletedEvent,
    events.FileModifiedEvent,
    events.FileMovedEvent,
    events.DirDeletedEvent,
    events.EventsLostEvent,
]


class _Handler(events.FileSystemEventHandler):
    def __init__(self, changed: Callable[[str], None], lost: Callable[[], None]) -> None:
        self._changed, self._lost = changed, lost

    def dispatch(self, event: events.FileSystemEvent) -> None:
        if isinstance(event, events.EventsLostEvent) or event.is_directory:
            self._lost()
        else:
            for path in filter(None, (event.src_path, event.dest_path)):
                self._changed(os.path.basename(os.fsdecode(path)))


class Watcher:
    def __init__(self, hints_folder: str, tell: Callable[[object], None]) -> None:
        self._tell = tell
        self._watches: dict[SessionKey, dict[str, ObservedWatch]] = {}
        self._observer = Observer()
        self._observer.start()
        self._schedule(hints_folder, _Handler(self._hint_changed, lambda: tell(m.Sweep())))

    def watch(self, key: SessionKey, folders: tuple[str, ...]) -> bool:
        """Returns whether any watch is new: what happened before it started has raised no event."""

        def changed(name: str) -> None:
            if name in (OVERVIEW, DONE, FAILED):
                self._tell(m.Changed(key))

        old = self._watches.pop(key, {})
        handler = _Handler(changed, lambda: self._tell(m.Changed(key)))
        fresh = [folder for folder in folders if folder not in old]
        watches = {f: watch for f in folders if (watch := old.pop(f, None) or self._schedule(f, handler))}
        if watches:
            self._watches[key] = watches
        if len(self._watches) > MAX_WATCHED_SESSIONS:
            old |= self._watches.pop(next(iter(self._watches)))
        for watch in old.values():
            with suppress(KeyError, OSError):
                self._observer.unschedule(watch)
        return any(folder in watches for folder in fresh)

    def close(self) -> None:
        self._observer.stop()
        self._observer.join(5)

    def _hint_changed(self, name: str) -> None:
        if name.endswith((".work", ".idle")):
            self._tell(m.HintSeen(name))

    def _schedule(self, folder: str, handler: _Handler) -> ObservedWatch | None:
        try:
            return self._observer.schedule(handler, folder, event_filter=_EVENTS)
        except OSError as error:
            logger.info("a folder cannot be watched, so only the sweep covers it: %s", error.strerror)
            return None
