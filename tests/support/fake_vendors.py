"""A loopback server that speaks each provider's own protocol, to show what litellm sends and makes of replies."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from turnkeep.core.messages import tokens

ANSWER = json.dumps({"facts": ["The vendor answered."]})

# A model that litellm's table lacks, for each provider.
MODELS = {
    "openai": "openai/unlisted",
    "azure": "azure/my-deployment",
    "anthropic": "anthropic/claude-unlisted",
    "gemini": "gemini/gemini-unlisted",
    "ollama": "ollama/unlisted",
    "ollama_chat": "ollama_chat/unlisted",
    "vllm": "hosted_vllm/unlisted",
    "openrouter": "openrouter/maker/unlisted",
}


class FakeVendors:
    """`errors` are the next responses, each a status, a body and headers. `reads` caps the prompt tokens reported."""

    def __init__(self):
        self.bodies = []
        self.errors = []
        self.reads = 10**9

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.vendors = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()

    def respond(self, path, body):
        if path.endswith("/api/show"):
            return 200, {"template": "", "model_info": {}}, {}
        self.bodies.append(body)
        if self.errors:
            return self.errors.pop(0)
        return 200, _success(path, body, min(self.reads, tokens.count(json.dumps(body)))), {}


def _success(path, body, read):
    if "/messages" in path:
        block = {"type": "text", "text": ANSWER}
        if body.get("tools"):
            block = {"type": "tool_use", "id": "t1", "name": body["tools"][0]["name"], "input": json.loads(ANSWER)}
        usage = {"input_tokens": read, "output_tokens": 9}
        reply = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"], "content": [block]}
        return reply | {"stop_reason": "end_turn", "usage": usage}
    if "generateContent" in path:
        candidate = {"content": {"role": "model", "parts": [{"text": ANSWER}]}, "finishReason": "STOP"}
        usage = {"promptTokenCount": read, "candidatesTokenCount": 9, "totalTokenCount": read + 9}
        return {"candidates": [candidate], "usageMetadata": usage}
    message = {"role": "assistant", "content": ANSWER}
    if path.endswith(("/api/generate", "/api/chat")):
        counts = {"prompt_eval_count": read, "eval_count": 9}
        return {"model": body["model"], "response": ANSWER, "message": message, "done": True, **counts}
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 0,
        "model": "unlisted",
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": read, "completion_tokens": 9, "total_tokens": read + 9},
    }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, answer, headers = self.server.vendors.respond(self.path, body)
        data = json.dumps(answer).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass
