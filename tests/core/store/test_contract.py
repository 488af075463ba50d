"""What every SessionStore does. The `test_contract_*` files beside this one hold the other protocols.

The suite speaks only the interface. It never has two sessions begun at once, since a store may make the second wait,
and never counts on that either.
"""

import json

import pytest
from msgspec.structs import replace

from support.store_steps import (
    FAILURE,
    KEY,
    Interrupted,
    apply,
    begun,
    chunk,
    commit,
    everything,
    history,
    make,
    make_archived,
    message,
    messages,
    rewind,
    stored_history,
    summary,
    unbatched,
    visit,
    with_output,
)
from turnkeep.core.archive.states import Failed, Redone, Removed, Summarised
from turnkeep.core.errors import Damaged, NotFound, SessionNotFound, Stale
from turnkeep.core.policies import SessionConfig


def test_a_session_is_made_once_and_only_if_asked(session, other):
    with pytest.raises(SessionNotFound), begun(session):
        pass
    assert other.reader(KEY).meta() is None
    for budget, is_made in ((900, True), (5, False)):
        assert session.begin(SessionConfig(token_budget=budget)) is is_made
        session.end()
    with visit(other) as seen:
        state = seen.state
        assert (state.meta.session_id, state.config.token_budget) == (KEY.id, 900)
        assert (state.head, state.archived, state.coverage.count, state.live.messages) == (0, 0, 0, [])
        assert seen.reader().meta() == state.meta


def test_appends_are_in_the_state_and_on_the_store(session, other):
    with begun(session, SessionConfig()):
        state = session.state
        meta, changes, versions = state.meta, state.changes, {state.version}
        for batch in (messages(1, 1), messages(2, 4)):
            session.append(state.version, batch, ())
            versions.add(state.version)
        session.confirm()
        assert (state.head, unbatched(state.live.messages)) == (4, messages(1, 4))
        assert (len(versions), state.changes) == (3, changes)
    assert stored_history(other) == messages(1, 4)
    assert other.reader(KEY).meta() == meta


@pytest.mark.parametrize("text", ["a\0b", "\ud800 and \udfff", "\t\r\n\u2028 é 😀", "\\u0000 '\"%s"], ids=ascii)
def test_a_body_comes_back_exactly(store, other, text):
    body = {"role": "user", "z": {"bb": 1, "a": [1.0, 2**62, None], text: text}, "content": text, "a": True}
    named, output = with_output(2, text)
    make(store, [message(1, body=body), named], [output])
    assert json.dumps(stored_history(other)[0].body) == json.dumps(body)
    with visit(store) as session:
        commit(store, session, chunk(1, [message(1, body=body), named]))
    assert json.dumps(stored_history(other)[0].body) == json.dumps(body)
    assert other.reader(KEY).outputs.read(output.meta) == text


def test_outputs_are_listed_in_order_read_and_removed(store, other):
    (ninth, early), (tenth, late) = with_output(9, "Early."), with_output(10, "Late.")
    make(store, [*messages(1, 8), ninth, tenth], [early, late])
    with visit(other) as session:
        for outputs in (session.outputs, store.reader(KEY).outputs):
            assert outputs.ids() == [(9, early.id), (10, late.id)]
            assert outputs.meta(late.id) == late.meta
            assert (outputs.read(early.meta), outputs.as_stored(early.id)) == ("Early.", early)
        session.remove_outputs(session.state.version, [early.id])
    outputs = store.reader(KEY).outputs
    assert outputs.ids() == [(10, late.id)]
    for id in (early.id, "no such id"):
        with pytest.raises(NotFound):
            outputs.meta(id)


def test_an_output_that_fails_its_checksum_is_not_read_but_can_be_copied(store):
    named, output = with_output(1)
    altered = replace(output, data=b"Something else.")
    make(store, [named], [altered])
    outputs = store.reader(KEY).outputs
    with pytest.raises(Damaged):
        outputs.read(outputs.meta(output.id))
    assert outputs.as_stored(output.id) == altered


def test_a_message_is_found_live_or_archived_with_or_without_what_was_derived(store, other):
    make_archived(store)
    for _ in range(2):
        with visit(other) as session:
            assert unbatched(session.find(f"m{seq}") for seq in range(1, 7)) == messages(1, 6)
            assert session.find("m7") is None
            session.drop_derived()


def test_a_reported_gap_is_in_the_state_once(store):
    make(store)
    with visit(store) as session:
        session.report(("archive_001", "lost", 1, 2), ("archive_001", "lost", 1, 2))
        assert [(gap.cause, gap.first_seq, gap.last_seq) for gap in session.state.gaps] == [("lost", 1, 2)]


def test_reading_afresh_and_a_needless_repair_change_nothing(store, session):
    make_archived(store)
    before = everything(store)
    with begun(session):
        assert not session.state.needs_repair
        assert not session.has_unfinished_archive()
        for step in (session.repair, session.reload, session.look_at_archives):
            step()
            assert history(session) == messages(1, 6)
    session.forget()
    with begun(session):
        assert history(session) == messages(1, 6)
    assert everything(store) == before


def test_a_commit_leaves_live_only_the_rest_and_the_carried(store, other, session):
    pinned = message(1, pinned=True)
    make(store, [pinned, *messages(2, 5)])
    chunks = [chunk(1, [pinned, message(2)], carry=(1,)), chunk(2, messages(3, 4), [pinned], carry=(1,))]
    with begun(session):
        with session.committing(session.state.version, chunks, replace(session.state.meta, commit_count=1)):
            for event in chunks:
                apply(store, event, "pending")
        assert session.has_hint("work")
    with visit(other) as fresh:
        contents = fresh.contents(2)
    assert (contents.carried, contents.messages, contents.gaps) == ([pinned], messages(3, 4), [])
    for state in (session.state, fresh.state):
        assert unbatched(state.live.messages) == [pinned, message(5)]
        assert (state.archived, state.head, state.meta.commit_count) == (4, 5, 1)
        assert state.newest_archive == chunks[1].meta
        assert [archive.number for archive in state.coverage.unsettled] == [1, 2]


def test_a_rewind_takes_back_archives_messages_and_outputs(store, other, session):
    (third, kept), (fifth, dropped) = with_output(3), with_output(5)
    whole = [*messages(1, 2), third, message(4), fifth]
    make(store, whole, [kept, dropped])
    with begun(session):
        commit(store, session, chunk(1, whole[:2]), chunk(2, whole[2:4]))
        incarnation = session.state.meta.incarnation
        rewind(store, session, 1, whole[2:], 3)
        assert (session.state.head, session.state.archived, session.state.coverage.count) == (3, 2, 1)
        assert session.state.meta.incarnation != incarnation
        assert session.find("m4") is None
        session.append(session.state.version, [message(4, id="new")], ())
    assert stored_history(other) == [*whole[:3], message(4, id="new")]
    assert other.reader(KEY).outputs.ids() == [(3, kept.id)]


@pytest.mark.parametrize("anew", [False, True])
def test_revising_starts_a_new_incarnation_only_if_asked(store, session, anew):
    make_archived(store)
    apply(store, Summarised(1, summary()), "completed")
    with begun(session):
        incarnation = session.state.meta.incarnation
        with session.revising_archives(session.state.version, anew=anew):
            apply(store, Redone(1), "pending")
        assert session.state.coverage.base is None
        assert (session.state.meta.incarnation != incarnation) is anew
    assert store.reader(KEY).meta() == session.state.meta


# A write that was planned on something else


def enter(frame):
    with frame:
        pytest.fail("the body of a stale frame has run")


WRITES = {
    "append": lambda session, version: session.append(version, [with_output(8)[0]], [with_output(8)[1]]),
    "replace_live": lambda session, version: session.replace_live(version, [with_output(5)[0]], [with_output(5)[1]]),
    "save_meta": lambda session, version: session.save_meta(version, replace(session.state.meta, commit_count=9)),
    "note_read": lambda session, version: session.note_read(version, replace(session.state.meta, commit_count=9)),
    "remove_outputs": lambda session, version: session.remove_outputs(version, [with_output(7)[1].id]),
    "delete": lambda session, version: session.delete(version),
    "committing": lambda session, version: enter(
        session.committing(version, [chunk(3, messages(5, 6))], session.state.meta)
    ),
    "rewinding": lambda session, version: enter(session.rewinding(version, 0, messages(1, 6), 1)),
    "revising_archives": lambda session, version: enter(session.revising_archives(version, anew=True)),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("writer", ["itself", "another"])
def test_a_write_that_names_an_old_version_changes_nothing(store, other, session, write, writer):
    make_archived(store)
    named, output = with_output(7)
    with begun(session):
        session.clear_hint("work")
        old = session.state.version
    with begun(session) if writer == "itself" else visit(other) as writing:
        writing.append(writing.state.version, [named], [output])
    before = everything(other)
    with begun(session), pytest.raises(Stale):
        WRITES[write](session, old)
    assert everything(other) == before


# Catching up. Each change is made to the session of `make_archived`, and returns the history that it should leave.


def append_more(store, session):
    session.append(session.state.version, messages(7, 8), ())
    return messages(1, 8)


def commit_more(store, session):
    commit(store, session, chunk(3, messages(5, 5)))
    return messages(1, 6)


def replace_a_message(store, session):
    named, output = with_output(6)
    session.replace_live(session.state.version, [message(5), named], [output])
    assert session.outputs.as_stored(output.id) == output
    return [*messages(1, 5), named]


def change_settings(store, session):
    session.save_meta(session.state.version, replace(session.state.meta, config={"token_budget": 77}))
    assert session.state.config.token_budget == 77
    return messages(1, 6)


def rewind_into_an_archive(store, session):
    rewind(store, session, 1, messages(3, 6), 3)
    return messages(1, 3)


def rewind_and_regrow_to_the_same_size(store, session):
    rewind(store, session, 1, messages(3, 6), 2)
    new = [message(seq, id=f"n{seq}") for seq in range(3, 7)]
    session.append(session.state.version, new, ())
    commit(store, session, chunk(2, new[:2]))
    return [*messages(1, 2), *new]


@pytest.mark.parametrize(
    "change",
    [
        append_more,
        commit_more,
        replace_a_message,
        change_settings,
        rewind_into_an_archive,
        rewind_and_regrow_to_the_same_size,
    ],
)
def test_begin_catches_up_with_another_process(store, other, session, change):
    make_archived(store)
    with begun(session):
        assert history(session) == messages(1, 6)
        assert session.find("m3").seq == 3
        version, changes = session.state.version, session.state.changes
    with visit(other) as writer:
        expected = change(other, writer)
    with begun(session):
        state = session.state
        assert history(session) == expected
        assert unbatched(session.find(one.id) for one in expected) == expected
        for name in ("meta", "config", "coverage", "newest_archive", "archived", "head"):
            assert getattr(state, name) == getattr(writer.state, name)
        assert state.version != version
        assert (state.changes == changes) is (change is append_more)
        last = message(state.head + 1, id="last")
        session.append(state.version, [last], ())
    assert stored_history(other) == [*expected, last]


def test_begin_catches_up_with_phase_2(store, other, session):
    make_archived(store)
    with begun(session):
        changes = session.state.changes
    apply(other, Summarised(1, summary()), "completed")
    apply(other, Failed(2, FAILURE), "failed")
    with begun(session):
        coverage = session.state.coverage
        assert (coverage.base.number, coverage.base.overview) == (1, summary().overview)
        assert [(archive.number, archive.failure) for archive in coverage.unsettled] == [(2, FAILURE)]
        assert session.state.changes != changes


@pytest.mark.parametrize("is_made_again", [False, True])
def test_begin_catches_up_with_a_deletion(store, other, session, is_made_again):
    make_archived(store)
    with begun(session):
        old = session.state.version
    with visit(other) as deleting:
        deleting.delete(deleting.state.version)
    assert (store.reader(KEY).meta(), store.sessions(KEY.owner), store.hints()) == (None, [], [])
    if not is_made_again:
        with pytest.raises(SessionNotFound), begun(session):
            pass
        return
    make(other, [message(1, id="new")])
    with begun(session):
        assert history(session) == [message(1, id="new")]
        assert session.find("m1") is None
        with pytest.raises(Stale):
            session.append(old, [message(7)], ())


# Frames that are cut short


def assert_whole_and_writable(session, other):
    session.forget()
    assert stored_history(other) == messages(1, 6)
    with begun(session):
        session.repair()
        assert not session.state.needs_repair
        session.append(session.state.version, [message(7)], ())
    assert stored_history(other) == messages(1, 7)


@pytest.mark.parametrize("sealed", range(3))
def test_a_commit_whose_body_raises_loses_no_message(store, other, session, sealed):
    make(store, messages(1, 6))
    chunks = [chunk(1, messages(1, 2)), chunk(2, messages(3, 4))]
    with (
        begun(session),
        pytest.raises(Interrupted),
        session.committing(session.state.version, chunks, session.state.meta),
    ):
        for event in chunks[:sealed]:
            apply(store, event, "pending")
        raise Interrupted
    assert_whole_and_writable(session, other)
    with begun(session):
        assert session.has_hint("work") or not session.state.coverage.unsettled


@pytest.mark.parametrize("removed", range(3))
def test_a_rewind_whose_body_raises_loses_no_message(store, other, session, removed):
    make_archived(store)
    with begun(session), pytest.raises(Interrupted), session.rewinding(session.state.version, 0, messages(1, 6), 1):
        for number in (2, 1)[:removed]:
            apply(store, Removed(number), "absent")
        raise Interrupted
    assert_whole_and_writable(session, other)


def test_a_revision_whose_body_raises_loses_no_message(store, other, session):
    make_archived(store)
    with begun(session), pytest.raises(Interrupted), session.revising_archives(session.state.version, anew=True):
        apply(store, Redone(2), "pending")
        raise Interrupted
    assert_whole_and_writable(session, other)
