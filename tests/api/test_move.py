"""Giving a session to another user."""

import json

import pytest

from support.daemon import Daemon
from turnkeep import AlreadyExists, InvalidArgument, PermissionDenied, Runtime, SessionNotFound, connect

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
