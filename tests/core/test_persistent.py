"""A store that a later release has added keys to stays readable, and keeps them."""

import json
from zlib import crc32

import pytest

from support.chat import call, folder, reply, result, turns, user
from turnkeep import InvalidArgument, Runtime
from turnkeep.core.messages.message import Message
from turnkeep.core.persistent import from_json, to_json
from turnkeep.maintenance import backup

LATER = {"z": [1, None, "é\0"], "a": {"unknown_fields": {}}}
LOG = "messages.jsonl"
META = ".meta.json"

# Where a key is added: the file, and the path within its first record that has such a path.
PLACES = {
    "archived message": (f"history/archive_001/{LOG}", ()),
    "archive meta": (f"history/archive_001/{META}", ()),
    "done": ("history/archive_001/.done", ()),
    "live message": (LOG, ()),
    "stored entry": (LOG, ("stored", 0)),
    "session meta": (META, ()),
    "config": (META, ("config",)),
    "auto commit policy": (META, ("config", "auto_commit_policy")),
    "memory switch": (META, ("config", "memory_policy", "working_memory")),
    "retention": (META, ("retention",)),
}


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def inside(record, path):
    for step in path:
        if isinstance(step, str) and step not in record:
            return None
        record = record[step]
    return record


def add_key(file, path, name):
    found = records(file)
    holders = (inside(record, path) for record in found)
    next(holder for holder in holders if holder is not None)[name] = LATER
    lines = []
    for record in found:
        del record["crc"]
        opening = json.dumps(record, separators=(",", ":")).encode()[:-1]
        lines.append(opening + b',"crc":"%08x"}\n' % crc32(opening))
    file.write_bytes(b"".join(lines))


def kept(data, session_id="s"):
    """The places whose key is still where it was in its record. A message may have moved to another file."""
    places = set()
    for place, (name, path) in PLACES.items():
        files = [folder(data, session_id) / name]
        if name.endswith(LOG):
            files = folder(data, session_id).rglob(LOG)
        for file in files:
            holders = (inside(record, path) or {} for record in records(file))
            if any(json.dumps(holder.get(place)) == json.dumps(LATER) for holder in holders):
                places.add(place)
    return places


@pytest.fixture
def written(data):
    """A session with a key added in every place. Returns its history and context from before that."""
    with Runtime(data) as runtime:
        session = runtime.session(
            "s",
            tool_output_limit_chars=2000,
            auto_commit_policy={"message_count_threshold": 500},
            memory_policy={"working_memory": {"enabled": True}},
        )
        session.append([*turns(1), user("Read it.")])
        session.commit(keep_recent_count=1).wait()
        session.append([call("c"), result("c", "A line.\n" * 1000), reply(), user("Thanks.")], ids=list("abcd"))
        before = list(session.history()), session.context().messages
    for place, (name, path) in PLACES.items():
        add_key(folder(data) / name, path, place)
    assert kept(data) == set(PLACES)
    return before


@pytest.fixture
def session(written, runtime):
    return runtime.session("s", create=False)


def test_the_session_reads_as_it_did(written, session):
    assert (list(session.history()), session.context().messages) == written
    assert session.info().gaps == []
    assert [archive.state for archive in session.archives()] == ["completed"]


def test_a_commit_up_to_a_message_keeps_every_key(session, data):
    assert session.commit(up_to_message_id="d").archived
    assert session.wait().gaps == []
    assert records(folder(data) / LOG) == []
    assert kept(data) == set(PLACES)


def test_a_commit_with_a_retention_of_its_own_replaces_only_that(session, data):
    session.commit().wait()
    assert kept(data) == set(PLACES) - {"retention"}


@pytest.mark.parametrize(
    "change",
    [
        {"token_budget": 5000},
        {"auto_commit_policy": {"message_count_threshold": 400}},
        {"memory_policy": {"working_memory": {"enabled": False}}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_configure_keeps_every_key(session, data, change):
    before = records(folder(data) / META)[0]["config"]
    session.configure(**change)
    assert records(folder(data) / META)[0]["config"] != before
    assert kept(data) == set(PLACES)


def test_a_hosts_unknown_key_is_still_refused(session):
    with pytest.raises(InvalidArgument, match="config"):
        session.configure(config=LATER)


@pytest.mark.parametrize("is_archived", [False, True])
def test_a_rewind_keeps_every_key(session, data, is_archived):
    if is_archived:
        session.commit(up_to_message_id="d").wait()
    session.rewind("c")
    assert len(session.archives()) == 1
    assert kept(data) == set(PLACES)


def test_a_fork_keeps_the_keys_of_all_that_it_copies(written, session, data):
    assert list(session.fork("twin").history()) == written[0]
    assert kept(data, "twin") == set(PLACES) - {"session meta", "retention"}  # it starts with its own


def test_a_backup_keeps_every_key(written, runtime, tmp_path):
    backup(runtime, tmp_path / "copy")
    assert kept(tmp_path / "copy") == set(PLACES)


@pytest.mark.parametrize("extra", [{}, {"later": LATER}, {"later": None}, {"later": "\ud800"}], ids=ascii)
def test_a_record_is_written_as_it_was_read(extra):
    body = {"content": "\0", "unknown_fields": {"of": "the host"}}
    stored = [{"id": "tr_1_0123abcd", "result": 0, "lengths": [4], **extra}]
    fields = {"seq": 1, "id": "m", "role": "user", "format": "openai", "body": body, "tokens": 3, "at": 1.5}
    fields |= {"stored": stored, **extra}
    assert json.loads(to_json(from_json(json.dumps(fields).encode(), Message))) == fields
