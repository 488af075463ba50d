import json
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import httpx
import pytest

from support.daemon import Daemon, eventually, result
from turnkeep import Runtime
from turnkeep.server.logs import JsonLines
from turnkeep.server.metrics import Backlog


@pytest.mark.parametrize(("ending", "status"), [("stop", 0), ("kill", -9)])
def test_what_was_acknowledged_outlives_the_daemon(data, path, ending, status):
    acknowledged = []

    def write(writer):
        with httpx.Client(base_url=daemon.url) as http:
            for id in (f"{writer}-{n}" for n in count()):
                try:
                    result(http.post(f"{path}/messages", json={"role": "user", "content": "x", "id": id}))
                except httpx.TransportError:
                    return
                acknowledged.append(id)

    with Daemon(data) as daemon, ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write, writer) for writer in range(4)]
        eventually(lambda: len(acknowledged) > 40)
        assert getattr(daemon, ending)() == status
        for writer in writers:
            writer.result()
        stored = result(daemon.start().http.get(f"{path}/messages?limit=10000"))["message_ids"]
    assert len(stored) == len(set(stored))
    assert set(stored) >= set(acknowledged)
    if ending == "stop":
        assert len(stored) == len(acknowledged)
        events = [json.loads(line)["event"] for line in daemon.log().splitlines()]
        assert events == ["listening", "stopped", "listening"]


def test_a_port_in_use_is_a_plain_error(daemon, data):
    with pytest.raises(RuntimeError, match=r"error: cannot listen.*--port") as caught:
        Daemon(data, port=daemon.port).start()
    assert "Traceback" not in str(caught.value)


def test_starting_imports_nothing_slow():
    code = "import sys, turnkeep.server.daemon; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "uvicorn" in loaded
    assert not {"litellm", "mcp", "httpx"} & set(loaded)


def test_a_store_that_has_gone_is_not_ready(data):
    with Daemon(data) as daemon:
        assert daemon.http.get("/ready").json()["status"] == "ready"
        data.rename(data.with_name("elsewhere"))
        assert daemon.http.get("/ready").status_code == 503
        assert daemon.http.get("/health").status_code == 200


def test_the_log_quotes_no_error_and_no_other_library():
    try:
        raise ValueError("heron")
    except ValueError:
        raised = sys.exc_info()
    ours = logging.makeLogRecord({"name": "turnkeep.server", "msg": "it failed", "exc_info": raised})
    theirs = logging.makeLogRecord({"name": "mcp.server", "msg": "bad input: heron"})
    lines = [JsonLines().format(record) for record in (ours, theirs)]
    assert json.loads(lines[0]).items() >= {"event": "it failed", "error": "ValueError"}.items()
    assert "heron" not in "".join(lines)


def test_a_backlog_too_long_for_one_scrape_is_counted_over_several(data):
    with Runtime(data, summarise=False) as runtime:
        for name in "abc":
            runtime.session(name).append({"role": "user", "content": "x"})
            runtime.session(name).commit()
        backlog = Backlog(runtime.engine.store, seconds=0)
        looks = [backlog.look() for _ in range(4)]
        assert [(sessions, states["pending"]) for sessions, states, _ in looks] == [(3, 1), (3, 2), (3, 3), (3, 3)]
        runtime.session("a").delete()
        assert backlog.look()[1]["pending"] == 2
