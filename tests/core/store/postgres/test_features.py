"""Each feature from end to end on a database, with a second replica looking on. Their own tests use a folder."""

import time

import pytest

from support.chat import reply, text_of, turns, user
from support.daemon import Daemon, eventually
from support.fake_model import FakeModel
from support.metrics import scrape
from support.postgres import sql, tables_with
from support.stores import fill
from turnkeep.core.clock import Clock
from turnkeep.core.keys import SessionKey
from turnkeep.maintenance import doctor, gc

ALLERGY = "Peanuts put me in hospital."


def told(runtime):
    """A session whose context has no room for ALLERGY."""
    session = runtime.session("s", token_budget=2000, recall="session")
    session.append([user("Hello."), reply(ALLERGY)], ids=["hello", "allergy"])
    session.append([say(f"The invoice for room {n} is paid.") for n in range(200) for say in (user, reply)])
    session.commit()
    session.wait()
    return session


def recalled(session, query):
    """Whether asking brings ALLERGY into the context."""
    before = text_of(session.context().messages).count(ALLERGY)
    session.append(user(query))
    return text_of(session.context().messages).count(ALLERGY) > before


def test_an_edit_of_what_was_summarised_makes_a_branch_that_comes_back(opened, url):
    here, there = (opened(url).session("s") for _ in range(2))
    first = [user("Book Lisbon."), reply("Booked."), user("Wire 90 to Kestrel."), reply("Wired.")]
    edited = [*first[:2], user("Wire 19 to Osprey.")]
    here.sync(first)
    here.commit().wait()
    assert "Kestrel" in text_of(there.context().messages)
    branch = there.sync(edited).branch_id
    assert list(here.history()) == edited
    assert "Kestrel" not in text_of(here.context().messages)
    assert here.search("Kestrel") == []
    here.switch(branch)
    assert list(there.history()) == first
    assert there.search("Kestrel") and not there.search("Osprey")
    assert len(there.branches()) == 1
    assert doctor(opened(url)).healthy


def test_words_are_found_and_recalled_until_they_are_redacted(opened, url):
    here, there = told(opened(url)), opened(url).session("s")
    assert there.search("peanuts")[0].message_id == "allergy"
    assert recalled(there, "What did you say of peanuts and hospital?")
    assert text_of(here.context().messages) == text_of(there.context().messages)
    here.redact("Peanuts")
    assert "Peanuts" not in text_of(there.context().messages)
    assert "allergy" not in [hit.message_id for hit in there.search("peanuts")]
    assert tables_with(url, "Peanuts") == []


@pytest.mark.parametrize("removal", ["redact", "erase"])
def test_meaning_is_found_and_recalled_and_a_vector_goes_with_its_text(opened, pgbouncer_url, removal):
    its_vector = ("SELECT count(*) FROM vectors WHERE vector = %s", [bytes([127, 0, 0])])
    with FakeModel() as model:
        runtime = opened(pgbouncer_url, embedding_model=model.name, model_url=model.url, model_key="key")
        session = told(runtime)
        assert [hit.message_id for hit in session.search("Which snack should I pack?")] == ["allergy"]
        assert sql(pgbouncer_url, *its_vector) == [(1,)]
        assert recalled(session, "Which snack should I pack?")
        session.rewind("allergy")  # or the question would have the same vector
        if removal == "redact":
            session.redact("Peanuts")
        else:
            runtime.erase_user("default")
        assert sql(pgbouncer_url, *its_vector) == [(0,)]


def test_gc_removes_only_idle_sessions(opened, url, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Clock, "now", staticmethod(lambda: time.time() - 40 * 86_400))
        earlier = opened(url, summarise=False)
        fill(earlier.session("idle", user="ada"), "stale", turns=1, wait=False)
        earlier.session("busy", user="ada").append(user("Begun long ago."))
        assert earlier.search("stale", user="ada")
    earlier.session("busy", user="ada").append(user("Still going."))
    runtime = opened(url, summarise=False)
    assert [one.session_id for one in gc(runtime, "30d").sessions] == ["idle"]
    assert tables_with(url, "stale")
    gc(runtime, "30d", confirm=True)
    assert [entry.session_id for entry in earlier.sessions(user="ada")] == ["busy"]
    assert tables_with(url, "stale") == []


def test_metrics_show_the_backlog_that_another_replica_is_working_on(opened, pgbouncer_url):
    runtime = opened(pgbouncer_url, summarise=False)
    session = runtime.session("s")
    session.append(turns(1))
    session.commit()
    its_work = runtime.engine.store.archives(SessionKey("default", "default", "s"))
    assert its_work.claim()
    with Daemon(pgbouncer_url) as daemon:
        eventually(lambda: scrape(daemon.http)["archives", "pending"] == 1)
        assert scrape(daemon.http)["unsettled_sessions",] == 1
        its_work.release()
        eventually(lambda: scrape(daemon.http)["archives_completed_total",] == 1)
        eventually(lambda: scrape(daemon.http)["archives", "pending"] == 0)
