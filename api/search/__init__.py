"""Search over histories and memories."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from turnkeep.actors.messages import Inspect
from turnkeep.actors.supervisor import Supervisor
from turnkeep.core.errors import Closed, Damaged
from turnkeep.core.keys import SessionKey
from turnkeep.core.requests import Search
from turnkeep.core.results import Hit
from turnkeep.core.search import query, ranking, uris
from turnkeep.core.search.indexer import Follower
from turnkeep.core.search.snippets import snippet
from turnkeep.core.store.files.index import Cursor, Index, Source, Span, unpack
from turnkeep.search.upkeep import Upkeep

R = TypeVar("R")


class Searcher:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._upkeep = Upkeep(supervisor)
        self._closed = False

    def search(self, account: str, user: str, request: Search) -> list[Hit]:
        asked = query.parse(request.q)
        if request.session_id is not None:  # a missing session is an error
            self._supervisor.ask(SessionKey(account, user, request.session_id).checked(), Inspect(lambda _: None))

        def look(index: Index, cursors: dict[str, Cursor]) -> list[Hit]:
            scopes = [_scope(kind == "memory", cursors, request) for kind in dict.fromkeys(request.kinds)]
            found = [one for scope in scopes if scope for one in ranking.rank(index, asked, scope, request.limit)]
            hits = []
            for score, id, weights in sorted(found, key=lambda one: -one.score)[: request.limit]:
                source, text = index.passage(id)
                shown = text if source.memory_type else snippet(text, weights)
                hits.append(_hit(SessionKey(account, user, index.session_id(id)), id, source, shown, score))
            return hits

        return self._read(account, user, request.session_id, look)

    def memories(self, account: str, user: str, session_id: str | None = None) -> list[Hit]:
        """All that a user has, or all from one session, newest first."""

        def look(index: Index, cursors: dict[str, Cursor]) -> list[Hit]:
            hits = [
                _hit(SessionKey(account, user, session), id, source, text, 1)
                for session, cursor in cursors.items()
                if cursor.memories
                for id, source, text in index.passages(Span.of(True, cursor.number))
            ]
            return sorted(hits, key=lambda hit: hit.created_at)[::-1]

        return self._read(account, user, session_id, look)

    def close(self) -> None:
        self._closed = True
        self._upkeep.close()

    def _read(
        self, account: str, user: str, session_id: str | None, look: Callable[[Index, dict[str, Cursor]], list[R]]
    ) -> list[R]:
        if self._closed:
            raise Closed("this runtime is closed")
        self._upkeep.searched(account, user)
        follower = Follower(self._supervisor, account, user)
        try:
            with suppress(Damaged, FileNotFoundError):
                return follower.read(session_id, look)
            return follower.read(session_id, look)
        except FileNotFoundError:
            if self._supervisor.store.disk.stamp(follower.file.sessions_folder):
                raise
            return []


def _scope(memory: bool, cursors: dict[str, Cursor], request: Search) -> ranking.Scope | None:
    count = sum(cursor.memories if memory else cursor.messages for cursor in cursors.values())
    if not count:
        return None
    scope = ranking.Scope(Span.of(memory, cursors[request.session_id].number if request.session_id else None), count)
    if asking := cursors.get(request.asking_session_id or ""):
        carried = frozenset(Span.of(False, asking.number, first=seq).first for seq in asking.carried)
        return scope._replace(left_out=Span.of(False, asking.number, first=asking.archived + 1), also_left_out=carried)
    return scope


def _hit(key: SessionKey, id: int, source: Source, text: str, score: float) -> Hit:
    _, _, place, piece = unpack(id)
    type = source.memory_type
    return Hit(
        kind="memory" if type else "message",
        session_id=key.id,
        message_id=source.message_id,
        score=score,
        snippet=text,
        uri=uris.of_memory(key, type, place, piece) if type else uris.of_message(key, source.message_id),
        created_at=source.created_at,
        role=source.role,
        memory_type=type,
        source_message_ids=list(source.source_message_ids),
        tool_result_id=source.tool_result_id,
    )
