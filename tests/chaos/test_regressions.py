"""Faults that the kit, or reading for it, found in the store. Each is told as the shortest story that shows it."""

import pytest

from turnkeep import Runtime
from turnkeep.chaos.checks import QUERY, REPLY
from turnkeep.chaos.client import OPTIONS, Client
from turnkeep.chaos.report import Report
from turnkeep.chaos.world import World
from turnkeep.core.clock import Clock
from turnkeep.core.store.files.disk import LocalDisk, Machine
from turnkeep.core.store.files.recovery import scan
from turnkeep.core.store.files.session_lock import SessionLock
from turnkeep.core.store.files.store import FileStore
from turnkeep.core.store.gaps import MISSING

HELLO = {"role": "user", "content": "Hello there"}


@pytest.fixture
def client():
    with World(0, Report()).watching() as world:
        world.landing_share = 0
        yield Client(world)


def start(client, name="A"):
    return client.world.start(name, OPTIONS)


def strike(client, *plan):
    """Each of `plan` is a fault, and the verb and the end of the path at which it comes."""
    plan = list(plan)

    def fault(process, call):
        if plan and call.verb == plan[0][1] and call.path.endswith(plan[0][2]):
            return plan.pop(0)[0]
        return None

    client.world.disk_fault = fault
    return plan


def held(client, name):
    client.settle()
    return client.read_history(start(client), name).message_ids


def test_a_store_whose_maker_was_killed_outlasts_a_power_loss(client):
    strike(client, ("kill", "sync_dir", "/simulated"))
    assert not start(client).alive
    client.append(start(client), "s1", [id := client.compose(QUERY)])
    client.world.lose_power()
    assert held(client, "s1") == [id]


def test_an_append_to_a_fork_whose_maker_was_killed_outlasts_a_power_loss(client):
    client.append(process := start(client), "s1", [first := client.compose(QUERY)])
    strike(client, (None, "rename", "/s2"), ("kill", "sync_dir", "/sessions"))
    assert not client.fork(process, "s1", "s2", None)
    client.append(start(client), "s2", [second := client.compose(REPLY)])
    client.world.lose_power()
    assert held(client, "s2") == [first, second]


def test_a_fork_keeps_its_hint_though_another_runtime_sweeps_meanwhile(client):
    world = client.world
    client.append(process := start(client), "s1", [client.compose(QUERY)])
    client.commit(process, "s1")

    def sweep_just_before_the_rename(call):
        if call.verb == "rename" and call.path.endswith("/s2"):
            process.started, world.model_fault = False, lambda: "429"
            start(client, "B")
            world.run(1)

    world.on_disk_call = sweep_just_before_the_rename
    assert client.fork(process, "s1", "s2", None)
    world.lose_power(lambda: True)
    client.settle()
    assert client.session(start(client), "s2").info().uncovered_archives == 0


def test_a_delete_that_is_tried_again_outlasts_a_power_loss(client):
    client.append(process := start(client), "s1", [client.compose(QUERY)])
    strike(client, ("kill", "sync_dir", "/trash"))
    assert not client.delete(process, "s1")
    assert client.delete(start(client), "s1")
    client.world.lose_power()
    assert held(client, "s1") == []


def test_emptying_the_trash_cannot_bring_back_half_a_session(client):
    client.append(process := start(client), "s1", [id := client.compose(QUERY)])
    strike(client, ("kill", "sync_dir", "/trash"), (None, "remove", "/.meta.json"), ("kill", "remove", ""))
    client.delete(process, "s1")
    start(client)
    client.world.run(0)
    only_the_newest = iter([True])
    client.world.lose_power(lambda: next(only_the_newest, False))
    assert held(client, "s1") in ([], [id])


@pytest.mark.parametrize("retried", [True, False])
def test_a_batch_whose_fsync_failed_unannounced_is_written_again(client, retried):
    client.append(process := start(client), "s1", [first := client.compose(QUERY)])
    strike(client, ("io_error", "sync", "messages.jsonl"), ("kill", "write", ".lock"))
    second = client.compose(REPLY, 600)
    assert not client.append(process, "s1", [second])
    last = second if retried else client.compose(QUERY)
    assert client.append(start(client), "s1", [last])
    client.world.lose_power()
    assert held(client, "s1") == list(dict.fromkeys([first, second, last]))


def test_a_hint_is_not_cleared_before_done_is_durable(client):
    client.append(process := start(client), "s1", [client.compose(QUERY)])
    client.commit(process, "s1")
    plan = strike(client, (None, "rename", ".done"), ("kill", "sync_dir", "archive_001"))
    client.world.run(0)
    start(client)
    client.world.run(1)
    assert not plan and not client.world.hints()
    client.world.platter.sync(client.world.platter.folder(f"{client.world.root}/unsettled"))
    client.world.lose_power()
    assert client.session(start(client), "s1").info().uncovered_archives == 0


def test_closing_does_not_hide_a_torn_tail_from_one_who_has_seen_it(data):
    with Runtime(data, summarise=False) as runtime:
        runtime.session("s").append(HELLO, ids=["first"])
    [log] = data.rglob("messages.jsonl")
    log.write_bytes(log.read_bytes()[:-1] + b'\t\t\t\t"the end of a torn line"\t\t\n')
    with Runtime(data, summarise=False) as slow:
        slow.session("s").info()
        for act in (lambda session: session.info(), lambda session: session.append(HELLO, ids=["second"])):
            with Runtime(data, summarise=False) as other:
                act(other.session("s"))
        slow.session("s").append(HELLO, ids=["third"])
        assert slow.session("s").page().message_ids == ["first", "second", "third"]


@pytest.mark.parametrize("spare_room", [b"\n", b"\t\t\t\n", b"\n" + b"\0" * 99])
@pytest.mark.parametrize("batched", [False, True])
def test_no_flipped_bit_costs_more_than_its_own_line_or_goes_unreported(data, spare_room, batched):
    with Runtime(data) as runtime:
        for batch in [[HELLO] * 2] if batched else [HELLO] * 2:
            runtime.session("s").append(batch)
    [log] = data.rglob("messages.jsonl")
    whole = log.read_bytes().rstrip() + spare_room
    for offset in range(len(whole)):
        for bit in range(8):
            found = scan(whole[:offset] + bytes([whole[offset] ^ 1 << bit]) + whole[offset + 1 :], may_be_torn=True)
            assert len(found.messages) == 2 or (len(found.messages) == 1 and found.damaged_places), (offset, bit)


def test_a_missing_log_is_a_gap_for_good(data):
    with Runtime(data) as runtime:
        runtime.session("s").append(HELLO)
    next(data.rglob("messages.jsonl")).unlink()
    for _ in range(2):
        with Runtime(data) as runtime:
            runtime.session("s").append(HELLO)
            assert [gap.cause for gap in runtime.session("s").info().gaps] == ["the live log is missing", MISSING]


def test_a_fork_can_be_deleted_from_a_full_disk(client):
    client.append(process := start(client), "s1", [client.compose(QUERY)])
    client.fork(process, "s1", "s2", None)
    client.world.full = True
    assert client.delete(process, "s2")


def test_a_user_whose_name_is_too_long_to_spell_is_listed(runtime):
    runtime.session("s", user="名" * 99).append(HELLO)
    assert list(runtime.engine.store.users()) == [("default", "名" * 99)]


def test_a_busy_holder_of_the_lock_makes_way_for_a_waiter(tmp_path):
    turns = []

    class WaitersClock(Clock):
        def sleep(self, seconds):
            """The holder lets go and takes it again before the waiter's next look."""
            assert len(turns) < 20
            busy.unlock()
            try:
                busy.acquire()
            except InterruptedError:
                turns.append("made way")
            else:
                turns.append("kept")

    class HoldersClock(Clock):
        def sleep(self, seconds):
            raise InterruptedError

    busy, waiter = (SessionLock(Machine(clock=clock), str(tmp_path)) for clock in (HoldersClock(), WaitersClock()))
    busy.acquire()
    waiter.acquire()
    assert turns[-1] == "made way" and not busy.try_acquire()


def test_a_commit_that_outlives_its_users_eraser_does_not_write_into_the_new_session(client):
    world, erased, acknowledged = client.world, client.compose(QUERY), []
    client.append(slow := start(client), "s1", [erased, client.compose(QUERY)])

    def erase_and_come_back(call):
        if call.verb == "remove" and call.path.endswith("messages.jsonl.tmp"):
            world.on_disk_call = lambda call: None
            strike(client, (None, "rename", ".default"), ("kill", "open", "/sessions"))
            assert not client.erase(start(client, "B"), "s1")
            if client.append(start(client, "B"), "s1", [id := client.compose(QUERY)]):
                acknowledged.append(id)

    world.on_disk_call = erase_and_come_back
    client.commit(slow, "s1", keep_recent_count=1)
    assert world.report.faults["kill"] and held(client, "s1") == acknowledged


def test_a_read_that_races_an_erasure_is_not_short(client):
    client.append(process := start(client), "s1", ids := [client.compose(QUERY), client.compose(QUERY)])
    client.commit(process, "s1", keep_recent_count=1)

    def erase(call):
        if call.path.endswith("archive_001/messages.jsonl"):
            client.world.on_disk_call = lambda call: None
            client.erase(start(client, "B"), "s1")

    client.world.on_disk_call = erase
    page = client.read_history(process, "s1")
    assert not client.world.platter.find(f"{client.world.root}/users/default/default")
    assert page is None or page.message_ids in ([], ids)


@pytest.mark.parametrize("word", [b"first", b"second"])
def test_a_torn_write_does_not_take_the_damaged_batch_before_it_along(data, word):
    with Runtime(data) as runtime:
        runtime.session("s").append([HELLO] * 2, ids=["first", "second"])
    [log] = data.rglob("messages.jsonl")
    found = scan(log.read_bytes().replace(word, word.title()) + b'{"seq":3,\t\t\t"torn"\t\t\n', may_be_torn=True)
    assert len(found.messages) == 1 and found.damaged_places and found.torn


def test_publishing_a_summary_again_does_not_change_a_context_within_its_epoch(client):
    client.append(process := start(client), "s1", [client.compose(kind) for kind in (QUERY, REPLY, REPLY)])
    client.commit(process, "s1", retention_mode="turn_budget", retained_message_token_budget=0)
    strike(client, *[(None, "rename", ".done"), ("io_error", "sync_dir", "archive_001")] * 99)
    client.world.run(0)
    client.world.heal()
    first = client.read_context(start(client, "B"), "s1")
    client.world.run(5)
    assert first.covered_through and client.read_context(start(client, "C"), "s1") == first


def test_an_idle_commit_that_would_only_drop_a_carried_anchor_is_not_due_for_ever(client):
    by_turns = {"retention_mode": "turn_budget", "keep_recent_turn_count": 1, "retained_message_token_budget": 0}
    client.policies["s1"] = by_turns | {"idle_timeout_seconds": 20}
    ids = [client.compose(kind) for kind in (QUERY, REPLY, REPLY)]
    client.append(process := start(client), "s1", ids)
    client.commit(process, "s1", **by_turns)
    client.rewind(process, "s1", ids[1])
    client.append(process, "s1", [client.compose(QUERY)])
    client.world.run(60)
    assert not client.world.hints()


def test_a_hint_outlasts_an_erasure_that_a_power_loss_could_still_undo(data):
    class Recording(LocalDisk):
        def sync_dir(self, path):
            super().sync_dir(path)
            hinted_when_synced[path] = store.has_hint("work")

    with Runtime(data, summarise=False) as runtime:
        (session := runtime.session("s")).append(HELLO)
        session.commit()
    (data / "users/default/default").rename(data / "erasing.unsynced")
    hinted_when_synced, store = {}, FileStore(data, Machine(Recording())).session(session.key)
    store.clear_hints_if_gone()
    assert hinted_when_synced.get(str(data / "users/default")) and not store.has_hint("work")
