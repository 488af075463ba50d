"""Memory and pages are bounded in bytes, and a listing opens only the sessions that it shows."""

import base64
import gc
import random
import re
import tracemalloc

import pytest

from turnkeep import Runtime
from turnkeep.core.store.files.disk import LocalDisk
from turnkeep.core.store.files.store import FileStore

MIB = 2**20


def picture(size, seed=0):
    data = base64.b64encode(random.Random(seed).randbytes(size * 3 // 4)).decode()
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}]}


@pytest.mark.parametrize("commits", [False, True])
def test_what_is_resident_is_bounded_in_bytes(data, commits):
    pictures = [picture(MIB // 4, seed) for seed in range(4)]
    with Runtime(data, max_resident_bytes=4 * MIB, summarise=False) as runtime:
        runtime.session("first").append({"role": "user", "content": "Hello"})
        runtime.session("first").context()
        gc.disable()  # a retired session must not wait for the collector
        tracemalloc.start()
        try:
            for number in range(20):
                runtime.session(f"s{number}").append(pictures)
            for number in range(20):
                session = runtime.session(f"s{number}")
                session.context()
                if commits:
                    session.commit()
                assert list(session.history()) == pictures
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            gc.enable()
        assert held < 7 * MIB  # of 20; the last archive that was opened comes on top of the 4


def test_pages_and_archives_end_at_16_mib(runtime):
    session = runtime.session("s")
    pictures = [picture(5 * MIB)] * 5
    for one in pictures:
        session.append(one)
    assert [len(page.messages) for page in session.pages()] == [3, 2]
    session.commit()
    assert [archive.message_count for archive in session.archives()] == [3, 2]
    assert list(session.history()) == pictures


@pytest.mark.parametrize("count", [9, 90])
def test_listing_tasks_opens_only_the_sessions_that_it_shows(data, monkeypatch, count):
    with Runtime(data) as runtime:
        for number in range(count):
            session = runtime.session(f"s{number}")
            session.append({"role": "user", "content": "Hello"})
            if number % 3 == 0:
                session.commit().wait()
    with Runtime(data, summarise=False) as runtime:
        runtime.session("s1").commit()
        runtime.session("s0").append({"role": "user", "content": "A change that is no commit"})
    opened = []
    open_session = FileStore.session
    monkeypatch.setattr(FileStore, "session", lambda store, key: opened.append(key.id) or open_session(store, key))
    with Runtime(data, summarise=False) as runtime:
        assert [task.resource_id for task in runtime.tasks(status="running")] == ["s1"]
        assert len(opened) <= 2  # closing may have left the hint of the last summary
        opened.clear()
        newest = ["s1", f"s{count - 3}", f"s{count - 6}"]
        assert [task.resource_id for task in runtime.tasks(limit=3)] == newest
        assert set(opened) <= set(newest)


@pytest.mark.parametrize("count", [5, 50])
def test_listing_tasks_again_reads_only_the_sessions_that_have_changed_or_have_tasks(data, monkeypatch, count):
    with Runtime(data, summarise=False) as runtime, Runtime(data, summarise=False) as other:
        for number in range(count):
            other.session(f"s{number}").append({"role": "user", "content": "Hello"})
        other.session("s1").commit()
        assert [task.resource_id for task in runtime.tasks()] == ["s1"]
        other.session("s3").commit()
        paths = []
        stamp = LocalDisk.stamp
        monkeypatch.setattr(LocalDisk, "stamp", lambda disk, path: paths.append(path) or stamp(disk, path))
        assert [task.resource_id for task in runtime.tasks()] == ["s3", "s1"]
        assert set(re.findall(r"/sessions/(s\d+)", " ".join(paths))) == {"s1", "s3"}
