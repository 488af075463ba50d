"""What every SearchIndex does."""

import time

import pytest
from msgspec.structs import replace

from support.store_steps import KEY, Interrupted, make, message, messages, visit
from turnkeep.core.clock import Clock
from turnkeep.core.keys import SessionKey
from turnkeep.core.search.index import Embedded, NoSuchUser, Passage, Source, Span, passage_id, unpack

MESSAGES, MEMORIES = Span.of(False), Span.of(True)
NOTHING = ()
TERMS = ["red fox", "red red red hen", "blue hen", "green owl", "grey owl", "pink eel", "tan eel", "dun yak"]


def passage(place, terms, piece=0):
    return Passage(place, piece, terms, Source(f"m{place}", "2026-01-01", "user", 5.5), f"Text\0 of {terms}.")


def add_session(search, index, session_id, terms):
    cursor = replace(search.new_cursor(session_id), number=index.new_number(), seq=len(terms), carried=(1,))
    index.save(cursor)
    index.add(False, cursor.number, [passage(place, one) for place, one in enumerate(terms, 1)])
    return cursor


def places(ids):
    return [unpack(id)[2] for id in ids]


@pytest.fixture
def search(store):
    make(store, messages(1, 1))
    return store.search_index(KEY.owner)


@pytest.fixture
def cursor(search):
    """That of a session whose passages are TERMS."""
    with search.open() as index:
        return add_session(search, index, KEY.id, TERMS)


def test_a_user_with_no_sessions_has_no_index(store):
    search = store.search_index(KEY.owner)
    with pytest.raises(NoSuchUser), search.open():
        pass
    search.remove()
    assert (search.exists(), list(store.users())) == (False, [])


def test_an_index_is_made_when_opened_and_is_another_once_removed(search, other):
    assert not search.exists()
    with search.open() as index:
        add_session(search, index, KEY.id, TERMS)
        identity = index.identity
    elsewhere = other.search_index(KEY.owner)
    assert elsewhere.exists()
    with elsewhere.open() as index:
        assert index.identity == identity
    elsewhere.remove()
    assert not search.exists()
    with search.open() as index:
        assert index.identity != identity
        assert (index.cursors(), index.passages(MESSAGES), index.last(MESSAGES)) == ({}, [], None)


def test_what_was_added_is_read_back_by_its_user_alone(cursor, other):
    first, last = (passage_id(False, cursor.number, place, 0) for place in (1, 8))
    expected = passage(1, TERMS[0])
    with other.search_index(KEY.owner).open() as index:
        assert (index.cursor(KEY.id), index.cursor("missing")) == (cursor, None)
        assert (index.session_id(first), index.last(MESSAGES)) == (KEY.id, last)
        assert index.texts([first, last + 1]) == {first: (expected.source, expected.text)}
        assert index.passages(Span.of(False, cursor.number, 1, 1)) == [(first, expected.source, expected.text)]
        assert places(id for id, _, _ in index.passages(MESSAGES)) == list(range(1, 9))
        assert index.terms([first, last, last + 1]) == {first: TERMS[0], last: TERMS[7]}
        assert [index.count("red", MESSAGES), index.count("red", MESSAGES, 1)] == [2, 1]
        assert [index.count("red", MEMORIES), index.count("re", MESSAGES)] == [0, 0]
    stranger = SessionKey("acme", "bob", KEY.id)
    make(other, key=stranger)
    with other.search_index(stranger.owner).open() as index:
        assert (index.cursors(), index.count("red", MESSAGES)) == ({}, 0)


def test_a_transaction_whose_body_raises_changes_nothing(search, cursor):
    with pytest.raises(Interrupted), search.open() as index:
        index.drop(KEY.id)
        add_session(search, index, "t", ["cat"])
        raise Interrupted
    with search.open() as index:
        assert (index.cursors(), index.count("red", MESSAGES)) == ({KEY.id: cursor}, 2)
        assert index.count("cat", MESSAGES) == 0


def test_the_best_passages_have_a_term_of_every_group(search, cursor):
    with search.open() as index:

        def best(groups, left_out=NOTHING, among=100, limit=10):
            return places(index.best(groups, MESSAGES, left_out, among, limit))

        assert best([["red"]]) == [2, 1]
        assert best([["red"]], limit=1) == [2]
        assert best([["red"]], left_out=[Span.of(False, cursor.number, 2, 2)]) == [1]
        assert best([["red"], ["hen"]]) == [2]
        assert sorted(best([["red", "blue"], ["hen"]])) == [2, 3]
        assert best([["red", "yak"]], among=1) == [8]
        assert best([["red"], ["owl"]]) == []


def test_a_message_is_one_hit_and_each_memory_is_one(search, cursor):
    pieces = [passage(9, "cat dog dog", 0), passage(9, "cat cat dog", 1)]
    with search.open() as index:
        for memory in (False, True):
            index.add(memory, cursor.number, pieces)
        assert index.best([["cat"]], MESSAGES, NOTHING, 100, 10) == [passage_id(False, cursor.number, 9, 1)]
        assert [unpack(id)[3] for id in index.best([["cat"]], MEMORIES, NOTHING, 100, 10)] == [1, 0]


def test_removing_and_dropping_take_only_what_they_name(search, cursor):
    with search.open() as index:
        index.add(True, cursor.number, [passage(1, "red memory")])
        second = add_session(search, index, "t", ["red cat"])
        assert index.remove(Span.of(False, cursor.number, first=2)) == 7
        index.add(False, cursor.number, [passage(2, "new")])
        index.save(replace(cursor, seq=2))
    with search.open() as index:
        assert [index.count(term, MESSAGES) for term in ("red", "hen", "new")] == [2, 0, 1]
        assert index.cursors(KEY.id) == {KEY.id: replace(cursor, seq=2)}
        index.drop(KEY.id)
        index.drop("missing")
    with search.open() as index:
        assert index.cursors() == {"t": second}
        assert (index.count("red", MESSAGES), index.passages(MEMORIES)) == (1, [])


def test_a_session_is_stale_without_a_cursor_or_a_stamp(store, search, cursor):
    make(store, key=KEY.owner.session("a/b"))
    assert sorted(search.stale({})) == sorted(search.stale({KEY.id: cursor})) == ["a/b", KEY.id]
    assert search.stale({}, KEY.id) == search.stale({KEY.id: cursor}, KEY.id) == [KEY.id]


@pytest.mark.parametrize("change", ["append", "delete"])
def test_a_quiet_session_is_not_stale_until_it_changes(other, search, cursor, change, monkeypatch):
    monkeypatch.setattr(Clock, "now", lambda self: time.time() + 3600)
    cursors = {KEY.id: replace(cursor, stamp=search.stamp(cursor, message(1).at))}
    assert search.stale(cursors) == []
    with visit(other) as session:
        if change == "append":
            session.append(session.state.version, [message(2)], ())
        else:
            session.delete(session.state.version)
    assert search.stale(cursors) == [KEY.id]


def sketch(ones):
    return ((1 << ones) - 1).to_bytes(16, "little")


def embedded(waiting):
    """The passage at place n gets a sketch with n bits set."""
    return [Embedded(id, text, sketch(unpack(id)[2]), b"vector %d" % unpack(id)[2]) for id, text in waiting.items()]


def test_each_passage_is_embedded_once_and_found_by_its_sketch(search, cursor):
    for size in (5, 3, 0):
        with search.open() as index:
            waiting = index.unembedded("model", 5)
            assert len(waiting) == size
            index.embed("model", embedded(waiting))
    with search.open() as index:
        assert sorted(index.nearest("model", sketch(4), MESSAGES, NOTHING, 3).values()) == [
            b"vector %d" % place for place in (3, 4, 5)
        ]
        left_out = [Span.of(False, cursor.number, 1, 1), Span.of(False, cursor.number, 3, 7)]
        assert sorted(places(index.nearest("model", sketch(4), MESSAGES, left_out, 9))) == [2, 8]
        assert index.nearest("model", sketch(4), MEMORIES, NOTHING, 9) == {}
        assert index.nearest("another", sketch(4), MESSAGES, NOTHING, 9) == {}
        assert len(index.unembedded("another", 100)) == 8


def test_a_passage_without_a_sketch_is_passed_over(search, cursor):
    with search.open() as index:
        index.embed("model", [Embedded(id, text, b"", b"") for id, text in index.unembedded("model", 100).items()])
        assert index.unembedded("model", 100) == {}
        assert index.nearest("model", sketch(1), MESSAGES, NOTHING, 9) == {}


def test_a_vector_goes_with_its_passage_and_never_joins_the_next_in_that_place(search, cursor):
    with search.open() as index:
        late = embedded(index.unembedded("model", 100))
        index.embed("model", late)
        index.remove(Span.of(False, cursor.number, first=3))
        index.add(False, cursor.number, [replace(passage(3, "new"), text="Another text")])
        index.embed("model", [one for one in late if unpack(one.id)[2] == 3])
    with search.open() as index:
        assert sorted(places(index.nearest("model", sketch(3), MESSAGES, NOTHING, 9))) == [1, 2]
        assert list(index.unembedded("model", 100).values()) == ["Another text"]
        index.drop(KEY.id)
    with search.open() as index:
        assert index.nearest("model", sketch(3), MESSAGES, NOTHING, 9) == index.unembedded("model", 100) == {}


def test_several_terms_are_counted_at_once(search, cursor):
    with search.open() as index:
        assert index.counts(["red", "cat", "yak", "red"], MESSAGES) == [2, 0, 1, 2]
        assert index.counts(["red", "cat"], MESSAGES, 1) == [1, 0]


def test_a_peek_gives_the_cursors_and_passages_that_there_are(search, cursor):
    with search.open() as index:
        second = add_session(search, index, "t", ["cat"])
    wanted = {KEY.id: [passage_id(False, 0, place, 0) for place in (2, 9)], "t": [], "missing": [1]}
    found = passage(2, TERMS[1])
    texts = {passage_id(False, cursor.number, 2, 0): (found.source, found.text)}
    assert search.peek(wanted) == ({KEY.id: cursor, "t": second}, texts)


def test_the_count_of_a_common_term_is_about_right(search):
    terms = [f"every {'half' * (n % 2)} {'rare' * (n % 50 == 0)}" for n in range(6000)]
    with search.open() as index:
        add_session(search, index, KEY.id, terms[:4500])
        add_session(search, index, "t", terms[4500:])
    with search.open() as index:
        assert index.counts(["every", "half", "rare"], MESSAGES) == pytest.approx([6000, 3000, 120], rel=0.35)
