import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.daemon import refusal, result, session_path, settled
from turnkeep import Runtime

INVALID, MISSING = (400, "INVALID_ARGUMENT"), (404, "NOT_FOUND")


def append(http, path, *texts, **fields):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return result(http.post(f"{path}/messages/batch", json={"messages": messages, **fields}))


def history(http, path, **query):
    page = result(http.get(f"{path}/messages", params={"format": "openai", **query}))
    return [message["content"] for message in page["messages"]]


def error_type(response):
    return response.json()["error"]["details"]["error_type"]


def test_results_are_those_of_the_embedded_runtime(daemon, http, path, session_id):
    call = {"id": "c1", "type": "function", "function": {"name": "bash", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Build it.", "unknown": [1, {"a": None}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "step ok\n" * 4000 + "NEEDLE"},
        {"role": "user", "content": "Thanks."},
    ]
    result(http.post(f"{path}/messages/batch", json={"messages": messages, "format": "openai"}))
    result(http.post(f"{path}/commit", json={"keep_recent_count": 1}))
    settled(http, path)
    tools = [{"type": "function", "function": {"name": "bash", "parameters": {}}}]
    with Runtime(daemon.data, summarise=False) as runtime:
        session = runtime.session(session_id, format="native")
        [stored] = session.tool_results()
        stored_path = f"{path}/tool-results/{stored.tool_result_id}"
        assert result(http.get(f"{path}/context")) == session.context().wire()
        read = {"token_budget": 2000, "tools": tools, "format": "anthropic", "cache_breakpoints": True}
        assert result(http.post(f"{path}/context", json=read)) == session.context(**read).wire()
        assert result(http.get(f"{path}/archives")) == [archive.wire() for archive in session.archives()]
        assert result(http.get(f"{path}/archives/archive_001")) == session.archive("archive_001").wire()
        assert result(http.get(f"{path}/tool-results")) == {"tool_results": [stored.wire()]}
    assert result(http.get(stored_path, params={"offset": 32000}))["content"] == "NEEDLE"
    assert result(http.get(f"{stored_path}/search", params={"q": "NEEDLE"}))["matches"][0]["offset"] == 32000
    assert result(http.get(f"{path}/messages?format=openai"))["messages"] == messages
    assert result(http.post(f"{path}/archives/retry", json={"from_archive": "archive_001"})) == {
        "archive_ids": ["archive_001"]
    }


def test_every_id_names_a_session_of_its_own_inside_the_store(daemon, session_id):
    ids = ["a/b", "a%2Fb", "a/messages", "a", "A", "a b", "a+b", ".", "..", "../../x", "会话:1", "a\n\0?#", "é" * 1024]
    with httpx.Client(base_url=daemon.url, headers={"X-OpenViking-User": f"../{session_id}"}) as http:
        for id in ids:
            assert append(http, session_path(id), repr(id))["session_id"] == id
        assert [history(http, session_path(id)) for id in ids] == [[repr(id)] for id in ids]
        assert [entry["session_id"] for entry in result(http.get("/api/v1/sessions"))] == sorted(ids)
        page = result(http.get("/api/v1/sessions", params={"after": "A", "limit": 1}))
    assert [entry["session_id"] for entry in page] == ["a"]
    [folder] = (daemon.data / "users/default").glob(f"*{session_id}")
    assert len(list(folder.glob("sessions/*/messages.jsonl"))) == len(ids)


def test_an_id_that_is_not_utf8_or_too_long_is_refused(http):
    assert refusal(http.get("/api/v1/sessions/%FF")) == INVALID
    assert refusal(http.get(session_path("x" * 1025))) == INVALID
    assert refusal(http.get("/api/v1/sessions?after=%FF")) == INVALID


def test_an_append_with_an_id_is_stored_once(http, path):
    message = {"role": "user", "content": "once", "id": "m1"}
    assert [result(http.post(f"{path}/messages", json=message))["added"] for _ in range(2)] == [1, 0]
    assert append(http, path, "once", ids=["m1"])["added"] == 0
    assert refusal(http.post(f"{path}/messages", json=message | {"content": "other"})) == (409, "CONFLICT")


def test_a_batch_carries_times_and_pins(http, path):
    append(http, path, "a", "b", format="openai", created_at=["2020-01-01T00:00:00Z", None], pinned=True)
    first, second = result(http.get(f"{path}/messages"))["messages"]
    assert first["created_at"] == "2020-01-01T00:00:00Z" != second["created_at"]
    assert first["pinned"] and second["pinned"]


def test_a_batch_with_one_bad_message_stores_nothing(http, path):
    append(http, path, "kept")
    response = http.post(f"{path}/messages/batch", json={"messages": [{"role": "user", "content": "x"}, 5]})
    assert refusal(response) == INVALID
    assert response.json()["error"]["details"]["index"] == 1
    assert history(http, path) == ["kept"]


def test_open_and_append_create_only_when_allowed(http, path):
    response = http.post(f"{path}/messages/batch", json={"messages": [], "create": False})
    assert (refusal(response), error_type(response)) == (MISSING, "SessionNotFound")
    assert refusal(http.post(f"{path}/open", json={"create": "never"})) == MISSING
    made = result(http.post(f"{path}/open", json={"create": "must", "config": {"token_budget": 1000}}))
    assert made["auto_commit_policy"]["pending_token_threshold"] == 700
    assert refusal(http.post(f"{path}/open", json={"create": "must"})) == (409, "ALREADY_EXISTS")
    changed = result(http.post(f"{path}/open", json={"config": {"auto_commit_policy": None}}))
    assert (changed["token_budget"], changed["auto_commit_policy"]) == (1000, None)


def test_a_misspelled_or_misplaced_field_is_never_ignored_silently(http, path, session_id):
    made = result(http.post("/api/v1/sessions", json={"session_id": session_id, "token_budgt": 9}))
    assert made["ignored_fields"] == ["token_budgt"]
    append(http, path, "a", "b")
    assert refusal(http.post(f"{path}/commit", json={"keep_recent": 2})) == INVALID
    assert refusal(http.post(f"{path}/commit?keep_recent_count=2")) == INVALID
    assert refusal(http.post(f"{path}/messages/batch", json={"messages": [], "id": ["x"]})) == INVALID
    assert refusal(http.post(f"{path}/rewind", json={})) == INVALID
    assert result(http.get(path))["message_count"] == 2


def test_a_commit_takes_null_for_absent(http, path):
    append(http, path, "a")
    assert result(http.post(f"{path}/commit", json={"keep_recent_count": None, "reset_context": None}))["archived"]


def test_a_budget_too_small_names_one_that_works(http, path):
    append(http, path, "word " * 500)
    response = http.get(f"{path}/context?token_budget=1")
    assert error_type(response) == "BudgetTooSmall"
    minimum = response.json()["error"]["details"]["minimum"]
    assert result(http.get(f"{path}/context?token_budget={minimum}"))["estimatedTokens"] <= minimum


def test_history_is_paged(http, path):
    ids = append(http, path, "a", "b", "c")["message_ids"]
    assert history(http, path, after=ids[0], limit=1) == ["b"]
    assert history(http, path, last=2) == ["b", "c"]
    assert result(http.get(f"{path}/messages?limit=2"))["has_more"]


def test_fork_copies_and_rewind_removes(http, path, session_id):
    ids = append(http, path, "a", "b", "c", "d")["message_ids"]
    result(http.post(f"{path}/commit"))
    copy = result(http.post(f"{path}/fork", json={"session_id": f"{session_id}/copy", "up_to_message_id": ids[2]}))
    assert result(http.post(f"{path}/rewind", json={"up_to_message_id": ids[1]}))["total_message_count"] == 2
    assert (history(http, path), history(http, session_path(copy["session_id"]))) == (["a", "b"], ["a", "b", "c"])
    assert result(http.post(f"{path}/fork"))["total_message_count"] == 2
    assert result(http.post(f"{path}/rewind", json={"up_to_message_id": None}))["total_message_count"] == 0


def test_search_covers_a_session_or_all_of_a_users(daemon, session_id):
    with httpx.Client(base_url=daemon.url, headers={"X-OpenViking-User": session_id}) as http:
        [first] = append(http, session_path("one"), "The heron nests by the weir.")["message_ids"]
        append(http, session_path("two"), "A heron flew by.", "Nothing else did.")
        hits = result(http.get(f"{session_path('one')}/search?q=heron"))["hits"]
        assert [hit["message_id"] for hit in hits] == [first]
        hits = result(http.post("/api/v1/search", json={"q": "heron"}))["hits"]
        assert {hit["session_id"] for hit in hits} == {"one", "two"}
        assert refusal(http.get(f"{session_path('three')}/search?q=heron")) == MISSING


@pytest.mark.parametrize("text", ["a\ud83d", "<|endoftext|>", "\0", '\\"[{' * 200])
def test_awkward_text_comes_back_as_it_went_in(http, path, text):
    result(http.post(f"{path}/messages", content=json.dumps({"role": "user", "content": text})))
    assert history(http, path) == [text]


def test_a_body_saved_with_a_bom_and_crlf_is_read(http, path):
    result(http.post(f"{path}/messages", content='\ufeff{"role": "user",\r\n "content": "é"}\r\n'.encode()))
    assert history(http, path) == ["é"]


@pytest.mark.parametrize(
    "body",
    [b"{", b"[]", b"\xff", b'{"role":"user","content":"x","n":NaN}', b'{"n":%b}' % (b"1" * 5000), b'{"\\ud800":1}'],
    ids=lambda body: repr(body[:30]),
)
def test_a_body_that_is_no_message_is_a_400(http, path, body):
    assert refusal(http.post(f"{path}/messages", content=body)) == INVALID
    assert refusal(http.get(path)) == MISSING


def test_unknown_routes_and_methods_get_the_envelope(http, path):
    assert refusal(http.get("/api/v1/resources")) == MISSING
    response = http.put(path)
    assert (response.status_code, response.headers["allow"]) == (405, "GET, DELETE")
    assert refusal(http.post("/health"))[0] == 405
    assert http.head("/health").status_code == 200


def test_reads_that_race_appends_and_commits_are_never_short(daemon, http, path):
    acknowledged = [append(http, path, "0")["added"]]

    def write():
        for n in range(1, 120):
            acknowledged[0] += append(http, path, str(n))["added"]
            if n % 20 == 0:
                result(http.post(f"{path}/commit", json={"keep_recent_count": 3}))

    def read(writer):
        reads = 0
        while not reads or not writer.done():
            before = acknowledged[0]
            context = result(http.get(f"{path}/context"))
            page = result(http.get(f"{path}/messages"))
            shown = [int(message["parts"][0]["text"]) for message in context["messages"]]
            covered = page["message_ids"].index(last) + 1 if (last := context["covered_through"]) else 0
            assert shown == list(range(covered, covered + len(shown)))
            assert covered + len(shown) >= before
            assert [message["seq"] for message in page["messages"]][:before] == list(range(1, before + 1))
            reads += 1

    with ThreadPoolExecutor(3) as pool:
        writer = pool.submit(write)
        for job in [writer, pool.submit(read, writer), pool.submit(read, writer)]:
            job.result()


def test_tasks_come_in_pages_for_a_client_that_asks_for_a_cursor(http, path, session_id):
    for _ in range(3):
        result(http.post(f"{path}/messages", json={"role": "user", "content": "hello"}))
        result(http.post(f"{path}/commit"))
    query = {"resource_id": session_id, "pagination": "cursor", "limit": 2}
    first = result(http.get("/api/v1/tasks", params=query))
    last = result(http.get("/api/v1/tasks", params=query | {"cursor": first["next_cursor"]}))
    assert (first["has_more"], last["has_more"], last["next_cursor"]) == (True, False, None)
    listed = result(http.get("/api/v1/tasks", params={"resource_id": session_id}))
    assert [task["task_id"] for task in first["items"] + last["items"]] == [task["task_id"] for task in listed]
    assert len(listed) == 3
