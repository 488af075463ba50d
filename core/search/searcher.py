"""Answering a search: bring the user's index up to date, rank what matches, and make hits of the best."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from turnkeep.core.errors import Damaged
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.requests import Describe, Search
from turnkeep.core.results import Hit
from turnkeep.core.search import finding, ranking, uris
from turnkeep.core.search.embeddings import Embedder
from turnkeep.core.search.index import Cursor, Index, NoSuchUser, Source, Span, unpack
from turnkeep.core.search.indexer import Indexer
from turnkeep.core.search.passages import OUTPUT
from turnkeep.core.search.snippets import snippet
from turnkeep.core.store.interface import AskSession, Store

R = TypeVar("R")


class Searcher:
    """`before_search` is told whose index is about to be read, and may refuse by raising."""

    def __init__(
        self, store: Store, ask: AskSession, before_search: Callable[[UserKey], None], embedder: Embedder | None = None
    ) -> None:
        self._store = store
        self._ask = ask
        self._before_search = before_search
        self._embedder = embedder

    def search(self, owner: UserKey, request: Search) -> list[Hit]:
        if request.session_id is not None:  # a missing session is an error
            self._ask(owner.session(request.session_id).checked(), Describe())
        sought = finding.Sought.of(request.q, self._embedder)

        def look(index: Index, cursors: dict[str, Cursor]) -> list[Hit]:
            scopes = [_scope(kind == "memory", cursors, request) for kind in dict.fromkeys(request.kinds)]
            searched = [scope for scope in scopes if scope]
            found = finding.find(index, sought, searched, request.limit)
            typed = [one for one in found if _is_just_typed(one, request.q, index, cursors)]
            if typed:  # it goes last, and lends no credit to the messages before it
                spans = [Span(one.id, one.id) for one in typed]
                found = finding.find(index, sought, [scope.without(spans) for scope in searched], request.limit)
                lowest = found[-1].score if found else 1
                found += [one._replace(score=min(one.score, lowest)) for one in typed]
            hits = []
            for score, id, weights, source, text in found[: request.limit]:
                shown = text if source.memory_type else snippet(text, weights)
                hits.append(_hit(owner.session(index.session_id(id)), id, source, shown, score))
            return hits

        return self._read(owner, request.session_id, look)

    def memories(self, owner: UserKey, session_id: str | None = None) -> list[Hit]:
        """All that a user has, or all from one session, newest first."""

        def look(index: Index, cursors: dict[str, Cursor]) -> list[Hit]:
            hits = [
                _hit(owner.session(session), id, source, text, 1)
                for session, cursor in cursors.items()
                if cursor.memories
                for id, source, text in index.passages(Span.of(True, cursor.number))
            ]
            return sorted(hits, key=lambda hit: hit.created_at)[::-1]

        return self._read(owner, session_id, look)

    def _read(
        self, owner: UserKey, session_id: str | None, look: Callable[[Index, dict[str, Cursor]], list[R]]
    ) -> list[R]:
        self._before_search(owner)
        indexer = Indexer(self._store, self._ask, owner)
        with suppress(Damaged, NoSuchUser):  # a damaged index is gone now, and an erased user may have come back
            return indexer.read(session_id, look)
        with suppress(NoSuchUser):
            return indexer.read(session_id, look)
        return []


def _scope(memory: bool, cursors: dict[str, Cursor], request: Search) -> ranking.Scope | None:
    count = sum(cursor.memories if memory else cursor.messages for cursor in cursors.values())
    if not count:
        return None
    scope = ranking.Scope(Span.of(memory, cursors[request.session_id].number if request.session_id else None), count)
    asking = cursors.get(request.asking_session_id or "")
    if asking:
        carried = (Span.of(False, asking.number, seq, seq) for seq in asking.carried)
        return scope.without([Span.of(False, asking.number, first=asking.archived + 1), *carried])
    return scope


def _is_just_typed(found: finding.Found, query: str, index: Index, cursors: dict[str, Cursor]) -> bool:
    """Whether it is the query itself, which a host has appended before it searched."""
    if found.source.role != "user" or not finding.repeats(found.text, query):
        return False
    cursor = cursors.get(index.session_id(found.id))
    return cursor is not None and cursor.seq == unpack(found.id)[2]


def _hit(key: SessionKey, id: int, source: Source, text: str, score: float) -> Hit:
    _, _, place, piece = unpack(id)
    type = source.memory_type
    role = source.role
    if role == "user" and source.speaker == OUTPUT:  # Anthropic's format carries a tool's results in a user message
        role = "tool"
    return Hit(
        kind="memory" if type else "message",
        session_id=key.id,
        message_id=source.message_id,
        score=score,
        snippet=text,
        uri=uris.of_memory(key, type, place, piece) if type else uris.of_message(key, source.message_id),
        created_at=source.created_at,
        role=role,
        memory_type=type,
        source_message_ids=list(source.source_message_ids),
        tool_result_id=source.tool_result_id,
    )
