import pytest

from support.fake_provider import plausible
from support.gateway import FORMATS, gateway


@pytest.fixture(scope="session")
def shared_gateway(new_store):
    """Tests share it, so each keeps to users of its own."""
    with gateway(new_store("gateway"), "--log-level", "debug") as pair:
        yield pair


@pytest.fixture
def daemon(shared_gateway):
    return shared_gateway[0]


@pytest.fixture
def provider(shared_gateway):
    provider = shared_gateway[1]
    provider.window, provider.script = None, plausible
    provider.forget()
    return provider


@pytest.fixture(params=FORMATS)
def format(request):
    return request.param
