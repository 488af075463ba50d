"""Real signals at random moments of a host's calls. Run it as `python -m support.interrupts FOLDER COUNT SEED`."""

import faulthandler
import os
import random
import signal
import sys
import threading
from collections import defaultdict
from contextlib import suppress

from turnkeep import Runtime, TurnkeepError
from turnkeep.maintenance import doctor

NAMES = ("a", "b", "c")


def interrupt(*_):
    raise KeyboardInterrupt


def survive(data, count, seed):
    rng = random.Random(seed)
    signal.signal(signal.SIGALRM, interrupt)
    sys.unraisablehook = lambda _: None  # Python drops an interrupt that comes inside a finaliser
    descriptors = len(os.listdir("/dev/fd"))
    runtime = Runtime(data, max_resident=2, ask_timeout_seconds=20)
    sessions = {name: runtime.session(name) for name in NAMES}
    acknowledged = defaultdict(list)
    stop = threading.Event()
    failures = []

    def append(name):
        ids = sessions[name].append({"role": "user", "content": "a few words"}).message_ids
        acknowledged[name] += ids

    def rival():
        """Keeps a session busy, so that the interrupted thread has to use its mailbox."""
        while not stop.wait(0.003):
            try:
                sessions["a"].info()
            except TurnkeepError as error:
                failures.append(error)

    calls = [
        *[append] * 8,
        *[lambda name: sessions[name].context(500)] * 3,
        lambda name: sessions[name].commit(),
        lambda name: sessions[name].search("words"),
    ]
    for call in calls:
        call("a")  # so that no import is interrupted
    thread = threading.Thread(target=rival)
    thread.start()
    kept = []  # as a prompt keeps the last traceback
    interrupts = 0
    while interrupts < count:
        faulthandler.dump_traceback_later(60, exit=True)
        name = rng.choice(NAMES)
        if len(acknowledged[name]) > 20 and name != "a":
            sessions[name].delete()
            acknowledged[name].clear()
        call = rng.choice(calls)
        if rng.random() < 0.5:
            sessions[name].info()  # so that the interrupt finds a warm session too
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, 10 ** rng.uniform(-5.3, -2))
                call(name)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt as error:
            kept = [*kept[-20:], error]
            interrupts += 1
    stop.set()
    thread.join()
    assert not failures, failures

    with Runtime(data) as other:
        for name in NAMES:
            append(name)
            pages = list(other.session(name).pages())
            stored = [id for page in pages for id in page.message_ids]
            wanted = set(acknowledged[name])
            assert [id for id in stored if id in wanted] == acknowledged[name]
            assert not pages[-1].gaps
            sessions[name].wait()
        assert other.search("words")
    assert doctor(runtime, fix=True).healthy
    runtime.close()
    for thread in threading.enumerate():
        with suppress(RuntimeError):  # this thread, or one whose start was interrupted
            thread.join(1)
    print(interrupts, threading.active_count() - 1, len(os.listdir("/dev/fd")) - descriptors)


if __name__ == "__main__":
    survive(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
