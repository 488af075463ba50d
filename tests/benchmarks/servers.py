"""The daemon against OpenViking 0.5.2, which does not sync. Both get the same requests from the same plain client.

OPENVIKING_SERVER names its `openviking-server`; `make bench` installs one in an environment of its own.
"""

import http.client
import itertools
import json
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
from timing import HEADING, chat, faster, in_turns, median, once, scratch, together, within

from support.daemon import eventually
from support.fake_model import FakeModel

SESSIONS = "/api/v1/sessions"


class Model(BaseHTTPRequestHandler):
    """OpenViking does not start without a chat model and an embedding model."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"]))).get("input", "")
        vectors = [{"index": n, "embedding": [0.125] * 64} for n in range(len(asked) if type(asked) is list else 1)]
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "{}"}}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        body = json.dumps({"id": "x", "model": "fake", "data": vectors, "choices": [choice], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Client:
    def __init__(self, port, headers=None):
        self.headers = {"Content-Type": "application/json"} | (headers or {})
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)

    def send(self, method, path, body=None):
        """The time to decode a reply is the client's, so it is left out."""
        self.connection.request(method, path, body, self.headers)
        response = self.connection.getresponse()
        data = response.read()
        assert response.status == 200, data
        return data

    def appender(self, session):
        return lambda body: self.send("POST", f"{SESSIONS}/{session}/messages", body)

    def batcher(self, session):
        return lambda body: self.send("POST", f"{SESSIONS}/{session}/messages/batch", body)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def turnkeep_command(folder, port, model_url):
    return [Path(sys.executable).with_name("turnkeep"), "serve", "--data", folder / "data", "--port", str(port)]


def openviking_command(folder, port, model_url):
    model = {"provider": "openai", "api_base": model_url, "api_key": "none", "model": "fake"}
    off = {"enabled": False}
    observability = dict.fromkeys(("metrics", "traces", "logs", "usage_audit"), off)
    config = {
        "server": {"host": "127.0.0.1", "port": port, "usage_reporter": off, "observability": observability},
        "storage": {"workspace": str(folder / "data")},
        "telemetry": {"tracer": off},
        "vlm": model,
        "embedding": {"dense": model | {"dimension": 64, "input": "text"}},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return [os.path.abspath(os.environ["OPENVIKING_SERVER"]), "--config", folder / "config.json"]


@contextmanager
def running(command, model_url):
    """Yields the port, the seconds until it was healthy, and its process."""
    quiet = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
    with scratch() as folder, (folder / "log").open("w") as log:
        words, started = command(folder, port := free_port(), model_url), time.perf_counter()
        process = subprocess.Popen(words, cwd=folder, env=os.environ | quiet, stdout=log, stderr=log)
        try:
            while True:
                assert process.poll() is None and time.perf_counter() < started + 120, (folder / "log").read_text()
                with suppress(OSError):
                    Client(port).send("GET", "/health")
                    break
                time.sleep(0.01)
            yield port, time.perf_counter() - started, process
        finally:
            process.kill()  # its children end with it
            process.wait()


def megabytes(process):
    """Of the whole server. What a child shares with its parent is counted once."""
    parent = psutil.Process(process.pid)
    own = sum(child.memory_full_info().uss for child in parent.children(recursive=True))
    return (parent.memory_info().rss + own) / 2**20


def commit(client, session):
    """Returns its task's path."""
    return (
        "/api/v1/tasks/" + json.loads(client.send("POST", f"{SESSIONS}/{session}/commit", b"{}"))["result"]["task_id"]
    )


def wait_for(client, task, pause=0.1):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        if json.loads(client.send("GET", task))["result"]["status"] in ("completed", "failed"):
            return
        time.sleep(pause)


def neighbour(port, session, has_begun, stop):
    """Appends 200 messages, commits, waits for the summary and searches, over and over."""
    client = Client(port)
    for batch in itertools.cycle([json.dumps({"messages": chat(200, n * 200)}).encode() for n in range(40)]):
        client.batcher(session)(batch)
        wait_for(client, commit(client, session), 0.01)
        client.send("GET", f"{SESSIONS}/{session}/search?q=refund+status")
        has_begun.set()
        if stop.is_set():
            return


def stranger(port, session, has_begun, stop):
    """Keeps a core busy, and never calls the daemon."""
    has_begun.set()
    while not stop.is_set():
        sum(range(100_000))


def append_p99(port, names, neighbours, work=neighbour):
    """One append each millisecond. The neighbours are processes, so that they do not slow the client that measures."""
    context = multiprocessing.get_context("spawn")
    stop, begun = context.Event(), [context.Event() for _ in range(neighbours)]
    others = [context.Process(target=work, args=(port, next(names), event, stop), daemon=True) for event in begun]
    for other in others:
        other.start()
    assert all(event.wait(120) for event in begun)
    append, times = Client(port, {"X-Turnkeep-User": "quiet"}).appender(next(names)), []
    for body in [json.dumps(message).encode() for message in chat(1500)]:
        time.sleep(0.001)
        times.append(once(append, body))
    stop.set()
    for other in others:
        other.join()
        assert other.exitcode == 0
    return statistics.quantiles(times, n=100)[98]


def busy_and_quiet():
    names = map("s{}".format, itertools.count())
    with running(turnkeep_command, None) as (port, _, _):
        measure = partial(append_p99, port, names)
        return in_turns(3, partial(measure, 2), partial(measure, 0), partial(measure, 2, stranger))


def request_process_megabytes():
    """Once a chat model has been called, and an embedding model for the messages and for a query."""

    def command(folder, port, model_url):
        models = ["--model", model.name, "--embedding-model", model.name]
        return [*turnkeep_command(folder, port, model_url), *models, "--model-url", model_url, "--model-key", "none"]

    with FakeModel() as model, running(command, model.url) as (port, _, process):
        client = Client(port)
        client.batcher("s")(json.dumps({"messages": chat(100)}).encode())
        task = commit(client, "s")
        eventually(lambda: json.loads(client.send("GET", task))["result"]["status"] == "completed", 300)
        assert json.loads(client.send("GET", f"{SESSIONS}/s/search?q=refund"))["result"]["hits"]
        assert any(request.body.get("input") == ["refund"] for request in model.requests)
        return psutil.Process(process.pid).memory_info().rss / 2**20


def measure(command, model_url):
    singles = [json.dumps(message).encode() for message in chat(200)]
    batches = [json.dumps({"messages": chat(100, n * 100)}).encode() for n in range(10)]
    names, found, starts = map("s{}".format, itertools.count()), {}, []
    for _ in range(2):
        with running(command, model_url) as (_, seconds, _):
            starts.append(seconds)
    with running(command, model_url) as (port, seconds, process):
        found["healthy"], client = statistics.median([*starts, seconds]), Client(port)
        client.appender(next(names))(singles[0])
        time.sleep(3)
        found["memory"], client = megabytes(process), Client(port)

        def filled():
            list(map(client.batcher(name := next(names)), batches))
            return name

        def commits(*, are_spaced):
            """Back to back, each but the first runs beside the Phase 2 of those before it."""
            tasks, times = [], []
            for name in [filled() for _ in range(8)]:
                times.append(once(lambda name: tasks.append(commit(client, name)), name))
                if are_spaced:
                    wait_for(client, tasks[-1])
            for task in tasks:
                wait_for(client, task)
            return statistics.median(times[1:])

        found["append"] = statistics.median(median(client.appender(next(names)), singles[:100]) for _ in range(5))
        found["append at 1,000"] = median(client.appender(filled()), singles)
        found["batch"] = statistics.median(median(client.batcher(next(names)), batches[:3]) for _ in range(7))
        path = f"{SESSIONS}/{filled()}/context?token_budget=1000000"
        assert len(json.loads(client.send("GET", path))["result"]["messages"]) == 1000
        found["context"] = median(lambda _: client.send("GET", path), range(40))
        found["commit"] = commits(are_spaced=True)
        found["commits"] = commits(are_spaced=False)
        appenders = [Client(port).appender(next(names)) for _ in range(16)]
        found["clients"] = together([lambda a=a: list(map(a, singles[:100])) for a in appenders]) / 1600
    return found


def run():
    if not os.environ.get("OPENVIKING_SERVER"):
        return []
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{model.server_port}/v1"
        ours, theirs = measure(turnkeep_command, url), measure(openviking_command, url)
        model.shutdown()
    works = (
        ("append", "Append", 10),
        ("append at 1,000", "Append at 1,000 live messages", 20),
        ("clients", "16 clients, per append", 10),
        ("batch", "Batch of 100", 3),
        ("context", "Context of 1,000 messages", 30),
        ("commit", "Commit of 1,000 messages, alone", 5),
        ("commits", "Commit of 1,000 messages, back to back", 3),
        ("healthy", "Time to healthy", 6),
    )
    rows = [faster(work, ours[key], theirs[key], target) for key, work, target in works]
    memory = faster(
        "Idle memory of all processes, after one append", ours["memory"], theirs["memory"], 2.5, "{:.0f} MB".format
    )
    busy, quiet, floor = busy_and_quiet()
    with_models = request_process_megabytes()
    verdict = "150 MB" if with_models <= 150 else "150 MB, missed"
    return [
        HEADING,
        *rows,
        memory,
        ("Memory of the request process, with models set", f"{with_models:.0f} MB", "", "", verdict),
        within("Append p99 while others commit, summarise and index, against quiet", busy, quiet, 2),
        within("  floor: beside two busy loops that never call the daemon", floor, quiet),
    ]
