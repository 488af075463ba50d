"""A loopback OpenAI-compatible model that answers the summariser's schema, and misbehaves on request.

    with FakeModel(window=4096) as model:
        ModelSummariser(model.name, url=model.url, key="none", window=4096)
        model.fail(503, times=2)      # also stall(), truncate(), blank(), answer(text); recover() ends them all
        model.wait_for(3)             # until the third request has arrived

Each `FACT-xxx` in the prompt goes into the overview and the checkpoint. Each `REMEMBER-xxx` in a new message becomes a
memory that cites it. A request with no schema gets a plain reply, so an agent's own calls can come here too.
"""

import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from turnkeep.core.messages import tokens

ERROR_TEXT = "FAKE-MODEL-ERROR"  # in every error body, beside the caller's key, so that tests can look for leaks
MEANINGS = ({"peanuts", "snack"}, {"seasick", "cruise"})  # as embeddings, texts are alike if they have words of one

_FACT = re.compile(r"FACT-\w+(?:-\w+)*")
_LABEL_OR_MEMORY = re.compile(r"^\[m(\d+)\]|(REMEMBER-\w+(?:-\w+)*)", re.MULTILINE)


@dataclass
class Request:
    path: str
    headers: dict
    body: dict
    status: int | None = None  # once answered

    @property
    def prompt(self):
        contents = (message.get("content") or "" for message in self.body.get("messages", ()))
        contents = [*contents, *self.body.get("input", ())]
        return "\n".join(content if isinstance(content, str) else json.dumps(content) for content in contents)

    @property
    def tokens(self):
        """What it takes of a window: the prompt, and the room asked for the reply."""
        return tokens.count(self.prompt) + (self.body.get("max_tokens") or self.body.get("max_completion_tokens") or 0)

    @property
    def schema(self):
        return self.body.get("response_format", {}).get("json_schema", {}).get("schema")


@dataclass
class _Rule:
    action: str
    value: object
    times: int | None
    when: str


class FakeModel:
    """Each misbehaviour applies to the next `times` requests (all, if None) whose prompt holds `when`."""

    name = "openai/fake"

    def __init__(self, window=None):
        self.window = window
        self.requests = []
        self.headers = {}  # of every answer, such as Retry-After
        self._rules = []
        self._stalls = []
        self._changed = threading.Condition()

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self.recover()
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    def fail(self, status=500, times=None, when="", reason="something went wrong"):
        self._add("fail", (status, reason), times, when)

    def truncate(self, times=None, when=""):
        """A plausible answer, holding TRUNCATED-ANSWER, that stopped at the output limit."""
        self._add("truncate", None, times, when)

    def blank(self, times=None, when=""):
        self.answer("", times, when)

    def answer(self, content, times=None, when=""):
        """Exactly this text, or this value as JSON."""
        self._add("answer", content if isinstance(content, str) else json.dumps(content), times, when)

    def stall(self, times=None, when=""):
        """Holds requests until `release()`. They are then answered as if they had just come."""
        self._stalls.append(gate := threading.Event())
        self._add("stall", gate, times, when)

    def release(self):
        with self._changed:
            self._rules = [rule for rule in self._rules if rule.action != "stall"]
        for gate in self._stalls:
            gate.set()

    def recover(self):
        with self._changed:
            self._rules = []
        self.release()

    def wait_for(self, count, timeout=60):
        """Returns the `count`th request, counting from 1, once it has arrived."""
        with self._changed:
            arrived = self._changed.wait_for(lambda: len(self.requests) >= count, timeout)
        assert arrived, f"expected {count} requests, but {len(self.requests)} came"
        return self.requests[count - 1]

    def _add(self, *rule):
        with self._changed:
            self._rules.append(_Rule(*rule))

    def _take(self, request, stall):
        with self._changed:
            for rule in self._rules:
                if (rule.action == "stall") == stall and rule.times != 0 and rule.when in request.prompt:
                    rule.times = rule.times and rule.times - 1
                    return rule
        return None

    def _respond(self, request):
        with self._changed:
            self.requests.append(request)
            # Decided before waiters wake, so that what they order next cannot reach this request.
            stall = self._take(request, stall=True)
            rule = None if stall else self._take(request, stall=False)
            self._changed.notify_all()
        if stall:
            stall.value.wait()
            rule = self._take(request, stall=False)
        action = rule and rule.action
        if action == "fail":
            status, reason = rule.value
            return status, _error(request, reason)
        if request.path.endswith("/embeddings"):
            return 200, _embeddings(request.body["input"])
        if self.window and request.tokens > self.window:
            return 400, _error(request, f"This model's maximum context length is {self.window} tokens")
        content = rule.value if action == "answer" else _answer(request, action == "truncate")
        message = {"role": "assistant", "content": content}
        usage = {"prompt_tokens": tokens.count(request.prompt), "completion_tokens": tokens.count(content)}
        return 200, {
            "id": f"chatcmpl-{len(self.requests)}",
            "object": "chat.completion",
            "created": 0,
            "model": request.body.get("model", "fake"),
            "choices": [
                {"index": 0, "message": message, "finish_reason": "length" if action == "truncate" else "stop"}
            ],
            "usage": {**usage, "total_tokens": sum(usage.values())},
        }


def _embeddings(texts):
    data = []
    for index, text in enumerate(texts):
        words = set(re.findall(r"\w+", text.lower()))
        vector = [float(bool(words & meaning)) for meaning in MEANINGS]
        data.append({"object": "embedding", "index": index, "embedding": [*vector, float(not any(vector))]})
    return {"object": "list", "model": "fake", "data": data, "usage": {"prompt_tokens": 1, "total_tokens": 1}}


def _error(request, reason):
    return {"error": {"message": f"{ERROR_TEXT}: {reason} ({request.headers.get('authorization')})", "type": "error"}}


def _answer(request, truncated):
    if not request.schema:
        return "Understood."
    wanted = request.schema["properties"]
    facts = ["TRUNCATED-ANSWER"] * truncated + list(dict.fromkeys(_FACT.findall(request.prompt)))
    lines = [" ".join(facts[start : start + 8]) for start in range(0, len(facts), 8)]
    memories, label = {}, None
    for new_label, marker in _LABEL_OR_MEMORY.findall(request.prompt):
        label = new_label or label
        if marker and label:
            kind = wanted["memories"]["items"]["properties"]["type"]["enum"][0] if "memories" in wanted else ""
            memories.setdefault(marker, {"type": kind, "text": marker, "sources": [int(label)], "date": ""})
    known = {
        "facts": lines,
        "done": ["The conversation went on."],
        "checkpoint": "\n".join(lines) or "The work went on.",
        "memories": list(memories.values()),
    }
    return json.dumps({key: known.get(key, []) for key in wanted})


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = Request(self.path, {name.lower(): value for name, value in self.headers.items()}, body)
        request.status, answer = self.server.model._respond(request)
        data = json.dumps(answer).encode()
        with suppress(ConnectionError):  # a caller that timed out has gone
            self.send_response(request.status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            for name, value in self.server.model.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass
