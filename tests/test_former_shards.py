"""Shards that 0.1.0 wrote, stopped before each step of a move. `fixtures/format-1/write_shards.py` describes them."""

import fcntl
import itertools
import os
import shutil
import tarfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from support.stores import Crash, HookedDisk, files_of, traces
from turnkeep import Conflict, Damaged, Runtime
from turnkeep.core.store.files.disk import Machine
from turnkeep.core.store.files.store import FileStore
from turnkeep.maintenance import copy, doctor

# The shards that have Ada once both are opened.
HOLDERS = {"leave": "a", "expect": "a", "unpack": "a", "confirm": "a", "let-go": "ab", "open": "b", "done": "b"}


@pytest.fixture
def shards(tmp_path):
    with tarfile.open(Path(__file__).parent / "fixtures/format-1/shards.tar.gz") as archive:
        archive.extractall(tmp_path / "shards", filter="tar")
    return tmp_path / "shards"


def users_in(data):
    with Runtime(data, summarise=False) as runtime:
        users = [user for user in ("ada", "bob") if runtime.sessions(user=user)]
        for user in users:
            texts = [message["content"] for message in runtime.session("s", user=user).history()]
            assert texts == [f"I am {user}.", "Hello.", "Still there?"]
        assert doctor(runtime).healthy
    return users


@pytest.mark.parametrize("step", HOLDERS)
def test_each_opens_as_a_plain_store_and_one_of_them_has_each_user(shards, step, caplog):
    assert "bob" in users_in(shards / step / "a")
    assert "".join(name for name in "ab" if "ada" in users_in(shards / step / name)) == HOLDERS[step]
    assert ("was unfinished" in caplog.text) == (step not in ("leave", "done"))
    for name in "ab":
        with Runtime(shards / step / name, summarise=False) as runtime:
            runtime.erase_user("ada")
    assert traces(shards / step, "I am ada") == []


@pytest.mark.parametrize("step", HOLDERS)
def test_copying_both_stores_each_session_once(shards, step, data):
    report = copy([shards / step / "b", shards / step / "a"], data)
    assert (report.sessions, report.already_there, report.not_copied) == (2, len(HOLDERS[step]) - 1, [])
    assert users_in(data) == ["ada", "bob"]


def test_shards_in_mid_move_are_merged_into_a_database(shards, postgres_url):
    report = copy([shards / "let-go/a", shards / "let-go/b"], postgres_url)
    assert (report.sessions, report.already_there, report.not_copied) == (2, 1, [])
    assert users_in(postgres_url) == ["ada", "bob"]


def test_copying_leaves_a_shard_at_rest_to_its_release(shards, data):
    before = files_of(shards / "done")
    copy([shards / "done/a", shards / "done/b"], data)
    assert files_of(shards / "done") == before


def test_a_user_who_had_only_arrived_gets_their_summary_unasked(shards):
    summarised = threading.Event()
    with Runtime(shards / "open/b", on_summarised=lambda event: summarised.set()):
        assert summarised.wait(30)


def test_a_crash_while_they_are_brought_in_loses_nobody(shards, tmp_path):
    for changes in itertools.count():
        data = shutil.copytree(shards / "open/b", tmp_path / str(changes))
        disk = HookedDisk()
        disk.crash_after(changes)
        with suppress(Crash):
            FileStore(data, Machine(disk)).open()
            break
        assert users_in(data) == ["ada"]
    assert changes > 8


def test_it_is_not_upgraded_under_its_daemon_or_without_its_state(shards):
    data = shards / "open/b"
    daemon = os.open(data / "shard", os.O_RDONLY)
    fcntl.flock(daemon, fcntl.LOCK_EX)
    with pytest.raises(Conflict, match="stop it first"):
        Runtime(data)
    os.close(daemon)
    state = (data / "shard/state.json").read_text()
    for damaged in ("{", state.replace('"arrived"', '"Arrived"'), state.replace('"arrived"', '""')):
        (data / "shard/state.json").write_text(damaged)
        with pytest.raises(Damaged, match="may be partial"):
            Runtime(data)
        assert traces(data, "I am ada")
