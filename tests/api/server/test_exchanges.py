"""Replays what a real OpenViking server was asked, and compares the answers."""

import json
import re
from pathlib import Path
from urllib.parse import quote

import pytest

from support.corpus import PUBLIC_DATA
from support.daemon import Daemon, result, session_path, settled
from support.fake_model import FakeModel

ROOT = Path(__file__).parents[3]
RECORDING = PUBLIC_DATA / "openviking/exchanges.jsonl"

OK, INVALID, MISSING = (200, None), (400, "INVALID_ARGUMENT"), (404, "NOT_FOUND")

# Each deliberate difference: turnkeep's answer, and the words by which docs/openviking.md lists it.
DIFFERENCES = {
    "create idle too small": (OK, "`idle_timeout_seconds`"),
    "add role junk": (INVALID, "unknown `role`"),
    "add bad peer": (OK, "`peer_id`"),
    "add bad context uri": (OK, "`context` part"),
    "add non-string text": (INVALID, "is not a string"),
    "add object tool_output": (INVALID, "is not a string"),
    "add lone surrogate": (OK, "lone surrogate"),
    "batch 101": (OK, "over 100 messages"),
    "context budget 3": (INVALID, "`token_budget` too small"),
    "archive pending": (OK, "archive that is not summarised"),
    "fs stat": (MISSING, "`fs/stat`"),
    "recall": (MISSING, "`search/recall`"),
}

# What OpenViking reports of its own workings, and no session client reads.
LEFT_OUT = {
    *("memory_extraction_config", "trace_id", "telemetry", "created_by_account_id", "created_by_user_id"),
    *("llm_token_usage", "embedding_token_usage", "last_auto_commit_at", "last_idle_commit_accepted_at"),
    *("processing_seconds", "meta", "stage", "created_at_iso", "updated_at_iso", "execution_events"),
}
LEFT_OUT_OF_A_SESSION = {
    *("memories_extracted", "keep_recent_count", "retention_mode", "keep_recent_turn_count"),
    *("retained_message_token_budget", "min_raw_tail_steps"),
}


class Replay:
    """The recording leaves out the steps that set some cases up, and cuts long texts. This puts them back."""

    def __init__(self, http, model):
        self.http, self.model, self.task_id, self.memory_uri = http, model, None, None

    def send(self, exchange):
        case, path, body = exchange["case"], exchange["path"], exchange["request"]
        self._prepare(case, body)
        path = re.sub(r"(?<=/tasks/)[0-9a-f-]{36}", lambda _: self.task_id, path)
        path = re.sub(r"tr_c2_\w+", lambda _: self._stored_result(), path)
        if case == "content read":
            path = "/api/v1/content/read?uri=" + quote(self.memory_uri)
        content = body if body is None or isinstance(body, str) else json.dumps(body)
        had_key = "role" in exchange["response"]
        headers = {"Content-Type": "application/json"} | ({"X-API-Key": "any"} if had_key else {})
        response = self.http.request(exchange["method"], path, content=content, headers=headers)
        if case == "commit keep 2":
            self.task_id = result(response)["task_id"]
        elif case == "find":
            self.memory_uri = result(response)["memories"][0]["uri"]
        return response

    def _prepare(self, case, body):
        match case:
            case "add big tool output":
                body["parts"][0]["tool_output"] += "line: build step ok\n" * 1500
            case "batch 101":
                body["messages"] = body["messages"][:1] * 101
            case "commit keep 2":
                self.model.stall()
            case "task completed":
                self.model.release()
                settled(self.http, session_path("s2"))
            case "commit default policy":
                self._talk("dflt")
            case "context WM commit then default commit":
                self._talk("mix")
            case "commit up_to_message_id (ignored)":
                body["up_to_message_id"] = self._talk("bound")[1]
            case "commit turn_budget" | "commit turn_budget again":
                self._talk("turn", words=200)
            case "claude-code: session-start":  # the hooks met a server that had no memories
                self.http.delete(session_path("s2"))
            case "auto-commit add 0":
                policy = {"message_count_threshold": 4, "keep_recent_count": 1}
                result(self.http.post("/api/v1/sessions", json={"session_id": "ac", "auto_commit_policy": policy}))

    def _talk(self, session_id, words=1):
        messages = [{"role": role, "content": "word " * words} for role in ("user", *["assistant"] * 3)]
        sent = self.http.post(f"{session_path(session_id)}/messages/batch", json={"messages": messages})
        return result(sent)["message_ids"]

    def _stored_result(self):
        return result(self.http.get(f"{session_path('s2')}/tool-results"))["tool_results"][0]["tool_result_id"]


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    if not RECORDING.exists():
        pytest.skip("needs the recording of OpenViking's answers")
    exchanges = [json.loads(line) for line in RECORDING.read_text().splitlines()]
    with FakeModel() as model:
        env = {"TURNKEEP_MODEL": model.name, "TURNKEEP_MODEL_URL": model.url, "TURNKEEP_MODEL_KEY": "none"}
        with Daemon(tmp_path_factory.mktemp("replay"), env=env) as daemon:
            replay = Replay(daemon.http, model)
            return [(exchange, replay.send(exchange)) for exchange in exchanges]


def outcome(status, body):
    return status, ((body or {}).get("error") or {}).get("code")


def test_statuses_and_codes_are_openvikings_but_for_the_listed_differences(replayed):
    differing = {
        exchange["case"]: ours
        for exchange, response in replayed
        if (ours := outcome(response.status_code, response.json())) != outcome(exchange["status"], exchange["response"])
    }
    assert differing == {case: ours for case, (ours, _) in DIFFERENCES.items()}


def test_replies_hold_the_keys_that_clients_read(replayed):
    missing = {}
    for exchange, response in replayed:
        if exchange["status"] == response.status_code == 200:
            theirs, ours = (body.get("result", body) for body in (exchange["response"], response.json()))
            if isinstance(theirs, list) and theirs and ours:
                theirs, ours = theirs[0], ours[0]
            if isinstance(theirs, dict):
                keys = theirs.keys() - ours.keys() - LEFT_OUT - (LEFT_OUT_OF_A_SESSION if "user" in theirs else set())
                keys |= theirs["stats"].keys() - ours["stats"].keys() if "estimatedTokens" in theirs else set()
                missing |= {exchange["case"]: keys} if keys else {}
    assert missing == {}


def test_a_missing_session_or_task_is_named_as_the_sdk_expects(replayed):
    compared = 0
    for exchange, response in replayed:
        details = (exchange["response"].get("error") or {}).get("details") or {}
        if details.get("type") in ("session", "task"):
            assert details.items() <= response.json()["error"]["details"].items()
            compared += 1
    assert compared >= 5


def test_the_manual_lists_every_difference():
    page = (ROOT / "docs/openviking.md").read_text()
    listed = [words for _, words in DIFFERENCES.values()] + [f"`{key}`" for key in LEFT_OUT | LEFT_OUT_OF_A_SESSION]
    assert [words for words in listed if words not in page] == []
