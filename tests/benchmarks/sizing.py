"""What a store takes of a disk, and a daemon of memory, on real transcripts. Nothing here is timed."""

import re
import tempfile
from itertools import cycle, islice
from pathlib import Path

from support import corpus
from support.daemon import Daemon
from turnkeep import connect
from turnkeep.core.values import encode

SESSIONS_PER_USER = 10
KINDS = {"support": (corpus.SUPPORT, 400, 4000), "coding": (corpus.CODING, 40, 16_000)}  # files, sessions, token budget


def footprint(folder):
    """Bytes of whole blocks, and inodes."""
    stats = [path.stat() for path in Path(folder).rglob("*")]
    return sum(stat.st_blocks * 512 for stat in stats), len(stats)


def memory_megabytes(daemon, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{daemon.process.pid}/status").read_text())[1]) / 1024


def measure(paths, sessions, token_budget):
    transcripts = list(islice(cycle(map(corpus.load, paths)), sessions))
    users = [f"user-{number // SESSIONS_PER_USER}" for number in range(sessions)]
    with tempfile.TemporaryDirectory() as data, Daemon(data) as daemon, connect(daemon.url) as store:
        idle = memory_megabytes(daemon, "VmRSS")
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
        size, inodes = footprint(data)
        index = sum(path.stat().st_size for path in Path(data).rglob("index.sqlite"))
    count = sum(map(len, transcripts))
    return {
        "messages a session": count / sessions,
        "bytes a message, as sent": len(encode(transcripts)) / count,
        "bytes a message, on disk": size / count,
        "of which search index": index / count,
        "kB a session, on disk": size / sessions / 1000,
        "inodes a session": inodes / sessions,
        "MiB, idle daemon": idle,
        "MiB, peak": peak,
    }


if __name__ == "__main__":
    for kind, settings in KINDS.items():
        print(kind)
        for label, figure in measure(*settings).items():
            print(f"  {label:28}{figure:10,.1f}")
