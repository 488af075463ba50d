"""Calls to a model when runtimes close and processes exit, and the order in which users' calls start."""

import asyncio
import queue
import subprocess
import threading

import pytest

from support.chat import python, states, turns
from support.daemon import eventually
from turnkeep import AsyncRuntime, InvalidArgument, Runtime, Timeout


class Slow:
    """A summariser that answers one call for each `let_through`."""

    def __init__(self):
        self.calls = queue.SimpleQueue()
        self._permits = threading.Semaphore(0)

    def __call__(self, request):
        self.calls.put(request.transcript)
        self._permits.acquire()
        return {"facts": ["It was slow."]}

    def next_call(self):
        return self.calls.get(timeout=30)

    def let_through(self, count=1):
        self._permits.release(count)


@pytest.fixture
def slow():
    slow = Slow()
    yield slow
    slow.let_through(1000)


def commit(runtime, name="s", text="Hello.", **owner):
    session = runtime.session(name, **owner)
    session.append({"role": "user", "content": text})
    session.commit()
    return session


def test_a_call_in_flight_at_close_is_published_and_not_repeated_and_no_other_begins(data, slow):
    called_back = []
    with Runtime(data, summariser=slow, on_summarised=called_back.append) as first:
        commit(first)
        commit(first)
        slow.next_call()
    for _ in range(3):
        with Runtime(data, summariser=slow) as runtime, pytest.raises(Timeout):
            runtime.session("s").wait(0.1)
    slow.let_through()
    eventually(lambda: not first.engine.supervisor.resident() and len(first.engine.supervisor.actors()) == 1)
    with Runtime(data, summarise=False) as reader:
        assert states(reader.session("s")) == ["completed", "pending"]
    assert slow.calls.empty() and not called_back


def test_runtimes_that_each_live_for_one_request_make_the_call_once(data, slow):
    with Runtime(data, summarise=False) as reader:
        session = commit(reader)
        for n in range(30):
            with Runtime(data, summariser=slow) as runtime:
                runtime.session("s").append(turns(1, start=n))
        slow.next_call()
        slow.let_through()
        session.wait(30)
    assert slow.calls.empty()


def test_an_answer_that_comes_after_close_waits_for_a_busy_session(data, slow):
    with Runtime(data, summariser=slow) as first:
        key = commit(first).key
        slow.next_call()
    [archiver] = [actor for actor in first.engine.supervisor.actors() if getattr(actor, "key", None) == key]
    eventually(lambda: not archiver.mailbox.pending)
    with first.engine.store.archives(key).steady():
        slow.let_through()
        eventually(lambda: not archiver.waits_for_model and not archiver.mailbox.pending)
    archiver.stopped.reply.get(timeout=30)
    with Runtime(data, summarise=False) as reader:
        assert states(reader.session("s")) == ["completed"]


def test_calls_that_had_not_begun_at_close_are_left_to_the_next_runtime(data, slow):
    with Runtime(data, summariser=slow) as first:
        for n in range(12):
            commit(first, f"s{n}")
        for _ in range(8):
            slow.next_call()
    with Runtime(data) as second:
        eventually(lambda: sum(states(second.session(f"s{n}")) == ["completed"] for n in range(12)) == 4)
    assert slow.calls.empty()


EXITS_FIRST = """if True:
    import sys, threading
    from turnkeep import Runtime
    calling = threading.Event()
    def never_answers(request):
        calling.set()
        threading.Event().wait()
    with Runtime(sys.argv[1], summariser=never_answers) as runtime:
        assert calling.wait(30)
"""


def test_calls_cut_short_by_exits_are_counted_and_then_the_built_in_summariser_stands_in(data, slow):
    with Runtime(data, summarise=False) as reader:
        session = commit(reader)
        commit(reader)
        for earlier in range(3):
            with python(EXITS_FIRST, data, stdout=subprocess.DEVNULL) as process:
                assert process.wait(60) == 0
            assert session.archives()[0].attempts == earlier
        assert "process ended" in session.info().last_error
        Runtime(data, summariser=slow).close(wait_seconds=30)
        assert [(one.degraded, "process ended" in one.error) for one in session.archives()] == [(True, True)] * 2
    assert slow.calls.empty()


def test_a_host_can_wait_at_close_for_a_backlog_but_no_longer_than_it_says(data, slow):
    runtime = Runtime(data, summariser=slow)
    with pytest.raises(InvalidArgument, match="wait_seconds"):
        runtime.close(wait_seconds=True)
    slow.let_through(4)
    for name in "aabb":
        commit(runtime, name)
    runtime.close(wait_seconds=30)
    with Runtime(data, summariser=slow) as runtime:
        assert [states(runtime.session(name)) for name in "ab"] == [["completed"] * 2] * 2
        commit(runtime, "never")
        runtime.close(wait_seconds=0.1)


def test_an_async_host_can_wait_at_close_while_its_loop_runs(data, slow):
    async def main():
        runtime = AsyncRuntime(data, summariser=slow)
        await runtime.session("s").append(turns(1))
        await runtime.session("s").commit()
        asyncio.get_running_loop().call_later(0.1, slow.let_through)
        await runtime.close(wait_seconds=30)

    asyncio.run(main())
    with Runtime(data, summarise=False) as reader:
        assert states(reader.session("s")) == ["completed"]


def test_users_take_turns(data, slow):
    with Runtime(data, summariser=slow) as runtime:
        for n in range(50):
            commit(runtime, f"s{n}", user="ada")
        for _ in range(8):
            slow.next_call()
        key = commit(runtime, text="From bob.", user="bob").key
        actors = runtime.engine.supervisor.actors
        eventually(lambda: any(getattr(actor, "waits_for_model", False) and actor.key == key for actor in actors()))
        started = []
        for _ in range(2):
            slow.let_through()
            started.append(slow.next_call())
        assert any("From bob." in transcript for transcript in started)
