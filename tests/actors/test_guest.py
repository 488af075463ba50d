"""turnkeep lives in its host's process: it survives the host's interrupts and forks, and gives back what it takes."""

import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from psycopg_pool import ConnectionPool

from turnkeep import Runtime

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


def test_the_thread_that_gets_interrupts_never_enters_the_pool_of_connections(postgres_url, monkeypatch):
    takers = set()
    take = ConnectionPool.getconn

    def noting_the_thread(*arguments):
        takers.add(threading.current_thread())
        return take(*arguments)

    monkeypatch.setattr(ConnectionPool, "getconn", noting_the_thread)
    with Runtime(postgres_url) as runtime:
        session = runtime.session("s")
        session.append({"role": "user", "content": "Hello"})
        session.commit().wait()
        assert session.search("Hello")
    assert takers and threading.main_thread() not in takers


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


def test_a_fork_waits_for_an_import_in_the_middle_of_the_first_call(tmp_path):
    (tmp_path / "late.py").write_text("import __main__\n__main__.importing.set()\n__main__.forking.wait()\nwhole = 1")
    script = """
import os, sys, threading
from turnkeep.core import forks
from turnkeep.core.summary.guest_litellm import as_guest
sys.path.append(sys.argv[1])
forks.AWAIT_SECONDS = 300
importing, forking = threading.Event(), threading.Event()
def call():
    with as_guest("openai/any"):
        import late
        from concurrent.futures import ThreadPoolExecutor
        ThreadPoolExecutor().submit(int)  # as litellm does; it needs a lock that a fork also takes
threading.Thread(target=call).start()
importing.wait()
os.register_at_fork(before=forking.set)
if os.fork() == 0:
    os._exit(getattr(sys.modules["late"], "whole", 0))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run("-c", script, tmp_path) == ["1"]


def test_a_child_does_not_read_its_answers_from_its_parents_connection_to_the_model():
    script = """
import json, os, threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from turnkeep.core.summary.guest_litellm import as_guest
class SaysThePort(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        message = {"role": "assistant", "content": str(self.client_address[1])}
        body = json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
server = ThreadingHTTPServer(("127.0.0.1", 0), SaysThePort)
threading.Thread(target=server.serve_forever, daemon=True).start()
def call():
    url = f"http://127.0.0.1:{server.server_port}"
    with as_guest("openai/any") as litellm:
        reply = litellm.completion("openai/any", [{"role": "user", "content": "Hi"}], api_base=url, api_key="key")
    print(reply.choices[0].message.content, flush=True)
call()
if os.fork() == 0:
    call()
    os._exit(0)
os.wait()
"""
    parents_port, childs_port = run("-c", script)
    assert childs_port != parents_port


def test_no_codec_is_left_for_a_background_thread_to_import(data):
    script = """
import sys
from turnkeep import Runtime
with Runtime(sys.argv[1]) as runtime:
    before = set(sys.modules)
    session = runtime.session("s")
    session.append({"role": "user", "content": "Hello"})
    session.commit().wait()
    session.context()
    session.redact("Hellö")
print(*(name for name in set(sys.modules) - before if name.startswith("encodings.")))
"""
    assert run("-c", script, data) == []


def test_only_one_module_arranges_fork_safety():
    sources = [path for name in ("core", "actors", "api") for path in (TESTS.parent / name).rglob("*.py")]
    arranging = [path.name for path in sources if re.search(r"register_at_fork|getpid", path.read_text())]
    assert arranging == ["forks.py"]
