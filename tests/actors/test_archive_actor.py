"""Every change of an archive is made on the ArchiveActor's own thread, in the order in which it was sent."""

import errno
import threading

import pytest

from support.chat import archive_folder, folder, states, turns
from turnkeep import Runtime, StorageError
from turnkeep.actors.archive import ArchiveActor
from turnkeep.core.archive.states import Removed, Sealed, Summarised, Tidied
from turnkeep.core.store.files.archive_store import FileArchiveStore
from turnkeep.core.store.files.disk import LocalDisk
from turnkeep.maintenance import doctor

FIFTY_CHUNKS = turns(50, size=700)


@pytest.fixture
def applied(monkeypatch):
    """Each event that reaches the store, with whether it came on the thread that pykka gave to an ArchiveActor."""
    seen, own_threads = [], set()
    apply = FileArchiveStore.apply

    def recording(self, incarnation, event, state):
        seen.append((type(event), event.number, threading.current_thread() in own_threads))
        apply(self, incarnation, event, state)

    monkeypatch.setattr(ArchiveActor, "on_start", lambda self: own_threads.add(threading.current_thread()))
    monkeypatch.setattr(FileArchiveStore, "apply", recording)
    return seen


@pytest.fixture
def session(data):
    with Runtime(data, summarise=False, extraction_token_budget=1000) as runtime:
        session = runtime.session("s")
        session.append(FIFTY_CHUNKS)
        yield session


def test_all_chunks_of_a_commit_are_sealed_in_order_by_the_actor(applied, session):
    before = list(session.history())
    assert len(session.commit().archive_ids) == 50
    assert applied == [(Sealed, number, True) for number in range(1, 51)]
    assert list(session.history()) == before


@pytest.mark.parametrize("failing", [1, 20, 50])
def test_no_chunk_is_sealed_after_one_that_failed(applied, session, monkeypatch, failing):
    before = list(session.history())
    rename = LocalDisk.rename

    def refusing(self, source, target):
        if target.endswith(f"archive_{failing:03}"):
            raise OSError(errno.EIO, "Input/output error")
        rename(self, source, target)

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(LocalDisk, "rename", refusing)
        session.commit()
    assert [number for kind, number, _ in applied if kind is Sealed] == list(range(1, failing + 1))
    assert states(session) == ["pending"] * (failing - 1)
    assert list(session.history()) == before
    session.commit()
    assert states(session) == ["pending"] * 50
    assert list(session.history()) == before


def test_the_doctors_repairs_of_archives_are_made_by_the_actor(applied, data):
    with Runtime(data) as runtime:
        session = runtime.session("s")
        for start in range(3):
            session.append(turns(1, start=start))
            session.commit().wait()
    overview = archive_folder(data, 1) / ".overview.md"
    reasoning = archive_folder(data, 2) / ".reasoning.jsonl"
    unfinished = folder(data) / "history" / ".staging"
    overview.unlink()
    reasoning.write_bytes((archive_folder(data, 2) / "messages.jsonl").read_bytes())
    unfinished.mkdir()
    for hint in data.glob("unsettled/*"):
        hint.unlink()
    applied.clear()
    with Runtime(data, summarise=False) as runtime:
        doctor(runtime, fix=True)
    assert set(applied) == {(Summarised, 1, True), (Tidied, 2, True), (Removed, 4, True)}
    assert (overview.exists(), reasoning.exists(), unfinished.exists()) == (True, False, False)
