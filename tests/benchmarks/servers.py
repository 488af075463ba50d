"""The daemon against OpenViking 0.5.2, which does not sync. Both get the same requests from the same plain client.

OPENVIKING_SERVER names its `openviking-server`; `make bench` installs one in an environment of its own.
"""

import http.client
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from timing import HEADING, chat, faster, median, once, scratch, together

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
    def __init__(self, port):
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)

    def send(self, method, path, body=None):
        """The time to decode a reply is the client's, so it is left out."""
        self.connection.request(method, path, body, {"Content-Type": "application/json"})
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
            process.kill()
            process.wait()


def megabytes(process):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.pid)])) / 1024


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

        def commit(name):
            replies = []
            seconds = once(lambda: replies.append(client.send("POST", f"{SESSIONS}/{name}/commit", b"{}")))
            task = json.loads(replies[0])["result"]["task_id"]
            for _ in range(300):  # so that Phase 2 does not slow the next one
                if json.loads(client.send("GET", f"/api/v1/tasks/{task}"))["result"]["status"] in (
                    "completed",
                    "failed",
                ):
                    break
                time.sleep(0.1)
            return seconds

        found["append"] = statistics.median(median(client.appender(next(names)), singles[:100]) for _ in range(5))
        found["append at 1,000"] = median(client.appender(filled()), singles)
        found["batch"] = statistics.median(median(client.batcher(next(names)), batches[:3]) for _ in range(7))
        path = f"{SESSIONS}/{filled()}/context?token_budget=1000000"
        assert len(json.loads(client.send("GET", path))["result"]["messages"]) == 1000
        found["context"] = median(lambda _: client.send("GET", path), range(40))
        found["commit"] = statistics.median(commit(filled()) for _ in range(5))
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
        ("batch", "Batch of 100", 2),
        ("context", "Context of 1,000 messages", 20),
        ("commit", "Commit of 1,000 messages", 5),
        ("healthy", "Time to healthy", 6),
    )
    rows = [faster(work, ours[key], theirs[key], target) for key, work, target in works]
    memory = faster("Idle memory, after one append", ours["memory"], theirs["memory"], 2.5, "{:.0f} MB".format)
    return [HEADING, *rows, memory]
