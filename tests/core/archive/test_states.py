"""Every pair of a state and an event, sent to a real ArchiveActor. What should follow is written out here."""

import itertools
import re
from contextlib import closing, nullcontext
from pathlib import Path
from typing import get_args

import pytest
from msgspec.structs import replace

from support.store_steps import (
    FAILURE,
    KEY,
    apply,
    archive_records,
    chunk,
    commit,
    everything,
    make,
    message,
    reasoned,
    summary,
    visit,
)
from turnkeep.actors.messages import ChangeArchives
from turnkeep.actors.services import Options
from turnkeep.core.archive import states
from turnkeep.core.archive.coverage import Failure
from turnkeep.core.archive.states import Failed, Redone, Removed, Retried, Started, Summarised, Tidied
from turnkeep.core.errors import Stale
from turnkeep.core.summary.builtin import BuiltinSummariser
from turnkeep.engine import Engine

WHOLE = [message(1), reasoned(2)]
OLD, NEW = summary("The old overview."), summary("The new overview.")
ALTERED = replace(OLD, overview="Not what the record vouches for.")
NEW_FAILURE = Failure("the model is down again", attempts=3)

STATES = ("absent", "pending", "failed", "invalid", "completed")
EVENTS = {
    "Sealed": chunk(1, WHOLE, has_reasoning=True),
    "Started": Started(1),
    "Summarised": Summarised(1, NEW),
    "Failed": Failed(1, NEW_FAILURE),
    "Retried": Retried(1),
    "Redone": Redone(1),
    "Tidied": Tidied(1),
    "Removed": Removed(1),
}

# The state that follows, then the summary and the failure that are stored, and whether the reasoning still is.
EXPECTED = {
    ("absent", "Sealed"): ("pending", None, None, True),
    ("absent", "Removed"): ("absent", None, None, False),
    ("pending", "Started"): ("pending", None, None, True),
    ("pending", "Summarised"): ("completed", NEW, None, False),
    ("pending", "Failed"): ("failed", None, NEW_FAILURE, True),
    ("pending", "Retried"): ("pending", None, None, True),
    ("pending", "Redone"): ("pending", None, None, True),
    ("pending", "Removed"): ("absent", None, None, False),
    ("failed", "Started"): ("failed", None, FAILURE, True),
    ("failed", "Summarised"): ("completed", NEW, None, False),
    ("failed", "Failed"): ("failed", None, NEW_FAILURE, True),
    ("failed", "Retried"): ("pending", None, None, True),
    ("failed", "Redone"): ("pending", None, None, True),
    ("failed", "Removed"): ("absent", None, None, False),
    ("invalid", "Started"): ("invalid", ALTERED, FAILURE, False),
    ("invalid", "Summarised"): ("completed", NEW, None, False),
    ("invalid", "Failed"): ("invalid", ALTERED, NEW_FAILURE, False),
    ("invalid", "Retried"): ("invalid", ALTERED, None, False),
    ("invalid", "Redone"): ("pending", None, None, False),
    ("invalid", "Removed"): ("absent", None, None, False),
    ("completed", "Summarised"): ("completed", NEW, None, False),
    ("completed", "Failed"): ("completed", OLD, None, False),
    ("completed", "Retried"): ("completed", OLD, None, False),
    ("completed", "Redone"): ("pending", None, None, False),
    ("completed", "Tidied"): ("completed", OLD, None, False),
    ("completed", "Removed"): ("absent", None, None, False),
}
REFUSED = [pair for pair in itertools.product(STATES, EVENTS) if pair not in EXPECTED]


@pytest.fixture
def engine(data):
    with closing(Engine(data, BuiltinSummariser(), Options(summarise=False))) as engine:
        yield engine


def state_of(store):
    with visit(store) as session:
        return states.states_in(session.state.coverage, {1})[1]


def arrange(store, state):
    """Puts archive 1 into the state, without the table."""
    make(store, WHOLE)
    if state != "absent":
        with visit(store) as session:
            commit(store, session, EVENTS["Sealed"])
    if state == "completed":
        apply(store, Summarised(1, OLD), "completed")
    if state == "invalid":
        apply(store, Summarised(1, ALTERED), "completed")
    if state in ("failed", "invalid"):
        apply(store, Failed(1, FAILURE), state)
    assert state_of(store) == state


def send(engine, *events):
    reader = engine.store.reader(KEY)
    meta = reader.meta()
    engine.supervisor.ask_archiver(KEY, ChangeArchives(meta.incarnation, reader.archive_count(meta), events))


def frame_for(session, event):
    """The one in which a SessionActor would send it."""
    state = session.state
    if event == "Sealed":
        return session.committing(state.version, [EVENTS[event]], state.meta)
    if event == "Removed" and state.coverage.count:
        return session.rewinding(state.version, 0, WHOLE, 2)
    return nullcontext()


@pytest.mark.parametrize(("start", "event"), EXPECTED)
def test_an_event_leads_to_its_state(engine, start, event):
    target, made, failure, has_reasoning = EXPECTED[start, event]
    arrange(engine.store, start)
    with visit(engine.store) as session, frame_for(session, event):
        send(engine, EVENTS[event])

    assert state_of(engine.store) == target
    # A store can write the same for two states, so the table's own answer is checked too.
    assert states.next_state(start, EVENTS[event]) == target
    found = archive_records(engine.store, 1)
    if target == "absent":
        assert (found, everything(engine.store)["live"]) == (None, WHOLE)
        return
    assert found == {
        "meta": EVENTS["Sealed"].meta,
        "messages": WHOLE if has_reasoning else [one.without_reasoning() for one in WHOLE],
        "failure": failure,
        "done": made and made.done,
        "overview": made.overview if target == "completed" else None,
        "memories": list(made.memories) if made else [],
    }


@pytest.mark.parametrize(("start", "event"), REFUSED)
def test_a_pair_with_no_row_is_refused_and_changes_nothing(engine, start, event):
    arrange(engine.store, start)
    before = everything(engine.store)
    with pytest.raises(Stale, match=f"archive_001 is {start}, so it cannot be {event.lower()}"):
        send(engine, EVENTS[event])
    assert everything(engine.store) == before


def test_each_event_of_a_message_meets_the_state_that_the_one_before_has_left(engine):
    arrange(engine.store, "pending")
    with pytest.raises(Stale, match="is pending, so it cannot be tidied"):
        send(engine, Summarised(1, NEW), Tidied(1), Redone(1), Tidied(1), Failed(1, FAILURE))
    assert state_of(engine.store) == "pending"


def test_no_state_or_event_is_left_out_of_these_tests():
    assert set(get_args(states.State)) == set(STATES)
    assert {kind.__name__ for kind in states.Event.__subclasses__()} == set(EVENTS)


def test_the_diagram_has_each_row_that_changes_the_state():
    text = (Path(__file__).parents[3] / "docs" / "architecture.md").read_text()
    [diagram] = re.findall(r"```mermaid\nstateDiagram.*?```", text, re.DOTALL)
    drawn = re.findall(r"(\S+) --> (\S+): (.+)", diagram)
    rows = [(start, end, event.__name__) for (start, event), end in states.TRANSITIONS.items() if end != start]
    damage = ("completed", "invalid")  # no event leads there, but the diagram may show it
    assert sorted(arrow for arrow in drawn if arrow[:2] != damage) == sorted(rows)
