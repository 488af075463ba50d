import math

import pytest

from turnkeep.core.archive.coverage import ArchiveMeta, Failure, Unsettled
from turnkeep.core.archive.retry import after_failure, next_attempt, wait_seconds
from turnkeep.core.summary.contract import SummaryFailed


def attempts(kind, count, archives=4, tokens=300):
    """Each attempt while every call fails the same way, and the wait that follows it."""
    failure, seen = None, []
    for _ in range(count):
        waiting = tuple(Unsettled(n, ArchiveMeta(n, n, tokens=tokens), failure) for n in range(1, archives + 1))
        attempt = next_attempt(waiting, input_tokens=1000)
        failure = after_failure(attempt, SummaryFailed(kind, "why"), now=0, chance=0)
        seen.append((attempt, failure.next_retry_at))
    return seen


def test_an_outage_backs_off_from_one_second_and_never_degrades():
    seen = attempts("outage", 2000)
    assert [wait for _, wait in seen[:8]] == [1, 2, 4, 8, 16, 32, 60, 60]
    assert not any(attempt.degraded for attempt, _ in seen)


def test_failed_archives_roll_forward_as_far_as_they_fit():
    assert [len(attempt.archives) for attempt, _ in attempts("outage", 2, archives=12, tokens=100)] == [1, 10]


def test_a_rejection_gets_fewer_archives_then_shorter_excerpts_then_the_built_in_summariser():
    failure, seen = Failure(take=16), []
    while not seen or not seen[-1][2]:
        attempt = next_attempt(tuple(Unsettled(n, ArchiveMeta(n, n), failure) for n in range(1, 5)), 1000)
        failure = after_failure(attempt, SummaryFailed("rejected", "too long"), now=0, chance=0)
        seen.append((len(attempt.archives), attempt.shrink, attempt.degraded))
    assert seen == [(4, 0, False), (2, 0, False), *((1, n, False) for n in range(4)), (1, 0, True)]


def test_bad_answers_end_with_the_built_in_summariser():
    assert [attempt.degraded for attempt, _ in attempts("bad_answer", 6)] == [False] * 5 + [True]


def test_rolling_forward_stops_at_a_hidden_archive():
    metas = [ArchiveMeta(1, 1), ArchiveMeta(2, 2, working_memory=False), ArchiveMeta(3, 3)]
    waiting = tuple(Unsettled(n, meta, Failure(take=16)) for n, meta in enumerate(metas, 1))
    assert len(next_attempt(waiting, 1000).archives) == 1


def test_a_clock_set_back_does_not_delay_a_retry():
    assert wait_seconds(Failure(next_retry_at=1030), now=1000) == 30
    assert wait_seconds(Failure(next_retry_at=1_000_000), now=1000) == 0


def test_an_outage_of_several_archives_halves_them_and_then_shorter_messages_are_tried():
    seen = [(len(attempt.archives), attempt.shrink, attempt.trial_shrink) for attempt, _ in attempts("outage", 9)]
    assert seen == [(1, 0, 0), (3, 0, 0), (1, 0, 0), (1, 0, 0), (1, 0, 1), (1, 0, 2), (1, 0, 3), (1, 0, 1), (1, 0, 2)]


@pytest.mark.parametrize(
    ("asked", "least", "most"), [(0, 0.5, 1), (100, 100, 110), (86_400, 3600, 3660), (-5, 0.5, 1), (math.nan, 0.5, 1)]
)
def test_a_wait_has_jitter_and_keeps_retry_after_up_to_an_hour(asked, least, most):
    attempt = next_attempt((Unsettled(1, ArchiveMeta(1, 1)),), 1000)
    failures = [after_failure(attempt, SummaryFailed("outage", "why", asked), 0, chance, "m") for chance in (0, 1)]
    assert sorted(wait_seconds(failure, 0, "m") for failure in failures) == [least, most]


def test_another_model_does_not_wait_out_a_retry_after():
    assert wait_seconds(Failure(next_retry_at=3600, retry_after=3600, summariser="old"), 0, "new") == 0
