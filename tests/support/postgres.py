"""The chaos kit's PostgreSQL clusters and PgBouncers, and the fixtures that give each test a schema in one."""

import itertools
import os

import pytest

from turnkeep.chaos.real import servers
from turnkeep.chaos.real.servers import DATABASE, USER, free_port  # noqa: F401  (for tests)
from turnkeep.core.errors import InvalidArgument

PASSWORD = "hunter2-secret"

_schemas = itertools.count(1)


def program(name):
    """Skips the test if it is not installed, except in CI."""
    try:
        return servers.find_program(name)
    except InvalidArgument as error:
        if os.environ.get("CI") == "true":
            pytest.fail(error.message)
        pytest.skip(error.message)


class NoFolder(str):
    """A URL as the `data` of a test that was written for a folder. The test is skipped once it looks at files."""

    def _skip(self, *_, **__):
        pytest.skip("it looks at the store's files")

    __truediv__ = glob = rglob = mkdir = iterdir = exists = _skip


class _GivesStores:
    def new_url(self):
        """That of a store which does not exist yet."""
        return self.url(f"test_{next(_schemas)}")


class Cluster(_GivesStores, servers.Cluster):
    """It is started at once. `settings` are PostgreSQL's."""

    def __init__(self, **settings):
        program("postgres")
        super().__init__(PASSWORD, **settings)
        self.start_empty()

    def cut_connections(self):
        sql(self.admin_url, f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = '{USER}'")


class Bouncer(_GivesStores, servers.Bouncer):
    def __init__(self, cluster, pool_size=4):
        program("pgbouncer")
        super().__init__(PASSWORD, cluster.port, pool_size)
        self.start()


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
