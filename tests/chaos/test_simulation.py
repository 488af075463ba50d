from itertools import count

import pytest

from turnkeep.chaos.client import OPTIONS, Client
from turnkeep.chaos.exhaustive import run_crashes, run_errors
from turnkeep.chaos.flatness import run_flatness
from turnkeep.chaos.model import MODEL_FAULTS
from turnkeep.chaos.report import Report
from turnkeep.chaos.scenarios import NAME, SCENARIOS
from turnkeep.chaos.seeded import run_seed
from turnkeep.chaos.world import World


def passed(report):
    assert not report.failures, report.failures[0]
    return report


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_crash_at_every_disk_operation_and_again_in_recovery_breaks_no_promise(scenario):
    run_crashes(scenario, report := Report())
    assert passed(report).faults["kill"] > 10 and report.faults["power_loss"]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_an_error_at_every_disk_operation_breaks_no_promise(scenario):
    run_errors(scenario, report := Report())
    assert passed(report).faults["io_error"] > 3 and report.faults["actor_death"] > 3


def test_a_long_history_costs_no_more_disk_operations_than_a_short_one():
    run_flatness(report := Report())
    assert passed(report).acknowledged


def test_seeds_meet_every_fault_and_operation_and_break_no_promise():
    report = Report()
    for seed in range(120):
        run_seed(seed, report)
    disk = {"kill", "power_loss", "io_error", "write_error", "sync_error", "disk_full", "bit_flip", "actor_death"}
    model = {f"model_{fault}" for fault in (*MODEL_FAULTS, "never_answers")}
    lost = {"cut_log", "zeroed_tail", "deleted_history"}
    assert set(passed(report).faults) == disk | model | lost | {"clock_jump", "repeated_file_event"}
    assert set(report.operations) >= {"append", "commit", "reset", "rewind", "fork", "delete", "context", "history"}
    assert set(report.operations) >= {"sync", "switch", "branches", "redact", "recall"}


def test_a_seed_replays_exactly():
    assert run_seed(7, Report()) == run_seed(7, Report()) != run_seed(8, Report())


def commits_cut_short(fault, strikes):
    """For each disk operation that `strikes` picks: the session before the commit, after it, and the client."""
    for position in count():
        world, calls = World(position, Report()), count()
        client, process = Client(world), world.start("A", OPTIONS)
        commit = SCENARIOS["chunked_commit"](client, process)
        before = client.read_history(process, NAME).messages
        world.disk_fault = lambda _, call, c=calls, p=position: fault if strikes(call) and next(c) == p else None
        commit(client, process)
        world.run(0)
        if not world.report.faults:
            assert position > 20
            return
        process.kill()
        world.heal()
        yield before, client


@pytest.mark.parametrize("fault", ["kill", "power_loss"])
def test_after_dying_between_any_two_writes_of_either_phase_all_archives_complete_in_order_unasked(fault):
    most = 0
    for before, client in commits_cut_short(fault, lambda call: call.changes):
        published = []
        client.world.on_disk_call = lambda call, to=published: call.path.endswith("/.done") and to.append(call)
        client.settle()
        order = [call.path for call in published if call.verb == "rename"]
        session = client.session(client.world.start("A", OPTIONS), NAME)
        assert order == sorted(set(order)) and {archive.state for archive in session.archives()} <= {"completed"}
        assert client.read_history(client.world.processes["A"], NAME).messages == before
        most = max(most, len(order))
    assert most > 1


def test_a_disk_that_fills_at_each_write_of_a_commit_leaves_every_message_and_whole_archives():
    """Each chunk has its own commit point, so a commit of several may stop between two of them."""
    outcomes = set()
    for before, client in commits_cut_short("disk_full", lambda call: call.needs_space):
        process = client.world.start("A", OPTIONS)
        assert client.read_history(process, NAME).messages == before and client.read_context(process, NAME)
        outcomes.add(tuple(archive.last_seq for archive in client.session(process, NAME).archives()))
        client.settle()
    new = max(outcomes)
    assert len(new) > 1 and outcomes == {new[:size] for size in range(len(new) + 1)}
