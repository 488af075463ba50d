"""The pytest plugin. It adds one fixture and no hook, and loads the engine only when that is used."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from turnkeep.chaos.failing import FailingRuntime


@pytest.fixture
def failing_turnkeep(request: pytest.FixtureRequest) -> Iterator["FailingRuntime"]:
    """A turnkeep runtime that fails when told to. Parametrize it indirectly to choose its seed."""
    from turnkeep.chaos.failing import FailingRuntime

    with FailingRuntime(seed=getattr(request, "param", 0)) as runtime:
        yield runtime
