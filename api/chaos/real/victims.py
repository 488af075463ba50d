"""The processes of a real run. Each is a child of the run, is signalled by its own id, and ends if the run does."""

import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from turnkeep.chaos.real.writers import Writer
from turnkeep.client import connect
from turnkeep.runtime import Runtime

STORE, GC_STORE = "store", "gc-store"

Role = Callable[[Writer, int], None]

_DAEMON = """
import os, sys, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
from turnkeep.cli import main
main(sys.argv[1:])
"""


def _built_in_only() -> dict[str, str]:
    """No setting of the user's may send a run to their store or their model."""
    return {name: value for name, value in os.environ.items() if not name.upper().startswith("TURNKEEP_")}


class Victim:
    """Its writers are named after `life`, which is new at each start."""

    kind: str

    def __init__(self, name: str, scratch: Path) -> None:
        self.name, self.scratch = name, scratch
        self.lives, self.pid, self.started_at, self.is_up = 0, 0, 0.0, False

    @property
    def life(self) -> str:
        return f"{self.name}-{self.lives}"

    def start(self) -> None:
        self.lives, self.started_at, self.is_up = self.lives + 1, time.monotonic(), False
        self.pid = self._spawn()

    def kill(self) -> None:
        raise NotImplementedError

    def has_ended(self) -> bool:
        raise NotImplementedError

    def _spawn(self) -> int:
        raise NotImplementedError


class Embedded(Victim):
    """Forked from a server that has only imported turnkeep, which makes a thousand restarts affordable."""

    kind = "embedded"

    def __init__(self, name: str, scratch: Path, roles: tuple[Role, ...]) -> None:
        super().__init__(name, scratch)
        self._roles = roles

    def _spawn(self) -> int:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["turnkeep.chaos.real.preload"])
        self._process = context.Process(target=_embed, args=(self.life, self.scratch, self._roles), daemon=True)
        self._process.start()
        return self._process.pid or 0

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def has_ended(self) -> bool:
        return not self._process.is_alive()


def _embed(life: str, scratch: Path, roles: tuple[Role, ...]) -> None:
    for name in os.environ.keys() - _built_in_only().keys():
        del os.environ[name]
    shared = Runtime(scratch / STORE)
    for number, role in enumerate(roles):
        runtime = Runtime(scratch / GC_STORE) if role is Writer.collect else shared
        writer = Writer(f"{life}-{number}", runtime, scratch, lambda: True)
        threading.Thread(target=writer.run, args=(role,), daemon=True).start()
    parent = multiprocessing.parent_process()
    assert parent
    with suppress(KeyboardInterrupt):
        parent.join()


class Daemon(Victim):
    """`turnkeep serve` from a cold start. Its client is a thread of the run."""

    kind = "daemon"

    def __init__(self, name: str, scratch: Path) -> None:
        super().__init__(name, scratch)
        self._log = scratch / f"{name}.log"

    def _spawn(self) -> int:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        arguments = ["serve", "--data", str(self.scratch / STORE), "--port", str(port)]
        key = os.urandom(16).hex()
        with self._log.open("ab") as log:
            self._process = process = subprocess.Popen(
                [sys.executable, "-c", _DAEMON, *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=_built_in_only() | {"TURNKEEP_API_KEY": key},
            )
        self._client = threading.Thread(target=self._write, args=(process, port, key), daemon=True)
        self._client.start()
        return process.pid

    def _write(self, process: subprocess.Popen[bytes], port: int, key: str) -> None:
        with connect(f"http://127.0.0.1:{port}", key, retry_seconds=0) as runtime:
            Writer(f"{self.life}-0", runtime, self.scratch, lambda: process.poll() is None).run(Writer.share)

    def kill(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._client.join()

    def has_ended(self) -> bool:
        return self._process.poll() is not None
