import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext, suppress

import pytest

from support.daemon import eventually
from support.probes import Probe
from support.stores import Crash, cli, fill, on_hooked_disk, traces
from support.summaries import user
from turnkeep import Runtime, TurnkeepError
from turnkeep.actors import recovery
from turnkeep.core.errors import SessionNotFound
from turnkeep.core.search import terms
from turnkeep.core.store.outputs import StoredOutputs
from turnkeep.core.summary import ledger

IDLE = {"idle_timeout_seconds": 3600}


def two_users(data, name="zelda"):
    with Runtime(data, summarise=False) as runtime:
        for id in ("one", "x" * 500):
            fill(runtime.session(id, user=name, auto_commit_policy=IDLE), "secret", turns=1, wait=False)
        fill(runtime.session("one", user="bob"), turns=1, wait=False)


def assert_erased(data):
    assert traces(data, "zelda") == traces(data, "secret") == []
    assert not list(data.glob("erasing.*"))
    with Runtime(data, summarise=False) as runtime:
        assert len(list(runtime.session("one", user="bob", create=False).history())) == 5
    assert traces(data / "unsettled", "bob")


@pytest.mark.parametrize("name", ["zelda", "zelda/../É" * 90])
def test_no_byte_remains_even_outside_the_users_folder(data, name):
    two_users(data, name)
    (data / "trash/0123").mkdir()
    (data / "trash/0123/messages.jsonl").write_text("secret, from a deletion that crashed")
    (data / "unsettled/0123.work.tmp").write_text('{"key":["default","zelda')
    with Runtime(data, summarise=False) as runtime:
        assert runtime.search("secret", user=name)
        runtime.erase_user(name)
        assert runtime.sessions(user=name) == runtime.search("secret", user=name) == []
    assert_erased(data)


def cached_texts():
    """How many are held for search, for summaries, and of stored outputs."""
    sizes = [
        sum(value.cache_info().currsize for value in vars(module).values() if hasattr(value, "cache_info"))
        for module in (terms, ledger)
    ]
    return [*sizes, int(StoredOutputs._last_read is not None)]


@pytest.mark.parametrize("eraser", ["this process", "another"])
def test_no_cache_keeps_their_words(data, eraser, monkeypatch):
    monkeypatch.setattr(recovery, "_RETIRE_EVERY_SECONDS", 0.02)
    with Runtime(data) as runtime:
        session = fill(runtime.session("s", user="zelda"), "secret ORD-4417", turns=1)
        assert session.search("secret") and list(session.history())
        assert all(cached_texts())
        if eraser == "this process":
            runtime.erase_user("zelda")
            assert not any(cached_texts())
            return
    assert cli("erase", "zelda", "--yes", "--data", data).returncode == 0
    with Runtime(data, summarise=False, retire_after_seconds=0.05):
        eventually(lambda: not any(cached_texts()))


def test_the_same_name_in_another_account_is_another_user(runtime):
    runtime.session("s", user="ada", account="other").append(user("kept"))
    runtime.erase_user("ada")
    assert list(runtime.session("s", user="ada", account="other").history()) == user("kept")


def test_it_needs_no_free_space(data):
    two_users(data)
    disk, runtime = on_hooked_disk(data)
    with runtime:
        disk.run_out_of_space()
        runtime.erase_user("zelda")
    assert_erased(data)


def test_a_crash_at_any_step_leaves_all_or_is_finished(tmp_path):
    two_users(tmp_path / "whole")
    for changes in itertools.count():
        data = shutil.copytree(tmp_path / "whole", tmp_path / str(changes))
        disk, runtime = on_hooked_disk(data)
        disk.crash_after(changes)
        with runtime, suppress(Crash):
            runtime.erase_user("zelda")
            break
        with Runtime(data, summarise=False) as runtime:
            runtime.engine.store.sweep()
            assert len(runtime.sessions(user="zelda")) == (0 if changes else 2)
        if changes:
            assert_erased(data)
    assert changes > 5


def test_the_next_runtime_finishes_it_unasked(data):
    two_users(data)
    disk, runtime = on_hooked_disk(data)
    disk.crash_after(1)
    with runtime, pytest.raises(Crash):
        runtime.erase_user("zelda")
    assert traces(data, "secret")
    with Runtime(data):
        eventually(lambda: not list(data.glob("erasing.*")))
    assert traces(data, "zelda") == traces(data, "secret") == []


def test_finishing_spares_what_the_user_has_written_since(data):
    two_users(data)
    disk, runtime = on_hooked_disk(data)
    disk.crash_after(1)
    with runtime, pytest.raises(Crash):
        runtime.erase_user("zelda")
    with Runtime(data, summarise=False) as runtime:
        session = fill(runtime.session("one", user="zelda"), "new", turns=1, wait=False)
        runtime.engine.store.sweep()
        assert len(list(session.history())) == 5
        assert runtime.engine.store.session(session.key).has_hint("work")
    assert traces(data, "secret") == []


@pytest.mark.parametrize("comes_back", [False, True])
def test_phase_2_in_another_runtime_brings_nothing_back(data, comes_back):
    called, erased = threading.Event(), threading.Event()

    def summariser(request):
        if called.is_set():
            return "fresh"
        called.set()
        erased.wait(30)
        return "secret"

    with Runtime(data, summariser=summariser) as worker, Runtime(data, summarise=False) as other:
        session = fill(worker.session("s", user="zelda"), "secret", turns=1, wait=False)
        assert called.wait(30)
        [archiver] = [actor for actor in worker.engine.supervisor.actors() if hasattr(actor, "has_work")]
        other.erase_user("zelda")
        if comes_back:
            fill(session, "new", turns=1, wait=False)
        erased.set()
        if comes_back:
            session.wait()
        else:
            assert archiver.actor_stopped.wait(30)
    assert traces(data, "secret") == []
    assert comes_back or traces(data, "zelda") == []


@pytest.mark.parametrize("operation", [lambda session: session.fork("copy"), lambda session: session.commit()])
def test_an_operation_in_flight_writes_nothing_into_the_users_next_folder(data, operation):
    (slow_disk, slow), (eraser_disk, eraser), (_, third) = (on_hooked_disk(data) for _ in range(3))
    midway, renamed, go_on = threading.Event(), threading.Event(), threading.Event()
    with slow, eraser, third, ThreadPoolExecutor() as pool:
        session = slow.session("s", user="zelda")
        session.append(user("secret"))
        slow_disk.hook = lambda what, path: what == "make_dir" and (midway.set(), go_on.wait(10))
        eraser_disk.hook = lambda what, path: "/erasing." in path and renamed.set()
        doomed = pool.submit(operation, session)
        assert midway.wait(30)
        erasure = pool.submit(eraser.erase_user, "zelda")
        assert renamed.wait(30)
        comeback = pool.submit(third.session("s", user="zelda").append, user("new"))
        wait([comeback], 0.3)  # time enough to make the folder again, if nothing held it back
        go_on.set()
        erasure.result(), comeback.result()
        with suppress(TurnkeepError):
            doomed.result()
        assert list(third.session("s", user="zelda").history()) == user("new")
    assert traces(data, "secret") == []


@pytest.mark.parametrize("goes_on_writing", [False, True])
def test_a_session_caught_by_an_erasure_is_gone_and_starts_afresh(data, goes_on_writing):
    with Runtime(data, summarise=False) as host, Runtime(data, summarise=False) as other, ThreadPoolExecutor() as pool:
        session, erasures = host.session("s", user="zelda"), []
        session.append(user("secret"))

        def operation(held):
            held.store.save_meta(held.state.version, held.state.meta)
            erasures.append(pool.submit(other.erase_user, "zelda"))
            eventually(lambda: not os.path.exists(held.store.folder))
            if goes_on_writing:
                held.store.save_meta(held.state.version, held.state.meta)

        with pytest.raises(SessionNotFound) if goes_on_writing else nullcontext():
            host.engine.ask(session.key, Probe(operation))
        erasures[0].result()
        session.append(user("new"))
        assert list(session.history()) == list(other.session("s", user="zelda").history()) == user("new")


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_no_erased_file_stays_open(data):
    with Runtime(data, summarise=False) as runtime:
        runtime.session("s", user="zelda").append(user("secret"))
        runtime.search("secret", user="zelda")
        runtime.erase_user("zelda")
        targets = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    assert [target for target in targets if target.startswith(str(data))] == []


def test_the_command_asks_first(data):
    two_users(data)
    refused = cli("erase", "zelda", "--data", data)
    assert refused.returncode == 1 and "2 sessions" in refused.stderr and traces(data, "secret")
    assert cli("erase", "zelda", "--data", data, input="y\n").returncode == 0
    assert_erased(data)
