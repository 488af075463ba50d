"""A store that a release wrote opens whole."""

import json
import tarfile
from pathlib import Path

import pytest

from turnkeep import Conflict, Runtime
from turnkeep.maintenance import doctor

FIXTURE = Path(__file__).parent / "fixtures" / "format-1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.fixture
def store(tmp_path):
    with tarfile.open(FIXTURE / "store.tar.gz") as archive:
        archive.extractall(tmp_path, filter="tar")
    return tmp_path / "store"


def opened(runtime, expected):
    account, user, id = expected["key"]
    return runtime.session(id, user=user, account=account, format=expected["format"], create=False)


def includes(found, expected):
    """A later release may add fields to a result."""
    if isinstance(expected, dict):
        return isinstance(found, dict) and all(includes(found.get(name), value) for name, value in expected.items())
    return json.loads(json.dumps(found)) == expected


def test_the_fixture_has_every_state(store):
    archives = [archive for session in EXPECTED for archive in session["archives"]]
    assert {archive["state"] for archive in archives} == {"completed", "failed", "pending"}
    assert any(archive["reset"] for archive in archives)
    assert any(not archive["working_memory"] for archive in archives)
    assert any(archive["memories"] and archive["checkpoint"] for archive in archives)
    assert {session["format"] for session in EXPECTED} == {"openai", "responses", "anthropic", "native"}
    names = {path.name for path in store.rglob("*")}
    assert names >= {"ids.bin", "index.sqlite", "output.txt", ".reasoning.jsonl", ".failed.json"}
    assert (store / "users/default/default/sessions/padded/messages.jsonl").read_bytes().endswith(b"\t\t\n")


@pytest.mark.parametrize("expected", EXPECTED, ids=lambda expected: expected["key"][2])
def test_a_session_reads_as_its_release_read_it(store, expected):
    with Runtime(store, summarise=False) as runtime:
        session = opened(runtime, expected)
        assert session.page().message_ids == expected["ids"]
        assert list(session.history()) == expected["history"]
        info = dict(expected["info"])
        if expected["format"] == "native":
            info["pending_tokens"] += 4  # the label of its one peer_id, which that release neither sent nor counted
        assert includes(session.info().wire(), info)
        for found, archive in zip(session.archives(), expected["archives"], strict=True):
            assert includes(session.archive(found.archive_id).wire(), archive)
        for found, output in zip(session.tool_results(), expected["outputs"], strict=True):
            assert includes(session.read_tool_result(found.tool_result_id).wire(), output)


def test_contexts_keep_what_was_pinned_summarised_or_waiting_and_nothing_hidden(store):
    with Runtime(store, summarise=False) as runtime:
        shown = {
            id: json.dumps(runtime.session(id, user="ada").context().messages)
            for id in ("completed", "failed", "hidden-and-reset")
        }
    assert all(text in shown["completed"] for text in ("You book flights.", "Always quote euros.", "is confirmed"))
    assert "the outage" in shown["failed"]
    assert "about four" in shown["hidden-and-reset"]
    assert "about one" not in shown["hidden-and-reset"]
    assert "about three" not in shown["hidden-and-reset"]


def test_it_upgrades_on_opening_and_can_then_be_edited(store):
    with Runtime(store, summarise=False) as runtime:
        assert json.loads((store / "format.json").read_text()) == {"version": 2}
        for expected in EXPECTED:
            session = opened(runtime, expected)
            assert session.sync(expected["history"]).branch_id is None
            session.switch(session.sync([]).branch_id)
            assert session.page().message_ids == expected["ids"]
            assert list(session.history()) == expected["history"]


def test_it_can_be_searched_appended_to_and_summarised(store):
    with Runtime(store) as runtime:
        assert runtime.search("aisle seats", user="ada")[0].kind == "memory"
        assert runtime.session("completed", user="ada").search("walrus")[0].tool_result_id
        with pytest.raises(Conflict):
            runtime.session("many", user="ada").append({"role": "user", "content": "Other words."}, ids=["q0"])
        for expected in EXPECTED:
            session = opened(runtime, expected)
            [id] = session.append({"role": "user", "content": "Still there?"}).message_ids
            session.commit()
            session.wait()
            page = session.page()
            assert page.message_ids == [*expected["ids"], id]
            assert page.gaps == []
        assert [finding for finding in doctor(runtime).findings if finding.severity == "problem"] == []
