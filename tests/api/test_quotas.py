import os
import signal

import pytest

from support.chat import user
from support.daemon import eventually
from turnkeep import Runtime, TooLarge


def ten_kilobytes():
    return user(os.urandom(5000).hex())


def accepted(session):
    try:
        return session.append(ten_kilobytes()).added
    except TooLarge:
        return 0


def test_a_user_past_the_quota_can_read_and_delete_but_not_store(data):
    with Runtime(data, user_quota_bytes=100_000) as runtime:
        session = runtime.session("s", user="ada")
        stored = sum(accepted(session) for _ in range(20))
        assert 5 <= stored <= 10
        with pytest.raises(TooLarge, match="quota of 100,000"):
            runtime.session("other", user="ada").append(ten_kilobytes())
        assert len(list(session.history())) == stored
        assert accepted(runtime.session("s", user="bob"))
        session.delete()
        eventually(lambda: accepted(session))


def test_forks_count(data):
    with Runtime(data, user_quota_bytes=100_000) as runtime:
        session = runtime.session("s")
        session.append([ten_kilobytes() for _ in range(4)])
        with pytest.raises(TooLarge):
            for _ in range(4):
                session.fork()


def test_a_sync_is_charged_only_for_what_is_new(data):
    with Runtime(data, user_quota_bytes=100_000) as runtime:
        session = runtime.session("s")
        messages = []
        with pytest.raises(TooLarge):
            for _ in range(20):
                session.sync([*messages, ten_kilobytes()])
                messages = list(session.history())
        assert 7 <= len(messages) <= 10
        assert session.sync(messages).added == 0
        assert session.sync(messages[:-1]).branch_id


def test_empty_sessions_count(data):
    with Runtime(data, user_quota_bytes=20_000) as runtime:
        with pytest.raises(TooLarge):
            for number in range(100):
                runtime.session(f"s{number}", metadata={"note": "x" * 500}).info()
        assert runtime.session("s0", token_budget=2000).info().total_message_count == 0


def test_an_append_that_filled_the_quota_can_be_repeated(data):
    with Runtime(data, user_quota_bytes=15_000) as runtime:
        session, message = runtime.session("s"), ten_kilobytes()
        assert session.append(message, ids=["once"]).added == 1
        assert session.append(message, ids=["once"]).added == 0
        with pytest.raises(TooLarge):
            session.append([message, ten_kilobytes()], ids=["once", "more"])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_while_a_user_is_being_charged_can_store(data):
    with Runtime(data, user_quota_bytes=100_000) as runtime:
        with runtime.engine._quotas._lock:
            child = os.fork()
            if not child:
                status = 1
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(30)
                    status = int(not accepted(runtime.session("s")))
                finally:
                    os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
