import time

import pytest

from support.chat import user
from turnkeep import Conflict
from turnkeep.actors.pacing import PacingClock


def test_long_work_pauses_for_an_append_and_finishes_beside_one_that_never_does(monkeypatch):
    pauses, clock = [], PacingClock()
    monkeypatch.setattr(time, "sleep", pauses.append)
    assert list(clock.paced(range(1000))) == list(range(1000))
    assert pauses == []
    clock.urgent.add(-1)
    assert list(reversed(clock.paced(range(1000)))) == list(range(999, -1, -1))
    assert pauses


def test_an_append_stops_being_urgent_even_if_it_fails(runtime):
    runtime.session("s").append(user("one"), ids=["a"])
    with pytest.raises(Conflict):
        runtime.session("s").append(user("two"), ids=["a"])
    assert not runtime.engine.store.clock.urgent
