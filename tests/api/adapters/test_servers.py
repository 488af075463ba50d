"""Adapters away from the process that opened the store: through a daemon, and in a server's forked workers."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from support import hosts
from support.daemon import Daemon
from support.fake_provider import FakeProvider, Reply
from support.hosts import DONE, QUERY, Audit, audit_of, said_in
from turnkeep import Runtime, connect

ADAPTERS = [hosts.openai_agents, hosts.langchain, hosts.pydantic_ai, hosts.litellm_loop]

APP = """
import os
from types import SimpleNamespace

from support import hosts
from turnkeep import Runtime

provider = SimpleNamespace(url=os.environ["OPENAI_BASE_URL"])
runtime = Runtime("data")
shared = runtime.session("shared", token_budget=3000)
agent = hosts.langchain_agent(shared, provider)
shared.append([{"role": "user", "content": "before the fork"}, {"role": "assistant", "content": "OK"}])

def app(environ, respond):
    name = environ["PATH_INFO"].strip("/")
    if name.startswith("shared"):
        agent.invoke({"messages": [("user", name)]})
    else:
        getattr(hosts, name)(runtime.session(name, token_budget=3000), provider, hosts.QUERY)
    respond("200 OK", [])
    return [str(os.getpid()).encode()]
"""


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon")) as daemon, connect(daemon.url) as remote:
        yield remote


@pytest.mark.parametrize("host", [*ADAPTERS, hosts.anthropic_loop])
def test_a_host_works_through_a_daemon(host, remote):
    audit = Audit(10)

    def script(request):
        reply = audit(request)
        recalled = request.results and request.results[-1].startswith("[message")
        return (
            Reply(DONE) if recalled else reply if reply.calls else Reply(calls=[("read_history", {"before": last()})])
        )

    def last():
        return session.page(1).message_ids[0]

    session = remote.session(token_budget=3000)
    with FakeProvider(3000, script) as provider:
        assert host(session, provider, QUERY) == DONE
    assert said_in(session)[:-3] == audit_of(10)[:-1]
    assert session.info().commit_count


def test_four_preloaded_gunicorn_workers_share_a_store(tmp_path):
    together = threading.Barrier(4)

    def script(request):
        if QUERY not in request.text:
            return Reply("OK " * 300)
        if not request.results:
            together.wait(60)  # so each of the four is in a worker of its own
        return Audit(8)(request)

    (tmp_path / "app.py").write_text(APP)
    with FakeProvider(3000, script) as provider, socket.create_server(("127.0.0.1", 0)) as listener:
        command = [
            "--preload",
            "-w",
            "4",
            "-t",
            "150",
            "--no-control-socket",
            "-b",
            f"fd://{listener.fileno()}",
            "app:app",
        ]
        environment = os.environ | provider.environment | {"PYTHONPATH": str(Path(hosts.__file__).parents[1])}
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *command], cwd=tmp_path, env=environment, pass_fds=[listener.fileno()]
        )

        def get(name):
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/{name}"
            return httpx.get(url, timeout=150, trust_env=False).raise_for_status().text

        try:
            with ThreadPoolExecutor(4) as pool:
                assert len(set(pool.map(get, [host.__name__ for host in ADAPTERS]))) == 4
                list(pool.map(get, names := [f"shared{n}" for n in range(16)]))
        finally:
            server.terminate()
            server.wait()
    assert not provider.rejected
    with Runtime(tmp_path / "data") as runtime:
        assert [said_in(runtime.session(host.__name__)) for host in ADAPTERS] == [audit_of(8)] * 4
        assert sorted(said_in(runtime.session("shared"))) == sorted(
            ["before the fork", "OK", *names, *["OK " * 300] * 16]
        )
