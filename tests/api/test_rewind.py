import threading

import pytest

from support.chat import call, folder, result, steps, system, text_of, turns, user, words
from turnkeep import AlreadyExists, NotFound, Runtime

CHAT = [system(), *turns(3), user("The task."), *steps(6), call("big"), result("big", words(9000)), *turns(2, start=3)]
IDS = [f"m{n}" for n in range(len(CHAT))]


def filled(runtime):
    session = runtime.session("s")
    for start in range(0, len(CHAT), 4):
        session.append(CHAT[start : start + 4], ids=IDS[start : start + 4])
        session.commit(retention_mode="turn_budget", retained_message_token_budget=0).wait()
    return session


@pytest.mark.parametrize("keep", range(len(CHAT) + 1))
def test_rewinding_to_any_message_leaves_the_history_up_to_it(data, keep):
    with Runtime(data) as runtime:
        filled(runtime).rewind(IDS[keep - 1] if keep else None)
    with Runtime(data) as runtime:
        session = runtime.session("s")
        session.wait()
        assert list(session.history()) == CHAT[:keep]
        shown = text_of(session.context().messages)
        assert not [m for m in CHAT[keep:] if "FACT" in text_of(m) and m["content"].split()[0] in shown]
        assert session.context().messages[:1] == CHAT[: min(keep, 1)]
        assert len(list(folder(data).glob("tool-results/*"))) == (keep > IDS.index("m21"))
        assert session.append(CHAT, ids=IDS).added == len(CHAT) - keep
        assert list(session.history()) == CHAT


@pytest.mark.parametrize("keep", [1, 7, 12, 22, len(CHAT)])
def test_a_fork_is_an_independent_copy(runtime, keep):
    session = filled(runtime)
    copy = session.fork("copy", up_to_message_id=IDS[keep - 1])
    assert list(session.history()) == CHAT
    session.delete()
    copy.append(user("Only here."))
    copy.commit().wait()
    assert list(copy.history()) == [*CHAT[:keep], user("Only here.")]


def test_a_fork_never_overwrites_and_a_rewind_needs_a_known_message(runtime):
    session = filled(runtime)
    runtime.session("other").append(user())
    with pytest.raises(AlreadyExists):
        session.fork("other")
    with pytest.raises(NotFound):
        session.rewind("nope")
    assert (list(session.history()), list(runtime.session("other").history())) == (CHAT, [user()])


@pytest.mark.parametrize("remove", [lambda session: session.rewind(None), lambda session: session.delete()])
def test_a_summary_of_removed_messages_is_dropped(data, remove):
    started, release = threading.Event(), threading.Event()

    def summariser(request):
        started.set()
        release.wait()
        return "OLD" if "FACT-q0" in request.prompt else "NEW"

    with Runtime(data, summariser=summariser) as runtime:
        session = runtime.session("s")
        session.append(turns(1))
        session.commit()
        started.wait()
        remove(session)
        session.append(turns(1, start=1))
        commit = session.commit()
        release.set()
        commit.wait()
        overview = session.context().latest_archive_overview
        assert "NEW" in overview and "OLD" not in overview


def test_a_deleted_session_leaves_nothing_and_its_handle_starts_a_new_one(runtime, data):
    session = runtime.session("s", token_budget=900)
    session.append(CHAT)
    session.delete()
    assert runtime.sessions() == [] and not list(data.rglob("*.jsonl"))
    session.append(user())
    assert (list(session.history()), session.info().token_budget) == ([user()], 900)
