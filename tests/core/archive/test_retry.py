from turnkeep.core.archive.coverage import ArchiveMeta, Failure, Unsettled
from turnkeep.core.archive.retry import after_failure, next_attempt, wait_seconds
from turnkeep.core.summary.contract import SummaryFailed


def attempts(kind, count, archives=4):
    """Each attempt while every call fails the same way, and the wait that follows it."""
    failure, seen = None, []
    for _ in range(count):
        waiting = tuple(Unsettled(n, ArchiveMeta(n, n, tokens=100), failure) for n in range(1, archives + 1))
        attempt = next_attempt(waiting, input_tokens=1000)
        failure = after_failure(attempt, SummaryFailed(kind, "why"), now=0)
        seen.append((attempt, failure.next_retry_at))
    return seen


def test_an_outage_backs_off_from_one_second_and_never_degrades():
    seen = attempts("outage", 2000)
    assert [wait for _, wait in seen[:8]] == [1, 2, 4, 8, 16, 32, 60, 60]
    assert not any(attempt.degraded for attempt, _ in seen)


def test_failed_archives_roll_forward_as_far_as_they_fit():
    assert [len(attempt.archives) for attempt, _ in attempts("outage", 2, archives=12)] == [1, 10]


def test_a_rejection_gets_fewer_archives_then_shorter_excerpts_then_the_built_in_summariser():
    failure, seen = Failure(take=16), []
    while not seen or not seen[-1][2]:
        attempt = next_attempt(tuple(Unsettled(n, ArchiveMeta(n, n), failure) for n in range(1, 5)), 1000)
        failure = after_failure(attempt, SummaryFailed("rejected", "too long"), now=0)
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
