"""The PostgreSQL store against its peers on the same server, a cluster on loopback that syncs every commit.

The peers need `sqlalchemy[asyncio]`, `asyncpg` and `langgraph-checkpoint-postgres`. Run as a script, it takes a size,
as in `python tests/benchmarks/postgres.py 0.1`. With `search` in place of that, it compares what search finds with what
it finds in a folder, which takes much longer.
"""

import asyncio
import itertools
import statistics
import sys
from contextlib import closing, nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import agent_run
import search
from library import SESSIONS, awaited, gathered
from timing import HEADING, chat, each, faster, in_turns, median, together, within

from support.postgres import Cluster, sql
from support.wire import Wire
from turnkeep import Runtime

PEERS = ("sqlalchemy", "asyncpg", "langgraph.checkpoint.postgres")
BUDGET = 16_000

_SCHEMA_BYTES = """
SELECT sum(pg_total_relation_size(oid)) FROM pg_class
WHERE relkind = 'r' AND relnamespace = current_schema()::regnamespace
"""
# Copies of one session under other keys, each with a user of its own. Making them one by one would take minutes.
_CROWD = """
CREATE TEMPORARY TABLE crowd ON COMMIT DROP AS SELECT gen_random_uuid() AS new, n FROM generate_series(1, {count}) n;
INSERT INTO users SELECT new, 'crowd', n::text::bytea FROM crowd;
INSERT INTO sessions SELECT (jsonb_populate_record(s, jsonb_build_object('owner', new))).* FROM sessions s, crowd;
INSERT INTO messages SELECT new, session, seq, version, has_reasoning, data FROM messages, crowd;
"""


def against_sqlalchemy(cluster, rounds, count):
    from agents.extensions.memory import SQLAlchemySession
    from sqlalchemy.ext.asyncio import create_async_engine

    names, messages, url = map(str, itertools.count()), chat(count), cluster.new_url()
    engine = create_async_engine(cluster.url().replace("postgresql", "postgresql+asyncpg"), pool_size=SESSIONS)
    with Runtime(url) as runtime, asyncio.Runner() as loop:
        loop.run(SQLAlchemySession("tables", engine=engine, create_tables=True).get_items())

        def peer():
            return SQLAlchemySession(next(names), engine=engine)

        def add(session):
            return lambda message: session.add_items([message])

        def threads():
            sessions = [runtime.session(next(names)) for _ in range(SESSIONS)]
            return together([partial(median, session.append, messages[: count // 4]) for session in sessions])

        def tasks():
            return loop.run(gathered([peer() for _ in range(SESSIONS)], add, messages[: count // 4]))

        one = in_turns(
            rounds,
            lambda: median(runtime.session(next(names)).append, messages),
            lambda: loop.run(awaited(add(peer()), messages)),
        )
        yield faster("One 600-character append", *one, 3)
        many = [seconds / SESSIONS / (count // 4) for seconds in in_turns(rounds, threads, tasks)]
        yield faster("16 sessions at once, per append", *many, 3)

        history, session, other = chat(800), runtime.session(next(names)), peer()
        unseen = [runtime.session(next(names)) for _ in range(10 * rounds)]
        for filled in (session, *unseen):
            filled.append(history)
        loop.run(other.add_items(history))
        assert list(session.history()) == loop.run(other.get_items()) == history
        with Runtime(url) as replica:
            ids = (one.id for one in unseen)
            warm, cold, theirs = in_turns(
                rounds,
                lambda: median(lambda _: list(session.history()), range(30)),
                lambda: median(lambda id: list(replica.session(id).history()), itertools.islice(ids, 10)),
                lambda: loop.run(awaited(lambda _: other.get_items(), range(30))),
            )
        yield faster("Read 800 messages", warm, theirs, 5)
        yield within("  in a replica that has not seen the session", cold, theirs, 2)
        loop.run(engine.dispose())


def round_trips(cluster):
    url = cluster.new_url()
    with Runtime(url) as first, closing(Wire(cluster.port)) as wire:
        session = first.session("s", token_budget=BUDGET)
        session.append(chat(400))
        session.wait()
        session.context()
        with Runtime(url.replace(f":{cluster.port}/", f":{wire.port}/"), summarise=False) as replica:
            session = replica.session("s")
            for work, target, call in (
                ("Round trips for a cold context", 3, session.context),
                ("  a warm one", 1, session.context),
                ("  an append", 1, partial(session.append, chat(1))),
            ):
                count = len(wire.round_trips(call))
                yield work, str(count), "", "", f"at most {target}" + (", missed" if count > target else "")


def stored_bytes(cluster, steps):
    """Tables, indexes and TOAST, with whatever dead rows the run has left, less what they take when empty."""
    from langgraph.checkpoint.postgres import PostgresSaver

    def size(url):
        return int(sql(url, _SCHEMA_BYTES)[0][0])

    url = cluster.new_url()
    Runtime(url).close()
    ours = -size(url)
    agent_run.with_turnkeep(url, steps)
    ours += size(url)

    sql(cluster.url(), "CREATE SCHEMA saver")
    with PostgresSaver.from_conn_string(cluster.url() + "?options=-csearch_path%3Dsaver") as saver:
        saver.setup()
        theirs = -size(cluster.url("saver"))
        agent_run.outside_the_model(steps, [agent_run.summarising(agent_run.Scripted())], saver)
    theirs += size(cluster.url("saver"))
    return faster(f"A {steps}-Step agent, bytes stored", ours / 1e6, theirs / 1e6, 10, "{:.2f} MB".format)


def flatness(cluster, rounds, large):
    """Means, since only every other message is a query, and calls for a search."""

    def turn(session):
        starts = itertools.count(10**6, 40)

        def step(message):
            session.append(message)
            session.context()

        return lambda: statistics.mean(each(step, chat(40, next(starts))))

    def filled(runtime, count):
        session = runtime.session("s", token_budget=BUDGET)
        for start in range(0, count, 1000):
            session.append(chat(1000, start))
        session.search("warm")  # the server builds the index while this process summarises
        session.wait(3600)
        return session

    crowded_url = cluster.new_url()
    with Runtime(cluster.new_url()) as small, Runtime(cluster.new_url()) as long, Runtime(crowded_url) as crowded:
        crowded.session("model").append(chat(4))
        sql(crowded_url, _CROWD.format(count=large))
        sessions = [filled(small, 1000), filled(long, large), filled(crowded, 1000)]
        base, lengthy, among_many = in_turns(rounds, *map(turn, sessions))
    yield within(f"Append plus context at {large:,} messages", lengthy, base, 1.5)
    yield within(f"  with {large:,} sessions in the database", among_many, base, 1.5)


def found_by_search(cluster, embedding_model=None, kinds=search.KINDS):
    """The share of the evidence among the first ten hits, on the data that was held out."""
    for name in kinds:
        finds = partial(search.turnkeep_finds, embedding_model=embedding_model)
        in_database = partial(finds, new_store=lambda: nullcontext(cluster.new_url()))
        ours, folder = (statistics.mean(search.shares(search.KINDS[name], one)) for one in (in_database, finds))
        verdict = "within 3 points" + (", missed" if folder - ours > 0.03 else "")
        yield f"Search, against a folder: {name}", f"{ours:.1%}", f"{folder:.1%}", "", verdict


def run(size=1.0):
    if not all(map(find_spec, PEERS)):
        return []
    rounds = max(1, round(5 * size))
    with Cluster(fsync="on") as cluster:
        return [
            HEADING,
            *against_sqlalchemy(cluster, rounds, 400),
            *round_trips(cluster),
            stored_bytes(cluster, round(300 * size)),
            *flatness(cluster, rounds, max(1000, round(100 * size) * 1000)),
        ]


def compare_search():
    with Cluster() as cluster:
        yield from found_by_search(cluster)
        yield from found_by_search(cluster, "local")


if __name__ == "__main__":
    for row in compare_search() if sys.argv[1:] == ["search"] else run(*map(float, sys.argv[1:])):
        print(*row, sep=" | ")
