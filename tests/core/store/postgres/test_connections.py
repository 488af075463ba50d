"""What goes over the wire, and what happens when that breaks."""

import os

import pytest

from support.chat import reply, turns, user
from support.daemon import eventually
from support.postgres import Cluster, sql
from turnkeep import Runtime
from turnkeep.core.errors import StorageError
from turnkeep.core.keys import SessionKey
from turnkeep.core.requests import Open
from turnkeep.core.store.postgres import database, store
from turnkeep.server.metrics import Backlog

APPEND, COMMIT = b".append(", b"COMMIT\0"


def texts(session):
    return [message["content"] for message in session.history()]


def long_session(runtime, *, waits):
    session = runtime.session("s", token_budget=2000)
    session.append([user("My locker at the pool is number 4471."), reply("Noted.")], ids=["a", "b"])
    for start in range(0, 120, 20):
        session.append(turns(20, size=30, start=start))
        session.commit()
    if waits:
        session.wait()
    return session


def test_an_append_and_a_warm_context_take_one_round_trip(opened, postgres_url, wired_url, wire):
    elsewhere = long_session(opened(postgres_url), waits=True)
    session = opened(wired_url, summarise=False).session("s")
    session.append(reply(), ids=["first"])  # which fetches the archived ids
    session.context()
    for work in (
        lambda: session.append(reply()),
        lambda: session.append([reply(), reply()], ids=["new", "ids"]),
        session.context,
        session.context,
    ):
        assert len(wire.round_trips(work)) == 1
    elsewhere.append(reply("From elsewhere."))
    assert len(wire.round_trips(session.context)) == 1
    assert "From elsewhere." in str(session.context().messages)


@pytest.mark.parametrize("is_summarised", [True, False])
def test_a_cold_context_takes_at_most_three(opened, postgres_url, wired_url, wire, is_summarised):
    first = long_session(opened(postgres_url, summarise=is_summarised), waits=is_summarised)
    first.append(user("Which number is my locker at the pool?"))
    expected = first.context()
    assert expected.recalled
    replica = opened(wired_url, summarise=False)
    found = []
    trips = wire.round_trips(lambda: found.append(replica.session("s").context()))
    assert found == [expected]
    assert len(trips) <= 3, b"\n".join(trips).decode(errors="replace")


@pytest.mark.parametrize("delivered", [True, False])
@pytest.mark.parametrize("is_overtaken", [True, False])
def test_an_append_whose_answer_is_lost_is_stored_once(opened, postgres_url, wired_url, wire, delivered, is_overtaken):
    session, elsewhere = (opened(url, summarise=False).session("s") for url in (wired_url, postgres_url))
    session.append(user("First."))
    with wire.cutting(APPEND, delivered=delivered, meanwhile=lambda: is_overtaken and elsewhere.append(user("Other."))):
        assert session.append(user("Cut.")).added == 1
    session.append(user("Last."))
    middle = ["Cut.", "Other."][: 1 + is_overtaken]
    assert texts(elsewhere) == texts(session) == ["First.", *(middle if delivered else middle[::-1]), "Last."]


def test_an_append_that_cannot_be_found_again_is_not_guessed_at(opened, postgres_url, wired_url, wire):
    session, elsewhere = (opened(url, summarise=False).session("s") for url in (wired_url, postgres_url))
    session.append(user("A secret-word."))
    cutting = wire.cutting(APPEND, delivered=True, meanwhile=lambda: elsewhere.redact("secret-word"))
    with cutting, pytest.raises(StorageError, match="may have happened"):
        session.append(user("Cut."))
    assert texts(session)[1:] == ["Cut."]


@pytest.mark.parametrize("delivered", [True, False])
def test_any_other_write_whose_commit_is_unanswered_happens_once(opened, wired_url, wire, delivered):
    runtime = opened(wired_url, summarise=False)
    with wire.cutting(b"INSERT", delivered=delivered):
        runtime.engine.ask(SessionKey("default", "default", "s"), Open(create="must"))
    session = runtime.session("s")
    with wire.cutting(b"is_current(", delivered=delivered):
        session.configure(title="Cut")
    ids = session.append(turns(3)).message_ids
    with wire.cutting(COMMIT, delivered=delivered):
        assert session.commit(keep_recent_count=2).archive_ids == ["archive_001"]
    with wire.cutting(COMMIT, delivered=delivered):
        assert session.remove(ids[5]).message_ids == [ids[5]]
    with wire.cutting(COMMIT, delivered=delivered):
        fork = session.fork("copy")
    assert list(session.history()) == list(fork.history()) == turns(3)[:5]
    assert (len(session.archives()), len(session.branches()), session.info().title) == (1, 1, "Cut")
    with wire.cutting(COMMIT, delivered=delivered):
        session.delete()
    assert [entry.session_id for entry in runtime.sessions()] == ["copy"]


def test_a_server_that_hangs_is_not_usable(opened, wired_url, wire, monkeypatch):
    monkeypatch.setattr(store, "_PROBE_SECONDS", 0.2)
    its_store = opened(wired_url).engine.store
    eventually(its_store.is_usable)
    wire.is_stalled = True
    assert not its_store.is_usable()
    assert Backlog(its_store).look() == (0, {}, 0)  # so /metrics still answers
    wire.is_stalled = False
    eventually(its_store.is_usable)


def test_a_call_gives_up_on_a_server_that_hangs(opened, wired_url, wire, monkeypatch):
    session = opened(wired_url + "&connect_timeout=2", summarise=False).session("s")
    session.append(user("Before."))
    with monkeypatch.context() as patch:
        patch.setattr(database, "ANSWER_SECONDS", 0.2)
        patch.setattr(database, "WAIT_SECONDS", 0.2)
        wire.is_stalled = True
        with pytest.raises(StorageError, match="timeout expired"):
            session.context()
    wire.is_stalled = False
    assert texts(session) == ["Before."]


def test_it_rides_out_cut_connections_and_a_crash(monkeypatch):
    monkeypatch.setattr(database, "WAIT_SECONDS", 0.3)
    with Cluster(synchronous_commit="off", wal_writer_delay="10s") as cluster, Runtime(cluster.url()) as runtime:
        session = runtime.session("s")
        session.append(user("One."))
        cluster.cut_connections()
        assert texts(session) == ["One."]
        cluster.cut_connections()
        session.append(user("Two."))
        cluster.crash()
        assert not runtime.engine.store.is_usable()
        with pytest.raises(StorageError, match="cannot connect to the database"):
            session.context()
        cluster.start()
        eventually(runtime.engine.store.is_usable)
        session.append(user("Three."))
        assert texts(session) == ["One.", "Two.", "Three."]


def test_a_replica_follows_a_database_that_has_gone_back_in_time(opened, postgres_url):
    """As after a restore, or a failover to a standby that was behind."""
    ahead, other = (opened(postgres_url).session("s") for _ in range(2))
    ahead.append(user("Kept."))
    [(version,)] = sql(postgres_url, "SELECT version FROM sessions")
    ahead.append(user("Lost."))
    sql(postgres_url, f"DELETE FROM messages WHERE seq = 2; UPDATE sessions SET head = 1, version = {version}")
    other.append([user("In its place."), user("More.")])
    assert texts(ahead) == ["Kept.", "In its place.", "More."]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_connections_of_its_own(opened, postgres_url):
    runtime = opened(postgres_url)
    session = runtime.session("s")
    session.append(user("Before."))
    child = os.fork()
    name = "Parent" if child else "Child"
    try:
        for number in range(20):
            session.append(user(f"{name} {number}"))
        if not child:
            session.commit().wait()
            runtime.close()
            os._exit(0)
    finally:
        if not child:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    expected = [f"{who} {number}" for who in ("Parent", "Child") for number in range(20)]
    assert sorted(texts(session)) == sorted(["Before.", *expected])
