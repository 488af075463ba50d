import json
import shutil
import threading

import pytest

from support.chat import apart, archive_folder, folder, states, text_of, turns, user
from support.daemon import eventually
from turnkeep import Runtime, StorageError
from turnkeep.actors.services import Options
from turnkeep.core.store.files.disk import LocalDisk, Machine
from turnkeep.core.store.files.store import FileStore
from turnkeep.core.summary.builtin import BuiltinSummariser
from turnkeep.engine import Engine
from turnkeep.runtime import Sessions

NOTICING = pytest.mark.parametrize(
    "options", [{"sweep_seconds": None}, {"watch": False, "sweep_seconds": 0.1}], ids=["events alone", "sweep alone"]
)


class WatchedDisk(LocalDisk):
    def __init__(self):
        self.reads, self.failing = [], None

    def read(self, path):
        self.reads.append(path)
        if self.failing and path.endswith(self.failing):
            raise OSError(5, "Input/output error")
        return super().read(path)


def on_disk(data, disk):
    return Sessions(Engine(FileStore(data, Machine(disk)), BuiltinSummariser(), Options(summarise=False)))


def commit_each(data, count, start=0, **options):
    with Runtime(data, **options) as runtime:
        session = runtime.session("s")
        for n in range(start, start + count):
            session.append(turns(1, start=n))
            session.commit()
        if options.get("summarise", True):
            session.wait()


def quiet(runtime):
    """Waits until no actor has anything left to do that could notice a change by chance."""
    supervisor = runtime.engine.supervisor
    calm = []
    eventually(
        lambda: calm.append(not any(a.mailbox.pending for a in supervisor.actors())) or calm[-20:] == [True] * 20
    )


@NOTICING
def test_an_overview_removed_from_outside_is_written_again(data, options):
    commit_each(data, 2)
    with Runtime(data, **options) as runtime:
        runtime.session("s").context()
        quiet(runtime)
        overview = archive_folder(data, 2) / ".overview.md"
        text = overview.read_text()
        overview.unlink()
        assert eventually(lambda: overview.exists() and overview.read_text()) == text


@NOTICING
def test_a_failure_marker_removed_from_outside_brings_the_retry_forward(data, options):
    commit_each(data, 1, summarise=False)
    marker = archive_folder(data, 1) / ".failed.json"
    marker.write_text(json.dumps({"cause": "down", "attempts": 9, "next_retry_at": archive_time(data) + 60}))
    summarised = threading.Event()
    with Runtime(data, on_summarised=lambda event: summarised.set(), **options) as runtime:
        quiet(runtime)
        assert not summarised.is_set()
        marker.unlink()
        assert summarised.wait(20)


def archive_time(data):
    return json.loads((archive_folder(data, 1) / ".meta.json").read_text())["at"]


@pytest.mark.parametrize("harm", ["", "tampered"])
def test_a_done_without_its_overview_is_invalid_and_its_messages_are_raw(data, harm):
    commit_each(data, 2)
    (archive_folder(data, 2) / ".overview.md").write_text(harm)
    with Runtime(data, summarise=False) as runtime:
        session = runtime.session("s")
        overview, *raw = apart(session.context().messages)
        assert states(session) == ["completed", "invalid"]
        assert "FACT-q0" in overview["content"] and raw == turns(1, start=1)


def test_a_done_that_names_no_coverage_covers_its_own_archive(data):
    commit_each(data, 1, summarise=False)
    (archive_folder(data, 1) / ".overview.md").write_text("Written by a person.")
    (archive_folder(data, 1) / ".done").touch()
    with Runtime(data) as runtime:
        assert runtime.session("s").context().latest_archive_overview == "Written by a person."


def test_pending_archives_complete_in_order_after_a_restart_with_nobody_asking(data):
    commit_each(data, 5, summarise=False)
    events = []
    with Runtime(data, on_summarised=events.append):
        eventually(lambda: len(events) == 5 and not list((data / "unsettled").iterdir()))
    assert [event.archive_ids for event in events] == [(f"archive_00{n}",) for n in range(1, 6)]


def test_a_first_read_opens_as_many_files_after_300_archives_as_after_10(tmp_path):
    counts = []
    for archives in (10, 300):
        commit_each(data := tmp_path / str(archives), archives)
        commit_each(data, 2, start=archives, summarise=False)
        with on_disk(data, disk := WatchedDisk()) as runtime:
            assert apart(runtime.session("s").context().messages)[1:] == turns(2, start=archives)
        counts.append(len(disk.reads))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    "harm",
    [
        lambda archive: (archive / "messages.jsonl").write_text("garbage\n"),
        lambda archive: (archive / "messages.jsonl").unlink(),
        shutil.rmtree,
    ],
)
def test_a_damaged_archive_is_a_gap_and_later_commits_succeed(data, harm):
    commit_each(data, 3, summarise=False)
    harm(archive_folder(data, 2))
    commit_each(data, 1, start=3)
    with Runtime(data) as runtime:
        session = runtime.session("s")
        context = session.context()
        assert ("archive_002", 3, 4) in [(gap.where, gap.first_seq, gap.last_seq) for gap in context.gaps]
        assert all(f"FACT-q{n}" in text_of(context.messages) for n in (0, 2, 3))
        assert list(session.history()) == [*turns(1), *turns(2, start=2)]


def test_a_passing_read_error_is_not_taken_for_damage(data):
    commit_each(data, 1, summarise=False)
    with on_disk(data, disk := WatchedDisk()) as runtime:
        disk.failing = "archive_001/messages.jsonl"
        with pytest.raises(StorageError):
            runtime.session("s").context()
        disk.failing = None
        context = runtime.session("s").context()
        assert (context.messages, context.gaps) == (turns(1), [])


def test_a_session_whose_meta_is_lost_keeps_its_messages(data):
    commit_each(data, 2)
    (folder(data) / ".meta.json").write_text("")
    with Runtime(data) as runtime:
        session = runtime.session("s")
        session.append(user())
        assert list(session.history()) == [*turns(2), user()]
        assert session.context().gaps[0].where == ".meta.json"


class TestLog:
    def written(self, data, *batches):
        with Runtime(data) as runtime:
            for batch in batches:
                runtime.session("s").append(batch)
        return folder(data) / "messages.jsonl"

    def test_the_last_batch_cut_at_every_byte_is_dropped_whole_and_appends_go_on(self, data):
        lock = self.written(data, turns(1)).with_name(".lock")
        before_the_acknowledgement = lock.read_bytes()
        log = self.written(data, turns(1, start=1))
        whole = log.read_bytes()
        start = len(b"".join(whole.splitlines(keepends=True)[:2]))
        for length in range(start - 1, len(whole)):
            log.write_bytes(whole[:length])
            lock.write_bytes(before_the_acknowledgement)
            with Runtime(data, summarise=False) as runtime:
                runtime.session("s").append(user("new"))
            with Runtime(data, summarise=False) as runtime:
                page = runtime.session("s").page()
            assert (page.messages, page.gaps) == ([*turns(2 if length == len(whole) - 1 else 1), user("new")], [])

    @pytest.mark.parametrize("batches", [[turns(2)], turns(2)], ids=["one batch", "four"])
    def test_zero_bytes_between_records_are_a_gap_and_cost_no_message(self, data, batches):
        log = self.written(data, *batches)
        lines = log.read_bytes().splitlines(keepends=True)
        log.write_bytes(b"".join([*lines[:2], b"\0" * 4096, *lines[2:]]))
        for extra in ([user("new")], []):
            with Runtime(data) as runtime:
                session = runtime.session("s")
                session.append(extra)
                context = session.context()
                assert context.messages == [*turns(2), user("new")] and len(context.gaps) == 1

    @pytest.mark.parametrize("batches", [[turns(2)], turns(2)], ids=["one batch", "four"])
    @pytest.mark.parametrize("line", range(4))
    def test_a_damaged_line_is_set_aside_and_reported_and_the_rest_is_kept(self, data, batches, line):
        log = self.written(data, *batches)
        lines = log.read_bytes().splitlines(keepends=True)
        lines[line] = lines[line].replace(b'"content"', b'"contemt"')
        log.write_bytes(b"".join(lines))
        with Runtime(data) as runtime:
            session = runtime.session("s")
            session.append(user("new"))
            page = session.page()
        assert page.messages == [*turns(2)[:line], *turns(2)[line + 1 :], user("new")] and len(page.gaps) == 1
        assert b"contemt" in next((folder(data) / "damaged").iterdir()).read_bytes()

    def test_a_log_saved_by_an_editor_reads_the_same(self, data):
        log = self.written(data, *turns(2))
        log.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().replace(b"\n", b"\r\n\r\n"))
        self.written(data, user("new"))
        with Runtime(data) as runtime:
            page = runtime.session("s").page()
        assert (page.messages, page.gaps) == ([*turns(2), user("new")], [])

    def test_a_log_replaced_from_outside_while_in_use_loses_no_later_append(self, runtime, data):
        session, log = runtime.session("s"), folder(data) / "messages.jsonl"
        session.append(turns(1))
        shutil.copy(log, data / "copy")
        (data / "copy").replace(log)
        session.append(user("new"))
        assert b'"new"' in log.read_bytes()
