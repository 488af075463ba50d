import threading
from functools import partial

import pytest

from turnkeep.actors.threads import Pool


@pytest.fixture
def blocked():
    """A pool whose one worker is busy until the event is set, with room for two jobs to wait."""
    pool, started, release = Pool("test", workers=1, backlog=2), threading.Event(), threading.Event()
    assert pool.submit(lambda: (started.set(), release.wait(60)))
    assert started.wait(60)
    yield pool, release
    release.set()


def test_a_full_pool_refuses_a_job_and_runs_the_others_in_order(blocked):
    (pool, release), ran = blocked, []
    assert [pool.submit(partial(ran.append, number)) for number in range(3)] == [True, True, False]
    release.set()
    pool.finish(60)
    assert ran == [0, 1]


def test_a_job_that_fails_does_not_end_its_thread(blocked):
    (pool, release), ran = blocked, []
    assert pool.submit(lambda: 1 / 0)
    assert pool.submit(partial(ran.append, "after a job that failed"))
    release.set()
    pool.finish(60)
    assert ran == ["after a job that failed"]


def test_no_job_is_lost_to_a_thread_that_is_just_ending():
    pool = Pool("test", workers=1, backlog=1)
    for _ in range(500):
        done = threading.Event()
        assert pool.submit(done.set)
        assert done.wait(60)
