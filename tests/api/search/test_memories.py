import pytest
from msgspec.structs import replace

from support.chat import archive_folder, call, reply, result, text_of, user
from support.fake_model import FakeModel
from turnkeep import Runtime
from turnkeep.core.archive.coverage import Done
from turnkeep.core.store.files import index as index_file
from turnkeep.core.store.files.lines import document, read_document

KEY = "sk-ant-" + "a1B2c3D4e5F6g7H8i9J0k1L2"
CREDENTIALS = {
    "a1B2c3D4e5F6g7H8i9J0k1L2": KEY,
    "Zy9Xw8Vu7Ts6Rq5Po4Nm3Lk2": "ghp_" + "Zy9Xw8Vu7Ts6Rq5Po4Nm3Lk2",
    "hunter2hunter2": "postgres://app:hunter2hunter2@db.example.org/shop",
    "MIIEvQIBADANBgkqhkiG9w0B": "-----BEGIN PRIVATE KEY-----\nMIIEvQIBADANBgkqhkiG9w0B\n-----END PRIVATE KEY-----",
}


@pytest.fixture
def model():
    with FakeModel() as model:
        yield model


@pytest.fixture
def runtime(data, model):
    with Runtime(data, model=model.name, model_url=model.url, model_key="none", model_window=32_000) as runtime:
        yield runtime


def remembered(runtime):
    return sorted(hit.snippet for hit in runtime.search("remember", 100, kinds=("memory",)))


def commit(session, word, **request):
    session.append([user(f"Please note REMEMBER-{word}"), reply()])
    return session.commit(**request)


def test_a_memory_is_dated_cites_its_source_and_comes_before_it(runtime):
    session = runtime.session("s")
    session.append([user("REMEMBER-tea"), reply()], ids=["said", "answer"], created_at=["2024-03-09T08:00:00Z"] * 2)
    session.commit().wait()
    memory, message = runtime.search("tea")
    assert (memory.kind, memory.snippet, memory.memory_type) == ("memory", "REMEMBER-tea", "fact")
    assert (memory.created_at, memory.source_message_ids, memory.session_id) == ("2024-03-09", ["said"], "s")
    assert (message.kind, message.message_id) == ("message", "said")
    assert runtime.search("tea", user="bob") == []


def test_a_memory_counts_only_once_its_archive_is_done(runtime, model, data):
    session = runtime.session("s")
    commit(session, "tea").wait()
    model.stall()
    second = commit(session, "jam")
    model.wait_for(2)
    leftover = (archive_folder(data, 1) / "memories.jsonl").read_bytes()
    (archive_folder(data, 2) / "memories.jsonl").write_bytes(leftover)
    assert remembered(runtime) == ["REMEMBER-tea"]
    model.release()
    second.wait()
    assert remembered(runtime) == ["REMEMBER-jam", "REMEMBER-tea"]


def test_rolling_forward_does_not_double_them(runtime, model):
    session = runtime.session("s")
    model.fail(503)
    commits = [commit(session, word) for word in ("tea", "jam", "rye")]
    model.wait_for(1)
    assert remembered(runtime) == []
    model.recover()
    commits[-1].wait()
    assert remembered(runtime) == ["REMEMBER-jam", "REMEMBER-rye", "REMEMBER-tea"]


def test_a_later_done_supersedes_the_archives_that_it_covers(runtime, data):
    session = runtime.session("s")
    commit(session, "tea").wait()
    assert remembered(runtime) == ["REMEMBER-tea"]
    commit(session, "jam").wait()
    done = archive_folder(data, 2) / ".done"
    done.write_bytes(document(replace(read_document(done.read_bytes(), Done), coverage=(1, 2))))
    assert remembered(runtime) == ["REMEMBER-jam"]


def test_summarising_again_replaces_them(runtime, model, monkeypatch):
    monkeypatch.setattr(index_file, "QUIET_SECONDS", 0)
    session = runtime.session("s")
    commits = [commit(session, word) for word in ("tea", "jam")]
    commits[-1].wait()
    assert remembered(runtime) == ["REMEMBER-jam", "REMEMBER-tea"]
    memory = {"type": "fact", "text": "Remember the plums", "sources": [1], "date": ""}
    model.answer({"facts": ["Plums."], "memories": [memory]}, when="REMEMBER-jam")
    session.retry(from_archive="archive_002")
    commits[-1].wait()
    assert remembered(runtime) == ["REMEMBER-tea", "Remember the plums"]


def test_a_rewind_takes_those_of_the_archives_that_it_undoes(runtime, data):
    session = runtime.session("s")
    commit(session, "tea").wait()
    last = session.page().message_ids[-1]
    commit(session, "quinceberry").wait()
    assert len(remembered(runtime)) == 2
    session.rewind(last)
    assert b"quinceberr" not in next(data.rglob("index.sqlite")).read_bytes()
    commit(session, "rye").wait()
    assert remembered(runtime) == ["REMEMBER-rye", "REMEMBER-tea"]


@pytest.mark.parametrize("policy", [{"self": {"enabled": False}}, {"memory_types": []}])
def test_the_memory_policy_turns_them_off(runtime, model, policy):
    commit(runtime.session("s", memory_policy=policy), "tea").wait()
    assert "memories" not in model.requests[0].schema["properties"]
    assert [hit.kind for hit in runtime.search("tea")] == ["message"]


def test_with_working_memory_off_a_commit_still_extracts_them(runtime):
    session = runtime.session("s")
    commit(session, "tea", enable_working_memory=False).wait()
    assert session.context().messages == []
    assert remembered(runtime) == ["REMEMBER-tea"]


def test_no_credential_is_in_anything_derived_while_messages_stay_exact(runtime, model, data):
    text = " and ".join(CREDENTIALS.values())
    output = f"{'row ' * 6000}\n{text}\n{'row ' * 6000}"
    messages = [user(f"Deploy with {text}"), call("c", note=text), result("c", output), reply(f"Used {text}")]
    model.answer({"facts": [text], "memories": [{"type": "fact", "text": f"Deploy key {KEY}", "sources": [1]}]})
    session = runtime.session("s")
    session.append(messages)
    session.commit().wait()
    hits = runtime.search("deploy used lookup postgres", 100)
    assert len(hits) == 5
    files = [path for name in ("index.sqlite", ".overview.md", "memories.jsonl", ".done") for path in data.rglob(name)]
    assert len(files) == 4
    derived = [*(path.read_bytes().decode("latin-1") for path in files), model.requests[0].prompt, repr(hits)]
    for secret in CREDENTIALS:
        assert not any(secret[3:-1].lower() in one.lower() for one in [*derived, text_of(session.context().messages)])
    assert runtime.search(KEY) == []
    assert list(session.history()) == messages


def test_reasoning_never_enters_the_index(runtime, data):
    session = runtime.session("s", format="anthropic")
    blocks = [{"type": "thinking", "thinking": "quinceberry", "signature": "s"}, {"type": "text", "text": "walrus"}]
    session.append([user(), {"role": "assistant", "content": blocks}])
    assert [hit.snippet for hit in session.search("walrus quinceberry")] == ["walrus"]
    assert b"quinceberr" not in next(data.rglob("index.sqlite")).read_bytes()
