"""An acknowledged message that is lost is reported, by every runtime and for good."""

import os

import pytest

from support.postgres import sql
from turnkeep import Runtime
from turnkeep.maintenance import doctor

FOLDER = "users/default/default/sessions/s"


def say(text):
    return {"role": "user", "content": str(text)}


def cut_at_a_line(folder):
    log = folder / "messages.jsonl"
    os.truncate(log, log.read_bytes().index(b'{"seq":31,'))


def zero_the_tail(folder):
    with open(folder / "messages.jsonl", "r+b") as log:
        data = log.read()
        start = log.seek(data.index(b'{"seq":31,') + 20)
        log.write(bytes(len(data) - start))


def delete_the_log(folder):
    (folder / "messages.jsonl").unlink()


def delete_the_history(folder):
    """In one step: a runtime that sees an archive's files go one by one writes there meanwhile."""
    (folder / "history").rename(folder.parents[4] / "deleted")


def lost(gaps):
    return {seq for gap in gaps if gap.first_seq for seq in range(gap.first_seq, gap.last_seq + 1)}


@pytest.mark.parametrize("batch", [1, 20])
@pytest.mark.parametrize(
    ("damage", "seqs"),
    [
        (cut_at_a_line, range(31, 41)),
        (zero_the_tail, range(31, 41)),
        (delete_the_log, range(21, 41)),
        (delete_the_history, range(1, 21)),
    ],
)
def test_a_loss_is_reported_and_stays_reported(runtime, data, damage, seqs, batch):
    session = runtime.session("s")
    for first in range(1, 41, batch):
        session.append([say(seq) for seq in range(first, first + batch)])
        if first + batch == 21:
            session.commit().wait()
    damage(data / FOLDER)

    def check(runtime, head):
        page = runtime.session("s").page()
        assert page.messages == [say(seq) for seq in range(1, head + 1) if seq not in seqs]
        assert lost(page.gaps) == set(seqs) and not page.has_more
        assert runtime.session("s").info().total_message_count == head
        report = doctor(runtime)
        assert not report.healthy
        assert any(f"{seqs[0]} to {seqs[-1]} are missing" in finding.what for finding in report.findings)
        assert not any("unfinished write" in finding.what for finding in report.findings)

    check(runtime, 40)
    assert lost(session.context().gaps) == set(seqs)
    with Runtime(data) as other:
        check(other, 40)
        doctor(other, fix=True)
        other.session("s").commit().wait(10)
        check(other, 40)
    session.append(say(41))
    session.commit().wait(10)
    with Runtime(data) as other:
        check(other, 41)


def test_a_runtime_that_never_saw_the_lost_messages_reports_them(runtime, data):
    session = runtime.session("s")
    session.append(say(1))
    log = data / FOLDER / "messages.jsonl"
    before = log.read_bytes()
    with Runtime(data) as other:
        other.session("s").append([say(2), say(3)])
    os.truncate(log, len(before) - 1)
    with open(log, "ab") as file:
        file.write(b"\n")
    assert lost(session.info().gaps) == {2, 3}


@pytest.mark.parametrize("kept", [0, 2, 4, 5])
def test_a_rewind_is_no_loss(runtime, data, kept):
    session = runtime.session("s")
    ids = session.append([say(seq) for seq in range(1, 7)]).message_ids
    session.commit(keep_recent_count=2).wait()
    session.rewind([None, *ids][kept])
    with Runtime(data) as other:
        info = other.session("s").info()
    assert (info.total_message_count, info.gaps) == (kept, [])


def test_a_sync_is_no_loss_and_what_it_stores_is_noted(runtime, data):
    session = runtime.session("s")
    session.sync([say(seq) for seq in range(1, 7)])
    session.sync([say(1), say("other")])
    assert session.info().gaps == []
    session.sync([say(1), say("third"), say(3), say(4)])
    assert session.info().gaps == []
    log = data / FOLDER / "messages.jsonl"
    os.truncate(log, log.read_bytes().index(b'{"seq":3,'))
    assert lost(session.info().gaps) == {3, 4}


@pytest.mark.parametrize("removed", [0, 5])
def test_a_removal_is_no_loss(runtime, removed):
    session = runtime.session("s")
    ids = session.append([say(seq) for seq in range(1, 7)]).message_ids
    session.commit(keep_recent_count=2).wait()
    session.remove(ids[removed])
    assert session.info().gaps == [] and doctor(runtime).healthy


def test_a_host_can_send_lost_messages_again_with_sync(runtime, data):
    session = runtime.session("s")
    messages = [say(seq) for seq in range(1, 41)]
    session.sync(messages)
    cut_at_a_line(data / FOLDER)
    for _ in range(2):
        session.sync(messages)
        assert list(session.history()) == messages
    session.sync([*messages[:35], say("other")])
    assert list(session.history()) == [*messages[:35], say("other")]


def test_a_damaged_note_of_the_head_is_no_loss(runtime, data):
    runtime.session("s").append(say(1))
    with open(data / FOLDER / ".lock", "r+b") as lock:
        lock.seek(35)
        lock.write(b"\x01")
    assert runtime.session("s").info().gaps == []


def test_a_loss_from_a_log_of_format_1_that_was_only_read_is_reported(data):
    with Runtime(data) as runtime:
        runtime.session("s").append([say(seq) for seq in range(1, 41)])
    os.truncate(data / FOLDER / ".lock", 34)  # as format 1 left it, with no head
    with Runtime(data) as runtime:
        assert runtime.session("s").page().gaps == []
    cut_at_a_line(data / FOLDER)
    with Runtime(data) as runtime:
        assert lost(runtime.session("s").page().gaps) == set(range(31, 41))


def test_a_loss_from_a_copy_that_was_never_appended_to_is_reported(runtime, data):
    original = runtime.session("original")
    original.append([say(seq) for seq in range(1, 41)])
    original.fork("s")
    cut_at_a_line(data / FOLDER)
    with Runtime(data) as other:
        assert lost(other.session("s").page().gaps) == set(range(31, 41))


def test_finding_a_loss_does_not_count_as_use(runtime, data):
    session = runtime.session("s")
    session.append([say(seq) for seq in range(1, 41)])
    before = session.info().updated_at
    cut_at_a_line(data / FOLDER)
    doctor(runtime, fix=True)
    assert session.info().updated_at == before


@pytest.mark.parametrize("numbers", [[1], [3], [2, 3], [1, 2, 3]])
def test_the_lost_row_of_an_archive_is_reported_by_a_page_and_by_a_fork(postgres_url, numbers):
    with Runtime(postgres_url) as runtime:
        session = runtime.session("s")
        for archive in range(3):
            session.append([say(2 * archive + 1), say(2 * archive + 2)])
            session.commit().wait()
    sql(postgres_url, "DELETE FROM archives WHERE number = ANY(%s)", [numbers])
    seqs = {seq for number in numbers for seq in (2 * number - 1, 2 * number)}
    with Runtime(postgres_url, summarise=False) as runtime:
        session = runtime.session("s")
        page = session.page()
        assert page.messages == [say(seq) for seq in range(1, 7) if seq not in seqs]
        assert lost(page.gaps) == lost(session.fork("f").page().gaps) == seqs
