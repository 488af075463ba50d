import pytest

from support.chat import user
from turnkeep import Conflict
from turnkeep.core import pacing


def test_long_work_finishes_beside_an_append_that_never_does(monkeypatch):
    monkeypatch.setattr(pacing, "hurried", {-1})
    assert list(pacing.paced(range(1000))) == list(range(1000))


def test_an_append_stops_being_hurried_even_if_it_fails(runtime):
    runtime.session("s").append(user("one"), ids=["a"])
    with pytest.raises(Conflict):
        runtime.session("s").append(user("two"), ids=["a"])
    assert not pacing.hurried
