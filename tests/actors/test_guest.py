"""turnkeep lives in its host's process: it survives the host's interrupts and forks, and gives back what it takes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


def run(*arguments):
    """In a process of its own, since it counts threads and descriptors, or takes signals."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_random_interrupts_wedge_nothing_and_lose_nothing(data):
    interrupts, threads, descriptors = map(int, run("-m", "support.interrupts", data, 300, 1))
    assert interrupts == 300
    assert threads <= 1  # the standard library can strand a thread whose start is interrupted
    assert descriptors == 0


@pytest.mark.skipif(sys.platform != "linux", reason="inotify")
def test_opening_and_closing_leaks_no_descriptor(data):
    script = """
import os, sys
from turnkeep import Runtime
before = len(os.listdir("/dev/fd"))
for _ in range(100):
    Runtime(sys.argv[1]).close()
print(len(os.listdir("/dev/fd")) - before)
"""
    assert run("-c", script, data) == ["0"]


def test_a_dropped_runtime_gives_back_its_threads_once_its_sessions_have_gone_too(data):
    script = """
import gc, sys, threading
from turnkeep import Runtime
gc.disable()
sessions = [Runtime(sys.argv[1]).session("s") for _ in range(5)]
gc.collect()
print([session.append({"role": "user", "content": "Hello"}).message_count for session in sessions][-1])
del sessions
for _ in range(3):  # a thread that is closing a runtime may start another
    for thread in set(threading.enumerate()) - {threading.main_thread()}:
        thread.join(60)
print(threading.active_count())
"""
    assert run("-c", script, data) == ["5", "1"]


def test_only_one_module_arranges_fork_safety():
    sources = [path for name in ("core", "actors", "api") for path in (TESTS.parent / name).rglob("*.py")]
    arranging = [path.name for path in sources if re.search(r"register_at_fork|getpid", path.read_text())]
    assert arranging == ["forks.py"]
