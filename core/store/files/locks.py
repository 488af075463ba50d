"""The store's locks. All are flocks, which the kernel frees when a process dies, so there are no leases or pid files.

    Lock on                 Held by                                    For
    a session's `.lock`     its SessionActor                           each operation, read or write
    its `history/`          its ArchiveActor                           a whole Phase 2 call: this is the claim
    its own folder          either                                     a moment: to publish, or to take archives back
    a hint's file           whoever relies on it, or clears it         a moment, since its session may not exist yet
    a user's `sessions/`    the search index                           one transaction
    an account's folder     whoever erases a user, or makes one        until the erased user's writers have ended
    a folder in `trash/`    whoever builds or deletes in it            that long: the sweep leaves it alone

There is no deadlock, because a session's locks are only ever waited for in the order `.lock`, then any other. The
ArchiveActor never waits at all: it tries, and looks again later. So a slow worker is left alone, and a dead one is
replaced. Every wait is bounded too, since the holder may be a process that has been stopped.

A lock belongs to a file, not to its name, and folders are deleted and erased by renaming them. So whoever gets a lock
checks that the file is still at its path.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress

from turnkeep.core.clock import Clock
from turnkeep.core.errors import Overloaded
from turnkeep.core.store.files.disk import File, Machine

LOCK_TIMEOUT_SECONDS = 20
LONGEST_PAUSE_SECONDS = 0.000_5

_FIRST_PAUSE_SECONDS = 0.000_05


def acquire(file: File, clock: Clock, on_long_wait: Callable[[], None] = lambda: None) -> None:
    """Polls, since a blocking flock takes no time limit."""
    if file.try_lock():
        return
    deadline = clock.monotonic() + LOCK_TIMEOUT_SECONDS
    pause = _FIRST_PAUSE_SECONDS
    while not file.try_lock():
        if clock.monotonic() > deadline:
            raise Overloaded(f"another process has held this session's lock for {LOCK_TIMEOUT_SECONDS} s; try again")
        if pause == LONGEST_PAUSE_SECONDS:
            on_long_wait()
        clock.sleep(pause)
        pause = min(pause * 2, LONGEST_PAUSE_SECONDS)


def release(file: File) -> None:
    """Unlocks before it closes, since a child forked a moment ago may still share the descriptor."""
    with closing(file), suppress(OSError):
        file.unlock()


def hold_folder(machine: Machine, path: str, *, wait: bool) -> AbstractContextManager[bool]:
    """Yields whether the folder that is at this path now is locked."""
    return _hold(machine.disk.open_dir, machine.clock, path, wait)


def hold_file(machine: Machine, path: str, *, wait: bool) -> AbstractContextManager[bool]:
    """Yields whether the file that is at this path now is locked."""
    return _hold(machine.disk.open, machine.clock, path, wait)


@contextmanager
def _hold(open_path: Callable[[str], File], clock: Clock, path: str, wait: bool) -> Iterator[bool]:
    file = open_path(path)
    try:
        if wait:
            acquire(file, clock)
        locked = wait or file.try_lock()
        yield locked and file.is_at(path)
    finally:
        release(file)
