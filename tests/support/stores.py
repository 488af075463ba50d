"""Looking at a store from outside, and disks that stop."""

import errno
import os
import subprocess
import sys
from pathlib import Path

from support.postgres import NoFolder, tables_with
from support.summaries import reply, step, user
from turnkeep.actors.services import Options
from turnkeep.core.store.files.disk import LocalDisk, Machine
from turnkeep.core.store.files.store import FileStore
from turnkeep.core.summary.builtin import BuiltinSummariser
from turnkeep.engine import Engine
from turnkeep.runtime import Sessions


def fill(session, word="plain", turns=2, wait=True):
    """A stored result and an archive for each Turn, then one live message. `word` is in all of them."""
    for turn in range(turns):
        session.append([*user(f"{word} {turn}"), *step("read", {}, f"{word} line\n" * 3000), *reply("Done.")])
        session.commit()
    session.append(user(f"{word} live"))
    if wait:
        session.wait()
    return session


def files_of(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def traces(root, word):
    if isinstance(root, NoFolder):
        return tables_with(root, word)
    named = [str(path) for path in Path(root).rglob("*") if word in path.name]
    return named + [name for name, data in files_of(root).items() if word.encode() in data]


def cli(*args, input=""):
    command = [sys.executable, "-c", "from turnkeep.cli import main; main()", *map(str, args)]
    return subprocess.run(command, input=input, capture_output=True, text=True, cwd="/", timeout=120)


class Crash(BaseException):
    pass


class HookedDisk(LocalDisk):
    """Calls `hook(operation, path)` before each operation."""

    def hook(self, operation, path):
        pass

    def __getattribute__(self, name):
        method = super().__getattribute__(name)
        if name not in ("open", "read", "make_dir", "sync_dir", "rename", "remove"):
            return method

        def hooked(path, *args, **options):
            self.hook("create" if options.get("create") and not os.path.exists(path) else name, path)
            return method(path, *args, **options)

        return hooked

    def crash_after(self, changes):
        """Every change after so many fails, clean-ups included, as if the process had died."""
        left = [changes]

        def hook(operation, path):
            if operation in ("create", "make_dir", "sync_dir", "rename", "remove"):
                left[0] -= 1
                if left[0] < 0:
                    raise Crash

        self.hook = hook

    def run_out_of_space(self):
        def hook(operation, path):
            if operation in ("create", "make_dir"):
                raise OSError(errno.ENOSPC, "No space left on device")

        self.hook = hook


def on_hooked_disk(data):
    disk = HookedDisk()
    return disk, Sessions(Engine(FileStore(data, Machine(disk)), BuiltinSummariser(), Options(summarise=False)))
