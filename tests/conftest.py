import os

import pytest
from hypothesis import HealthCheck, settings

from turnkeep import Runtime

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# No peer or SDK may report home, and no setting of the developer's may reach a test.
os.environ.update(
    DO_NOT_TRACK="1",
    LANGSMITH_TRACING="false",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    PYDANTIC_AI_NO_BANNER="1",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    OTEL_SDK_DISABLED="true",
)
for name in [name for name in os.environ if name.startswith("TURNKEEP_")]:
    del os.environ[name]


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def runtime(data):
    with Runtime(data) as runtime:
        yield runtime
