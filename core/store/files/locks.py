"""A session's locks. The kernel frees each when its process dies.

- `.lock` is held for every read and write. Its bytes tell other processes what has changed.
- `history/` is held for a whole Phase 2 call, and only ever tried.
- The session's own folder is held for a moment, to publish Phase 2 or to change the incarnation.
- A hint's own file is held while it is relied on or cleared, since the session that it names may not exist.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from turnkeep.core.clock import Clock
from turnkeep.core.errors import Overloaded
from turnkeep.core.store.files.disk import File, Machine

LOCK_TIMEOUT_SECONDS = 20

# The bytes of `.lock`. They need not be durable: after a power loss, nobody remembers anything to compare them with.
FILES = slice(0, 16)  # changed before anything but an append
PHASE_2 = slice(16, 32)  # changed after a Phase 2 result
SUSPECT = slice(32, 33)  # set once a write to the log has failed, until the log is rewritten
SIGNAL_BYTES = 33
_WANTED = SIGNAL_BYTES  # one more byte, set by whoever is kept waiting

_FIRST_PAUSE_SECONDS = 0.000_05
_LONGEST_PAUSE_SECONDS = 0.000_5


def acquire(file: File, clock: Clock, waiting: Callable[[], None] = lambda: None) -> None:
    if file.try_lock():
        return
    deadline, pause = clock.monotonic() + LOCK_TIMEOUT_SECONDS, _FIRST_PAUSE_SECONDS
    while not file.try_lock():
        if clock.monotonic() > deadline:
            raise Overloaded(f"another process has held this session's lock for {LOCK_TIMEOUT_SECONDS} s; try again")
        if pause == _LONGEST_PAUSE_SECONDS:
            waiting()
        clock.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)


def take_turn(file: File, clock: Clock) -> bytes:
    """Acquires `.lock`, and returns its signals. flock is not fair, so a busy holder makes way for one that waits."""
    if file.try_lock():
        signals = file.read(0, SIGNAL_BYTES + 1)
        if signals[_WANTED:] != b"?":
            return signals[:SIGNAL_BYTES]
        _say_wanted(file, b" ")
        file.unlock()
        clock.sleep(_LONGEST_PAUSE_SECONDS * 1.5)
    acquire(file, clock, lambda: _say_wanted(file, b"?"))
    signals = file.read(0, SIGNAL_BYTES + 1)
    if signals[_WANTED:] == b"?":
        _say_wanted(file, b" ")
    return signals[:SIGNAL_BYTES]


def _say_wanted(file: File, value: bytes) -> None:
    with suppress(OSError):
        file.write(_WANTED, value)


def only_phase_2_differs(known: bytes, signals: bytes) -> bool:
    known, signals = known.ljust(SIGNAL_BYTES, b"\0"), signals.ljust(SIGNAL_BYTES, b"\0")
    return known[FILES] == signals[FILES] and known[SUSPECT] == signals[SUSPECT]


def release(file: File) -> None:
    """Unlocks first, since a child forked a moment ago may still share the descriptor."""
    with closing(file), suppress(OSError):
        file.unlock()


@contextmanager
def guard(machine: Machine, folder: str, *, wait: bool, is_file: bool = False) -> Iterator[bool]:
    """Yields whether the folder that is at this path now is locked."""
    file = machine.disk.open(folder) if is_file else machine.disk.open_dir(folder)
    try:
        if wait:
            acquire(file, machine.clock)
        yield (wait or file.try_lock()) and file.is_at(folder)
    finally:
        release(file)
