"""A session's `.lock`, whose bytes tell each process what the others have changed since it last held it.

    bytes 0 to 15    FILES     a new random value before any change but an append: everything must be read again
    bytes 16 to 31   PHASE_2   a new random value after a result of Phase 2: only the archives need another look
    byte 32          SUSPECT   "!" from a failed write to the log until the log has been written afresh
    byte 33          WANTED    "?" while somebody has been kept waiting
    byte 34          LISTED    "+" while a listing wants to hear of the next change: see `listing`
    bytes 48 to 63   HEAD      the seq of the newest message that is known to be durable, and its complement

The first three are the *signals*. They are never synced: after a power loss, nobody remembers anything to compare them
with.

HEAD shows that a log has lost its end, which the log cannot show itself. It may be too low, but is never too high. So
it is raised after the log's fsync, and needs none of its own; and it is lowered, and synced, before messages are taken
back.

flock is not fair: a busy process takes the lock again before one that polls for it has woken. So one that waits sets
WANTED, and a process that finds it set lets go once, for longer than the other's pause.
"""

import struct
from contextlib import closing, suppress

from turnkeep.core.store.files import locks
from turnkeep.core.store.files.disk import File, Machine
from turnkeep.core.store.files.layout import LOCK

_FILES = slice(0, 16)
_PHASE_2 = slice(16, 32)
_SUSPECT = slice(32, 33)
_SIGNAL_BYTES = 33
_WANTED = 33
_LISTED = 34
_HEAD_START = 48
_HEAD = struct.Struct("<qq")
_LOCK_BYTES = _HEAD_START + _HEAD.size


class SessionLock:
    """An open `.lock`. It stays open between holds, and `signals` are as this process last read or wrote them."""

    def __init__(self, machine: Machine, folder: str, *, create: bool = True) -> None:
        """Raises FileNotFoundError if the folder is missing."""
        self._clock = machine.clock
        self._path = f"{folder}/{LOCK}"
        self._file: File = machine.disk.open(self._path, create=create)
        self.signals = b""
        self.is_listed = False
        self._head = b""

    def acquire(self) -> None:
        file = self._file
        if file.try_lock():
            if not self.read_signals():
                return
            self._set_wanted(b" ")
            file.unlock()
            self._clock.sleep(locks.LONGEST_PAUSE_SECONDS * 1.5)
        locks.acquire(file, self._clock, lambda: self._set_wanted(b"?"))
        if self.read_signals():
            self._set_wanted(b" ")

    def try_acquire(self) -> bool:
        if not self._file.try_lock():
            return False
        self.read_signals()
        return True

    def read_signals(self) -> bool:
        """Returns whether somebody is waiting."""
        data = self._file.read(0, _LOCK_BYTES)
        self.signals = data[:_SIGNAL_BYTES].ljust(_SIGNAL_BYTES, b"\0")
        self.is_listed = data[_LISTED : _LISTED + 1] == b"+"
        self._head = data[_HEAD_START:]
        return data[_WANTED:_LISTED] == b"?"

    def set_listed(self, is_listed: bool) -> None:
        if is_listed != self.is_listed:
            self._file.write(_LISTED, b"+" if is_listed else b" ")
            self.is_listed = is_listed

    @property
    def head(self) -> int:
        """0 if none has been noted, or the note is damaged."""
        if len(self._head) != _HEAD.size:
            return 0
        seq: int
        seq, complement = _HEAD.unpack(self._head)
        return seq if seq == ~complement else 0

    def raise_head(self, seq: int) -> None:
        """All through `seq` is durable, so a failure here must not fail the write."""
        try:  # noqa: SIM105  (`suppress` would cost every append as much as the write does)
            self._write_head(seq)
        except OSError:
            pass

    def lower_head(self, seq: int) -> None:
        self._write_head(seq)
        self._file.sync()

    def unlock(self) -> None:
        self._file.unlock()

    def close(self) -> None:
        locks.release(self._file)

    def is_in_place(self) -> bool:
        """False once the session has been deleted or erased, and this lock with it."""
        return self._file.is_at(self._path)

    def signal_change(self) -> None:
        self._write(_FILES, self._clock.nonce().encode())

    @property
    def log_is_suspect(self) -> bool:
        return self.signals[_SUSPECT] == b"!"

    def distrust_log(self) -> None:
        with suppress(OSError):
            self._write(_SUSPECT, b"!")

    def trust_log(self) -> None:
        self._write(_SUSPECT, b" ")

    def only_phase_2_since(self, known: bytes) -> bool:
        """Whether nothing but appends and Phase 2 has happened since the signals were `known`."""
        return known[_FILES] == self.signals[_FILES] and known[_SUSPECT] == self.signals[_SUSPECT]

    def _write(self, where: slice, value: bytes) -> None:
        self._file.write(where.start, value)
        self.signals = self.signals[: where.start] + value + self.signals[where.stop :]

    def _write_head(self, seq: int) -> None:
        self._head = _HEAD.pack(seq, ~seq)
        self._file.write(_HEAD_START, self._head)

    def _set_wanted(self, value: bytes) -> None:
        with suppress(OSError):
            self._file.write(_WANTED, value)


def new_lock_bytes(head: int) -> bytes:
    """The `.lock` of a session that is made whole, with all through `head` durable."""
    return bytes(_HEAD_START) + _HEAD.pack(head, ~head)


def signal_phase_2(machine: Machine, folder: str) -> None:
    """Needs no lock, as nobody else writes these bytes. If it fails, the next sweep finds the same."""
    with suppress(OSError), closing(machine.disk.open(f"{folder}/{LOCK}")) as file:
        file.write(_PHASE_2.start, machine.clock.nonce().encode())
