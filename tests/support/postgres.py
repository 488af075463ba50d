"""Real PostgreSQL clusters and PgBouncers on loopback, and the fixtures that give each test a schema in one."""

import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

USER = "app"  # who is no superuser
PASSWORD = "hunter2-secret"
DATABASE = "turnkeep"

_START_SECONDS = 60
_schemas = itertools.count(1)


def program(name):
    """Skips the test if it is not installed, except in CI."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    found = shutil.which(name, path=os.pathsep.join([*map(str, debian), os.environ["PATH"], "/usr/sbin"]))
    if found is None and os.environ.get("CI") == "true":
        pytest.fail(f"{name} is not installed")
    return found or pytest.skip(f"{name} is not installed")


def free_port():
    with closing(socket.create_server(("127.0.0.1", 0))) as listener:
        return listener.getsockname()[1]


class NoFolder(str):
    """A URL as the `data` of a test that was written for a folder. The test is skipped once it looks at files."""

    def _skip(self, *_, **__):
        pytest.skip("it looks at the store's files")

    __truediv__ = glob = rglob = mkdir = iterdir = exists = _skip


class Server:
    """A program that listens on `port`, with a folder of its own. Neither of the two will run as root."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="turnkeep-postgres-"))
        self.port = free_port()
        self.process = None
        self.as_user = {"cwd": self.folder}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self.as_user |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def url(self, schema=None, *, password=PASSWORD, port=None):
        query = f"?schema={schema}" if schema else ""
        return f"postgresql://{USER}:{password}@127.0.0.1:{port or self.port}/{DATABASE}{query}"

    def new_url(self):
        """That of a store which does not exist yet."""
        return self.url(f"test_{next(_schemas)}")

    def _launch(self, command, url):
        import psycopg

        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **self.as_user)
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError):
                return psycopg.connect(url, connect_timeout=2).close()
            time.sleep(0.02)
        raise RuntimeError((self.folder / "log").read_text())

    def stop(self, how=signal.SIGINT):
        if self.process:
            self.process.send_signal(how)
            self.process.wait()
            self.process = None

    def close(self):
        self.stop(signal.SIGQUIT)
        shutil.rmtree(self.folder)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Cluster(Server):
    """`settings` are PostgreSQL's. Without `fsync` it outlives its own crash, but not the machine's."""

    def __init__(self, fsync="off", **settings):
        self._postgres, initdb = program("postgres"), program("initdb")
        super().__init__()
        self.data = self.folder / "data"
        self.settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", "max_connections": 200}
        self.settings |= {"fsync": fsync, **settings}
        self.admin_url = f"postgresql://admin@127.0.0.1:{self.port}/postgres"
        command = [initdb, "--no-sync", "--username=admin", "--auth=trust", "--encoding=UTF8", "--locale=C", self.data]
        subprocess.run(command, check=True, capture_output=True, **self.as_user)
        rules = self.data / "pg_hba.conf"
        rules.write_text(f"host all {USER} 127.0.0.1/32 scram-sha-256\n{rules.read_text()}")
        self.start()
        sql(self.admin_url, f"CREATE ROLE {USER} LOGIN PASSWORD '{PASSWORD}'")
        sql(self.admin_url, f"CREATE DATABASE {DATABASE} OWNER {USER}")

    def start(self):
        settings = [f"--{name}={value}" for name, value in self.settings.items()]
        self._launch([self._postgres, "-D", self.data, "-p", str(self.port), *settings], self.admin_url)

    def crash(self):
        """It stops without a checkpoint, and recovers at the next `start`."""
        self.stop(signal.SIGQUIT)

    def cut_connections(self):
        sql(self.admin_url, f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = '{USER}'")


class Bouncer(Server):
    """PgBouncer in transaction mode. Its few server connections take turns, so nothing can count on keeping one."""

    def __init__(self, cluster, pool_size=4):
        self._pgbouncer = program("pgbouncer")
        super().__init__()
        (self.folder / "users").write_text(f'"{USER}" "{PASSWORD}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n{DATABASE} = host=127.0.0.1 port={cluster.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\nserver_round_robin = 1\n"
            f"default_pool_size = {pool_size}\nmax_client_conn = 500\nserver_login_retry = 1\n"
        )
        for name in ("users", "pgbouncer.ini"):
            (self.folder / name).chmod(0o644)
        self.start()

    def start(self):
        self._launch([self._pgbouncer, "pgbouncer.ini"], self.url())

    def stop(self, how=signal.SIGTERM):
        super().stop(signal.SIGKILL)


def sql(url, statement, values=None):
    """Runs one statement where a store's URL points, with its schema's tables in reach."""
    import psycopg

    url, _, schema = str(url).partition("?schema=")
    with psycopg.connect(url, autocommit=not schema, prepare_threshold=None) as connection:
        if schema:
            connection.execute(f"SET LOCAL search_path = {schema}")
        cursor = connection.execute(statement, values)
        return cursor.fetchall() if cursor.description else []


def tables_with(url, text):
    """The tables of a store in which any row has `text`, in a column of any type."""
    tables = sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = current_schema() ORDER BY 1")
    found = []
    for (table,) in tables:
        rows = "".join(row for (row,) in sql(url, f"SELECT whole::text FROM {table} whole"))
        if text in rows or text.encode().hex() in rows:
            found.append(table)
    return found


@pytest.fixture(scope="session")
def postgres_cluster():
    """Each pytest worker has one, which no test may stop."""
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def pgbouncer(postgres_cluster):
    with Bouncer(postgres_cluster) as bouncer:
        yield bouncer


@pytest.fixture
def postgres_url(postgres_cluster):
    return postgres_cluster.new_url()


@pytest.fixture
def pgbouncer_url(pgbouncer):
    return pgbouncer.new_url()
