"""Times opening a store of many sessions, and fails if that takes a second or more."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from turnkeep import Runtime
from turnkeep.core.keys import SessionKey
from turnkeep.core.store.files.layout import session_dir

USERS = 100

# In a new process, so that nothing is remembered but by the kernel.
OPEN = """
import sys, time
began = time.perf_counter()
from turnkeep import Runtime
imported = time.perf_counter()
with Runtime(sys.argv[1]) as runtime:
    opened = time.perf_counter()
    runtime.session("s0", user="u0", create=False).append({"role": "user", "content": "I am back."})
    print(imported - began, opened - imported, time.perf_counter() - opened)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=100_000)
    sessions = parser.parse_args().sessions
    with tempfile.TemporaryDirectory(prefix="turnkeep-opening-") as data:
        with Runtime(data) as runtime:
            runtime.session("s0", user="u0").append({"role": "user", "content": "Hello"})
        folders = [session_dir(data, SessionKey("default", f"u{n % USERS}", f"s{n}")) for n in range(sessions)]
        for folder in folders[1:]:  # copies, since making each with its fsyncs would take minutes
            shutil.copytree(folders[0], folder, copy_function=shutil.copyfile)
        made = sum(1 for _ in Path(data).glob("users/*/*/sessions/*"))
        runs = [subprocess.check_output([sys.executable, "-c", OPEN, data]).split() for _ in range(5)]
    importing, opening, appending = (max(map(float, column)) for column in zip(*runs, strict=True))
    print(f"{made:,} sessions, slowest of 5: import {importing:.3f} s, open {opening:.3f} s, append {appending:.3f} s")
    return 0 if opening < 1 else 1


if __name__ == "__main__":
    sys.exit(main())
