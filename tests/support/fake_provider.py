"""A loopback provider for OpenAI chat, Responses and Anthropic, which refuses what they would refuse.

    with FakeProvider(window=16_000, script=script) as provider:
        OpenAI(base_url=provider.url), Anthropic(base_url=provider.root)      # or os.environ |= provider.environment
        assert not provider.rejected

`script(request)` gives the Reply. Without one, every request gets a few words, or a value that fits its JSON schema.
A request that asks for thinking or reasoning gets some. Anthropic's is signed with a hash of all before it.
With `counts`, usage is the true count of the request, and streams divide their text and arguments among deltas.
"""

import hashlib
import json
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import provider_rules as rules

THOUGHT = "PRIVATE-THOUGHT"

_FORMATS = {"completions": "openai", "responses": "responses", "messages": "anthropic"}
_OTHER_ANSWERS = {"models": {"object": "list", "data": []}, "count_tokens": {"input_tokens": 1}}


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments); in Responses a name may be "namespace/name"
    status: int = 200
    headers: dict = field(default_factory=dict)
    midway: Callable | None = None  # is given the socket after a stream's first event; True breaks the stream off
    problem: str = "try again"  # what it says with any other status than 200


@dataclass
class Request:
    format: str
    body: dict
    raw: bytes = b""
    headers: dict = field(default_factory=dict)  # with names in lower case
    path: str = ""
    reply: Reply = field(default_factory=Reply)

    @cached_property
    def messages(self):
        messages = self.body["input" if self.format == "responses" else "messages"]
        return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages

    @cached_property
    def text(self):
        return json.dumps([self.body.get("system") or self.body.get("instructions"), self.messages], ensure_ascii=False)

    @cached_property
    def tokens(self):
        system, tools = self.body.get("system") or self.body.get("instructions"), self.body.get("tools")
        schemas = rules.count_text(json.dumps(tools, **rules.COMPACT)) if tools else 0
        return rules.count_tokens(self.format, self.messages, system) + schemas

    @property
    def tool_names(self):
        return [tool.get("function", tool).get("name") for tool in self.body.get("tools") or ()]

    @property
    def results(self):
        """The text of each tool result, in order."""
        blocks = (b for m in self.messages for b in (m, *rules.blocks_of(m.get("content"))))
        kinds = ("tool", "tool_result", "function_call_output")
        found = (b.get("output", b.get("content")) for b in blocks if b.get("role", b.get("type")) in kinds)
        return ["".join(block.get("text", "") for block in rules.blocks_of(content)) for content in found]


class FakeProvider:
    def __init__(self, window=None, script=None, counts=False):
        self.window, self.script, self.counts = window, script or plausible, counts
        self._lock = threading.Lock()
        self.forget()

    def forget(self):
        self.others = []  # the method, path and body of each request that was for no model
        self._items = {}  # of Responses, by id
        self.requests = []  # those that were accepted
        self.rejected = []  # why each of the others was not
        self._reasoning = {}  # the id of the reasoning item that each Responses item came with

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.root = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.root}/v1"
        self.environment = {
            **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), self.url),
            **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"), self.root),
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "none"),
        }
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    def respond(self, request):
        with self._lock:
            try:
                if request.format == "responses":
                    request.messages = [self._resolved(item) for item in request.messages]
                self._check(request)
            except (AssertionError, KeyError, TypeError) as breach:
                self.rejected.append(repr(breach))
                return 400, _error(str(breach))
            self.requests.append(request)
            number = len(self.requests)
        reply = request.reply = self.script(request)
        if reply.status != 200:
            return reply.status, _error(reply.problem)
        calls = [(f"call_{number}_{at}", *call) for at, call in enumerate(reply.calls)]
        build = {"openai": _chat, "responses": _response, "anthropic": _message}[request.format]
        answer = {"model": request.body.get("model"), **build(request, number, reply.text, calls)}
        if (items := answer.get("output")) and items[0]["type"] == "reasoning":
            self._reasoning |= {item["id"]: items[0]["id"] for item in items[1:]}
        self._items.update((item["id"], item) for item in answer.get("output", ()))
        if self.counts:
            _count_usage(answer["usage"], request.tokens, rules.count_text(json.dumps([reply.text, reply.calls])))
        return 200, answer

    def _resolved(self, item):
        return self._items[item["id"]] if item.get("type") == "item_reference" else item

    def _check(self, request):
        messages = request.messages
        rules.require(messages, 0, "no messages")
        rules.check(request.format, messages, request.body.get("system"))
        rules.require(len(set(request.tool_names)) == len(request.tool_names), 0, "two tools have one name")
        if self.window:
            problem = f"{request.tokens} tokens exceed the maximum context length of {self.window}"
            rules.require(request.tokens <= self.window, 0, problem)
        if request.format == "responses":
            ids = [item.get("id") for item in messages]
            for at, id in enumerate(ids):
                rules.require(self._reasoning.get(id, id) in ids[: at + 1], at, f"{id} without its reasoning")
                if messages[at].get("type") == "reasoning" and id in self._reasoning.values():
                    rules.require(self._reasoning.get(ids[at + 1]) == id, at, f"{id} without its following item")
        elif request.format == "anthropic":
            _signer(request)
            if self.counts:
                rules.check_cache_marks(messages, request.body.get("system"), request.body.get("tools") or ())


def plausible(request):
    wanted = request.body.get("response_format", {}).get("json_schema") or request.body.get("text", {}).get("format")
    schema = (wanted or {}).get("schema")
    return Reply(json.dumps(_example(schema)) if schema else "Understood.")


def _example(schema):
    if schema.get("type") == "object":
        return {name: _example(inner) for name, inner in schema.get("properties", {}).items()}
    if schema.get("type") == "array":
        return ["The conversation went on."] if schema.get("items", {}).get("type") == "string" else []
    return schema.get("enum", ["Understood." if schema.get("type") == "string" else 0])[0]


def _count_usage(usage, read, written):
    figures = {"prompt_tokens": read, "input_tokens": read, "completion_tokens": written, "output_tokens": written}
    figures["total_tokens"] = read + written
    usage.update((name, figures[name]) for name in usage.keys() & figures.keys())


def _error(message):
    return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


def _signer(request):
    """Checks each signature, and returns the hash of the whole request."""
    seen = hashlib.sha256(json.dumps(request.body.get("tools"), sort_keys=True).encode())
    for at, message in enumerate([{"role": "system", "content": request.body.get("system")}, *request.messages]):
        for block in rules.blocks_of(message["content"]):
            if block["type"] == "thinking":
                valid = block["signature"] == _sign(seen, block["thinking"])
                rules.require(valid, at - 1, "invalid signature: what came before this thinking block has changed")
            said = {key: value for key, value in block.items() if key != "cache_control" and value is not None}
            seen.update(json.dumps([message["role"], said], sort_keys=True).encode())
    return seen


def _sign(seen, thinking):
    return hashlib.sha256(seen.digest() + thinking.encode()).hexdigest()


def _chat(request, number, text, calls):
    message = {"role": "assistant", "content": text or None}
    if calls:
        message["tool_calls"] = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for id, name, arguments in calls
        ]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    return {"id": f"chatcmpl-{number}", "object": "chat.completion", "created": 1, "choices": [choice], "usage": usage}


def _response(request, number, text, calls):
    items = []
    if request.body.get("reasoning"):
        summary = [{"type": "summary_text", "text": f"{THOUGHT} {number}"}]
        items.append({"type": "reasoning", "id": f"rs_{number}", "summary": summary, "encrypted_content": "c2VjcmV0"})
    if text:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        items.append(
            {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed", "content": content}
        )
    for id, name, arguments in calls:
        call = {"call_id": id, "name": name, "arguments": json.dumps(arguments), "status": "completed"}
        if "/" in name:
            call["namespace"], call["name"] = name.split("/")
        items.append({"type": "function_call", "id": f"fc_{id}", **call})
    details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    return {
        "id": f"resp_{number}",
        "object": "response",
        "created_at": 1,
        "status": "completed",
        "output": items,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2, **details},
    }


def _message(request, number, text, calls):
    blocks = []
    if request.body.get("thinking", {}).get("type") in ("enabled", "adaptive"):
        thinking = f"{THOUGHT} {number}"
        blocks.append({"type": "thinking", "thinking": thinking, "signature": _sign(_signer(request), thinking)})
    if text:
        blocks.append({"type": "text", "text": text})
    blocks += [{"type": "tool_use", "id": id, "name": name, "input": arguments} for id, name, arguments in calls]
    return {
        "id": f"msg_{number}",
        "type": "message",
        "role": "assistant",
        "content": blocks,
        "stop_reason": "tool_use" if calls else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }


def _chat_events(answer):
    choice = answer["choices"][0]
    calls = [call | {"index": at} for at, call in enumerate(choice["message"].get("tool_calls", ()))]
    for delta, reason in ((choice["message"] | {"tool_calls": calls or None}, None), ({}, choice["finish_reason"])):
        choices = [{"index": 0, "delta": delta, "finish_reason": reason}]
        yield answer | {"object": "chat.completion.chunk", "choices": choices}


def _response_events(answer):
    yield {"type": "response.created", "response": answer | {"output": [], "status": "in_progress"}}
    for at, item in enumerate(answer["output"]):
        yield {"type": "response.output_item.added", "output_index": at, "item": item}
        for block in item.get("content", ()):
            where = {"item_id": item["id"], "output_index": at, "content_index": 0, "logprobs": []}
            yield {"type": "response.output_text.delta", "delta": block["text"], **where}
        yield {"type": "response.output_item.done", "output_index": at, "item": item}
    yield {"type": "response.completed", "response": answer}


def _message_events(answer):
    yield {"type": "message_start", "message": answer | {"content": [], "stop_reason": None}}
    for at, block in enumerate(answer["content"]):
        yield {"type": "content_block_start", "index": at, "content_block": block}
        if block["type"] == "tool_use":
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            yield {"type": "content_block_delta", "index": at, "delta": delta}
        yield {"type": "content_block_stop", "index": at}
    yield {"type": "message_delta", "delta": {"stop_reason": answer["stop_reason"]}, "usage": answer["usage"]}
    yield {"type": "message_stop"}


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _divided_chat_events(answer):
    choice = answer["choices"][0]
    deltas = [{"role": "assistant", "content": None}]
    deltas += [{"content": half} for half in _halves(choice["message"]["content"] or "") if half]
    for at, call in enumerate(choice["message"].get("tool_calls", ())):
        deltas.append({"tool_calls": [call | {"index": at, "function": call["function"] | {"arguments": ""}}]})
        for half in _halves(call["function"]["arguments"]):
            deltas.append({"tool_calls": [{"index": at, "function": {"arguments": half}}]})
    chunk = answer | {"object": "chat.completion.chunk", "usage": None}
    for delta in [*deltas, {}]:
        reason = None if delta else choice["finish_reason"]
        yield chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}
    yield chunk | {"choices": [], "usage": answer["usage"]}


def _divided_message_events(answer):
    for event in _message_events(answer):
        block = event.get("content_block", {})
        fields = [name for name in ("text", "thinking", "signature") if name in block]
        if block.get("type") == "tool_use":
            yield event | {"content_block": block | {"input": {}}}
        elif fields:
            yield event | {"content_block": block | dict.fromkeys(fields, "")}
        else:
            yield event
        for name in fields:
            for piece in [block[name]] if name == "signature" else _halves(block[name]):
                delta = {"type": f"{name}_delta", name: piece}
                yield {"type": "content_block_delta", "index": event["index"], "delta": delta}


def _stream(format, answer, divided):
    """Its events."""
    if format == "openai":
        events = (_divided_chat_events if divided else _chat_events)(answer)
        return [*(f"data: {json.dumps(event)}\n\n" for event in events), "data: [DONE]\n\n"]
    of_messages = _divided_message_events if divided else _message_events
    events = enumerate((_response_events if format == "responses" else of_messages)(answer))
    return [f"event: {e['type']}\ndata: {json.dumps(e | {'sequence_number': n})}\n\n" for n, e in events]


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        provider = self.server.provider
        raw = self.rfile.read(int(self.headers["Content-Length"] or 0))
        headers = {name.lower(): value for name, value in self.headers.items()}
        last = self.path.partition("?")[0].rpartition("/")[2]
        if last not in _FORMATS or self.command != "POST":
            provider.others.append((self.command, self.path, raw))
            self._answer(
                200 if last in _OTHER_ANSWERS else 404, [json.dumps(_OTHER_ANSWERS.get(last, _error("no route")))]
            )
            return
        request = Request(_FORMATS[last], json.loads(raw), raw, headers, self.path)
        status, answer = provider.respond(request)
        if status == 200 and request.body.get("stream"):
            self._answer(status, _stream(request.format, answer, provider.counts), request.reply, "text/event-stream")
        else:
            self._answer(status, [json.dumps(answer)], request.reply)

    do_GET = do_POST

    def _answer(self, status, pieces, reply=None, kind="application/json"):
        reply = reply or Reply()
        data = "".join(pieces).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            own = {"Content-Type": kind, "Content-Length": str(len(data)), "Retry-After-Ms": "1"}
            for name, value in (own | reply.headers).items():
                self.send_header(name, value)
            self.end_headers()
            if reply.midway:
                self.wfile.write(data[: len(pieces[0])])
                data = data[len(pieces[0]) :]
                self.close_connection = bool(reply.midway(self.connection))
                if self.close_connection:
                    return
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass
