"""Two shards in this process, reached through their own routes."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count

import pytest

from support.daemon import eventually
from turnkeep import Runtime
from turnkeep.core.errors import Conflict, Damaged, InvalidArgument, NotServed, Unavailable
from turnkeep.core.store.files.disk import LocalDisk
from turnkeep.core.values import encode
from turnkeep.maintenance import backup, doctor
from turnkeep.server.endpoints import Call
from turnkeep.server.identity import Caller
from turnkeep.sharding import cluster, parcels, steps
from turnkeep.sharding.routes import ShardRoutes
from turnkeep.sharding.slots import SLOTS, map_lines, parse_slots, read_map, slot_of

SLOT = slot_of("default", "ada")
NEIGHBOUR = next(user for number in count() if slot_of("default", user := f"{'長' * 80}{number}") == SLOT)


class Local(cluster.Remote):
    def __init__(self, runtime, name):
        self.runtime, self.name, self.shard_routes = runtime, name, ShardRoutes(runtime.engine, name)
        self.before = {}

    def ask(self, step, **fields):
        self.before.get(step, lambda fields: None)(fields)
        (route,) = [route for route in self.shard_routes.routes if route.path == steps.PATH + step]
        call = Call(self.runtime.engine, Caller("default", "default", "root"), {})
        return json.loads(route.answer(call, b"", encode(fields)).body)["result"]

    def serving(self, user="ada"):
        return self.shard_routes.serving(Caller("default", user, "user"), "/", {})

    def serves(self):
        return SLOT in self.state().served

    def say(self, text, user="ada", **settings):
        session = self.runtime.session("s", user=user, **settings)
        session.append({"role": "user", "content": text})
        return session

    def said(self, user="ada"):
        return [message["content"] for message in self.runtime.session("s", user=user, create=False).history()]

    def holds(self, text):
        files = (path for path in self.runtime.settings.data.rglob("*") if path.is_file())
        return any(text.encode() in path.read_bytes() for path in files)


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(name, folder=tmp_path / "live", summarise=False, **settings):
            return Local(stack.enter_context(Runtime(folder / name, summarise=summarise, **settings)), name)

        yield start


@pytest.fixture
def a(start):
    shard = start("a")
    shard.ask("assign", slots=list(range(SLOTS)))
    return shard


def cut_short(source, target, shard, step):
    def fail(fields):
        raise Unavailable("the connection broke")

    shard.before[step] = fail
    with pytest.raises(Unavailable):
        cluster.move(SLOT, source, target)
    shard.before.clear()


def test_upkeep_never_passes_over_a_slot_in_transit(a, start, tmp_path):
    b = start("b")
    a.say("ada's words")
    cut_short(a, b, b, "expect")
    with pytest.raises(Conflict, match="being moved"):
        backup(a.runtime, tmp_path / "copy")
    assert "between shards" in str(doctor(a.runtime).findings)
    with pytest.raises(NotServed):
        a.runtime.erase_user("ada")
    cluster.move(SLOT, a, b)
    with pytest.raises(NotServed):
        a.runtime.erase_user("ada")
    assert backup(b.runtime, tmp_path / "copy").sessions == 1
    b.runtime.erase_user("ada")
    assert not b.holds("ada's words")


def test_a_slots_users_move_whole_and_the_others_stay(a, start, monkeypatch):
    monkeypatch.setattr(parcels, "PARCEL_BYTES", 1000)
    monkeypatch.setattr(parcels, "PARCEL_PIECES", 3)
    b, long = start("b"), "ada's words " * 500
    a.say(long).commit()
    a.say("a name too long for a path", NEIGHBOUR)
    a.say("staying", "bob")
    assert a.runtime.search("words", user="ada")
    listed = a.runtime.sessions(user="ada")

    assert cluster.move(SLOT, a, b)

    assert b.runtime.sessions(user="ada") == listed
    assert (b.said(), b.said(NEIGHBOUR), a.said("bob")) == ([long], ["a name too long for a path"], ["staying"])
    assert b.runtime.search("words", user="ada")
    assert not (a.holds("ada") or a.holds("長") or b.holds("staying"))
    with pytest.raises(NotServed) as refusal, a.serving():
        pass
    assert refusal.value.details["moved_to"] == "b"
    assert not cluster.move(SLOT, a, b)


def test_work_that_was_due_is_done_on_the_new_shard_unasked(a, start):
    done = []
    b = start("b", summarise=True, on_summarised=lambda event: done.append(event.user))
    a.say("summarise me").commit()
    a.say("commit me when idle", NEIGHBOUR, auto_commit_policy={"idle_timeout_seconds": 0.01})

    cluster.move(SLOT, a, b)

    eventually(lambda: sorted(done) == ["ada", NEIGHBOUR])
    assert not a.runtime.engine.store.hints()


def test_a_summary_in_flight_leaves_nothing_on_the_old_shard(start):
    called, answer = threading.Event(), threading.Event()

    def slow(request):
        called.set()
        answer.wait(60)
        return "late overview"

    a, b = start("a", summarise=True, summariser=slow), start("b")
    a.ask("assign", slots=[SLOT])
    a.say("ada's words").commit()
    assert called.wait(60)

    cluster.move(SLOT, a, b)
    answer.set()

    eventually(lambda: not any(getattr(actor, "has_work", False) for actor in a.runtime.engine.supervisor.actors()))
    assert not (a.holds("late overview") or a.holds("ada"))
    assert b.said() == ["ada's words"]


def test_a_request_in_progress_ends_first_and_new_ones_are_refused(a, start):
    b = start("b")
    with ThreadPoolExecutor(1) as pool, a.serving():
        moving = pool.submit(cluster.move, SLOT, a, b)
        eventually(lambda: not a.serves())
        for shard in (a, b):
            with pytest.raises(NotServed), shard.serving():
                pass
        a.say("at the last moment")
        assert not moving.done()

    assert moving.result()
    assert b.said() == ["at the last moment"]


def test_a_crash_of_both_at_any_point_is_mended_by_moving_again(a, start, tmp_path, monkeypatch):
    b, crashes = start("b"), []
    a.say("one").commit()
    a.say("two")
    a.say("three", NEIGHBOUR)

    def crashing(change):
        def first_crash(disk, *paths):
            crashes.append(shutil.copytree(tmp_path / "live", tmp_path / f"crash-{len(crashes)}"))
            return change(disk, *paths)

        return first_crash

    with monkeypatch.context() as patched:
        for name in ("rename", "make_dir"):
            patched.setattr(LocalDisk, name, crashing(getattr(LocalDisk, name)))
        cluster.move(SLOT, a, b)

    assert len(crashes) > 20
    for folder in crashes:
        a, b = start("a", folder), start("b", folder)
        assert not (a.serves() and b.serves())
        cluster.move(SLOT, a, b)
        assert (a.serves(), b.serves()) == (False, True)
        assert len(b.runtime.engine.store.hints()) == 2
        assert (b.said(), b.said(NEIGHBOUR)) == (["one", "two"], ["three"])
        assert not a.holds("three")


def test_a_cancelled_move_gives_the_slot_back_and_its_copy_is_never_served(a, start):
    b, c = start("b"), start("c")
    a.say("one")
    cut_short(a, b, a, "let-go")
    with pytest.raises(Conflict, match="between a and b"):
        cluster.move(SLOT, a, c)
    with pytest.raises(Conflict, match="run that move again"):
        cluster.owners_of([a, b, c])

    assert cluster.cancel(SLOT, a)
    a.say("two")
    cut_short(a, b, b, "expect")
    with pytest.raises(Conflict, match="from an earlier move"):
        cluster.move(SLOT, a, b)
    cluster.discard(SLOT, a, b)

    assert not b.holds('one"')
    assert cluster.move(SLOT, a, b)
    assert b.said() == ["one", "two"]


def test_a_move_past_its_point_of_no_return_cannot_be_cancelled(a, start):
    b = start("b")
    a.say("one")
    cut_short(a, b, b, "open")

    assert not cluster.cancel(SLOT, a)
    with pytest.raises(Conflict, match="too late to cancel"):
        cluster.discard(SLOT, a, b)

    assert cluster.move(SLOT, a, b)
    assert b.said() == ["one"]
    cluster.discard(SLOT, a, b)
    assert b.serves()


def test_a_slot_that_is_leaving_is_not_assigned_to_a_new_volume(a, start, tmp_path):
    a.say("one")
    cut_short(a, start("b"), a, "let-go")
    empty = start("b", tmp_path / "replaced")

    with pytest.raises(Conflict, match="between a and b"):
        cluster.assign(dict.fromkeys(range(SLOTS), "a") | {SLOT: "b"}, [a, empty])

    assert cluster.cancel(SLOT, a)
    assert a.serves() and not empty.serves()


@pytest.mark.parametrize("damage", [lambda pieces: pieces.pop(), lambda pieces: pieces[-1].update(data="AAAA")])
def test_the_source_keeps_a_slot_whose_copy_is_damaged(a, start, damage):
    b = start("b")
    a.say("one")
    b.before["unpack"] = lambda fields: damage(fields["pieces"])

    with pytest.raises(Damaged):
        cluster.move(SLOT, a, b)

    assert not b.serves()
    assert cluster.cancel(SLOT, a)
    assert a.said() == ["one"]


@pytest.mark.parametrize("name", ["..", ".", "", "a/b", "/tmp", "a\0"])
def test_a_parcel_stays_in_its_folder(start, name):
    b = start("b")
    b.ask("expect", slot=SLOT, id="move", source="a")
    with pytest.raises(InvalidArgument, match="path"):
        b.ask("unpack", slot=SLOT, id="move", pieces=[{"path": [name, "x"]}])


def test_a_users_stale_history_on_the_target_stops_a_move(a, start):
    b = start("b")
    a.say("real")
    b.say("stale")
    with pytest.raises(Conflict, match="users/default/ada"):
        cluster.move(SLOT, a, b)
    with pytest.raises(Conflict, match="users/default/ada"):
        b.ask("assign", slots=[SLOT + 1])
    assert a.serves()


def test_a_volume_has_one_name_and_one_daemon_and_stays_a_shard(a, start, tmp_path):
    with pytest.raises(Conflict, match="a shard has only one"):
        start("a")
    start("blank")
    with Runtime(shutil.copytree(tmp_path / "live/blank", tmp_path / "copy"), summarise=False) as runtime:
        unnamed = Local(runtime, None)
        with pytest.raises(NotServed), unnamed.serving():
            pass
    shutil.copytree(tmp_path / "live/a", tmp_path / "live/b")
    with pytest.raises(InvalidArgument, match="the store of a, and not of b"):
        start("b")


def test_slots_never_change():
    assert [slot_of("default", "default"), slot_of("acme", "李雷")] == [10, 729]


def test_a_map_is_read_as_editors_save_it_and_written_in_ranges(tmp_path):
    (tmp_path / "map").write_bytes(b"\xef\xbb\xbf# slots\r\n\r\n 8:4095\ta\r\n0:6 a \r\n7 b")
    assert map_lines(read_map(tmp_path / "map")) == ["0:6 a", "7 b", "8:4095 a"]
    assert parse_slots("7, 1:3,2-4") == [1, 2, 3, 4, 7]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("0:4094 a", "no shard is named for slots 4095"),
        ("0:4095 a\n7 b", "map:2: an earlier line has slots 7"),
        ("0:4096 a", "map:1: expected slots from 0 to 4095"),
        ("0-4095 a", "map:1: expected slots and a shard's name"),
        ("0:4095 A", "map:1: a shard's name"),
    ],
)
def test_a_wrong_map_is_refused(tmp_path, text, problem):
    (tmp_path / "map").write_text(text)
    with pytest.raises(InvalidArgument, match=problem):
        read_map(tmp_path / "map")
