"""Holds a real run's stores and backups against its journal."""

import re
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path

from turnkeep.actors.services import Options
from turnkeep.chaos.editing import read_branches
from turnkeep.chaos.real.victims import GC_STORE, STORE
from turnkeep.chaos.real.writers import (
    EDITED_BATCH,
    MESSAGE_ID,
    SECRET_SESSION,
    SHARED_USER,
    ids_in,
    message,
    secret_messages,
)
from turnkeep.chaos.report import Broken, Report
from turnkeep.chaos.secrets import secret_of
from turnkeep.core.errors import SessionNotFound
from turnkeep.core.summary.builtin import BuiltinSummariser
from turnkeep.core.values import Json
from turnkeep.engine import Engine
from turnkeep.runtime import Sessions
from turnkeep.session import Session

SETTLE_SECONDS = 120

_AMPLE_TOKENS = 1_000_000
_USER = re.compile(rb"embedded\d+-\d+-\d+-\d+")


def _opened(location: Path | str, *, summarise: bool) -> Sessions:
    return Sessions(Engine(location, BuiltinSummariser(), Options(summarise=summarise)))


class Audit:
    """Of a run on a folder. `location`, `_leftovers` and `_stored` are all that depends on the kind of store."""

    def __init__(self, scratch: Path, report: Report) -> None:
        self._scratch, self._report = scratch, report
        self._tried: set[str] = set()
        self._acknowledged: defaultdict[str, list[str]] = defaultdict(list)
        self._may_hold: dict[str, list[Json]] = {}
        self._lines: defaultdict[str, list[list[str]]] = defaultdict(list)  # each that a user has been told of
        self._redactions: dict[str, bool] = {}  # whether each user's was acknowledged
        self._taken_back: defaultdict[str, set[str]] = defaultdict(set)
        self._erased: set[str] = set()
        self._collectable: dict[str, list[str]] = {}
        self._collected: set[str] = set()
        self._backups: dict[str, dict[str, int]] = {}  # how much of each session was acknowledged when one began
        self.finished_backups: list[str] = []

    def location(self, store: str) -> str:
        return str(self._scratch / store)

    def opened(self, store: str, *, summarise: bool) -> Sessions:
        return _opened(self.location(store), summarise=summarise)

    def take(self, entry: Json) -> None:
        report = self._report
        match entry["event"]:
            case "broken":
                raise Broken(entry["promise"], entry["detail"])
            case "try":
                self._tried.add(entry["session"])
            case "ack":
                self._acknowledged[entry["session"]] += entry["ids"]
                report.acknowledged += len(entry["ids"])
                report.operations["append"] += 1
            case "taken_back":
                self._taken_back[entry["session"]].add(entry["id"])
                report.operations["sync"] += 1
            case "may_hold":
                self._may_hold[entry["user"]] = entry["states"]
                if entry.get("done"):
                    self._lines[entry["user"]].append(entry["states"][0]["first"])
                    report.operations[entry["done"]] += 1
            case "redaction":
                self._redactions[entry["user"]] = entry["done"]
                if entry["done"]:
                    report.operations["redact"] += 1
            case "erased":
                self._erased.add(entry["user"])
            case "collectable":
                self._collectable[entry["session"]] = entry["ids"]
            case "collected":
                self._collected.add(entry["session"])
                report.operations["gc"] += 1
            case "backup_begun":
                self._backups[entry["name"]] = {name: len(ids) for name, ids in self._acknowledged.items()}
            case "backup_done":
                self.finished_backups.append(entry["name"])
                report.operations["backup"] += 1

    def check_backups(self) -> None:
        """Each holds all that was acknowledged before it began."""
        while self.finished_backups:
            name = self.finished_backups.pop()
            with _opened(self._scratch / name, summarise=False) as runtime:
                for session, count in self._backups.pop(name).items():
                    self._check_shared(runtime, session, self._acknowledged[session][:count], f" in {name}")
            shutil.rmtree(self._scratch / name)

    def drop_backups_of(self, life: str) -> None:
        """Those that a kill cut short."""
        for name in [name for name in self._backups if name.startswith(f"backup-{life}-")]:
            if name not in self.finished_backups:
                del self._backups[name]
                shutil.rmtree(self._scratch / name, ignore_errors=True)

    def check_stores(self) -> None:
        """Once every writer is dead."""
        for store, check in ((STORE, self._check_main), (GC_STORE, self._check_collected)):
            self._settled(store, check)

    def _leftovers(self, store: str) -> list[str]:
        """Whatever shows that work is unfinished."""
        patterns = ("unsettled/*.work", "trash/*", "erasing.*")
        return [str(path) for pattern in patterns for path in (self._scratch / store).glob(pattern)]

    def _stored(self) -> Iterator[tuple[str, bytes]]:
        """Each place in the main store, and all that it holds."""
        for path in (self._scratch / STORE).rglob("*"):
            yield str(path), path.read_bytes() if path.is_file() else b""

    def _settled(self, store: str, check: Callable[[Sessions], None]) -> None:
        with self.opened(store, summarise=True):
            deadline = time.monotonic() + SETTLE_SECONDS
            left = self._leftovers(store)
            while left:
                if time.monotonic() > deadline:
                    raise Broken("Self-healing", f"{left[0]} is still there after {SETTLE_SECONDS} s")
                time.sleep(0.1)
                left = self._leftovers(store)
        with self.opened(store, summarise=False) as runtime:
            check(runtime)

    def _check_main(self, runtime: Sessions) -> None:
        for name in sorted(self._tried):
            self._check_shared(runtime, name, self._acknowledged[name])
            ids = _held(runtime.session(name, user=SHARED_USER, create=False), at_rest=True)
            if not self._taken_back[name].isdisjoint(ids):
                raise Broken("Faithful", f"{name} still has {self._taken_back[name].intersection(ids)} after a sync")
        for user, states in self._may_hold.items():
            held = {name: _held(runtime.session(name, user=user, create=False), at_rest=True) for name in states[0]}
            if held not in states:
                raise Broken("Lossless", f"{user} holds {held}, and should hold one of {states}")
            if held["first"]:
                _check_branches(runtime.session("first", user=user, create=False), held["first"], self._lines[user])
        masked = {user for user, done in self._redactions.items() if _is_masked(runtime, user, acknowledged=done)}
        for path, data in self._stored():
            found = _USER.findall(path.encode() + b"\n" + data)
            for user in masked.intersection(name.decode() for name in found):
                if secret_of(user).encode() in data:
                    raise Broken("Private", f"the secret of {user} was redacted, and is still in {path}")
            left = self._erased.intersection(name.decode() for name in found)
            if left:
                raise Broken("Private", f"{min(left)} was erased, and is still in {path}")

    def _check_collected(self, runtime: Sessions) -> None:
        for name, ids in self._collectable.items():
            held = _held(runtime.session(name, create=False), at_rest=True)
            if held and (held != ids or name in self._collected):
                raise Broken("Lossless", f"gc left {held} of {name}")

    def _check_shared(self, runtime: Sessions, name: str, acknowledged: list[str], where: str = "") -> None:
        held = _held(runtime.session(name, user=SHARED_USER, create=False), at_rest=False)
        counts, name = Counter(held), name + where
        lost = [id for id in acknowledged if id not in counts]
        if lost:
            raise Broken("Lossless", f"{name} has lost {len(lost)} acknowledged messages, first {lost[0]}")
        doubled = [id for id, count in counts.items() if count > 1]
        if doubled:
            raise Broken("Lossless", f"{name} has {doubled[0]} twice")
        newest: dict[str, int] = {}
        for (writer, batch), run in groupby((id.split(".") for id in held), key=lambda fields: fields[:2]):
            members = list(run)
            if [int(index) for _, _, index, _ in members] != list(range(int(members[0][3]))):
                raise Broken("Durable", f"{name} has only part of batch {batch} of {writer}")
            if int(batch) <= newest.get(writer, -1):
                raise Broken("Lossless", f"{name} has batch {batch} of {writer} out of order")
            newest[writer] = int(batch)


def _is_masked(runtime: Sessions, user: str, *, acknowledged: bool) -> bool:
    """A redaction has happened whole or, unless it was acknowledged, not at all."""
    try:
        held = list(runtime.session(SECRET_SESSION, user=user, create=False).history())
    except SessionNotFound:  # the user was erased
        return acknowledged
    if held == secret_messages("[redacted]"):
        return True
    if acknowledged or held != secret_messages(secret_of(user)):
        raise Broken("Private", f"after a redaction, {user} holds {held}")
    return False


def _check_branches(session: Session, held: list[str], acknowledged: list[list[str]]) -> None:
    """Each branch is a conversation that the session once held, and a sync or a switch that happened has left one."""
    lines = [[id for id, _ in line] for line in read_branches(session)]
    if any(line not in acknowledged for line in lines):
        raise Broken("Faithful", f"{session!r} has the branches {lines}, and has only held {acknowledged}")
    was_edited = any(id.split(".")[1] == str(EDITED_BATCH) for line in (held, *acknowledged) for id in line)
    if was_edited != bool(lines):
        raise Broken("Faithful", f"{session!r} holds {held}, with the branches {lines}")


def _held(session: Session, *, at_rest: bool) -> list[str]:
    try:
        ids, info = ids_in(session), session.info()
    except SessionNotFound:
        return []
    if info.gaps or list(session.history()) != list(map(message, ids)):
        raise Broken("Lossless", f"{session!r} is damaged: {info.gaps or 'a message came back changed'}")
    if at_rest and info.uncovered_archives:
        raise Broken("Self-healing", f"{session!r} has {info.uncovered_archives} uncovered archives, and no hint")
    if at_rest:
        shown = str(session.context(_AMPLE_TOKENS, format="native").messages)
        named = MESSAGE_ID.findall(str(list(map(message, ids))))  # a result names its call, even one that has left
        strays = set(MESSAGE_ID.findall(shown)).difference(named)
        if strays:
            raise Broken("Faithful", f"the context of {session!r} has {min(strays)}, which has left the conversation")
    return ids
