import json
import time
from datetime import timedelta

import pytest

from support.stores import cli, fill, on_hooked_disk, traces
from support.summaries import user
from turnkeep import InvalidArgument, Runtime
from turnkeep.core.clock import Clock
from turnkeep.maintenance import gc

OWNERS = [("default", "ada", "old"), ("Acme" * 100, "é" * 300, "Z" * 900), ("default", "bob", "../..")]


@pytest.fixture
def aged(data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Clock, "now", staticmethod(lambda: time.time() - 40 * 86_400))
        with Runtime(data, summarise=False) as runtime:
            for account, name, id in OWNERS:
                fill(runtime.session(id, user=name, account=account), "stale", turns=1, wait=False)
            runtime.session("busy", user="ada").append(user("begun long ago"))
            runtime.search("stale", user="ada")
    with Runtime(data, summarise=False) as runtime:
        runtime.session("busy", user="ada").append(user("and still going"))
    return data


def named(collected):
    return sorted((one.account, one.user, one.session_id) for one in collected.sessions)


def test_it_removes_idle_sessions_of_every_user_only_when_confirmed(aged):
    with Runtime(aged, summarise=False) as runtime:
        assert named(gc(runtime, "6w", confirm=True)) == []
        assert named(gc(runtime, "30d")) == named(gc(runtime, timedelta(days=30), confirm=True)) == sorted(OWNERS)
        assert [entry.session_id for entry in runtime.sessions(user="ada")] == ["busy"]
    assert traces(aged, "stale") == []
    assert list((aged / "unsettled").iterdir()) == []


def test_a_session_that_wakes_during_the_run_survives(aged):
    disk, runtime = on_hooked_disk(aged)
    with runtime, Runtime(aged, summarise=False) as other:
        session = other.session("old", user="ada")
        disk.hook = lambda what, path: path.endswith("/old/.lock") and session.append(user("back"), ids=["once"])
        assert named(gc(runtime, "30d", confirm=True)) == sorted(OWNERS[1:])
        assert len(list(session.history())) == 6


@pytest.mark.parametrize("age", ["30", "", "-1d", "1y", "1M", "nan d", timedelta(-1), 30, None])
def test_an_unclear_age_is_refused(runtime, age):
    with pytest.raises(InvalidArgument, match="such as 30d"):
        gc(runtime, age, confirm=True)


def test_the_command_is_a_dry_run_unless_confirmed(aged):
    assert "Would remove 3 sessions" in cli("gc", "--older-than", "30d", "--data", aged).stdout
    done = json.loads(cli("gc", "--older-than", "30d", "--data", aged, "--yes", "--json").stdout)
    assert (done["dry_run"], len(done["sessions"]), done["kept"]) == (False, 3, 1)
