"""What is particular to a search index in a database: the rows that a query reads, and a removal that races it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support.daemon import eventually
from support.postgres import sql
from support.store_steps import KEY, make, messages
from turnkeep.core.search.index import Passage, Source, Span, unpack
from turnkeep.core.store.opening import store_at

LONG, SHORT = 12_000, 20  # passages of sessions 1 and 2

_ROWS_READ = """
SELECT pg_stat_get_xact_tuples_returned(oid) + pg_stat_get_xact_tuples_fetched(oid) FROM pg_class
WHERE oid = 'turnkeep.passages'::regclass OR oid = 'turnkeep.passages_pkey'::regclass
"""


def passages(count):
    """All have "cat", those at even places "hen", and each thousandth "owl"."""
    for place in range(1, count + 1):
        terms = ["cat", *(term for term, every in (("hen", 2), ("owl", 1000)) if place % every == 0)]
        yield Passage(place, 0, " ".join(terms), Source(f"m{place}", "2026-01-01"), "")


@pytest.fixture
def store(postgres_url):
    with closing(store_at(postgres_url)) as store:
        store.open()
        make(store, messages(1, 1))
        yield store


def test_common_words_are_counted_and_ranked_without_reading_the_history(store, postgres_url):
    def rows_read():
        return sum(count for (count,) in store.database.run(_ROWS_READ, {}))

    search = store.search_index(KEY.owner)
    with search.open() as index:
        index.add(False, 1, list(passages(LONG)))
        index.add(False, 2, list(passages(SHORT)))
    long, short = Span.of(False, 1), Span.of(False, 2)
    for _ in ("without statistics", "with"):
        with search.open() as index:
            before = rows_read()
            about = [pytest.approx(count, rel=0.1) for count in (LONG, LONG / 2)]
            assert index.counts(["cat", "hen", "owl", "yak"], long) == [*about, 12, 0]
            assert index.counts(["cat", "hen", "owl"], short) == [SHORT, SHORT / 2, 0]
            assert index.counts(["cat"], Span.of(True)) == [0]
            newest = index.best([["cat"], ["hen"]], long, [Span.of(False, 1, first=LONG - 1)], 50, 2)
            assert [unpack(id)[2] for id in newest] == [LONG - 2, LONG - 4]
            assert len(index.best([["owl"], ["cat"]], long, [], 50, 50)) == 12
            assert {unpack(id)[1] for id in index.best([["hen"]], short, [], 50, 50)} == {2}
            assert 0 < rows_read() - before < LONG / 8
        sql(postgres_url, "ANALYZE passages")


def test_a_removal_waits_for_the_first_write_to_an_index_and_takes_it_too(store, postgres_url):
    search = store.search_index(KEY.owner)
    with ThreadPoolExecutor(1) as pool, search.open() as index:
        index.add(False, 1, list(passages(1)))
        removal = pool.submit(search.remove)
        eventually(lambda: removal.done() or sql(postgres_url, "SELECT true FROM pg_locks WHERE NOT granted"))
    assert sql(postgres_url, "SELECT count(*) FROM passages") == [(0,)]


def test_the_users_whom_upkeep_visits_are_read_a_page_at_a_time(store, postgres_url):
    sql(postgres_url, "INSERT INTO users SELECT gen_random_uuid(), 'a', n::text::bytea FROM generate_series(1, 2500) n")
    users = list(store.users())
    assert len(set(users)) == len(users) == 2501
    under_way = store.users()
    assert next(under_way) == users[0]
    sql(postgres_url, "DELETE FROM users WHERE name = %s", [users[-1].user.encode()])
    assert list(under_way) == users[1:-1]
