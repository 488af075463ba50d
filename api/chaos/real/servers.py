"""Scratch PostgreSQL clusters and PgBouncers. Each listens on loopback alone, and has a temporary folder of its own."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from turnkeep.core.errors import InvalidArgument, Unavailable

USER = "app"  # who is no superuser
DATABASE = "turnkeep"

_START_SECONDS = 60
# Its input ends when this process does, however that comes about.
_QUIT_WITH_US = 'read _; kill -QUIT "$0"'


def find_program(name: str) -> str:
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    found = shutil.which(name, path=os.pathsep.join([*map(str, debian), *os.get_exec_path(), "/usr/sbin"]))
    if found is None:
        raise InvalidArgument(f"{name} is not installed; Debian's packages are postgresql and pgbouncer")
    return found


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def query(url: str, statement: str) -> list[tuple[Any, ...]]:
    """On a connection of its own. `hostaddr` is named, or PGHOSTADDR could send it elsewhere."""
    import psycopg

    with psycopg.connect(url, hostaddr="127.0.0.1", sslmode="disable", autocommit=True, connect_timeout=10) as opened:
        cursor = opened.execute(statement)
        return cursor.fetchall() if cursor.description else []


class Server:
    """A program that listens on `port`. Neither of the two will run as root, so root runs them as nobody."""

    def __init__(self, password: str) -> None:
        self.password = password
        self.folder = Path(tempfile.mkdtemp(prefix="turnkeep-postgres-"))
        self.log = self.folder / "log"
        self.port = free_port()
        self.process: subprocess.Popen[bytes] | None = None
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        self._how: dict[str, Any] = {"cwd": self.folder, "env": environment}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._how |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self._hand_over(self.folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def url(self, schema: str | None = None, *, password: str | None = None, port: int | None = None) -> str:
        if password is None:
            password = self.password
        url = f"postgresql://{USER}:{password}@127.0.0.1:{port or self.port}/{DATABASE}"
        return f"{url}?schema={schema}" if schema else url

    def stop(self, how: signal.Signals = signal.SIGINT) -> None:
        if self.process:
            self._guard.kill()
            self._guard.communicate()
            self.process.send_signal(how)
            self.process.wait()
            self.process = None

    def close(self) -> None:
        self.stop(signal.SIGQUIT)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _hand_over(self, path: Path) -> None:
        os.chown(path, self._how.get("user", -1), self._how.get("group", -1))

    def _write(self, name: str, text: str) -> None:
        (self.folder / name).write_text(text)
        self._hand_over(self.folder / name)

    def _run(self, *command: str | Path) -> None:
        done = subprocess.run(command, capture_output=True, text=True, **self._how)
        if done.returncode:
            raise Unavailable(f"{command[0]} failed in {self.folder}: {done.stderr[-500:]}")

    def _launch(self, command: list[str], url: str) -> None:
        import psycopg

        with self.log.open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **self._how)
        guard = ["sh", "-c", _QUIT_WITH_US, str(self.process.pid)]
        self._guard = subprocess.Popen(guard, stdin=subprocess.PIPE, start_new_session=True)
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError):
                query(url, "SELECT")
                return
            time.sleep(0.03)
        raise Unavailable(f"{command[0]} did not start: {self.log.read_text(errors='replace')[-500:]}")


class Cluster(Server):
    """`settings` are PostgreSQL's. Without `fsync` it outlives its own crash, but not the machine's."""

    def __init__(self, password: str, **settings: object) -> None:
        self._postgres = find_program("postgres")
        super().__init__(password)
        self.data = self.folder / "data"
        self.settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", "max_connections": 200}
        self.settings |= {"fsync": "off", **settings}
        self.admin_url = f"postgresql://admin:{password}@127.0.0.1:{self.port}/postgres"

    def start_empty(self) -> None:
        self._write("password", self.password)
        options = ["--username=admin", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C"]
        self._run(find_program("initdb"), "--no-sync", *options, self.data)
        self.start()
        query(self.admin_url, f"CREATE ROLE {USER} LOGIN PASSWORD '{self.password}'")
        query(self.admin_url, f"CREATE DATABASE {DATABASE} OWNER {USER}")

    def start_as_standby(self, port: int) -> None:
        """Of the cluster that answers there. It goes by the name `standby`."""
        self._write("pgpass", f"*:*:*:admin:{self.password}\n")
        (self.folder / "pgpass").chmod(0o600)
        self._how["env"]["PGPASSFILE"] = str(self.folder / "pgpass")
        source = f"host=127.0.0.1 port={port} user=admin application_name=standby"
        options = ["--no-sync", "--no-manifest", "--checkpoint=fast", "--wal-method=fetch", "--write-recovery-conf"]
        self._run(find_program("pg_basebackup"), *options, "--dbname", source, "--pgdata", self.data)
        self.start()

    def start(self) -> None:
        settings = [f"--{name}={value}" for name, value in self.settings.items()]
        self._launch([self._postgres, "-D", str(self.data), "-p", str(self.port), *settings], self.admin_url)

    def crash(self) -> None:
        """It stops without a checkpoint, loses what it had not written to its log, and recovers at the next `start`."""
        self.stop(signal.SIGQUIT)


class Bouncer(Server):
    """PgBouncer in transaction mode. Its few server connections take turns, so nothing can count on keeping one."""

    def __init__(self, password: str, database_port: int, pool_size: int) -> None:
        self._pgbouncer = find_program("pgbouncer")
        super().__init__(password)
        self._write("users", f'"{USER}" "{password}"\n')
        self._write(
            "pgbouncer.ini",
            f"[databases]\n{DATABASE} = host=127.0.0.1 port={database_port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\nserver_round_robin = 1\n"
            f"default_pool_size = {pool_size}\nmax_client_conn = 500\nserver_login_retry = 1\n",
        )

    def start(self) -> None:
        self._launch([self._pgbouncer, "pgbouncer.ini"], self.url())

    def stop(self, how: signal.Signals = signal.SIGKILL) -> None:
        """Always at once. Asked nicely, it would wait for its clients."""
        super().stop(signal.SIGKILL)
