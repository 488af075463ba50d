"""What every Store does with all its sessions: listing, loading, forking, erasing, hints and checks."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from msgspec.structs import replace

from support.daemon import eventually
from support.store_steps import (
    KEY,
    begun,
    chunk,
    everything,
    make,
    make_archived,
    message,
    messages,
    stored_history,
    summary,
    visit,
    with_output,
)
from turnkeep.core.errors import AlreadyExists, SessionNotFound, Stale, Timeout
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.policies import SessionConfig
from turnkeep.core.store.records import Hint, SessionMeta
from turnkeep.core.store.snapshot import ArchiveCopy, Snapshot

COPY = KEY.owner.session("copy")
NAMED, OUTPUT = with_output(5)


def snapshot(key=COPY):
    meta = SessionMeta(key.id, "first", 100, config={"token_budget": 900}, archives=2, archived=4, owner=key[:2])
    first, second = chunk(1, messages(1, 2)), chunk(2, messages(3, 4))
    archives = [ArchiveCopy(first.meta, first.messages, summary()), ArchiveCopy(second.meta, second.messages)]
    return Snapshot(meta, [NAMED], iter(archives), iter([OUTPUT]), iter([b"\0\xff?"]), (("work", 0), ("idle", 50)), 200)


@pytest.fixture(params=["load", "fork"])
def copy_in(request, store):
    """Makes the session COPY from a snapshot, in each of the two ways."""
    make(store)

    def copy_in(snapshot):
        if request.param == "load":
            store.load(COPY, snapshot)
        else:
            with visit(store) as session:
                session.fork(COPY, snapshot)

    return copy_in


def test_a_new_store_is_empty_and_opening_it_again_keeps_what_it_has(store, other):
    assert store.is_usable()
    assert store.location == other.location
    assert (list(store.users()), list(store.keys()), store.sessions(KEY.owner), store.hints()) == ([], [], [], [])
    make_archived(store)
    before = everything(store)
    other.open()
    other.sweep()
    assert everything(store) == before


def test_names_are_kept_exactly_and_apart(store, other):
    names = ["a", "A", "a/b", "a%2Fb", "..", "é", "e\u0301", "a ", "'%_", "x" * 1024]
    keys = [SessionKey(name, "u", "s") for name in names]
    keys += [SessionKey("acme", name, "s") for name in names]
    keys += [KEY.owner.session(name) for name in names]
    for number, key in enumerate(keys):
        make(store, [message(1, id=f"of-{number}")], key=key)
    assert sorted(other.keys()) == sorted(keys)
    assert sorted(other.users()) == sorted({key.owner for key in keys})
    assert [id for id, _ in other.sessions(KEY.owner)] == sorted(names)
    for number, key in enumerate(keys):
        assert stored_history(other, key) == [message(1, id=f"of-{number}")]


def test_sessions_are_listed_in_pages_with_the_time_of_their_last_change(store):
    for id in "cadb":
        store.load(KEY.owner.session(id), snapshot(KEY.owner.session(id)))
    assert store.sessions(KEY.owner, limit=2) == [("a", 200), ("b", 200)]
    assert store.sessions(KEY.owner, after="b", limit=1) == [("c", 200)]
    assert store.sessions(KEY.owner, after="d") == []
    with visit(store, KEY.owner.session("d")) as session:
        session.append(session.state.version, [message(6, at=session.clock.now())], ())
    assert store.sessions(KEY.owner, after="cc") == [("d", pytest.approx(store.clock.now(), abs=600))]


def test_the_sessions_with_archives_are_listed_apart(store, other):
    make(store, [message(1)])
    assert other.sessions_with_archives(KEY.owner) == []
    store.load(KEY.owner.session("a"), snapshot(KEY.owner.session("a")))
    assert other.sessions_with_archives(KEY.owner) == [("a", 200)]
    assert {listed.id: listed.has_archives for listed in other.recent(KEY.owner)} == {KEY.id: False, "a": True}


def test_a_snapshot_is_loaded_whole(copy_in, other):
    copy_in(snapshot())
    assert stored_history(other, COPY) == [*messages(1, 4), NAMED]
    found = everything(other, COPY)
    assert (found["meta"], found["outputs"]) == (snapshot().meta, [OUTPUT])
    assert found["hints"] == {Hint(COPY, "work", 0), Hint(COPY, "idle", 50)}
    first, second = found["archives"]
    assert (first["done"], first["overview"]) == (summary().done, summary().overview)
    assert (first["memories"], second["done"]) == (list(summary().memories), None)
    assert list(other.reader(COPY).set_aside()) == [b"\0\xff?"]


@pytest.mark.parametrize("part", ["archives", "outputs", "set_aside"])
def test_nothing_of_a_snapshot_is_seen_before_its_end_or_kept_if_that_is_stale(copy_in, other, part):
    def going_stale():
        yield from getattr(snapshot(), part)
        assert other.reader(COPY).meta() is None
        raise Stale("the source was rewound")

    with pytest.raises(Stale):
        copy_in(replace(snapshot(), **{part: going_stale()}))
    assert (list(other.keys()), other.hints()) == ([KEY], [])
    copy_in(snapshot())
    assert stored_history(other, COPY) == [*messages(1, 4), NAMED]


def test_a_snapshot_never_replaces_a_session(copy_in, other):
    make(other, messages(1, 1), key=COPY)
    before = everything(other, COPY)
    with pytest.raises(AlreadyExists):
        copy_in(snapshot())
    assert everything(other, COPY) == before


def test_erasing_removes_all_of_one_user_and_nothing_of_another(store, other, session):
    spared = [SessionKey("acme", "adam", "s"), SessionKey("other", "ada", "s")]
    for key in (KEY, COPY, *spared):
        store.load(key, snapshot(key))
    with begun(session), session.search_index().open():
        pass
    before = [everything(store, key) for key in spared]
    for owner in (KEY.owner, KEY.owner, UserKey("acme", "nobody")):
        other.erase_user(owner)
    other.sweep()
    assert (sorted(store.keys()), sorted(store.users())) == (spared, [key.owner for key in spared])
    assert {hint.key for hint in store.hints()} == set(spared)
    assert not store.search_index(KEY.owner).exists()
    assert [everything(store, key) for key in spared] == before
    with pytest.raises(SessionNotFound), begun(session):
        pass
    make(store)
    found = everything(other)
    assert (found["live"], found["archives"], found["outputs"]) == ([], [], [])
    assert list(other.reader(KEY).set_aside()) == []


def test_an_operation_under_way_does_not_bring_back_an_erased_user(store, other, session):
    make(store)
    with ThreadPoolExecutor(1) as pool, begun(session):
        erasing = pool.submit(other.erase_user, KEY.owner)  # it may not return until the session has ended
        eventually(lambda: list(store.users()) == [])
        with pytest.raises(SessionNotFound):
            session.report(("archive_001", "missing", 1, 2))
        with pytest.raises(SessionNotFound):
            session.fork(COPY, snapshot())
    erasing.result()
    assert (list(other.users()), list(other.keys()), other.hints()) == ([], [], [])


def test_a_hint_stays_as_it_was_left_until_it_is_cleared(store, other, session):
    make(store)
    with begun(session):
        assert not session.has_hint("idle")
        session.leave_hint("idle", 50)
        session.leave_hint("idle", 99)
        session.leave_hint("work")
    assert set(other.hints()) == {Hint(KEY, "idle", 50), Hint(KEY, "work", 0)}
    assert other.hints("idle") == [Hint(KEY, "idle", 50)]
    session.clear_hints_if_gone()
    with visit(other) as seen:
        assert seen.has_hint("idle")
        seen.clear_hint("idle")
        seen.clear_hint("idle")
    with begun(session):
        assert (session.has_hint("idle"), session.has_hint("work")) == (False, True)
    assert other.hints() == [Hint(KEY, "work", 0)]


def test_a_store_may_offer_watches_and_passes_over_a_name_that_is_no_hint(store):
    make_archived(store)
    for watch in (store.watch_of_hints(), store.watch_of_archive(KEY, 1)):
        assert watch is None or (watch.address and watch.endings)
    assert store.hint_changed("nothing.work") is None


def test_the_checks_of_a_sound_store_count_all_of_it_and_change_nothing(store):
    make_archived(store)
    before = everything(store)
    counts = []
    for check in store.checks(lambda key, request: pytest.fail(f"asked for {request}"), repairing=False):
        assert [trouble for trouble in check.troubles() if trouble.severity == "problem"] == []
        counts.append((check.sessions, check.messages, check.archives))
    assert [sum(column) for column in zip(*counts, strict=True)] == [1, 6, 2]
    assert everything(store) == before


def test_stored_bytes_follow_what_one_user_has(store):
    assert store.stored_bytes(KEY.owner) == 0
    store.load(COPY, snapshot())
    assert store.stored_bytes(KEY.owner) > len(OUTPUT.data)
    assert store.stored_bytes(UserKey(KEY.account, "somebody else")) == 0
    store.erase_user(KEY.owner)
    assert store.stored_bytes(KEY.owner) == 0


def test_recent_sessions_follow_what_another_process_writes(store, other):
    keys = [KEY._replace(id=id) for id in "ab"]
    for key in keys:
        with closing(other.session(key)) as session:
            session.begin(SessionConfig(title=key.id.upper(), metadata={"n": 1}))
            session.end()
    assert [(one.id, one.title, one.metadata) for one in store.recent(KEY.owner)] == [
        ("b", "B", {"n": 1}),
        ("a", "A", {"n": 1}),
    ]
    with closing(other.session(keys[0])) as session:
        session.begin()
        session.append(session.state.version, [message(1, at=4e9)], [])
        session.end()
    first, _ = store.recent(KEY.owner)
    assert (first.id, first.active_at, first.head) == ("a", 4e9, 1)
    assert store.listed(keys[0]) == first
    assert store.listed(KEY._replace(id="none")) is None


def test_a_replaced_session_is_the_snapshot_for_every_process(store, other):
    with closing(store.session(KEY)) as session, closing(other.session(KEY)) as watcher:
        session.begin(SessionConfig())
        old, output = with_output(1)
        session.append(session.state.version, [old], [output])
        session.end()
        watcher.begin()
        watcher.end()

        session.begin()
        snapshot = Snapshot(replace(session.state.meta, incarnation="another"), [message(1), message(2)])
        with pytest.raises(Stale):
            session.replace(session.state.version - 1, snapshot)
        session.replace(session.state.version, snapshot)
        session.drop_leftovers()
        session.end()
        for one in (session, watcher):
            one.begin()
            assert (one.state.meta.incarnation, one.state.live.messages) == ("another", snapshot.live)
            assert one.outputs.ids() == []
            one.end()


def test_a_timeout_of_the_source_of_a_snapshot_is_not_blamed_on_the_store(copy_in):
    def archives():
        raise Timeout("the session did not answer")
        yield

    with pytest.raises(Timeout, match="did not answer"):
        copy_in(replace(snapshot(), archives=archives()))
