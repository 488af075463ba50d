"""What every SessionStore does with branches."""

import pytest
from msgspec.structs import replace

from support.store_steps import (
    KEY,
    Interrupted,
    apply,
    begun,
    make,
    make_archived,
    message,
    messages,
    stored_history,
    visit,
    with_output,
)
from turnkeep.core.archive.states import Removed
from turnkeep.core.errors import Stale
from turnkeep.core.store.records import Branch
from turnkeep.core.store.snapshot import Branching, Snapshot

BRANCH = Branch("br_1", 3, ((1, 2), (500, 500)), 7.5)
SHELF = [message(4, serial=1), message(5, serial=2), message(6, serial=500)]
NEW, OUTPUT = with_output(4)


def branching(session, **fields):
    meta = replace(session.state.meta, incarnation=session.clock.nonce(), last_serial=500)
    return Branching(meta, **({"branches": [BRANCH], "shelve": SHELF} | fields))


def aside(store):
    with visit(store) as session:
        return session.branches(), sorted(session.shelved(range(1000)), key=lambda one: one.serial)


def test_the_end_is_replaced_and_kept_in_one_step(store, other, session):
    make_archived(store)
    with begun(session):
        pass
    with visit(other) as writer:
        change = branching(writer, messages=[NEW], outputs=[OUTPUT])
        with writer.rewinding(writer.state.version, 1, messages(3, 6), 3, change):
            apply(other, Removed(2), "absent")
        assert writer.state.head == 4
    with begun(session):
        assert (session.state.head, session.state.coverage.count, session.find("m6")) == (4, 1, None)
        assert (session.state.meta.incarnation, session.state.meta.last_serial) == (change.meta.incarnation, 500)
        assert session.outputs.as_stored(OUTPUT.id) == OUTPUT
        assert session.shelved([2, 9]) == [SHELF[1]]
    assert stored_history(store) == [*messages(1, 3), NEW]
    assert aside(store) == ([BRANCH], SHELF)


def test_messages_leave_the_shelf_and_outputs_go_with_their_messages(store):
    make(store, [*messages(1, 3), NEW], [OUTPUT])
    with visit(store) as session:
        for fields in ({}, {"branches": [], "shelve": [message(9, serial=2)], "unshelve": {1, 500}}):
            with session.rewinding(
                session.state.version, 0, session.state.live.messages, 3, branching(session, **fields)
            ):
                pass
        assert session.outputs.ids() == []
    assert aside(store) == ([], [message(9, serial=2)])


@pytest.mark.parametrize(("behind", "error"), [(0, Interrupted), (1, Stale)])
def test_one_that_fails_leaves_the_conversation_and_no_branch(store, behind, error):
    make(store, messages(1, 6))
    with visit(store) as session:
        change = branching(session, messages=[NEW], outputs=[OUTPUT])
        with pytest.raises(error), session.rewinding(session.state.version - behind, 0, messages(1, 6), 3, change):
            raise Interrupted
    assert stored_history(store) == messages(1, 6)
    assert aside(store) == ([], [])


def test_a_snapshot_brings_its_branches(store):
    make(store, key=KEY._replace(id="other"))
    meta = replace(store.reader(KEY._replace(id="other")).meta(), session_id=KEY.id)
    store.load(KEY, Snapshot(meta, messages(1, 3), branches=[BRANCH], shelf=SHELF))
    assert aside(store) == ([BRANCH], SHELF)
