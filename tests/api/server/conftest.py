import uuid

import pytest

from support.daemon import Daemon, session_path


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    """With no key. Tests share it, so each keeps to sessions or users of its own."""
    with Daemon(tmp_path_factory.mktemp("daemon")) as daemon:
        yield daemon


@pytest.fixture
def http(daemon):
    return daemon.http


@pytest.fixture
def session_id():
    return uuid.uuid4().hex


@pytest.fixture
def path(session_id):
    return session_path(session_id)
