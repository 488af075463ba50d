"""The processes of a real run. Each is a child of the run, is signalled by its own id, and ends if the run does."""

import json
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from signal import Signals

from turnkeep.chaos.real.journal import Journal
from turnkeep.chaos.real.roaming import Roaming, address_file
from turnkeep.chaos.real.servers import free_port
from turnkeep.chaos.real.writers import MESSAGE_ID, PAUSE_SECONDS, Writer
from turnkeep.client import connect
from turnkeep.core.errors import Unavailable
from turnkeep.core.summary.prompt import SummaryRequest
from turnkeep.runtime import Runtime, Sessions

STORE, GC_STORE = "store", "gc-store"

Role = Callable[[Writer, int], None]

_MODEL_SECONDS = 0.25
_DAEMON = """
import os, signal, sys, threading
threading.Thread(target=lambda: (os.read(0, 1), os.killpg(0, signal.SIGKILL)), daemon=True).start()
from turnkeep.cli import main
main(sys.argv[1:])
"""


def _built_in_only() -> dict[str, str]:
    """No setting of the user's may send a run to their store or their model."""
    return {name: value for name, value in os.environ.items() if not name.upper().startswith(("TURNKEEP_", "PG"))}


@dataclass(frozen=True)
class Setup:
    """What all the processes of a run have in common."""

    scratch: Path
    locations: dict[str, str]  # of STORE and GC_STORE
    pause_seconds: float = PAUSE_SECONDS
    is_database: bool = False  # embedded runtimes then have a slow model, and edit through every replica in turn


class Victim:
    """It has a writer for each role. They are named after `life`, which is new at each start."""

    kind: str

    def __init__(self, name: str, setup: Setup, roles: tuple[Role, ...]) -> None:
        self.name, self.setup, self.roles = name, setup, roles
        self.log = setup.scratch / f"{name}.log"
        self.lives, self.pid, self.started_at, self.acknowledged_at = 0, 0, 0.0, 0.0

    @property
    def life(self) -> str:
        return f"{self.name}-{self.lives}"

    @property
    def is_up(self) -> bool:
        return self.acknowledged_at > self.started_at

    def start(self) -> None:
        self.lives, self.started_at = self.lives + 1, time.monotonic()
        self.pid = self._spawn()

    def acknowledged(self, at: float) -> None:
        self.acknowledged_at = max(self.acknowledged_at, at)

    def last_words(self) -> str:
        said = self.log.read_text(errors="replace")[-500:] if self.log.exists() else ""
        return said or "see its error above"

    def signal(self, number: Signals) -> None:
        os.kill(self.pid, number)

    def kill(self) -> None:
        raise NotImplementedError

    def has_ended(self) -> bool:
        raise NotImplementedError

    def _spawn(self) -> int:
        raise NotImplementedError


class Embedded(Victim):
    """Forked from a server that has only imported turnkeep, which makes a thousand restarts affordable."""

    kind = "embedded"

    def _spawn(self) -> int:
        context = multiprocessing.get_context("forkserver")
        preload = ["turnkeep.chaos.real.preload"]
        if self.setup.is_database:
            preload.append("turnkeep.core.store.postgres.store")
        context.set_forkserver_preload(preload)
        self._process = context.Process(target=_embed, args=(self.life, self.setup, self.roles, self.log), daemon=True)
        self._process.start()
        return self._process.pid or 0

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def has_ended(self) -> bool:
        return not self._process.is_alive()


def _embed(life: str, setup: Setup, roles: tuple[Role, ...], log: Path) -> None:
    for name in os.environ.keys() - _built_in_only().keys():
        del os.environ[name]
    summariser = None
    if setup.is_database:
        logging.basicConfig(filename=log)  # every lost connection is logged
        summariser = partial(_slow_model, Journal(setup.scratch))
    try:
        shared = Runtime(setup.locations[STORE], summariser=summariser)
        collected = Runtime(setup.locations[GC_STORE]) if Writer.collect in roles else shared
    except Unavailable as error:
        logging.error("%s", error)
        return
    for number, role in enumerate(roles):
        runtime: Sessions = shared
        if role is Writer.collect:
            runtime = collected
        if role is Writer.reshape and setup.is_database:
            runtime = Sessions(Roaming(shared.backend, setup.scratch, Random(life)))
        writer = Writer(f"{life}-{number}", runtime, setup.scratch, lambda: True, setup.pause_seconds)
        threading.Thread(target=writer.run, args=(role,), daemon=True).start()
    parent = multiprocessing.parent_process()
    assert parent
    with suppress(KeyboardInterrupt):
        parent.join()


def _slow_model(journal: Journal, request: SummaryRequest) -> str:
    """It takes long enough that most stops and kills find a call under way. No two answers are the same."""
    ids = list(dict.fromkeys(MESSAGE_ID.findall(request.transcript)))
    journal.write("model_call", ids=ids)
    time.sleep(_MODEL_SECONDS)
    return f"Call {time.monotonic_ns()} was given {len(ids)} messages {' '.join(ids[-2:])}"


class Daemon(Victim):
    """`turnkeep serve` from a cold start, in a process group of its own. Its clients are threads of the run."""

    kind = "daemon"

    def acknowledged(self, at: float) -> None:
        if not self.is_up and not self.has_ended():
            address_file(self.setup.scratch, self.name).write_text(json.dumps([self._url, self._key]))
        super().acknowledged(at)

    def signal(self, number: Signals) -> None:
        """To all its processes, as if to its machine."""
        os.killpg(self.pid, number)

    def _spawn(self) -> int:
        port = free_port()
        self._url, self._key = f"http://127.0.0.1:{port}", os.urandom(16).hex()
        settings = {"TURNKEEP_API_KEY": self._key, "TURNKEEP_DATA": self.setup.locations[STORE]}
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _DAEMON, "serve", "--port", str(port)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=_built_in_only() | settings,
                process_group=0,
            )
        self._clients = [threading.Thread(target=self._write, args=role, daemon=True) for role in enumerate(self.roles)]
        for client in self._clients:
            client.start()
        return self._process.pid

    def _write(self, number: int, role: Role) -> None:
        setup = self.setup
        with connect(self._url, self._key, retry_seconds=0) as runtime:
            name = f"{self.life}-{number}"
            Writer(name, runtime, setup.scratch, lambda: not self.has_ended(), setup.pause_seconds).run(role)

    def kill(self) -> None:
        address_file(self.setup.scratch, self.name).unlink(missing_ok=True)
        with suppress(ProcessLookupError):  # it has ended by itself, and left nothing
            self.signal(Signals.SIGKILL)
        self._process.communicate()
        for client in self._clients:
            client.join()

    def has_ended(self) -> bool:
        return self._process.poll() is not None
