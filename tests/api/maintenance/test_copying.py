import json
import signal
import subprocess
import sys
import tarfile
import threading
import tracemalloc
from pathlib import Path

import pytest
from msgspec.structs import replace

from support.postgres import PASSWORD
from support.stores import cli, files_of, fill
from support.summaries import reply, user
from turnkeep import InvalidArgument, NotFound, Runtime
from turnkeep.core.store.files.store import FileStore
from turnkeep.maintenance import backup, copy, doctor

SECRET = "hunter2-Zq81"
THOUGHT = {"role": "assistant", "content": "Yes.", "reasoning_content": "Let me think."}


def stores(*pairs):
    """Runs a test from each kind of store to each. Without it, both are folders."""
    return pytest.mark.parametrize(("source", "destination"), [pair.split(" to ") for pair in pairs], indirect=True)


EVERY_WAY = stores("folder to folder", "folder to database", "database to folder", "database to database")
INTO_BOTH = stores("folder to folder", "folder to database")


def location(request, folder):
    if getattr(request, "param", "folder") == "database":
        return request.getfixturevalue("postgres_cluster").new_url()
    return folder


@pytest.fixture
def source(request, tmp_path):
    return location(request, tmp_path / "source")


@pytest.fixture
def destination(request, tmp_path):
    return location(request, tmp_path / "destination")


def remember(request):
    memory = {"type": "preference", "text": "Ada prefers aisle seats.", "sources": [1], "date": "2026-03-01"}
    return {"facts": ["Booking QX7L2P is confirmed."], "memories": [memory]}


def write_everything(data):
    with Runtime(data, summariser=remember) as runtime:
        session = runtime.session("s", user="ada", title="Trip", metadata={"team": "a"}, token_budget=9000)
        session.append({"role": "system", "content": "You book flights."}, pinned=True)
        session.append(user("Old plan."), pinned="plan")
        session.unpin("plan")
        session.append(user("New plan."), pinned="todo")
        session.append(user(f"My password is {SECRET}. NUL is \0, and half a pair is \ud83d."))
        session.append(reply("Noted."), usage={"prompt_tokens": 70, "completion_tokens": 3})
        fill(session).redact(SECRET)
        session.sync([*list(session.history())[:-1], *user("Another query.")])
        session.wait()
        session.fork("Z" * 900).wait()
        runtime.session("empty", user="é" * 300, account="acme", title="Nothing yet").info()
    with Runtime(data, summarise=False) as runtime:
        pending = runtime.session("pending", user="ada")
        pending.append([*user("Well?"), THOUGHT])
        pending.commit()


def everything_in(data):
    """As a host sees it."""
    seen = {}
    with Runtime(data, summarise=False) as runtime:
        assert doctor(runtime).healthy
        for key in runtime.engine.store.keys():  # noqa: SIM118
            session = runtime.session(key.id, user=key.user, account=key.account, create=False)
            archives = [session.archive(one.archive_id).wire() for one in session.archives()]
            outputs = [session.read_tool_result(one.tool_result_id) for one in session.tool_results()]
            info, context = session.info().wire(), session.context().messages
            seen[key] = (info, session.page(), session.branches(), archives, outputs, context)
    return seen


def said(data, id="s"):
    with Runtime(data, summarise=False) as runtime:
        return [message["content"] for message in runtime.session(id, create=False).history()]


def say(data, *texts, id="s"):
    with Runtime(data, summarise=False) as runtime:
        runtime.session(id).append([message for text in texts for message in user(text)])


@EVERY_WAY
def test_it_carries_everything(source, destination):
    write_everything(source)
    told = []
    report = copy(source, destination, lambda done, total: told.append((done, total)))
    assert (report.sessions, report.not_copied, told) == (4, [], [(1, 4), (2, 4), (3, 4), (4, 4)])
    assert everything_in(destination) == everything_in(source)
    with Runtime(destination, summarise=False) as runtime:
        assert runtime.search("aisle seats", user="ada")[0].kind == "memory"
        session = runtime.session("s", user="ada")
        assert session.info().usage.input_tokens == 70 and session.info().title == "Trip"
        session.switch(session.branches()[0].branch_id)
        assert list(session.history())[-1]["content"] == "plain live"
        session.append(user(f"My password is {SECRET}. NUL is \0, and half a pair is \ud83d."))
        assert SECRET not in str(list(session.history()))


@INTO_BOTH
def test_pending_work_is_done_unasked_and_is_no_difference(source, destination):
    write_everything(source)
    copy(source, destination)
    summarised = threading.Event()
    with Runtime(
        destination, on_summarised=lambda event: event.session_id == "pending" and summarised.set()
    ) as runtime:
        assert summarised.wait(30)
        session = runtime.session("s", user="ada")
        session.context()
        session.commit().wait()
    again = copy(source, destination)
    assert (again.sessions, again.already_there, again.not_copied) == (0, 4, [])


@INTO_BOTH
def test_a_store_of_the_first_release_is_copied_and_left_as_it_was(source, destination):
    with tarfile.open(Path(__file__).parents[2] / "fixtures/format-1/store.tar.gz") as archive:
        archive.extractall(source, filter="tar")
    before = files_of(source / "store")
    assert copy(source / "store", destination).not_copied == []
    assert files_of(source / "store") == before
    with Runtime(destination, summarise=False) as runtime:
        for expected in json.loads((Path(__file__).parents[2] / "fixtures/format-1/expected.json").read_text()):
            account, name, id = expected["key"]
            session = runtime.session(id, user=name, account=account, format=expected["format"], create=False)
            assert list(session.history()) == expected["history"]


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("the messages", lambda session: session.append(user("More."))),
        ("the settings", lambda session: session.configure(title="Other")),
    ],
)
@pytest.mark.parametrize("changed", ["source", "destination"])
@INTO_BOTH
def test_a_session_that_differs_is_named_and_stays(source, destination, part, change, changed):
    say(source, "One.")
    copy(source, destination)
    with Runtime({"source": source, "destination": destination}[changed], summarise=False) as runtime:
        change(runtime.session("s"))
    before = everything_in(destination)
    [missed] = copy(source, destination).not_copied
    assert missed.session_id == "s" and missed.reason.endswith(f"differs in {part}")
    assert everything_in(destination) == before


def test_the_command_merges_and_fails_if_two_sources_disagree(source, destination, tmp_path):
    say(source, "From the first.")
    say(tmp_path / "second", "From the second.")
    say(tmp_path / "second", "Only here.", id="t")
    done = cli("copy", source, tmp_path / "second", destination)
    assert done.returncode == 1 and "3 of 3 sessions" in done.stderr
    assert f"session 's' of user 'default' in account 'default', from {tmp_path}/second" in done.stdout
    assert (said(destination), said(destination, "t")) == (["From the first."], ["Only here."])
    done = cli("copy", source, destination, "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["already_there"] == 1


@INTO_BOTH
def test_it_finishes_after_any_number_of_kills(source, destination):
    with Runtime(source) as runtime:
        original = fill(runtime.session("0"), turns=3)
        for number in range(1, 30):
            original.fork(str(number)).wait()
    for sessions in (1, 4, 8):
        command = [sys.executable, "-m", "turnkeep", "copy", source, destination]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if line.startswith(f"{sessions} of"))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    report = copy(source, destination)
    assert report.sessions and report.already_there >= 8 and report.not_copied == []
    assert everything_in(destination) == everything_in(source)


def without_last_byte(outputs):
    return [replace(output, data=output.data[:-1]) for output in outputs]


def without_memories(archives):
    return [replace(archive, summary=archive.summary and replace(archive.summary, memories=())) for archive in archives]


@pytest.mark.parametrize(
    ("part", "spoil"),
    [
        ("the messages", lambda copy: replace(copy, live=copy.live[:-1])),
        ("what is live", lambda copy: replace(copy, live=copy.live[1:])),
        ("the branches", lambda copy: replace(copy, shelf=())),
        ("the redactions", lambda copy: replace(copy, meta=replace(copy.meta, redactions=()))),
        ("the settings", lambda copy: replace(copy, meta=replace(copy.meta, unpins=()))),
        ("the stored output", lambda copy: replace(copy, outputs=without_last_byte(copy.outputs))),
        ("the summary", lambda copy: replace(copy, archives=without_memories(copy.archives))),
    ],
)
def test_the_check_catches_a_store_that_drops_something(source, tmp_path, monkeypatch, part, spoil):
    write_everything(source)
    load = FileStore.load
    monkeypatch.setattr(FileStore, "load", lambda store, key, snapshot: load(store, key, spoil(snapshot)))
    for _ in range(2):  # a second run must not take it for done
        reasons = {missed.session_id: missed.reason for missed in copy(source, tmp_path / "copy").not_copied}
        assert f"differs in {part}" in reasons["s"]


@INTO_BOTH
def test_damage_is_copied_as_it_is_and_a_nameless_session_is_reported(source, destination):
    with Runtime(source) as runtime:
        fill(runtime.session("s"))
        runtime.session("Z" * 900).append(user("Whose is this?"))
    [nameless] = source.glob("users/*/*/sessions/*~*")
    (nameless / ".meta.json").unlink()
    [log] = source.glob("users/*/*/sessions/s/history/archive_001/messages.jsonl")
    log.write_bytes(log.read_bytes().replace(b"plain 0", b"plain ?"))
    next(source.rglob("output.txt")).unlink()
    report = copy(source, destination)
    assert report.sessions == 1 and [str(nameless) in missed.reason for missed in report.not_copied] == [True]
    assert said(destination) == said(source)


@stores("folder to database", "database to folder")
def test_memory_does_not_grow_with_the_archives(source, destination):
    with Runtime(source, summarise=False) as runtime:
        session = runtime.session("s", memory_policy={"working_memory": {"enabled": False}})
        for _ in range(100):
            session.append(user("word " * 20_000) + reply("Yes."))
            session.commit()
    tracemalloc.start()
    try:
        assert copy(source, destination).messages == 200
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3_000_000  # of 10 MB


def test_a_backup_of_a_database_is_a_folder_store(postgres_url, tmp_path):
    write_everything(postgres_url)
    with Runtime(postgres_url, summarise=False) as runtime:
        assert backup(runtime, tmp_path / "backup").sessions == 4
        with pytest.raises(InvalidArgument, match="turnkeep copy") as refused:
            backup(runtime, postgres_url)
    assert PASSWORD not in str(refused.value)
    assert everything_in(tmp_path / "backup") == everything_in(postgres_url)


def test_the_command_prints_no_password(postgres_cluster, source, tmp_path):
    first, second, missing = (postgres_cluster.new_url() for _ in range(3))
    say(first, "One.")
    say(second, "Two.")
    outcomes = {
        "Copied and checked 1 session": ("copy", first, source),
        "differs in the messages": ("copy", first, second),
        "no store in": ("copy", missing, source),
        "is a source": ("copy", first, first),
        "authentication failed": ("copy", source, postgres_cluster.url(password=PASSWORD + "!")),
        "name a new or empty folder": ("backup", second, "--data", first),
    }
    for expected, arguments in outcomes.items():
        done = cli(*arguments)
        assert expected in done.stdout + done.stderr and PASSWORD not in done.stdout + done.stderr


def test_it_refuses_a_missing_source_and_a_copy_into_itself(source, tmp_path):
    say(source, "One.")
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(NotFound, match="no store in"):
        copy([source, tmp_path / "mistyped"], tmp_path / "copy")
    for inside in (source, source / "users/copy", tmp_path / "link", ""):
        with pytest.raises(InvalidArgument):
            copy(source, inside)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "source"]


def sessions_in(data):
    with Runtime(data, summarise=False) as runtime:
        return sorted((key.user, key.id) for key in runtime.engine.store.keys())  # noqa: SIM118


@INTO_BOTH
def test_a_backup_brings_back_only_what_is_asked_for(source, destination):
    with Runtime(destination, summarise=False) as runtime:
        for name, id in (("ada", "kept"), ("ada", "lost"), ("ada", "deleted"), ("zelda", "lost")):
            runtime.session(id, user=name).append(user("Hello."))
        backup(runtime, source)
        runtime.erase_user("zelda")
        for id in ("lost", "deleted"):
            runtime.session(id, user="ada").delete()

    assert cli("copy", source, destination, "--user", "ada", "--session", "lost").returncode == 0
    assert sessions_in(destination) == [("ada", "kept"), ("ada", "lost")]
    assert copy(source, destination, user="ada").sessions == 1
    assert ("zelda", "lost") not in sessions_in(destination)
    assert cli("copy", source, destination).returncode == 0
    assert sessions_in(destination) == sessions_in(source)


@pytest.mark.parametrize(
    ("choice", "error"),
    [
        ({"user": "nobody"}, NotFound),
        ({"user": "default", "account": "other"}, NotFound),
        ({"user": "default", "session_id": ""}, NotFound),
        ({"user": ""}, InvalidArgument),
        ({"account": "default"}, InvalidArgument),
        ({"session_id": "s"}, InvalidArgument),
    ],
)
def test_a_wrong_choice_of_sessions_copies_nothing(source, destination, choice, error):
    say(source, "Hello.")
    with pytest.raises(error):
        copy(source, destination, **choice)
    assert not destination.exists()
