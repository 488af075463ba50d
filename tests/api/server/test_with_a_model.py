"""The pipeline, seen over HTTP, with a loopback model."""

import pytest

from support.daemon import Daemon, eventually, result, settled
from support.fake_model import ERROR_TEXT, FakeModel
from support.metrics import scrape

WINDOW = 4096


@pytest.fixture(scope="module")
def model():
    with FakeModel(window=WINDOW) as model:
        yield model


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, model):
    arguments = ("--model", model.name, "--model-url", model.url, "--model-window", str(WINDOW), "--log-level", "debug")
    with Daemon(tmp_path_factory.mktemp("model"), *arguments, env={"TURNKEEP_MODEL_KEY": "secret-model"}) as daemon:
        yield daemon


@pytest.fixture(autouse=True)
def recovered(model):
    yield
    model.recover()


def say(role, text):
    return {"role": role, "content": text}


def step(n, output):
    call = {"id": f"c{n}", "type": "function", "function": {"name": "bash", "arguments": "{}"}}
    return [say("assistant", None) | {"tool_calls": [call]}, say("tool", output) | {"tool_call_id": f"c{n}"}]


def commit(http, path, messages, **retention):
    result(http.post(f"{path}/messages/batch", json={"messages": messages, "format": "openai"}))
    return "/api/v1/tasks/" + result(http.post(f"{path}/commit", json=retention))["task_id"]


def test_an_outage_hides_nothing_shows_in_the_metrics_and_heals_with_no_new_commit(daemon, http, path, model):
    messages = [say("user", "Note FACT-heron."), say("assistant", "Noted.")]
    model.fail(503)
    task = commit(http, path, messages)
    eventually(lambda: result(http.get(task))["error"])
    assert result(http.get(f"{path}/context?format=openai"))["messages"] == messages
    assert result(http.get(f"{path}/archives"))[0]["state"] == "failed"
    ready, during = http.get("/ready"), scrape(http)
    assert (ready.status_code, ready.json()["checks"]["summariser"]) == (200, "failing")
    assert "503" in ready.json()["summariser"]["last_error"]
    assert during["archives", "failed"] == during["unsettled_sessions",] == 1
    assert during["oldest_uncovered_archive_age_seconds",] > 0 < during["model_calls_total", "failed"]

    model.recover()
    eventually(lambda: result(http.get(task))["status"] == "completed")
    assert "FACT-heron" in result(http.get(f"{path}/context"))["latest_archive_overview"]
    eventually(lambda: scrape(http)["archives_completed_total",] > during["archives_completed_total",])
    after = scrape(http)
    assert after["archives", "failed"] == after["oldest_uncovered_archive_age_seconds",] == 0
    assert after["model_calls_total", "ok"] > 0 < after["model_tokens_total", "prompt"]
    assert after["request_seconds_count", "commit", "200"] > 0 < after["resident_actors", "session"]
    assert http.get("/ready").json()["summariser"]["last_error"] is None
    for secret in ("heron", "secret-model", ERROR_TEXT):
        assert secret not in daemon.log() + http.get("/metrics").text + ready.text


PADDING = "and so on " * 60
BACKLOGS = {
    "many Turns": [say(role, f"FACT-{role}{n} {PADDING}") for n in range(30) for role in ("user", "assistant")],
    "one long Turn": [say("user", "Go."), *(m for n in range(60) for m in step(n, f"FACT-step{n} {PADDING}"))],
    "one huge message": [say("user", "FACT-huge " + PADDING * 250), say("assistant", "Read.")],
    "one huge output": [say("user", "Go."), *step(0, "FACT-output\n" + "a line of output\n" * 60_000)],
}


@pytest.mark.parametrize("backlog", BACKLOGS)
def test_a_backlog_commits_within_the_window(http, path, model, backlog):
    messages, before = BACKLOGS[backlog], len(model.requests)
    task = commit(http, path, messages)
    settled(http, path)
    assert result(http.get(task))["status"] == "completed"
    assert not any(archive["degraded"] for archive in result(http.get(f"{path}/archives")))
    requests = model.requests[before:]
    assert max(request.tokens for request in requests) <= WINDOW
    prompts = "\n".join(request.prompt for request in requests)
    facts = [text.split()[0] for message in messages if (text := message["content"] or "").startswith("FACT")]
    assert [fact for fact in facts if fact not in prompts] == []
    assert result(http.get(f"{path}/messages?format=openai"))["messages"] == messages


def test_sigterm_does_not_wait_for_a_stalled_model_and_the_task_outlives_it(daemon, path, model):
    model.stall()
    asked = len(model.requests)
    task = commit(daemon.http, path, [say("user", "Note FACT-weir.")])
    model.wait_for(asked + 1)
    assert daemon.stop() == 0
    model.recover()
    http = daemon.start().http
    eventually(lambda: result(http.get(task))["status"] == "completed")
    assert "FACT-weir" in result(http.get(f"{path}/context"))["latest_archive_overview"]
