"""What each store takes of a disk, and a daemon of memory, on real transcripts. Nothing here is timed."""

import re
import tempfile
from itertools import cycle, islice
from pathlib import Path

import psutil

from support import corpus
from support.daemon import Daemon
from support.postgres import Cluster, sql
from turnkeep import Runtime, connect
from turnkeep.core.values import encode

SESSIONS_PER_USER = 10
KINDS = {"support": (corpus.SUPPORT, 400, 4000), "coding": (corpus.CODING, 40, 16_000)}  # files, sessions, token budget
INDEX_TABLES = ("indexes", "cursors", "passages", "vectors")


def memory_megabytes(daemon, field):
    """Summed over its processes."""
    pids = [daemon.process.pid, *(child.pid for child in psutil.Process(daemon.process.pid).children())]
    return sum(int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) for pid in pids) / 1024


def replay(data, transcripts, token_budget):
    """Returns the daemon's peak memory, in MiB."""
    users = [f"user-{number // SESSIONS_PER_USER}" for number in range(len(transcripts))]
    with Daemon(data) as daemon, connect(daemon.url) as store:
        for user, messages in zip(users, transcripts, strict=True):
            session = store.session(user=user, token_budget=token_budget)
            for start in range(0, len(messages), 5):
                session.append(messages[start : start + 5])
            session.context()
            session.commit().wait()  # as its idle commit would
        for user in set(users):
            store.search("anything", user=user)
        peak = memory_megabytes(daemon, "VmHWM")
        daemon.stop()
    return peak


def in_folder(transcripts, token_budget):
    with tempfile.TemporaryDirectory() as data:
        peak = replay(data, transcripts, token_budget)
        stats = {path: path.stat() for path in Path(data).rglob("*")}
    return peak, {
        "bytes": sum(stat.st_blocks * 512 for stat in stats.values()),
        "bytes of search index": sum(stat.st_size for path, stat in stats.items() if path.name == "index.sqlite"),
        "inodes": len(stats),
    }


def in_database(transcripts, token_budget):
    """Tables with their indexes, less what they take when empty. No dead row has been packed away."""
    with Cluster() as cluster:
        url = cluster.new_url()
        Runtime(url).close()
        empty = table_sizes(url)
        [(start,)] = sql(url, "SELECT pg_current_wal_lsn()")
        peak = replay(url, transcripts, token_budget)
        [(logged,)] = sql(url, "SELECT pg_current_wal_lsn() - %s", (start,))
        sizes = {table: size - empty[table] for table, size in table_sizes(url).items()}
    return peak, {
        "bytes": sum(sizes.values()),
        "bytes of search index": sum(sizes[table] for table in INDEX_TABLES),
        "bytes of write-ahead log": int(logged),
    }


def table_sizes(url):
    query = "SELECT relname, pg_total_relation_size(relid) FROM pg_stat_user_tables WHERE schemaname = current_schema()"
    return dict(sql(url, query))


if __name__ == "__main__":
    for kind, (paths, sessions, token_budget) in KINDS.items():
        transcripts = list(islice(cycle(map(corpus.load, paths)), sessions))
        messages = sum(map(len, transcripts))
        sent = len(encode(transcripts)) / messages
        print(f"{kind}: {messages / sessions:.1f} messages a session, of {sent:,.0f} bytes as sent")
        for measure in (in_database, in_folder):
            peak, totals = measure(transcripts, token_budget)
            print(f"  {measure.__name__}, where the daemon's peak is {peak:.0f} MiB")
            for label, total in totals.items():
                print(f"    {label:26}{total / messages:10,.1f} a message{total / sessions:12,.0f} a session")
