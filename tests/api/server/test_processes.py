"""The background process and the workers, with real signals."""

import json
import signal
import socket
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import httpx
import psutil
import pytest

from support.chat import reply, user
from support.daemon import Daemon, eventually, result, session_path
from support.fake_model import FakeModel
from support.gateway import Agent, gateway
from support.metrics import scrape
from turnkeep.server import limits

BEFORE_A_SWEEP = 20  # seconds: what is done by then was not found by a sweep
HELLO = user("Hello.")
HEAD = "POST {}/messages HTTP/1.1\r\nhost: localhost\r\nexpect: 100-continue\r\ncontent-length: {}\r\n\r\n"

_NOTE_IMPORTERS = """
import os, sys
def note(event, arguments):
    if event == "import" and arguments[0] == "litellm":
        open(f"{__file__}.{os.getpid()}", "w").close()
sys.addaudithook(note)
"""


def events(daemon):
    return [json.loads(line) for line in daemon.log().splitlines()]


def processes(daemon):
    """The newest of each name."""
    pids = {"main": daemon.process.pid}
    for event in events(daemon):
        pids |= event.get("children", {})
        if "pid" in event:
            pids[event["process"]] = event["pid"]
    return {name: psutil.Process(pid) for name, pid in pids.items() if psutil.pid_exists(pid)}


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def is_refused(daemon):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", daemon.port)) != 0


@contextmanager
def only(daemon, name):
    """Meanwhile, no other request process can accept a connection."""
    with ExitStack() as stack:
        for other, process in processes(daemon).items():
            if other not in (name, "background"):
                process.suspend()
                stack.callback(process.resume)
                eventually(lambda process=process: process.status() == psutil.STATUS_STOPPED)
        yield


@contextmanager
def client_of(daemon, name):
    """Its one connection is to that process."""
    with httpx.Client(
        base_url=daemon.url, timeout=60, trust_env=False, limits=httpx.Limits(keepalive_expiry=60)
    ) as http:
        with only(daemon, name):
            http.get("/health").raise_for_status()
        yield http


def commit(http, path, messages=(HELLO,)):
    result(http.post(f"{path}/messages/batch", json={"messages": messages, "format": "openai"}))
    return "/api/v1/tasks/" + result(http.post(f"{path}/commit", json={}))["task_id"]


def completes(http, task, seconds=BEFORE_A_SWEEP):
    eventually(lambda: result(http.get(task))["status"] == "completed", seconds)


@pytest.mark.parametrize("store", ["data", "postgres_url"])
def test_a_workers_commits_and_idle_sessions_are_taken_up_at_once(request, store):
    with Daemon(request.getfixturevalue(store), "--workers", "2") as daemon:
        with client_of(daemon, "worker 2") as worker, client_of(daemon, "main") as main:
            completes(main, commit(worker, session_path("a")))
            completes(worker, commit(main, session_path("a")))

            idle = session_path("idle")
            result(worker.post(f"{idle}/open", json={"config": {"auto_commit_policy": {"idle_timeout_seconds": 0.2}}}))
            result(worker.post(f"{idle}/messages", json=HELLO))
            eventually(lambda: scrape(worker)["archives_completed_total",] == 3, BEFORE_A_SWEEP)
            assert [archive["state"] for archive in result(main.get(f"{idle}/archives"))] == ["completed"]

            for metrics in (scrape(worker), scrape(main)):
                assert metrics["request_seconds_count", "commit", "200"] == 2
                assert metrics["archives_sealed_total",] == 3
                assert (metrics["processes", "request"], metrics["processes", "background"]) == (2, 1)
        assert daemon.stop() == 0
    assert [event["event"] for event in events(daemon)] == ["listening", "stopped"]


def test_only_the_background_process_loads_models_and_a_retry_reaches_it(data, tmp_path, path):
    (tmp_path / "sitecustomize.py").write_text(_NOTE_IMPORTERS)
    env = {"PYTHONPATH": tmp_path, "TURNKEEP_MODEL_KEY": "key"}
    with FakeModel() as model:
        models = ("--model", model.name, "--model-url", model.url, "--embedding-model", model.name)
        with Daemon(data, "--workers", "2", *models, env=env) as daemon, client_of(daemon, "worker 2") as http:
            completes(http, commit(http, path, [user("Peanuts put me in hospital."), reply("Noted.")]), 120)
            eventually(lambda: not result(http.get(path))["embedding"])
            for client in (http, daemon.http):
                hits = result(client.get(f"{path}/search", params={"q": "Which snack?"}))["hits"]
                assert len(hits) == 1 and "Peanuts" in str(hits)

            model.headers["Retry-After"] = "3000"
            model.fail(429)
            task = commit(http, path)
            eventually(lambda: result(http.get(task))["error"])
            assert "429" in http.get("/ready").json()["summariser"]["last_error"]
            assert "429" in str(result(http.get("/api/v1/observer/system"))["errors"])
            model.recover()
            result(http.post(f"{path}/archives/retry", json={}))
            completes(http, task)

            running = processes(daemon)
            importers = {int(file.suffix[1:]) for file in tmp_path.glob("sitecustomize.py.*")}
            assert importers == {running.pop("background").pid}
            assert max(process.memory_info().rss for process in running.values()) < 150e6


def test_a_killed_child_is_started_again_and_no_count_is_lost(data, path):
    with Daemon(data, "--workers", "2") as daemon, client_of(daemon, "main") as http:
        with client_of(daemon, "worker 2") as worker:
            completes(worker, commit(worker, path))
        eventually(lambda: scrape(http)["archives_completed_total",] == 1)

        first = processes(daemon)
        first["background"].suspend()
        task = commit(http, path)
        ready = http.get("/ready")
        assert (ready.status_code, ready.json()["checks"]["background"]) == (503, "down")
        assert result(http.get(task))["status"] != "completed"

        first["background"].kill()
        first["worker 2"].kill()
        completes(http, task, 60)
        eventually(lambda: scrape(http)["process_restarts_total", "request"] == 1)
        with client_of(daemon, "worker 2") as worker:
            completes(worker, commit(worker, path))
            assert set(worker.get("/ready").json()["checks"].values()) == {"ok"}
        eventually(lambda: scrape(http)["archives_completed_total",] == 3)
        assert scrape(http)["request_seconds_count", "commit", "200"] == 3

        for restarts in (2, 3):
            processes(daemon)["background"].kill()
            eventually(lambda n=restarts: daemon.log().count('"process": "background"') == n)
        waits = [event["waited_seconds"] for event in events(daemon) if event.get("process") == "background"]
        assert waits[1] < waits[2]

        family = psutil.Process(daemon.process.pid).children()
        daemon.kill()
        eventually(lambda: all(map(has_ended, family)))


def test_no_child_outlives_a_killed_parent(data):
    with Daemon(data, "--workers", "3") as daemon:
        children = psutil.Process(daemon.process.pid).children()
        assert len(children) >= 3
        daemon.process.kill()
        eventually(lambda: all(map(has_ended, children)))
        eventually(lambda: is_refused(daemon))


@pytest.mark.parametrize(("number", "to_all"), [(signal.SIGTERM, False), (signal.SIGINT, True), (signal.SIGTERM, True)])
def test_stopping_lets_every_process_finish_its_requests(data, path, number, to_all):
    body = json.dumps(HELLO).encode()
    head = HEAD.format(path, len(body))
    with Daemon(data, "--workers", "2") as daemon, ExitStack() as stack:
        running, connections = processes(daemon), []
        for name in ("main", "worker 2"):
            with only(daemon, name):
                connections.append(stack.enter_context(socket.create_connection(("127.0.0.1", daemon.port), 60)))
                connections[-1].sendall(head.encode())
                assert b"100 Continue" in connections[-1].recv(1000)
        for process in running.values() if to_all else [running["main"]]:
            process.send_signal(number)
        eventually(lambda: is_refused(daemon))
        for connection in connections:
            connection.sendall(body)
        assert [connection.recv(12) for connection in connections] == [b"HTTP/1.1 200"] * 2
        assert daemon.process.wait(60) == 0
        assert all(map(has_ended, running.values()))
    assert [event["event"] for event in events(daemon)] == ["listening", "stopped"]


def test_a_wrong_setting_is_reported_once(data):
    with pytest.raises(RuntimeError) as caught:
        Daemon(data, "--workers", "2", "--fallback-model", "gpt-4o").start()
    assert str(caught.value).count("fallback_model") == 1
    assert "Traceback" not in str(caught.value)


def test_every_worker_takes_up_a_change_of_keys(data, tmp_path):
    keys = tmp_path / "keys.json"
    keys.write_text(json.dumps({"keys": [{"key": "old", "user": "ada"}]}))
    with Daemon(data, "--workers", "2", "--keys-file", str(keys)) as daemon:

        def statuses(name):
            with client_of(daemon, name) as http:
                return [http.get("/api/v1/sessions", headers={"x-api-key": key}).status_code for key in ("old", "new")]

        assert statuses("worker 2") == [200, 401]
        keys.write_text(json.dumps({"keys": [{"key": "new", "user": "ada"}]}))
        eventually(lambda: daemon.log().count("keys reloaded") == 2)
        assert statuses("main") == statuses("worker 2") == [401, 200]

        keys.write_text("{")  # a worker that starts now must neither fail, nor go back to the first keys
        processes(daemon)["worker 2"].kill()
        eventually(lambda: "started again" in daemon.log())
        assert statuses("worker 2") == [401, 200]


def test_a_users_share_is_of_the_whole_daemon(data, path):
    workers = 4
    share = limits.MAX_REQUESTS // 2 // workers
    head = HEAD.format(path, 9)
    with Daemon(data, "--workers", str(workers)) as daemon, ExitStack() as stack, only(daemon, "worker 2"):
        statuses = []
        for _ in range(share + 1):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", daemon.port), 60))
            connection.sendall(head.encode())
            statuses.append(connection.recv(12)[-3:])
        assert statuses == [b"100"] * share + [b"429"]
        assert httpx.post(
            f"{daemon.url}{path}/messages", json=HELLO, headers={"x-turnkeep-user": "bo"}, trust_env=False, timeout=60
        ).is_success


def test_a_conversation_through_the_gateway_may_change_workers(data):
    with (
        gateway(data, "--workers", "2") as (daemon, _),
        client_of(daemon, "main") as main,
        client_of(daemon, "worker 2") as worker,
    ):
        agent = Agent(daemon)
        for number, http in enumerate([main, worker, main, worker]):
            agent.daemon = SimpleNamespace(http=http)
            agent.say(f"Question {number}.")
        assert len(set(agent.session_ids)) == 1
        assert [message["content"] for message in agent.history()] == [m["content"] for m in agent.messages]
