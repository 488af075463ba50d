"""Spans, as the real SDK exports them. A process can set its provider only once, so each story has its own."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from support.gateway import gateway

_HOST = """
import asyncio, json, sys, threading
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
import turnkeep

exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
host = trace.get_tracer("host").start_as_current_span
data = sys.argv[1]
TURN = [{"role": "user", "content": "walrus?"}, {"role": "assistant", "content": "walrus!"}]
%s
print(json.dumps([json.loads(span.to_json()) for span in exporter.get_finished_spans()]))
"""


def run(code, *arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def spans_of(story, data):
    return by_path(run(_HOST % textwrap.dedent(story), data))


def by_path(printed):
    """Each span by its path from the root."""
    assert "walrus" not in printed
    spans = {span["context"]["span_id"]: span for span in json.loads(printed)}

    def path(span):
        name = span["name"].removeprefix("turnkeep.")
        return f"{path(spans[span['parent_id']])}/{name}" if span["parent_id"] else name

    return {path(span): span for span in spans.values()}


@pytest.mark.parametrize("on_own_thread", [True, False])
def test_each_span_is_under_what_caused_it(data, on_own_thread):
    spans = spans_of(
        f"""
        with turnkeep.Runtime(data) as runtime:
            if not {on_own_thread}:  # as if the actor were always busy
                turnkeep.actors.session.SessionActor.try_occupy = lambda actor, held: None
            session = runtime.session("s", auto_commit_policy={{"message_count_threshold": 5}})
            with host("first"):
                session.append(TURN)
                session.context()
                session.commit().wait()
            with host("second"):
                session.append(TURN * 3)
                session.wait()
            with host("third"):
                session.sync([*session.history(), TURN[0]])
        """,
        data,
    )
    assert sorted(spans) == [
        *("first", "first/append", "first/commit", "first/commit/summarise", "first/context"),
        *("second", "second/append", "second/append/commit", "second/append/commit/summarise"),
        *("third", "third/sync"),
    ]
    assert spans["first/append"]["attributes"] == {"gen_ai.conversation.id": "s", "turnkeep.added": 2}
    assert spans["first/context"]["attributes"]["turnkeep.tokens"] > 0
    assert spans["second/append/commit"]["attributes"]["turnkeep.cause"] == "size"
    assert spans["first/commit/summarise"]["attributes"]["gen_ai.conversation.id"] == "s"


def test_tasks_that_share_a_session_keep_their_own_parents(data):
    story = """
        async def turn(session, name):
            with host(name):
                await session.append(TURN)
                await session.commit()

        async def main():
            async with turnkeep.AsyncRuntime(data, summarise=False) as runtime:
                await asyncio.gather(*(turn(runtime.session("s"), name) for name in "abc"))

        asyncio.run(main())
        """
    assert set(spans_of(story, data)) == {name + rest for name in "abc" for rest in ("", "/append", "/commit")}


def test_a_failure_gives_its_type_and_none_of_its_words(data):
    story = """
        def summarise(request):
            with host("model", record_exception=False, set_status_on_exception=False):
                raise ValueError(request.transcript)

        with turnkeep.Runtime(data, summariser=summarise) as runtime:
            session = runtime.session("s")
            session.append(TURN)
            try:
                session.append(TURN, expect_last="walrus")
            except turnkeep.Conflict as error:
                assert "walrus" in str(error)
            commit = session.commit()
            while not commit.task().error:
                pass
        """
    spans = spans_of(story, data)
    assert "commit/summarise/model" in spans
    for path, kind in {"append": "Conflict", "commit/summarise": "SummaryFailed"}.items():
        assert (spans[path]["status"], spans[path]["attributes"]["error.type"]) == ({"status_code": "ERROR"}, kind)


def test_without_an_sdk_nothing_of_opentelemetry_is_imported(data):
    code = """
import sys, turnkeep
with turnkeep.Runtime(sys.argv[1]) as runtime:
    session = runtime.session("s")
    session.append({"role": "user", "content": "Hello."})
    session.context()
    session.commit().wait()
print([name for name in sys.modules if "opentelemetry" in name])
"""
    assert run(code, data) == "[]\n"


_DAEMON_SDK = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
provider = TracerProvider()
exporter = ConsoleSpanExporter(out=open(__file__ + ".spans", "a"), formatter=lambda span: span.to_json() + ",")
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
"""


def test_the_daemon_and_its_gateway_continue_the_trace_of_a_client(data, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_DAEMON_SDK)
    story = """
import httpx
from opentelemetry.propagate import inject
with turnkeep.connect(data) as store, host("client"):
    store.session("s").append(TURN)
    store.session("s").commit().wait()
with host("agent"):
    inject(headers := {"authorization": "Bearer walrus"})
    body = {"model": "gpt-4o", "messages": TURN[:1]}
    httpx.post(data + "/v1/chat/completions", json=body, headers=headers, trust_env=False).raise_for_status()
"""
    with gateway(data, env={"PYTHONPATH": tmp_path, "OTEL_SDK_DISABLED": "false"}) as (daemon, _):
        of_host = run(_HOST % story, daemon.url)
        daemon.stop()
    spans = by_path("[" + (tmp_path / "sitecustomize.py.spans").read_text() + of_host.removeprefix("["))
    assert set(spans) >= {"client/append", "client/commit/summarise", "agent/gateway", "agent/gateway/sync"}
    assert spans["agent/gateway"]["attributes"] == {"http.response.status_code": 200}
