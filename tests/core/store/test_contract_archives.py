"""What every ArchiveStore and ArchiveReader does."""

from contextlib import suppress

import pytest

from support.store_steps import (
    FAILURE,
    KEY,
    apply,
    archive_records,
    begun,
    chunk,
    commit,
    everything,
    make,
    make_archived,
    message,
    messages,
    reasoned,
    rewind,
    summary,
    visit,
)
from turnkeep.core.archive.states import Failed, Redone, Removed, Retried, Started, Summarised, Tidied
from turnkeep.core.errors import Stale
from turnkeep.core.store.interface import Busy


def test_a_reader_counts_archives_and_finds_the_one_that_holds_a_seq(store, other):
    make_archived(store)
    reader = other.archives(KEY).reader()
    archives = reader.archives
    assert [archives.count(0), archives.count(2), reader.archive_count(reader.meta())] == [2, 2, 2]
    assert [archives.holding(seq, 2) for seq in range(1, 5)] == [1, 1, 2, 2]
    assert archives.holding(5, 2) > 2
    assert archives.holding(3, 1) > 1
    assert (archives.meta(0).last_seq, archives.meta(2)) == (0, chunk(2, messages(3, 4)).meta)
    assert list(reader.set_aside()) == []


def test_a_reader_does_not_wait_for_a_session_that_has_begun(store, other, session):
    make_archived(store)
    with begun(session):
        assert archive_records(other, 1)["messages"] == messages(1, 2)
        apply(other, Failed(1, FAILURE), "failed")
        session.look_at_archives()
        assert session.state.coverage.unsettled[0].failure == FAILURE


def test_a_start_is_noted_for_its_incarnation_until_the_next_event(store, other):
    make_archived(store)
    incarnation = store.reader(KEY).meta().incarnation

    def started(number=1, incarnation=incarnation):
        return other.archives(KEY).reader().archives.was_started(number, incarnation)

    for event, state in [(Failed(1, FAILURE), "failed"), (Summarised(1, summary("Done.")), "completed")]:
        before = everything(store)
        apply(store, Started(1), "failed" if before["archives"][0]["failure"] else "pending")
        assert (started(), started(2), started(incarnation="another")) == (True, False, False)
        assert everything(store) == before
        apply(store, event, state)
        assert not started()


def test_each_state_has_its_own_records_and_no_others(store, other):
    make_archived(store)
    pending = archive_records(other, 1)
    assert [pending[name] for name in ("failure", "done", "overview", "memories")] == [None, None, None, []]
    failed = pending | {"failure": FAILURE}
    made = summary()
    completed = pending | {"done": made.done, "overview": made.overview, "memories": list(made.memories)}
    for event, state, expected in [
        (Failed(1, FAILURE), "failed", failed),
        (Retried(1), "pending", pending),
        (Failed(1, FAILURE), "failed", failed),
        (Summarised(1, made), "completed", completed),
        (Tidied(1), "completed", completed),
        (Redone(1), "pending", pending),
    ]:
        for _ in range(2):  # events are repeated after an error
            apply(store, event, state)
            assert archive_records(other, 1) == expected


def test_an_overview_is_given_only_for_the_record_that_vouches_for_it(store):
    make_archived(store)
    apply(store, Summarised(1, summary("One.")), "completed")
    assert store.reader(KEY).archives.overview(1, summary("Another.").done) is None


@pytest.mark.parametrize("own_summary", [summary(), None], ids=["its own", "a later one"])
def test_reasoning_is_given_if_asked_for_until_a_summary_covers_it(store, other, own_summary):
    whole = [message(1), reasoned(2)]
    bare = [one.without_reasoning() for one in whole]
    assert bare != whole
    make(store, whole)
    with visit(store) as session:
        commit(store, session, chunk(1, whole, has_reasoning=True))
    archives = other.reader(KEY).archives
    assert archives.contents(1, reasoning=True).messages == whole
    assert archives.contents(1, reasoning=False).messages == bare
    apply(store, Summarised(1, own_summary), "completed")
    assert other.reader(KEY).archives.contents(1, reasoning=True).messages == bare


def test_one_worker_at_a_time_has_a_sessions_claim(store, other):
    neighbour = KEY.owner.session("neighbour")
    make_archived(store)
    make_archived(store, neighbour)
    first, second, beside = store.archives(KEY), other.archives(KEY), other.archives(neighbour)
    assert first.claim() is True
    assert first.claim() is False
    second.release()  # it has nothing to give up
    with pytest.raises(Busy) as refusal:
        second.claim()
    assert refusal.value.seconds > 0
    assert beside.claim() is True
    with visit(other) as session:
        session.append(session.state.version, [message(7)], ())
    first.release()
    assert second.claim() is True
    second.release()
    assert first.claim() is True
    first.release()
    beside.release()


@pytest.mark.parametrize("frame", ["rewinding", "revising_archives"])
def test_steady_archives_never_show_half_of_a_frame_that_takes_them_back(store, other, session, frame):
    make_archived(store)
    apply(store, Summarised(2, summary()), "completed")

    def seen():
        return other.reader(KEY).meta(), archive_records(other, 2)

    before = seen()
    with begun(session):
        if frame == "rewinding":
            taking_back = session.rewinding(session.state.version, 1, messages(3, 6), 2)
            change = (Removed(2), "absent")
        else:
            taking_back = session.revising_archives(session.state.version, anew=True)
            change = (Redone(2), "pending")
        with taking_back:
            apply(store, *change)
            with suppress(Busy), other.archives(KEY).steady():
                assert seen() == before
    assert seen() != before
    with other.archives(KEY).steady():
        apply(other, Failed(1, FAILURE), "failed")
    assert archive_records(store, 1)["failure"] == FAILURE


@pytest.mark.parametrize("ending", ["rewind", "redo", "made again"])
def test_an_event_for_an_old_incarnation_changes_nothing(store, other, ending):
    make_archived(store)
    worker = store.archives(KEY)
    old = worker.reader().meta().incarnation
    with visit(other) as session:
        if ending == "rewind":
            rewind(other, session, 2, messages(5, 6), 5)
        elif ending == "redo":
            with session.revising_archives(session.state.version, anew=True):
                apply(other, Redone(2), "pending")
        else:
            session.delete(session.state.version)
    if ending == "made again":
        make_archived(other)
    before = everything(other)
    for event, state in [
        (chunk(3, messages(5, 5)), "pending"),
        (Summarised(1, summary()), "completed"),
        (Failed(1, FAILURE), "failed"),
        (Removed(2), "absent"),
    ]:
        with pytest.raises(Stale):
            worker.apply(old, event, state)
    assert everything(other) == before


def test_a_late_summary_does_not_bring_back_a_deleted_session(store, other):
    make_archived(store)
    old = store.reader(KEY).meta().incarnation
    with visit(other) as session:
        session.delete(session.state.version)
    with pytest.raises(Stale):
        store.archives(KEY).apply(old, Summarised(1, summary()), "completed")
    assert (other.reader(KEY).meta(), list(other.keys())) == (None, [])
