import os

import pytest
from hypothesis import HealthCheck, settings

from support.offline import stay_offline
from turnkeep import Runtime

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

stay_offline()

# No setting of the developer's may reach a test.
for name in [name for name in os.environ if name.startswith("TURNKEEP_")]:
    del os.environ[name]


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def runtime(data):
    with Runtime(data) as runtime:
        yield runtime
