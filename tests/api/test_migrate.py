import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.corpus import PUBLIC_DATA
from support.openviking_data import SourceSession, jsonl, said, step, turn
from turnkeep import Runtime
from turnkeep.core.errors import DiskFull, InvalidArgument
from turnkeep.core.store.files.disk import LocalFile
from turnkeep.maintenance import doctor
from turnkeep.migrate import import_openviking

REAL = PUBLIC_DATA / "openviking/data"
LONG_OUTPUT = "".join(f"line {number} of the build, 日本語\n" for number in range(1500))


@pytest.fixture
def source(tmp_path):
    return tmp_path / "openviking"


@pytest.fixture
def old(source):
    return SourceSession(source)


@pytest.fixture
def quiet(data):
    with Runtime(data, summarise=False) as runtime:
        yield runtime


def opened(runtime, id="s", **owner):
    return runtime.session(id, format="native", create=False, **owner)


def ids(messages):
    return [message["id"] for message in messages]


def shown(runtime):
    context = opened(runtime).context()
    return context.latest_archive_overview, ids(context.messages)


def states(runtime, id="s"):
    return [archive.state for archive in opened(runtime, id).archives()]


def left(report):
    return {item.path.removeprefix("viking/default/user/default/sessions/"): item.reason for item in report.left_behind}


def contents(folder):
    return {path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.mark.skipif(not REAL.exists(), reason="needs a real OpenViking directory among the public data")
def test_a_real_directory_comes_over_whole(runtime):
    report = import_openviking(runtime, REAL)

    assert not report.left_behind
    for folder in REAL.glob("viking/*/user/*/sessions/*"):
        files = [*sorted(folder.glob("history/*/messages.jsonl")), folder / "messages.jsonl"]
        times = {m["id"]: m["created_at"] for path in files for m in map(json.loads, path.read_text().splitlines())}
        assert [(m["id"], m["created_at"]) for m in opened(runtime, folder.name).history()] == list(times.items())
        assert not opened(runtime, folder.name).wait().gaps
    assert doctor(runtime).healthy
    assert [m["parts"][0]["text"] for m in opened(runtime, "default-policy").context().messages] == ["after reset"]
    cut = opened(runtime, "long-turn").context()
    assert cut.latest_archive_overview.startswith("# Working Memory")
    assert [m["message_kind"] for m in cut.messages] == ["user_query", "checkpoint", *["assistant_step"] * 2]
    mended = opened(runtime, "three-states")
    assert all(f"FACT-{n}" in mended.context().latest_archive_overview for n in ("one", "two", "three"))
    [output] = REAL.rglob("output.txt")
    assert mended.read_tool_result(output.parent.name, limit=-1).content == output.read_text()


def test_ids_times_owners_and_policies_are_kept_and_the_source_is_not_touched(quiet, source):
    policy = {"message_count_threshold": 7, "idle_timeout_seconds": 0}
    old = SourceSession(source, "会話 1:a", "Ada", "acme", auto_commit_policy=policy, updated_at="2025-03-05T00:00:00Z")
    messages = [*turn("one"), said("late", "a\u2028b", peer_id="bob", turn_id="t2")]
    old.archive(messages[:2], "# Notes\nShe likes tea.")
    old.live(messages[2:])
    before, steps = contents(source), []

    report = import_openviking(quiet, source, lambda *step: steps.append(step))

    session = opened(quiet, "会話 1:a", user="Ada", account="acme")
    assert [{name: m[name] for name in sent} for m, sent in zip(session.history(), messages, strict=True)] == messages
    assert session.context().latest_archive_overview == "# Notes\nShe likes tea."
    assert session.info().created_at == "2025-03-04T05:00:00.000Z"
    assert session.info().auto_commit_policy.message_count_threshold == 7
    assert quiet.sessions(user="Ada", account="acme")[0].mod_time == "2025-03-05T00:00:00.000Z"
    assert report.lines() == ["Sessions imported: 1", "Messages: 3", "Archives: 1"]
    assert steps == [(1, 1)]
    assert contents(source) == before
    assert session.append(messages).added == 0


@pytest.mark.parametrize("meta", ["whole", "empty", "missing"])
def test_a_cut_turn_keeps_one_anchor(quiet, source, old, meta):
    old.archive([*turn("one"), said("job"), step("s1")], "first", checkpoint=("job", "did s1"))
    second = old.archive([said("job"), step("s2")], "second", checkpoint=("job", "did s1 and s2"))
    old.live([said("job"), step("s3")])
    if meta != "whole":
        (second / ".meta.json").write_text("") if meta == "empty" else (second / ".meta.json").unlink()

    listed = left(import_openviking(quiet, source))

    assert list(listed) == ([] if meta == "whole" else ["s/history/archive_002/.meta.json"])
    assert ids(opened(quiet).history()) == ["one-q", "one-a", "job", "s1", "s2", "s3"]
    assert shown(quiet) == ("second", ["job", "checkpoint_job", "s3"])
    checkpoint = opened(quiet).context().messages[1]["parts"][0]["abstract"]
    assert checkpoint == ("did s1 and s2" if meta == "whole" else "did s1")
    assert doctor(quiet).healthy
    opened(quiet).rewind("s1")
    assert shown(quiet) == ("first", ["job", "checkpoint_job"])


def test_a_checkpoint_whose_turn_is_lost_is_listed(quiet, source, old):
    archive = old.archive([said("job"), step("s1")], "first", checkpoint=("job", "did s1"))
    (archive / "messages.jsonl").write_text("")
    old.live([said("job"), step("s2")])

    assert "checkpoint" in left(import_openviking(quiet, source))["s/history/archive_001/.meta.json"]
    assert shown(quiet) == ("first", ["job", "s2"])


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_text(""), lambda path: path.write_text("{")])
def test_lost_policies_are_listed(quiet, source, old, lose):
    old.live(turn("one"))
    lose(old.folder / ".meta.json")

    assert "default policies" in left(import_openviking(quiet, source))["s/.meta.json"]
    assert shown(quiet)[1] == ["one-q", "one-a"]


def test_a_stored_result_answers_to_its_old_id(quiet, source, old):
    old.archive([said("q"), old.stored_step("big", LONG_OUTPUT)], "built")

    assert import_openviking(quiet, source).sessions[0].tool_results == 1

    session = opened(quiet)
    assert list(session.history())[1]["parts"][0]["tool_output"] == LONG_OUTPUT
    for id in ("tr_big_00", session.tool_results()[0].tool_result_id):
        assert session.read_tool_result(id, limit=-1).content == LONG_OUTPUT


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("line 0")])
def test_a_lost_output_keeps_its_preview_and_is_reported(quiet, source, old, damage):
    old.live([said("q"), old.stored_step("big", LONG_OUTPUT)])
    damage(old.folder / "tool-results/tr_big_00/output.txt")

    assert "only its preview" in left(import_openviking(quiet, source))["s/tool-results/tr_big_00"]

    assert list(opened(quiet).history())[1]["parts"][0]["tool_output"] == "a preview"
    assert [gap.where for gap in opened(quiet).info().gaps] == ["tool-results/tr_big_00"]


def test_a_reset_hides_all_before_it_even_a_failed_archive(quiet, source, old):
    old.archive(turn("one"), "first")
    old.archive(turn("two"), failed=True)
    old.reset()
    old.live(turn("three"))
    after = SourceSession(source, "after")
    after.archive(turn("one"), failed=True)
    after.reset()
    after.archive(turn("two"), "since the reset")

    import_openviking(quiet, source)

    assert shown(quiet) == ("", ["three-q", "three-a"])
    assert len(list(opened(quiet).history())) == 6
    assert opened(quiet, "after").context().latest_archive_overview == "since the reset"


@pytest.mark.parametrize("flag", ["enable_working_memory", "working_memory_enabled"])
def test_working_memory_off_hides_an_archive_and_keeps_the_overview_before_it(quiet, source, old, flag):
    old.archive(turn("one"), "first", done="")
    old.archive(turn("two"), done={flag: False})

    import_openviking(quiet, source)

    assert shown(quiet) == ("first", [])
    assert not opened(quiet).info().uncovered_archives


def test_an_archive_with_working_memory_off_does_not_cover_a_failure(quiet, source, old):
    old.archive(turn("one"), failed=True)
    old.archive(turn("two"), done={"enable_working_memory": False, "covered_failed_archives": ["archive_001"]})

    import_openviking(quiet, source)

    assert shown(quiet) == ("", ["one-q", "one-a"])


@pytest.mark.parametrize("skipped", [{"failed": True}, {}, {"done": ""}], ids=["failed", "pending", "no overview"])
def test_what_a_later_overview_skipped_is_summarised_again(quiet, data, source, old, skipped):
    old.archive(turn("one"), "She likes tea.")
    old.archive([said("two", "My booking is ZX-4471.")], **skipped)
    old.archive([said("three", "My seat is QT-9920.")], "It never heard of the booking.")

    report = import_openviking(quiet, source)

    assert left(report) == {"s/history/archive_003/.overview.md": "it skips archive_002, so it is written again"}
    assert shown(quiet) == ("She likes tea.", ["two", "three"])
    assert quiet.engine.store.hints()
    with Runtime(data) as runtime:
        opened(runtime).wait()
        assert all(fact in shown(runtime)[0] for fact in ("tea", "ZX-4471", "QT-9920"))


def test_a_failure_that_was_rolled_forward_is_not_summarised_again(quiet, source, old):
    old.archive(turn("one"), failed=True)
    old.archive(turn("two"), "both", done={"covered_failed_archives": ["archive_001"]})

    import_openviking(quiet, source)

    assert (states(quiet), shown(quiet)) == (["completed"] * 2, ("both", []))


def test_a_large_failed_archive_is_cut_into_chunks(data, source, old):
    messages = [said("job"), *(step(f"s{number}", "word " * 200) for number in range(30))]
    old.archive(messages, failed=True)

    with Runtime(data, extraction_token_budget=1000) as runtime:
        import_openviking(runtime, source)
        opened(runtime).wait()

        assert doctor(runtime).healthy
        assert max(archive.tokens for archive in opened(runtime).archives()) <= 1000
        assert ids(opened(runtime).history()) == ids(messages)


def test_a_commit_that_crashed_leaves_each_message_once_and_in_context(quiet, source, old):
    (old.archive(turn("one"), working_memory=False) / ".meta.json").unlink()
    (old.archive(turn("two")) / "messages.jsonl").write_text("")
    old.live([*turn("one"), *turn("two")])

    assert not import_openviking(quiet, source).left_behind

    assert ids(opened(quiet).history()) == shown(quiet)[1] == ["one-q", "one-a", "two-q", "two-a"]
    assert not opened(quiet).info().gaps
    assert doctor(quiet).healthy


def test_a_commit_that_crashed_and_was_made_again_keeps_the_later_overview(quiet, source, old):
    old.archive(turn("one"), failed=True)
    old.archive([*turn("one"), *turn("two")], "both")
    old.live([said("two-a", role="assistant"), said("three")])

    import_openviking(quiet, source)

    assert shown(quiet) == ("both", ["three"])
    assert len(list(opened(quiet).history())) == 5


def test_messages_that_the_source_has_lost_are_reported_as_a_gap(quiet, source, old):
    (old.archive(turn("one"), "all that is left") / "messages.jsonl").write_text("")
    SourceSession(source, "emptied", total_message_count=1)

    assert left(import_openviking(quiet, source)) == {
        "emptied/messages.jsonl": "1 of its messages is in no file",
        "s/history/archive_001": "2 of its messages are in no file",
    }
    assert shown(quiet) == ("all that is left", [])
    assert opened(quiet).info().gaps


def test_one_id_with_two_contents_is_two_messages(quiet, source, old):
    old.archive([said("q", "one thing")])
    old.live([said("q", "another")])

    assert "now 'q_2'" in left(import_openviking(quiet, source))["s/messages.jsonl"]

    assert [m["parts"][0]["text"] for m in opened(quiet).history()] == ["one thing", "another"]


def test_bad_lines_are_listed_and_those_around_them_kept(quiet, source, old):
    a, b, c, d = (json.dumps(said(id)) for id in "abcd")
    old.write("messages.jsonl", f'\ufeff{a}\r\n\r\n{b[:30]}{c}\r\n[1]\n{"[" * 99_999}\n\0\0\0{d}\n{{"id": "e", "ro')

    report = import_openviking(quiet, source)

    assert ids(opened(quiet).history()) == ["a", "c", "d"]
    assert list(left(report)) == [f"s/messages.jsonl:{line}" for line in (3, 4, 5, 7)]


def test_a_null_text_or_a_wrong_kind_costs_no_message(quiet, source, old):
    old.live([said("a") | {"parts": [{"type": "text", "text": None}]}, step("b") | {"message_kind": "user_query"}])

    assert not import_openviking(quiet, source).left_behind

    assert ids(opened(quiet).history()) == ["a", "b"]


def test_all_that_is_no_session_is_listed(quiet, source, old):
    old.live(turn("one"))
    old.write("notes.txt", "mine")
    old.write("tool-results/tr_orphan/output.txt", "nobody's")
    for folder in ("vectordb", "viking/default/resources", "viking/default/user/default/memories/entities"):
        (source / folder).mkdir(parents=True)

    assert set(left(import_openviking(quiet, source))) == {
        "vectordb",
        "viking/default/resources",
        "viking/default/user/default/memories",
        "s/notes.txt",
        "s/tool-results/tr_orphan",
    }


def test_links_and_references_lead_nowhere(quiet, data, source, old, tmp_path):
    outside = SourceSession(tmp_path / "outside")
    outside.archive([said("x", "PRIVATE")], "PRIVATE")
    outside.live([said("y", "PRIVATE")])
    outside.write("output.txt", "PRIVATE")
    old.live([said("q"), step("up", "a preview", tool_output_truncated=True, tool_output_ref=str(outside.folder))])
    first = old.archive(turn("one"), done={})
    links = {
        old.folder.parent / "linked": outside.folder,
        old.folder / "history/archive_002": outside.folder / "history/archive_001",
        old.folder / "tool-results": outside.folder.parent,
        first / ".overview.md": outside.folder / "history/archive_001/.overview.md",
    }
    for link, target in links.items():
        link.symlink_to(target)
    os.mkfifo(first / ".failed.json")

    report = import_openviking(quiet, source)

    assert sum("symbolic link" in reason for reason in left(report).values()) == len(links)
    assert not [path for path in data.rglob("*") if path.is_file() and b"PRIVATE" in path.read_bytes()]


def test_importing_again_adds_nothing_and_overwrites_nothing(quiet, source, old):
    old.live(turn("one"))
    SourceSession(source, "taken").live(turn("theirs"))
    quiet.session("taken", format="native").append(said("mine"))
    import_openviking(quiet, source)
    opened(quiet).append(said("since"))

    report = import_openviking(quiet, source)

    assert (report.sessions, report.already_imported, report.refused) == ([], 1, 1)
    assert "a session of this id with other messages" in left(report)["taken"]
    assert ids(opened(quiet).history()) == ["one-q", "one-a", "since"]
    assert ids(opened(quiet, "taken").history()) == ["mine"]


def test_a_disk_that_fills_at_any_write_leaves_the_session_whole_or_absent(quiet, source, old, monkeypatch):
    old.archive([said("q"), old.stored_step("big", LONG_OUTPUT)], "built")
    old.archive(turn("two"), failed=True)
    old.live(turn("three"))
    write, failures = LocalFile.write, 0

    def filling(file, offset, data):
        nonlocal room
        if (room := room - 1) < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file, offset, data)

    with monkeypatch.context() as patched:
        patched.setattr(LocalFile, "write", filling)
        while not quiet.sessions():
            room = failures
            try:
                import_openviking(quiet, source)
            except DiskFull:
                failures += 1

    assert failures > 8
    assert ids(opened(quiet).history()) == ["q", "big", "two-q", "two-a", "three-q", "three-a"]
    assert not os.listdir(f"{quiet.engine.store.location}/trash")


def test_a_wrong_folder_is_refused(quiet, source, tmp_path):
    with pytest.raises(InvalidArgument, match=r"cannot read .*openviking: No such file"):
        import_openviking(quiet, source)
    source.mkdir()
    with pytest.raises(InvalidArgument, match="expected OpenViking's data directory"):
        import_openviking(quiet, source)
    with pytest.raises(InvalidArgument, match="inside the directory to import"):
        import_openviking(quiet, tmp_path)


def test_the_command_imports_and_summarises(data, source, old):
    old.archive(turn("one"), failed=True)
    old.write("messages.jsonl", jsonl(turn("two")))
    before = contents(source)

    def run(data):
        command = [sys.executable, "-m", "turnkeep", "import", "--openviking", source, "--data", data, "--json"]
        return subprocess.run(command, capture_output=True, text=True)

    assert "inside the directory to import" in run(source / "store").stderr
    assert json.loads(run(data).stdout)["sessions"][0]["messages"] == 4
    with Runtime(data, summarise=False) as runtime:
        assert states(runtime) == ["completed"]
    assert contents(source) == before
