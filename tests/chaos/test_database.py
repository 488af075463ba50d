"""Short real runs on PostgreSQL, and the bugs that they have to catch."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from support.postgres import Cluster, program, sql
from turnkeep import Runtime
from turnkeep.chaos.real.proxy import COMMIT, Proxy

FAULTS = {
    *("sigkill_embedded", "sigkill_daemon", "sigstop_embedded", "sigstop_daemon", "cut_connections"),
    *("lost_answer", "lost_commit", "late_commit", "database_crash", "standby_promoted"),
}

# Each is run at the start of every process of a run.
NO_VERSION_CHECK = """
from turnkeep.core.store.postgres import schema
assert "_version = _planned_on" in schema.IS_CURRENT
schema.IS_CURRENT = schema.IS_CURRENT.replace("_version = _planned_on", "true")
"""
A_LEASE_IS_TAKEN_FROM_ITS_HOLDER = """
from turnkeep.core.store.postgres import leases
assert "WHERE lease.until" in leases._TAKE
leases._TAKE = leases._TAKE.replace("WHERE lease.until", "WHERE lease.kind = 'summarising' OR lease.until")
"""
A_LOST_LEASE_STILL_PUBLISHES = """
from turnkeep.core.store.postgres.archive_store import PostgresArchiveStore
assert PostgresArchiveStore._has_lost_claim
PostgresArchiveStore._has_lost_claim = lambda self: False
"""


@pytest.fixture
def scratch():
    """Not pytest's own folder, which the servers' user cannot enter."""
    program("postgres")
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


def chaos(scratch, *arguments, **settings):
    command = [sys.executable, "-m", "turnkeep", "chaos", "--json", *arguments]
    done = subprocess.run(command, env=os.environ | settings | {"TMPDIR": str(scratch)}, capture_output=True, text=True)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == report["promises_broken"]
    return report


@pytest.mark.parametrize(("mode", "faults"), [("postgres", FAULTS), ("pgbouncer", {*FAULTS, "sigkill_pgbouncer"})])
def test_one_fault_of_each_kind_breaks_no_promise_and_touches_no_other_database(scratch, postgres_url, mode, faults):
    program(mode)
    port = str(psycopg.conninfo.conninfo_to_dict(postgres_url.partition("?")[0])["port"])
    report = chaos(scratch, f"--{mode}", "--runs", str(len(faults)), TURNKEEP_DATA=postgres_url, PGPORT=port)
    assert report["failures"] == [] and report["faults"] == dict.fromkeys(faults, 1)
    assert {"append", "sync", "rewind", "fork", "redact", "backup"} <= set(report["operations"])
    assert report["operations"]["summary"] > report["operations"]["summary_before_faults"] > 0
    assert sql(postgres_url, "SELECT current_schema()") == [(None,)]
    assert not list(scratch.glob("turnkeep-*"))


@pytest.mark.parametrize(
    ("bug", "promises", "words"),
    [
        # A writer may miss its lost message before the audit does, and that counts against Self-healing or Faithful.
        pytest.param(NO_VERSION_CHECK, {"Lossless", "Self-healing", "Faithful"}, "", id="no version check"),
        pytest.param(A_LEASE_IS_TAKEN_FROM_ITS_HOLDER, {"Single"}, "", id="a lease is taken from its holder"),
        pytest.param(A_LOST_LEASE_STILL_PUBLISHES, {"Single"}, "stale summary", id="a lost lease still publishes"),
    ],
)
def test_a_planted_bug_is_caught(scratch, bug, promises, words):
    (scratch / "sitecustomize.py").write_text(bug)
    path = os.pathsep.join([str(scratch), *filter(None, [os.environ.get("PYTHONPATH")])])
    arguments = ["--postgres", "--daemons", "0", "--fault", "sigstop_embedded", "--seconds", "90"]
    [failure] = chaos(scratch, *arguments, PYTHONPATH=path)["failures"]
    assert failure["promise"] in promises and words in failure["detail"], failure


@pytest.mark.parametrize(("cut", "rows"), [("lost_answer", 1), ("late_commit", 1), ("lost_commit", 0)])
def test_the_proxy_cuts_at_a_commit(postgres_cluster, cut, rows):
    sql(postgres_cluster.url(), f"CREATE TABLE {cut} (n integer)")
    with closing(Proxy(postgres_cluster.port)) as proxy:
        trap = proxy.set_trap(cut, COMMIT)
        with pytest.raises(psycopg.OperationalError):
            sql(postgres_cluster.url(port=proxy.port) + "?schema=public", f"INSERT INTO {cut} VALUES (1)")
        assert trap.sprung.is_set()
        sql(postgres_cluster.url() + "?schema=public", f"LOCK {cut}")  # which waits for that transaction to end
    assert sql(postgres_cluster.url(), f"SELECT count(*) FROM {cut}") == [(rows,)]


def test_a_new_session_outlasts_a_crash_whatever_the_servers_default():
    with Cluster(synchronous_commit="off", wal_writer_delay="10s") as cluster:
        with Runtime(cluster.url(), summarise=False) as runtime:
            runtime.session("s", title="Trip").info()
        cluster.crash()
        cluster.start()
        with Runtime(cluster.url()) as runtime:
            assert [entry.title for entry in runtime.sessions()] == ["Trip"]
