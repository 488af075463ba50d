import json
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support.daemon import eventually
from support.stores import cli, files_of, fill
from support.summaries import user
from turnkeep import Runtime
from turnkeep.maintenance import doctor

SESSION = "users/default/default/sessions/s"
INDEX = "users/default/default/index.sqlite"
LOG = f"{SESSION}/messages.jsonl"
OLD, HIDDEN, NEWEST = (f"{SESSION}/history/archive_00{number}" for number in (1, 3, 4))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    data = tmp_path_factory.mktemp("sound") / "data"
    with Runtime(data) as runtime:
        session = runtime.session("s", auto_commit_policy={"idle_timeout_seconds": 3600})
        session.append({"role": "system", "content": "Be brief."})
        fill(session).commit(enable_working_memory=False)
        fill(session, turns=1).append(user("second live"))
        session.append(user("third live"))
        runtime.search("plain")
        history = list(session.history())
    for hint in data.glob("unsettled/*.work"):
        hint.unlink()
    return data, history


@pytest.fixture
def store(sound, data):
    return shutil.copytree(sound[0], data)


def examine(data, **options):
    with Runtime(data, summarise=False) as runtime:
        return doctor(runtime, **options)


def problems(report):
    return " | ".join(finding.what for finding in report.findings if finding.severity == "problem")


def remove(pattern):
    return lambda data: [shutil.rmtree(path) if path.is_dir() else path.unlink() for path in data.glob(pattern)]


def change(pattern, edit):
    def damage(data):
        path = min(data.glob(pattern))
        path.write_bytes(edit(path.read_bytes()))

    return damage


def plant(name, content=b"left behind"):
    def damage(data):
        (data / name).parent.mkdir(0o700, exist_ok=True)
        (data / name).touch(0o600)
        (data / name).write_bytes(content)

    return damage


def garble(word):
    return lambda content: content.replace(word, word.swapcase(), 1)


def unindex(data):
    with closing(sqlite3.connect(data / INDEX)) as db, db:
        db.execute("UPDATE texts SET terms = 'other'")


def untrim(data):
    (data / LOG).write_bytes(
        (data / NEWEST / "messages.jsonl").read_bytes() + (data / LOG).read_bytes().partition(b"\n")[2]
    )


MENDABLE = [
    (remove(f"{NEWEST}/.overview.md"), "overview or its .done is missing"),
    (change(f"{NEWEST}/.done", garble(b"coverage")), "overview or its .done is missing"),
    (change(f"{OLD}/.overview.md", garble(b"plain")), "Contexts use a later one"),
    (remove(f"{SESSION}/history/*/.overview.md"), "Contexts use a later one|overview or its .done"),
    (remove(f"{OLD}/.done"), "no later one covers it"),
    (change(f"{HIDDEN}/.done", garble(b"coverage")), "no later one covers it"),
    (remove(f"{NEWEST}/.done"), "archives to summarise, but no hint"),
    (remove("unsettled/*.idle"), "idle commit coming, but no hint"),
    (change("unsettled/*.idle", garble(b"default")), "hint cannot be read"),
    (plant(f"{SESSION}/tool-results/tr_99_0123abcd/output.txt"), "No message names this stored result"),
    (plant(f"{SESSION}/history/.staging/messages.jsonl"), "half an archive"),
    (plant(f"{OLD}/.reasoning.jsonl"), "private reasoning"),
    (plant(f"{SESSION}/ids.bin"), "index of message ids is damaged"),
    (plant("trash/0123/messages.jsonl"), "deletion or a fork was cut short"),
    (plant("erasing.0123.4567.default/index.sqlite"), "Erasing a user was cut short"),
    (change(INDEX, lambda content: content[:5000]), "search index is damaged"),
    (unindex, "search index is damaged"),
    (lambda data: (data / LOG).chmod(0o644), "open to others"),
    (lambda data: (data / OLD).chmod(0o500), "closed to their owner"),
    (change(LOG, lambda content: content + b'{"seq":99,"id":"ha'), "unfinished write"),
    (change(LOG, lambda content: content.replace(b"\n", b"\n\0\0\0\n", 1)), "lines that cannot be read"),
    (change(LOG, lambda content: content.partition(b"\n")[2]), "Message 1, which is pinned"),
    (untrim, "cut short"),
    (change(f"{SESSION}/.meta.json", garble(b"session_id")), "policies are missing"),
]

LOSSES = [
    (change(f"{OLD}/messages.jsonl", garble(b"plain 0")), "Message 2 is missing"),
    (change(LOG, garble(b"second live")), "Message 16 is missing"),
    (remove(LOG), "live log is missing"),
    (remove(OLD), "Messages 1 to 5 are missing"),
    (remove(f"{OLD}/.meta.json"), ".meta.json is missing"),
    (change(f"{SESSION}/tool-results/*/output.txt", garble(b"plain")), "Only its preview is left"),
    (remove(f"{SESSION}/tool-results"), "Only its preview is left"),
    (lambda data: shutil.copytree(data / OLD, data / SESSION / "history/archive_009"), "archive_005 is missing"),
    (lambda data: shutil.copytree(data / OLD, data / HIDDEN, dirs_exist_ok=True), "the archive before it ends at 9"),
    (plant(f"{SESSION} Copy/messages.jsonl"), "which session it is"),
]


def test_a_sound_store_is_healthy_and_left_as_it_was(store):
    (store / SESSION / ".lock").unlink()
    before = files_of(store)
    report = examine(store, fix=True)
    assert (report.healthy, report.sessions, report.messages, report.archives) == (True, 1, 17, 4)
    assert files_of(store) == before


@pytest.mark.parametrize(("damage", "words"), MENDABLE + LOSSES, ids=[words for _, words in MENDABLE + LOSSES])
def test_damage_is_named_and_nothing_is_changed(store, damage, words):
    damage(store)
    before = files_of(store)
    report = examine(store)
    assert not report.healthy and any(one in problems(report) for one in words.split("|"))
    assert files_of(store) == before


@pytest.mark.parametrize(("damage", "words"), MENDABLE, ids=[words for _, words in MENDABLE])
def test_mending_leaves_a_healthy_store_with_every_message(sound, store, damage, words):
    damage(store)
    report = examine(store, fix=True)
    assert problems(report) == "" and any(finding.severity == "mended" for finding in report.findings)
    assert examine(store).healthy
    with Runtime(store) as runtime:
        session = runtime.session("s")
        session.wait()
        assert list(session.history()) == sound[1]
        assert "Be brief." in str(session.context().messages) and "plain 0" in session.archive("archive_001").overview
        assert runtime.search("plain")


def test_a_loss_is_never_called_mended_and_its_stored_output_is_kept(store):
    remove(f"{OLD}/messages.jsonl")(store)
    results = files_of(store / SESSION / "tool-results")
    assert "Messages 1 to 5 are missing" in problems(examine(store, fix=True))
    assert files_of(store / SESSION / "tool-results") == results


def test_a_lost_live_log_is_still_reported_once_the_session_has_gone_on(store):
    remove(LOG)(store)
    with Runtime(store, summarise=False) as runtime:
        runtime.session("s").append(user("later"))
    assert "live log is missing" in problems(examine(store, fix=True))


def test_a_store_in_use_raises_no_false_alarm(runtime, data):
    session, stop = fill(runtime.session("s")), threading.Event()

    def work():
        while not stop.is_set():
            fill(session, turns=1, wait=False).fork("copy").delete()
            session.rewind(session.page(limit=6).message_ids[-1])

    with ThreadPoolExecutor() as pool:
        working = pool.submit(work)
        found = [problems(examine(data)) for _ in range(25)]
        stop.set()
        working.result()
    assert set(found) == {""}


def test_a_failing_summariser_is_a_problem(data):
    def unreachable(request):
        raise ConnectionError

    with Runtime(data, summariser=unreachable) as runtime:
        session = fill(runtime.session("s"), turns=1, wait=False)
        eventually(lambda: session.info().last_error)
        assert "Summarising it has failed: the summariser raised ConnectionError" in problems(doctor(runtime))


def test_an_unknown_window_is_a_note(data):
    with Runtime(data, summarise=False, model="openai/home-made") as runtime:
        report = doctor(runtime)
    assert report.healthy and "8,192 tokens are assumed" in report.findings[0].what


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"model_key": "sk-1234"}, "no model is named"), ({"model": "gpt-4o", "model_url": "sk-1234@host"}, "http://")],
)
def test_settings_that_cannot_work_are_problems(data, settings, words):
    with Runtime(data, summarise=False, **settings) as runtime:
        report = doctor(runtime)
    assert words in problems(report) and "sk-1234" not in str(report)


def test_the_commands_exit_code_is_the_result(store):
    remove(f"{NEWEST}/.overview.md")(store)
    found = cli("doctor", "--data", store)
    assert found.returncode == 1 and "--fix` can mend 2" in found.stdout
    mended = cli("doctor", "--data", store, "--fix", "--json")
    assert mended.returncode == 0 and json.loads(mended.stdout)["healthy"]
