import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from support.stores import Crash, cli, files_of, fill, on_hooked_disk
from support.summaries import user
from turnkeep import AlreadyExists, DiskFull, InvalidArgument, Runtime, UnsupportedFormat
from turnkeep.maintenance import backup, doctor

LONG = {"user": "é" * 300, "account": "A" * 300}


def history(data, id="s", **owner):
    with Runtime(data) as runtime:
        session = runtime.session(id, create=False, **owner)
        assert session.wait().gaps == []
        return list(session.history())


def test_the_copy_is_a_private_store_with_the_same_sessions(runtime, tmp_path):
    sessions = [fill(runtime.session("s", token_budget=9000)), fill(runtime.session("Z" * 900, **LONG))]
    made = backup(runtime, copy := tmp_path / "new/copy")
    assert (made.sessions, made.messages, made.archives) == (2, 18, 4)
    assert [path for path in (copy, *copy.rglob("*")) if path.stat().st_mode & 0o077] == []
    with Runtime(copy, summarise=False) as restored:
        for session in sessions:
            twin = restored.session(session.id, user=session.key.user, account=session.key.account, create=False)
            assert list(twin.history()) == list(session.history())
            assert twin.context() == session.context()


def test_the_copy_settles_without_being_asked(data, tmp_path):
    with Runtime(data, summarise=False) as runtime:
        fill(runtime.session("s"), turns=1, wait=False)
        for hint in (data / "unsettled").iterdir():
            hint.unlink()
        backup(runtime, tmp_path / "copy")
    summarised = threading.Event()
    with Runtime(tmp_path / "copy", on_summarised=lambda event: summarised.set()):
        assert summarised.wait(30)


def test_under_live_writes_each_copy_has_all_that_was_acknowledged(data, tmp_path):
    acknowledged, stop, progressed = [], threading.Event(), threading.Semaphore(0)

    def write(session):
        for number in itertools.takewhile(lambda _: not stop.is_set(), range(400)):
            session.append(user(str(number)))
            acknowledged.append(number)
            if number % 4 == 3:
                session.commit(keep_recent_count=1)
                progressed.release()

    with Runtime(data) as writer, Runtime(data, summarise=False) as reader, ThreadPoolExecutor() as pool:
        writing, least = pool.submit(write, writer.session("s")), []
        for attempt in range(4):
            assert progressed.acquire(timeout=30)
            least.append(len(acknowledged))
            backup(reader, tmp_path / str(attempt))
        stop.set()
        writing.result()
    for attempt, count in enumerate(least):
        texts = [message["content"] for message in history(tmp_path / str(attempt))]
        assert texts == [str(number) for number in range(max(count, len(texts)))]


@pytest.mark.parametrize("change", ["commit", "rewind", "delete"])
def test_a_session_may_change_while_its_archives_are_copied(data, tmp_path, change):
    disk, runtime = on_hooked_disk(data)
    with runtime, Runtime(data) as other:
        session = fill(other.session("s"), turns=3)
        before, first = list(session.history()), session.page().message_ids[0]

        def hook(what, path):
            if what == "make_dir" and path.endswith("archive_002"):
                del disk.hook
                session.append(user("the lock is free"))
                {"commit": session.commit, "rewind": lambda: session.rewind(first), "delete": session.delete}[change]()

        disk.hook = hook
        made = backup(runtime, tmp_path / "copy")
    if change == "delete":
        assert made.sessions == 0 and list(files_of(tmp_path / "copy")) == ["format.json"]
    else:
        assert history(tmp_path / "copy") == (before if change == "commit" else before[:1])


def test_an_unfinished_backup_does_not_open(data, tmp_path):
    disk, runtime = on_hooked_disk(data)
    with runtime:
        whole = list(fill(runtime.session("s"), turns=1, wait=False).history())
        refused = 0
        for changes in itertools.count():
            disk.crash_after(changes)
            copy = tmp_path / str(changes)
            with suppress(Crash):
                backup(runtime, copy)
                break
            try:
                assert not files_of(copy) or history(copy) == whole
            except UnsupportedFormat:
                refused += 1
    assert refused > 20


def test_a_failed_backup_can_be_repeated(data, tmp_path):
    disk, runtime = on_hooked_disk(data)
    with runtime:
        fill(runtime.session("s"), turns=1, wait=False)
        disk.hook = lambda what, path: "/copy/" in path and "archive_001" in path and disk.run_out_of_space()
        with pytest.raises(DiskFull):
            backup(runtime, tmp_path / "copy")
        del disk.hook
        assert backup(runtime, tmp_path / "copy").messages == 5


def test_one_session_can_be_put_back(data, tmp_path):
    with Runtime(data) as runtime:
        whole = list(fill(runtime.session("s")).history())
        backup(runtime, tmp_path / "copy")
        runtime.session("s").delete()
    folder = "users/default/default/sessions/s"
    shutil.copytree(tmp_path / "copy" / folder, data / folder)
    with Runtime(data, summarise=False) as runtime:
        assert doctor(runtime, fix=True).healthy and runtime.search("plain")
    assert history(data) == whole


def test_it_never_writes_into_the_store_or_over_other_files(runtime, data, tmp_path):
    (tmp_path / "link").symlink_to(data)
    (tmp_path / "notes.txt").write_text("mine")
    for inside in (data, data / "copy", tmp_path / "link/copy", tmp_path / "notes.txt", tmp_path / "notes.txt/a", ""):
        with pytest.raises(InvalidArgument):
            backup(runtime, inside)
    with pytest.raises(AlreadyExists, match="not empty"):
        backup(runtime, tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine" and not (data / "copy").exists()


def test_the_command_copies_a_store_that_another_process_has_open(runtime, data, tmp_path):
    whole = list(fill(runtime.session("s")).history())
    assert "1 session, 9 messages" in cli("backup", tmp_path / "copy", "--data", data).stdout
    assert history(tmp_path / "copy") == whole
