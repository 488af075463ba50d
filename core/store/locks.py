"""A session's locks. The kernel frees each when its process dies.

- `.lock` is held for every read and write. Its bytes tell other processes what has changed.
- `history/` is held for a whole Phase 2 call, and only ever tried.
- The session's own folder is held for a moment, to publish Phase 2 or to change the incarnation.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from turnkeep.core.errors import Overloaded
from turnkeep.core.store.disk import Clock, File, Machine

LOCK_TIMEOUT_SECONDS = 20

# The bytes of `.lock`. They need not be durable: after a power loss, nobody remembers anything to compare them with.
FILES = slice(0, 16)  # changed before anything but an append
PHASE_2 = slice(16, 32)  # changed after a Phase 2 result
SUSPECT = slice(32, 33)  # set once a write to the log has failed, until the log is rewritten
SIGNAL_BYTES = 33


def acquire(file: File, clock: Clock) -> None:
    if file.try_lock():
        return
    deadline, pause = clock.monotonic() + LOCK_TIMEOUT_SECONDS, 0.000_05
    while not file.try_lock():
        if clock.monotonic() > deadline:
            raise Overloaded(f"another process has held this session's lock for {LOCK_TIMEOUT_SECONDS} s; try again")
        clock.sleep(pause)
        pause = min(pause * 2, 0.002)


def release(file: File) -> None:
    """Unlocks first, since a child forked a moment ago may still share the descriptor."""
    with closing(file), suppress(OSError):
        file.unlock()


@contextmanager
def guard(machine: Machine, folder: str, *, wait: bool) -> Iterator[bool]:
    """Yields whether the folder that is at this path now is locked."""
    file = machine.disk.open_dir(folder)
    try:
        if wait:
            acquire(file, machine.clock)
        yield (wait or file.try_lock()) and file.is_at(folder)
    finally:
        release(file)
