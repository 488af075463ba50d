"""Writing a session's `history/`. An archive's state is which files its folder has:

    pending     messages.jsonl and .meta.json, and .reasoning.jsonl if any message had reasoning
    failed      those, and .failed.json
    completed   no .reasoning.jsonl or .failed.json; .done, unless a later archive's covers it

Each change has one step that makes it count. A new archive is built in `.staging`, and counts from its rename. A
removed one goes the same way backwards. A summary counts from its `.done`, which is written last.

`.started` is there during a call to a model. It has only to outlast the process, so it is not synced.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from turnkeep.core.archive.coverage import ArchiveMeta, Failure
from turnkeep.core.archive.states import Event, Failed, Sealed, Started, State, Summarised, Summary
from turnkeep.core.errors import Stale
from turnkeep.core.keys import SessionKey, archive_id
from turnkeep.core.messages.message import Message
from turnkeep.core.store.files import locks
from turnkeep.core.store.files.disk import Disk, File, Machine, replace_file, write_file
from turnkeep.core.store.files.errors import reports_session_errors, session_errors
from turnkeep.core.store.files.layout import (
    DONE,
    FAILED,
    HISTORY,
    INCOMING,
    LOG,
    MEMORIES,
    META,
    OVERVIEW,
    REASONING,
    STARTED,
)
from turnkeep.core.store.files.lines import document, documents
from turnkeep.core.store.files.meta import read_meta
from turnkeep.core.store.files.reader import FolderReader
from turnkeep.core.store.files.session_lock import signal_phase_2
from turnkeep.core.store.interface import Busy
from turnkeep.core.store.records import LOST

STAGING = f"{HISTORY}/.staging"

_CLAIMED_SECONDS = 1  # how soon to look again while another worker is making a call
_UNSTEADY_SECONDS = 0.02


class FileArchiveStore:
    """An ArchiveStore. Its claim is the lock on `history/`."""

    def __init__(self, machine: Machine, key: SessionKey, folder: str) -> None:
        self._machine = machine
        self.disk = machine.disk
        self.key = key
        self.folder = folder
        self._history = f"{folder}/{HISTORY}"
        self._staging = f"{folder}/{STAGING}"
        self._claim: File | None = None

    def reader(self) -> FolderReader:
        return FolderReader(self._machine, self.key, self.folder)

    @reports_session_errors
    def claim(self) -> bool:
        if self._claim and self._claim.is_at(self._history):
            return False
        self.release()
        self._claim = self.disk.open_dir(self._history)
        if not self._claim.try_lock():
            self.release()
            raise Busy(_CLAIMED_SECONDS)
        return True

    def release(self) -> None:
        if self._claim:
            locks.release(self._claim)
        self._claim = None

    @contextmanager
    def steady(self) -> Iterator[None]:
        with session_errors(self), locks.hold_folder(self._machine, self.folder, wait=False) as locked:
            if not locked or self.disk.stamp(f"{self.folder}/{INCOMING}"):  # a crash has left a swap half done
                raise Busy(_UNSTEADY_SECONDS)
            yield

    @reports_session_errors
    def apply(self, incarnation: str, event: Event, state: State) -> None:
        meta = read_meta(self.disk, self.folder)
        if incarnation != (meta.incarnation if meta else LOST):
            raise Stale("the session was rewound or deleted meanwhile; try again")
        path = f"{self._history}/{archive_id(event.number)}"
        if not isinstance(event, Sealed) and self.disk.stamp(f"{path}/{STARTED}"):
            self.disk.remove(f"{path}/{STARTED}")
        match state:
            case _ if isinstance(event, Started):
                self._note_start(path, incarnation)
            case "absent":
                self._remove(path)
            case "pending" if isinstance(event, Sealed):
                self._seal(path, event)
            case "pending":
                self._remove_files(path, DONE, FAILED, OVERVIEW, MEMORIES)
            case "failed" | "invalid":
                self._set_failure(path, event.failure if isinstance(event, Failed) else None)
            case "completed":
                self._complete(path, event.summary if isinstance(event, Summarised) else None)
        if isinstance(event, Summarised | Failed):
            signal_phase_2(self._machine, self.folder)

    def _seal(self, path: str, event: Sealed) -> None:
        self.disk.remove(self._staging)
        write_archive(self._machine, self._staging, event.meta, event.messages)
        self.disk.rename(self._staging, path)
        self.disk.sync_dir(self._history)

    def _remove(self, path: str) -> None:
        self.disk.remove(self._staging)
        if self.disk.stamp(path):
            self.disk.rename(path, self._staging)
        self.disk.sync_dir(self._history)
        self.disk.remove(self._staging)

    def _note_start(self, path: str, incarnation: str) -> None:
        self._restore_folder(path)
        with closing(self.disk.open(f"{path}/{STARTED}", create=True)) as file:
            file.write(0, incarnation.encode())

    def _set_failure(self, path: str, failure: Failure | None) -> None:
        if failure is None:
            self._remove_files(path, FAILED)
        else:
            self._restore_folder(path)
            replace_file(self.disk, f"{path}/{FAILED}", document(failure))

    def _complete(self, path: str, summary: Summary | None) -> None:
        if summary:
            self._restore_folder(path)
            write_summary(self.disk, path, summary)
        elif self.disk.stamp(path):
            self.disk.sync_dir(path)  # whoever did the rest may have died before this, and the hint is about to go
        self._remove_files(path, REASONING, FAILED)

    def _remove_files(self, path: str, *names: str) -> None:
        present = [name for name in names if self.disk.stamp(f"{path}/{name}")]
        for name in present:
            self.disk.remove(f"{path}/{name}")
        if present:
            self.disk.sync_dir(path)

    def _restore_folder(self, path: str) -> None:
        """An archive that has vanished still needs its markers, or it would block all after it."""
        if not self.disk.stamp(path):
            self.disk.make_dir(path)
            self.disk.sync_dir(self._history)


def write_archive(machine: Machine, path: str, meta: ArchiveMeta, messages: Sequence[Message]) -> None:
    """Makes the folder of a pending archive. It is durable but for its own name.

    Reasoning goes into a file of its own, so that it can be removed later without writing the messages again.
    """
    disk, clock = machine.disk, machine.clock
    disk.make_dir(path)
    bare = [message.without_reasoning() for message in clock.paced(messages)]
    write_file(disk, f"{path}/{LOG}", documents(clock.paced(bare)))
    if meta.has_reasoning:
        reasoned = [whole for whole, stripped in zip(messages, bare, strict=True) if whole is not stripped]
        if reasoned:
            write_file(disk, f"{path}/{REASONING}", documents(reasoned))
    if not meta.rebuilt:
        write_file(disk, f"{path}/{META}", document(meta))
    disk.sync_dir(path)


def write_summary(disk: Disk, path: str, summary: Summary) -> None:
    if summary.memories:
        write_file(disk, f"{path}/{MEMORIES}", documents(summary.memories))
    else:
        disk.remove(f"{path}/{MEMORIES}")
    if summary.overview:
        replace_file(disk, f"{path}/{OVERVIEW}", summary.overview.encode())
    else:
        disk.sync_dir(path)
    replace_file(disk, f"{path}/{DONE}", document(summary.done))
