"""A provider on a loopback port, for the gateway's benchmark: python instant_provider.py PORT"""

import asyncio
import json
import re
import sys
from contextlib import suppress

MODEL = "house-model"
REPLY = "Done."


async def provide(reader, writer):
    """It parses nothing, so that it adds little to any figure."""
    chunk = {"id": "x", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
    choices = [{"delta": {"role": "assistant", "content": REPLY}}, {"delta": {}, "finish_reason": "stop"}]
    events = [json.dumps(chunk | {"choices": [{"index": 0, **choice}]}) for choice in choices]
    stream = "".join(f"data: {event}\n\n" for event in (*events, "[DONE]")).encode()
    vectors = json.dumps({"data": [{"index": 0, "embedding": [0.125] * 64}], "usage": {"total_tokens": 1}}).encode()
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"(?i)content-length: *(\d+)", head)
            await reader.readexactly(int(length[1]) if length else 0)
            kind, body = (b"text/event-stream", stream) if b"/chat/" in head else (b"application/json", vectors)
            writer.write(
                b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n%b" % (kind, len(body), body)
            )


async def serve_provider(port):
    server = await asyncio.start_server(provide, "127.0.0.1", port, limit=2**22)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve_provider(int(sys.argv[1])))
