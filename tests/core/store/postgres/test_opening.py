"""Naming a database, making its tables, and saying what is wrong without saying the password."""

import logging
import os
import subprocess
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.chat import python, user
from support.daemon import Daemon, result, session_path
from support.postgres import DATABASE, PASSWORD, USER, free_port, sql
from support.stores import cli
from turnkeep import Runtime
from turnkeep.core.errors import InvalidArgument, StorageError, UnsupportedFormat


def all_that_is_said(error):
    said = "".join(traceback.format_exception(error)) + repr(error) + repr(error.details)
    return said + (repr(error.__context__) if error.__context__ else "")


@pytest.mark.parametrize(
    "location",
    [
        f"s3://key:{PASSWORD}@bucket/x",
        f"mysql://app:{PASSWORD}@db/x",
        f"postgresql+asyncpg://app:{PASSWORD}@db/x",
        f"jdbc:postgresql://db/x?password={PASSWORD}",
        f"host=db password={PASSWORD}",
        Path(f"postgresql://app:{PASSWORD}@db/x"),
        f"postgresql://app:a@{PASSWORD}@127.0.0.1/x",
        f"postgresql://app:{PASSWORD}/a@127.0.0.1/x",
        f"postgresql://app:%zz{PASSWORD}@127.0.0.1/x",
        f"postgresql://app:{PASSWORD}@127.0.0.1/x?no_such=1",
        f"postgresql://app:{PASSWORD}@127.0.0.1/x?schema=a%22b",
        f"postgresql://app:{PASSWORD}@127.0.0.1/x?pool_size=0",
    ],
)
def test_what_is_not_supported_is_refused_and_makes_no_folder(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("psycopg.Connection.connect", lambda **_: pytest.fail("it tried to connect"))
    with pytest.raises(InvalidArgument, match="data: ") as refusal:
        Runtime(location)
    assert PASSWORD not in all_that_is_said(refusal.value)
    assert os.listdir() == []


def test_a_folder_may_look_like_a_url_after_a_dot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Runtime("./notes:/host=a").close()
    assert os.listdir() == ["notes:"]


def test_a_missing_extra_is_named(postgres_url):
    code = "import sys; sys.modules['psycopg'] = None; import turnkeep; turnkeep.Runtime(sys.argv[1])"
    _, said = python(code, postgres_url, stderr=subprocess.PIPE).communicate()
    assert "pip install 'turnkeep[postgres]'" in said
    assert PASSWORD not in said


def test_a_wrong_password_and_a_server_that_is_down_are_told_apart(postgres_cluster, pgbouncer, caplog):
    caplog.set_level(logging.DEBUG)
    for url, cause in [
        (postgres_cluster.url(password=f"not?{PASSWORD}"), "refused the user or the password"),
        (pgbouncer.url(password=f"not-{PASSWORD}"), "refused the user or the password"),
        (postgres_cluster.url(port=free_port()), "cannot connect to the database at postgresql://app@127.0.0.1"),
        (postgres_cluster.url() + "_2", 'database "turnkeep_2" does not exist'),
    ]:
        with pytest.raises(StorageError, match=cause) as refusal:
            Runtime(url)
        assert PASSWORD not in all_that_is_said(refusal.value) + caplog.text


def test_ten_replicas_start_at_once(url):
    def start(number):
        with Runtime(url) as runtime:
            runtime.session("s").append(user(f"From {number}."))

    with ThreadPoolExecutor(10) as pool:
        list(pool.map(start, range(10)))
    with Runtime(url) as runtime:
        assert sorted(one["content"] for one in runtime.session("s").history()) == [f"From {n}." for n in range(10)]
    assert sql(url, "SELECT version FROM format") == [(2,)]


def test_a_newer_schema_is_refused(postgres_url):
    with Runtime(postgres_url) as runtime:
        sql(postgres_url, "UPDATE format SET version = 3")
        assert not runtime.engine.store.is_usable()
    with pytest.raises(UnsupportedFormat, match="has format 3"):
        Runtime(postgres_url)


def test_a_schema_that_was_made_for_it_needs_no_right_to_make_one(postgres_cluster):
    admin = postgres_cluster.admin_url
    sql(admin, "CREATE DATABASE locked")
    sql(admin.removesuffix("postgres") + "locked", f"CREATE SCHEMA turnkeep AUTHORIZATION {USER}")
    with Runtime(postgres_cluster.url().replace(f"/{DATABASE}", "/locked")) as runtime:
        assert runtime.session("s").append(user()).added == 1


def test_the_daemon_and_the_commands_work_on_it_and_never_show_the_password(postgres_url):
    assert "there is no store in postgresql://app@" in cli("sessions", "--data", postgres_url).stderr
    with Runtime(postgres_url) as runtime:
        runtime.session("s").append(user("Herons wade."))
        said = repr(runtime.settings) + str(runtime.settings.model_dump()) + runtime.engine.store.location
    with Daemon(postgres_url) as daemon:
        assert result(daemon.http.get(session_path("s")))["total_message_count"] == 1
        for path in ("/ready", "/metrics", "/health"):
            said += daemon.http.get(path).raise_for_status().text
    checked = cli("doctor", "--json", "--data", postgres_url)
    assert '"messages":1' in checked.stdout.replace(" ", "")
    assert PASSWORD not in said + daemon.log() + checked.stdout + checked.stderr
