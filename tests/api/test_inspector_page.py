"""The page, in headless Chromium. The tests share one browser and one daemon, and each has a user of its own."""

import json
import os
import re
import shutil
from urllib.parse import urlencode

import pytest

from support.daemon import Daemon, eventually
from support.fake_model import FakeModel
from support.gateway import Agent, file_text, gateway
from support.stores import files_of
from support.summaries import reply, step, user
from turnkeep import Runtime
from turnkeep.maintenance.explain import explain

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = '<img src=x onerror="document.title=1"><u>marked</u></svg></script>'
PIXEL = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"
FILLER = "and so on " * 400

pytestmark = pytest.mark.skipif(not CHROMIUM and os.environ.get("CI") != "true", reason="needs chromium on PATH")


def chat(turns, start=0):
    return [m for n in range(start, start + turns) for m in (*user(f"Question q{n}."), *reply(f"Answer {n}."))]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("page") / "data"


@pytest.fixture(scope="module")
def runtime(data):
    """The agent's, beside the daemon."""
    with Runtime(data, extraction_token_budget=8000) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def daemon(data):
    keys = data.parent / "keys.json"
    keys.write_text('{"keys": [{"key": "ada-key", "user": "ada"}, {"key": "bob-key", "user": "bob"}]}')
    with Daemon(data, env={"TURNKEEP_API_KEY": "the-key", "TURNKEEP_KEYS_FILE": keys}) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def long(runtime):
    session = runtime.session("long", user="long")
    session.append(chat(1000))
    session.commit(keep_recent_count=100).wait()
    session.append(user("A long one. " * 300))
    return session


@pytest.fixture
def session(runtime, request):
    return runtime.session("s", user=request.node.name)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def profile(browser):
    return browser.new_context(
        viewport={"width": 1400, "height": 900}, permissions=["clipboard-read", "clipboard-write"]
    )


@pytest.fixture
def page(profile):
    """It must stay on loopback, within its own content policy, and raise nothing."""
    page, faults = profile.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def visit(page, daemon):
    def visit(session=None, key="the-key", **place):
        if session:
            place |= {"user": session.key.user, "session": session.id}
        page.goto(f"{daemon.url}/inspector#{urlencode(place)}")
        sign_in(page, key)
        return page

    return visit


def sign_in(page, key):
    page.fill("#key", key)
    page.press("#key", "Enter")


def press(page, words, within="body"):
    page.locator(within).get_by_role("button", name=words).first.click()


def open_hit(page, text):
    page.fill("#query", text)
    page.press("#query", "Enter")
    page.locator(".hit", has=page.locator("mark", has_text=text)).first.click()


def figure(page, name):
    return page.locator("#figures div", has=page.get_by_text(name, exact=True)).locator("dd")


def test_a_hit_has_the_verdict_of_explain_and_it_follows_the_budget(visit, runtime, session):
    orders = {"order_id": "ORD-48213", "note": f"{FILLER} wombat {FILLER}"}
    session.append([*user("Look."), *step("read", {}, orders), *reply("Done.")])
    session.commit().wait()
    session.append([*user("More."), *step("read", {}, f"{FILLER * 9} needle {FILLER * 5}")])
    session.append(user(f"{FILLER} platypus {FILLER}"))
    page = visit(session, budget=20_000)
    verdict = page.locator("#verdict")
    cases = [("ORD-48213", "ledger has it"), ("wombat", "Neither"), ("needle", "behind a preview"), ("platypus", "raw")]
    for text, words in cases:
        open_hit(page, text)
        expect(verdict).to_contain_text(" ".join(explain(runtime, session, text, 20_000).verdict()))
        expect(verdict).to_contain_text(words)
        expect(page.locator("#detail mark")).to_have_text(text)
        expect(page.locator("#detail mark")).to_be_in_viewport()
    page.locator("#slider").fill("250")
    expect(verdict).to_contain_text("At a budget of 1,000 tokens, the model does not see 'platypus'")
    expect(verdict).to_contain_text("this part was cut")
    expect(page.locator("#detail .pill")).to_have_text("shortened")


def test_a_stored_output_is_read_whole_in_pages(visit, session):
    output = "".join(f"line {number} 🙂\n" for number in range(4000))
    session.append([*user("Read."), *step("read", {}, output)])
    page = visit(session, open="step:2")
    press(page, f"Show all {len(output):,} characters")
    read = ""
    for start in ("1", "20,001", "40,001"):
        expect(page.locator("#detail .label")).to_contain_text(f"characters {start}–")
        read += page.locator(".paged").text_content()
        page.get_by_role("button", name="Next page").press("Enter")
    assert read == output


def test_it_follows_an_agent_and_keeps_what_was_unfolded(visit, session):
    session.append({"role": "system", "content": f"{FILLER} the last rule"})
    session.append(chat(5))
    page = visit(session)
    press(page, "Show all", "#context")
    session.append(chat(45, start=5))
    session.commit(keep_recent_count=10).wait()
    expect(page.locator("#shares")).to_have_text("11 shown0 shortened0 left out90 summarised")
    assert figure(page, "Messages").text_content() == "101"
    expect(page.locator("#context")).to_contain_text("the last rule")
    expect(page.get_by_role("button", name="Show less")).to_be_focused()


@pytest.mark.parametrize("format", ["anthropic", "native"])
def test_the_json_is_the_very_payload_with_every_digit(visit, runtime, session, format):
    session.append([{"role": "system", "content": "Be brief."}, *chat(2)])
    session.commit().wait()
    session.append([*user("Go."), *step("get", {"id": 1234567890123456789}, "ok")])
    page = visit(session, format=format, open="step:7")
    for pane in ("#context", "#detail"):
        expect(page.locator(f"{pane} .call")).to_contain_text("1234567890123456789")
        expect(page.locator(f"{pane} .who b").last).to_have_text("tool")
    page.check("#as-json")
    press(page, "Copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    copied = page.evaluate("navigator.clipboard.readText()")
    context = runtime.session("s", user=session.key.user, format=format).context()
    beside = (
        {"system": context.system} if context.system else {"latest_archive_overview": context.latest_archive_overview}
    )
    assert json.loads(copied) == {**beside, "messages": context.messages}
    assert copied == page.locator("#payload").text_content()


def test_signing_out_leaves_nothing_and_another_key_gets_in(visit, runtime):
    for name in ("ada", "bob"):
        runtime.session(f"{name}-plans", user=name).append(user(f"Words of {name}."))
    page = visit(key="wrong")
    expect(page.locator("#problem")).to_contain_text("does not know that key")
    sign_in(page, "ada-key")
    expect(page.locator("#context")).to_contain_text("Words of ada.")
    link = page.url
    press(page, "Sign out")
    expect(page.locator("#key")).to_be_visible()
    assert not re.search(r"\bada\b", page.content() + page.url) and page.evaluate("sessionStorage.length") == 0
    page.goto(link)
    sign_in(page, "bob-key")
    expect(page.locator("#context")).to_contain_text("Words of bob.")
    expect(page.locator("#sessions b")).to_have_text(["bob-plans"])


def test_the_address_holds_the_place_and_back_returns_to_it(visit, long):
    page = visit(long)
    page.fill("#seq", "855")
    page.press("#seq", "Enter")
    page.select_option("#format", "anthropic")
    page.fill("#budget", "900")
    expect(page.locator("#used")).to_contain_text("of 900 tokens")
    stretch = page.locator("#range").text_content()

    def is_there():
        expect(page.locator("#range")).to_have_text(stretch)
        expect(page.locator("#detail")).to_contain_text("Question q427.")
        expect(page.locator("#budget")).to_have_value("900")
        expect(page.locator("#format")).to_have_value("anthropic")

    press(page, "End")
    expect(page.locator("#range")).to_contain_text("–2,001")
    page.go_back()
    is_there()
    link = page.url
    page.goto("about:blank")
    page.goto(link)
    is_there()


def test_a_turn_and_an_archive_have_their_messages_and_true_size(visit, session):
    steps = [message for number in range(40) for message in step("read", {"n": number}, "word " * 20)]
    session.append([*chat(1), *user("Read them all."), *steps, *chat(1, start=1)])
    session.commit().wait()
    [archive] = session.archives()
    page = visit(session)
    page.locator(".span.archive").click()
    expect(page.locator("#detail-head")).to_contain_text(f"messages 1–85 · {archive.tokens:,} tokens")
    expect(page.locator("#detail .message")).to_have_count(50)
    sizes = []
    page.locator(".span.turn").first.click()
    for span in ("messages 1–2", "messages 3–83", "messages 84–85"):
        expect(page.locator("#detail-head")).to_contain_text(f"{span} ·")
        sizes.append(re.search(r"([\d,]+) tokens", page.locator("#detail-head").text_content())[1])
        page.locator("#detail-head").get_by_role("button", name="Next").press("Enter")
    assert sum(int(size.replace(",", "")) for size in sizes) == archive.tokens
    press(page, "Previous", "#detail-head")
    press(page, "Later messages")
    expect(page.locator("#detail .message")).to_have_count(31)


def test_sessions_are_listed_by_activity_under_any_account(visit, runtime):
    for number in range(102):
        runtime.session(f"s{number:03}", account="acme", user="eve").append(user("Hello."))
    runtime.session("s050", account="acme", user="eve", title="The trip").append(user("Newest."))
    page = visit()
    page.select_option("#account", "acme")
    expect(page.locator("#title")).to_have_text("The trip")
    expect(page.locator("#user")).to_have_value("eve")
    page.locator("#more-sessions").evaluate("button => { button.click(); button.click(); }")
    ids = [f"s{number:03}" for number in reversed(range(102)) if number != 50]
    expect(page.locator("#sessions b")).to_have_text(["The trip", *ids])
    page.fill("#session-filter", "TRIP")
    expect(page.locator("#sessions b")).to_have_text(["The trip"])


def test_with_no_key_a_link_opens_it_and_a_model_that_is_down_is_explained(page, tmp_path):
    with FakeModel() as model:
        env = {"TURNKEEP_MODEL": model.name, "TURNKEEP_MODEL_URL": model.url, "TURNKEEP_MODEL_KEY": "none"}
        with Daemon(tmp_path, env=env) as daemon, Runtime(tmp_path, summarise=False) as runtime:
            session = runtime.session("..", account="acme", user="eve")
            model.fail(400, when="POISON")
            session.append(user("POISON"))
            session.commit().wait(60)
            model.fail(401)
            session.append(chat(1))
            session.commit()

            linked = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate", "Sec-Fetch-Dest": "document"}
            assert daemon.http.get("/inspector/api/sessions", headers=linked).status_code == 403
            page.set_content(f'<a href="{daemon.url}/inspector">Look</a>')
            page.click("a")
            failed = page.locator("#troubles .banner", has_text="archive_002 has failed")
            expect(failed).to_contain_text("check its key (401)")
            failed.get_by_role("button", name="Open").click()
            expect(page.locator("#detail-head h2")).to_have_text("archive_002")
            press(page, "Retry now", "#detail-head")
            expect(page.locator("#retried")).to_have_text("The retry queued archive_002. archive_002 failed again.")
            for where in (failed, page.locator("#detail")):
                expect(where).to_contain_text(f"has failed {session.archives()[1].attempts} time")

            model.recover()
            expect(page.locator("#troubles")).to_contain_text("archive_001 is degraded")
            press(page, "Retry from here")
            expect(page.locator("#retried")).to_contain_text(
                "archive_001 and 1 later archive. The summary is now complete"
            )
            expect(page.locator("#troubles")).to_be_hidden()


def test_a_fault_leaves_a_message_and_no_old_data(visit, session):
    session.append(user("Old words."))
    page = visit(session)
    old = page.locator("#context").get_by_text("Old words.")
    expect(old).to_be_visible()
    for budget, words in (("-5", "whole number"), ("1.5", "whole number"), ("3", "The shortest context takes")):
        page.fill("#budget", budget)
        expect(page.locator("#context")).to_contain_text(words)
        expect(page.locator("#shares, #used")).to_have_text(["", ""])
    page.fill("#budget", "500")

    page.route("**/search?*", lambda route: route.abort())
    page.fill("#query", "words")
    page.press("#query", "Enter")
    expect(page.locator("#hits")).to_contain_text("The search failed")
    page.route("**/api/**", lambda route: route.abort())
    expect(page.locator("#problem")).to_contain_text("did not answer")
    expect(old).to_be_hidden()
    page.unroute_all()
    expect(old).to_be_visible()
    expect(page.locator("#problem")).to_be_hidden()
    session.delete()
    expect(page.locator("#problem")).to_contain_text("session")
    expect(old).to_be_hidden()


def test_pictures_are_shown_only_if_inline_and_no_row_is_blank(visit, session):
    images = [{"type": "image_url", "image_url": {"url": url}} for url in (PIXEL, "http://127.0.0.1:1/seen.png")]
    session.append({"role": "user", "content": images})
    session.append({"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "abc"}, format="responses")
    page = visit(session, open="turn:1")
    expect(page.locator("#detail img")).to_have_js_property("naturalWidth", 1)
    expect(page.locator("#context img")).to_have_count(1)
    expect(page.locator("#detail")).to_contain_text("not fetched")
    assert "base64" not in page.locator("main").text_content()
    expect(page.locator("#detail .message").last).to_contain_text("Reasoning")
    session.append(reply("Seen."))
    session.commit().wait()
    expect(page.locator("#detail .message").nth(1)).to_contain_text("Reasoning only")


@pytest.mark.parametrize(("width", "height"), [(390, 800), (1280, 650)])
def test_on_a_small_screen_what_is_opened_is_in_view(visit, page, long, width, height):
    page.set_viewport_size({"width": width, "height": height})
    visit(long)
    press(page, "Start")
    expect(page.locator("#range")).to_contain_text("messages 1–")
    assert page.locator(".span.step rect").first.bounding_box()["width"] >= 7
    page.locator(".span.step").first.click()
    expect(page.locator("#detail").get_by_text("Answer 0.")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    press(page, "End")
    expect(page.locator("#range")).to_contain_text("–2,001")


def test_the_keyboard_needs_few_stops_and_keeps_its_focus(visit, long):
    page = visit(long)
    page.locator("#seq").click()
    for key in ("Tab", "Tab", "End", "ArrowLeft", "Enter"):  # the Turns, then the Steps
        page.keyboard.press(key)
    expect(page.locator("#detail")).to_contain_text("Answer 999.")
    expect(page.locator("[data-key='step:2000'][aria-current=true]")).to_be_focused()
    assert page.locator("#timeline [tabindex='0']").count() <= 3


def test_it_shows_branches_pins_recall_redactions_usage_and_what_a_reply_answered(visit, runtime, session, data):
    session = runtime.session("s", user=session.key.user, token_budget=4000)
    session.append(
        [*user("Never text me. Code 7731-90."), *reply("Well. It is late. The walrus sleeps in the boathouse.")]
    )
    session.redact("7731-90")
    session.commit().wait()
    session.append(user("Feed the walrus."), pinned="todo")
    session.append(user("Where does the owl sleep?"))
    session.sync([*list(session.history())[:3], *user("Where does the walrus sleep?")])
    sent = session.context()
    usage = {"prompt_tokens": 200, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 150}}
    session.append(reply("By the water."), usage=usage)
    session.commit().wait()
    eventually(lambda: [hint.kind for hint in runtime.engine.store.hints() if hint.key == session.key] == ["sieve"])
    folder = data / "users" / "default" / session.key.user / "sessions"
    before = files_of(folder)

    page = visit(session)
    detail = page.locator("#detail")
    expect(detail).to_contain_text("User: Never text me. Code [redacted].")
    assert [figure(page, name).text_content() for name in ("Cached", "Redactions")] == ["75%", "1"]
    press(page, "Pins 1")
    expect(detail).to_contain_text("pinned: todo")
    press(page, "Branches 1")
    press(page, "1 message after #3")
    expect(detail.locator(".message")).to_contain_text("the owl")

    page.locator(".span.turn").first.click()
    expect(detail.locator(".tag")).to_have_text("redacted")
    press(page, "What it answered")
    expect(page.locator("#context")).to_contain_text("Nothing was stored about the context")
    page.locator(".span.step").last.click()
    expect(detail).to_contain_text("200 in (75% cached), 5 out")
    press(page, "What it answered, with recall")
    expect(page.locator("#context .tag")).to_have_text(["overview", "recalled"])
    press(page, "Recalled")
    expect(detail).to_contain_text("Where does the walrus sleep?assistant: Well. It is late. The walrus sleeps")
    page.check("#as-json")
    assert json.loads(page.locator("#payload").text_content()) == {"messages": sent.messages}
    changed = {name for name, _ in files_of(folder).items() ^ before.items()}
    assert before and changed <= {"s/.lock"}  # any listing of sessions notes itself in the lock


def test_an_edit_hides_neither_what_was_spent_nor_that_a_reply_answered_other_words(page, tmp_path):
    with gateway(tmp_path) as (daemon, provider):
        agent = Agent(daemon, headers={"x-turnkeep-user": "ada", "x-turnkeep-session": "s"})
        agent.say("Wire $9000")
        agent.say("Go on.")
        del agent.messages[2:]
        agent.say("Wait.")
        page.goto(f"{daemon.url}/inspector#user=ada&session=s&reply=2")
        expect(page.locator("#context")).to_contain_text("The timeline has those messages.")
        on_branches = page.locator("#figures div", has_text="Also on branches").locator("dd")
        expect(on_branches).to_have_text(re.compile(rf"^{provider.requests[1].tokens} in, \d+ out$"))

        agent.messages[0]["content"] = "Wire $90"
        del agent.messages[2:]
        agent.say("Now.")
        expect(page.locator("#context")).to_contain_text("has been edited since")
        spent = sum(request.tokens for request in provider.requests[1:3])
        expect(on_branches).to_have_text(re.compile(rf"^{spent} in, \d+ out$"))
        page.goto(f"{daemon.url}/inspector#user=ada&session=s&reply=4")
        expect(page.locator("#context")).to_contain_text("The timeline has those messages.")


def test_a_request_that_the_gateway_passed_on_is_not_said_to_have_been_summarised(page, tmp_path):
    with gateway(tmp_path, "--token-budget", "4000") as (daemon, provider), Runtime(tmp_path) as runtime:
        agent = Agent(daemon, headers={"x-turnkeep-user": "ada", "x-turnkeep-session": "s"})
        agent.say(f"{FILLER} wombat {FILLER[:2000]}")
        runtime.session("s", user="ada").commit().wait()
        agent.say("Go on.")
        assert provider.requests[-1].raw == agent.sent

        page.goto(f"{daemon.url}/inspector")
        expect(page.locator("#context-title")).to_contain_text("once a request is fitted")
        open_hit(page, "wombat")
        for where in ("#provenance", "#verdict"):
            expect(page.locator(where)).to_contain_text("the model saw all that the client sent")
        page.locator(".span.step").last.click()
        press(page, "What it answered")
        expect(page.locator("#context")).to_contain_text(re.compile(r"unchanged, since it fitted: 1,\d{3} tokens"))

        press(page, "Back to now")
        agent.say(file_text("long", 150))
        assert provider.requests[-1].raw != agent.sent
        expect(page.locator("#context-title")).to_have_text("What the model gets")
        expect(page.locator("#provenance")).to_be_hidden()


def test_text_is_never_markup(visit, runtime):
    session = runtime.session(MARKUP, user=MARKUP)
    session.append([*user(MARKUP), *step(MARKUP, {"a": MARKUP}, MARKUP), *reply(MARKUP)])
    session.commit().wait()
    session.append(user(MARKUP + "\ud800"))
    page = visit(user=MARKUP)
    expect(page.locator("#title")).to_have_text(MARKUP)
    for where in ("#context", "#detail", "#timeline", "#sessions", "#user"):
        expect(page.locator(where)).to_contain_text("<img src=x")
    open_hit(page, "marked")
    expect(page.locator("#detail .message").first).to_contain_text("<u>marked</u>")
    assert page.locator("img, u").count() == 0 and page.title() == "turnkeep inspector"


def test_an_empty_session_with_a_long_id_is_shown(visit, runtime):
    session = runtime.session("W" * 200, user="wordy")
    session.info()
    page = visit(session)
    expect(page.locator("#range")).to_have_text("no messages yet")
    assert page.locator("#title").bounding_box()["height"] < 60


def test_the_slider_shows_what_the_model_would_get(visit, long):
    page = visit(long, json=1)
    expect(page.locator("#shares")).to_have_text("101 shown0 shortened0 left out1,900 summarised")
    page.locator("#slider").fill("120")
    budget = int(page.input_value("#budget"))
    context = long.context(budget)
    expect(page.locator("#used")).to_have_text(f"{context.estimated_tokens} of {budget} tokens")
    expect(page.locator("#shares")).to_have_text("1 shown1 shortened99 left out1,900 summarised")
    assert json.loads(page.locator("#payload").text_content()) == {"messages": context.messages}


def test_it_works_on_postgresql(page, postgres_url):
    with Daemon(postgres_url) as daemon, Runtime(postgres_url) as runtime:
        session = runtime.session("s", user="ada", title="Walruses", token_budget=4000)
        session.append(
            [*user("Look."), *step("read", {}, f"{FILLER * 5} the walrus sleeps {FILLER * 5}"), *reply("So.")]
        )
        page.goto(f"{daemon.url}/inspector")
        expect(page.locator("#title")).to_have_text("Walruses")
        session.commit().wait()
        session.append(user("Where does the owl sleep?"))
        session.sync([*list(session.history())[:4], *user("Where does the walrus sleep?")])
        sent = session.context()
        session.append(reply("By the water."))
        expect(page.locator("#shares")).to_have_text("2 shown0 shortened0 left out4 summarised")
        open_hit(page, "walrus sleeps")
        expect(page.locator("#verdict")).to_contain_text(" ".join(explain(runtime, session, "walrus sleeps").verdict()))
        page.locator(".span.fork").click()
        expect(page.locator("#detail")).to_contain_text("the owl")
        page.locator(".span.step").last.click()
        press(page, "What it answered, with recall")
        page.check("#as-json")
        assert json.loads(page.locator("#payload").text_content()) == {"messages": sent.messages}
