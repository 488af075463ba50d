import json
import os
import subprocess
import sys
from contextlib import closing

import pytest
from typer.testing import CliRunner

from turnkeep import Runtime
from turnkeep.chaos.real.audit import Audit
from turnkeep.chaos.real.journal import Journal
from turnkeep.chaos.real.writers import SHARED_USER, Writer, message
from turnkeep.chaos.report import Broken, Report
from turnkeep.cli import application
from turnkeep.core.store.files.log import Log


def chaos(*arguments):
    return CliRunner().invoke(application(), ["chaos", *arguments])


def test_it_prints_its_counts():
    done = chaos("--seed", "3", "--runs", "2")
    assert done.exit_code == 0 and done.stdout.splitlines()[-1].startswith("2 seeds: ")
    assert "messages acknowledged, 0 promises broken" in done.stdout


def test_a_broken_promise_exits_with_1_and_shows_how_to_replay_it(monkeypatch):
    monkeypatch.setattr(Log, "read_new", lambda self, head: None)
    done = chaos("--runs", "200", "--json")
    [failure] = json.loads(done.stdout)["failures"]
    again = chaos(*failure["replay"].split()[2:])
    assert done.exit_code == again.exit_code == 1 and "\n".join(failure["steps"]) in again.stdout


@pytest.mark.parametrize("arguments", [["--scenario", "flood"], ["--real", "--exhaustive"], ["--runs", "0"]])
def test_a_bad_option_is_refused(arguments):
    assert chaos(*arguments).exit_code == 2


def test_real_kills_break_no_promise_and_touch_only_a_scratch_folder(tmp_path_factory):
    own, scratch = tmp_path_factory.mktemp("own"), tmp_path_factory.mktemp("s")
    settings = {"TURNKEEP_DATA": str(own), "TURNKEEP_USER_QUOTA_BYTES": "1", "TMPDIR": str(scratch)}
    command = [sys.executable, "-m", "turnkeep", "chaos", "--real", "--runs", "15", "--daemons", "1", "--json"]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["runs"] == 15 and {"append", "rewind", "fork", "erase", "gc", "backup"} <= set(report["operations"])
    assert not [*own.iterdir(), *scratch.glob("turnkeep-*")]


def test_a_restart_that_is_slower_than_asked_fails_the_run(tmp_path_factory):
    arguments = ["chaos", "--real", "--runs", "1", "--daemons", "0", "--restart-seconds", "0"]
    environment = os.environ | {"TMPDIR": str(tmp_path_factory.mktemp("s"))}
    done = subprocess.run([sys.executable, "-m", "turnkeep", *arguments], env=environment, capture_output=True)
    assert done.returncode == 1 and b"a restart (embedded) took" in done.stdout


def lose_the_last(session):
    session.rewind(session.page().message_ids[-2])


def add_half_a_batch(session):
    session.append(message("other.0.0.3"), ids=["other.0.0.3"])


def add_an_old_batch_late(session):
    session.append([message("other.1.0.1"), message("other.0.0.1")], ids=["other.1.0.1", "other.0.0.1"])


@pytest.mark.parametrize("harm", [lose_the_last, add_half_a_batch, add_an_old_batch_late])
def test_the_real_modes_audit_can_fail(tmp_path, harm):
    audit = Audit(tmp_path, Report())
    with Runtime(tmp_path / "store") as runtime, closing(Journal(tmp_path)) as journal:
        batches = iter(range(20))
        Writer("writer", runtime, tmp_path, lambda: next(batches, None) is not None).run(Writer.share)
        for entry in journal.news():
            audit.take(entry)
        audit.check_stores()
        sessions = [runtime.session(entry.session_id, user=SHARED_USER) for entry in runtime.sessions(user=SHARED_USER)]
        harm(max(sessions, key=lambda session: session.info().total_message_count))
    with pytest.raises(Broken):
        audit.check_stores()
