import json

import pytest

from support.daemon import Daemon, eventually, refusal, result
from support.stores import files_of, fill, on_hooked_disk
from support.summaries import reply, step, user
from turnkeep import Runtime
from turnkeep.core.messages.turns import MISSING_RESULT_TOKENS
from turnkeep.core.operations.inspection import Inspect
from turnkeep.core.operations.spans import ReadSpan
from turnkeep.core.operations.timeline import STRETCH_MESSAGES, ReadTimeline

ADA, BOB, ROOT = ({"X-API-Key": key} for key in ("ada-key", "bob-key", "root-key"))
ROUTES = ["timeline", "stamp", "span", "branch-usage"]
QUERY = {"session_id": "..", "token_budget": 500, "kind": "archive", "name": "archive_001"}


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
    for route in (*ROUTES, "caller", "sessions", "seq", "output"):
        assert refusal(daemon.http.get(f"/inspector/api/{route}", params=QUERY))[0] == 401
    assert refusal(daemon.http.post("/inspector/api/retry", params=QUERY))[0] == 401


@pytest.mark.parametrize("route", ROUTES)
def test_a_key_opens_only_its_own_users_sessions(daemon, route):
    assert result(daemon.http.get(f"/inspector/api/{route}", params=QUERY, headers=ADA))
    assert refusal(daemon.http.get(f"/inspector/api/{route}", params=QUERY, headers=BOB))[0] == 404


def test_only_root_learns_who_the_users_are(daemon):
    assert [result(daemon.http.get("/inspector/api/caller", headers=key))["users"] for key in (BOB, ROOT)] == [
        [],
        [["default", "ada"]],
    ]


@pytest.mark.parametrize("format", ["openai", "anthropic", "responses", "native"])
@pytest.mark.parametrize("budget", [60, 400, 9000])
def test_the_context_is_exactly_the_hosts(daemon, format, budget):
    query = {"session_id": "..", "token_budget": budget, "format": format, "as_json": True}
    found = result(daemon.http.get("/inspector/api/timeline", params=query, headers=ADA))["context"]
    with Runtime(daemon.data, summarise=False) as runtime:
        context = runtime.session("..", user="ada", format=format).context(budget)
    payload = json.loads(found["payload"])
    assert (payload["messages"], payload.get("system")) == (context.messages, context.system)
    assert (found["tokens"], found["overview"]) == (context.estimated_tokens, context.latest_archive_overview)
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


def test_the_sizes_stay_as_they_were_when_a_redaction_has_the_summaries_made_again(runtime):
    session = runtime.session("s", recall=None)
    for number in range(12):
        session.append(user(f"Bill room 4711 for night {number}."))
        session.context()
        session.append(reply("Billed, with " + "breakfast and " * 200 + "towels."))
        if number % 3 == 2:
            session.commit().wait()
    before = runtime.engine.ask(session.key, ReadTimeline()).sizes
    session.redact("4711")
    session.wait()
    after = runtime.engine.ask(session.key, ReadTimeline()).sizes
    assert dict(after) == pytest.approx(dict(before), rel=0.1, abs=10)


def test_a_reply_that_repeats_a_redacted_text_can_be_inspected_and_redacted_again(runtime):
    session = runtime.session("s")
    session.append(user("My code is hush-4411, and my room is 4711."))
    session.redact("hush-4411")
    session.append(reply("Room 4711 has the code hush-4411."), receipt=session.context().receipt)
    assert "has been redacted" in answered(runtime, session, 2)
    session.redact("4711")
    assert list(session.history())[-1]["content"] == "Room [redacted] has the code [redacted]."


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


def test_a_turn_is_found_whole_from_any_of_its_messages(runtime):
    session = runtime.session("s")
    steps = [message for _ in range(200) for message in step("read", {}, "ok")]
    session.append([*user("One."), *reply("Yes."), *user("Two."), *steps, *user("Three.")])
    session.commit(keep_recent_count=100).wait()
    for seq in (3, 4, 200, 403):
        turn = runtime.engine.ask(session.key, ReadSpan("turn", str(seq)))
        assert (turn.first_seq, turn.last_seq, turn.previous, turn.next) == (3, 403, "2", "404")
    assert runtime.engine.ask(session.key, ReadSpan("step", "201"))[:2] == (200, 201)


def answered(runtime, session, seq):
    """The messages of the context that a reply answered, or why there are none."""
    placement = runtime.engine.ask(session.key, Inspect(ReadTimeline(size=8), reply=seq)).placement
    return placement if isinstance(placement, str) else (placement.system, placement.messages)


def converse(session, turns, tools=None):
    """What each reply answered, by its seq."""
    sent = {}

    def answer(messages):
        context = session.context(tools=tools)
        session.append(messages[0], format="openai", usage={"prompt_tokens": context.estimated_tokens * 5 // 4})
        sent[session.info().total_message_count] = context
        if messages[1:]:
            session.append(messages[1:], format="openai")

    session.append({"role": "system", "content": "Be brief."}, format="openai")
    for turn in range(turns):
        session.append(user(f"Where is parcel{turn % 7} kept?"), format="openai")
        answer(step("find", {"turn": turn}, f"Parcel{turn % 7} is on shelf {turn}. " + "More words. " * 60))
        if turn % 5 == 0:
            session.append(user(f"To do: {turn}"), format="openai", pinned="todo")
        answer(reply(f"It is on shelf {turn}."))
        if turn % 3 == 0:  # so that some contexts are read while a summary is on its way
            session.wait()
    session.wait()
    return sent


@pytest.mark.parametrize("format", ["openai", "anthropic", "responses", "native"])
def test_every_reply_leads_back_to_the_context_that_it_answered(runtime, data, format):
    session = runtime.session("s", format=format, token_budget=1500)
    sent = converse(session, 16, tools=[{"name": "find", "description": "Finds a parcel. " * 20}])
    assert len(session.archives()) > 2
    assert format == "native" or any(context.recalled for context in list(sent.values())[:-8])
    session.configure(token_budget=9000)
    eventually(lambda: not runtime.engine.store.hints())
    before = files_of(data)
    for seq, context in sent.items():
        assert answered(runtime, session, seq) == (context.system, context.messages)
    changed = {name for name, _ in files_of(data).items() ^ before.items()}
    assert {name for name in changed if "index.sqlite" not in name} == set()


def test_an_output_that_a_commit_stored_aside_is_whole_again(runtime):
    session = runtime.session("s", turn_output_limit_chars=5000)
    session.append([*user("Read."), *(m for n in range(3) for m in step("read", {}, f"line {n}\n" * 900))])
    context = session.context()
    session.append(reply("Done."))
    session.commit(keep_recent_count=100)
    assert session.tool_results()
    assert answered(runtime, session, 8) == (None, context.messages)


def test_a_context_that_has_changed_or_was_never_noted_is_not_guessed(runtime):
    session = runtime.session("s")
    for word in ("one", "hush-4411", "three"):
        session.append(user(f"Say {word}."))
        session.context()
        session.append(reply("Said."))
    session.append([*user("Again."), *reply("With no new context.")])
    assert "Nothing was stored" in answered(runtime, session, 8)
    assert "not a reply" in answered(runtime, session, 7)

    history = list(session.history())
    session.sync([*history[:4], *user("Say tree."), *history[5:]])
    assert isinstance(answered(runtime, session, 6), str)
    assert answered(runtime, session, 4) == (None, history[:3])
    session.redact("hush-4411")
    assert "has been redacted" in answered(runtime, session, 4)
    assert answered(runtime, session, 2) == (None, history[:1])


def test_a_summary_that_was_made_again_is_not_passed_off_as_the_old_one(data):
    summaries = iter(["The first summary.", "The other summary."])
    with Runtime(data, summariser=lambda request: next(summaries)) as runtime:
        session = runtime.session("s")
        session.append([*user("Hello."), *reply("Hello.")])
        session.commit().wait()
        session.append(user("And?"))
        context = session.context()
        session.append(reply("So."))
        assert answered(runtime, session, 4) == (None, context.messages)
        session.retry("archive_001")
        session.wait()
        assert "can no longer be rebuilt" in answered(runtime, session, 4)
