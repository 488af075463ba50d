"""How long a page of recent sessions takes: the first in a process, and later ones while another runtime appends.

Run it as `python tests/benchmarks/listing.py [SESSIONS]`.
"""

import statistics
import sys
import tempfile
import time

from turnkeep import Runtime

HELLO = {"role": "user", "content": "Hello"}


def page_milliseconds(runtime, newest, **options):
    start = time.perf_counter()
    page = runtime.sessions(order="recent", limit=50, **options)
    seconds = time.perf_counter() - start
    assert page[0].session_id == newest
    return 1000 * seconds


def main(count):
    with tempfile.TemporaryDirectory() as data, Runtime(data) as writer, Runtime(data) as lister:
        for number in range(count):
            writer.session(f"s{number}", title=f"Chat {number}", metadata={"team": number % 10}).append(HELLO)
        print(f"{count:,} sessions, cold: {page_milliseconds(lister, f's{count - 1}'):.1f} ms")
        for name, options in (("warm", {}), ("warm, filtered", {"metadata": {"team": 0}})):
            times = []
            for number in range(0, min(count, 500), 10):
                writer.session(f"s{number}").append(HELLO)
                times.append(page_milliseconds(lister, f"s{number}", **options))
            print(f"{name}, after an append: median {statistics.median(times):.1f} ms, most {max(times):.1f} ms")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000)
