"""`dedup_turns`: what was put into a session's prompt lately is not put there again.

OpenViking calls each message a turn, so a hit that was shown when the session had 9 messages, with `dedup_turns` 3,
may come again once it has 12. The record is kept in memory, which spares each prompt a write. Losing it costs one
repeated hit. It holds hashes only, so there is nothing in it to redact or to erase.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from weakref import WeakKeyDictionary

from turnkeep.core.errors import SessionNotFound
from turnkeep.core.keys import SessionKey
from turnkeep.core.requests import Describe
from turnkeep.core.results import Hit
from turnkeep.core.values import Json
from turnkeep.engine import Engine

MAX_TURNS = 100

_MAX_MARKS = 100_000  # of all sessions together; the oldest go first

_lock = threading.Lock()
_shown_at: WeakKeyDictionary[Engine, OrderedDict[int, int]] = WeakKeyDictionary()  # the turn, by a hit's mark


class Dedup:
    """For one request. It leaves nothing out unless that has both a session and a number of turns."""

    def __init__(self, engine: Engine, key: SessionKey | None, turns: int) -> None:
        self._key = key
        self._turns = turns
        self._turn: int | None = None
        self._left_out: set[str] = set()
        with _lock:
            self._shown_at = _shown_at.setdefault(engine, OrderedDict())
        if key and turns:
            self._turn = 0  # a hook recalls before it stores the first prompt
            with suppress(SessionNotFound):
                self._turn = engine.ask(key, Describe()).total_message_count

    def allows(self, hit: Hit) -> bool:
        if self._turn is None:
            return True
        for mark in self._marks(hit):
            shown_at = self._shown_at.get(mark)
            if shown_at is not None and shown_at <= self._turn < shown_at + self._turns:
                self._left_out.add(hit.uri)
                return False
        return True

    def record(self, shown: Iterable[Hit]) -> None:
        if self._turn is None:
            return
        with _lock:
            for hit in shown:
                for mark in self._marks(hit):
                    self._shown_at[mark] = self._turn
                    self._shown_at.move_to_end(mark)
            while len(self._shown_at) > _MAX_MARKS:
                self._shown_at.popitem(last=False)

    def stats(self) -> Json:
        status = "off" if self._turn is None else "ok"
        return {"turns": self._turns, "status": status, "cooled": len(self._left_out), "turn": self._turn}

    def _marks(self, hit: Hit) -> tuple[int, int]:
        """Its text too, or the same words from another message would take its place."""
        return hash((self._key, hit.uri)), hash((self._key, hit.snippet))
