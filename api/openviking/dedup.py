"""`dedup_turns`: what was put into a session's prompt lately is not put there again.

OpenViking calls each message a turn, so a hit that was shown when the session had 9 messages, with `dedup_turns` 3,
may come again once it has 12. The record is kept with the session, so all workers and replicas share it. It has only
digests of URIs, so there is nothing in it to redact.
"""

import hashlib
from contextlib import suppress

from turnkeep.core.errors import SessionNotFound, TurnkeepError
from turnkeep.core.keys import SessionKey
from turnkeep.core.operations.given_hits import GivenHits, NoteGivenHits, ReadGivenHits
from turnkeep.core.requests import Open
from turnkeep.core.results import Hit
from turnkeep.core.values import Json, encode
from turnkeep.engine import Engine

MAX_TURNS = 100


class Dedup:
    """For one request. Without a session, it leaves nothing out."""

    def __init__(self, engine: Engine, key: SessionKey | None, turns: int) -> None:
        self._engine = engine
        self._key = key
        self._turns = turns
        self._given = GivenHits(0, frozenset())
        self._left_out: set[str] = set()  # their texts
        if key:
            with suppress(SessionNotFound):
                self._given = engine.ask(key, ReadGivenHits(turns))

    def allowed(self, hits: list[Hit]) -> list[Hit]:
        """It goes by their texts too, or the same words from another message would take a hit's place."""
        if not self._given.names:
            return hits
        self._left_out |= {hit.snippet for hit in hits if _name(hit) in self._given.names}
        return [hit for hit in hits if hit.snippet not in self._left_out]

    def record(self, shown: list[Hit]) -> None:
        if self._key is None or not shown:
            return
        with suppress(TurnkeepError):  # a hit that comes twice is better than none, from a store that is full
            if not self._given.head:  # a hook recalls before its first append, and OpenViking makes the session too
                self._engine.ask(self._key, Open())
            self._engine.ask(self._key, NoteGivenHits(tuple(map(_name, shown)), self._turns))

    def stats(self) -> Json:
        if self._key is None:
            return {"turns": self._turns, "status": "off", "cooled": 0, "turn": None}
        return {"turns": self._turns, "status": "ok", "cooled": len(self._left_out), "turn": self._given.head}


def _name(hit: Hit) -> str:
    return hashlib.blake2b(encode(hit.uri), digest_size=6).hexdigest()
