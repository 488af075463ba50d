import pytest

from support.daemon import Daemon, refusal, result
from support.stores import fill, on_hooked_disk
from support.summaries import reply, step, user
from turnkeep import Runtime
from turnkeep.core.messages.turns import MISSING_RESULT_TOKENS
from turnkeep.core.operations.timeline import STRETCH_MESSAGES, ReadTimeline

ADA, BOB, ROOT = ({"X-API-Key": key} for key in ("ada-key", "bob-key", "root-key"))
ROUTES = ["timeline", "context", "messages", "archive"]
QUERY = {"session_id": "..", "token_budget": 500, "archive_id": "archive_001"}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspector")
    keys = folder / "keys.json"
    keys.write_text('{"keys": [{"key": "ada-key", "user": "ada"}, {"key": "bob-key", "user": "bob"}]}')
    with Runtime(folder / "data") as runtime:
        fill(runtime.session("..", user="ada"))
    with Daemon(folder / "data", env={"TURNKEEP_API_KEY": "root-key", "TURNKEEP_KEYS_FILE": keys}) as daemon:
        yield daemon


def test_only_the_pages_own_files_need_no_key(daemon):
    for path in ("/inspector", "/inspector/", "/inspector/static/app.js"):
        page = daemon.http.get(path)
        assert page.status_code == 200 and "default-src 'none'" in page.headers["Content-Security-Policy"]
    for path in ("/inspector/static/..%2Froutes.py", "/inspector/static/..%2Fapi%2Fcaller", "/inspector/static/no.js"):
        assert daemon.http.get(path).status_code == 404
    for route in (*ROUTES, "caller"):
        assert refusal(daemon.http.get(f"/inspector/api/{route}", params=QUERY))[0] == 401
    assert refusal(daemon.http.post("/inspector/api/retry", params=QUERY))[0] == 401


@pytest.mark.parametrize("route", ROUTES)
def test_a_key_opens_only_its_own_users_sessions(daemon, route):
    assert result(daemon.http.get(f"/inspector/api/{route}", params=QUERY, headers=ADA))
    assert refusal(daemon.http.get(f"/inspector/api/{route}", params=QUERY, headers=BOB))[0] == 404


def test_only_root_learns_who_the_users_are(daemon):
    assert [result(daemon.http.get("/inspector/api/caller", headers=key))["users"] for key in (BOB, ROOT)] == [
        [],
        ["ada"],
    ]


@pytest.mark.parametrize("format", ["openai", "anthropic", "responses", "native"])
@pytest.mark.parametrize("budget", [60, 400, 9000])
def test_the_context_is_exactly_the_hosts(daemon, format, budget):
    query = {"session_id": "..", "token_budget": budget, "format": format}
    found = result(daemon.http.get("/inspector/api/context", params=query, headers=ADA))
    with Runtime(daemon.data, summarise=False) as runtime:
        assert found["context"] == runtime.session("..", user="ada", format=format).context(budget).wire()
    assert [tuple(run.values()) for run in found["runs"]] == [(1, 8, "summarised"), (9, 9, "raw")]


def test_the_chart_follows_the_size_that_the_context_had(runtime):
    session, had = runtime.session("s", format="native"), []
    messages = [{"role": "system", "content": "Be brief. " * 50}]
    messages += [m for n in range(6) for m in (*user(f"Ask {n}."), *step("read", {}, "word " * 900), *reply("Done."))]
    for position, message in enumerate(messages, 1):
        session.append(message, format="openai")
        had.append(session.context().estimated_tokens - MISSING_RESULT_TOKENS * ("tool_calls" in message))
        if position in (7, 13, 17, 21):
            session.commit(keep_recent_count=2, enable_working_memory=position != 17).wait()
    session.append(user("Last."), format="openai")
    had.append(session.context().estimated_tokens)
    found = runtime.engine.ask(session.key, ReadTimeline())
    assert [tokens for _, tokens in found.sizes] == had
    assert found.tokens_now == had[-1]


def test_a_stretch_of_a_long_session_opens_only_its_own_archives(data):
    with Runtime(data, extraction_token_budget=1000) as runtime:
        session = runtime.session("s")
        session.append([message for number in range(4000) for message in user(f"message {number}")])
        session.commit().wait()
        assert len(session.archives()) > 25
    disk, runtime = on_hooked_disk(data)
    opened = set()
    with runtime:
        disk.hook = lambda what, path: what == "read" and path.endswith("messages.jsonl") and opened.add(path)
        found = runtime.backend.ask(session.key, ReadTimeline(2000))
    assert (found.first_seq, found.last_seq, len(found.units)) == (1801, 2200, STRETCH_MESSAGES)
    assert len(opened) == len(found.archives) + 1 < 8
