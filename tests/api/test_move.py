"""Giving a session to another user."""

import itertools
import json
from contextlib import suppress

import pytest
from msgspec.structs import replace

from support.daemon import Daemon
from support.stores import Crash, on_hooked_disk
from turnkeep import AlreadyExists, InvalidArgument, PermissionDenied, Runtime, SessionNotFound, connect
from turnkeep.core.errors import Stale
from turnkeep.core.operations import move

TURN = [{"role": "user", "content": "Where is the heron?"}, {"role": "assistant", "content": "By the weir."}]


def test_a_session_moves_whole(runtime):
    session = runtime.session("s", title="Birds")
    session.append([*TURN, {"role": "user", "content": "Unsaid."}])
    branch_id = session.sync(TURN).branch_id
    session.commit().wait()
    overview = session.context().latest_archive_overview
    assert runtime.search("heron")

    session.move("ada")
    moved = runtime.session("s", user="ada")
    assert (list(moved.history()), moved.info().title) == (TURN, "Birds")
    assert moved.context().latest_archive_overview == overview
    assert runtime.search("heron", user="ada") and not runtime.search("heron") and not runtime.sessions()
    moved.switch(branch_id)
    assert list(moved.history())[-1]["content"] == "Unsaid."


@pytest.mark.parametrize(
    ("id", "user", "error"),
    [
        ("s", "ada", AlreadyExists),
        ("s", "default", AlreadyExists),
        ("s", "", InvalidArgument),
        ("t", "ada", SessionNotFound),
    ],
)
def test_a_move_that_is_refused_changes_nothing(runtime, id, user, error):
    runtime.session("s").append(TURN)
    runtime.session("s", user="ada").append(TURN[0])
    with pytest.raises(error):
        runtime.session(id).move(user)
    assert [len(list(runtime.session("s", user=name).history())) for name in ("default", "ada")] == [2, 1]
    assert len(runtime.sessions()) == len(runtime.sessions(user="ada")) == 1


def cut_short(runtime, monkeypatch):
    """A session and its copy, as a crash between the two steps of a move leaves them."""
    original = runtime.session("s")
    original.append(TURN)
    original.append({"role": "system", "content": "Todo: look"}, pinned="todo")
    with monkeypatch.context() as patch:
        patch.setattr(move, "delete", lambda *_: None)
        original.move("ada")
    return original, runtime.session("s", user="ada")


def test_a_move_can_be_repeated_after_a_crash_at_any_step(tmp_path):
    crashes_that_left_both = 0
    for changes in itertools.count():
        data = tmp_path / str(changes)
        disk, crashing = on_hooked_disk(data)
        crashing.session("s").append(TURN)
        disk.crash_after(changes)
        with suppress(Crash):
            crashing.session("s").move("ada")
        crashing.backend.close()
        with Runtime(data, summarise=False) as runtime:
            was_finished = not runtime.sessions()
            if not was_finished:
                crashes_that_left_both += len(runtime.sessions(user="ada"))
                runtime.session("s").move("ada")
            assert not runtime.sessions() and list(runtime.session("s", user="ada").history()) == TURN
        if was_finished:
            break
    assert crashes_that_left_both


@pytest.mark.parametrize("data", ["folder", "postgres"], indirect=True)
def test_a_repeated_move_keeps_what_the_new_user_has_done(runtime, monkeypatch):
    original, copy = cut_short(runtime, monkeypatch)
    edited = [TURN[0], {"role": "assistant", "content": "It has flown."}]
    copy.sync(edited)
    copy.redact("flown")
    history = list(copy.history())
    original.context()
    original.commit().wait()

    original.move("ada")
    assert not runtime.sessions() and list(copy.history()) == history


@pytest.mark.parametrize(
    "change",
    [
        lambda session: session.append(TURN[0]),
        lambda session: session.switch(session.sync([TURN[0]]).branch_id),
        lambda session: session.redact("heron"),
        lambda session: session.unpin("todo"),
        lambda session: session.configure(title="Birds"),
    ],
)
def test_a_repeated_move_keeps_an_original_that_has_changed(runtime, monkeypatch, change):
    original, _ = cut_short(runtime, monkeypatch)
    change(original)
    with pytest.raises(AlreadyExists):
        original.move("ada")
    assert len(runtime.sessions()) == len(runtime.sessions(user="ada")) == 1


def test_a_session_that_has_moved_is_no_copy_of_itself(runtime):
    runtime.session("s").append(TURN)
    runtime.session("s").move("ada")
    with pytest.raises(AlreadyExists):
        runtime.session("s", user="ada").move("ada")
    assert list(runtime.session("s", user="ada").history()) == TURN


@pytest.mark.parametrize("data", ["postgres"], indirect=True)
def test_no_other_writer_gets_between_the_copy_and_the_deletion(runtime, monkeypatch):
    session = runtime.session("s")
    session.append(TURN)
    delete = move.delete

    def delete_after_a_rival(*arguments):
        rival = runtime.backend.store.session(session.key)
        rival.begin()
        with pytest.raises(Stale):
            rival.save_meta(rival.state.version, replace(rival.state.meta, config={"title": "Late"}))
        rival.close()
        delete(*arguments)

    monkeypatch.setattr(move, "delete", delete_after_a_rival)
    session.move("ada")
    assert not runtime.sessions() and list(runtime.session("s", user="ada").history()) == TURN


def test_a_users_own_key_cannot_put_a_session_among_anothers(data, tmp_path):
    with Runtime(data) as runtime:
        runtime.session("s", user="bob").append(TURN)
    keys = tmp_path / "keys.json"
    keys.write_text(json.dumps({"keys": [{"key": "bob-" * 8, "user": "bob"}]}))
    with (
        Daemon(data, "--keys-file", str(keys)) as daemon,
        connect(daemon.url, api_key="bob-" * 8, user="bob") as client,
    ):
        with pytest.raises(PermissionDenied):
            client.session("s").move("ada")
        assert list(client.session("s").history()) == TURN
