"""Search over histories and memories."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from turnkeep.actors.messages import Inspect
from turnkeep.actors.supervisor import Supervisor
from turnkeep.core.errors import Damaged
from turnkeep.core.requests import SearchRequest
from turnkeep.core.results import Hit
from turnkeep.core.store.index import Cursor, Index, Span, unpack
from turnkeep.core.store.layout import SessionKey
from turnkeep.core.store.session import SessionFiles
from turnkeep.search import query, ranking, uris
from turnkeep.search.following import Follower
from turnkeep.search.snippets import snippet

R = TypeVar("R")


class Searcher:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        supervisor.on_removed.append(self._removed)

    def search(self, account: str, user: str, request: SearchRequest) -> list[Hit]:
        terms = query.parse(request.q)
        if request.session_id is not None:
            self._supervisor.ask(SessionKey(account, user, request.session_id).checked(), Inspect(lambda _: None))

        def look(index: Index, cursors: dict[str, Cursor]) -> list[Hit]:
            scopes = [_scope(kind == "memory", cursors, request) for kind in dict.fromkeys(request.kinds)]
            found = [one for scope in scopes if scope for one in ranking.rank(index, terms, scope, request.limit)]
            found.sort(key=lambda one: -one.score)
            return [_hit(index, account, user, one) for one in found[: request.limit]]

        return self.read(account, user, request.session_id, look)

    def read(
        self, account: str, user: str, session_id: str | None, look: Callable[[Index, dict[str, Cursor]], list[R]]
    ) -> list[R]:
        """Runs `look` on an index that is up to date, for one session or for all."""
        follower = Follower(self._supervisor, account, user)

        def attempt() -> list[R]:
            while True:
                cursors = follower.catch_up(session_id)
                with follower.file.open() as index:
                    if all(index.cursor(id) for id in list(cursors)[:1]):  # else it was deleted a moment ago
                        return look(index, cursors)

        try:
            with suppress(Damaged):
                return attempt()
            return attempt()
        except FileNotFoundError:
            return []

    def forget_user(self, account: str, user: str) -> None:
        pass

    def close(self) -> None:
        pass

    def _removed(self, key: SessionKey, files: SessionFiles | None = None) -> None:
        follower = Follower(self._supervisor, key.account, key.user)
        if follower.file.exists:
            with suppress(FileNotFoundError, Damaged):
                try:
                    follower.trim(files) if files else follower.drop(key.id)
                except OSError:
                    follower.file.remove()


def _scope(memory: bool, cursors: dict[str, Cursor], request: SearchRequest) -> ranking.Scope | None:
    count = sum(cursor.memories if memory else cursor.messages for cursor in cursors.values())
    if not count:
        return None
    scope = ranking.Scope(Span.of(memory, cursors[request.session_id].number if request.session_id else None), count)
    if asking := cursors.get(request.asking_session_id or ""):
        return scope._replace(left_out=Span.of(False, asking.number, first=asking.archived + 1))
    return scope


def _hit(index: Index, account: str, user: str, ranked: ranking.Ranked) -> Hit:
    memory, number, place, piece = unpack(ranked.id)
    source, text = index.passage(ranked.id)
    key = SessionKey(account, user, index.session_id(number))
    return Hit(
        kind="memory" if memory else "message",
        session_id=key.id,
        message_id=source.message_id,
        score=ranked.score,
        snippet=text if memory else snippet(text, ranked.weights),
        uri=uris.of_memory(key, place, piece) if memory else uris.of_message(key, source.message_id),
        created_at=source.created_at,
        role=source.role,
        memory_type=source.memory_type,
        source_message_ids=list(source.source_message_ids),
        tool_result_id=source.tool_result_id,
    )
