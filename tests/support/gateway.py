"""A daemon in front of a FakeProvider, and a plain agent that speaks each protocol to it."""

import json
import uuid
from collections import defaultdict
from contextlib import contextmanager

from support import provider_rules as rules
from support.daemon import Daemon, result, session_path
from support.fake_provider import FakeProvider, Reply

FORMATS = ("openai", "responses", "anthropic")
PATHS = {"openai": "/v1/chat/completions", "responses": "/v1/responses", "anthropic": "/v1/messages"}
PROVIDER_KEY = "sk-of-the-provider"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = {
    "openai": [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}],
    "responses": [{"type": "function", "name": "read", "parameters": SCHEMA}],
    "anthropic": [{"name": "read", "input_schema": SCHEMA}],
}


@contextmanager
def gateway(data, *arguments, window=None, env=None):
    with FakeProvider(window, counts=True) as provider:
        upstreams = ("--openai-upstream", provider.url, "--anthropic-upstream", provider.root)
        with Daemon(data, *upstreams, *arguments, env=env) as daemon:
            yield daemon, provider


def working(steps_in_a_turn=10):
    """A script that calls `read` so many times, then answers, and so on."""
    counts = defaultdict(int)

    def script(request):
        counts[request.format] += 1
        number = counts[request.format]
        if number % (steps_in_a_turn + 1) == 0:
            return Reply(f"Done, after request {number}.")
        return Reply(f"Reading file {number}.", [("read", {"path": f"src/file_{number}.py"})])

    return script


def file_text(path, lines=8):
    return "\n".join(f"{path} line {n}: the handler checks the order and returns its status" for n in range(lines))


def user(text):
    return {"role": "user", "content": text}


def answers_to(format, reply, lines=8):
    """The messages that answer the calls in `reply`, which is a list of messages."""
    if format == "openai":
        calls = [(call["id"], call["function"]["arguments"]) for call in reply[0].get("tool_calls") or ()]
        return [{"role": "tool", "tool_call_id": id, "content": file_text(_path(a), lines)} for id, a in calls]
    if format == "responses":
        calls = [(item["call_id"], item["arguments"]) for item in reply if item["type"] == "function_call"]
        return [
            {"type": "function_call_output", "call_id": id, "output": file_text(_path(a), lines)} for id, a in calls
        ]
    calls = [(block["id"], block["input"]["path"]) for block in reply[0]["content"] if block["type"] == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": id, "content": file_text(path, lines)} for id, path in calls]
    return [{"role": "user", "content": results}] if results else []


def _path(arguments):
    return json.loads(arguments)["path"]


def history(daemon, session_id, format, headers=None):
    path = f"{session_path(session_id)}/messages"
    return result(daemon.http.get(path, params={"format": format, "limit": 10_000}, headers=headers))["messages"]


def repeated_share(requests):
    """The share of all tokens that a request has in common with the start of the one before."""
    repeated = 0
    before = []
    for request in requests:
        blocks = [_unmarked(block) for message in request.messages for block in _blocks(message)]
        same = next(
            (at for at, pair in enumerate(zip(before, blocks, strict=False)) if pair[0] != pair[1]), len(before)
        )
        if before:
            repeated += request.tokens - sum(rules.count_value(block) + rules.MESSAGE_TOKENS for block in blocks[same:])
        before = blocks
    return repeated / sum(request.tokens for request in requests)


def _blocks(message):
    content = message.get("content")
    return content if isinstance(content, list) else [message]


def _unmarked(block):
    return {key: value for key, value in block.items() if key != "cache_control"}


class Agent:
    """Keeps its own history and resends it all. Each is a user of its own, unless `headers` name one."""

    def __init__(self, daemon, format="openai", headers=None, system="Be careful.", tools=True, **fields):
        self.daemon, self.format, self.system = daemon, format, system
        self.headers = {"x-turnkeep-user": uuid.uuid4().hex, "authorization": f"Bearer {PROVIDER_KEY}"} | (
            headers or {}
        )
        self.fields = {"model": "house-model"} | ({"tools": TOOLS[format]} if tools else {}) | fields
        self.messages = []
        self.session_ids = []

    @property
    def owner(self):
        return {name: self.headers[name] for name in ("x-turnkeep-user", "x-turnkeep-key") if name in self.headers}

    def body(self, messages=None):
        messages = self.messages if messages is None else messages
        if self.format == "openai":
            return self.fields | {"messages": [{"role": "system", "content": self.system}, *messages]}
        if self.format == "responses":
            return self.fields | {"instructions": self.system, "input": messages}
        return self.fields | {"system": self.system, "max_tokens": 500, "messages": messages}

    def post(self, messages=None):
        self.sent = json.dumps(self.body(messages), indent=1).encode()
        return self.daemon.http.post(PATHS[self.format], content=self.sent, headers=self.headers)

    def ask(self, messages=None):
        """The reply, as a list of messages."""
        response = self.post(messages)
        assert response.status_code == 200, response.text
        self.session_ids.append(response.headers.get("x-turnkeep-session"))
        answer = response.json()
        if self.format == "openai":
            return [answer["choices"][0]["message"]]
        return answer.get("output") or [{"role": "assistant", "content": answer["content"]}]

    def say(self, text):
        self.messages.append(user(text))
        self.messages += self.ask()

    def work(self, requests, lines=8):
        for _ in range(requests):
            if not self.messages:
                self.messages.append(user("Fix the orders."))
            reply = self.ask()
            self.messages += reply + (answers_to(self.format, reply, lines) or [user(f"Go on, {len(self.messages)}.")])

    def get(self, path=""):
        return result(self.daemon.http.get(session_path(self.session_ids[-1]) + path, headers=self.owner))

    def history(self):
        return history(self.daemon, self.session_ids[-1], self.format, self.owner)

    def sessions(self):
        return [entry["session_id"] for entry in result(self.daemon.http.get("/api/v1/sessions", headers=self.owner))]
