"""Keeps a session level with a host's own list of messages, and turns its contexts into the host's type.

A host may send the whole history each time, a part of it, or only what is new, with ids or without. The list that was
seen last is known by its objects. Any other is lined up with the end of the session: by ids, and then by content.
"""

import hashlib
import threading
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, Generic, NamedTuple, TypeVar

from turnkeep.adapters.chat import likeness
from turnkeep.adapters.session_access import SessionAccess
from turnkeep.aio import AsyncSession, AsyncSessions
from turnkeep.core.errors import Conflict, InvalidArgument
from turnkeep.core.values import Json, encode
from turnkeep.runtime import Sessions
from turnkeep.session import Session

M = TypeVar("M")

_FIRST_LOOK = 8
_MAX_RUNS = 16
_MAX_MIRRORS = 256


class Dialect(ABC, Generic[M]):
    """How one host's messages become OpenAI chat messages, and come back."""

    @abstractmethod
    def is_reply(self, message: M) -> bool: ...

    @abstractmethod
    def bodies(self, message: M, reply: M | None) -> list[Json]:
        """`reply` is the newest one so far."""

    @abstractmethod
    def messages(self, bodies: list[Json], earlier: list[M]) -> list[M]:
        """`earlier` is the context so far."""

    def mark(self, message: M) -> str | None:
        """What the host knows a message by, in any process."""
        return None


class _Entry(NamedTuple):
    id: str | None
    body: Json


class Mirror(Generic[M]):
    def __init__(self, access: SessionAccess, dialect: Dialect[M]) -> None:
        self.access, self._dialect = access, dialect
        self._lock = threading.Lock()
        self._seen: deque[tuple[int, M]] = deque(maxlen=_MAX_RUNS)  # a list's length and last message, newest first
        self._early: dict[str | None, Json] = {}  # results stored since the host's list was last seen
        self._shown: tuple[str, int, list[M]] = ("", 0, [])

    def record(self, messages: Sequence[M], start: int = 0) -> None:
        """Stores those of `messages[start:]` that the session lacks."""
        if len(messages) <= start:
            return
        with self._lock:
            at = next((at for at, seen in enumerate(self._seen) if _goes_on(messages, *seen)), None)
            new = None if at is None else self._entries(messages, self._seen[at][0])
            if new is None or (not new and _ends_with_query(self._entries(messages, len(messages) - 1))):
                new = self._unknown(messages, start)
            early, self._early = self._early, {}
            if any(early.get(entry.id) != entry.body for entry in new):
                self._append(new)
            if at is not None:
                del self._seen[at]
            self._seen.appendleft((len(messages), messages[-1]))

    def record_results(self, messages: Sequence[M], results: Sequence[M]) -> None:
        """Stores results before the host has put them after `messages`. Their ids keep them from coming twice."""
        with self._lock:
            entries = [entry for entry in self._entries([*messages, *results], len(messages)) if entry.id]
            self._append(entries)
            self._early.update(entries)

    def context(self, beside: Sequence[Any]) -> list[M]:
        """Within an epoch, only the messages that are new have to be converted."""
        context = self.access.context("openai", beside)
        epoch, count, shown = self._shown
        if epoch != context.epoch or count > len(context.messages):
            count, shown = 0, []
        shown = shown + self._dialect.messages(context.messages[count:], shown)
        self._shown = (context.epoch, len(context.messages), shown)
        return shown.copy()

    def _append(self, new: list[_Entry]) -> None:
        while new:
            try:
                self.access.session.append([entry.body for entry in new], ids=[e.id for e in new], format="openai")
                return
            except Conflict as conflict:  # the host has changed a message since
                at = conflict.details["index"]
                if new[at].body["role"] != "tool" or not self._take_back(new[at], new):
                    new[at] = new[at]._replace(id=None)  # keep both

    def _take_back(self, changed: _Entry, new: list[_Entry]) -> bool:
        """A result that was stored early may since have been redacted. It goes, if `new` has all that goes with it."""
        ids = self.access.session.page(len(new) + 1).message_ids
        if changed.id not in ids[1:] or not {entry.id for entry in new}.issuperset(
            ids[(at := ids.index(changed.id)) :]
        ):
            return False
        self.access.session.rewind(ids[at - 1])
        return True

    def _entries(self, messages: Sequence[M], start: int) -> list[_Entry]:
        """A reply and its results get ids, which lets any process find its place. A query may be said again."""
        dialect = self._dialect
        at = next((at for at in range(min(start, len(messages) - 1), -1, -1) if dialect.is_reply(messages[at])), None)
        entries, taken = [], set()
        for index in range(start, len(messages)):
            at = index if dialect.is_reply(messages[index]) else at
            reply = None if at is None else messages[at]
            marks = [] if at is None else [dialect.mark(message) for message in messages[max(0, at - 1) : at + 1]]
            for body in dialect.bodies(messages[index], reply):
                id = None
                if marks and marks[-1] and body["role"] in ("assistant", "tool"):
                    name = body.get("tool_call_id") or likeness(body)
                    id = hashlib.blake2b(encode([marks, name]), digest_size=8).hexdigest()
                entries.append(_Entry(None if id in taken else id, body))
                taken.add(id)
        return entries

    def _unknown(self, messages: Sequence[M], start: int) -> list[_Entry]:
        """Looks further and further back on both sides, until they line up."""
        total, look = self.access.session.info().total_message_count, _FIRST_LOOK
        while True:
            stored, first = self._stored(look), max(start, len(messages) - look)
            entries = self._entries(messages, first)
            places = {entry.id: at for at, entry in enumerate(stored) if entry.id}
            anchor = next((at for at in reversed(range(len(entries))) if entries[at].id in places), None)
            if anchor is not None:
                place = places[entries[anchor].id or ""]
                if all(entry.body["role"] == "tool" for entry in stored[place:]):  # perhaps not all of the Step's
                    step = takewhile(lambda entry: entry.id and entry.body["role"] == "tool", entries[anchor::-1])
                    return entries[anchor + 1 - sum(1 for _ in step) :]
                return _after(entries[anchor + 1 :], stored[place + 1 :])[0]
            if look == _FIRST_LOOK < total <= len(messages) - start:  # a host that resends all, one for one
                rest = self._entries(messages, start + total - look)
                if _likenesses(rest[:look]) == _likenesses(stored):
                    return rest[look:]
            if first == start:
                new, certain = _after(entries, stored)
                if certain or look >= total:
                    return new
            look *= 8

    def _stored(self, last: int) -> list[_Entry]:
        entries = []
        for page in self.access.session.pages(last, format="openai", reasoning=False):
            paired = len(page.message_ids) == len(page.messages)  # not so for messages in another format
            entries += [_Entry(page.message_ids[at] if paired else None, body) for at, body in enumerate(page.messages)]
        return entries


def _goes_on(messages: Sequence[Any], length: int, last: Any) -> bool:
    return length <= len(messages) and messages[length - 1] is last


def _ends_with_query(entries: Sequence[_Entry]) -> bool:
    return bool(entries) and entries[-1].body["role"] == "user"


def _likenesses(entries: Sequence[_Entry]) -> list[Hashable]:
    return [likeness(entry.body) for entry in entries]


def _after(entries: list[_Entry], stored: list[_Entry]) -> tuple[list[_Entry], bool]:
    """The entries that come after all that is stored, and whether every earlier one was found.

    Earlier Turns may be anywhere, in order: some hosts resend them without their Steps. The newest Turn is known
    only if the session ends inside it, so a query is a retry until it has an answer, and after that is said again.
    """
    roles = [entry.body["role"] for entry in entries]
    turn = max((at for at, role in enumerate(roles) if role == "user"), default=0)
    turn -= sum(1 for _ in takewhile(lambda role: role not in ("assistant", "tool"), reversed(roles[:turn])))
    ours, theirs = _likenesses(stored), _likenesses(entries)
    places: dict[Hashable, list[int]] = {}
    for at, like in enumerate(ours):
        places.setdefault(like, []).append(at)
    known = found = position = 0
    for at, like in enumerate(theirs[:turn]):
        with suppress(KeyError, IndexError):
            position = places[like][bisect_left(places[like], position)] + 1
            known, found = at + 1, found + 1
    if known == turn < len(theirs):
        starts = (at for at in places.get(theirs[turn], ()) if at >= max(position, len(ours) - len(theirs) + turn))
        sizes = (len(ours) - at for at in starts)  # parallel results may be stored in another order
        known += next((size for size in sizes if Counter(ours[-size:]) == Counter(theirs[turn : turn + size])), 0)
    return entries[known:], found == turn


Source = Session | AsyncSession | Sessions | AsyncSessions | Callable[[Any], Session | AsyncSession]


class Mirrors(Generic[M]):
    """One agent often serves many conversations. This finds the Mirror for each."""

    def __init__(self, source: Source, token_budget: int | None, dialect: Dialect[M]) -> None:
        if not (isinstance(source, Session | AsyncSession | Sessions | AsyncSessions) or callable(source)):
            raise InvalidArgument(f"session: expected a session, a runtime or a function, got {type(source).__name__}")
        self._source, self._token_budget, self._dialect = source, token_budget, dialect
        self._mirrors: dict[Hashable, Mirror[M]] = {}
        self._lock = threading.Lock()

    def of(self, run: Any, conversation_id: Callable[[], str]) -> Mirror[M]:
        source = self._source
        if isinstance(source, Sessions | AsyncSessions):
            session = source.session(conversation_id())
        else:
            session = source if isinstance(source, Session | AsyncSession) else source(run)
        access = SessionAccess(session, self._token_budget)
        key = (id(access.session.backend), access.session.key, None if session is source else session.token_budget)
        with self._lock:
            mirror = self._mirrors.pop(key) if key in self._mirrors else Mirror(access, self._dialect)
            self._mirrors[key] = mirror
            if len(self._mirrors) > _MAX_MIRRORS:
                del self._mirrors[next(iter(self._mirrors))]
        return mirror
