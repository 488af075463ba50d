import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from zlib import crc32

import pytest

from support.chat import call, reply, result, turns, user
from support.daemon import eventually
from turnkeep import Runtime, index_upkeep
from turnkeep.core.keys import UserKey
from turnkeep.core.search import passages, ranking
from turnkeep.core.store.files import index as index_file

SECRET = "zq7xkw9vjp"


@pytest.fixture
def runtime(data):
    """With no sweep of its own, which could read ahead beside the one that a test is watching."""
    with Runtime(data, adopt=False) as runtime:
        yield runtime


@pytest.fixture
def index(data):
    return data / "users" / "default" / "default" / "index.sqlite"


@pytest.fixture
def indexed(monkeypatch):
    """The seq of every message that is made into passages."""
    seen, of_messages = [], passages.of_messages

    def spy(messages, *rest):
        seen.extend(message.seq for message in messages)
        return of_messages(messages, *rest)

    monkeypatch.setattr(passages, "of_messages", spy)
    return seen


def holds(index, word=SECRET):
    """FTS5 leaves out the start that a word shares with the one before it."""
    return any(word[3:].encode() in path.read_bytes() for path in index.parent.glob("index.sqlite*"))


def found(searchable, query):
    return sorted(hit.snippet for hit in searchable.search(query, 1000))


def elsewhere(data, code, adopt=True):
    opening = f"import os, sys, turnkeep\nruntime = turnkeep.Runtime(sys.argv[1], adopt={adopt})"
    script = f"{opening}\ns = runtime.session('s')\n{code}"
    return subprocess.run([sys.executable, "-c", script, data], check=True, capture_output=True, text=True).stdout


def test_appends_make_no_index_and_a_search_makes_a_private_one(runtime, index):
    session = runtime.session("s")
    session.append(turns(3))
    session.commit().wait()
    for listener in runtime.engine.supervisor.on_sweep:
        listener()
    assert not index.exists()
    assert runtime.search("reply")
    assert [path.stat().st_mode & 0o777 for path in index.parent.glob("index*")] == [0o600]


def test_each_message_is_findable_at_once_and_indexed_once(runtime, indexed):
    session = runtime.session("s", token_budget=400)
    for n in range(60):
        session.append(user(f"This is about walrus{n} and little else."))
        assert len(session.search(f"walrus{n}")) == 1
    assert session.info().commit_count > 1
    assert indexed == list(range(1, 61))


def test_a_sweep_reads_ahead_but_leaves_a_huge_output_to_the_search(runtime, indexed):
    session = runtime.session("s")
    session.append(user())
    assert session.search("question")
    session.append([*turns(150), call("c"), result("c", "row " * 100_000 + "walrus")])
    assert len(list(runtime.engine.upkeep.slices(UserKey("default", "default")))) > 3
    assert indexed == list(range(1, 303))
    assert len(session.search("walrus")) == 1
    assert indexed == list(range(1, 304))


def test_quiet_sessions_are_not_opened_yet_their_next_message_is_seen(data, monkeypatch):
    monkeypatch.setattr(index_file, "QUIET_SECONDS", 0)
    with Runtime(data, summarise=False) as writer:
        for n in range(40):
            for _ in range(3):  # so that the log has spare room, and an append leaves its size alone
                writer.session(f"s{n}").append(user("walrus"))
        assert len(found(writer, "walrus")) == 120
        with Runtime(data, summarise=False) as reader:
            assert len(found(reader, "walrus")) == 120
            assert reader.engine.supervisor.resident() == []
            writer.session("s7").append(user("puffin"))
            assert found(reader, "puffin") == ["puffin"]
            assert [key.id for key in reader.engine.supervisor.resident()] == ["s7"]


def test_a_clock_too_coarse_to_tell_two_appends_apart_hides_nothing(data, index):
    log, tick = index.parent / "sessions" / "s" / "messages.jsonl", int(time.time())
    with Runtime(data) as writer, Runtime(data) as reader:
        for n in range(1, 8):
            writer.session("s").append(user("walrus"))
            os.utime(log, (tick, tick))
            assert len(found(reader, "walrus")) == n


def test_processes_share_one_index(data, runtime):
    runtime.session("s").append(user("walrus first"))
    assert runtime.search("walrus")
    work = """
for n in range(30):
    word = f"w{os.getpid()}x{n}"
    s.append({"role": "user", "content": f"walrus {word}"})
    assert len(runtime.search(word)) == 1
"""
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(elsewhere, [data] * 2, [work] * 2))
    assert len(found(runtime, "walrus")) == 61


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_amid_searches_can_search(runtime):
    runtime.session("s").append(turns(200))
    stop = threading.Event()

    def keep_searching():
        while not stop.is_set():
            assert runtime.search("reply")

    with ThreadPoolExecutor(1) as pool:
        searching = pool.submit(keep_searching)
        try:
            for n in range(5):
                if not (child := os.fork()):
                    signal.alarm(30)
                    try:
                        runtime.session(f"child{n}").append(user(f"puffin{n}"))
                        os._exit(len(runtime.search(f"puffin{n}")) - 1)
                    finally:
                        os._exit(2)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
        searching.result()


def flip_bytes(path):
    chance, content = random.Random(1), bytearray(path.read_bytes())
    for at in chance.sample(range(8192, len(content)), 20):
        content[at] ^= 1
    path.write_bytes(content)


def garble_unseen(path):
    before = path.stat()
    path.write_bytes(path.read_bytes()[:4096].ljust(before.st_size, b"\xff"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "harm",
    [
        os.unlink,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(b"not a database" * 1000),
        lambda path: os.truncate(path, path.stat().st_size // 2),
        lambda path: path.write_bytes(path.read_bytes().replace(b"Reply", b"Wrong")),
        flip_bytes,
        garble_unseen,
    ],
)
def test_a_deleted_or_damaged_index_is_rebuilt(runtime, index, harm):
    session = runtime.session("s")
    session.append(turns(300))
    session.commit(keep_recent_count=100)
    before = session.search("reply 17", 500)
    assert len(before) == 300
    harm(index)
    assert session.search("reply 17", 500) == before


def test_an_index_that_is_overwritten_during_a_search_is_not_believed(runtime, index, monkeypatch):
    session, rank = runtime.session("s"), ranking.rank
    session.append(turns(300))
    before = session.search("reply 17", 500)

    def overwrite_first(*arguments):
        monkeypatch.undo()
        index.write_bytes(index.read_bytes().replace(b"Reply", b"Wrong"))
        return rank(*arguments)

    monkeypatch.setattr(ranking, "rank", overwrite_first)
    assert session.search("reply 17", 500) == before
    assert session.search("reply 17", 500) == before


def with_a_secret(runtime):
    session = runtime.session("s")
    ids = session.append(turns(200)).message_ids
    session.append([user(f"Keep {SECRET} safe"), call("c"), result("c", f"{'row ' * 9000}{SECRET}"), reply()])
    session.commit(keep_recent_count=1).wait()
    assert len(session.search(SECRET)) == 2
    return session, ids[-1]


def test_a_rewind_takes_its_text_out_of_the_file_and_keeps_the_rest(runtime, index, indexed):
    session, last = with_a_secret(runtime)
    assert holds(index)
    indexed.clear()
    session.rewind(last)
    assert not holds(index)
    session.append(user("puffin"))
    assert (found(session, SECRET), found(session, "puffin"), len(found(session, "reply"))) == ([], ["puffin"], 200)
    assert indexed == [401]


def test_a_delete_takes_its_text_out_of_the_file(runtime, index):
    session, _ = with_a_secret(runtime)
    runtime.session("other").append(user("puffin"))
    assert runtime.search("puffin")
    assert has_checksum(index)
    session.delete()
    assert not has_checksum(index)
    assert [path.stat().st_mode & 0o777 for path in index.parent.glob("index*")] == [0o600]
    assert not holds(index)
    runtime.session("s").append(user("puffin again"))
    assert found(runtime, f"puffin {SECRET}") == ["puffin", "puffin again"]


def has_checksum(index, word=SECRET):
    return str(crc32(word.encode()))[3:].encode() in index.read_bytes()


def with_a_large_index(runtime):
    """The secret is in the session "s"."""
    runtime.session("large").append(turns(600))
    runtime.session("s").append(user(SECRET))
    runtime.session("t").append(user("walrus"))
    assert found(runtime, f"{SECRET} walrus") == ["walrus", SECRET]


def test_deletions_write_no_large_index_again_until_the_runtime_closes(data, index):
    with Runtime(data, adopt=False) as runtime:
        with_a_large_index(runtime)
        with index.open("rb") as before:
            runtime.session("s").delete()
            runtime.session("t").delete()
            assert os.path.samestat(os.fstat(before.fileno()), index.stat())
        assert (holds(index), has_checksum(index)) == (False, True)
        runtime.session("u").append(user("puffin"))
        assert found(runtime, f"{SECRET} walrus puffin") == ["puffin"]
    assert not has_checksum(index)


def test_the_checksums_of_a_deleted_session_go_in_the_background(runtime, index, monkeypatch):
    monkeypatch.setattr(index_upkeep, "PURGE_AFTER_SECONDS", 0)
    with_a_large_index(runtime)
    assert has_checksum(index)
    runtime.session("s").delete()
    eventually(lambda: not has_checksum(index))
    assert found(runtime, f"{SECRET} walrus") == ["walrus"]


def test_a_sweep_removes_the_checksums_that_a_process_died_too_soon_to_remove(data, index):
    with Runtime(data, adopt=False) as runtime:
        with_a_large_index(runtime)
    elsewhere(data, "s.delete()\nos._exit(0)", adopt=False)  # or its own sweep might come in time
    assert has_checksum(index)
    with Runtime(data):
        eventually(lambda: not has_checksum(index))


@pytest.mark.parametrize("finisher", ["search", "sweep"])
@pytest.mark.parametrize("removal", ["s.delete()", "s.rewind({last!r})"])
def test_a_removal_that_a_crash_cut_short_is_finished(data, index, removal, finisher):
    with Runtime(data) as runtime:
        _, last = with_a_secret(runtime)
    crash = "runtime.engine.supervisor.on_removed.insert(0, lambda *_: os._exit(0))"
    elsewhere(data, f"{crash}\n{removal.format(last=last)}\nos._exit(1)")
    assert holds(index)
    with Runtime(data, summarise=finisher == "sweep", sweep_seconds=0.05) as runtime:
        if finisher == "search":
            runtime.session("s").append(turns(300, start=1000))
            assert found(runtime, SECRET) == []
            assert found(runtime, "q1000")
        eventually(lambda: SECRET.encode() not in index.read_bytes())
    assert not holds(index)


@pytest.mark.parametrize("removal", ["rewind", "delete", "erase"])
def test_text_that_is_removed_while_it_is_being_indexed_never_arrives(data, runtime, index, monkeypatch, removal):
    first = runtime.session("s").append([user("walrus"), user(SECRET)]).message_ids[0]
    of_messages = passages.of_messages

    def remove_meanwhile(*arguments):
        monkeypatch.undo()
        with Runtime(data) as other:
            session = other.session("s")
            removals = {"rewind": lambda: session.rewind(first), "erase": lambda: other.erase_user("default")}
            removals.get(removal, session.delete)()
        return of_messages(*arguments)

    monkeypatch.setattr(passages, "of_messages", remove_meanwhile)
    assert found(runtime, f"walrus {SECRET}") == ["walrus"] * (removal == "rewind")
    assert not holds(index)
    assert index.parent.exists() == (removal != "erase")


def test_a_rewind_on_a_full_disk_still_clears_the_index(runtime, index):
    session = runtime.session("s")
    first = session.append([user("walrus"), user(SECRET)]).message_ids[0]
    assert session.search(SECRET)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        session.rewind(first)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not holds(index)
    assert found(session, "walrus") == ["walrus"]


def test_a_search_does_not_bring_back_an_erased_user(runtime, index):
    with_a_secret(runtime)
    runtime.erase_user("default")
    assert runtime.search(SECRET) == []
    assert not index.parent.exists()


def test_searching_for_many_users_leaves_no_index_open(runtime):
    for n in range(20):
        runtime.session("s", user=f"u{n}").append(user("walrus"))
    before = len(os.listdir("/dev/fd"))
    assert all(runtime.search("walrus", user=f"u{n}") for n in range(20))
    assert len(os.listdir("/dev/fd")) < before + 10


@pytest.mark.parametrize("seed", range(3))
def test_search_agrees_with_the_history_whatever_is_done(data, seed):
    chance = random.Random(seed)
    with Runtime(data) as one, Runtime(data) as unhooked:
        unhooked.engine.supervisor.on_removed.clear()
        for step in range(80):
            session = chance.choice([one, unhooked]).session(chance.choice("ab"))
            ids = session.append([user(f"walrus {step} {n}") for n in range(chance.randint(1, 3))]).message_ids
            match chance.randrange(8):
                case 0:
                    session.commit(keep_recent_count=1)
                case 1:
                    session.rewind(chance.choice([None, *session.page().message_ids, *ids]))
                case 2 if step % 3 == 0:
                    session.delete()
                case 3 | 4:
                    said = [m["content"] for entry in one.sessions() for m in one.session(entry.session_id).history()]
                    assert found(one, "walrus") == sorted(said)


@pytest.mark.parametrize("seed", [2, 3])
def test_removed_words_leave_the_file_however_its_segments_lie(runtime, index, seed):
    chance, said = random.Random(seed), {"a": [], "b": [], "c": []}
    for _ in range(150):
        id = chance.choice("abc")
        session, words = runtime.session(id), said[id]
        new = [f"zq7{chance.getrandbits(64):x}0" for _ in range(chance.choice([1, 1, 1, 3, 200]))]
        session.append([user(word) for word in new], ids=[f"m{len(words) + n}" for n in range(len(new))])
        words += new
        assert runtime.search(new[0])
        if chance.random() < 0.4:
            kept = chance.randrange(len(words))
            session.rewind(f"m{kept - 1}") if kept else session.delete()
            content = index.read_bytes()
            assert not [word for word in words[kept:][-20:] if word[7:].encode() in content]
            del words[kept:]
