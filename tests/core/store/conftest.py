"""The stores that the contract suite runs on. To add one, name in `LOCATIONS` a fixture that gives an empty one."""

from contextlib import ExitStack, closing

import pytest

from support.store_steps import KEY
from turnkeep.core.store.opening import store_at

LOCATIONS = {"folder": "tmp_path", "postgres": "postgres_url", "pgbouncer": "pgbouncer_url"}


@pytest.fixture(params=LOCATIONS)
def open_store(request):
    """Each call gives a new Store on the same data, as another process would have."""
    location = request.getfixturevalue(LOCATIONS[request.param])

    def open_store():
        store = opened.enter_context(closing(store_at(location)))
        store.open()
        return store

    with ExitStack() as opened:
        yield open_store


@pytest.fixture
def store(open_store):
    return open_store()


@pytest.fixture
def other(open_store):
    """The same store, in another process."""
    return open_store()


@pytest.fixture
def session(store):
    """A SessionStore that lasts, and so remembers what it has seen. It has not begun."""
    with closing(store.session(KEY)) as session:
        yield session
