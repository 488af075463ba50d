import json
import re

import pytest

from support.daemon import Daemon, refusal, result, session_path
from turnkeep import InvalidArgument
from turnkeep.server.daemon import address_of
from turnkeep.server.identity import Keys
from turnkeep.server.routes import api_endpoints

DENIED, UNKNOWN, MISSING = (403, "PERMISSION_DENIED"), (401, "UNAUTHENTICATED"), (404, "NOT_FOUND")
ROOT, ADA, BOB, CY, BOSS = ({"X-API-Key": f"secret-{name}"} for name in ("root", "ada", "bob", "cy", "boss"))
ENTRIES = [
    {"key": "secret-ada", "user": "ada", "account": "acme"},
    {"key": "secret-bob", "user": "bob", "account": "acme"},
    {"key": "secret-cy", "user": "ada", "account": "other"},
    {"key": "secret-boss", "user": "boss", "account": "acme", "role": "admin"},
]
HELLO = {"role": "user", "content": "hello heron"}


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyed")
    (folder / "keys.json").write_text(json.dumps({"keys": ENTRIES}))
    env = {"TURNKEEP_KEYS_FILE": folder / "keys.json", "TURNKEEP_API_KEY": "secret-root"}
    with Daemon(folder / "data", "--log-level", "debug", env=env) as daemon:
        yield daemon


def who(http, headers):
    health = http.get("/health", headers=headers).json()
    return tuple(health.get(name) for name in ("auth_mode", "account_id", "user_id", "role"))


def test_with_no_key_the_headers_name_the_user(http, path):
    ada = {"X-OpenViking-User": "ada"}
    result(http.post(f"{path}/messages", json=HELLO, headers=ada))
    assert refusal(http.get(path)) == MISSING
    assert result(http.get(path, headers={"X-Turnkeep-User": "%61da"}))["user"]["user_id"] == "ada"
    assert who(http, {}) == ("dev", None, None, None)
    assert who(http, {"X-API-Key": "any", "X-OpenViking-User": "张三".encode()}) == ("dev", "default", "张三", "root")
    for bad in ("", "%FF", "x" * 1025):
        assert refusal(http.get(path, headers={"X-Turnkeep-User": bad})) == (400, "INVALID_ARGUMENT")


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Host": "localhost.rebound.example"},
        {"Host": "127.0.0.1.rebound.example:1933"},
        {"Host": "[::1"},
        {"Origin": "https://site.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
    ids=str,
)
def test_with_no_key_a_web_page_is_refused(http, path, headers):
    assert refusal(http.post(f"{path}/messages", json=HELLO, headers=headers)) == DENIED
    for target in (f"{path}?auto_create=true", "/mcp", "/metrics", "/health", "/inspector"):
        assert refusal(http.get(target, headers=headers)) == DENIED
    assert refusal(http.get(path)) == MISSING


@pytest.mark.parametrize("host", ["localhost:1933", "LOCALHOST", "127.0.0.1:8080", "[::1]:1933"])
def test_with_no_key_the_daemons_own_pages_are_let_in(http, host):
    headers = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
    assert result(http.get("/api/v1/system/status", headers=headers))["user"] == "default"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0"])
def test_any_address_but_loopback_needs_a_key(host):
    with pytest.raises(InvalidArgument, match="TURNKEEP_API_KEY"):
        address_of(host, 0, Keys())
    assert address_of(host, 0, Keys("key"))[1][0] in ("0.0.0.0", "::")
    assert address_of("127.0.0.1", 0, Keys())[1][0] == "127.0.0.1"


def test_one_key_trusts_the_headers(data, path):
    with Daemon(data, env={"TURNKEEP_API_KEY": "secret-root\n"}) as daemon:
        http, ada = daemon.http, {"X-OpenViking-Account": "acme", "X-OpenViking-User": "ada"}
        bearer = {"Authorization": "Bearer secret-root", "Host": "turnkeep.example"}
        assert who(http, bearer | ada) == ("trusted", "acme", "ada", "root")
        assert refusal(http.post(f"{path}/messages", json=HELLO, headers=ada)) == UNKNOWN
        result(http.post(f"{path}/messages", json=HELLO, headers=ROOT | ada))
        assert refusal(http.get(path, headers=ROOT)) == MISSING


def test_every_route_needs_a_key_but_the_probes(keyed):
    paths = keyed.http.get("/openapi.json").json()["paths"]
    asked = [(method, re.sub(r"\{.*?\}", "x", path)) for path in paths for method in paths[path]]
    for method, path in [*asked, ("post", "/mcp"), ("get", "/unknown")]:
        assert refusal(keyed.http.request(method, path, headers={"X-API-Key": "secret-wrong"})) == UNKNOWN
        assert keyed.http.request(method, path).status_code == (200 if path in ("/health", "/ready") else 401), path
    assert who(keyed.http, {}) == ("api_key", None, None, None)
    assert keyed.http.get("/ready").json()["summariser"] is None
    assert "secret" not in keyed.log()


def test_a_users_key_fixes_the_identity(keyed):
    assert who(keyed.http, ADA | {"X-OpenViking-User": "bob"}) == ("api_key", "acme", "ada", "user")
    assert who(keyed.http, ADA | {"X-Turnkeep-User": "ada"}) == ("api_key", "acme", "ada", "user")
    assert who(keyed.http, ROOT | {"X-OpenViking-User": "bob"}) == ("api_key", "default", "bob", "root")
    for claim in ({"X-Turnkeep-User": "bob"}, {"X-Turnkeep-Account": "other"}):
        assert refusal(keyed.http.get("/api/v1/sessions", headers=ADA | claim)) == DENIED


@pytest.mark.parametrize("stranger", [BOB, CY, BOSS], ids=["colleague", "namesake", "admin"])
def test_no_route_reaches_another_users_data(keyed, path, session_id, stranger):
    http = keyed.http
    output = {"type": "tool", "tool_id": "c", "tool_name": "bash", "tool_output": "heron " * 5000}
    batch = {"messages": [HELLO, {"role": "assistant", "parts": [output]}]}
    result(http.post(f"{path}/messages/batch", json=batch, headers=ADA))
    ids = {
        "session_id": session_id,
        "archive_id": "archive_001",
        "branch_id": "br_0",
        "task_id": result(http.post(f"{path}/commit", headers=ADA))["task_id"],
        "tool_result_id": result(http.get(f"{path}/tool-results", headers=ADA))["tool_results"][0]["tool_result_id"],
    }
    search = {"type": "tool_use", "id": "t", "name": "search_history", "input": {"q": "heron"}}
    bodies = {
        "sync": {"messages": [], "create": False},
        "compare": {"messages": []},
        "tighten": {"window": 4096, "input_tokens": 5000},
        "remove": {"message_id": "m"},
        "redact": {"text": "heron"},
        "unpin": {"name": "todo"},
        "move_session": {"user": "bob"},
        "rewind": {"up_to_message_id": None},
        "open_session": {"create": "never"},
        "run_tool": {"call": search, "format": "anthropic"},
    }
    # The schemas hold nobody's data, and an agent needs them before its session exists.
    assert result(http.get(f"{path}/tools", headers=stranger)) == result(
        http.get(f"{session_path('absent')}/tools", headers=stranger)
    )
    for route in api_endpoints():
        name = route.name
        if ids.keys() & set(route.parameters) and not name.startswith("append") and name != "tools":
            query = {"q": "heron"} if route.method == "GET" else None
            target = route.path.format(**ids)
            expected = DENIED if name == "move_session" and stranger is not BOSS else MISSING
            answer = http.request(route.method, target, params=query, json=bodies.get(name), headers=stranger)
            assert refusal(answer) == expected, name
            if route.method == "GET":
                result(http.get(target, params=query, headers=ADA))
    assert result(http.get("/api/v1/sessions", headers=stranger)) == []
    assert result(http.get("/api/v1/tasks", params={"resource_id": session_id}, headers=stranger)) == []
    assert result(http.post("/api/v1/search", json={"q": "heron"}, headers=stranger))["hits"] == []
    assert result(http.get(path, headers=ADA))["total_message_count"] == 2


def test_only_root_or_the_accounts_admin_erases_a_user(keyed):
    http, path = keyed.http, session_path("s")
    for account, eraser, refused in (("acme", BOSS, (ADA, BOB)), ("other", ROOT, (BOSS, CY))):
        dee, target = ROOT | {"X-Turnkeep-Account": account, "X-Turnkeep-User": "dee"}, f"accounts/{account}/users/dee"
        result(http.post(f"{path}/messages", json=HELLO, headers=dee))
        for key in refused:
            assert refusal(http.delete(f"/api/v1/admin/{target}", headers=key)) == DENIED
        assert result(http.get(path, headers=dee))["message_count"] == 1
        result(http.delete(f"/api/v1/admin/{target}", headers=eraser))
        assert refusal(http.get(path, headers=dee)) == MISSING
    assert refusal(http.delete("/api/v1/admin/accounts/acme/users/ada", headers=ADA)) == DENIED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_keys_file_is_read_however_it_was_saved(tmp_path, encoding):
    file = tmp_path / "keys.json"
    file.write_text(json.dumps({"keys": ENTRIES}, indent=2) + "\n\n", encoding, newline="\r\n")
    assert Keys(None, file).caller({b"x-api-key": b"secret-cy"}) == ("other", "ada", "user")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1"),
        ('{"keys": []}', "at least 1"),
        ('{"secret-ada": "ada"}', "keys"),
        ('{"keys": [{"secret-ada": "ada"}]}', "user"),
        ('{"keys": [{"key": "k", "user": "ada", "secret-bob": "bob"}]}', "Extra"),
        ('{"keys": [{"key": " ", "user": "ada"}]}', "printable ASCII"),
        ('{"keys": [{"key": "secret-ada", "user": "ada", "role": "root"}]}', "role"),
        (json.dumps({"keys": [ENTRIES[0], ENTRIES[0] | {"user": "bob"}]}), "given twice"),
    ],
)
def test_a_bad_keys_file_is_refused_without_quoting_a_key(tmp_path, text, cause):
    (file := tmp_path / "keys.json").write_text(text)
    with pytest.raises(InvalidArgument, match=cause) as caught:
        Keys(None, file)
    assert str(file) in caught.value.message
    assert "secret" not in caught.value.message.replace(str(file), "")


def test_a_blank_key_or_a_missing_file_never_means_no_key(tmp_path):
    for key, file in (("", None), (" ", None), (None, tmp_path / "missing")):
        with pytest.raises(InvalidArgument):
            Keys(key, file)
    assert Keys("k").caller({b"x-api-key": b""}) is None
