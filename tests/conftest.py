import os

import pytest
from hypothesis import HealthCheck, settings

from support.offline import stay_offline
from support.postgres import NoFolder, pgbouncer, pgbouncer_url, postgres_cluster, postgres_url  # noqa: F401  (fixtures)
from turnkeep import Runtime

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

stay_offline()

# No setting of the developer's may reach a test.
for name in [name for name in os.environ if name.startswith("TURNKEEP_")]:
    del os.environ[name]

# Quick files that every run also tries on PostgreSQL.
ON_A_DATABASE_TOO = (
    "api/test_late_replies.py",
    "api/test_remove_alternation.py",
    "api/test_configure.py",
    "api/test_quotas.py",
    "formats/test_signed.py",
)


def pytest_addoption(parser):
    parser.addoption(
        "--store",
        choices=["folder", "postgres", "pgbouncer"],
        default="folder",
        help="what the `data` fixture names; tests that look at files need a folder",
    )


def pytest_generate_tests(metafunc):
    is_chosen = metafunc.definition.nodeid.partition("::")[0].endswith(ON_A_DATABASE_TOO)
    if is_chosen and "data" in metafunc.fixturenames and metafunc.config.getoption("--store") == "folder":
        metafunc.parametrize("data", ["folder", "postgres"], indirect=True)


@pytest.fixture
def data(request, tmp_path, monkeypatch):
    store = getattr(request, "param", None) or request.config.getoption("--store")
    if store == "folder":
        return tmp_path / "data"
    monkeypatch.chdir(tmp_path)  # a test that takes the URL for a folder makes one
    return NoFolder(request.getfixturevalue(f"{store}_url"))


@pytest.fixture(scope="session")
def new_store(request, tmp_path_factory):
    """Makes what `data` is, for a fixture that many tests share."""

    def new_store(name):
        store = request.config.getoption("--store")
        if store == "folder":
            return tmp_path_factory.mktemp(name) / "data"
        return NoFolder(request.getfixturevalue("postgres_cluster" if store == "postgres" else "pgbouncer").new_url())

    return new_store


@pytest.fixture
def runtime(data):
    with Runtime(data) as runtime:
        yield runtime
