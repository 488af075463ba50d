"""What a search may ask for, and the routes for health, waiting and overviews, through OpenViking's own SDK."""

import itertools
from contextlib import contextmanager

import pytest
from openviking_sdk import OpenVikingError, SyncHTTPClient

from support.chat import reply, user
from support.daemon import Daemon
from support.fake_model import FakeModel
from turnkeep import Runtime, connect
from turnkeep.mcp.tools import TOOLS

USERS = map("user{}".format, itertools.count())
BOAT = "My boat is called Kestrel."


@contextmanager
def clients(daemon):
    """OpenViking's and turnkeep's, for a user who has nothing yet."""
    name = next(USERS)
    sdk = SyncHTTPClient(url=daemon.url, user=name)
    sdk.initialize()
    with connect(daemon.url, user=name) as store:
        yield sdk, store
    sdk.close()


@pytest.fixture(scope="module")
def daemon(new_store):
    with Daemon(new_store("options")) as daemon:
        yield daemon


@pytest.fixture
def pair(daemon):
    with clients(daemon) as pair:
        yield pair


@pytest.fixture(scope="module")
def modelled(new_store):
    with FakeModel() as model:
        env = {"TURNKEEP_MODEL": model.name, "TURNKEEP_MODEL_URL": model.url, "TURNKEEP_MODEL_KEY": "none"}
        with Daemon(new_store("modelled"), env=env) as daemon:
            yield daemon, model


def found(sdk, query, limit=10, **options):
    return [memory["abstract"] for memory in sdk.find(query, limit=limit, options=options)["memories"]]


def recalled(sdk, query, session_id=None, limit=10, **options):
    return [entry["text"] for entry in sdk.search_context(query, session_id, limit=limit, options=options)["entries"]]


def test_a_period_finds_what_many_better_hits_outside_it_would_hide(pair):
    sdk, store = pair
    old = "We once saw a heron by the old mill on the river, far from the road."
    store.session("old").append(user(old), created_at="2024-03-01T23:30:00-02:00")
    store.session("new").append([user(f"heron heron {n}") for n in range(200)])
    assert old not in found(sdk, "heron", 3)
    assert found(sdk, "heron", 3, until="7d") == found(sdk, "heron", 3, since="2024-03-02", until="2024-03-02") == [old]
    assert found(sdk, "heron", until="2024-03-01") == found(sdk, "mill", since="2h") == []
    assert len(found(sdk, "heron", 3, since="2h")) == 3


def test_dedup_turns_leaves_a_hit_out_for_so_many_messages(pair):
    sdk, store = pair
    store.session("before").append(user(BOAT))
    store.session("copy").append(user(BOAT))
    shown = []
    for _ in range(5):
        shown.append(recalled(sdk, "boat", "now", dedup_turns=3))
        assert recalled(sdk, "boat", "now", dedup_turns=3) == []
        store.session("now").append(user("Go on."))
    assert shown == [[BOAT], [], [], [BOAT], []]
    assert recalled(sdk, "boat", "now") == recalled(sdk, "boat", "other", dedup_turns=3) == [BOAT]


def test_dedup_turns_makes_room_for_the_next_best_and_counts_only_what_was_shown(pair):
    sdk, store = pair
    store.session("before").append([user(f"Walrus number {n}.") for n in range(6)])
    assert recalled(sdk, "walrus", "now", dedup_turns=5, max_tokens=1) == []
    assert len({text for _ in range(6) for text in recalled(sdk, "walrus", "now", 1, dedup_turns=5)}) == 6


@pytest.mark.parametrize("data", ["folder", "postgres"], indirect=True)
def test_dedup_turns_holds_across_replicas(data):
    asked = {"query": "boat", "mode": "context", "session_id": "now", "dedup_turns": 2}
    with Runtime(data) as one, Runtime(data) as other:
        one.session("before").append(user(BOAT))
        shown = []
        for _ in range(3):
            shown += [BOAT in TOOLS["search"].call(replica, asked) for replica in (one, other)]
            other.session("now").append(user("Go on."))
        assert shown == [True, False, False, False, True, False]


def test_the_memory_tools_work_on_a_database(postgres_url):
    with Runtime(postgres_url) as runtime:
        stored = TOOLS["remember"].call(runtime, {"messages": [user(BOAT)]})
        uri = stored.removeprefix("Stored in ").removesuffix(".")
        assert uri in TOOLS["list"].call(runtime, {"uri": "viking://~/sessions"})
        assert BOAT in TOOLS["find"].call(runtime, {"query": "boat", "since": "2d"})
        assert BOAT in TOOLS["grep"].call(runtime, {"uri": uri, "pattern": "Kes.rel"})
        assert BOAT in TOOLS["read"].call(runtime, {"uris": f"{uri}/history/archive_001/messages.jsonl"})
        assert TOOLS["health"].call(runtime, {}) == "turnkeep is healthy."


def test_the_title_of_what_is_remembered_keeps_no_part_of_a_redacted_text(runtime):
    secret = "hunter2-" * 5
    TOOLS["remember"].call(runtime, {"messages": [user(f"{'My key. ' * 8}{secret}")]})
    runtime.redact(secret)
    assert [entry.title for entry in runtime.sessions()] == [("My key. " * 8).strip()]


def test_whole_texts_and_levels(pair):
    sdk, store = pair
    text = "Some filler here. " * 60 + "The puffin is last."
    store.session("s").append(user(text))
    [hit] = sdk.find("puffin", options={"read_content": True, "level": [2]})["memories"]
    assert hit["content"] == text != hit["abstract"]
    assert recalled(sdk, "puffin", detail="full") == [text] != recalled(sdk, "puffin")
    assert found(sdk, "puffin", level=[0, 1]) == []


@pytest.mark.parametrize(
    "option",
    [
        {"rewrite": True},
        {"peer_scope": "actor"},
        {"other_peer_penalty": 0.5},
        {"include_provenance": True},
        {"tags": ["a=b"]},
        {"quotas": {"junk": 1}},
        {"dedup_turns": 2, "mode": "list"},
        {"since": "2025-01-02", "until": "2025-01-01"},
        {"until": "999999999w"},
        {"no_such_option": 1},
    ],
    ids=str,
)
def test_an_option_that_cannot_work_is_refused_by_name(daemon, option):
    answer = daemon.http.post("/api/v1/search/search", json={"query": "tea", "mode": "context"} | option)
    assert answer.status_code == 400
    assert next(iter(option)) in answer.json()["error"]["message"]


def test_options_that_ask_for_nothing_are_taken(daemon):
    idle = {"tags": [], "filter": None, "rewrite": "auto", "limit": None, "search_type": "keywords", "telemetry": False}
    assert daemon.http.post("/api/v1/search/search", json={"query": "tea"} | idle).status_code == 200


def test_grep_gives_the_lines_beside_a_match(daemon):
    with connect(daemon.url) as store:
        store.session("lines").append(user("one\ntwo\nthree"), ids=["m"])
    asked = {"uri": "viking://~/sessions/lines/messages/m", "pattern": "two", "before_context": 5, "after_context": 1}
    [match] = daemon.http.post("/api/v1/search/grep", json=asked).json()["result"]["matches"]
    assert match["before_context"] + match["after_context"] == [
        {"line": 1, "content": "one"},
        {"line": 3, "content": "three"},
    ]


def test_what_was_recalled_is_not_found_again_and_a_prompt_does_not_recall_itself(pair):
    """Each chat stores its prompt with the recalled text, in both the ways that OpenViking's integrations do."""
    sdk, _ = pair
    question = "What is my boat called?"
    sdk.add_message("first", "user", BOAT)
    sdk.add_message("typed", "user", question)
    assert found(sdk, question) == [BOAT, question]
    for chat in map(str, range(5)):
        block = f"<openviking_context>\n[1] {' '.join(recalled(sdk, question, chat))}\n</openviking_context>"
        sdk.add_message(chat, "user", f"{block}\n{question}")
        assert recalled(sdk, question, chat) == [BOAT]
        sdk.add_message(chat, "assistant", parts=[{"type": "context", "uri": "viking://~", "abstract": block}])
        sdk.commit_session(chat)
    assert recalled(sdk, question) == [BOAT]
    assert found(sdk, "Kestrel") == [BOAT]


def test_overviews_carry_the_users_words(pair):
    sdk, store = pair
    store.session("s", title="Sailing").append([user(BOAT), reply("Noted.")])
    sdk.commit_session("s")
    sdk.wait_processed()
    session = "viking://~/sessions/s"
    assert BOAT in sdk.get_session_context("s")["latest_archive_overview"]
    assert BOAT in sdk.overview(session)
    assert BOAT in sdk.overview(f"{session}/history/archive_001")
    assert BOAT in sdk.abstract(f"{session}/history/archive_001")
    assert sdk.abstract(session) == "Sailing"
    assert sdk.overview("viking://~/sessions").endswith("/sessions/s Sailing")
    with pytest.raises(OpenVikingError) as refused:
        sdk.abstract("viking://~/sessions/other")
    assert refused.value.code == "NOT_FOUND"


def test_a_policy_that_comes_with_a_batch_applies_to_it(daemon):
    policy = {"message_count_threshold": 4, "keep_recent_count": 2}
    batch = {"messages": [user(), reply()] * 3, "auto_commit_policy": policy}
    assert daemon.http.post("/api/v1/sessions/policy/messages/batch", json=batch).status_code == 200
    with connect(daemon.url) as store:
        assert store.session("policy").info().commit_count == 1


def test_waiting_covers_the_callers_summaries_and_nobody_elses(modelled):
    daemon, model = modelled
    with clients(daemon) as (sdk, store), clients(daemon) as (other, _):
        model.stall()
        store.session("s").append([user(), reply()])
        store.session("s").commit()
        store.session("newer").append(user())
        late = daemon.http.post("/api/v1/system/wait", json={"timeout": 0.1}, headers={"X-Turnkeep-User": store.user})
        assert late.json()["error"]["code"] == "DEADLINE_EXCEEDED"
        assert sdk.is_healthy() and sdk.get_status()["components"]["queue"]["status"].endswith(": 1.")
        other.wait_processed()
        model.release()
        sdk.wait_processed()
        assert store.session("s").info().uncovered_archives == 0


def test_quotas_cap_each_category_and_a_purpose_keeps_places_for_memories(modelled):
    daemon, model = modelled
    liked = "The user likes a pot of tea with the morning paper."
    model.answer(
        {"facts": ["Tea."], "memories": [{"type": "preference", "text": liked, "sources": [1], "date": "2025-01-31"}]},
        1,
    )
    with clients(daemon) as (sdk, store):
        store.session("s").append([user("I like a pot of it with the morning paper."), reply()])
        assert store.session("s").commit().wait().result.memories_extracted
        store.session("t").append([user(f"green tea {n}") for n in range(30)])
        assert liked not in recalled(sdk, "green tea", limit=2)
        assert liked in recalled(sdk, "green tea", limit=2, purpose="coding")
        assert recalled(sdk, "green tea", quotas={"preferences": 3}) == [liked]
        assert len(recalled(sdk, "green tea", quotas={"preferences": 1, "events": 2})) == 3
        assert found(sdk, "tea", since="2025-01-31T12:00:00Z", until="2025-02-01") == [liked]
