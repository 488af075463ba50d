"""The page, in headless Chromium."""

import json
import shutil
from urllib.parse import urlencode

import pytest

from support.daemon import Daemon
from support.stores import fill
from support.summaries import reply, step, user
from turnkeep import Runtime
from turnkeep.core.archive.coverage import Failure
from turnkeep.core.archive.states import Failed

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = '<img src=x onerror="document.title=1"><u>marked</u></svg></script>'

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    data = tmp_path_factory.mktemp("page")
    with Runtime(data, extraction_token_budget=2000) as runtime:
        marked = runtime.session(MARKUP, user=MARKUP)
        marked.append([*user(MARKUP), *step(MARKUP, {"a": MARKUP}, MARKUP), *reply(MARKUP)])
        marked.commit().wait()
        marked.append(user(MARKUP))
        long = runtime.session("long")
        long.append([m for n in range(1000) for m in (*user(f"Question q{n}."), *reply(f"Answer {n}."))])
        long.commit(keep_recent_count=100).wait()
        long.append(user("A long one. " * 300))
        runtime.session("empty").info()
        runtime.session("W" * 200, user="wordy").info()
    with Daemon(data, env={"TURNKEEP_API_KEY": "the-key"}) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser, daemon):
    """Every visit must stay on the daemon, within its own content policy, and raise nothing."""
    page, faults = browser.new_page(viewport={"width": 1400, "height": 900}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
    page.on("request", lambda request: request.url.startswith(daemon.url) or faults.append(request.url))

    def visit(key="the-key", **choice):
        page.goto(f"{daemon.url}/inspector#{urlencode(choice)}")
        page.fill("#key", key)
        page.press("#key", "Enter")
        return page

    yield visit
    assert page.locator("#problem").is_hidden()
    page.close()
    assert faults == []


def test_it_shows_nothing_until_the_key_is_right(visit):
    page = visit(key="wrong")
    expect(page.locator("#problem")).to_contain_text("does not know that key")
    expect(page.locator("#sessions a")).to_have_count(0)
    visit()
    page.locator("#sessions a", has_text="empty").click()
    expect(page.locator("#range")).to_have_text("no messages yet")
    page.fill("#session-filter", "long")
    expect(page.locator("#sessions b")).to_have_text(["long"])


def test_text_is_never_markup(visit):
    page = visit(user=MARKUP)
    expect(page.locator("#title")).to_have_text(MARKUP)
    for where in ("#context", "#detail", "#timeline", "#sessions"):
        expect(page.locator(where)).to_contain_text("<img src=x")
    page.fill("#query", "marked")
    page.press("#query", "Enter")
    page.locator(".hit").first.click()
    expect(page.locator("#detail .message").first).to_contain_text(MARKUP)
    assert page.locator("img, u").count() == 0 and page.title() == "turnkeep inspector"


def test_a_long_id_leaves_room_for_the_session(visit):
    title = visit(user="wordy").locator("#title")
    expect(title).to_have_text("W" * 200)
    assert title.bounding_box()["height"] < 60


def test_the_slider_shows_what_the_model_would_get(visit, daemon):
    page = visit(session="long")
    expect(page.locator("#shares")).to_have_text("101 shown0 shortened0 left out1,900 summarised")
    page.check("#as-json")
    page.locator("#slider").fill("200")
    budget = int(page.input_value("#budget"))
    with Runtime(daemon.data, summarise=False) as runtime:
        context = runtime.session("long").context(budget)
    expect(page.locator("#used")).to_have_text(f"{context.estimated_tokens} of {budget} tokens")
    expect(page.locator("#shares")).to_have_text("1 shown1 shortened99 left out1,900 summarised")
    while page.locator("#context .link").count():
        page.locator("#context .link").first.click()
    assert [json.loads(text) for text in page.locator("#context .piece").all_text_contents()] == context.messages
    page.fill("#budget", "3")
    expect(page.locator("#context")).to_contain_text("The shortest context takes")


def test_a_long_session_is_reached_by_paging_and_by_search(visit):
    page = visit(session="long")
    expect(page.locator("#range")).to_have_text("messages 1,602–2,001")
    page.click("#earlier")
    expect(page.locator("#range")).to_have_text("messages 1,202–1,601")
    page.click("#whole", position={"x": 2, "y": 10})
    expect(page.locator("#range")).to_have_text("messages 1–400")
    page.locator(".span.archive").first.click()
    expect(page.locator("#detail h2")).to_have_text("archive_001")
    page.fill("#query", "q500")
    page.press("#query", "Enter")
    page.locator(".hit").first.click()
    expect(page.locator("#detail")).to_contain_text("Question q500.")
    expect(page.locator("#detail .pill")).to_have_text("summarised")
    expect(page.locator("#range")).to_have_text("messages 802–1,201")


def test_a_failed_archive_shows_its_error_and_can_be_retried(visit, daemon):
    with Runtime(daemon.data, summarise=False) as runtime:
        store, session = runtime.engine.store, runtime.session("..", user="unlucky")
        incarnation = session.info().incarnation
        archives = store.archives(session.key)
        archives.claim()
        fill(session, turns=1, wait=False)
        archives.apply(incarnation, Failed(1, Failure(cause=MARKUP, next_retry_at=store.clock.now() + 60)), "failed")
        archives.release()
    page = visit(user="unlucky")
    expect(page.locator("#failure")).to_contain_text(MARKUP)
    expect(page.locator(".span.archive.failed")).to_have_count(1)
    page.click("#retry")
    expect(page.locator(".span.archive.completed")).to_have_count(1)
    expect(page.locator("#failure")).to_be_hidden()
