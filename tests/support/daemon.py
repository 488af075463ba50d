"""A real `turnkeep serve` process on a free loopback port."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from urllib.parse import quote

import httpx

from turnkeep.waiting import pauses

_START_SECONDS = 60


class Daemon:
    """`env` is added to this process's own. After `kill` or `stop`, `start` uses the same port again."""

    def __init__(self, data, *arguments, env=None, port=0):
        self.data, self.arguments, self.env, self.port = data, arguments, env or {}, port
        self.process = self.http = None
        self._lines = []

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        """Returns once /health answers."""
        command = ["serve", "--data", str(self.data), "--port", str(self.port), *self.arguments]
        self.process = subprocess.Popen(
            [sys.executable, "-c", "from turnkeep.cli import main; main()", *command],
            env=os.environ | {name: str(value) for name, value in self.env.items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        listening, settled = threading.Event(), threading.Event()
        self._reader = threading.Thread(target=self._read, args=(self.process, listening, settled), daemon=True)
        self._reader.start()
        settled.wait(_START_SECONDS)
        if not listening.is_set():
            self.kill()
            raise RuntimeError(f"the daemon did not start:\n{self.log()}")
        self.http = httpx.Client(base_url=self.url, timeout=_START_SECONDS, trust_env=False)
        self.http.get("/health").raise_for_status()
        return self

    def kill(self):
        """As a crash would."""
        return self._end(signal.SIGKILL)

    def stop(self):
        """Sends SIGTERM, and returns the exit status."""
        return self._end(signal.SIGTERM)

    def log(self):
        """All that it has printed, over every start."""
        return "".join(self._lines)

    def _end(self, number):
        self.process.send_signal(number)
        status = self.process.wait(_START_SECONDS)
        self._reader.join(_START_SECONDS)
        if self.http:
            self.http.close()
        return status

    def _read(self, process, listening, settled):
        with process.stdout:
            for line in process.stdout:
                self._lines.append(line)
                if '"event": "listening"' in line:
                    self.port = int(json.loads(line)["url"].rpartition(":")[2])
                    listening.set()
                    settled.set()
        settled.set()


def session_path(session_id):
    return "/api/v1/sessions/" + quote(session_id, safe="").replace(".", "%2E")


def result(response):
    assert response.status_code == 200, response.text
    assert response.json()["status"] == "ok"
    return response.json()["result"]


def refusal(response):
    """The status and the code."""
    assert response.json()["status"] == "error", response.text
    return response.status_code, response.json()["error"]["code"]


def eventually(look, timeout=60):
    """The first true value of `look()`. For a state that raises no event to wait on."""
    for pause in pauses(timeout):
        time.sleep(pause)
        if found := look():
            return found
    raise AssertionError(f"still not so after {timeout} s")


def settled(http, path):
    eventually(lambda: not result(http.get(path))["uncovered_archives"])
