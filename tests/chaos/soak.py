"""Works on many sessions for a long time, and fails unless memory, threads and descriptors stay level. Linux only.

The first quarter is left out as a warm-up. The hot sessions' overviews grow to their cap in it, which takes about
30,000 turns: a run with fewer than that in a quarter measures their growth.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from turnkeep import Runtime

WRITERS = 4
SAMPLES = 40
GROWTH_ALLOWED = 1.1


def usage():
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    megabytes = resident_pages * os.sysconf("SC_PAGE_SIZE") / 2**20
    return megabytes, len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def session_of(runtime, number):
    return runtime.session(f"s{number}", user=f"u{number % 100}", token_budget=600)


def turn(number, index):
    return [
        {"role": "user", "content": f"Question {index} about order ORD-{number}. " + "Tell me more. " * 20},
        {"role": "assistant", "content": f"Answer {index}. " + "Here is some more. " * 20},
    ]


def write(runtime, turns, writer, per_second, stop):
    """Visits each of its sessions in turn, and a hot few in between."""
    rng, mine, visit = random.Random(writer), range(writer, len(turns), WRITERS), 0
    due = time.monotonic()
    while not stop.wait(max(0, (due := due + WRITERS / per_second) - time.monotonic())):
        number = rng.choice(mine[:10]) if rng.random() < 0.2 else mine[(visit := visit + 1) % len(mine)]
        session = session_of(runtime, number)
        session.append(turn(number, turns[number]))
        turns[number] += 1
        session.context()
        if rng.random() < 0.1:
            session.commit()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--sessions", type=int, default=20_000)
    parser.add_argument("--turns-per-second", type=float, default=100)
    given = parser.parse_args()
    turns, stop, samples = [0] * given.sessions, threading.Event(), []
    with tempfile.TemporaryDirectory(prefix="turnkeep-soak-") as data, Runtime(data) as runtime:
        with ThreadPoolExecutor(WRITERS) as pool:
            writers = [pool.submit(write, runtime, turns, n, given.turns_per_second, stop) for n in range(WRITERS)]
            for _ in range(SAMPLES):
                time.sleep(given.minutes * 60 / SAMPLES)
                samples.append(usage())
                print("{} turns: {:.1f} MB, {} threads, {} descriptors".format(sum(turns), *samples[-1]), flush=True)
            stop.set()
        for writer in writers:
            writer.result()
        wrong = 0
        for number, count in enumerate(turns):
            session = session_of(runtime, number)
            session.wait()
            wrong += list(session.history()) != [message for index in range(count) for message in turn(number, index)]
    used = sum(map(bool, turns))
    print(f"{2 * sum(turns)} messages in {used} sessions; {wrong} histories are wrong")
    level = True
    for name, series in zip(("MB", "threads", "descriptors"), zip(*samples, strict=True), strict=True):
        early, late = statistics.median(series[SAMPLES // 4 : SAMPLES // 2]), statistics.median(series[-SAMPLES // 4 :])
        print(f"{name}: median {early:.0f} in the second quarter and {late:.0f} in the last; peak {max(series):.0f}")
        level &= late <= early * GROWTH_ALLOWED
    return 0 if level and not wrong and used == given.sessions else 1


if __name__ == "__main__":
    sys.exit(main())
