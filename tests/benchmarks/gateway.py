"""The time that a gateway adds before the first byte of a stream: turnkeep's, litellm's proxy and OpenViking's.

Each gets the same chat requests, of messages of 600 characters, for a provider that answers at once. What is shown is
the median, less that of a direct call. Only turnkeep syncs the request to disk first.

LITELLM_PROXY names a `litellm` with the proxy's extras, and OPENVIKING_SERVER an `openviking-server` that has its
`openviking-gateway` beside it. `make bench` installs both. A peer that is not named is left out.
"""

import http.client
import json
import os
import statistics
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import instant_provider
from instant_provider import MODEL, REPLY
from servers import Client, free_port, openviking_command, turnkeep_command
from timing import chat, duration, prose, scratch

QUIET = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}

# The work, then conversations at once, in all, the messages that each starts with, and its timed requests.
CASES = (
    ("10 messages", 1, 8, 4, 5),
    ("1,000 messages", 1, 1, 970, 30),
    ("32 streams at once, 100 messages", 32, 32, 90, 8),
)


@contextmanager
def started(command, folder, port, health="/health"):
    with (folder / f"{port}.log").open("w+") as log:
        env = {"PATH": os.environ["PATH"], "HOME": str(folder)} | QUIET
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 180
            while True:
                assert process.poll() is None and time.monotonic() < deadline, Path(log.name).read_text()
                with suppress(OSError):
                    Client(port).send("GET", health)
                    break
                time.sleep(0.1)
            yield process
        finally:
            process.kill()
            process.wait()


@contextmanager
def turnkeep(folder, upstream):
    """Each of the three yields its port, the path of its base URL, and a key."""
    port = free_port()
    with started([*turnkeep_command(folder, port, None), "--openai-upstream", upstream], folder, port):
        yield port, "/v1", "none"


@contextmanager
def litellm(folder, upstream):
    port = free_port()
    model = {"model_name": MODEL, "litellm_params": {"model": f"openai/{MODEL}", "api_base": upstream, "api_key": "no"}}
    key = f"sk-{uuid.uuid4().hex}"
    config = {"model_list": [model], "litellm_settings": {"telemetry": False}, "general_settings": {"master_key": key}}
    (folder / "litellm.yaml").write_text(json.dumps(config))
    command = [os.path.abspath(os.environ["LITELLM_PROXY"]), "--config", "litellm.yaml"]
    with started([*command, "--host", "127.0.0.1", "--port", str(port)], folder, port, "/health/liveliness"):
        yield port, "/v1", key


@contextmanager
def openviking(folder, upstream):
    """With its default profile, as its guide sets it up."""
    server_port, port = free_port(), free_port()
    server = openviking_command(folder, server_port, upstream)
    config = {"openviking_url": f"http://127.0.0.1:{server_port}", "host": "127.0.0.1", "port": port}
    (folder / "gateway.conf").write_text(json.dumps(config))
    command = [Path(server[0]).with_name("openviking-gateway"), "--config", "gateway.conf"]
    with started(server, folder, server_port), started(command, folder, port):
        admin = Client(port)
        provider = {"name": "fake", "protocol": "chat", "base_url": upstream, "api_key": "none"}
        admin.send("PUT", "/gateway/admin/upstreams/fake", json.dumps(provider))
        admin.send("PUT", "/gateway/admin/policies/default", json.dumps({"name": "default"}))
        wanted = {"name": "bench", "user_id": "default", "policy_id": "default", "upstream_ids": ["fake"]}
        yield port, "/gateway/v1", json.loads(admin.send("POST", "/gateway/admin/keys", json.dumps(wanted)))["key"]


def bodies(number, length, requests):
    """Those of one conversation. The first is not timed, since it brings the whole history at once."""
    messages = chat(length, start=2000 * number)
    for turn in range(requests + 1):
        messages.append({"role": "user", "content": prose(f"{number} {turn}")})
        yield json.dumps({"model": MODEL, "stream": True, "messages": messages}).encode()
        messages.append({"role": "assistant", "content": REPLY})


def first_byte(target, at_once, conversations, length, requests, headers=None):
    port, path, key = target
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"} | (headers or {})

    def converse(conversation):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
        times = []
        for body in conversation:
            start = time.perf_counter()
            connection.request("POST", f"{path}/chat/completions", body, headers)
            response = connection.getresponse()
            first = response.read(1)
            times.append(time.perf_counter() - start)
            answer = first + response.read()
            assert response.status == 200 and REPLY.encode() in answer, answer
        connection.close()
        return times

    seed = length + len(headers)  # so that no case resends the conversation of another
    all_bodies = [list(bodies(seed * 100 + number, length, requests)) for number in range(conversations)]
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(converse, [conversation[:1] for conversation in all_bodies]))
        timed = pool.map(converse, [conversation[1:] for conversation in all_bodies])
        return statistics.median(seconds for times in timed for seconds in times)


def run():
    peers = {"litellm": (litellm, "LITELLM_PROXY"), "OpenViking": (openviking, "OPENVIKING_SERVER")}
    gateways = {"turnkeep": turnkeep} | {name: start for name, (start, where) in peers.items() if where in os.environ}
    added = {}
    with ExitStack() as stack:
        port = free_port()
        provider = [sys.executable, instant_provider.__file__, str(port)]
        stack.enter_context(started(provider, stack.enter_context(scratch()), port))
        direct = [first_byte((port, "/v1", "none"), *case) for _, *case in CASES]
        for name, start in gateways.items():
            with scratch() as folder, start(folder, f"http://127.0.0.1:{port}/v1") as target:
                added[name] = [first_byte(target, *case[1:]) - base for case, base in zip(CASES, direct, strict=True)]
                if name == "turnkeep":
                    fitted = first_byte(target, *CASES[1][1:], {"X-Turnkeep-Token-Budget": "32000"}) - direct[1]

    rows = [("Added before the first byte", *added, "Ratio", "Target")]
    for (work, *_), ours, *theirs in zip(CASES, *added.values(), strict=True):
        ratio, targets = "", []
        if theirs:
            ratio = f"{min(theirs) / ours:.1f}x"
            targets.append("2x" if min(theirs) >= 2 * ours else "2x, missed")
        if work == CASES[1][0]:
            targets.append("under 5 ms" if ours < 0.005 else "under 5 ms, missed")
        rows.append((work, *map(duration, (ours, *theirs)), ratio, "; ".join(targets)))
    rows.append(("1,000 messages, fitted to 32,000 tokens", duration(fitted), *[""] * (len(added) + 1)))
    return rows
