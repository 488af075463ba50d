"""What an operator is told when the database or the model fails."""

import logging
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from support.chat import reply, user
from support.daemon import eventually
from support.fake_model import FakeModel
from support.postgres import DATABASE, PASSWORD, USER, Cluster, sql
from support.stores import cli
from turnkeep import Runtime
from turnkeep.core.errors import PermissionDenied, StorageError
from turnkeep.core.store.postgres import database


def test_a_replica_stops_reporting_a_failure_once_another_has_made_the_summary(opened, postgres_url):
    with FakeModel() as model:
        model.headers["Retry-After"] = "3000"  # or the first could win every race for the next try
        model.fail(503)
        first = opened(postgres_url, model=model.name, model_url=model.url, model_key="key", sweep_seconds=0.1)
        first.session("s").append([user("Hello."), reply("Hello.")])
        first.session("s").commit()
        assert "503" in eventually(first.engine.last_error)
        opened(postgres_url).session("s").wait()
        eventually(lambda: first.engine.last_error() is None)


def test_an_outage_is_logged_with_its_cause_and_by_turnkeep_alone(monkeypatch, caplog):
    """Where a host has set up no logging, Python prints the warnings of any other logger."""
    monkeypatch.setattr(database, "WAIT_SECONDS", 0.3)
    with Cluster() as cluster, Runtime(cluster.url()) as runtime:
        runtime.session("s").append(user("One."))
        cluster.crash()
        with pytest.raises(StorageError):
            runtime.session("s").context()
    assert {record.name for record in caplog.records} == {"turnkeep"}
    assert "cannot connect to the database" in caplog.text and PASSWORD not in caplog.text

    logging.getLogger("psycopg.pool").warning("error connecting in %r", "the host's own pool")
    assert "the host's own pool" in caplog.text


def test_a_user_whose_rows_are_locked_leaves_connections_for_the_others(monkeypatch):
    monkeypatch.setattr(database, "WAIT_SECONDS", 3600)  # so that nobody gets round the pool
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
    with Cluster() as cluster, Runtime(f"{cluster.url()}?pool_size=6") as runtime, ThreadPoolExecutor(9) as threads:
        sessions = [runtime.session(f"s{number}", user="ada") for number in range(8)]
        for session in sessions:
            session.append(user("One."))
        with psycopg.connect(cluster.url()) as holder:
            holder.execute("SELECT FROM turnkeep.sessions FOR UPDATE")
            stuck = [threads.submit(session.append, user("Two.")) for session in sessions]
            eventually(lambda: holder.execute(waiting).fetchone()[0] >= 3)
            threads.submit(runtime.session("s", user="bob").append, user("Hello.")).result(20)
            assert holder.execute(waiting).fetchone()[0] == 3
        assert [len(append.result().message_ids) for append in stuck] == [1] * 8


def test_a_user_who_may_make_no_schema_is_told_what_to_ask_for():
    with Cluster() as cluster:
        sql(cluster.url(), f"REVOKE CREATE ON DATABASE {DATABASE} FROM {USER}")
        with pytest.raises(PermissionDenied, match='CREATE SCHEMA "mine" AUTHORIZATION'):
            Runtime(cluster.url().partition("?")[0] + "?schema=mine")


@pytest.mark.parametrize(("extra", "said"), [(f"postgresql://app:{PASSWORD}@127.0.0.1/db", "--data"), ("oops", "oops")])
def test_a_url_without_its_option_is_refused_and_not_shown(extra, said, data):
    done = cli("doctor", "--data", data, extra)
    assert done.returncode == 2
    assert said in done.stderr and PASSWORD not in done.stderr
