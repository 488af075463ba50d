import gc
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pykka
import pytest

from support.chat import python, turns, user
from support.daemon import eventually
from support.probes import Probe
from turnkeep import Closed, Overloaded, Runtime, Unavailable
from turnkeep.actors.services import Options
from turnkeep.core.requests import Append
from turnkeep.core.store.files.disk import LocalDisk, LocalFile, Machine
from turnkeep.core.store.files.store import FileStore
from turnkeep.core.summary.builtin import BuiltinSummariser
from turnkeep.engine import Engine
from turnkeep.runtime import Sessions

WRITER = """if True:
    import sys
    from turnkeep import Runtime
    with Runtime(sys.argv[1]) as runtime:
        session = runtime.session("s")
        for n in range(int(sys.argv[3])):
            session.append({"role": "user", "content": f"{sys.argv[2]} {n}"})
            if n % 25 == 24:
                session.commit(keep_recent_count=3)
"""


class Held:
    """Keeps a session's actor busy, so that what is asked meanwhile has to queue."""

    def __init__(self, session):
        self.session, self.entered, self.leave = session, threading.Event(), threading.Event()

    def __enter__(self):
        self.session.info()
        hold = Probe(lambda session: self.entered.set() or self.leave.wait())
        self.thread = threading.Thread(target=self.session.backend.ask, args=(self.session.key, hold))
        self.thread.start()
        self.entered.wait()
        return self.session.backend.supervisor.actors()[0].mailbox

    def __exit__(self, *_):
        self.leave.set()
        self.thread.join()


def test_a_message_appended_through_another_runtime_survives_this_ones_commit(runtime, data):
    session = runtime.session("s")
    session.append(turns(1))
    with Runtime(data) as other:
        other.session("s").append(user("from the other"))
    assert python(WRITER, data, "process", 1).wait() == 0
    session.commit().wait()
    assert list(session.history()) == [*turns(1), user("from the other"), user("process 0")]


def test_processes_that_append_and_commit_at_once_lose_and_double_nothing(runtime, data):
    writers = [python(WRITER, data, name, 150) for name in "abc"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    said = [message["content"].split() for message in runtime.session("s").history()]
    assert all([int(n) for who, n in said if who == name] == list(range(150)) for name in "abc")


def test_reads_that_race_appends_and_commits_are_never_short(data):
    with Runtime(data, summarise=False) as runtime, Runtime(data, summarise=False) as other:
        acknowledged, chat = 0, [user(str(n)) for n in range(300)]

        def read(session):
            while (least := acknowledged) < len(chat):
                for messages in (session.context().messages, list(session.history())):
                    assert len(messages) >= least and messages == chat[: len(messages)]

        with ThreadPoolExecutor() as pool:
            readers = [pool.submit(read, r.session("s")) for r in (runtime, other)]
            try:
                for message in chat:
                    runtime.session("s").append(message)
                    acknowledged += 1
                    if acknowledged % 20 == 0:
                        runtime.session("s").commit(keep_recent_count=2)
            finally:
                acknowledged = len(chat)
        assert [reader.result() for reader in readers] == [None, None]


def test_appends_that_queue_together_share_one_fsync(data):
    syncs = []

    class CountingFile(LocalFile):
        def sync(self):
            syncs.append(1)
            super().sync()

    class CountingDisk(LocalDisk):
        def open(self, path, *, create=False):
            return CountingFile(path, os.O_RDWR | os.O_CREAT)

    with Sessions(
        Engine(FileStore(data, Machine(CountingDisk())), BuiltinSummariser(), Options(summarise=False))
    ) as runtime:
        session = runtime.session("s")
        with ThreadPoolExecutor(16) as pool, Held(session) as mailbox:
            appends = [pool.submit(session.append, user(str(n)), ids=[str(n % 15)]) for n in range(16)]
            eventually(lambda: mailbox.pending == 16)
            syncs.clear()
        assert len(syncs) == 1
        assert sum(append.exception() is None for append in appends) == len(list(session.history())) == 15


def test_appends_that_were_written_together_are_not_kept_in_memory(data):
    with Runtime(data, summarise=False) as runtime, ThreadPoolExecutor() as pool:
        session = runtime.session("s")
        with Held(session) as mailbox:
            appends = [pool.submit(session.append, user(), ids=[f"together-{n}"]) for n in range(2)]
            eventually(lambda: mailbox.pending == 2)
        assert [append.result().added for append in appends] == [1, 1]

        def kept():
            appends = [one for one in gc.get_objects() if type(one) is Append]
            return [one for one in appends if one.drafts and str(one.drafts[0].id).startswith("together-")]

        eventually(lambda: not kept())


def test_a_bad_receipt_fails_no_append_that_queued_beside_it(data):
    answer = {"role": "assistant", "content": "Hello"}
    usage = {"input_tokens": 20, "output_tokens": 2}
    with Runtime(data, summarise=False) as runtime, ThreadPoolExecutor() as pool:
        session = runtime.session("s")
        with Held(session) as mailbox:
            good = pool.submit(session.append, user())
            eventually(lambda: mailbox.pending == 1)
            bad = pool.submit(session.append, answer, usage=usage, receipt="no receipt")
            eventually(lambda: bad.done() or mailbox.pending == 2)
        assert good.result().added == 1
        assert "receipt: expected" in str(bad.exception())


def test_a_full_mailbox_is_a_retryable_error(data):
    with Runtime(data, mailbox_limit=2, summarise=False) as runtime, ThreadPoolExecutor() as pool:
        session = runtime.session("s")
        with Held(session) as mailbox:
            waiting = [pool.submit(session.append, user()) for _ in range(2)]
            eventually(lambda: mailbox.pending == 2)
            with pytest.raises(Overloaded) as refusal:
                session.append(user())
        assert refusal.value.retryable and [append.result().added for append in waiting] == [1, 1]


def test_a_request_that_times_out_in_the_queue_never_runs(data):
    with Runtime(data, ask_timeout_seconds=0.05, summarise=False) as runtime:
        session = runtime.session("s")
        with Held(session), pytest.raises(Overloaded):
            session.append(user())
        assert list(session.history()) == []


@pytest.mark.parametrize("error", [RuntimeError, SystemExit])
def test_an_actor_that_raises_on_a_message_nobody_waits_for_still_takes_appends(runtime, error):
    class HostActor(pykka.ThreadingActor):
        use_daemon_thread = True

    def fail(session):
        session.state.live.messages.clear()
        failed.set()
        raise error

    host, failed, session = HostActor.start(), threading.Event(), runtime.session("s")
    session.append(turns(1))
    runtime.engine.supervisor.tell(runtime.engine.supervisor.actors()[0], Probe(fail))
    failed.wait()
    session.append(user())
    assert list(session.history()) == [*turns(1), user()]
    assert pykka.ActorRegistry.get_all() == [host]
    host.stop()


def test_an_unforeseen_error_is_typed_and_its_text_is_not_logged(runtime, caplog):
    session, text = runtime.session("s"), "pri" + "vate"
    session.info()
    with pytest.raises(Unavailable):
        runtime.engine.ask(session.key, Probe(lambda session: {}[text]))
    assert "KeyError" in caplog.text and text not in caplog.text


@pytest.mark.timeout(480)  # each new session takes several fsyncs, beside other tests
def test_touching_10_000_sessions_keeps_threads_and_descriptors_bounded(data):
    threads, descriptors = threading.active_count(), len(os.listdir("/dev/fd"))
    with Runtime(data) as runtime:
        for n in range(10_000):
            session = runtime.session(str(n))
            session.append(user())
            if n % 50 == 0:
                session.commit()
            if n % 1000 == 999:
                assert threading.active_count() - threads < 256
                assert len(os.listdir("/dev/fd")) - descriptors < 400
        assert list(runtime.session("1").history()) == [user()]
    eventually(lambda: threading.active_count() <= threads and len(os.listdir("/dev/fd")) <= descriptors)


def test_retirement_strands_no_caller(data):
    with Runtime(data, max_resident=2) as runtime, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: runtime.session(str(n % 5)).append(user(str(n))), range(500)))
        assert [len(list(runtime.session(str(n)).history())) for n in range(5)] == [100] * 5


def test_a_closed_runtime_says_so(runtime):
    runtime.close()
    with pytest.raises(Closed):
        runtime.session("s").append(user())


def test_a_callback_that_raises_or_calls_the_session_harms_nothing(data):
    seen = []

    def committed(event):
        seen.append((event.kind, len(list(runtime.session(event.session_id).history()))))
        raise SystemExit

    def summarised(event):
        seen.append((event.kind, runtime.session(event.session_id).append(user("noted")).added))

    with Runtime(data, on_committed=committed, on_summarised=summarised) as runtime:
        runtime.session("s").append(turns(1))
        runtime.session("s").commit().wait()
        eventually(lambda: len(seen) == 2)
        assert seen == [("committed", 2), ("summarised", 1)]
        assert list(runtime.session("s").history()) == [*turns(1), user("noted")]


def test_a_forked_child_starts_its_own_actors(data):
    code = """if True:
        import os, sys
        from turnkeep import Runtime
        session = Runtime(sys.argv[1]).session("s")
        session.append({"role": "user", "content": "parent"})
        children = []
        for n in range(3):
            if not (pid := os.fork()):
                session.append({"role": "user", "content": f"child {n}"})
                session.commit().wait(20)
                os._exit(0)
            children.append(pid)
        print([os.waitpid(pid, 0)[1] for pid in children], len(list(session.history())))
    """
    assert python(code, data, stdout=subprocess.PIPE).communicate()[0] == "[0, 0, 0] 4\n"


def test_it_is_a_silent_guest_that_never_keeps_the_process_alive(data):
    code = """if True:
        import signal, sys, threading
        before = [signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM)]
        from turnkeep import Runtime
        calling = threading.Event()
        session = Runtime(sys.argv[1], summariser=lambda r: calling.set() or threading.Event().wait()).session("s")
        session.append({"role": "user", "content": "hi"})
        session.commit()
        calling.wait()
        assert before == [signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM)]
    """
    process = python(code, data, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert (process.communicate(timeout=60)[0], process.returncode) == ("", 0)
