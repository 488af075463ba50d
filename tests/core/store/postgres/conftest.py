from contextlib import ExitStack, closing

import pytest

from support.wire import Wire
from turnkeep import Runtime


@pytest.fixture(params=["postgres_url", "pgbouncer_url"])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def opened():
    """Opens runtimes, which are closed at the end of the test."""
    with ExitStack() as stack:
        yield lambda url, **options: stack.enter_context(Runtime(url, **options))


@pytest.fixture
def wire(postgres_cluster):
    with closing(Wire(postgres_cluster.port)) as wire:
        yield wire


@pytest.fixture
def wired_url(postgres_cluster, postgres_url, wire):
    """The store of `postgres_url`, through the wire."""
    return postgres_url.replace(f":{postgres_cluster.port}/", f":{wire.port}/")
