"""Reads a context with recall. `core/context/recall.py` says what is stored and shown.

A session's actor never searches: it would keep appends waiting, and two sessions that recalled from each other would
wait for ever. So the first context after a query takes three steps, on the caller's thread:

1. The session answers with what it `Needs`, in place of a context.
2. The Recaller brings the index as far as it has to be, chooses excerpts, and reads their texts.
3. The session is asked again, saves the choice, and gives the context.

Recall is a help, so none of its failures fails a context. If the index fails, nothing is chosen. If the choice cannot
be saved, the context comes without it, in an epoch of its own.
"""

import dataclasses
import logging
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from turnkeep.core.context.recall import Lines, Room, Scope
from turnkeep.core.errors import Damaged, InvalidArgument, Overloaded, StorageError
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.policies import SessionConfig
from turnkeep.core.requests import Ask, ReadContext
from turnkeep.core.results import Context
from turnkeep.core.search import excerpts
from turnkeep.core.search.embeddings import Embedder
from turnkeep.core.search.finding import Sought
from turnkeep.core.search.hidden import hidden_archives
from turnkeep.core.search.index import Cursor, Index
from turnkeep.core.search.indexer import Indexer
from turnkeep.core.store.interface import AskSession, Store
from turnkeep.core.store.records import Excerpt, Recall

R = TypeVar("R")

_logger = logging.getLogger("turnkeep")

_TRIES = 3  # another query may arrive between the steps
_READ_AHEAD_MESSAGES = 50  # once the index is this far behind, it is brought on in the background
_REST_SECONDS = 30  # after waiting in vain for an index that somebody holds


class Question(Struct, frozen=True):
    """A query for which nothing has been chosen yet."""

    seq: int
    text: str
    scope: Scope
    room: Room


class Needs(Struct, frozen=True):
    """What a session has to be given before it can make a context."""

    incarnation: str
    head: int
    archives: int
    question: Question | None
    unread: tuple[Recall, ...]


class Supplied(Struct, frozen=True):
    """The answer to `needs`."""

    needs: Needs
    lines: Mapping[Recall, Lines]
    chosen: tuple[Excerpt, ...] = ()
    chosen_lines: Lines = ()

    def is_for(self, query: int, incarnation: str, scope: Scope) -> bool:
        question = self.needs.question
        if question is None:
            return False
        return (question.seq, question.scope, self.needs.incarnation) == (query, scope, incarnation)


@dataclass(slots=True)
class ReadWithRecall(Ask[Context | Needs]):
    read: ReadContext
    supplied: Supplied | None = None
    is_last_try: bool = False  # then the answer is a context, whatever it lacks


@dataclass(frozen=True, kw_only=True)
class Look(Ask[R]):
    """A request that shows a context and saves nothing. A session may answer it with Needs, as it does a read."""

    supplied: Supplied | None = None
    is_last_try: bool = False


def check_scope(key: SessionKey, config: SessionConfig) -> None:
    if config.recall == "user" and key.user == "default":
        raise InvalidArgument(
            'recall: "user" needs a named user, since "default" may be many people; pass user=, or use "session"'
        )


class Recaller:
    """`used` is told whose index has been read, and whether it is worth bringing on."""

    def __init__(
        self, store: Store, ask: AskSession, used: Callable[[UserKey, bool], None], embedder: Embedder | None
    ) -> None:
        self._store = store
        self._ask = ask
        self._used = used
        self._embedder = embedder
        self._resting: dict[UserKey, float] = {}  # until when

    def read_context(self, key: SessionKey, read: ReadContext) -> Context:
        answer: Context | Needs = self._ask(key, ReadWithRecall(read))
        tries = 0
        while isinstance(answer, Needs):
            tries += 1
            supplied = self._supply(key, answer)
            try:
                answer = self._ask(key, ReadWithRecall(read, supplied, is_last_try=tries == _TRIES))
            except StorageError:
                unsaved = Supplied(replace(supplied.needs, question=None), supplied.lines)
                answer = self._ask(key, ReadWithRecall(read, unsaved, is_last_try=True))
        return answer

    def look_at(self, key: SessionKey, look: Look[R]) -> R:
        answer: R | Needs = self._ask(key, look)
        tries = 0
        while isinstance(answer, Needs):
            tries += 1
            supplied = self._supply(key, answer)
            answer = self._ask(key, dataclasses.replace(look, supplied=supplied, is_last_try=tries == _TRIES))
        return answer

    def _supply(self, key: SessionKey, needs: Needs) -> Supplied:
        now = self._store.clock.monotonic()
        try:
            if self._resting.get(key.owner, now) <= now:
                with suppress(Damaged):  # that index is gone now
                    return self._look(key, needs)
                return self._look(key, needs)
        except KeyboardInterrupt as interrupt:
            traceback.clear_frames(interrupt.__traceback__)  # they may hold the index's lock
            raise
        except Exception as error:
            _logger.warning("session %r: nothing is recalled, since the search index failed: %r", key.id, error)
            if isinstance(error, Overloaded):
                resting = {owner: until for owner, until in self._resting.items() if until > now}
                self._resting = resting | {key.owner: self._store.clock.monotonic() + _REST_SECONDS}
        return Supplied(needs, {recall: (None,) * len(recall.excerpts) for recall in needs.unread})

    def _look(self, key: SessionKey, needs: Needs) -> Supplied:
        question = needs.question
        sought = Sought.of(question.text, self._embedder) if question else None
        indexer = Indexer(self._store, self._ask, key.owner)
        standing = self._standing(key, needs)

        def read(texts_of: excerpts.Texts, cursors: dict[str, Cursor]) -> dict[Recall, Lines]:
            self._used(key.owner, needs.head - cursors[key.id].seq > _READ_AHEAD_MESSAGES)
            sources = {id: cursor for id, cursor in cursors.items() if standing.get(id) == cursor.incarnation}
            return {recall: excerpts.read(texts_of, key.id, sources, recall.excerpts) for recall in needs.unread}

        def look(index: Index, cursors: dict[str, Cursor]) -> Supplied:
            own = cursors.get(key.id)
            if own is None or own.incarnation != needs.incarnation:  # the session will not take this answer
                return Supplied(needs, {})
            lines = read(index.texts, cursors)
            if question is None or sought is None:
                return Supplied(needs, lines)
            archives = self._store.reader(key).archives
            hidden = hidden_archives(archives, own, own.incarnation, max(needs.archives, own.archives), own.seq)
            cursors = cursors | {key.id: replace(own, hidden=hidden)}
            chosen = excerpts.choose(index, key.id, cursors, sought, question.text, question.room, question.scope)
            return Supplied(needs, lines, tuple(chosen), tuple(chosen.values()))

        if question and question.scope == "user":
            return indexer.read(None, look)
        # Most often the index has all that could be recalled, and then nothing is written to it.
        if question is None:
            wanted = excerpts.passages_of(key.id, (one for recall in needs.unread for one in recall.excerpts))
            peek = indexer.index.peek({id: wanted[id] for id in standing})
            if _has_enough(key.id, peek.cursors, standing, needs):
                return Supplied(needs, read(lambda _: peek.texts, peek.cursors))
        else:
            with indexer.index.open() as index:
                cursors = {id: cursor for one in standing for id, cursor in index.cursors(one).items()}
                if _has_enough(key.id, cursors, standing, needs):
                    return look(index, cursors)
        return indexer.read(key.id if len(standing) == 1 else None, look)

    def _standing(self, key: SessionKey, needs: Needs) -> dict[str, str]:
        """The incarnation of each session that is to be read from. One that is gone is left out."""
        standing = {key.id: needs.incarnation}
        for id in {excerpt.session_id for recall in needs.unread for excerpt in recall.excerpts} - {""}:
            meta = self._store.reader(key.owner.session(id)).meta()
            if meta:
                standing[id] = meta.incarnation
        return standing


def _has_enough(own_id: str, cursors: dict[str, Cursor], standing: dict[str, str], needs: Needs) -> bool:
    if {id: cursor.incarnation for id, cursor in cursors.items()} != standing:
        return False
    if needs.question and cursors[own_id].seq < needs.question.room.before - 1:
        return False
    for recall in needs.unread:
        for excerpt in recall.excerpts:
            cursor = cursors.get(excerpt.session_id or own_id)
            if cursor and excerpt.incarnation in ("", cursor.incarnation):
                reached = cursor.settled if excerpt.is_memory else cursor.seq
                if reached < excerpt.place:
                    return False
    return True
